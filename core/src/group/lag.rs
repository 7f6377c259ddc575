//! How far each member is behind, and whether one at the limit is waited for or reset.
//!
//! A member that falls behind starts with some *credit*, in time. Time uses it up, and each byte
//! that the member reads earns some back. So a member that reads megabytes a second always has
//! credit, and senders wait for it at the limit. One that took seconds to get there has none left,
//! and is reset at once.

use core::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::members::Members;
use crate::Instant;
use crate::cluster::Lag;
use crate::conn::{Connections, SlotLists};
use crate::id::SlotId;
use crate::memory::{Arena, words};

/// Reading this many bytes earns a microsecond, so 2 MB/s keeps the credit level.
const BYTES_PER_MICRO: usize = 2;
/// In microseconds. A fast reader may pause for this long, and a slow one owes half as much at most.
const MAX_CREDIT: i32 = 2_000_000;
/// The most that a gap between two sends costs, since it may have been we who were late. The gap
/// before a large send may cost twice what that earns.
const MAX_GAP: Duration = Duration::from_millis(250);
const CHECK_PERIOD: Duration = Duration::from_millis(250);

/// The lists of members at the limit: those that just reached it, and those that were checked.
const NEW: usize = 0;
const CHECKED: usize = 1;

pub(crate) struct Lags<'m> {
    records: &'m mut [Record],
    at_limit: SlotLists<'m, 2>,
    /// How many are behind at all.
    behind: usize,
    next_check: Instant,
}

/// The lengths of output at which a member is behind, and at the limit.
#[derive(Clone, Copy)]
pub(crate) struct LagLimits {
    pub watermark: usize,
    pub limit: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    /// The group that it last had to wait for, as a sender.
    held_by: u64,
    /// When `credit` was worked out, in microseconds.
    updated: u64,
    credit: i32,
    lag: u32,
}

impl<'m> Lags<'m> {
    pub const fn words(slots: usize) -> usize {
        words::<Record>(slots) + SlotLists::<2>::words(slots)
    }

    pub fn new(slots: usize, arena: &mut Arena<'m>) -> Self {
        let records = arena.zeroed(slots);
        Self {
            records,
            at_limit: SlotLists::new(slots, arena),
            behind: 0,
            next_check: Instant::ZERO,
        }
    }

    pub fn of(&self, slot: SlotId) -> Lag {
        self.records.get(slot.index()).map_or(Lag::CaughtUp, |record| Lag::ALL[record.lag as usize])
    }

    #[inline]
    pub fn is_behind(&self, slot: SlotId) -> bool {
        self.behind > 0 && self.of(slot) != Lag::CaughtUp
    }

    pub fn held_by(&self, slot: SlotId) -> Option<u64> {
        self.records.get(slot.index()).map(|record| record.held_by)
    }

    pub fn set_held_by(&mut self, slot: SlotId, group: u64) {
        self.records[slot].held_by = group;
    }

    /// Works out a member's lag from its output, of which it has just read `read` bytes.
    pub fn update(
        &mut self,
        slot: SlotId,
        read: usize,
        (limits, now): (LagLimits, Instant),
        members: &mut Members<'_>,
        conns: &Connections<'_>,
    ) {
        let (old, queued) = (self.of(slot), conns[slot].queued());
        // Senders go on only once there is room for more than one frame.
        let margin = if old >= Lag::AtLimit { limits.watermark.min(limits.limit / 8) } else { 0 };
        let new = match queued {
            _ if queued >= limits.limit.saturating_add(limits.limit / 2) => Lag::OverLimit,
            _ if queued < limits.watermark => Lag::CaughtUp,
            _ if queued + margin >= limits.limit => Lag::AtLimit,
            _ => Lag::Behind,
        };
        let record = &mut self.records[slot];
        if old == Lag::CaughtUp {
            (record.credit, record.updated) = (MAX_CREDIT, now.as_micros());
        } else if read > 0 {
            let earned = (read / BYTES_PER_MICRO) as i64;
            let gap = (now - Instant::from_micros(record.updated)).as_micros() as i64;
            let spent = gap.min((MAX_GAP.as_micros() as i64).max(2 * earned));
            let credit = i64::from(record.credit) - spent + earned;
            record.credit = credit.clamp((-MAX_CREDIT / 2).into(), MAX_CREDIT.into()) as i32;
            record.updated = now.as_micros();
        }
        if new != old {
            members.on_lag(slot, old, new, conns);
            self.set(slot, new);
        }
    }

    /// Forgets a connection that has left its groups.
    pub fn clear(&mut self, slot: SlotId) {
        if self.of(slot) != Lag::CaughtUp {
            self.set(slot, Lag::CaughtUp);
        }
    }

    /// When [`check`](Self::check) next has something to do.
    #[inline]
    pub fn next_deadline(&self) -> Instant {
        match (self.at_limit.len(NEW), self.at_limit.len(CHECKED)) {
            (0, 0) => Instant::NEVER,
            (0, _) => self.next_check,
            _ => Instant::ZERO,
        }
    }

    /// Asks for a probe of each member that is due to be reset. That brings in any send that has
    /// finished unnoticed, before the verdict.
    pub fn check(&mut self, now: Instant, members: &Members<'_>, conns: &mut Connections<'_>) {
        let again = if now >= self.next_check { self.at_limit.len(CHECKED) } else { 0 };
        if again > 0 || self.at_limit.len(CHECKED) == 0 {
            self.next_check = now + CHECK_PERIOD;
        }
        for (list, count) in [(CHECKED, again), (NEW, self.at_limit.len(NEW))] {
            for _ in 0..count {
                let Some(slot) = self.at_limit.front(list) else { break };
                self.at_limit.move_to(slot, Some(CHECKED));
                if self.should_reset(slot, now, members, conns) {
                    conns.request_probe(slot);
                }
            }
        }
    }

    /// Whether it is at the limit, has no credit, and holds up a member that keeps up.
    pub fn should_reset(
        &self,
        slot: SlotId,
        now: Instant,
        members: &Members<'_>,
        conns: &Connections<'_>,
    ) -> bool {
        self.of(slot) >= Lag::AtLimit && {
            let Record { updated, credit, .. } = self.records[slot];
            now.as_micros() >= updated.saturating_add_signed(credit.into())
                && members
                    .groups_of(slot)
                    .any(|group| members.stats(group, conns).has_prompt_member())
        }
    }

    fn set(&mut self, slot: SlotId, lag: Lag) {
        if (self.of(slot) >= Lag::AtLimit) != (lag >= Lag::AtLimit) {
            self.at_limit.move_to(slot, (lag >= Lag::AtLimit).then_some(NEW));
        }
        self.behind = self.behind + usize::from(lag != Lag::CaughtUp)
            - usize::from(self.of(slot) != Lag::CaughtUp);
        self.records[slot].lag = lag as u32;
    }
}
