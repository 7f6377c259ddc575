//! The parts of an engine, side by side. Each keeps its own fields and its own invariant.

use super::capacity::Capacity;
use super::config::Config;
use super::deadlines::Deadlines;
use super::outbox::Outbox;
use super::scheduler::Scheduler;
use super::shutdown::Shutdown;
use super::stats::Counters;
use super::timers::Timers;
use crate::Instant;
use crate::conn::Connections;
use crate::group::{Lags, Members};
use crate::memory::{Budget, Buffers, Pages};

/// Everything that a hook can change. Only the code in this folder sees more than one part.
pub(super) struct Parts<'m> {
    pub config: Config<'m>,
    pub capacity: Capacity,
    /// The time at the start of this turn.
    pub now: Instant,
    pub conns: Connections<'m>,
    pub pages: Pages<'m>,
    pub buffers: Buffers<'m>,
    pub budget: Budget,
    pub scheduler: Scheduler<'m>,
    pub deadlines: Deadlines<'m>,
    pub timers: Timers<'m>,
    pub members: Members<'m>,
    pub lags: Lags<'m>,
    pub outbox: Outbox,
    pub shutdown: Shutdown,
    pub counters: Counters,
}
