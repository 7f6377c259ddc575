//! What every thread can know about every connection and group, without asking its I/O thread.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex};

use millpond_core::cluster::{self, Cluster, GroupStats, Lag, Status};
use millpond_core::framing::Framing;
use millpond_core::{CloseReason, ConnId, Error};

use super::addresses::AddressLimit;
use super::framings::Framings;
use super::group_table::GroupTable;
use super::settings::Settings;
use super::shard::Shard;
use super::sizing::Plan;
use super::stop::{Stop, StopState};
use crate::driver::Waker;
use crate::log::CloseLog;
use crate::sync::{Padded, Signal, lock};
use crate::workers::Gauges;

pub(crate) struct Directory {
    shards: Box<[Padded<Shard>]>,
    /// Sized for every membership, so that it never grows.
    groups: Mutex<GroupTable>,
    /// Memberships whose member is at the lag limit.
    at_limit: AtomicUsize,
    catch_ups: AtomicU32,
    framings: Framings,
    stop: StopState,
    /// The acceptor wants to hear of the next free slot.
    accept_paused: AtomicBool,
    room: Signal,
    addresses: Option<AddressLimit>,
    workers: Arc<Gauges>,
    log: CloseLog,
}

impl Directory {
    pub fn new(
        settings: &Settings,
        plan: &Plan,
        framings: &[Arc<dyn Framing>],
        wakers: Vec<Waker>,
    ) -> Self {
        let shards =
            plan.shards().iter().zip(wakers).map(|(plan, waker)| Padded(Shard::new(plan, waker)));
        let memberships: usize = plan.shards().iter().map(|shard| shard.capacity.memberships).sum();
        Self {
            shards: shards.collect(),
            groups: Mutex::new(GroupTable::new(memberships)),
            at_limit: AtomicUsize::new(0),
            catch_ups: AtomicU32::new(0),
            framings: Framings::new(framings, plan.shards()[0].capacity.max_wire),
            stop: StopState::default(),
            accept_paused: AtomicBool::new(false),
            room: Signal::default(),
            addresses: settings.max_per_address.map(|limit| AddressLimit::new(limit, plan)),
            workers: Arc::default(),
            log: CloseLog::default(),
        }
    }

    #[inline]
    pub fn shards(&self) -> &[Padded<Shard>] {
        &self.shards
    }

    /// Signals that something which made a handle's call `Full` has changed.
    #[inline]
    pub fn room(&self) -> &Signal {
        &self.room
    }

    #[inline]
    pub fn addresses(&self) -> Option<&AddressLimit> {
        self.addresses.as_ref()
    }

    pub fn worker_gauges(&self) -> &Arc<Gauges> {
        &self.workers
    }

    pub fn stop(&self, stop: Stop) {
        self.stop.request(stop);
        self.notify_all();
    }

    #[inline]
    pub fn requested_stop(&self) -> Option<Stop> {
        self.stop.requested()
    }

    /// Makes one I/O thread look at its inbox.
    #[inline]
    pub fn notify(&self, shard: usize) {
        self.shards[shard].notifier().notify();
    }

    /// Notifies every I/O thread, and every handle that waits for room.
    pub fn notify_all(&self) {
        self.shards.iter().for_each(|shard| shard.notifier().notify());
        self.room.notify();
    }

    /// Reserves a slot for a client on the least loaded thread that has one. If none has, the
    /// acceptor's thread is notified of the next free slot.
    pub fn claim_for_client(&self) -> Option<usize> {
        // Look once more after asking to be woken, or a slot freed in between would be missed.
        let shard = self.claim_least_loaded().or_else(|| {
            self.accept_paused.store(true, SeqCst);
            self.claim_least_loaded()
        })?;
        if self.accept_paused.load(SeqCst) {
            self.accept_paused.store(false, SeqCst);
        }
        Some(shard)
    }

    /// Gives back a claim.
    pub fn unclaim(&self, shard: usize, outbound: bool) {
        self.shards[shard].unclaim(outbound);
        if self.accept_paused.load(SeqCst) {
            self.notify(0);
        }
    }

