//! Deadlines for peers that stall.
//!
//! Every clock of one kind has the same timeout, so a list in order of last progress is also in
//! order of deadline, and its front has been stalled longest. When a clock runs out, the
//! transport is probed first: its buffers can hide a slow peer's progress for a long time.

use core::time::Duration;

use super::Core;
use super::buffers::{Buffers, Class, RECEIVE};

use super::lifecycle::finish;
use super::slot::{Phase, Slot, Step, Wait};
use crate::features::{BUFFER_POOLS, FAST_PATHS};
use crate::io::{Backlog, PROGRESS};
use crate::pool::{Link, List, Ref};
use crate::{CloseReason, Instant, IoError};

/// A send that is still going after this long gets a first probe, for later ones to compare with.
const FIRST_PROBE: Duration = Duration::from_millis(100);
/// How long a peer may stall while holding memory that another connection waits for.
const EVICT_AFTER: Duration = Duration::from_millis(500);
/// A stopping server does not wait long for peers that have all their replies but stay connected.
const LINGER_WHEN_STOPPING: Duration = Duration::from_millis(100);

/// What we wait for from a peer's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReadClock {
    Idle,
    Connect,
    Linger,
    /// It holds a ring, and we wait for the rest of a frame.
    Frame(Class),
    /// It holds a ring, and we wait for its output to be read. Only eviction looks at this one.
    Unread(Class),
}

/// What we wait for a peer to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteClock {
    Sending,
    Blocked,
    /// Blocked, but it is or was tied. Only eviction looks at this one.
    Excused,
    /// Everything is written, but the transport still holds some of it.
    Unacked,
}

#[derive(Clone, Copy, Debug)]
#[repr(Rust, packed(4))]
pub(crate) struct Clock<K: Copy> {
    since: Instant,
    link: Link,
    kind: Option<K>,
    /// It ran out, and is off its list until the probe comes back.
    judged: bool,
}

const READ_LISTS: usize = 3 + RECEIVE as usize + 1;

#[derive(Default)]
pub(crate) struct Clocks {
    lists: [List; READ_LISTS + 4],
    /// The connection that is being evicted. One goes at a time, as one may free enough.
    victim: Ref,
}

/// A kind of clock: where it lives in a slot, and which list it is in.
trait Kind: Copy + PartialEq + 'static {
    fn clock<'s>(slot: &'s mut Slot<'_>) -> &'s mut Clock<Self>;
    fn list(self) -> usize;
}

impl Kind for ReadClock {
    #[inline]
    fn clock<'s>(slot: &'s mut Slot<'_>) -> &'s mut Clock<Self> {
        &mut slot.read_clock
    }

    #[inline]
    fn list(self) -> usize {
        match self {
            Self::Idle => 0,
            Self::Connect => 1,
            Self::Linger => 2,
            Self::Frame(class) | Self::Unread(class) => 3 + usize::from(class),
        }
    }
}

impl Kind for WriteClock {
    #[inline]
    fn clock<'s>(slot: &'s mut Slot<'_>) -> &'s mut Clock<Self> {
        &mut slot.write_clock
    }

    #[inline]
    fn list(self) -> usize {
        READ_LISTS + self as usize
    }
}

impl<K: Copy> Clock<K> {
    pub const STOPPED: Self =
        Self { since: Instant::ZERO, link: Link::NONE, kind: None, judged: false };

    #[inline]
    pub fn is_running(&self) -> bool {
        { self.kind }.is_some()
    }
}

impl Clocks {
    /// A quick way to know that no list needs a look.
    #[inline]
    fn are_stopped(&self) -> bool {
        FAST_PATHS && self.lists.iter().fold(true, |empty, list| empty & list.is_empty())
    }

    /// Ends an eviction, if it is this connection's.
    pub fn dismiss(&mut self, at: usize) {
        if self.victim == Ref::to(at) {
            self.victim = Ref::NONE;
        }
    }
}

