//! An engine for TCP servers with very many connections, in memory that is sized at start.
//!
//! ```no_run
//! use millpond::{Lines, Server};
//!
//! fn main() -> std::io::Result<()> {
//!     let server = Server::builder().framing(Lines::default()).bind("127.0.0.1:7878")?;
//!     server.run(|conn, line| conn.send(line))
//! }
//! ```
//!
//! Start at [`Builder`] for the settings, [`Handler`] for the hooks and [`Conn`] for what a hook
//! can do. A [`Handle`] reaches the server from any other thread.

#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod driver;
mod error;
mod log;
pub mod pool;
mod runtime;
mod server;
mod storage;
mod sync;
pub mod testing;
#[cfg(feature = "tls")]
mod tls;
pub mod workers;

pub use driver::Backend;
pub use millpond_core;
pub use millpond_core::framing::{
    self, Delimiter, Fixed, Framing, LengthField, Lines, Raw, Varint,
};
pub use millpond_core::{
    CloseReason, Conn, ConnId, Context, Error, Handler, Instant, IoError, Opened, Origin,
    handler_fn,
};
#[doc(inline)]
pub use millpond_db as db;
pub use runtime::MemoryBudget;
pub use server::{Builder, Handle, Listener, Metrics, Running, Server};
pub use storage::HeapStorage;
#[cfg(feature = "tls")]
pub use {rustls, tls::Tls};

/// Lets one setting size both the workers and the database pool that they use.
impl From<workers::Size> for db::Size {
    fn from(threads: workers::Size) -> Self {
        Self::from(threads.min..=threads.max)
    }
}
