//! A pool's statistics.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A pool's state at one moment.
///
/// ```
/// let pool: millpond::workers::WorkerPool = millpond::workers::WorkerPool::new(2, 16)?;
/// assert_eq!(pool.stats().queued, 0);
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Worker threads.
    pub threads: usize,
    /// Worker threads that are running a task.
    pub busy: usize,
    /// Tasks that wait for a thread.
    pub queued: usize,
}

/// A pool's numbers, readable without its lock or its type.
#[derive(Default)]
pub(crate) struct Gauges([AtomicUsize; 3]);

impl Gauges {
    pub fn read(&self) -> Stats {
        let [threads, busy, queued] = self.0.each_ref().map(|gauge| gauge.load(Relaxed));
        Stats { threads, busy, queued }
    }

    #[inline]
    pub fn write(&self, Stats { threads, busy, queued }: Stats) {
        self.0
            .iter()
            .zip([threads, busy, queued])
            .for_each(|(gauge, value)| gauge.store(value, Relaxed));
    }
}
