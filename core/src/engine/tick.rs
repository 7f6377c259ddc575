//! When the server's periodic tick is due.

use core::time::Duration;

use crate::Instant;

pub(super) struct Ticker {
    /// In microseconds, or 0 if there is no tick.
    period: u64,
    /// `NEVER` until the first turn.
    next: Instant,
}

impl Ticker {
    pub fn new(period: Option<Duration>) -> Self {
        let period = period.map_or(0, |period| (Instant::ZERO + period).as_micros().max(100));
        Self { period, next: Instant::NEVER }
    }

    /// Starts the grid at `now`, unless it has started.
    #[inline]
    pub fn start(&mut self, now: Instant) {
        if self.period > 0 && self.next == Instant::NEVER {
            self.next = Instant::from_micros(now.as_micros().saturating_add(self.period));
        }
    }

    #[inline]
    pub fn next_deadline(&self) -> Instant {
        self.next
    }

    /// Says whether a tick is due. Ticks stay on their grid: one that is missed is skipped.
    #[inline]
    pub fn take_due(&mut self, now: Instant) -> bool {
        let Some(late) = now.as_micros().checked_sub(self.next.as_micros()) else { return false };
        self.next = now + Duration::from_micros(self.period - late % self.period);
        true
    }
}
