//! A bounded pool of threads for slow or blocking work, fixed or elastic.
//!
//! [`Builder::workers`](crate::Builder::workers) gives a server one of its own. [`WorkerPool`]
//! is the same pool for plain tasks.

mod size;
mod stats;
mod thread_pool;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::{fmt, io};

pub use self::size::Size;
pub(crate) use self::stats::Gauges;
pub use self::stats::Stats;
pub(crate) use self::thread_pool::{ThreadPool, Work, manager_thread};

/// The queue is allocated at start.
const MAX_QUEUED: usize = 1 << 24;

/// Something for a pool to do. Closures are tasks; a type of your own saves boxing them.
///
/// ```
/// use millpond::workers::{Task, WorkerPool};
///
/// struct Greet(&'static str);
///
/// impl Task for Greet {
///     fn run(self) {
///         println!("hello, {}", self.0);
///     }
/// }
///
/// WorkerPool::new(2, 16)?.submit(Greet("world"));
/// # std::io::Result::Ok(())
/// ```
pub trait Task: Send + 'static {
    /// Does the work. A panic ends only this task.
    fn run(self);
}

/// Runs tasks on its own threads, starting them in the order they were submitted. Dropping it
/// waits for every task that it has accepted.
///
/// ```
/// use millpond::workers::WorkerPool;
///
/// let (results, received) = std::sync::mpsc::channel();
/// let pool: WorkerPool = WorkerPool::new(1..=8, 100)?;
/// pool.submit(Box::new(move || results.send(6 * 7).unwrap()));
/// assert_eq!(received.recv(), Ok(42));
/// # std::io::Result::Ok(())
/// ```
pub struct WorkerPool<T: Task = Box<dyn FnOnce() + Send>> {
    pool: Arc<ThreadPool<T>>,
    manager: Option<JoinHandle<()>>,
}

impl<T: Task> WorkerPool<T> {
    /// Starts a pool in which up to `queue` tasks can wait.
    pub fn new(size: impl Into<Size>, queue: usize) -> io::Result<Self> {
        struct RunTasks;

        impl<T: Task> Work<T> for RunTasks {
            type Local = ();

            fn local(&self) {}

            fn run(&self, task: T, (): &mut (), _: impl Fn() -> bool) {
                task.run();
            }
        }

        if !(1..=MAX_QUEUED).contains(&queue) {
            let message = format!("the queue must hold 1 to {MAX_QUEUED} tasks");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let pool = Arc::new(ThreadPool::new(size.into().checked()?, queue, Arc::default()));
        let managed = Arc::clone(&pool);
        let manager = manager_thread().spawn(move || managed.manage(&RunTasks))?;
        Ok(Self { pool, manager: Some(manager) })
    }

    /// Queues `task`, waiting while the queue is full. The pool's own tasks should use
    /// [`try_submit`](Self::try_submit): if every worker waits here, none is left to make room.
    pub fn submit(&self, task: T) {
        self.pool.submit(task);
    }

    /// Queues `task`, or gives it back if the queue is full.
    pub fn try_submit(&self, task: T) -> Result<(), T> {
        self.pool.try_submit(task)
    }

    /// The pool's state now.
    pub fn stats(&self) -> Stats {
        self.pool.stats()
    }
}

impl<T: Task> Drop for WorkerPool<T> {
    fn drop(&mut self) {
        self.pool.finish();
        // A task that drops its own pool cannot wait for itself.
        if let Some(manager) = self.manager.take().filter(|_| !self.pool.is_current()) {
            let _ = manager.join();
        }
    }
}

impl<T: Task> fmt::Debug for WorkerPool<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WorkerPool").field(&self.stats()).finish()
    }
}

impl<F: FnOnce() + Send + 'static> Task for F {
    fn run(self) {
        self();
    }
}
