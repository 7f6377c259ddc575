//! The pool itself: starting, lending, waiting and stopping.

use std::cell::Cell;
use std::panic::Location;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, iter};

use millpond_core::pool::Entry;

use super::builder::{Settings, after};
use super::error::unanswered;
use super::keeper::{self, Health};
use super::queue::{Gate, Queue};
use super::slot::{LockedSlot, Mark, Occupied, Slot, State};
use super::{Builder, Error, Guard, Manager};
use crate::sync::{Padded, lock};

/// Lends connections to any number of threads. Share it by reference, in an `Arc` or from a
/// `static`, as the [module's example](super) does. Dropping it closes its connections.
pub struct Pool<M: Manager> {
    shared: Arc<Shared<M>>,
    keeper: Option<JoinHandle<()>>,
}

/// A pool's state at one moment, and its counts since it started.
///
/// ```
/// fn mean_wait(stats: millpond_db::Stats) -> std::time::Duration {
///     stats.wait_time.div_f64(stats.waits.max(1) as f64)
/// }
/// assert!(mean_wait(Default::default()).is_zero());
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Connections that are lent out.
    pub in_use: usize,
    /// Connections that are in the pool.
    pub idle: usize,
    /// Callers that wait for a connection.
    pub waiting: usize,
    /// Connections that were ever opened.
    pub opened: u64,
    /// Checkouts that had to wait, whether or not they succeeded.
    pub waits: u64,
    /// Checkouts that reached their deadline.
    pub timeouts: u64,
    /// The sum of all waits.
    pub wait_time: Duration,
    /// The longest wait.
    pub longest_wait: Duration,
}

/// What borrowers share with the pool's threads.
pub(super) struct Shared<M: Manager> {
    pub manager: M,
    pub settings: Settings,
    pub slots: Box<[LockedSlot<M::Connection>]>,
    /// The slots from here on were never occupied.
    pub reach: AtomicUsize,
    pub gate: Gate,
    /// The pool's lock. It is taken before a slot's, and no I/O happens under either.
    pub ledger: Padded<Mutex<Ledger>>,
    /// Tells the keeper, and a pool that is starting, that the ledger has changed.
    pub changed: Condvar,
}

pub(super) struct Ledger {
    pub occupied: Occupied,
    pub queue: Queue,
    pub health: Health,
    pub counts: Stats,
    pub keeper_wanted: bool,
    pub stopped: bool,
}

thread_local! {
    /// The slot that this thread borrowed from last, which is likely free and in its cache.
    static LAST_SLOT: Cell<usize> = const { Cell::new(0) };
}

impl<M: Manager> Pool<M> {
    /// Starts a pool with the default settings. See [`Builder::build`].
    pub fn new(manager: M) -> Result<Self, Error> {
        Self::builder(manager).build()
    }

    /// The default settings.
    pub fn builder(manager: M) -> Builder<M> {
        Builder::new(manager)
    }

    /// Borrows a connection, within the pool's [timeout](Builder::timeout).
    #[inline]
    #[track_caller]
    pub fn get(&self) -> Result<Guard<'_, M>, Error> {
        self.get_timeout(self.shared.settings.timeout)
    }

    /// Borrows a connection. `timeout` covers waiting, connecting and checking together.
    #[inline]
    #[track_caller]
    pub fn get_timeout(&self, timeout: Duration) -> Result<Guard<'_, M>, Error> {
        let (shared, caller, now) = (&*self.shared, Location::caller(), Instant::now());
        if shared.gate.is_open(now)
            && let Some(guard) = shared.lend(caller, now, now)
        {
            return Ok(guard);
        }
        shared.wait(caller, now, after(now, timeout))
    }

    /// The pool's state now.
    pub fn stats(&self) -> Stats {
        self.shared.stats(&lock(&self.shared.ledger))
    }

    pub(super) fn start(manager: M, settings: Settings) -> Result<Self, Error> {
        let (now, size, timeout) = (Instant::now(), settings.size, settings.timeout);
        let ledger = Ledger {
            occupied: Occupied::new(vec![Entry::new(Mark); size.max()]),
            queue: Queue::default(),
            health: Health::new(now),
            counts: Stats::default(),
            keeper_wanted: false,
            stopped: false,
        };
        let shared = Arc::new(Shared {
            manager,
            settings,
            slots: (0..size.max()).map(|_| Padded(Mutex::new(Slot::vacant(now)))).collect(),
            reach: AtomicUsize::new(0),
            gate: Gate::new(now),
            ledger: Padded(Mutex::new(ledger)),
            changed: Condvar::new(),
        });
        let keeper = keeper::spawn(&shared).map_err(|error| Error::Connect(Arc::new(error)))?;
        let pool = Self { shared, keeper: Some(keeper) };

        let ledger = pool.shared.sleep(lock(&pool.shared.ledger), after(now, timeout), |ledger| {
            ledger.counts.opened >= size.min().max(1) as u64 || ledger.health.cause.is_some()
        });
        let (opened, cause) = (ledger.counts.opened, ledger.health.cause.clone());
        drop(ledger);
        if opened > 0 { Ok(pool) } else { Err(Error::Connect(cause.unwrap_or_else(unanswered))) }
    }
}

