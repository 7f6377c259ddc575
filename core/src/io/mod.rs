//! The contract between the engine and a driver.
//!
//! One turn of a driver's loop:
//!
//! 1. Tell the time with [`Engine::advance`].
//! 2. Report new connections with [`Engine::open`], and results with [`Port::complete`].
//! 3. Start every [`Op`] from [`Engine::poll_op`], until it returns `None`.
//! 4. Sleep until something happens or [`Engine::next_deadline`] comes.
//!
//! Each operation gets exactly one [`Done`], at once or later, even if it is cancelled or cannot
//! be started. After a completion, poll again before sleeping. A driver decides nothing: it
//! reports an error or an end of input, and the engine answers with the next operation.
//!
//! [`StreamDriver`] is a finished driver for any non-blocking stream. With the `async` feature,
//! `AsyncDriver` is one for `embedded-io-async` streams.

#[cfg(feature = "async")]
mod asynchronous;
pub(crate) mod contract;
mod embedded;
mod pending;
mod stream;

#[cfg(feature = "async")]
pub use asynchronous::{AsyncDriver, AsyncSlot, Clock, Ending};
pub use contract::{Backlog, Done, Op, PROGRESS, Port};
pub use embedded::Polled;
pub use stream::{Stream, StreamDriver, StreamSlot};

#[cfg(doc)]
use crate::Engine;
