//! Carries jobs from the I/O threads to the workers and back, in batches.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use millpond_core::cluster::Job;
use millpond_core::{Engine, Handler};

use super::{Shared, handle};
use crate::sync::{Padded, lock};
use crate::workers::{Crew, Size, Work};

/// The server's worker pool. The engines' pools of jobs bound its queue.
pub(super) struct Workshop<'m, H: Handler<M>, M> {
    pub crew: Crew<Job<'m, H::Session>>,
    handler: &'m H,
    shared: &'m Shared<M>,
    /// For each I/O thread.
    returns: Box<[Padded<Returns<'m, H::Session>>]>,
}

struct Returns<'m, S> {
    jobs: Mutex<Vec<Job<'m, S>>>,
    /// Some have come since the I/O thread last looked or was rung.
    unannounced: AtomicBool,
}

impl<'m, H: Handler<M, Session: Send> + Sync, M: Send> Workshop<'m, H, M> {
    pub fn new(size: Size, handler: &'m H, shared: &'m Shared<M>) -> Self {
        let jobs = shared.plan.lanes.iter().map(|lane| lane.capacity.jobs);
        let crew = Crew::new(size, jobs.clone().sum(), Arc::clone(&shared.directory.workers));
        let returns = jobs.map(|jobs| {
            Padded(Returns {
                jobs: Mutex::new(Vec::with_capacity(jobs)),
                unannounced: false.into(),
            })
        });
        Self { crew, handler, shared, returns: returns.collect() }
    }

    /// Sends out the engine's new jobs. `batch` is empty, with room for all of them.
    pub fn dispatch(&self, engine: &mut Engine<'m, H, M>, batch: &mut Vec<Job<'m, H::Session>>) {
        batch.extend(std::iter::from_fn(|| engine.poll_job()));
        if !batch.is_empty() {
            self.crew.submit_all(batch.drain(..));
        }
    }

    /// Gives the engine its finished jobs.
    pub fn collect(
        &self,
        lane: usize,
        engine: &mut Engine<'m, H, M>,
        batch: &mut Vec<Job<'m, H::Session>>,
    ) {
        let returns = &self.returns[lane];
        returns.unannounced.store(false, SeqCst);
        std::mem::swap(batch, &mut lock(&returns.jobs));
        batch.drain(..).for_each(|job| engine.finish_job(job));
    }
}

impl<'m, H: Handler<M, Session: Send> + Sync, M: Send> Work<Job<'m, H::Session>>
    for Workshop<'m, H, M>
{
    type Local = Vec<u8>;

    fn local(&self) -> Vec<u8> {
        handle::enter(self.shared, false);
        vec![0; self.shared.plan.lanes[0].capacity.scratch_len()]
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
        for (returns, lane) in self.returns.iter().zip(&self.shared.directory.lanes) {
            if returns.unannounced.load(SeqCst) && returns.unannounced.swap(false, SeqCst) {
                lane.bell.ring();
            }
        }
    }
}
