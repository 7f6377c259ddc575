//! The parts of an engine, side by side. Each keeps its own fields and its own invariant.

use core::time::Duration;

use super::capacity::Capacity;
use super::config::Config;
use super::deadlines::{Deadlines, Timeout};
use super::outbox::Outbox;
use super::scheduler::Scheduler;
use super::shutdown::Shutdown;
use super::stats::Tally;
use super::timers::Timers;
use crate::Instant;
use crate::conn::{Connection, Connections};
use crate::group::{Lags, Members};
use crate::memory::{Arena, Budget, Buffers, Pages};
use crate::pool::{BlockRecord, Entry};

/// A send that takes this long gets a probe, from which its peer's progress is then measured.
const FIRST_PROBE: Duration = Duration::from_millis(100);

/// Everything that a hook can change. Code outside this folder is lent only the parts that it needs.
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
    pub counters: Tally,
}

impl<'m> Parts<'m> {
    #[inline(always)]
    pub fn new(
        config: Config<'m>,
        capacity: Capacity,
        slots: &'m mut [Entry<Connection<'m>>],
        records: &'m mut [BlockRecord<'m>],
        arena: &mut Arena<'m>,
    ) -> Self {
        let (count, members) = (capacity.connections, capacity.slots_for(capacity.memberships));
        let bytes = arena.bytes(capacity.pages.bytes(), capacity.alignment());
        let pages = Pages::new(bytes, capacity.pages.size, arena);
        let bytes = arena.bytes(capacity.layout_bytes(), capacity.alignment());
        let (limits, total) = (capacity.frame_limits(), capacity.buffer_bytes());
        let duration = |kind| match kind {
            Timeout::Idle | Timeout::RelayWrite => config.idle_timeout.unwrap_or(Duration::MAX),
            Timeout::Connect => config.connect_timeout,
            Timeout::Linger => config.linger,
            Timeout::Frame => config.frame_timeout,
            Timeout::Send => config.write_timeout.min(FIRST_PROBE),
            Timeout::Write => config.write_timeout,
        };
        Self {
            config,
            capacity,
            now: Instant::ZERO,
            conns: Connections::new(slots, config.cluster, arena),
            buffers: Buffers::new(capacity.layout(), capacity.headroom(), bytes, records, arena),
            budget: Budget::new(limits, config.watermark, total, &pages),
            pages,
            scheduler: Scheduler::new(count, arena),
            deadlines: Deadlines::new(count, duration, arena),
            timers: Timers::new(capacity.timers, capacity.slots_for(capacity.timers), arena),
            members: Members::new(capacity.memberships, members, config.seed, arena),
            lags: Lags::new(members, arena),
            outbox: Outbox::EMPTY,
            shutdown: Shutdown::RUNNING,
            counters: Tally::new(),
        }
    }
}
