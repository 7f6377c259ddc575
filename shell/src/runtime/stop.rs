//! Whether a server was told to stop, and how urgently.

use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

/// How a server stops. The more urgent has the higher number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    /// Connections have the shutdown grace to finish.
    Graceful = 1,
    /// Connections that have output left are reset.
    Now = 2,
}

/// The most urgent stop that any thread has requested.
#[derive(Default)]
pub(crate) struct StopState(AtomicU8);

impl StopState {
    pub fn request(&self, stop: Stop) {
        self.0.fetch_max(stop as u8, SeqCst);
    }

    #[inline]
    pub fn requested(&self) -> Option<Stop> {
        let level = self.0.load(SeqCst);
        [Stop::Graceful, Stop::Now].into_iter().find(|&stop| stop as u8 == level)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_only_ever_becomes_more_urgent() {
        let state = StopState::default();
        assert_eq!(state.requested(), None);
        state.request(Stop::Graceful);
        assert_eq!(state.requested(), Some(Stop::Graceful));
        state.request(Stop::Now);
        state.request(Stop::Graceful);
        assert_eq!(state.requested(), Some(Stop::Now));
    }
}
