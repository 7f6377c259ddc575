//! One connection, which notes what its borrower does, so that most resets take one round trip.

use std::fmt;
use std::ops::{Deref, DerefMut};

use mysql::prelude::{AsStatement, Queryable};
use mysql::{Binary, ChangeUserOpts, Conn, Opts, Params, QueryResult, Result, Statement, Text};

/// Runs queries, and dereferences to the driver's [`Conn`] for everything else. Unlike that, its
/// `Debug` output leaves the password out.
///
/// ```
/// use millpond_db::MySqlConnection;
/// use millpond_db::mysql::{self, prelude::Queryable};
///
/// fn players(connection: &mut MySqlConnection) -> mysql::Result<Vec<String>> {
///     connection.query("SELECT name FROM players")
/// }
/// ```
pub struct MySqlConnection {
    pub(super) driver: Conn,
    /// The SQL that starts each session.
    setup: String,
    /// The borrower may have changed the current database or the login.
    may_have_moved: bool,
}

impl MySqlConnection {
    pub(super) fn open(opts: &Opts, init: &[String]) -> Result<Self> {
        let mut driver = Conn::new(opts.clone())?;
        let setup: Vec<_> = mend_reset(&mut driver)?.iter().chain(init).cloned().collect();
        // Joined, they take one round trip. The line break ends a trailing comment.
        let mut connection = Self { driver, setup: setup.join("\n;"), may_have_moved: false };
        connection.set_up()?;
        Ok(connection)
    }

    /// `COM_RESET_CONNECTION` clears all but the current database and the login. `COM_CHANGE_USER`
    /// restores those too, but takes at least one more round trip.
    pub(super) fn start_over(&mut self, opts: &Opts) -> Result<()> {
        if std::mem::take(&mut self.may_have_moved) {
            let login = ChangeUserOpts::new()
                .with_user(opts.get_user().map(String::from))
                .with_pass(opts.get_pass().map(String::from))
                .with_db_name(opts.get_db_name().map(String::from));
            self.driver.set_local_infile_handler(None);
            self.driver.change_user(login)?;
        } else {
            self.driver.reset()?;
        }
        self.set_up()
    }

    /// The driver's `query_drop` would hide an error in any statement but the first.
    fn set_up(&mut self) -> Result<()> {
        if self.setup.is_empty() {
            return Ok(());
        }
        let mut results = self.driver.query_iter(&self.setup)?;
        while let Some(mut rows) = results.iter() {
            rows.try_for_each(|row| row.map(drop))?;
        }
        Ok(())
    }

    /// Trusts only one statement that reads or writes rows. Neither that nor any routine that it
    /// calls can leave another database current.
    fn note(&mut self, sql: &str) {
        const STAYING: [&str; 6] = ["SELECT", "INSERT", "UPDATE", "DELETE", "REPLACE", "WITH"];
        let sql = sql.trim_end().trim_end_matches(';');
        let verb = sql.split_ascii_whitespace().next().unwrap_or_default();
        self.may_have_moved |=
            sql.contains(';') || !STAYING.iter().any(|known| verb.eq_ignore_ascii_case(known));
    }
}

/// The statement that this server's reset needs after it. MySQL's forgets the character set that
/// the driver asked for. MariaDB's keeps the role, which matters if the user has any to set.
fn mend_reset(driver: &mut Conn) -> Result<Option<String>> {
    let version: Option<String> = driver.query_first("SELECT @@version")?;
    if !version.is_some_and(|version| version.contains("MariaDB")) {
        return Ok(Some("SET NAMES utf8mb4 COLLATE utf8mb4_general_ci".into()));
    }
    let current: Option<Option<String>> =
        driver.query_first("SELECT CURRENT_ROLE() FROM information_schema.applicable_roles")?;
    Ok(current.map(|role| match role {
        Some(role) => format!("SET ROLE `{}`", role.replace('`', "``")),
        None => "SET ROLE NONE".into(),
    }))
}

impl Queryable for MySqlConnection {
    fn query_iter<Q: AsRef<str>>(&mut self, sql: Q) -> Result<QueryResult<'_, '_, '_, Text>> {
        self.note(sql.as_ref());
        self.driver.query_iter(sql)
    }

    fn prep<Q: AsRef<str>>(&mut self, sql: Q) -> Result<Statement> {
        self.note(sql.as_ref());
        self.driver.prep(sql)
    }

    fn close(&mut self, statement: Statement) -> Result<()> {
        self.driver.close(statement)
    }

    fn exec_iter<S: AsStatement, P: Into<Params>>(
        &mut self,
        statement: S,
        params: P,
    ) -> Result<QueryResult<'_, '_, '_, Binary>> {
        let statement = statement.as_statement(self)?;
        self.driver.exec_iter(&*statement, params)
    }

    fn exec_batch<S: AsStatement, P: Into<Params>, I: IntoIterator<Item = P>>(
        &mut self,
        statement: S,
        params: I,
    ) -> Result<()> {
        let statement = statement.as_statement(self)?;
        self.driver.exec_batch(&*statement, params)
    }
}

impl Deref for MySqlConnection {
    type Target = Conn;

    fn deref(&self) -> &Conn {
        &self.driver
    }
}

impl DerefMut for MySqlConnection {
    fn deref_mut(&mut self) -> &mut Conn {
        self.may_have_moved = true;
        &mut self.driver
    }
}

impl fmt::Debug for MySqlConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MySqlConnection").field("id", &self.connection_id()).finish_non_exhaustive()
    }
}