impl<M: Manager> Shared<M> {
    /// The slots that may be occupied, each locked in turn.
    pub fn each_slot(&self) -> impl Iterator<Item = MutexGuard<'_, Slot<M::Connection>>> {
        self.slots[..self.reach.load(Relaxed)].iter().map(|slot| lock(slot))
    }

    pub fn wake_keeper(&self, ledger: &mut Ledger) {
        ledger.keeper_wanted = true;
        self.changed.notify_all();
    }

    /// Unlocks first, since the lock is the first thing that the waiter needs.
    #[cold]
    pub fn wake_first_waiter(&self, ledger: MutexGuard<'_, Ledger>) {
        let first = ledger.queue.first().map(|(waiter, _)| waiter.clone());
        drop(ledger);
        first.inspect(|waiter| waiter.unpark());
    }

    pub fn sleep<'l>(
        &self,
        ledger: MutexGuard<'l, Ledger>,
        deadline: Instant,
        done: impl Fn(&Ledger) -> bool,
    ) -> MutexGuard<'l, Ledger> {
        let left = deadline.duration_since(Instant::now());
        let woken = self.changed.wait_timeout_while(ledger, left, |ledger| !done(ledger));
        woken.unwrap_or_else(std::sync::PoisonError::into_inner).0
    }

    /// After the last slot, it tries the lowest first, so that the rest can reach their idle timeout.
    #[inline]
    fn lend(
        &self,
        caller: &'static Location<'static>,
        arrived: Instant,
        now: Instant,
    ) -> Option<Guard<'_, M>> {
        for index in iter::once(LAST_SLOT.get()).chain(0..self.reach.load(Relaxed)) {
            let Some(mut slot) = self.slots.get(index).map(|slot| lock(slot)) else { continue };
            if slot.is_ready(arrived, now) {
                LAST_SLOT.set(index);
                let connection = slot.lend(caller, now);
                return Some(Guard { shared: self, index, since: now, connection });
            }
        }
        None
    }

    #[cold]
    fn wait(
        &self,
        caller: &'static Location<'static>,
        arrived: Instant,
        deadline: Instant,
    ) -> Result<Guard<'_, M>, Error> {
        let mut ledger = lock(&self.ledger);
        ledger.queue.join(&self.gate, arrived);
        let (guard, waited) = loop {
            let (now, my_turn) = (Instant::now(), ledger.queue.is_my_turn());
            if my_turn {
                self.gate.wish_to_be_woken();
                if let Some(guard) = self.lend(caller, arrived, now) {
                    break (Some(guard), now - arrived);
                }
            }
            let can_grow = ledger.occupied.usage().used < self.slots.len();
            if can_grow || my_turn && self.each_slot().any(|slot| slot.is_idle()) {
                self.wake_keeper(&mut ledger);
            }
            if now >= deadline {
                break (None, now - arrived);
            }
            drop(ledger);
            thread::park_timeout(deadline - now);
            ledger = lock(&self.ledger);
        };

        ledger.queue.leave(&self.gate);
        let counts = &mut ledger.counts;
        counts.waits += 1;
        counts.timeouts += u64::from(guard.is_none());
        counts.wait_time = counts.wait_time.saturating_add(waited);
        counts.longest_wait = counts.longest_wait.max(waited);
        let result = guard.ok_or_else(|| self.timed_out(&ledger, waited));
        if ledger.queue.len() > 0 {
            self.gate.wish_to_be_woken();
            if self.each_slot().any(|slot| slot.is_idle()) {
                self.wake_first_waiter(ledger);
            }
        }
        result
    }

    fn timed_out(&self, ledger: &Ledger, waited: Duration) -> Error {
        let Stats { in_use, waiting, .. } = self.stats(ledger);
        let asking = !ledger.health.connects.is_empty()
            || self.each_slot().any(|slot| matches!(slot.state, State::Checking { .. }));
        let cause = ledger.health.cause.clone().or_else(|| asking.then(unanswered));
        Error::TimedOut { waited, in_use, waiting, cause }
    }

    fn stats(&self, ledger: &Ledger) -> Stats {
        let mut stats = Stats { waiting: ledger.queue.len(), ..ledger.counts };
        for slot in self.each_slot() {
            stats.in_use += usize::from(slot.is_lent());
            stats.idle += usize::from(slot.is_idle());
        }
        stats
    }
}

impl<M: Manager> Drop for Pool<M> {
    fn drop(&mut self) {
        lock(&self.shared.ledger).stopped = true;
        self.shared.changed.notify_all();
        let _ = self.keeper.take().map(JoinHandle::join);
        // An errand that hangs keeps the slots alive, so they are emptied here.
        let slots = self.shared.each_slot();
        drop(slots.filter_map(|mut slot| slot.replace(State::Vacant)).collect::<Vec<_>>());
    }
}

impl<M: Manager> fmt::Debug for Pool<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.stats()).finish()
    }
}
