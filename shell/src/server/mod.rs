//! A server's public API.

mod handle;
mod listener;
mod metrics;
mod running;
#[allow(clippy::module_inception)]
mod server;

pub use self::handle::Handle;
pub use self::listener::Listener;
pub use self::metrics::Metrics;
pub use self::running::Running;
pub use self::server::{Builder, Server};
