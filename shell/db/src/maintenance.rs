//! The thread that decides which connections to open, check and close. While the pool runs, this
//! thread never waits for I/O.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::error::unanswered;
use crate::manager::Manager;
use crate::shared::Shared;
use crate::slot::Caller;
use crate::state::PoolState;
use crate::task::{Task, drop_connection};
use crate::time::after;

/// The time between rounds when nobody requests one.
const INTERVAL: Duration = Duration::from_millis(100);
/// However short the pool's timeout, a background task gets this long.
const MIN_TASK_TIMEOUT: Duration = Duration::from_millis(500);
/// Overdue tasks still have threads. Past this many, no new connection is opened.
const MAX_OVERDUE_TASKS: usize = 64;

pub(crate) fn spawn<M: Manager>(shared: &Arc<Shared<M>>) -> io::Result<JoinHandle<()>> {
    let shared = Arc::clone(shared);
    thread::Builder::new().name("millpond-db".into()).spawn(move || run(&shared))
}

fn run<M: Manager>(shared: &Arc<Shared<M>>) {
    let mut state = shared.lock();
    while state.start_maintenance() {
        let now = Instant::now();
        let mut round = Round { shared, state: &mut state, now, tasks: Vec::new() };
        let long_loans = round.watch_loans();
        round.expire_tasks();
        round.close();
        let unserved = round.check();
        round.open(unserved);
        let tasks = round.tasks;
        let failure = state.health_mut().take_unlogged(now);
        let backoff_end = state.health().backoff_end(now);
        drop(state);

        tasks.into_iter().for_each(|task| task.spawn(shared));
        for (caller, held) in long_loans {
            tracing::warn!("{caller} has held a database connection for {held:.1?}");
        }
        if let Some(cause) = failure {
            tracing::warn!("a database connection failed: {cause}");
        }
        let next = backoff_end.unwrap_or(now + INTERVAL).min(now + INTERVAL);
        state = shared.wait_until(next, PoolState::needs_maintenance);
    }
    drop(state);
    // A task that hangs keeps the slots alive, so they are emptied here. The thread that drops the
    // pool could not always do it: a driver with a runtime of its own panics inside another's.
    let left: Vec<_> = shared.slots().iter().filter_map(|mut slot| slot.vacate()).collect();
    left.into_iter().for_each(drop_connection);
}

/// One look at the pool under its lock, and the tasks to start once that is unlocked.
struct Round<'p, M: Manager> {
    shared: &'p Arc<Shared<M>>,
    state: &'p mut PoolState,
    now: Instant,
    tasks: Vec<Task<M::Connection>>,
}

impl<M: Manager> Round<'_, M> {
    /// Returns the loans that have become long enough to log.
    fn watch_loans(&mut self) -> Vec<(Caller, Duration)> {
        let limit = self.shared.settings().warn_after;
        self.shared.slots().iter().filter_map(|mut slot| slot.watch_loan(limit, self.now)).collect()
    }

    /// Takes the slots away from overdue tasks, and counts those tasks as failures.
    fn expire_tasks(&mut self) {
        let mut newest_hung_check = None;
        for id in self.state.occupied_ids() {
            let mut slot = self.shared.slots().lock(id.index());
            if slot.is_overdue(self.now) {
                if slot.is_checking() {
                    newest_hung_check =
                        newest_hung_check.max(Some((slot.checked_at(), id.index())));
                }
                slot.vacate();
                self.state.free(id);
            }
        }
        if let Some((_, slot)) = newest_hung_check {
            self.shared.report_broken(self.state, slot, unanswered());
        }
        self.state.health_mut().expire_connects(self.now);
    }

    /// Closes connections that were discarded, are too old, or are spare and unused.
    fn close(&mut self) {
        let (slots, settings, now) = (self.shared.slots(), self.shared.settings(), self.now);
        let live = slots.iter().filter(|slot| slot.is_idle() || slot.is_lent()).count();
        let mut spare = live.saturating_sub(settings.size.min());
        for id in self.state.occupied_ids().into_iter().rev() {
            let mut slot = slots.lock(id.index());
            let unused =
                self.state.queue().is_empty() && slot.unused_for(now) >= settings.idle_timeout;
            if slot.is_idle() && (slot.is_expired(now) || unused && spare > 0) {
                spare = spare.saturating_sub(1);
            } else if !slot.is_discarded() {
                continue;
            }
            let connection = slot.take_to_close(self.deadline(4));
            self.tasks.extend(connection.map(|connection| Task::Close(id, connection)));
        }
    }

    /// Checks an idle connection for each waiter, or all of them after one has broken. Returns how
    /// many waiters that leaves with no connection in sight.
    fn check(&mut self) -> usize {
        let (slots, now) = (self.shared.slots(), self.now);
        let arrived = self.state.queue().first().map_or(now, |&(_, arrived)| arrived);
        let in_sight =
            slots.iter().filter(|slot| slot.is_ready(arrived, now) || slot.is_checking());
        let mut unserved = self.state.queue().len().saturating_sub(in_sight.count());
        let check_all = self.state.health_mut().take_recheck();
        for id in self.state.occupied_ids() {
            let mut slot = slots.lock(id.index());
            if (check_all || unserved > 0) && slot.is_idle() && !slot.is_ready(arrived, now) {
                // Two checks in a row may hang, and half of the timeout is left for a connect.
                let connection = slot.take_to_check(self.deadline(4));
                self.tasks.extend(connection.map(|connection| Task::Check(id, connection)));
                unserved = unserved.saturating_sub(1);
            }
        }
        unserved
    }

    /// Opens connections up to the minimum, and for `unserved` waiters.
    fn open(&mut self, unserved: usize) {
        let (size, deadline) = (self.shared.settings().size, self.deadline(1));
        // Each task's thread holds a reference.
        if Arc::strong_count(self.shared) > size.max() + MAX_OVERDUE_TASKS {
            return;
        }
        let minimum = size.min().max(usize::from(self.state.totals().opened == 0));
        let open = self.state.occupied_count();
        let wanted = unserved.max(minimum.saturating_sub(open)).min(size.max() - open);
        let new = self.state.health_mut().start_connects(wanted, deadline, self.now);
        self.tasks.extend((0..new).map(|_| Task::Connect { deadline }));
    }

    /// The deadline of a task that may use one of `parts` equal parts of the pool's timeout.
    fn deadline(&self, parts: u32) -> Instant {
        after(self.now, (self.shared.settings().timeout / parts).max(MIN_TASK_TIMEOUT))
    }
}
