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

/// The waiting threads, and when each arrived. It lives under the pool's lock.
#[derive(Default)]
pub(super) struct Queue(VecDeque<(Thread, Instant)>);

/// What a borrower needs to know about the queue, without the pool's lock.
pub(super) struct Gate {
    epoch: Instant,
    /// Nanoseconds from `epoch` until newcomers must join the queue.
    shuts_at: AtomicU64,
    /// The first waiter is asleep, or about to be.
    wants_waking: AtomicBool,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.0.len()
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
        let shuts_at = self.first().map(|&(_, arrived)| gate.nanos(arrived + FAIR_AFTER));
        gate.shuts_at.store(shuts_at.unwrap_or(NOBODY_WAITS), Relaxed);
    }
}

impl Gate {
    pub fn new(epoch: Instant) -> Self {
        Self { epoch, shuts_at: AtomicU64::new(NOBODY_WAITS), wants_waking: AtomicBool::new(false) }
    }

    #[inline]
    pub fn is_open(&self, now: Instant) -> bool {
        let shuts_at = self.shuts_at.load(Relaxed);
        shuts_at == NOBODY_WAITS || self.nanos(now) < shuts_at
    }

    /// Call before looking at the slots. Their locks then see to it that a connection which is
    /// put back is either found, or followed by a true [`take_wish`](Self::take_wish).
    pub fn wish_to_be_woken(&self) {
        self.wants_waking.store(true, Relaxed);
    }

    /// Whether the first waiter needs waking. One caller gets `true`, so the rest stay fast.
    #[inline]
    pub fn take_wish(&self) -> bool {
        self.wants_waking.load(Relaxed) && self.wants_waking.swap(false, Relaxed)
    }

    fn nanos(&self, time: Instant) -> u64 {
        time.duration_since(self.epoch).as_nanos() as u64
    }
}
