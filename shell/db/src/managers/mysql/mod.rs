//! The manager for MySQL and MariaDB.

mod connect;
mod connection;
mod options;
mod session;
mod statements;
mod variables;

use std::time::Duration;
use std::{fmt, io};

use mysql::{Opts, OptsBuilder};

pub use self::connection::{MySqlConnection, MySqlTransaction};
use crate::error::Error;
use crate::manager::Manager;
use crate::managers::IO_TIMEOUT;
use crate::managers::failover::Failover;

/// Manages connections to MySQL or MariaDB.
///
/// ```no_run
/// use millpond_db::mysql::prelude::Queryable;
/// use millpond_db::{MySql, Pool};
///
/// let manager = MySql::new("mysql://game:secret@localhost/game")?.init("SET time_zone = '+00:00'");
/// let pool = Pool::new(manager)?;
/// let sum: Option<u32> = pool.get()?.exec_first("SELECT ? + ?", (2, 3))?;
/// assert_eq!(sum, Some(5));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct MySql {
    opts: Opts,
    /// The connect timeout that the URL or the options name.
    connect_timeout: Option<Duration>,
    init: Vec<String>,
    failover: Failover,
}

impl MySql {
    /// A manager for `mysql://user:password@host:port/database`, with the driver's
    /// [parameters](Opts::from_url), and `ssl-mode`, `ssl-ca`, `ssl-cert` and `ssl-key`. For other
    /// options, convert an [`Opts`].
    ///
    /// # Errors
    /// [`Error::Settings`], which names any parameter that would have no effect.
    pub fn new(url: &str) -> Result<Self, Error> {
        options::from_url(url).map(Self::from)
    }

    /// Adds SQL that runs on each new connection, and again after each reset.
    #[must_use]
    pub fn init(mut self, sql: &str) -> Self {
        self.init.push(sql.into());
        self
    }

    /// How long one connect, read or write may take, and so how long a query may run without
    /// sending anything. 30 s by default. For connects, the URL's `tcp_connect_timeout_ms` wins.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.opts = OptsBuilder::from_opts(self.opts)
            .tcp_connect_timeout(self.connect_timeout.or(Some(timeout)))
            .read_timeout(Some(timeout))
            .write_timeout(Some(timeout))
            .into();
        self
    }
}

/// Keeps the options, but fills in missing timeouts and turns `prefer_socket` off: through a
/// tunnel or a proxy on loopback, it would reach whichever server has the local socket.
impl From<Opts> for MySql {
    fn from(opts: Opts) -> Self {
        let (init, connect_timeout) = (opts.get_init(), opts.get_tcp_connect_timeout());
        let opts = OptsBuilder::from_opts(opts.clone())
            .tcp_connect_timeout(connect_timeout.or(Some(IO_TIMEOUT)))
            .read_timeout(opts.get_read_timeout().copied().or(Some(IO_TIMEOUT)))
            .write_timeout(opts.get_write_timeout().copied().or(Some(IO_TIMEOUT)))
            .prefer_socket(false)
            .init(Vec::<String>::new());
        Self { opts: opts.into(), connect_timeout, init, failover: Failover::default() }
    }
}

impl Manager for MySql {
    type Connection = MySqlConnection;
    type Error = mysql::Error;

    fn connect(&self) -> mysql::Result<MySqlConnection> {
        if let Some(fault) = options::fault(&self.opts) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, fault).into());
        }
        if self.opts.get_ssl_opts().is_some() {
            options::ensure_crypto_provider();
        }
        let driver = connect::connect(&self.opts)?;
        let (connection, writable) = MySqlConnection::start(driver, &self.opts, &self.init)?;
        self.failover.connected(writable);
        Ok(connection)
    }

    /// After a failover the old primary may still answer, so a ping is not enough.
    fn check(&self, connection: &mut MySqlConnection) -> mysql::Result<()> {
        Ok(self.failover.check(connection.check()?)?)
    }

    fn reset(&self, connection: &mut MySqlConnection) -> mysql::Result<()> {
        connection.reset()
    }

    fn io_timeout(&self) -> Option<Duration> {
        self.opts.get_read_timeout().min(self.opts.get_write_timeout()).copied()
    }
}

impl fmt::Debug for MySql {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MySql")
            .field("host", &self.opts.get_ip_or_hostname())
            .field("port", &self.opts.get_tcp_port())
            .field("database", &self.opts.get_db_name())
            .finish_non_exhaustive()
    }
}
