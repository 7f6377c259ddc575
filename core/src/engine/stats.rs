//! What an engine counts.

use super::Core;
use super::buffers::{JOB, RECEIVE};
use super::capacity::RING_CLASSES;
use super::groups::Groups;
use super::timers::Timers;
use crate::CloseReason;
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
    /// Times that a connection had to queue for memory.
    pub memory_waits: u64,
}

/// A snapshot of an engine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Stats {
    pub counters: Counters,
    /// Slots, which closing connections also take.
    pub connections: Usage,
    /// Those that the driver has taken ahead of need count as used.
    pub receive_blocks: Usage,
    /// By size, as in [`Capacity::rings`](crate::Capacity::rings).
    pub rings: [Usage; RING_CLASSES],
    pub output_blocks: Usage,
    pub segments: Usage,
    pub timers: Usage,
    pub memberships: Usage,
    pub jobs: Usage,
    /// Connections that have a frame for a worker, and no job yet.
    pub waiting_for_job: usize,
    /// Messages that wait for their connections.
    pub messages: Usage,
}

impl Core<'_> {
    #[inline]
    pub fn stats(&self, messages: Usage) -> Stats {
        let (output_blocks, segments) = self.output.usage();
        Stats {
            counters: self.counters.present().copied().unwrap_or_default(),
            connections: self.slots.usage(),
            receive_blocks: self.buffers.usage(RECEIVE),
            rings: core::array::from_fn(|class| self.buffers.usage(class as u8)),
            output_blocks,
            segments,
            timers: self.timers.present().map(Timers::usage).unwrap_or_default(),
            memberships: self.groups.present().map(Groups::usage).unwrap_or_default(),
            jobs: self.buffers.usage(JOB),
            waiting_for_job: self.schedule.waiting_for_job,
            messages,
        }
    }

    #[inline]
    pub fn note_frames(&mut self, at: usize, frames: usize) {
        if frames > 0 {
            self.counters.update(|counters| counters.frames += frames as u64);
            self.slots[at].received = crate::io::PROGRESS as u16;
        }
    }
}
