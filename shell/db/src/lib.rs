//! A blocking pool of database connections, for workers or any other threads.
//!
//! A [`Pool`] lends connections that a [`Manager`] opens, checks and resets. It needs no server.
//! The `millpond` crate re-exports this one as `millpond::db`.
//! The `mysql` feature adds `MySql`, a manager for MySQL and MariaDB.
//!
//! ```
//! use std::convert::Infallible;
//! use std::sync::LazyLock;
//! use millpond_db::{Manager, Pool};
//!
//! /// Its "connections" are lists of statements.
//! struct Notebook;
//!
//! impl Manager for Notebook {
//!     type Connection = Vec<&'static str>;
//!     type Error = Infallible;
//!
//!     fn connect(&self) -> Result<Self::Connection, Infallible> {
//!         Ok(Vec::new())
//!     }
//!
//!     fn check(&self, _: &mut Self::Connection) -> Result<(), Infallible> {
//!         Ok(())
//!     }
//!
//!     fn reset(&self, statements: &mut Self::Connection) -> Result<(), Infallible> {
//!         statements.clear();
//!         Ok(())
//!     }
//! }
//!
//! static POOL: LazyLock<Pool<Notebook>> =
//!     LazyLock::new(|| Pool::builder(Notebook).size(1).build().unwrap());
//!
//! POOL.get()?.push("BEGIN");
//! assert!(POOL.get()?.is_empty());
//! # Ok::<(), millpond_db::Error>(())
//! ```

#![forbid(unsafe_code)]

// A borrower only takes a connection from its `slot` and puts it back, or waits in the `queue`.
// The `keeper` decides what to open, check and close, and each such `errand` has its own thread.
// So a checkout does no I/O, and nothing that the database does can keep it past its deadline.
mod builder;
mod errand;
mod error;
mod guard;
mod keeper;
#[cfg(feature = "mysql")]
mod mariadb;
mod pool;
mod queue;
mod size;
mod slot;
mod sync;

use std::time::Duration;

/// The driver that [`MySql`] is built on.
#[cfg(feature = "mysql")]
pub use mysql;

pub use self::builder::Builder;
pub use self::error::{Cause, Error};
pub use self::guard::Guard;
#[cfg(feature = "mysql")]
pub use self::mariadb::{MySql, MySqlConnection};
pub use self::pool::{Pool, Stats};
pub use self::size::Size;

/// Opens, checks and resets one kind of connection. The [module](self) has an example.
///
/// Each call may block, but must end by itself some time after the link dies: give the sockets
/// timeouts. A panic counts as an error. Errors are logged, so they must not hold a password.
pub trait Manager: Send + Sync + 'static {
    /// What the pool lends. Dropping it closes it.
    type Connection: Send + 'static;
    /// Why a call failed.
    type Error: std::error::Error + Send + Sync + 'static;

    /// Opens a connection. It runs on one of the pool's threads.
    fn connect(&self) -> Result<Self::Connection, Self::Error>;

    /// Finds out whether a connection still works. It runs on one of the pool's threads.
    fn check(&self, connection: &mut Self::Connection) -> Result<(), Self::Error>;

    /// Undoes whatever a borrower left behind. It runs on the thread that drops the [`Guard`].
    fn reset(&self, connection: &mut Self::Connection) -> Result<(), Self::Error>;

    /// How soon a call on a connection can give up on its answer, if the connection is usable
    /// afterwards. The late answer would go to the next borrower, so the pool discards a
    /// connection that was lent for about this long.
    fn io_timeout(&self) -> Option<Duration> {
        None
    }
}
