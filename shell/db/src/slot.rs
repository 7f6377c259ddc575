//! The place of one connection. Each has its own lock, so borrowers do not contend.

use std::panic::Location;
use std::sync::Mutex;
use std::time::Instant;

use millpond_core::pool::{Entry, Id, Pool, Reset};

use crate::sync::Padded;

pub(super) type LockedSlot<C> = Padded<Mutex<Slot<C>>>;

pub(super) struct Slot<C> {
    pub state: State<C>,
    /// When it was last seen in use.
    pub used: Instant,
    /// When it was opened, or last passed a check.
    pub proven: Instant,
    /// Until when it may be lent with no check.
    pub trusted_until: Instant,
    pub expires: Instant,
}

pub(super) enum State<C> {
    Vacant,
    /// It is `fresh` from when it is proven until it is lent.
    Idle {
        connection: C,
        fresh: bool,
    },
    Lent {
        caller: &'static Location<'static>,
        since: Instant,
        warned: bool,
    },
    /// It waits for the keeper to have it closed.
    Discarded(C),
    /// An errand has it. The slot is given up if that is not over by `due`.
    Checking {
        due: Instant,
    },
    Closing {
        due: Instant,
    },
}

impl<C> Slot<C> {
    pub fn vacant(now: Instant) -> Self {
        Self { state: State::Vacant, used: now, proven: now, trusted_until: now, expires: now }
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle { .. })
    }

    pub fn is_lent(&self) -> bool {
        matches!(self.state, State::Lent { .. })
    }

    /// Whether it can be lent to a caller who has waited since `arrived`. A check that was made
    /// during the wait always counts, however short the trust.
    pub fn is_ready(&self, arrived: Instant, now: Instant) -> bool {
        let State::Idle { fresh, .. } = self.state else { return false };
        now < self.trusted_until || fresh && self.proven > arrived
    }

    pub fn lend(&mut self, caller: &'static Location<'static>, now: Instant) -> Option<C> {
        self.used = now;
        self.replace(State::Lent { caller, since: now, warned: false })
    }

    /// Has the next loan wait for a check.
    pub fn distrust(&mut self, now: Instant) {
        self.trusted_until = self.trusted_until.min(now);
    }

    /// Changes the state, and gives the connection that the old one held.
    #[must_use = "closing a connection is I/O, which must not happen under a lock"]
    pub fn replace(&mut self, state: State<C>) -> Option<C> {
        match std::mem::replace(&mut self.state, state) {
            State::Idle { connection, .. } | State::Discarded(connection) => Some(connection),
            _ => None,
        }
    }
}

/// The slots that are not vacant. An errand that was given up on finds its id stale.
pub(super) type Occupied = Pool<Vec<Entry<Mark>>>;

/// The free list needs to hold nothing, since each connection is under its slot's own lock.
#[derive(Clone)]
pub(super) struct Mark;

impl Reset for Mark {
    fn reset(&mut self) {}
}

pub(super) fn ids(occupied: &Occupied) -> Vec<Id> {
    occupied.iter().map(|(id, _)| id).collect()
}
