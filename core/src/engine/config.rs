//! An engine's settings, apart from the sizes of its memory.

use core::time::Duration;

use crate::cluster::Cluster;
use crate::framing::Framing;
use crate::guard::Guard;

/// How an [`Engine`](crate::Engine) behaves.
///
/// ```
/// use core::time::Duration;
/// use millpond_core::{Config, framing::Lines};
///
/// let config = Config { idle_timeout: Some(Duration::from_secs(60)), ..Config::new(&Lines::LF) };
/// ```
#[derive(Clone, Copy)]
pub struct Config<'m> {
    /// The framing that connections start with.
    pub framing: &'m dyn Framing,
    /// A connection with this many bytes of its own replies queued is not read. 128 KiB by default.
    pub watermark: usize,
    /// How many bytes a member may fall behind its groups' broadcasts. 8 MiB by default.
    pub lag_limit: usize,
    /// How long a peer may make no progress in the middle of a frame. 120 s by default.
    pub frame_timeout: Duration,
    /// How long a peer may make no progress in reading. 120 s by default.
    pub write_timeout: Duration,
    /// How long a close waits for the peer's end of input. 5 s by default.
    pub linger: Duration,
    /// How long an outbound connection may take. 10 s by default.
    pub connect_timeout: Duration,
    /// How long a connection may carry nothing in either direction. Off by default.
    pub idle_timeout: Option<Duration>,
    /// The period of the [`tick`](crate::Handler::tick) hook. Off by default.
    pub tick: Option<Duration>,
    /// How many receives the driver can keep outstanding on one connection. 1 by default.
    pub receive_depth: u8,
    /// This engine's number among a server's engines, and what they share. None by default.
    pub cluster: Option<(u8, &'m dyn Cluster)>,
    /// Where panics unwind, this must catch them. By default it only calls the hook.
    pub guard: Guard,
    /// Varies the hash of group keys. Make it random if peers can choose the keys.
    pub seed: u64,
}

impl<'m> Config<'m> {
    /// The defaults, with this framing.
    pub const fn new(framing: &'m dyn Framing) -> Self {
        Self {
            framing,
            watermark: 128 * 1024,
            lag_limit: 8 * 1024 * 1024,
            frame_timeout: Duration::from_secs(120),
            write_timeout: Duration::from_secs(120),
            linger: Duration::from_secs(5),
            connect_timeout: Duration::from_secs(10),
            idle_timeout: None,
            tick: None,
            receive_depth: 1,
            cluster: None,
            guard: |hook| {
                hook();
                true
            },
            seed: 0,
        }
    }
}
