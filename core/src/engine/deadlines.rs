//! Each connection's two clocks: one for its input, and one for its output.
//!
//! Every clock of one kind has the same timeout, so a list in order of last progress is also in
//! order of deadline.

use core::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::Instant;
use crate::id::SlotId;
use crate::io::contract::PROGRESS;
use crate::memory::{Arena, words};
use crate::pool::{Link, List};

pub(super) struct Deadlines<'m> {
    /// Two for each slot.
    clocks: &'m mut [Clock],
    lists: [List; Timeout::ALL.len()],
    /// In microseconds.
    timeouts: [u64; Timeout::ALL.len()],
    listed: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Read,
    Write,
}

/// What a clock waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Timeout {
    /// Any traffic.
    Idle,
    Connect,
    /// The peer's end of input, after ours.
    Linger,
    /// The rest of a frame.
    Frame,
    /// A send that has just begun. If it lasts, a first probe sets what later ones compare with.
    Send,
    /// A peer to read.
    Write,
    /// Any traffic, while a tied peer does not read. Relays have no write timeout, because their
    /// peer may pause for as long as it likes.
    RelayWrite,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Clock {
    /// When it last restarted, in microseconds.
    since: u64,
    link: Link,
    /// How long after that the last byte moved, in steps of 1,024 µs.
    moved_after: u32,
    /// The bytes that have moved since it restarted.
    bytes: u16,
    /// One more than its [`Timeout`], or 0 if it is stopped.
    kind: u8,
    /// It has run out, and is off its list until it is restarted.
    expired: u8,
}

impl Timeout {
    /// Whether the peer is part-way through something, so that its silence is a stall.
    fn counts_as_stall(self) -> bool {
        matches!(self, Self::Frame | Self::Send | Self::Write | Self::RelayWrite)
    }

    pub const ALL: [Self; 7] = [
        Self::Idle,
        Self::Connect,
        Self::Linger,
        Self::Frame,
        Self::Send,
        Self::Write,
        Self::RelayWrite,
    ];

    /// How many bytes restart the clock.
    fn progress(self) -> usize {
        match self {
            Self::Idle | Self::RelayWrite => 1,
            Self::Frame | Self::Write => PROGRESS,
            Self::Connect | Self::Linger | Self::Send => usize::MAX,
        }
    }
}

impl<'m> Deadlines<'m> {
    pub const fn words(slots: usize) -> usize {
        words::<Clock>(2 * slots)
    }

    pub fn new(slots: usize, timeout: impl Fn(Timeout) -> Duration, arena: &mut Arena<'m>) -> Self {
        let (lists, timeouts) = (Zeroable::zeroed(), [0; Timeout::ALL.len()]);
        let mut this = Self { clocks: arena.zeroed(2 * slots), lists, timeouts, listed: 0 };
        Timeout::ALL.iter().for_each(|&kind| this.set_timeout(kind, timeout(kind)));
        this
    }

    pub fn set_timeout(&mut self, kind: Timeout, timeout: Duration) {
        // A clock that restarts must not be due again in the same turn.
        self.timeouts[kind as usize] = (Instant::ZERO + timeout).as_micros().max(1000);
    }

    #[inline]
    pub fn kind(&self, slot: SlotId, side: Side) -> Option<Timeout> {
        Timeout::ALL.get(usize::from(self.clocks[index(slot, side)].kind).wrapping_sub(1)).copied()
    }

    /// The kind of the clock, if it has run out.
    pub fn expired(&self, slot: SlotId, side: Side) -> Option<Timeout> {
        self.kind(slot, side).filter(|_| self.clocks[index(slot, side)].expired != 0)
    }

    /// Starts or stops a clock, unless it is running as `kind` already.
    #[inline]
    pub fn set(&mut self, slot: SlotId, side: Side, kind: Option<Timeout>, now: Instant) {
        if self.kind(slot, side) != kind {
            self.restart(slot, side, kind, now);
        }
    }

    pub fn restart(&mut self, slot: SlotId, side: Side, kind: Option<Timeout>, now: Instant) {
        let at = index(slot, side);
        if let Some(old) = self.kind(slot, side).filter(|_| self.clocks[at].expired == 0) {
            self.unlist(at, old);
        }
        let number = kind.map_or(0, |kind| kind as u8 + 1);
        self.clocks[at] = Clock { since: now.as_micros(), kind: number, ..Clock::zeroed() };
        if let Some(kind) = kind {
            self.lists[kind as usize].push(self.clocks, |clock| &mut clock.link, at);
            self.listed += 1;
        }
    }

    /// Notes that `bytes` have moved. Enough of them restart the clock.
    pub fn note_progress(&mut self, slot: SlotId, side: Side, bytes: usize, now: Instant) {
        if let Some(kind) = self.kind(slot, side).filter(|_| bytes > 0) {
            let clock = &mut self.clocks[index(slot, side)];
            clock.bytes = bytes.saturating_add(clock.bytes.into()).min(PROGRESS) as u16;
            let micros = now.as_micros() - clock.since;
            clock.moved_after = (micros.div_ceil(1 << 10)).try_into().unwrap_or(u32::MAX);
            if usize::from(clock.bytes) >= kind.progress() {
                self.restart(slot, side, Some(kind), now);
            }
        }
    }

    /// When a byte last moved, if we wait for this peer to send or to read.
    pub fn stalled_since(&self, slot: SlotId) -> Option<Instant> {
        let moved = |side| {
            let clock = &self.clocks[index(slot, side)];
            let kind = self.kind(slot, side).filter(|kind| kind.counts_as_stall());
            kind.map(|_| Instant::from_micros(clock.since + (u64::from(clock.moved_after) << 10)))
        };
        moved(Side::Read).max(moved(Side::Write))
    }

    #[inline]
    pub fn next_deadline(&self) -> Instant {
        self.first().map_or(Instant::NEVER, |(deadline, ..)| deadline)
    }

    /// Marks one clock that has run out as [expired](Self::expired), and says whose it is.
    pub fn pop_expired(&mut self, now: Instant) -> Option<(SlotId, Timeout)> {
        let (_, at, kind) = self.first().filter(|&(deadline, ..)| deadline <= now)?;
        self.unlist(at, kind);
        self.clocks[at].expired = 1;
        Some((SlotId::new(at / 2), kind))
    }

    /// The clock that runs out first, with its deadline.
    fn first(&self) -> Option<(Instant, usize, Timeout)> {
        let mut first: Option<(Instant, usize, Timeout)> = None;
        for &kind in Timeout::ALL.iter().take_while(|_| self.listed > 0) {
            let Some(at) = self.lists[kind as usize].front() else { continue };
            let due = Instant::from_micros(
                self.clocks[at].since.saturating_add(self.timeouts[kind as usize]),
            );
            if first.is_none_or(|(earliest, ..)| due < earliest) {
                first = Some((due, at, kind));
            }
        }
        first
    }

    fn unlist(&mut self, at: usize, kind: Timeout) {
        self.lists[kind as usize].remove(self.clocks, |clock| &mut clock.link, at);
        self.listed -= 1;
    }
}

#[inline]
fn index(slot: SlotId, side: Side) -> usize {
    2 * slot.index() + side as usize
}
