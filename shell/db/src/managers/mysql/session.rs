//! What a fresh session is like, and how a used one is made so again.
//!
//! The server's reset falls short of that. It undoes `init_connect` and the account's own limits.
//! MySQL's also forgets the client's character set, and MariaDB's the database's. So each
//! connection measures what its first reset has lost, and puts that back after every reset.

use std::io;

use mysql::prelude::Queryable;
use mysql::{ChangeUserOpts, Conn, Error, Opts, Result, Row, Value};

use super::variables::{Overrides, Snapshot, identifier, text_literal, without_row_limit};
use crate::managers::batch;

/// What the driver asks for when it logs in.
const SET_NAMES: &str = "SET NAMES utf8mb4 COLLATE utf8mb4_general_ci";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ResetKind {
    /// `COM_RESET_CONNECTION`, which clears all but the current database and the login.
    Session,
    /// `COM_CHANGE_USER`, which restores those too, but takes at least one more round trip.
    Login,
}

pub(super) struct Session {
    login: ChangeUserOpts,
    /// The `USE` of the database that the login names.
    use_database: Option<String>,
    /// What the login sets and a reset does not: the character set and the role.
    handshake: Vec<String>,
    /// The server's `init_connect`, if the server runs it for this user.
    init_connect: Option<String>,
    /// The manager's init SQL.
    init: Vec<String>,
    fresh: Overrides,
    /// The shortest reset after which the session can be restored.
    least_reset: ResetKind,
    /// For each [`ResetKind`] that was measured, the batches of SQL that follow the reset.
    restore: [Option<Vec<String>>; 2],
    /// The query of a check, and what it said of the server's defaults at the login.
    status_query: String,
    defaults: Vec<Value>,
}

impl Session {
    /// Notes the state of a session that has just logged in, and then runs `init` on it. Also
    /// returns whether the server takes writes.
    pub fn start(driver: &mut Conn, opts: &Opts, init: &[String]) -> Result<(Self, bool)> {
        let fresh = Snapshot::take(driver)?;
        let is_mariadb = fresh.get("version").is_some_and(|version| version.contains("MariaDB"));
        let database = opts.get_db_name().filter(|name| !name.is_empty());
        let status_query = status_query(&fresh, database.filter(|_| is_mariadb));
        let (writable, defaults) = status(driver, &status_query)?;
        let session = Self {
            login: ChangeUserOpts::new()
                .with_user(opts.get_user().map(String::from))
                .with_pass(opts.get_pass().map(String::from))
                .with_db_name(opts.get_db_name().map(String::from)),
            use_database: database.map(|name| format!("USE {}", identifier(name))),
            handshake: handshake(driver, &fresh, is_mariadb)?,
            init_connect: init_connect(driver, defaults.first())?,
            init: init.to_vec(),
            fresh: fresh.into_overrides(),
            least_reset: ResetKind::Session,
            restore: [None, None],
            status_query,
            defaults,
        };
        run(driver, &batch(init))?;
        Ok((session, writable))
    }

    /// Returns whether the server takes writes. Fails if a new session would no longer start as
    /// this one did.
    pub fn check(&self, driver: &mut Conn) -> Result<bool> {
        let (writable, defaults) = status(driver, &self.status_query)?;
        if defaults != self.defaults {
            let message = "the server's init_connect or a default collation has changed";
            return Err(io::Error::other(message).into());
        }
        Ok(writable)
    }

