//! The last resort: resetting a stalled holder of memory, while another connection waits for it.

use core::time::Duration;

use super::parts::Parts;
use crate::id::SlotId;
use crate::wait::Wait;
use crate::{CloseReason, ConnId, Instant};

/// How long a holder may make no progress at all while heavy connections wait, and light ones.
const STALL_BESIDE_HEAVY: Duration = Duration::from_secs(10);
const STALL_BESIDE_LIGHT: Duration = Duration::from_secs(2);

/// A search looks at every connection. A pause of a microsecond for this many keeps searching to
/// about a tenth of the time.
const CONNECTIONS_PER_MICRO: usize = 8;
const PAUSE_AFTER_MISS: Duration = Duration::from_millis(250);

/// Evicts one connection at a time, as one may free enough.
pub(super) struct Evictor {
    state: State,
    next_search: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Searching,
    /// The transport is being asked whether this one has moved after all.
    Probing(ConnId),
    /// This one is reset, and its memory is on its way back.
    Freeing(ConnId),
}

/// The most urgent kind of connection that waits for memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Waiter {
    Heavy,
    Light,
}

impl Waiter {
    /// A command from another thread that was `refused` for lack of memory counts as light.
    #[inline]
    pub fn most_urgent(parts: &Parts<'_>, refused: bool) -> Option<Self> {
        if !parts.budget.is_tight(&parts.pages) {
            None
        } else if refused || parts.scheduler.len(Wait::LightMemory) > 0 {
            Some(Self::Light)
        } else {
            (parts.scheduler.len(Wait::HeavyMemory) > 0).then_some(Self::Heavy)
        }
    }
}

impl Evictor {
    pub const NEW: Self = Self { state: State::Searching, next_search: Instant::ZERO };

    #[inline]
    pub fn next_deadline(&self, waiter: Option<Waiter>) -> Instant {
        let searches = waiter.is_some() && self.state == State::Searching;
        if searches { self.next_search } else { Instant::NEVER }
    }

    /// Starts on the largest holder that has stalled, if it is time to look.
    pub fn search(&mut self, waiter: Waiter, parts: &mut Parts<'_>) {
        let is_freed = |slot| parts.conns[slot].phase().is_over() && held(slot, parts) == 0;
        if let State::Probing(conn) | State::Freeing(conn) = self.state
            && parts.conns.find(conn).is_none_or(is_freed)
        {
            self.state = State::Searching;
        }
        if self.next_deadline(Some(waiter)) > parts.now {
            return;
        }
        let stalled = parts.conns.slots().filter(|&slot| is_evictable(slot, waiter, parts));
        let largest = stalled
            .reduce(|one, other| if held(other, parts) > held(one, parts) { other } else { one });
        let Some(slot) = largest else { return self.next_search = parts.now + PAUSE_AFTER_MISS };
        let pause = parts.conns.usage().peak.div_ceil(CONNECTIONS_PER_MICRO);
        self.next_search = Instant::from_micros(parts.now.as_micros() + pause as u64);
        self.state = State::Probing(parts.conns.id(slot));
        parts.conns.request_probe(slot);
    }

    pub fn on_probe(&mut self, slot: SlotId, waiter: Option<Waiter>, parts: &mut Parts<'_>) {
        if self.state == State::Probing(parts.conns.id(slot)) {
            self.state = State::Searching;
            if waiter.is_some_and(|waiter| is_evictable(slot, waiter, parts)) {
                self.state = State::Freeing(parts.conns.id(slot));
                parts.conns.abort(slot, CloseReason::Evicted);
            }
        }
    }
}

/// Even a light holder can go, as enough of them keep heavy connections from getting a pass.
fn is_evictable(slot: SlotId, waiter: Waiter, parts: &Parts<'_>) -> bool {
    let max_stall = if waiter == Waiter::Light { STALL_BESIDE_LIGHT } else { STALL_BESIDE_HEAVY };
    !parts.conns[slot].phase().is_over()
        && (held(slot, parts) > 0 || parts.conns[slot].has_pass())
        && parts.deadlines.stalled_since(slot).is_some_and(|since| since + max_stall <= parts.now)
}

/// The bytes of the budget that it holds.
fn held(slot: SlotId, parts: &Parts<'_>) -> usize {
    parts.conns[slot].queued() + parts.conns[slot].receiver().stored()
}
