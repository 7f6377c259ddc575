//! What a user implements, and what its hooks are given.
//!
//! A hook sees a [`Conn`] or a [`Context`]. Behind both is a [`Host`], which is the engine on an
//! I/O thread and a recorder on a worker. [`frames`] has the loop that calls the frame hook.

mod command;
mod conn;
mod context;
mod frames;
mod hooks;
mod host;
mod replies;

pub use command::{Broadcast, Command};
pub use conn::Conn;
pub use context::Context;
pub(crate) use frames::{Handled, Route, Stop, run_frames};
pub use hooks::{Handler, Opened, Origin, handler_fn};
pub use host::Directory;
pub(crate) use host::Host;
pub(crate) use replies::Replies;
