//! A server's settings as plain data, and their defaults.

use std::sync::Arc;
use std::time::Duration;

use millpond_core::Config;
use millpond_core::framing::{Framing, Lines};

use crate::driver::Backend;
use crate::driver::socket::Options;
use crate::workers::Size;

pub(crate) const DEFAULT_MAX_CONNECTIONS: usize = 10_000;

/// The connection limit and the outbound reserve as they were asked for. [`Settings`] gets their
/// final values.
#[derive(Clone, Copy)]
pub(crate) struct ConnectionLimits {
    pub total: Option<usize>,
    pub outbound: Reserve,
}

#[derive(Clone, Copy)]
pub(crate) enum Reserve {
    Total(usize),
    PerClient(usize),
}

pub(crate) struct Settings {
    pub framing: Arc<dyn Framing>,
    /// The engines' timeouts and watermark. Its other fields are set for each engine.
    pub engine: Config<'static>,
    pub backend: Backend,
    pub io_threads: Option<usize>,
    pub max_connections: usize,
    pub max_per_address: Option<usize>,
    pub reserve_outbound: usize,
    pub max_frame: usize,
    pub memory: Option<usize>,
    pub max_timers: Option<usize>,
    pub max_memberships: Option<usize>,
    pub workers: Option<Size>,
    pub socket: Options,
    pub grace: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            framing: Arc::new(Lines::LF),
            engine: Config::new(&Lines::LF),
            backend: Backend::Auto,
            io_threads: None,
            max_connections: DEFAULT_MAX_CONNECTIONS,
            max_per_address: None,
            reserve_outbound: 0,
            max_frame: 1024 * 1024,
            memory: None,
            max_timers: None,
            max_memberships: None,
            workers: None,
            socket: Options { nodelay: true, keepalive: Some(Duration::from_secs(120)) },
            grace: Duration::from_secs(10),
        }
    }
}

impl ConnectionLimits {
    /// `default` is the limit if none was set.
    pub fn apply(self, settings: &mut Settings, default: usize) {
        let total = self.total.unwrap_or(default);
        settings.max_connections = total;
        settings.reserve_outbound = match self.outbound {
            Reserve::Total(outbound) => outbound,
            Reserve::PerClient(each) => total - total / each.saturating_add(1),
        };
    }
}
