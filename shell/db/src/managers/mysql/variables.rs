//! A session's system variables, and the SQL that gives one session those of another.

use std::collections::BTreeMap;

use mysql::prelude::Queryable;
use mysql::{Conn, Result};

/// Variables that describe the moment or the last statement, and are not settings.
const MOMENTARY: [&str; 13] = [
    "error_count",
    "gtid_owned",
    "identity",
    "in_transaction",
    "insert_id",
    "last_gtid",
    "last_insert_id",
    "pseudo_thread_id",
    "rand_seed1",
    "rand_seed2",
    "statement_id",
    "timestamp",
    "warning_count",
];

type Values = BTreeMap<String, String>;

/// The variables in which a session differs from the server's defaults. The others follow
/// `SET GLOBAL` in a reset session just as in a fresh one.
pub(super) struct Overrides(Values);

/// A session's variables at one moment.
pub(super) struct Snapshot {
    session: Values,
    overrides: Overrides,
}

impl Snapshot {
    pub fn take(driver: &mut Conn) -> Result<Self> {
        let ([before, mut session, after], limit) = without_row_limit(driver, show_variables)?;
        session.insert("sql_select_limit".into(), limit.to_string());
        // Global variables show among the session's, and those of replication change all the time.
        let overrides = session.iter().filter(|&(name, value)| {
            let is_setting = !MOMENTARY.contains(&&**name);
            is_setting && before.get(name) == after.get(name) && after.get(name) != Some(value)
        });
        let overrides = Overrides(overrides.map(|(k, v)| (k.clone(), v.clone())).collect());
        Ok(Self { session, overrides })
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.session.get(name).map(String::as_str)
    }

    pub fn into_overrides(self) -> Overrides {
        self.overrides
    }

    /// The variables that are not as in `fresh`, each with the SQL for its fresh value.
    pub fn differences<'s>(&'s self, fresh: &'s Overrides) -> Vec<(&'s str, String)> {
        let lost = fresh.0.iter().filter(|&(name, value)| self.get(name) != Some(value));
        let gained = self.overrides.0.keys().filter(|&name| !fresh.0.contains_key(name));
        let lost = lost.map(|(name, value)| (&**name, literal(value)));
        let mut all: Vec<_> = lost.chain(gained.map(|name| (&**name, "DEFAULT".into()))).collect();
        // Setting a character set also sets its collation, so the names' order is the right one.
        all.sort();
        all
    }
}

/// Runs `read` with `sql_select_limit` lifted, since that cuts `SHOW` short too. Also returns
/// the limit.
pub(super) fn without_row_limit<T>(
    driver: &mut Conn,
    read: impl FnOnce(&mut Conn) -> Result<T>,
) -> Result<(T, u64)> {
    let limit = driver.query_first("SELECT @@sql_select_limit LIMIT 1")?.unwrap_or(u64::MAX);
    if limit == u64::MAX {
        return Ok((read(driver)?, limit));
    }
    driver.query_drop(format!("SET sql_select_limit = {}", u64::MAX))?;
    let result = read(driver)?;
    driver.query_drop(format!("SET sql_select_limit = {limit}"))?;
    Ok((result, limit))
}

/// The global variables, the session's, and the global ones again.
fn show_variables(driver: &mut Conn) -> Result<[Values; 3]> {
    let sql = "SHOW GLOBAL VARIABLES; SHOW SESSION VARIABLES; SHOW GLOBAL VARIABLES";
    let mut results = driver.query_iter(sql)?;
    let mut sets = [Values::new(), Values::new(), Values::new()];
    for values in &mut sets {
        for row in results.iter().into_iter().flatten() {
            let (name, value): (Vec<u8>, Option<Vec<u8>>) = mysql::from_row_opt(row?)?;
            let [name, value] = [name, value.unwrap_or_default()]
                .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
            values.insert(name, value);
        }
    }
    Ok(sets)
}

/// `value` as SQL, in a form that no `sql_mode` or character set reads differently.
fn literal(value: &str) -> String {
    let digits = value.strip_prefix('-').unwrap_or(value).replacen('.', "", 1);
    if !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return value.into();
    }
    text_literal(value)
}

pub(super) fn text_literal(text: &str) -> String {
    format!("_utf8mb4 X'{}'", String::from_iter(text.bytes().map(|byte| format!("{byte:02x}"))))
}

pub(super) fn identifier(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}
