//! What an engine counts.

use crate::CloseReason;
use crate::features::COUNTERS;
use crate::pool::Usage;

/// Totals since an engine started. They stay 0 without the `counters` feature.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Connections opened.
    pub opened: u64,
    /// Connections closed, in the order of [`CloseReason::LABELS`].
    pub closed: [u64; CloseReason::LABELS.len()],
    /// Frames handled.
    pub frames: u64,
    /// Bytes received.
    pub received_bytes: u64,
    /// Bytes written.
    pub sent_bytes: u64,
    /// Times that the handler paused a connection.
    pub pauses: u64,
    /// Hooks that panicked on this engine's thread, the tick and the close hook included.
    pub panics: u64,
    /// Times that a connection had to queue for memory.
    pub memory_waits: u64,
}

/// A snapshot of an engine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Totals since the start.
    pub counters: Counters,
    /// Slots, which closing connections also take.
    pub connections: Usage,
    /// The bytes of the pages that hold waiting input and output.
    pub pages: Usage,
    /// Those of them that hold input, or commands for other engines.
    pub input: Usage,
    /// Those of them that hold output.
    pub output: Usage,
    /// The bytes that jobs and the driver hold besides.
    pub charged: usize,
    /// The total of pages and charges at which heavy connections start to wait.
    pub heavy_limit: usize,
    /// Receive blocks. Those that the driver has taken ahead of need count as used.
    pub receive_blocks: Usage,
    /// Buffers for a largest frame.
    pub frame_buffers: Usage,
    /// The small buffers of which each connection can have one.
    pub own_buffers: Usage,
    /// Timers.
    pub timers: Usage,
    /// Pairs of a connection and a group that it is in.
    pub memberships: Usage,
    /// Jobs for workers.
    pub jobs: Usage,
    /// Connections that are in a queue for memory.
    pub waiting_for_memory: usize,
    /// Connections that have a frame for a worker, and no job yet.
    pub waiting_for_job: usize,
    /// Messages that wait for their connections.
    pub messages: Usage,
}

/// An engine's running [`Counters`], which take no memory without their feature.
pub(super) struct Tally([Counters; COUNTERS as usize]);

impl Tally {
    pub fn new() -> Self {
        Self([Counters::default(); COUNTERS as usize])
    }

    #[inline(always)]
    pub fn record(&mut self, change: impl FnOnce(&mut Counters)) {
        if let Some(counters) = self.0.first_mut() {
            change(counters);
        }
    }

    #[inline]
    pub fn totals(&self) -> Counters {
        self.0.first().copied().unwrap_or_default()
    }
}
