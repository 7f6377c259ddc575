//! What borrowers share with the pool's threads, and how a connection passes between them.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Cause, Error, unanswered};
use crate::manager::Manager;
use crate::queue::Gate;
use crate::settings::Settings;
use crate::slot::{Caller, Loan, Slots};
use crate::state::PoolState;
use crate::stats::Stats;
use crate::sync::{Padded, lock};
use crate::time::after;

pub(crate) struct Shared<M: Manager> {
    manager: M,
    settings: Settings,
    slots: Slots<M::Connection>,
    gate: Gate,
    /// The pool's lock. It is taken before a slot's, and no I/O happens under either.
    state: Padded<Mutex<PoolState>>,
    /// Tells the maintenance thread, and a pool that is starting, that the state has changed.
    changed: Condvar,
}

type Locked<'p> = MutexGuard<'p, PoolState>;

impl<M: Manager> Shared<M> {
    pub fn new(manager: M, settings: Settings) -> Self {
        let (now, slots) = (Instant::now(), settings.size.max());
        Self {
            manager,
            settings,
            slots: Slots::new(slots, now),
            gate: Gate::new(now),
            state: Padded::new(Mutex::new(PoolState::new(slots, now))),
            changed: Condvar::new(),
        }
    }

    pub fn manager(&self) -> &M {
        &self.manager
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn slots(&self) -> &Slots<M::Connection> {
        &self.slots
    }

    pub fn lock(&self) -> Locked<'_> {
        lock(&self.state)
    }

    #[inline]
    pub fn borrow(&self, caller: Caller, timeout: Duration) -> Result<Loan<M::Connection>, Error> {
        let now = Instant::now();
        if self.gate.is_open(now)
            && let Some(loan) = self.slots.lend(caller, now, now)
        {
            return Ok(loan);
        }
        self.wait_in_queue(caller, now, after(now, timeout))
    }

    #[inline]
    pub fn give_back(&self, slot: usize, connection: M::Connection) {
        self.slots.lock(slot).put_returned(connection);
        if self.gate.take_unpark_request() {
            unpark_first_waiter(self.lock());
        }
    }

    /// Has a lent connection closed. `failure` is why, if the connection broke.
    #[cold]
    pub fn discard(&self, slot: usize, connection: M::Connection, failure: Option<Cause>) {
        let mut state = self.lock();
        if let Some(cause) = failure {
            self.report_broken(&mut state, slot, cause);
        }
        self.slots.lock(slot).put_discarded(connection);
        self.request_maintenance(&mut state);
    }

    /// Makes a connection that has just worked available.
    pub fn offer(&self, mut state: Locked<'_>, slot: usize, connection: M::Connection) {
        self.slots.lock(slot).put_checked(connection, self.settings.check_after, Instant::now());
        state.health_mut().connection_worked();
        unpark_first_waiter(state);
    }

    /// Records that the connection of `slot` broke. No other is then lent until it is checked.
    #[cold]
    pub fn report_broken(&self, state: &mut PoolState, slot: usize, cause: Cause) {
        let (checked_at, now) = (self.slots.lock(slot).checked_at(), Instant::now());
        if state.health_mut().connection_broke(checked_at, cause, now) {
            self.slots.iter().for_each(|mut slot| slot.distrust(now));
        }
    }

    pub fn request_maintenance(&self, state: &mut PoolState) {
        state.request_maintenance();
        self.changed.notify_all();
    }

    pub fn stop(&self) {
        self.lock().stop();
        self.changed.notify_all();
    }

    /// Blocks until `done` holds or the deadline passes.
    pub fn wait_until(&self, deadline: Instant, done: impl Fn(&PoolState) -> bool) -> Locked<'_> {
        let left = deadline.duration_since(Instant::now());
        let woken = self.changed.wait_timeout_while(self.lock(), left, |state| !done(state));
        woken.unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn stats(&self, state: &PoolState) -> Stats {
        let mut stats = Stats { waiting: state.queue().len(), ..state.totals() };
        for slot in self.slots.iter() {
            stats.in_use += usize::from(slot.is_lent());
            stats.idle += usize::from(slot.is_idle());
        }
        stats
    }

    #[cold]
    fn wait_in_queue(
        &self,
        caller: Caller,
        arrived: Instant,
        deadline: Instant,
    ) -> Result<Loan<M::Connection>, Error> {
        let mut state = self.lock();
        state.queue_mut().join(&self.gate, arrived);
        let (loan, waited) = loop {
            let (now, my_turn) = (Instant::now(), state.queue().is_my_turn());
            if my_turn {
                self.gate.request_unpark();
                if let Some(loan) = self.slots.lend(caller, arrived, now) {
                    break (Some(loan), now - arrived);
                }
            }
            let can_grow = state.occupied_count() < self.settings.size.max();
            if can_grow || my_turn && self.has_idle() {
                self.request_maintenance(&mut state);
            }
            if now >= deadline {
                break (None, now - arrived);
            }
            drop(state);
            thread::park_timeout(deadline - now);
            state = self.lock();
        };

        state.queue_mut().leave(&self.gate);
        state.count_wait(waited, loan.is_none());
        let result = loan.ok_or_else(|| self.timed_out(&state, waited));
        if !state.queue().is_empty() {
            self.gate.request_unpark();
            if self.has_idle() {
                unpark_first_waiter(state);
            }
        }
        result
    }

    fn has_idle(&self) -> bool {
        self.slots.iter().any(|slot| slot.is_idle())
    }

    fn timed_out(&self, state: &PoolState, waited: Duration) -> Error {
        let (Stats { in_use, waiting, .. }, health) = (self.stats(state), state.health());
        let awaits_database =
            health.is_connecting() || self.slots.iter().any(|slot| slot.is_checking());
        let cause = health.last_failure().or_else(|| awaits_database.then(unanswered));
        Error::TimedOut { waited, in_use, waiting, cause }
    }
}

/// Unlocks before it unparks, since the lock is the first thing that the waiter needs.
#[cold]
fn unpark_first_waiter(state: Locked<'_>) {
    let first = state.queue().first().map(|(waiter, _)| waiter.clone());
    drop(state);
    first.inspect(|waiter| waiter.unpark());
}
