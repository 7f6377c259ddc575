//! Carries jobs from the I/O threads to the workers and back, in batches.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use millpond_core::cluster::Job;
use millpond_core::{Engine, Handler};

use super::role::{self, Role};
use super::shared::Shared;
use crate::sync::{Padded, lock};
use crate::workers::{Size, ThreadPool, Work};

/// The server's worker pool. The engines' pools of jobs bound its queue.
pub(crate) struct JobDispatcher<'m, H: Handler<M>, M> {
    pool: ThreadPool<Job<'m, H::Session>>,
    handler: &'m H,
    shared: &'m Shared<M>,
    /// For each I/O thread.
    returns: Box<[Padded<Returns<'m, H::Session>>]>,
}

struct Returns<'m, S> {
    jobs: Mutex<Vec<Job<'m, S>>>,
    /// Jobs have come since the I/O thread last looked or was notified.
    unannounced: AtomicBool,
}

impl<'m, H: Handler<M, Session: Send> + Sync, M: Send> JobDispatcher<'m, H, M> {
    pub fn new(size: Size, handler: &'m H, shared: &'m Shared<M>) -> Self {
        let jobs = shared.plan().shards().iter().map(|shard| shard.capacity.jobs);
        let pool = ThreadPool::new(
            size,
            jobs.clone().sum(),
            Arc::clone(shared.directory().worker_gauges()),
        );
        let returns = jobs.map(|jobs| {
            Padded(Returns {
                jobs: Mutex::new(Vec::with_capacity(jobs)),
                unannounced: false.into(),
            })
        });
        Self { pool, handler, shared, returns: returns.collect() }
    }

    /// Runs the pool's manager on the calling thread, until [`finish`](Self::finish).
    pub fn manage(&self) {
        self.pool.manage(self);
    }

    /// Makes [`manage`](Self::manage) return, once every job is done.
    pub fn finish(&self) {
        self.pool.finish();
    }

    /// Sends out the engine's new jobs. `batch` is empty, with room for all of them.
    pub fn dispatch(&self, engine: &mut Engine<'m, H, M>, batch: &mut Vec<Job<'m, H::Session>>) {
        batch.extend(std::iter::from_fn(|| engine.poll_job()));
        if !batch.is_empty() {
            self.pool.submit_all(batch.drain(..));
        }
    }

    /// Gives the engine its finished jobs.
    pub fn collect(
        &self,
        shard: usize,
        engine: &mut Engine<'m, H, M>,
        batch: &mut Vec<Job<'m, H::Session>>,
    ) {
        let returns = &self.returns[shard];
        returns.unannounced.store(false, SeqCst);
        std::mem::swap(batch, &mut lock(&returns.jobs));
        batch.drain(..).for_each(|job| engine.finish_job(job));
    }
}

impl<'m, H: Handler<M, Session: Send> + Sync, M: Send> Work<Job<'m, H::Session>>
    for JobDispatcher<'m, H, M>
{
    type Local = Vec<u8>;

    fn local(&self) -> Vec<u8> {
        role::enter(self.shared, Role::Worker);
        vec![0; self.shared.plan().shards()[0].capacity.scratch_len()]
    }

    fn run(
        &self,
        mut job: Job<'m, H::Session>,
        scratch: &mut Vec<u8>,
        should_yield: impl Fn() -> bool,
    ) {
        job.run(self.handler, scratch, should_yield);
        let returns = &self.returns[usize::from(job.conn().engine())];
        lock(&returns.jobs).push(job);
        returns.unannounced.store(true, SeqCst);
    }

    fn flush(&self) {
        for (returns, shard) in self.returns.iter().zip(self.shared.directory().shards()) {
            if returns.unannounced.load(SeqCst) && returns.unannounced.swap(false, SeqCst) {
                shard.notifier().notify();
            }
        }
    }
}
