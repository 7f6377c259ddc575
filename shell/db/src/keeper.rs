//! The thread that decides which connections to open, check and close. It never waits for I/O.

use std::panic::Location;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem};

use millpond_core::pool::Id;

use super::builder::after;
use super::errand::Errand;
use super::error::unanswered;
use super::pool::{Ledger, Shared};
use super::slot::{State, ids};
use super::{Cause, Manager};
use crate::sync::lock;

/// How often the keeper looks at the clocks when nobody calls for it.
const ROUND: Duration = Duration::from_millis(100);
const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);
/// However short the pool's timeout, an errand gets this long before it is given up on.
const LEAST_PATIENCE: Duration = Duration::from_millis(500);
/// Errands that were given up on still have threads. Past this many, nothing new is opened.
const MOST_ABANDONED: usize = 64;
/// At most one failure is logged in this time.
const QUIET: Duration = Duration::from_secs(1);

/// What is known about the database.
pub(super) struct Health {
    /// The last failure, unless something has worked since.
    pub cause: Option<Cause>,
    /// When each connect that is under way will be given up on.
    pub connects: Vec<Instant>,
    /// The last connect worked, so several may run at once.
    reachable: bool,
    backoff: Duration,
    retry_at: Instant,
    /// A connection broke, so the idle ones may have too.
    suspect: bool,
    suspected_at: Instant,
    unlogged: Option<Cause>,
    quiet_until: Instant,
}

/// One look at the pool under its lock, and what is to be done once that is released.
struct Round<'p, M: Manager> {
    shared: &'p Arc<Shared<M>>,
    ledger: &'p mut Ledger,
    now: Instant,
    errands: Vec<Errand<M::Connection>>,
    long_loans: Vec<(&'static Location<'static>, Duration)>,
}

pub(super) fn spawn<M: Manager>(shared: &Arc<Shared<M>>) -> io::Result<JoinHandle<()>> {
    let shared = Arc::clone(shared);
    thread::Builder::new().name("millpond-db".into()).spawn(move || keep(&shared))
}

fn keep<M: Manager>(shared: &Arc<Shared<M>>) {
    let mut ledger = lock(&shared.ledger);
    while !ledger.stopped {
        ledger.keeper_wanted = false;
        let now = Instant::now();
        let mut round =
            Round { shared, ledger: &mut ledger, now, errands: Vec::new(), long_loans: Vec::new() };
        round.review();
        round.retire();
        let unserved = round.check();
        round.open(unserved);
        let Round { errands, long_loans, .. } = round;
        let failure = ledger.health.take_unlogged(now);
        let retry_at = Some(ledger.health.retry_at).filter(|&retry_at| retry_at > now);
        drop(ledger);

        errands.into_iter().for_each(|errand| errand.start(shared));
        for (caller, held) in long_loans {
            tracing::warn!("{caller} has held a database connection for {held:.1?}");
        }
        if let Some(cause) = failure {
            tracing::warn!("a database connection failed: {cause}");
        }
        let next = retry_at.unwrap_or(now + ROUND).min(now + ROUND);
        ledger = shared
            .sleep(lock(&shared.ledger), next, |ledger| ledger.keeper_wanted || ledger.stopped);
    }
}