impl Core<'_> {
    /// Runs the read clock only while it is the peer that we wait for.
    #[cfg_attr(feature = "fast-paths", inline)]
    pub fn update_read_clock(&mut self, at: usize) {
        let slot = &self.slots[at];
        let ours = slot.paused || slot.wait.is_some() || !slot.job.is_none();
        let kind = match (slot.phase, slot.ring.get().filter(|_| self.buffered(at) > 0)) {
            (Phase::Releasing { .. } | Phase::Closed, _) => None,
            _ if slot.is_connecting() => Some(ReadClock::Connect),
            (Phase::Lingering, _) => Some(ReadClock::Linger),
            (Phase::Open | Phase::Draining, Some(ring)) if !ours => {
                let class = Buffers::class_of(ring);
                // With a receive outstanding, only the peer keeps the frame from finishing.
                let receiving = slot.phase == Phase::Open && slot.hungry && slot.recvs > 0;
                let reading = receiving || self.is_reading(at);
                Some(if reading { ReadClock::Frame(class) } else { ReadClock::Unread(class) })
            }
            (Phase::Open, None) if self.config.idle_timeout.is_some() => {
                (self.is_reading(at) && slot.queue.is_empty()).then_some(ReadClock::Idle)
            }
            _ => None,
        };
        let slot = &mut self.slots[at];
        let progress = usize::from(slot.received) >= PROGRESS
            && matches!(kind, Some(ReadClock::Idle | ReadClock::Frame(_) | ReadClock::Unread(_)));
        if kind != { slot.read_clock.kind } || progress {
            slot.received = 0;
            self.restart(at, kind);
        }
    }

    #[inline]
    pub fn on_send_started(&mut self, at: usize) {
        if !self.slots[at].write_clock.is_running() {
            self.restart(at, Some(WriteClock::Sending));
        }
    }

    #[inline]
    pub fn on_write_progress(&mut self, at: usize, count: usize) {
        let slot = &mut self.slots[at];
        if let Some(ReadClock::Idle) = slot.read_clock.kind {
            slot.received = PROGRESS as u16;
        }
        if slot.queue.is_empty() {
            self.restart::<WriteClock>(at, None);
        } else if count >= PROGRESS && !slot.phase.is_over() {
            self.restart(at, Some(WriteClock::Sending));
        }
    }

    pub fn stop_clocks(&mut self, at: usize) {
        self.restart::<ReadClock>(at, None);
        self.restart::<WriteClock>(at, None);
    }

    /// When [`check_clocks`](Self::check_clocks) next has something to do.
    #[inline]
    pub fn next_clock(&self) -> Instant {
        if self.clocks.are_stopped() {
            return Instant::NEVER;
        }
        let timeouts = (0..self.clocks.lists.len()).filter_map(|list| self.front(list));
        let eviction = self.longest_stalled().map(|(since, ..)| since + EVICT_AFTER);
        timeouts.map(|(_, deadline)| deadline).chain(eviction).min().unwrap_or(Instant::NEVER)
    }

    pub fn check_clocks(&mut self) {
        if self.clocks.are_stopped() {
            return;
        }
        for list in 0..self.clocks.lists.len() {
            while let Some((at, _)) = self.front(list).filter(|&(_, deadline)| deadline <= self.now)
            {
                match self.slots[at].read_clock.kind {
                    _ if list >= READ_LISTS => self.judge::<WriteClock>(at),
                    Some(ReadClock::Connect) => {
                        self.abort(at, CloseReason::ConnectFailed(IoError::TimedOut));
                    }
                    Some(ReadClock::Unread(class)) => self.check_unread(at, class),
                    _ => self.judge::<ReadClock>(at),
                }
            }
        }
        loop {
            let overdue =
                self.longest_stalled().filter(|&(since, ..)| since + EVICT_AFTER <= self.now);
            let Some((_, list, at)) = overdue else { return };
            match self.slots[at].read_clock.kind {
                _ if list >= READ_LISTS => self.accuse::<WriteClock>(at),
                Some(ReadClock::Unread(class)) => self.check_unread(at, class),
                _ => self.accuse::<ReadClock>(at),
            }
        }
    }

    pub fn request_probe(&mut self, at: usize) {
        if self.slots[at].probe == Step::Idle {
            self.slots[at].probe = Step::Wanted;
            self.wake(at);
        }
    }

    pub fn on_probe(&mut self, at: usize, backlog: Backlog) {
        // A receive that has completed since the probe was issued may have been progress.
        self.update_read_clock(at);
        let slot = &mut self.slots[at];
        finish(&mut slot.probe, Step::Idle);
        let acked = slot.written.wrapping_sub(backlog.unacked as u32);
        let evicting = self.clocks.victim == Ref::to(at);
        let or_evicted = |reason| if evicting { CloseReason::Evicted } else { reason };

        if let Clock { judged: true, kind: Some(kind), .. } = slot.write_clock {
            let progress = acked.wrapping_sub(core::mem::replace(&mut slot.acked, acked)) as i32;
            let excused = progress >= PROGRESS as i32 || (*slot.patient && !evicting);
            let blocked = if *slot.patient { WriteClock::Excused } else { WriteClock::Blocked };
            match kind {
                WriteClock::Sending => self.restart(at, Some(blocked)),
                WriteClock::Blocked if excused => self.restart(at, Some(blocked)),
                WriteClock::Unacked if backlog.unacked == 0 => self.release(at),
                _ if excused => self.restart(at, Some(kind)),
                _ => self.abort(at, or_evicted(CloseReason::StalledWrite)),
            }
        }
        if let Clock { judged: true, kind: Some(kind), .. } = self.slots[at].read_clock {
            self.restart(at, Some(kind));
            match kind {
                ReadClock::Linger if backlog.unacked == 0 => self.release(at),
                ReadClock::Linger if !self.slots[at].write_clock.is_running() => {
                    self.slots[at].acked = acked;
                    self.restart(at, Some(WriteClock::Unacked));
                }
                // Its bytes are here. It is we who are late.
                _ if backlog.unread > 0 => {}
                ReadClock::Idle => self.close(at, CloseReason::Idle),
                ReadClock::Frame(_) => self.abort(at, or_evicted(CloseReason::StalledFrame)),
                _ => {}
            }
        }
        if *self.slots[at].behind {
            self.judge_lag(at, acked);
        }
        if !self.slots[at].phase.is_over() {
            self.clocks.dismiss(at);
        }
    }

    /// Who has stalled longest with memory that others wait for, unless an eviction is under way:
    /// since when, in which list, and its slot.
    fn longest_stalled(&self) -> Option<(Instant, usize, usize)> {
        let waits = |wait| !self.schedule.waiting(wait).is_empty();
        let only_for_outbox = self.has_output_room() && !self.has_outbox_room();
        let output = self.schedule.mail_waits || (waits(Wait::Output) && !only_for_outbox);
        let rings = (1..RECEIVE).filter(move |&class| waits(Wait::Ring(class)));
        let rings = rings.map(|class| ReadClock::Frame(class).list());
        let readers = [WriteClock::Blocked, WriteClock::Excused].map(Kind::list);
        let lists = rings.chain(readers.into_iter().filter(|_| output));
        let fronts =
            lists.filter_map(|list| self.stalled_since(list).map(|(at, since)| (since, list, at)));
        let earlier = |one: (Instant, _, _), other: (Instant, _, _)| {
            if other.0 < one.0 { other } else { one }
        };
        let mut longest = fronts.reduce(earlier);
        if let Some(forwarding) = self.forwarding.present() {
            let pinners = forwarding.pinned_rings().filter(|&(class, _)| waits(Wait::Ring(class)));
            let list = WriteClock::Blocked.list();
            let pinners = pinners.filter_map(|(_, at)| Some((self.blocked_since(at)?, list, at)));
            longest = longest.into_iter().chain(pinners).reduce(earlier);
        }
        longest.filter(|_| self.clocks.victim.is_none())
    }

    /// Since when a peer has been known not to read, unless it is being judged.
    fn blocked_since(&self, at: usize) -> Option<Instant> {
        let Clock { since, kind, judged, .. } = self.slots[at].write_clock;
        (matches!(kind, Some(WriteClock::Blocked | WriteClock::Excused)) && !judged)
            .then_some(since)
    }

    #[inline]
    fn stalled_since(&self, list: usize) -> Option<(usize, Instant)> {
        let at = self.clocks.lists[list].front()?;
        let slot = &self.slots[at];
        Some((at, if list < READ_LISTS { slot.read_clock.since } else { slot.write_clock.since }))
    }

    /// A list's first connection, and its deadline.
    #[inline]
    fn front(&self, list: usize) -> Option<(usize, Instant)> {
        let (at, since) = self.stalled_since(list)?;
        let (config, slot) = (&self.config, &self.slots[at]);
        let timeout = match (slot.read_clock.kind, slot.write_clock.kind) {
            (_, Some(WriteClock::Sending)) if list >= READ_LISTS => {
                FIRST_PROBE.min(config.write_timeout)
            }
            (_, Some(WriteClock::Excused)) if list >= READ_LISTS => return None,
            _ if list >= READ_LISTS => config.write_timeout,
            (Some(ReadClock::Idle), _) => config.idle_timeout?,
            (Some(ReadClock::Connect), _) => config.connect_timeout,
            (Some(ReadClock::Linger), _) if self.stop_by.is_some() => {
                config.linger.min(LINGER_WHEN_STOPPING)
            }
            (Some(ReadClock::Linger), _) => config.linger,
            _ => config.frame_timeout,
        };
        // A clock that restarts must not be due again in the same turn.
        Some((at, since + timeout.max(Duration::from_millis(1))))
    }

    /// Looks at a ring that is held because output goes unread. If another connection waits for
    /// the ring, it is that output's reader who may be evicted.
    fn check_unread(&mut self, at: usize, class: Class) {
        self.restart(at, Some(ReadClock::Unread(class)));
        let sink = self.sink(at);
        let stalled = self.blocked_since(sink).is_some_and(|since| since + EVICT_AFTER <= self.now);
        let wanted =
            BUFFER_POOLS && class < RECEIVE && !self.schedule.waiting(Wait::Ring(class)).is_empty();
        if stalled && wanted && self.clocks.victim.is_none() {
            self.accuse::<WriteClock>(sink);
        }
    }

    fn accuse<K: Kind>(&mut self, at: usize) {
        self.clocks.victim = Ref::to(at);
        self.judge::<K>(at);
    }

    fn judge<K: Kind>(&mut self, at: usize) {
        self.unlist::<K>(at);
        K::clock(&mut self.slots[at]).judged = true;
        self.request_probe(at);
    }

    #[cfg_attr(feature = "fast-paths", inline)]
    fn restart<K: Kind>(&mut self, at: usize, kind: Option<K>) {
        self.unlist::<K>(at);
        *K::clock(&mut self.slots[at]) = Clock { since: self.now, kind, ..Clock::STOPPED };
        if let Some(kind) = kind {
            self.clocks.lists[kind.list()].push(
                &mut self.slots,
                |slot| &mut K::clock(slot).link,
                at,
            );
        }
    }

    #[inline]
    fn unlist<K: Kind>(&mut self, at: usize) {
        if let Clock { kind: Some(kind), judged: false, .. } = *K::clock(&mut self.slots[at]) {
            self.clocks.lists[kind.list()].remove(
                &mut self.slots,
                |slot| &mut K::clock(slot).link,
                at,
            );
        }
    }
}
