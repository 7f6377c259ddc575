//! A blocking pool of database connections, for workers or any other threads.
//!
//! A [`Pool`] lends connections that a [`Manager`] opens, checks and resets. It needs no server.
//! The `millpond` crate re-exports this one as `millpond::db`.
//!
//! | Feature | Adds |
//! |---|---|
//! | `mysql` | `MySql`, a manager for MySQL and MariaDB |
//! | `postgres` | `Postgres`, a manager for PostgreSQL |
//! | `tls`, which `millpond` calls `db-tls` | TLS to the database, for both |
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
// The `maintenance` thread decides what to open, check and close, and each such `task` has a
// thread of its own. So a checkout does no I/O, and the database cannot keep it past its deadline.
mod error;
mod guard;
mod health;
mod maintenance;
mod manager;
#[cfg(any(feature = "mysql", feature = "postgres"))]
mod managers;
mod pool;
mod queue;
mod settings;
mod shared;
mod size;
mod slot;
mod state;
mod stats;
mod sync;
mod task;
mod time;

/// The driver that [`MySql`] is built on.
#[cfg(feature = "mysql")]
pub use mysql;
/// The driver that [`Postgres`] is built on.
#[cfg(feature = "postgres")]
pub use postgres;

pub use self::error::{Cause, Error};
pub use self::guard::Guard;
pub use self::manager::Manager;
#[cfg(feature = "mysql")]
pub use self::managers::mysql::{MySql, MySqlConnection, MySqlTransaction};
#[cfg(feature = "postgres")]
pub use self::managers::postgres::{Postgres, PostgresConnection, PostgresError};
pub use self::pool::{Builder, Pool};
pub use self::size::Size;
pub use self::stats::Stats;