    fn claim_least_loaded(&self) -> Option<usize> {
        loop {
            let shards = self.shards.iter().enumerate();
            let loads =
                shards.filter_map(|(number, shard)| Some((shard.load_if_accepting()?, number)));
            let (_, number) = loads.min()?;
            if self.shards[number].claim(false) {
                return Some(number);
            }
        }
    }

    fn shard_of(&self, conn: ConnId) -> Option<&Padded<Shard>> {
        self.shards.get(usize::from(conn.engine()))
    }

    fn set_framing(&self, conn: ConnId, number: u32) {
        self.shards[usize::from(conn.engine())].set_framing(conn.slot(), number);
    }
}

impl Cluster for Directory {
    fn engines(&self) -> usize {
        self.shards.len()
    }

    fn publish(&self, conn: ConnId, status: Status) {
        let was_full = self.shards[usize::from(conn.engine())].publish(conn, status);
        if was_full {
            self.room.notify();
        }
    }

    fn status(&self, conn: ConnId) -> Status {
        self.shard_of(conn).map_or(Status::Closed, |shard| shard.status(conn))
    }

    fn claim_slot(&self, engine: u8) -> bool {
        self.shards[usize::from(engine)].claim(true)
    }

    fn release_slot(&self, conn: ConnId, outbound: bool, reason: CloseReason) {
        self.log.closed(conn, reason);
        if let Some(addresses) = &self.addresses {
            addresses.remove(conn);
        }
        // The engine retires a slot whose generations are used up, so it stays claimed.
        if conn.generation() < u32::MAX {
            self.unclaim(conn.engine().into(), outbound);
        }
    }

    fn check_payload(&self, to: Option<ConnId>, payload: &[u8]) -> Result<(), Error> {
        match to {
            Some(to) => {
                let number = self.shard_of(to).and_then(|shard| shard.framing(to.slot()));
                self.framings.check(number.ok_or(Error::Closed)?, payload)
            }
            None => self.framings.check_any(payload),
        }
    }

    fn note_first_framing(&self, conn: ConnId, framing: &dyn Framing) {
        self.set_framing(conn, self.framings.number(framing));
    }

    fn note_framing(&self, conn: ConnId, framing: &'static dyn Framing) {
        self.set_framing(conn, self.framings.adopt(framing));
    }

    fn update_group(&self, group: u64, from: Option<Lag>, to: Option<Lag>) {
        let at_limit = |lag| usize::from(lag >= Some(Lag::AtLimit));
        let caught_up = lock(&self.groups).update(group, |stats| {
            self.at_limit.fetch_add(at_limit(to).wrapping_sub(at_limit(from)), SeqCst);
            stats.update(from, to)
        });
        if caught_up {
            self.catch_ups.fetch_add(1, SeqCst);
            self.notify_all();
        }
    }

    fn group_stats(&self, group: u64) -> GroupStats {
        lock(&self.groups).update(group, |stats| *stats)
    }

    fn any_at_limit(&self) -> bool {
        self.at_limit.load(SeqCst) > 0
    }

    fn catch_ups(&self) -> u32 {
        self.catch_ups.load(SeqCst)
    }
}

impl cluster::Directory for Directory {
    fn connection_count(&self) -> usize {
        self.shards.iter().map(|shard| shard.connection_count()).sum()
    }

    fn next_connection(&self, after: Option<ConnId>) -> Option<ConnId> {
        let (first, mut start) =
            after.map_or((0, 0), |conn| (usize::from(conn.engine()), conn.slot() + 1));
        self.shards.iter().enumerate().skip(first).find_map(|(number, shard)| {
            let (slot, generation) = shard.next_open(std::mem::take(&mut start))?;
            Some(ConnId::new(number as u8, slot, generation))
        })
    }

    fn group_len(&self, group: u64) -> usize {
        self.group_stats(group).members()
    }
}
