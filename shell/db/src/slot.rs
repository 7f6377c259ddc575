//! The places of the connections. Each slot has its own lock, so borrowers do not contend.

use std::cell::Cell;
use std::panic::Location;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{iter, mem};

use crate::sync::{Padded, lock};
use crate::time::after;

/// The file and line of a `get`.
pub(crate) type Caller = &'static Location<'static>;

/// A connection that has just left its slot.
pub(crate) struct Loan<C> {
    pub connection: C,
    pub slot: usize,
    pub since: Instant,
}

pub(crate) struct Slots<C> {
    slots: Box<[Padded<Mutex<Slot<C>>>]>,
    /// The slots from this index on were never occupied.
    high_water_mark: AtomicUsize,
}

pub(crate) struct Slot<C> {
    content: Content<C>,
    /// When the connection was last seen in use.
    used_at: Instant,
    /// When the connection was opened, or last passed a check.
    checked_at: Instant,
    /// Until when the connection may be lent with no check.
    trusted_until: Instant,
    expires_at: Instant,
}

enum Content<C> {
    Vacant,
    /// `just_checked` holds from a check or the connect until the next loan.
    Idle {
        connection: C,
        just_checked: bool,
    },
    Lent {
        caller: Caller,
        since: Instant,
        warned: bool,
    },
    /// The connection waits for the maintenance thread to have it closed.
    Discarded(C),
    /// A background task has the connection, and loses the slot at `deadline`.
    Checking {
        deadline: Instant,
    },
    Closing {
        deadline: Instant,
    },
}

thread_local! {
    /// The slot that this thread borrowed from last, which is likely free and in its cache.
    static LAST_SLOT: Cell<usize> = const { Cell::new(0) };
}

impl<C> Slots<C> {
    pub fn new(count: usize, now: Instant) -> Self {
        let slots = (0..count).map(|_| Padded::new(Mutex::new(Slot::vacant(now)))).collect();
        Self { slots, high_water_mark: AtomicUsize::new(0) }
    }

    #[inline]
    pub fn lock(&self, index: usize) -> MutexGuard<'_, Slot<C>> {
        lock(&self.slots[index])
    }

    /// The slots that may be occupied, each locked in turn.
    pub fn iter(&self) -> impl Iterator<Item = MutexGuard<'_, Slot<C>>> {
        (0..self.high_water_mark.load(Relaxed)).map(|index| self.lock(index))
    }

    /// Starts the clocks of a slot for a new connection.
    pub fn occupy(&self, index: usize, lifetime: Duration, now: Instant) {
        self.high_water_mark.fetch_max(index + 1, Relaxed);
        let mut slot = self.lock(index);
        (slot.used_at, slot.expires_at) = (now, after(now, lifetime));
    }

    /// Tries this thread's last slot, and then the lowest first, so that the rest can reach their
    /// idle timeout.
    #[inline]
    pub fn lend(&self, caller: Caller, arrived: Instant, now: Instant) -> Option<Loan<C>> {
        for index in iter::once(LAST_SLOT.get()).chain(0..self.high_water_mark.load(Relaxed)) {
            let Some(mut slot) = self.slots.get(index).map(|slot| lock(slot)) else { continue };
            if slot.is_ready(arrived, now) {
                LAST_SLOT.set(index);
                slot.used_at = now;
                let connection =
                    slot.replace(Content::Lent { caller, since: now, warned: false })?;
                return Some(Loan { connection, slot: index, since: now });
            }
        }
        None
    }
}

impl<C> Slot<C> {
    pub fn is_idle(&self) -> bool {
        matches!(self.content, Content::Idle { .. })
    }

    pub fn is_lent(&self) -> bool {
        matches!(self.content, Content::Lent { .. })
    }

    pub fn is_discarded(&self) -> bool {
        matches!(self.content, Content::Discarded(_))
    }

    pub fn is_checking(&self) -> bool {
        matches!(self.content, Content::Checking { .. })
    }

    /// Whether the connection can be lent to a caller who has waited since `arrived`. A check that
    /// was made during the wait always counts, however short the trust.
    pub fn is_ready(&self, arrived: Instant, now: Instant) -> bool {
        let Content::Idle { just_checked, .. } = self.content else { return false };
        now < self.trusted_until || just_checked && self.checked_at > arrived
    }

    pub fn is_expired(&self, now: Instant) -> bool {
        now >= self.expires_at
    }

    /// Whether a background task has had the connection past its deadline.
    pub fn is_overdue(&self, now: Instant) -> bool {
        matches!(self.content,
            Content::Checking { deadline } | Content::Closing { deadline } if deadline <= now)
    }

    pub fn unused_for(&self, now: Instant) -> Duration {
        now - self.used_at
    }

    pub fn checked_at(&self) -> Instant {
        self.checked_at
    }

    /// Counts a running loan as use. Returns its caller and length once, when it reaches `limit`.
    pub fn watch_loan(&mut self, limit: Duration, now: Instant) -> Option<(Caller, Duration)> {
        let Content::Lent { caller, since, warned } = &mut self.content else { return None };
        self.used_at = now;
        let held = now - *since;
        (held >= limit && !mem::replace(warned, true)).then_some((*caller, held))
    }

    /// Has the next loan wait for a check.
    pub fn distrust(&mut self, now: Instant) {
        self.trusted_until = self.trusted_until.min(now);
    }

    /// Takes a connection that has just worked, and trusts it for `trust`.
    pub fn put_checked(&mut self, connection: C, trust: Duration, now: Instant) {
        (self.checked_at, self.trusted_until) = (now, after(now, trust).min(self.expires_at));
        self.content = Content::Idle { connection, just_checked: true };
    }

    #[inline]
    pub fn put_returned(&mut self, connection: C) {
        self.content = Content::Idle { connection, just_checked: false };
    }

    pub fn put_discarded(&mut self, connection: C) {
        self.content = Content::Discarded(connection);
    }

    pub fn take_to_check(&mut self, deadline: Instant) -> Option<C> {
        self.replace(Content::Checking { deadline })
    }

    pub fn take_to_close(&mut self, deadline: Instant) -> Option<C> {
        self.replace(Content::Closing { deadline })
    }

    /// Returns the connection, if there is one, since closing it under a lock would be I/O.
    pub fn vacate(&mut self) -> Option<C> {
        self.replace(Content::Vacant)
    }

    fn vacant(now: Instant) -> Self {
        let content = Content::Vacant;
        Self { content, used_at: now, checked_at: now, trusted_until: now, expires_at: now }
    }

    fn replace(&mut self, content: Content<C>) -> Option<C> {
        match mem::replace(&mut self.content, content) {
            Content::Idle { connection, .. } | Content::Discarded(connection) => Some(connection),
            _ => None,
        }
    }
}
