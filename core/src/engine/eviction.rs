//! The last resort: resetting a stalled holder of memory, while another connection waits for it.

use core::time::Duration;

use super::deadlines::Deadlines;
use crate::conn::Connections;
use crate::id::SlotId;
use crate::{CloseReason, ConnId, Instant};

/// How long a holder may make no progress at all while heavy connections wait, and light ones.
pub(super) const STALL_BESIDE_HEAVY: Duration = Duration::from_secs(10);
pub(super) const STALL_BESIDE_LIGHT: Duration = Duration::from_secs(2);

/// A search looks at every connection, so the next waits: longer if it found nobody.
const PAUSE_AFTER_HIT: Duration = Duration::from_micros(250);
const PAUSE_AFTER_MISS: Duration = Duration::from_millis(250);

/// One connection goes at a time, as one may free enough. `max_stall` is one of the two limits
/// above while somebody waits for memory, and otherwise `None`.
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

impl Evictor {
    pub const NEW: Self = Self { state: State::Searching, next_search: Instant::ZERO };

    #[inline]
    pub fn next_deadline(&self, max_stall: Option<Duration>) -> Instant {
        if max_stall.is_some() && self.state == State::Searching {
            self.next_search
        } else {
            Instant::NEVER
        }
    }

    /// Starts on the largest holder that has stalled, if it is time to look.
    pub fn search(
        &mut self,
        max_stall: Duration,
        now: Instant,
        conns: &mut Connections<'_>,
        deadlines: &Deadlines<'_>,
    ) {
        if let State::Probing(conn) | State::Freeing(conn) = self.state
            && conns
                .find(conn)
                .is_none_or(|slot| conns[slot].phase().is_over() && held(slot, conns) == 0)
        {
            self.state = State::Searching;
        }
        if self.next_deadline(Some(max_stall)) > now {
            return;
        }
        let stalled =
            conns.slots().filter(|&slot| is_evictable(slot, max_stall, now, conns, deadlines));
        let largest = stalled
            .reduce(|one, other| if held(other, conns) > held(one, conns) { other } else { one });
        self.next_search = now + if largest.is_some() { PAUSE_AFTER_HIT } else { PAUSE_AFTER_MISS };
        if let Some(slot) = largest {
            self.state = State::Probing(conns.id(slot));
            conns.request_probe(slot);
        }
    }

    pub fn on_probe(
        &mut self,
        slot: SlotId,
        max_stall: Option<Duration>,
        now: Instant,
        conns: &mut Connections<'_>,
        deadlines: &Deadlines<'_>,
    ) {
        if self.state == State::Probing(conns.id(slot)) {
            self.state = State::Searching;
            if max_stall
                .is_some_and(|max_stall| is_evictable(slot, max_stall, now, conns, deadlines))
            {
                self.state = State::Freeing(conns.id(slot));
                conns.abort(slot, CloseReason::Evicted);
            }
        }
    }
}

fn is_evictable(
    slot: SlotId,
    max_stall: Duration,
    now: Instant,
    conns: &Connections<'_>,
    deadlines: &Deadlines<'_>,
) -> bool {
    !conns[slot].phase().is_over()
        && (held(slot, conns) > 0 || conns[slot].has_pass())
        && deadlines.stalled_since(slot).is_some_and(|since| since + max_stall <= now)
}

/// The bytes of the budget that it holds.
fn held(slot: SlotId, conns: &Connections<'_>) -> usize {
    conns[slot].queued() + conns[slot].receiver().stored()
}
