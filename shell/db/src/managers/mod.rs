//! The managers that come with the pool, and what they have in common.

mod failover;
#[cfg(feature = "mysql")]
pub(crate) mod mysql;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
mod race;
mod url;

use std::time::Duration;

/// The default limit on each connect, read and write.
const IO_TIMEOUT: Duration = Duration::from_secs(30);

/// Takes off the end of `sql` what would make an empty statement when more is joined to it.
fn trim_statement(sql: &str) -> &str {
    sql.trim_end_matches(|end: char| end == ';' || end.is_whitespace())
}

/// Joins statements, so that they take one round trip. The line break ends a trailing comment.
fn batch<'s>(statements: impl IntoIterator<Item = &'s String>) -> String {
    let statements = statements.into_iter().map(|sql| trim_statement(sql));
    Vec::from_iter(statements.filter(|sql| !sql.is_empty())).join("\n;")
}
