//! Arithmetic on the durations that users set.

use std::time::{Duration, Instant};

/// Adds a setting to a time. `Duration::MAX` would overflow, and 30 years is as good as never.
pub(crate) fn after(time: Instant, delay: Duration) -> Instant {
    time + delay.min(Duration::from_secs(30 * 365 * 24 * 60 * 60))
}

/// From 80% to 100% of `duration`.
pub(crate) fn jitter(duration: Duration) -> Duration {
    duration - duration.mul_f64(fastrand::f64() / 5.0)
}
