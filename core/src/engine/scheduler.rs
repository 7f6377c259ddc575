//! The queues of connections that wait, and the bound on one turn's fan-out.

use crate::conn::SlotLists;
use crate::id::SlotId;
use crate::memory::{Arena, Claim};
use crate::wait::Wait;

/// Senders are held to the next turn once this many frames were delivered to members in this one.
/// That is about a millisecond of work.
const FAN_OUT_PER_TURN: usize = 64 * 1024;

const QUEUES: usize = Wait::QUEUES.len();

pub(super) struct Scheduler<'m> {
    queues: SlotLists<'m, QUEUES>,
    waiting: usize,
    fan_out: usize,
    /// The groups' count of catch-ups, when the senders that wait for them last looked.
    catch_ups: u32,
}

impl<'m> Scheduler<'m> {
    pub const fn words(slots: usize) -> usize {
        SlotLists::<QUEUES>::words(slots)
    }

    pub fn new(slots: usize, arena: &mut Arena<'m>) -> Self {
        Self { queues: SlotLists::new(slots, arena), waiting: 0, fan_out: 0, catch_ups: 0 }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting == 0
    }

    /// The queue that a connection is in.
    #[inline]
    pub fn wait_of(&self, slot: SlotId) -> Option<Wait> {
        if self.is_empty() {
            None
        } else {
            self.queues.list_of(slot).map(|queue| Wait::QUEUES[queue])
        }
    }

    #[inline]
    pub fn front(&self, wait: Wait) -> Option<SlotId> {
        self.queues.front(wait as usize)
    }

    #[inline]
    pub fn len(&self, wait: Wait) -> usize {
        self.queues.len(wait as usize)
    }

    /// Whether no other connection has waited longer for `wait`.
    #[inline]
    pub fn is_first(&self, slot: SlotId, wait: Wait) -> bool {
        self.front(wait).is_none_or(|first| first == slot)
    }

    #[inline]
    pub fn claim(&self, slot: SlotId, has_pass: bool) -> Claim {
        Claim {
            has_pass,
            first_of_light: self.is_first(slot, Wait::LightMemory),
            first_of_heavy: self.is_first(slot, Wait::HeavyMemory),
        }
    }

    /// Puts a connection at the back of a queue, unless it is in that one. Says whether it moved.
    #[inline]
    pub fn set(&mut self, slot: SlotId, wait: Wait) -> bool {
        let (old, new) = (self.wait_of(slot), Some(wait).filter(|&wait| wait != Wait::Event));
        if old != new {
            self.queues.move_to(slot, new.map(|wait| wait as usize));
            self.waiting = self.waiting + usize::from(new.is_some()) - usize::from(old.is_some());
        }
        old != new
    }

    /// Says whether `catch_ups` differs from the last time.
    pub fn note_catch_ups(&mut self, catch_ups: u32) -> bool {
        core::mem::replace(&mut self.catch_ups, catch_ups) != catch_ups
    }

    pub fn note_fan_out(&mut self, deliveries: usize) {
        self.fan_out = self.fan_out.saturating_add(deliveries);
    }

    #[inline]
    pub fn has_fan_out_left(&self) -> bool {
        self.fan_out < FAN_OUT_PER_TURN
    }

    #[inline]
    pub fn start_turn(&mut self) {
        self.fan_out = 0;
    }
}
