//! Everything that is under the pool's lock.

use std::time::{Duration, Instant};

use millpond_core::pool::{Entry, Id, Pool, Reset};

use crate::health::Health;
use crate::queue::Queue;
use crate::stats::Stats;

pub(crate) struct PoolState {
    /// The slots that are not vacant. A background task that has lost its slot finds its id stale.
    occupied: Pool<Vec<Entry<Occupied>>>,
    queue: Queue,
    health: Health,
    totals: Stats,
    maintenance: Maintenance,
}

/// What the maintenance thread is to do.
#[derive(Clone, Copy, PartialEq)]
enum Maintenance {
    Wait,
    Run,
    Stop,
}

/// An entry holds nothing, since each connection is under its slot's own lock.
#[derive(Clone)]
struct Occupied;

impl Reset for Occupied {
    fn reset(&mut self) {}
}

impl PoolState {
    pub fn new(slots: usize, now: Instant) -> Self {
        Self {
            occupied: Pool::new(vec![Entry::new(Occupied); slots]),
            queue: Queue::default(),
            health: Health::new(now),
            totals: Stats::default(),
            maintenance: Maintenance::Run,
        }
    }

    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    pub fn queue_mut(&mut self) -> &mut Queue {
        &mut self.queue
    }

    pub fn health(&self) -> &Health {
        &self.health
    }

    pub fn health_mut(&mut self) -> &mut Health {
        &mut self.health
    }

    /// The counts since the start. The fields that describe one moment are zero.
    pub fn totals(&self) -> Stats {
        self.totals
    }

    pub fn count_wait(&mut self, waited: Duration, timed_out: bool) {
        self.totals.waits += 1;
        self.totals.timeouts += u64::from(timed_out);
        self.totals.wait_time = self.totals.wait_time.saturating_add(waited);
        self.totals.longest_wait = self.totals.longest_wait.max(waited);
    }

    pub fn occupied_count(&self) -> usize {
        self.occupied.usage().used
    }

    pub fn occupied_ids(&self) -> Vec<Id> {
        self.occupied.iter().map(|(id, _)| id).collect()
    }

    /// Counts a new connection, and finds it a slot unless the pool is full or has stopped.
    pub fn admit(&mut self) -> Option<Id> {
        self.totals.opened += 1;
        if self.is_stopped() { None } else { self.occupied.get().map(|(id, _)| id) }
    }

    pub fn holds(&self, id: Id) -> bool {
        !self.is_stopped() && self.occupied.lookup(id).is_some()
    }

    /// Returns whether `id` still had its slot.
    pub fn free(&mut self, id: Id) -> bool {
        self.occupied.put(id).is_ok()
    }

    pub fn request_maintenance(&mut self) {
        if !self.is_stopped() {
            self.maintenance = Maintenance::Run;
        }
    }

    /// Clears the request for a round of maintenance. Returns `false` if the pool has stopped.
    pub fn start_maintenance(&mut self) -> bool {
        if !self.is_stopped() {
            self.maintenance = Maintenance::Wait;
        }
        !self.is_stopped()
    }

    pub fn needs_maintenance(&self) -> bool {
        self.maintenance != Maintenance::Wait
    }

    pub fn stop(&mut self) {
        self.maintenance = Maintenance::Stop;
    }

    fn is_stopped(&self) -> bool {
        self.maintenance == Maintenance::Stop
    }
}
