//! One I/O thread's part of the directory: its slots, its load and its statistics.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use bytemuck::zeroed_slice_box;
use millpond_core::ConnId;
use millpond_core::cluster::Status;
use millpond_core::engine::Stats;

use super::notifier::Notifier;
use super::sizing::ShardPlan;
use crate::driver::Waker;
use crate::sync::lock;

const OPEN: u64 = 1;
const FULL: u64 = 2;
const CLOSING: u64 = 4;

pub(crate) struct Shard {
    /// For each slot, its generation above its status.
    statuses: Box<[AtomicU64]>,
    /// For each slot, the number of its framing.
    framings: Box<[AtomicU32]>,
    /// No slot from here on was ever used.
    slots_seen: AtomicUsize,
    open: AtomicUsize,
    /// Slots that are taken or promised, and how many of those are for accepted clients.
    claimed: AtomicUsize,
    accepted: AtomicUsize,
    max_accepted: usize,
    notifier: Notifier,
    stats: Mutex<Stats>,
}

impl Shard {
    pub fn new(plan: &ShardPlan, waker: Waker) -> Self {
        Self {
            statuses: (0..plan.capacity.connections).map(|_| AtomicU64::new(0)).collect(),
            framings: zeroed_slice_box(plan.capacity.connections),
            slots_seen: AtomicUsize::new(0),
            open: AtomicUsize::new(0),
            claimed: AtomicUsize::new(0),
            accepted: AtomicUsize::new(0),
            max_accepted: plan.max_accepted,
            notifier: Notifier::new(waker),
            stats: Mutex::default(),
        }
    }

    #[inline]
    pub fn notifier(&self) -> &Notifier {
        &self.notifier
    }

    /// The engine's statistics, as of the thread's last turn.
    pub fn stats(&self) -> Stats {
        *lock(&self.stats)
    }

    #[inline]
    pub fn set_stats(&self, stats: Stats) {
        *lock(&self.stats) = stats;
    }

    #[inline]
    pub fn connection_count(&self) -> usize {
        self.open.load(Relaxed)
    }

    /// How many slots are claimed, or `None` if there is no room for another client.
    #[inline]
    pub fn load_if_accepting(&self) -> Option<usize> {
        let load = self.claimed.load(SeqCst);
        (load < self.statuses.len() && self.accepted.load(SeqCst) < self.max_accepted)
            .then_some(load)
    }

    /// Reserves a slot, if one is free.
    #[inline]
    pub fn claim(&self, outbound: bool) -> bool {
        let claim = |claimed| (claimed < self.statuses.len()).then_some(claimed + 1);
        let is_claimed = self.claimed.fetch_update(SeqCst, SeqCst, claim).is_ok();
        if is_claimed && !outbound {
            self.accepted.fetch_add(1, SeqCst);
        }
        is_claimed
    }

    #[inline]
    pub fn unclaim(&self, outbound: bool) {
        self.accepted.fetch_sub(usize::from(!outbound), SeqCst);
        self.claimed.fetch_sub(1, SeqCst);
    }

    /// Records a connection's status, and says whether its slot was [`Status::Full`] before. Only
    /// the shard's own thread calls this, so the counts need no atomic addition.
    #[inline]
    pub fn publish(&self, conn: ConnId, status: Status) -> bool {
        let bits = match status {
            Status::Open => OPEN,
            Status::Full => FULL,
            Status::Closing => CLOSING,
            Status::Closed => 0,
        };
        let before =
            self.statuses[conn.slot()].swap(u64::from(conn.generation()) << 32 | bits, SeqCst);
        let open =
            self.open.load(Relaxed) + usize::from(is_open(bits)) - usize::from(is_open(before));
        self.open.store(open, Relaxed);
        self.slots_seen.store(self.slots_seen.load(Relaxed).max(conn.slot() + 1), Relaxed);
        before & FULL != 0
    }

    #[inline]
    pub fn status(&self, conn: ConnId) -> Status {
        let entry = self.statuses.get(conn.slot());
        match entry.map(|entry| entry.load(SeqCst) ^ u64::from(conn.generation()) << 32) {
            Some(OPEN) => Status::Open,
            Some(FULL) => Status::Full,
            Some(CLOSING) => Status::Closing,
            _ => Status::Closed,
        }
    }

    /// The slot and generation of the first open connection from slot `start` on.
    pub fn next_open(&self, start: usize) -> Option<(usize, u32)> {
        (start..self.slots_seen.load(Relaxed)).find_map(|slot| {
            let entry = self.statuses[slot].load(SeqCst);
            is_open(entry).then_some((slot, (entry >> 32) as u32))
        })
    }

    /// The number of a slot's framing, if there is such a slot.
    #[inline]
    pub fn framing(&self, slot: usize) -> Option<u32> {
        self.framings.get(slot).map(|entry| entry.load(SeqCst))
    }

    #[inline]
    pub fn set_framing(&self, slot: usize, number: u32) {
        // Skipping an equal number means that a server with one framing never writes to the table.
        if self.framings[slot].load(Relaxed) != number {
            self.framings[slot].store(number, SeqCst);
        }
    }
}

/// Whether an entry of [`Shard::statuses`] is that of an open connection.
fn is_open(entry: u64) -> bool {
    entry & (OPEN | FULL) != 0
}
