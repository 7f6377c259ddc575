//! One connection to PostgreSQL, and how its session is made like a fresh one.

use std::ops::{Deref, DerefMut};
use std::{fmt, io};

use postgres::error::SqlState;
use postgres::fallible_iterator::FallibleIterator;
use postgres::{Client, SimpleQueryMessage, SimpleQueryRow};

use super::connector::Connector;
use super::error::PostgresError;
use crate::managers::batch;

/// All of `DISCARD ALL` but its `DEALLOCATE ALL`. That would also drop the statements with which
/// the driver looks up types, and the driver never prepares those again.
const DISCARD: &str = "RESET ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; CLOSE ALL; \
    UNLISTEN *; DISCARD PLANS; DISCARD TEMP; DISCARD SEQUENCES";

/// Lists the SQL that drops every prepared statement but those of the driver.
const LEFT_PREPARED: &str = "SELECT 'DEALLOCATE ' || pg_catalog.quote_ident(name) AS deallocate \
    FROM pg_catalog.pg_prepared_statements WHERE from_sql OR statement !~ \
    '^SELECT (t.typname, t.typtype, t.typelem,|enumlabel.FROM pg_catalog|attname, atttypid.FROM)'";

/// Whether the server takes writes, what `ALTER ROLE` and `ALTER DATABASE` give a new session, and
/// whether a login trigger runs in one.
const STATUS: &str = "SELECT pg_catalog.current_setting('transaction_read_only'), \
    ARRAY(SELECT setconfig::text FROM pg_catalog.pg_db_role_setting \
        WHERE setdatabase IN (0, (SELECT oid FROM pg_catalog.pg_database \
            WHERE datname = pg_catalog.current_database())) \
        AND setrole IN (0, (SELECT oid FROM pg_catalog.pg_roles WHERE rolname = session_user)) \
        ORDER BY setdatabase, setrole), \
    EXISTS(SELECT FROM pg_catalog.pg_event_trigger WHERE evtevent = 'login' AND evtenabled <> 'D')";

/// Dereferences to the driver's [`Client`]. A statement from another loan is an error on it.
///
/// ```
/// use millpond_db::{PostgresConnection, postgres};
///
/// fn score(connection: &mut PostgresConnection, name: &str) -> Result<i64, postgres::Error> {
///     connection.query_one("SELECT score FROM players WHERE name = $1", &[&name])?.try_get(0)
/// }
/// ```
pub struct PostgresConnection {
    driver: Client,
    connector: Connector,
    init: Vec<String>,
    /// What the server gave a new session when this one started.
    defaults: Defaults,
}

#[derive(PartialEq)]
struct Defaults {
    settings: String,
    has_login_trigger: bool,
}

impl PostgresConnection {
    /// A function with which another thread can cancel the running query. Use it in place of
    /// [`Client::cancel_token`], which would need the manager's TLS settings.
    pub fn canceller(&self) -> impl Fn() -> Result<(), postgres::Error> + Send + Sync + use<> {
        let (token, connector) = (self.driver.cancel_token(), self.connector.clone());
        move || token.cancel_query(connector.clone())
    }

    /// Also returns whether the server takes writes.
    pub(super) fn start(
        mut driver: Client,
        connector: Connector,
        init: &[String],
    ) -> Result<(Self, bool), PostgresError> {
        if !init.is_empty() {
            driver.batch_execute(&batch(init))?;
        }
        // Checks see the session as the init SQL leaves it, which may be read-only.
        let (writable, defaults) = status(&mut driver)?;
        Ok((Self { driver, connector, init: init.to_vec(), defaults }, writable))
    }

    /// Returns whether the server takes writes. Fails if a new session would no longer start as
    /// this one did.
    pub(super) fn check(&mut self) -> Result<bool, PostgresError> {
        let (writable, defaults) = status(&mut self.driver)?;
        if defaults != self.defaults {
            return Err(
                io::Error::other("the role's or the database's defaults have changed").into()
            );
        }
        Ok(writable)
    }

    pub(super) fn reset(&mut self) -> Result<(), PostgresError> {
        if self.defaults.has_login_trigger {
            let message = "a reset cannot run a login trigger, so the connection is replaced";
            return Err(io::Error::other(message).into());
        }
        // Even DISCARD ALL leaves the borrower's seed, which would make `random()` predictable.
        let seed = fastrand::f64();
        let functions =
            format!("SELECT pg_catalog.pg_advisory_unlock_all(), pg_catalog.setseed({seed})");
        let rollback = format!("ROLLBACK; {DISCARD}; {functions}; {LEFT_PREPARED}");
        // Outside a transaction, a bare ROLLBACK would put a warning in the server's log.
        let answer = match self.driver.simple_query(&format!("BEGIN; {rollback}")) {
            Err(error) if error.code() == Some(&SqlState::IN_FAILED_SQL_TRANSACTION) => {
                self.driver.simple_query(&rollback)?
            }
            answer => answer?,
        };
        // After a COPY that fails at its start, the driver gives each request the answer before.
        if !rows(&answer).any(|row| row.try_get("setseed").is_ok()) {
            return Err(io::Error::other("the driver's answers are out of step").into());
        }
        self.driver.clear_type_cache();
        self.driver.notifications().iter().count()?;

        let deallocate = rows(&answer).filter_map(|row| row.try_get("deallocate").ok()?);
        let rest = batch(Vec::from_iter(deallocate.map(String::from)).iter().chain(&self.init));
        if !rest.is_empty() {
            self.driver.batch_execute(&rest)?;
        }
        Ok(())
    }
}

fn rows(answer: &[SimpleQueryMessage]) -> impl Iterator<Item = &SimpleQueryRow> {
    answer.iter().filter_map(|message| match message {
        SimpleQueryMessage::Row(row) => Some(row),
        _ => None,
    })
}

/// Whether the server takes writes, and what it gives a new session.
fn status(driver: &mut Client) -> Result<(bool, Defaults), postgres::Error> {
    let answer = driver.simple_query(STATUS)?;
    let column = |index| rows(&answer).find_map(|row| row.try_get(index).ok()?).unwrap_or_default();
    let defaults = Defaults { settings: column(1).into(), has_login_trigger: column(2) == "t" };
    Ok((column(0) == "off", defaults))
}

impl Deref for PostgresConnection {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.driver
    }
}

impl DerefMut for PostgresConnection {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.driver
    }
}

impl fmt::Debug for PostgresConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresConnection").finish_non_exhaustive()
    }
}
