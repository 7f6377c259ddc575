//! The manager for PostgreSQL.

mod connection;
mod connector;
mod error;
mod link;
mod options;
mod replies;
#[cfg_attr(not(feature = "tls"), path = "no_tls.rs")]
mod tls;
mod tls_options;

use std::fmt;
use std::time::Duration;

pub use self::connection::PostgresConnection;
use self::connector::Connector;
pub use self::error::PostgresError;
use self::options::Options;
use crate::error::Error;
use crate::manager::Manager;
use crate::managers::failover::Failover;
use crate::managers::{IO_TIMEOUT, race};

/// Manages connections to PostgreSQL.
///
/// ```no_run
/// use millpond_db::{Pool, Postgres};
///
/// let manager = Postgres::new("postgres://game:secret@localhost/game")?.init("SET timezone = 'UTC'");
/// let pool = Pool::new(manager)?;
/// let sum: i32 = pool.get()?.query_one("SELECT $1::int + $2", &[&2, &3])?.get(0);
/// assert_eq!(sum, 5);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Postgres {
    options: Options,
    timeout: Duration,
    init: Vec<String>,
    failover: Failover,
}

impl Postgres {
    /// A manager for `postgres://user:password@host:port/database`, with the driver's
    /// [parameters](postgres::Config), libpq's stricter values of `sslmode`, and `sslrootcert`,
    /// `sslcert` and `sslkey`.
    ///
    /// # Errors
    /// [`Error::Settings`], which names any parameter that would have no effect.
    pub fn new(url: &str) -> Result<Self, Error> {
        let options = Options::from_url(url)?;
        Ok(Self { options, timeout: IO_TIMEOUT, init: Vec::new(), failover: Failover::default() })
    }

    /// Adds SQL that runs on each new connection, and again after each reset.
    #[must_use]
    pub fn init(mut self, sql: &str) -> Self {
        self.init.push(sql.into());
        self
    }

    /// How long one connect, read or write may take over TCP, and so how long a query may run
    /// without sending anything. 30 s by default. For connects, the URL's `connect_timeout` wins.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }
}

impl Manager for Postgres {
    type Connection = PostgresConnection;
    type Error = PostgresError;

    fn connect(&self) -> Result<PostgresConnection, PostgresError> {
        let connector = Connector::new(self.options.tls(), self.timeout);
        let attempts = self.options.resolve(self.timeout)?.into_iter().map(|config| {
            let connector = connector.clone();
            move || Ok(config.connect(connector)?)
        });
        let is_refusal =
            |error: &_| matches!(error, PostgresError::Driver(error) if error.code().is_some());
        let driver = race::first_to_connect(attempts.collect(), is_refusal)?;
        let (connection, writable) = PostgresConnection::start(driver, connector, &self.init)?;
        self.failover.connected(writable);
        Ok(connection)
    }

    /// After a failover the old primary may still answer, so a ping is not enough. A URL that
    /// spreads its connections over several servers means to use the standbys too.
    fn check(&self, connection: &mut PostgresConnection) -> Result<(), PostgresError> {
        Ok(self.failover.check(connection.check()? || self.options.balances_load())?)
    }

    fn reset(&self, connection: &mut PostgresConnection) -> Result<(), PostgresError> {
        connection.reset()
    }

    fn io_timeout(&self) -> Option<Duration> {
        Some(self.timeout)
    }
}

impl fmt::Debug for Postgres {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Postgres")
            .field("servers", &self.options.servers())
            .field("database", &self.options.database())
            .finish_non_exhaustive()
    }
}
