//! Telling a demoted primary from a server that was always read-only.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Remembers whether any server behind one URL has taken writes.
#[derive(Default)]
pub(super) struct Failover {
    was_writable: AtomicBool,
}

impl Failover {
    /// Notes a new connection. A demoted server still serves reads, so its connection is lent
    /// until its first check.
    pub fn connected(&self, writable: bool) {
        self.was_writable.fetch_or(writable, Relaxed);
    }

    /// Fails if the server is read-only, though one at this URL took writes before.
    pub fn check(&self, writable: bool) -> io::Result<()> {
        if self.was_writable.fetch_or(writable, Relaxed) && !writable {
            return Err(io::Error::other("the server has become read-only"));
        }
        Ok(())
    }
}
