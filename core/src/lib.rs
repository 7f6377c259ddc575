//! The core of millpond: pools, framing and the connection state machine.
//!
//! It does no I/O, reads no clock and never allocates. You lend an [`Engine`] its memory, a
//! driver performs the [operations](io::Op) that it asks for, and your [`Handler`] gets whole
//! frames. To serve on an operating system, use the `millpond` crate, which has the drivers.

#![no_std]
#![forbid(unsafe_code)]

pub mod cluster;
mod conn;
pub mod engine;
mod error;
mod features;
pub mod framing;
mod group;
mod guard;
mod handler;
mod id;
pub mod io;
mod memory;
pub mod pool;
mod time;
mod wait;

pub use engine::{Capacity, Config, Engine, Storage};
pub use error::{CloseReason, Error, IoError};
pub use handler::{Conn, Context, Handler, Opened, Origin, handler_fn};
pub use id::ConnId;
pub use memory::Ring;
pub use time::Instant;
