//! The callers that wait, and the rule for who may pass them.
//!
//! Only the first in the queue looks for a connection. A newcomer may take one ahead of it, which
//! saves two context switches, but only until the first has waited a millisecond.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

const FAIR_AFTER: Duration = Duration::from_millis(1);
const NOBODY_WAITS: u64 = u64::MAX;

/// The waiting threads, and when each arrived. The queue is under the pool's lock.
#[derive(Default)]
pub(crate) struct Queue(VecDeque<(Thread, Instant)>);

/// What a borrower needs to know about the queue, without the pool's lock.
pub(crate) struct Gate {
    epoch: Instant,
    /// Nanoseconds from `epoch` until newcomers must join the queue.
    closes_at: AtomicU64,
    /// The first waiter is parked, or about to be.
    unpark_requested: AtomicBool,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn first(&self) -> Option<&(Thread, Instant)> {
        self.0.front()
    }

    pub fn is_my_turn(&self) -> bool {
        self.first().is_some_and(|(first, _)| first.id() == thread::current().id())
    }

    pub fn join(&mut self, gate: &Gate, arrived: Instant) {
        self.0.push_back((thread::current(), arrived));
        self.publish(gate);
    }

    pub fn leave(&mut self, gate: &Gate) {
        let me = thread::current().id();
        if let Some(position) = self.0.iter().position(|(waiter, _)| waiter.id() == me) {
            self.0.remove(position);
        }
        self.publish(gate);
    }

    fn publish(&self, gate: &Gate) {
        let closes_at = self.first().map(|&(_, arrived)| gate.nanos(arrived + FAIR_AFTER));
        gate.closes_at.store(closes_at.unwrap_or(NOBODY_WAITS), Relaxed);
    }
}

impl Gate {
    pub fn new(epoch: Instant) -> Self {
        Self {
            epoch,
            closes_at: AtomicU64::new(NOBODY_WAITS),
            unpark_requested: AtomicBool::new(false),
        }
    }

    #[inline]
    pub fn is_open(&self, now: Instant) -> bool {
        let closes_at = self.closes_at.load(Relaxed);
        closes_at == NOBODY_WAITS || self.nanos(now) < closes_at
    }

    /// Call before looking at the slots. Their locks then ensure that a connection which is
    /// put back is either found, or followed by an unpark.
    pub fn request_unpark(&self) {
        self.unpark_requested.store(true, Relaxed);
    }

    /// Whether the first waiter needs unparking. One caller gets `true`, so the rest stay fast.
    #[inline]
    pub fn take_unpark_request(&self) -> bool {
        self.unpark_requested.load(Relaxed) && self.unpark_requested.swap(false, Relaxed)
    }

    fn nanos(&self, time: Instant) -> u64 {
        time.duration_since(self.epoch).as_nanos() as u64
    }
}
