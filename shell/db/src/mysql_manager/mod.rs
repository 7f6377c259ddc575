//! The manager for MySQL and MariaDB.

mod connection;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{fmt, io};

use mysql::prelude::Queryable;
use mysql::{Opts, OptsBuilder, UrlError};

pub use self::connection::MySqlConnection;
use crate::error::Error;
use crate::manager::Manager;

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
    init: Vec<String>,
    was_writable: AtomicBool,
}

const IO_TIMEOUT: Duration = Duration::from_secs(30);

impl MySql {
    /// A manager for `mysql://user:password@host:port/database`, with the driver's
    /// [parameters](Opts::from_url). For other options, such as TLS, convert an [`Opts`].
    pub fn new(url: &str) -> Result<Self, Error> {
        // The driver's errors quote pieces of the URL, and a piece may be part of the password.
        let address = url.split_once("://").map_or(url, |(_, address)| address);
        let splits_password = address.split(['/', '?', '#']).skip(1).any(|rest| rest.contains('@'));
        let fault = match Opts::from_url(url) {
            _ if splits_password => "needs each / ? # @ in its password percent-encoded".into(),
            Ok(opts) => return Ok(opts.into()),
            Err(UrlError::ParseError(error)) => format!("is malformed: {error}"),
            Err(UrlError::InvalidValue(name, _)) => format!("has a bad value for {name}"),
            Err(UrlError::UnknownParameter(_)) => "has an unknown parameter".into(),
            Err(UrlError::FeatureRequired(feature, name)) => {
                format!("has {name}, which needs the mysql crate's feature {feature}")
            }
            Err(_) => "must look like mysql://user:password@host:port/database".into(),
        };
        Err(Error::Settings(format!("the database URL {fault}")))
    }

    /// Adds SQL that runs on each new connection, and again after each reset.
    #[must_use]
    pub fn init(mut self, sql: &str) -> Self {
        self.init.push(sql.trim_end().trim_end_matches(';').into());
        self
    }

    /// How long one connect, read or write may take, and so how long a query may run without
    /// sending anything. 30 s by default.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        let opts = OptsBuilder::from_opts(self.opts).tcp_connect_timeout(Some(timeout));
        self.opts = opts.read_timeout(Some(timeout)).write_timeout(Some(timeout)).into();
        self
    }

    /// Whether the server is read-only, though one at this address took writes before.
    fn is_demoted(&self, connection: &mut MySqlConnection) -> mysql::Result<bool> {
        let read_only: Option<String> = connection.query_first("SELECT @@global.read_only")?;
        let writable = matches!(read_only.as_deref(), Some("0" | "OFF"));
        Ok(self.was_writable.fetch_or(writable, Relaxed) && !writable)
    }
}

/// Keeps the options, but fills in missing timeouts and turns `prefer_socket` off: through a
/// tunnel or a proxy on loopback, it would reach whichever server has the local socket.
impl From<Opts> for MySql {
    fn from(opts: Opts) -> Self {
        let init = opts.get_init();
        let opts = OptsBuilder::from_opts(opts.clone())
            .tcp_connect_timeout(opts.get_tcp_connect_timeout().or(Some(IO_TIMEOUT)))
            .read_timeout(opts.get_read_timeout().copied().or(Some(IO_TIMEOUT)))
            .write_timeout(opts.get_write_timeout().copied().or(Some(IO_TIMEOUT)))
            .prefer_socket(false)
            .init(Vec::<String>::new());
        let manager = Self { opts: opts.into(), init: Vec::new(), was_writable: false.into() };
        init.iter().fold(manager, |manager, sql| manager.init(sql))
    }
}

impl Manager for MySql {
    type Connection = MySqlConnection;
    type Error = mysql::Error;

    fn connect(&self) -> mysql::Result<MySqlConnection> {
        let mut connection = MySqlConnection::open(&self.opts, &self.init)?;
        // A demoted server still serves reads, so its connection is lent until its first check.
        self.is_demoted(&mut connection)?;
        Ok(connection)
    }

    /// After a failover the old primary may still answer, so a ping is not enough.
    fn check(&self, connection: &mut MySqlConnection) -> mysql::Result<()> {
        if self.is_demoted(connection)? {
            return Err(io::Error::other("the server has become read-only").into());
        }
        Ok(())
    }

    fn reset(&self, connection: &mut MySqlConnection) -> mysql::Result<()> {
        connection.start_over(&self.opts)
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