    pub fn reset(&mut self, driver: &mut Conn, kind: ResetKind) -> Result<()> {
        let kind = kind.max(self.least_reset);
        driver.set_local_infile_handler(None);
        match kind {
            ResetKind::Session => driver.reset()?,
            ResetKind::Login => driver.change_user(self.login.clone())?,
        }
        if let Some(batches) = &self.restore[kind as usize] {
            return batches.iter().try_for_each(|sql| run(driver, sql));
        }
        match self.restore_and_measure(driver) {
            Ok(batches) => self.restore[kind as usize] = Some(batches),
            // Some variables are read-only and set by the login, such as an account's limits.
            Err(Error::MySqlError(_)) if kind == ResetKind::Session => {
                self.least_reset = ResetKind::Login;
                return self.reset(driver, ResetKind::Login);
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Makes a session that was just reset like a fresh one, and returns the SQL that did it.
    fn restore_and_measure(&self, driver: &mut Conn) -> Result<Vec<String>> {
        // Only USE brings back the database's character set, and init SQL may itself leave another
        // database current. So USE goes with any round trip that is needed anyway.
        let needs_round_trip =
            !self.handshake.is_empty() || self.init_connect.is_some() || !self.init.is_empty();
        let use_first = self.use_database.as_ref().filter(|_| needs_round_trip);
        let first =
            Vec::from_iter(self.handshake.iter().chain(use_first).chain(&self.init_connect));
        run(driver, &batch(first.iter().copied()))?;

        let use_later = self.use_database.as_ref().filter(|_| !needs_round_trip);
        let repair = |(name, value): (&str, String)| match name {
            "character_set_database" | "collation_database" => use_later.cloned(),
            _ => Some(format!("SET SESSION {} = {value}", identifier(name))),
        };
        let measure = |driver: &mut Conn| -> Result<Vec<String>> {
            Ok(Snapshot::take(driver)?
                .differences(&self.fresh)
                .into_iter()
                .filter_map(repair)
                .collect())
        };
        let mut repairs = measure(driver)?;
        repairs.dedup();
        if !repairs.is_empty() {
            run(driver, &batch(&repairs))?;
            if let Some(sql) = measure(driver)?.first() {
                let message =
                    format!("a reset cannot restore the session, since `{sql}` has no effect");
                return Err(io::Error::other(message).into());
            }
        }
        run(driver, &batch(&self.init))?;

        let rest = repairs.iter().chain(&self.init);
        // Nothing is joined to init_connect, which may end in a way that only the last statement can.
        Ok(match self.init_connect {
            Some(_) => vec![batch(first), batch(rest)],
            None => vec![batch(first.into_iter().chain(rest))],
        })
    }
}

/// Runs a batch. The driver's `query_drop` would hide an error in any statement but the first.
fn run(driver: &mut Conn, sql: &str) -> Result<()> {
    if sql.is_empty() {
        return Ok(());
    }
    let mut results = driver.query_iter(sql)?;
    while let Some(mut rows) = results.iter() {
        rows.try_for_each(|row| row.map(drop))?;
    }
    Ok(())
}

/// The query for [`status`]. Aurora marks a demoted writer only with `innodb_read_only`.
fn status_query(fresh: &Snapshot, database: Option<&str>) -> String {
    let global = |name| match fresh.get(name) {
        Some(_) => format!("@@global.{name}"),
        None => "NULL".into(),
    };
    let mut columns =
        ["read_only", "innodb_read_only", "init_connect", "collation_server"].map(global).to_vec();
    columns.extend(database.map(|name| {
        let select = "SELECT default_collation_name FROM information_schema.schemata";
        format!("({select} WHERE schema_name = {} LIMIT 1)", text_literal(name))
    }));
    // The limit overrides `sql_select_limit`, and the casts `character_set_results`.
    let columns = Vec::from_iter(columns.iter().map(|column| format!("CAST({column} AS BINARY)")));
    format!("SELECT {} LIMIT 1", columns.join(", "))
}

/// Whether the server takes writes, and its defaults, of which the first is `init_connect`.
fn status(driver: &mut Conn, query: &str) -> Result<(bool, Vec<Value>)> {
    let mut values = driver.query_first(query)?.map(Row::unwrap).unwrap_or_default();
    let defaults = values.split_off(values.len().min(2));
    let is_off = |flag: &Value| match flag {
        Value::Bytes(flag) => matches!(&flag[..], b"0" | b"OFF"),
        _ => true,
    };
    Ok((values.iter().all(is_off), defaults))
}

/// MariaDB's reset keeps the character set, which saves a round trip unless the user has roles.
fn handshake(driver: &mut Conn, fresh: &Snapshot, is_mariadb: bool) -> Result<Vec<String>> {
    if is_mariadb {
        let query = "SELECT CURRENT_ROLE() FROM information_schema.applicable_roles LIMIT 1";
        let current: Option<Option<String>> = driver.query_first(query)?;
        let role = current.map(|role| role.map_or("NONE".into(), |role| identifier(&role)));
        return Ok(Vec::from_iter(role.map(|role| format!("SET ROLE {role}"))));
    }
    let mut statements = vec![SET_NAMES.into()];
    if fresh.get("activate_all_roles_on_login").is_some() {
        // MySQL gives the roles as a quoted list, or NONE.
        let roles: Option<String> = driver.query_first("SELECT CURRENT_ROLE() LIMIT 1")?;
        statements.extend(roles.map(|roles| format!("SET ROLE {roles}")));
    }
    Ok(statements)
}

/// The server's `init_connect`, unless the user is an administrator, for whom the server skips it.
fn init_connect(driver: &mut Conn, setting: Option<&Value>) -> Result<Option<String>> {
    let sql = match setting {
        Some(Value::Bytes(sql)) if !sql.is_empty() => String::from_utf8_lossy(sql).into_owned(),
        _ => return Ok(None),
    };
    let (grants, _) =
        without_row_limit(driver, |driver| driver.query::<Vec<u8>, _>("SHOW GRANTS"))?;
    let is_administrator = grants.iter().any(|grant| {
        let grant = String::from_utf8_lossy(grant);
        let global = grant.strip_prefix("GRANT ").and_then(|rest| rest.split_once(" ON *.* TO "));
        global.iter().flat_map(|(privileges, _)| privileges.split(',')).any(|privilege| {
            ["ALL PRIVILEGES", "SUPER", "CONNECTION ADMIN", "CONNECTION_ADMIN"]
                .contains(&privilege.trim())
        })
    });
    Ok(Some(sql).filter(|_| !is_administrator))
}
