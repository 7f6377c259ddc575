//! What a pool reports about itself.

use std::time::Duration;

/// A pool's state at one moment, and its counts since it started.
///
/// ```
/// fn mean_wait(stats: millpond_db::Stats) -> std::time::Duration {
///     stats.wait_time.div_f64(stats.waits.max(1) as f64)
/// }
/// assert!(mean_wait(Default::default()).is_zero());
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Connections that are lent out.
    pub in_use: usize,
    /// Connections that are in the pool.
    pub idle: usize,
    /// Callers that wait for a connection.
    pub waiting: usize,
    /// Connections that were ever opened.
    pub opened: u64,
    /// Checkouts that had to wait, whether or not they succeeded.
    pub waits: u64,
    /// Checkouts that reached their deadline.
    pub timeouts: u64,
    /// The sum of all waits.
    pub wait_time: Duration,
    /// The longest wait.
    pub longest_wait: Duration,
}
