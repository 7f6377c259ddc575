//! The handler's timers, on a hierarchical wheel: constant time to set, cancel and fire.

use bytemuck::{Pod, Zeroable};

use crate::id::SlotId;
use crate::memory::{Arena, words};
use crate::pool::{Link, List, Node, Ref, Table, Usage};
use crate::{Error, Instant};

/// One step of the wheel is 2^8 microseconds.
const STEP_BITS: u32 = 8;
const LEVEL_BITS: u32 = 4;
const BUCKETS: usize = 1 << LEVEL_BITS;
const LEVELS: usize = (u64::BITS - STEP_BITS).div_ceil(LEVEL_BITS) as usize;
/// The bucket of a timer that has fired and waits for its hook.
const FIRED: u32 = u32::MAX;

pub(super) struct Timers<'m> {
    table: Table<'m, Timer>,
    levels: &'m mut [Level],
    /// Each connection's first timer.
    first: &'m mut [Ref],
    /// The step up to which timers have fired.
    elapsed: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Timer {
    step: u64,
    token: u64,
    link: Link,
    conn: u32,
    /// The connection's next timer, in the order they were set.
    next: Ref,
    bucket: u32,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Level {
    occupied: u32,
    buckets: [List; BUCKETS],
}

impl<'m> Timers<'m> {
    /// The most timers of one connection, which are searched one by one.
    pub const MAX_PER_CONNECTION: usize = 64;

    pub const fn words(timers: usize, slots: usize) -> usize {
        words::<Timer>(timers) + words::<Level>(levels(timers)) + words::<Ref>(slots)
    }

    pub fn new(timers: usize, slots: usize, arena: &mut Arena<'m>) -> Self {
        let table = Table::new(arena.table(timers));
        Self { table, levels: arena.zeroed(levels(timers)), first: arena.zeroed(slots), elapsed: 0 }
    }

    pub fn usage(&self) -> Usage {
        self.table.usage()
    }

    pub fn set(&mut self, slot: SlotId, token: u64, due: Instant) -> Result<(), Error> {
        if self.first.is_empty() {
            return Err(Error::Unsupported("the engine has no capacity for timers"));
        }
        self.cancel(slot, token);
        let (count, last) =
            self.of(slot).fold((0, None), |(count, _), timer| (count + 1, Some(timer)));
        if count == Self::MAX_PER_CONNECTION {
            return Err(Error::Full);
        }
        // Rounded up, so that it never fires early.
        let step = due.as_micros().saturating_add((1 << STEP_BITS) - 1) >> STEP_BITS;
        let timer = Timer {
            step: step.max(self.elapsed + 1),
            token,
            conn: slot.index() as u32,
            ..Timer::zeroed()
        };
        let timer = self.table.insert(timer).ok_or(Error::Full)?;
        *self.pointer(slot, last) = Ref::to(timer);
        self.place(timer);
        Ok(())
    }

    pub fn cancel(&mut self, slot: SlotId, token: u64) {
        let found = self.of(slot).find(|&timer| self.table[timer].token == token);
        if let Some(timer) = found {
            self.remove(slot, timer);
        }
    }

    pub fn cancel_all(&mut self, slot: SlotId) {
        while let Some(timer) = self.first.get(slot.index()).and_then(|first| first.get()) {
            self.remove(slot, timer);
        }
    }

    /// Turns the wheel to `now`, and tells whose timers fire. They move down a level at a time.
    #[inline]
    pub fn expire(&mut self, now: Instant, mut fired: impl FnMut(SlotId)) {
        let now = now.as_micros() >> STEP_BITS;
        while let Some((bucket, step)) = self.next_bucket().filter(|&(_, step)| step <= now) {
            self.elapsed = step;
            while let Some(timer) = self.levels[bucket / BUCKETS].buckets[bucket % BUCKETS].front()
            {
                self.unplace(timer);
                match self.table[timer].step > step {
                    true => self.place(timer),
                    false => fired(SlotId::new(self.table[timer].conn as usize)),
                }
            }
        }
        self.elapsed = now;
    }

    /// Takes the earliest of the connection's timers that have fired, and returns its token.
    pub fn take_fired(&mut self, slot: SlotId) -> Option<u64> {
        let fired = self.of(slot).filter(|&timer| self.table[timer].bucket == FIRED);
        let timer = fired.min_by_key(|&timer| self.table[timer].step)?;
        let token = self.table[timer].token;
        self.remove(slot, timer);
        Some(token)
    }

    pub fn next_deadline(&self) -> Instant {
        self.next_bucket()
            .map_or(Instant::NEVER, |(_, step)| Instant::from_micros(step << STEP_BITS))
    }

    fn of(&self, slot: SlotId) -> impl Iterator<Item = usize> {
        let first = self.first.get(slot.index()).and_then(|first| first.get());
        core::iter::successors(first, |&timer| self.table[timer].next.get())
    }

    /// The link that follows `before` in a connection's list.
    fn pointer(&mut self, slot: SlotId, before: Option<usize>) -> &mut Ref {
        before.map_or(&mut self.first[slot], |before| &mut self.table[before].next)
    }

    fn remove(&mut self, slot: SlotId, timer: usize) {
        let before = self.of(slot).take_while(|&other| other != timer).last();
        *self.pointer(slot, before) = self.table[timer].next;
        self.unplace(timer);
        self.table.remove(timer);
    }

    /// A timer's level is the highest digit in which its step differs from the present.
    fn place(&mut self, timer: usize) {
        let step = self.table[timer].step;
        let level = (step ^ self.elapsed).ilog2() / LEVEL_BITS;
        let digit = (step >> (level * LEVEL_BITS)) as usize % BUCKETS;
        self.table[timer].bucket = level * BUCKETS as u32 + digit as u32;
        let level = &mut self.levels[level as usize];
        level.occupied |= 1 << digit;
        level.buckets[digit].push(&mut self.table, |timer| &mut timer.link, timer);
    }

    fn unplace(&mut self, timer: usize) {
        let bucket = core::mem::replace(&mut self.table[timer].bucket, FIRED);
        if bucket != FIRED {
            let (level, digit) =
                (&mut self.levels[bucket as usize / BUCKETS], bucket as usize % BUCKETS);
            level.buckets[digit].remove(&mut self.table, |timer| &mut timer.link, timer);
            if level.buckets[digit].is_empty() {
                level.occupied &= !(1 << digit);
            }
        }
    }

    /// The earliest bucket that holds a timer, and the step at which it starts.
    #[inline]
    fn next_bucket(&self) -> Option<(usize, u64)> {
        if self.usage().used == 0 {
            return None;
        }
        let level = self.levels.iter().position(|level| level.occupied != 0)?;
        let (digit, shift) =
            (self.levels[level].occupied.trailing_zeros(), level as u32 * LEVEL_BITS);
        let step = (self.elapsed >> shift >> LEVEL_BITS << LEVEL_BITS | u64::from(digit)) << shift;
        Some((level * BUCKETS + digit as usize, step))
    }
}

const fn levels(timers: usize) -> usize {
    if timers > 0 { LEVELS } else { 0 }
}

impl Node for Timer {
    fn next(&mut self) -> &mut Ref {
        &mut self.next
    }
}
