//! The stages of a graceful stop.

use core::time::Duration;

use crate::conn::{Connections, Phase};
use crate::id::SlotId;
use crate::{CloseReason, Instant};

pub(super) struct Shutdown {
    stage: Stage,
    /// When the grace ends.
    end: Instant,
    /// The engines that have said that they have settled.
    settled: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    /// Input has stopped, but connections stay open for what the last frames on any thread send
    /// them. It lasts until every engine has settled, or `until`, so that one slow job cannot use
    /// up the grace.
    Settling {
        until: Instant,
        announced: bool,
    },
    /// Each connection closes once its output is written.
    Closing,
    /// Those that were left are reset.
    Expired,
}

impl Shutdown {
    pub const RUNNING: Self = Self { stage: Stage::Running, end: Instant::NEVER, settled: 0 };

    #[inline]
    pub fn is_running(&self) -> bool {
        self.stage == Stage::Running
    }

    pub fn is_settling(&self) -> bool {
        matches!(self.stage, Stage::Settling { .. })
    }

    /// Whether new connections are refused.
    pub fn is_closing(&self) -> bool {
        matches!(self.stage, Stage::Closing | Stage::Expired)
    }

    pub fn is_over(&self, now: Instant) -> bool {
        now >= self.end
    }

    /// Starts the stop, or shortens its grace.
    pub fn begin(&mut self, now: Instant, grace: Duration, conns: &mut Connections<'_>) {
        self.end = self.end.min(now + grace);
        match &mut self.stage {
            Stage::Running => {
                self.stage = Stage::Settling { until: now + grace / 2, announced: false };
                stop_all(conns);
            }
            Stage::Settling { until, .. } => *until = self.end.min(*until),
            Stage::Closing | Stage::Expired => {}
        }
    }

    /// Calls `announce` until it succeeds once, while settling.
    pub fn settle(&mut self, announce: impl FnOnce() -> bool) {
        if let Stage::Settling { announced: announced @ false, .. } = &mut self.stage {
            *announced = announce();
        }
    }

    pub fn on_settled(&mut self) {
        self.settled += 1;
    }

    /// Moves on as far as it can. `delivering` is whether commands from other threads still wait.
    /// `is_unacked` says whether the peer of a lingering connection has yet to get its output.
    pub fn advance(
        &mut self,
        now: Instant,
        delivering: bool,
        conns: &mut Connections<'_>,
        is_unacked: impl Fn(SlotId) -> bool,
    ) {
        if self.is_settling() && now >= self.next_deadline(delivering, conns) {
            self.start_closing(conns);
        }
        if self.stage == Stage::Closing && self.is_over(now) && conns.first_ready().is_none() {
            self.stage = Stage::Expired;
            for slot in conns.slots() {
                match conns[slot].phase() {
                    // Its output is all with the transport, and a reset would destroy that.
                    Phase::Lingering if !is_unacked(slot) => conns.stop_lingering(slot),
                    _ => conns.abort(slot, CloseReason::GraceExpired),
                }
            }
        }
    }

    #[inline]
    pub fn next_deadline(&self, delivering: bool, conns: &Connections<'_>) -> Instant {
        match self.stage {
            Stage::Running | Stage::Expired => Instant::NEVER,
            Stage::Settling { .. } | Stage::Closing if delivering => self.end,
            Stage::Settling { until, announced } => {
                let all = conns.cluster().map_or(announced, |all| self.settled >= all.engines());
                if all { Instant::ZERO } else { until }
            }
            Stage::Closing => self.end,
        }
    }

    fn start_closing(&mut self, conns: &mut Connections<'_>) {
        self.stage = Stage::Closing;
        stop_all(conns);
    }
}

/// Tells a connection that the server is stopping. A relay has no frame boundary to stop at, so
/// tied connections run on until they end or the grace does.
pub(super) fn stop(slot: SlotId, conns: &mut Connections<'_>) {
    let conn = &conns[slot];
    if conn.is_live() && conn.partner().is_none() && !conn.is_connecting() {
        conns.drain(slot, true);
        conns.schedule_run(slot);
    }
}

fn stop_all(conns: &mut Connections<'_>) {
    conns.slots().for_each(|slot| stop(slot, conns));
}
