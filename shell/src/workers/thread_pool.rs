//! The queue, the workers, and the manager that sizes them.

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::size::Size;
use super::stats::{Gauges, Stats};
use crate::sync::{Padded, lock, wait};

/// How often the manager looks while work is arriving. It is also a task's time slice.
const TICK: Duration = Duration::from_millis(1);
/// After this many ticks with no work, the manager sleeps until some comes.
const QUIET_TICKS: u32 = 20;
const SHRINK_EVERY: Duration = Duration::from_secs(1);
/// Results of quick tasks are announced together, at least this often.
const FLUSH_EVERY: Duration = Duration::from_micros(100);

thread_local! {
    /// The address of the pool that this thread is a worker of.
    static CURRENT_POOL: Cell<usize> = const { Cell::new(0) };
}

/// What a pool does with its tasks.
pub(crate) trait Work<T>: Sync {
    /// What each worker keeps between tasks.
    type Local;

    fn local(&self) -> Self::Local;

    /// `should_yield` becomes true once the task has had its time slice.
    fn run(&self, task: T, local: &mut Self::Local, should_yield: impl Fn() -> bool);

    /// Announces the results so far. It follows each `run` within two ticks.
    fn flush(&self) {}
}

pub(crate) struct ThreadPool<T> {
    size: Size,
    capacity: usize,
    state: Mutex<QueueState<T>>,
    has_work: Condvar,
    has_room: Condvar,
    needs_manager: Condvar,
    /// Counts the manager's ticks. One follows the start of every task.
    slice: Padded<AtomicU32>,
    gauges: Arc<Gauges>,
}

struct QueueState<T> {
    queue: VecDeque<T>,
    submitted: u64,
    threads: usize,
    /// Threads that are not running a task, including those that are still starting.
    free: usize,
    /// The fewest free threads since the pool last checked whether to shrink.
    least_free: usize,
    asleep: usize,
    /// A worker was woken and has not looked at the queue yet.
    waking: bool,
    retiring: usize,
    waiting_for_room: usize,
    manager_asleep: bool,
    finishing: bool,
}

pub(crate) fn manager_thread() -> thread::Builder {
    thread::Builder::new().name("millpond-manager".into())
}

impl<T: Send> ThreadPool<T> {
    pub fn new(size: Size, capacity: usize, gauges: Arc<Gauges>) -> Self {
        let state = QueueState {
            queue: VecDeque::with_capacity(capacity),
            submitted: 0,
            threads: 0,
            free: 0,
            least_free: 0,
            asleep: 0,
            waking: false,
            retiring: 0,
            waiting_for_room: 0,
            manager_asleep: false,
            finishing: false,
        };
        Self {
            size,
            capacity,
            state: Mutex::new(state),
            has_work: Condvar::new(),
            has_room: Condvar::new(),
            needs_manager: Condvar::new(),
            slice: Padded::default(),
            gauges,
        }
    }

    pub fn submit(&self, task: T) {
        let mut state = lock(&self.state);
        while state.queue.len() == self.capacity {
            state.waiting_for_room += 1;
            state = wait(&self.has_room, state);
            state.waiting_for_room -= 1;
        }
        self.enqueue(state, [task]);
    }

    pub fn try_submit(&self, task: T) -> Result<(), T> {
        let state = lock(&self.state);
        if state.queue.len() == self.capacity {
            return Err(task);
        }
        self.enqueue(state, [task]);
        Ok(())
    }

    /// Queues tasks that the caller knows to fit, with one lock and at most one worker woken.
    pub fn submit_all(&self, tasks: impl IntoIterator<Item = T>) {
        self.enqueue(lock(&self.state), tasks);
    }

    /// Makes [`manage`](Self::manage) return, once the queue is empty and every task is done.
    pub fn finish(&self) {
        lock(&self.state).finishing = true;
        self.has_work.notify_all();
        self.needs_manager.notify_one();
    }

    pub fn stats(&self) -> Stats {
        self.gauges.read()
    }

    /// Whether the calling thread is one of this pool's workers.
    pub fn is_current(&self) -> bool {
        CURRENT_POOL.get() == std::ptr::from_ref(self).addr()
    }