impl<M: Manager> Round<'_, M> {
    /// Notes long loans, and gives up on errands that are overdue.
    fn review(&mut self) {
        let (shared, now) = (self.shared, self.now);
        let mut hung_check = None;
        for id in ids(&self.ledger.occupied) {
            let slot = &mut *lock(&shared.slots[id.index()]);
            match &mut slot.state {
                State::Lent { caller, since, warned } => {
                    slot.used = now;
                    if now - *since >= shared.settings.warn_after && !mem::replace(warned, true) {
                        self.long_loans.push((caller, now - *since));
                    }
                }
                State::Checking { due } | State::Closing { due } if *due <= now => {
                    if matches!(slot.state, State::Checking { .. }) {
                        hung_check = hung_check.max(Some(slot.proven));
                    }
                    slot.state = State::Vacant;
                    let _ = self.ledger.occupied.put(id);
                }
                _ => {}
            }
        }
        if let Some(proven) = hung_check {
            shared.note_broken(self.ledger, proven, unanswered());
        }
        let health = &mut self.ledger.health;
        if health.connects.extract_if(.., |due| *due <= now).count() > 0 {
            health.connect_failed(unanswered(), now);
        }
    }

    /// Closes connections that were discarded, are too old, or are spare and unused.
    fn retire(&mut self) {
        let (shared, now) = (self.shared, self.now);
        let live = shared.each_slot().filter(|slot| slot.is_idle() || slot.is_lent()).count();
        let mut spare = live.saturating_sub(shared.settings.size.min());
        for id in ids(&self.ledger.occupied).into_iter().rev() {
            let mut slot = lock(&shared.slots[id.index()]);
            let unused =
                self.ledger.queue.len() == 0 && now - slot.used >= shared.settings.idle_timeout;
            if slot.is_idle() && (now >= slot.expires || unused && spare > 0) {
                spare = spare.saturating_sub(1);
            } else if !matches!(slot.state, State::Discarded(_)) {
                continue;
            }
            let connection = slot.replace(State::Closing { due: self.due(4) });
            self.errands.extend(connection.map(|connection| Errand::Close(id, connection)));
        }
    }

    /// Checks an idle connection for each waiter, or all of them after one has broken. Returns how
    /// many waiters that leaves with no connection in sight.
    fn check(&mut self) -> usize {
        let (shared, now) = (self.shared, self.now);
        let arrived = self.ledger.queue.first().map_or(now, |&(_, arrived)| arrived);
        let in_sight = shared.each_slot().filter(|slot| {
            slot.is_ready(arrived, now) || matches!(slot.state, State::Checking { .. })
        });
        let mut unserved = self.ledger.queue.len().saturating_sub(in_sight.count());
        let suspect = mem::take(&mut self.ledger.health.suspect);
        for id in ids(&self.ledger.occupied) {
            if (suspect || unserved > 0) && self.start_check(id, arrived) {
                unserved = unserved.saturating_sub(1);
            }
        }
        unserved
    }

    fn start_check(&mut self, id: Id, arrived: Instant) -> bool {
        let mut slot = lock(&self.shared.slots[id.index()]);
        if !slot.is_idle() || slot.is_ready(arrived, self.now) {
            return false;
        }
        // Two checks in a row may hang, and half of the timeout is still left for a connect.
        let connection = slot.replace(State::Checking { due: self.due(4) });
        self.errands.extend(connection.map(|connection| Errand::Check(id, connection)));
        true
    }

    /// Opens connections up to the minimum, and for `unserved` waiters. Until the database has
    /// shown that it accepts them, that is one at a time.
    fn open(&mut self, unserved: usize) {
        let (size, due) = (self.shared.settings.size, self.due(1));
        let least = size.min().max(usize::from(self.ledger.counts.opened == 0));
        let open = self.ledger.occupied.usage().used;
        let health = &mut self.ledger.health;
        // Each errand's thread holds a reference.
        if self.now < health.retry_at
            || Arc::strong_count(self.shared) > size.max() + MOST_ABANDONED
        {
            return;
        }
        let at_once = if health.reachable { size.max() } else { 1 };
        let wanted = unserved.max(least.saturating_sub(open)).min(size.max() - open).min(at_once);
        while health.connects.len() < wanted {
            health.connects.push(due);
            self.errands.push(Errand::Connect { due });
        }
    }

    /// When to give up on an errand that may use one of `parts` parts of the timeout.
    fn due(&self, parts: u32) -> Instant {
        after(self.now, (self.shared.settings.timeout / parts).max(LEAST_PATIENCE))
    }
}

impl<M: Manager> Shared<M> {
    /// Records that a connection broke, which last worked at `proven`. No other is then lent
    /// until it has been checked, unless this one was under that same suspicion already.
    #[cold]
    pub fn note_broken(&self, ledger: &mut Ledger, proven: Instant, cause: Cause) {
        let (now, health) = (Instant::now(), &mut ledger.health);
        if proven > health.suspected_at {
            self.each_slot().for_each(|mut slot| slot.distrust(now));
            (health.suspect, health.suspected_at) = (true, now);
        }
        health.record(cause);
    }
}

impl Health {
    pub fn new(now: Instant) -> Self {
        Self {
            cause: None,
            connects: Vec::new(),
            reachable: false,
            backoff: FIRST_BACKOFF,
            retry_at: now,
            suspect: false,
            suspected_at: now,
            unlogged: None,
            quiet_until: now,
        }
    }

    pub fn connected(&mut self, now: Instant) {
        (self.reachable, self.backoff, self.retry_at) = (true, FIRST_BACKOFF, now);
    }

    pub fn connect_failed(&mut self, cause: Cause, now: Instant) {
        self.record(cause);
        self.reachable = false;
        // Connects that fail together count once.
        if self.retry_at <= now {
            self.retry_at = now + jitter(self.backoff);
            self.backoff = (self.backoff * 2).min(LONGEST_BACKOFF);
        }
    }

    fn record(&mut self, cause: Cause) {
        self.unlogged = Some(Arc::clone(&cause));
        self.cause = Some(cause);
    }

    fn take_unlogged(&mut self, now: Instant) -> Option<Cause> {
        let cause = self.unlogged.take_if(|_| now >= self.quiet_until)?;
        self.quiet_until = now + QUIET;
        Some(cause)
    }
}

/// From 80% to 100% of `duration`.
pub(super) fn jitter(duration: Duration) -> Duration {
    duration - duration.mul_f64(fastrand::f64() / 5.0)
}