    /// Runs the manager, until the pool is finished. The workers are its scoped threads.
    pub fn manage(&self, work: &impl Work<T>) {
        thread::scope(|scope| {
            let (mut seen, mut quiet, mut last_shrink) = (0, 0, Instant::now());
            let mut state = lock(&self.state);
            while !(state.finishing && state.queue.is_empty()) {
                let waiting = state.queue.len();
                self.slice.fetch_add(1, Relaxed);
                // Some of what had come by the last tick is still queued.
                let overdue = waiting as u64 > state.submitted - seen;
                quiet = if waiting == 0 && state.submitted == seen { quiet + 1 } else { 0 };
                seen = state.submitted;

                let mut to_spawn = self.size.min.saturating_sub(state.threads);
                if state.free == 0 && (overdue || (waiting > 0 && state.threads == 0)) {
                    to_spawn = to_spawn.max(waiting.min(state.threads.div_ceil(2).max(2)));
                }
                to_spawn = to_spawn.min(self.size.max - state.threads);
                if last_shrink.elapsed() >= SHRINK_EVERY {
                    last_shrink = Instant::now();
                    self.shrink(&mut state);
                }
                state.threads += to_spawn;
                state.free += to_spawn;
                drop(state);

                let worker = || thread::Builder::new().name("millpond-worker".into());
                let failed = (0..to_spawn)
                    .filter(|_| worker().spawn_scoped(scope, || self.work(work)).is_err())
                    .count();
                work.flush();

                state = lock(&self.state);
                state.threads -= failed;
                state.free -= failed;
                self.publish(&state);
                if state.finishing && state.queue.is_empty() {
                    break;
                }
                state.manager_asleep = quiet >= QUIET_TICKS && state.submitted == seen;
                state = match state.manager_asleep {
                    true if state.threads == self.size.min => wait(&self.needs_manager, state),
                    asleep => {
                        let pause = if asleep { SHRINK_EVERY } else { TICK };
                        self.needs_manager
                            .wait_timeout(state, pause)
                            .unwrap_or_else(PoisonError::into_inner)
                            .0
                    }
                };
                state.manager_asleep = false;
                quiet = quiet.min(QUIET_TICKS);
            }
            drop(state);
        });
    }

    fn shrink(&self, state: &mut QueueState<T>) {
        let unneeded = std::mem::replace(&mut state.least_free, state.free);
        state.retiring = unneeded.min(state.threads.saturating_sub(self.size.min)).div_ceil(2);
        (0..state.retiring).for_each(|_| self.has_work.notify_one());
    }

    fn work<W: Work<T>>(&self, work: &W) {
        CURRENT_POOL.set(std::ptr::from_ref(self).addr());
        let mut local = work.local();
        // When the oldest result that is not announced yet was started.
        let mut unflushed: Option<Instant> = None;
        let mut state = lock(&self.state);
        loop {
            if let Some(task) = state.queue.pop_front() {
                state.free -= 1;
                state.least_free = state.least_free.min(state.free);
                if state.waiting_for_room > 0 {
                    self.has_room.notify_one();
                }
                let slice = self.slice.load(Relaxed);
                // This task may block, so another worker must be on its way to the rest.
                self.unlock_and_wake(state);

                let since = *unflushed.get_or_insert_with(Instant::now);
                let should_yield = || self.slice.load(Relaxed) != slice;
                let _ = catch_unwind(AssertUnwindSafe(|| work.run(task, &mut local, should_yield)));
                if since.elapsed() >= FLUSH_EVERY {
                    unflushed = None;
                    work.flush();
                }
                state = lock(&self.state);
                state.free += 1;
                continue;
            }
            self.publish(&state);
            if unflushed.take().is_some() {
                drop(state);
                work.flush();
                state = lock(&self.state);
            } else if state.finishing || (state.retiring > 0 && state.threads > self.size.min) {
                state.retiring = state.retiring.saturating_sub(1);
                state.threads -= 1;
                state.free -= 1;
                state.least_free = state.least_free.min(state.free);
                return self.publish(&state);
            } else {
                state.asleep += 1;
                state = wait(&self.has_work, state);
                state.asleep -= 1;
                state.waking = false;
            }
        }
    }

    fn enqueue(
        &self,
        mut state: MutexGuard<'_, QueueState<T>>,
        tasks: impl IntoIterator<Item = T>,
    ) {
        let before = state.queue.len();
        state.queue.extend(tasks);
        state.submitted += (state.queue.len() - before) as u64;
        let wake_manager = std::mem::take(&mut state.manager_asleep);
        self.unlock_and_wake(state);
        if wake_manager {
            self.needs_manager.notify_one();
        }
    }

    /// Waking a worker while holding the lock would only make it wait for the lock.
    fn unlock_and_wake(&self, mut state: MutexGuard<'_, QueueState<T>>) {
        let wake = !state.queue.is_empty() && state.asleep > 0 && !state.waking;
        state.waking |= wake;
        self.publish(&state);
        drop(state);
        if wake {
            self.has_work.notify_one();
        }
    }

    fn publish(&self, state: &QueueState<T>) {
        let (threads, queued) = (state.threads, state.queue.len());
        self.gauges.write(Stats { threads, busy: threads - state.free, queued });
    }
}
