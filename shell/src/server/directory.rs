//! What every thread can know about every connection and group, without asking its I/O thread.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use bytemuck::zeroed_slice_box;
use millpond_core::cluster::{self, Cluster, GroupStats, Lag, Status};
use millpond_core::engine::Stats;
use millpond_core::framing::Framing;
use millpond_core::{CloseReason, ConnId, Error};

use super::addresses::AddressLimit;
use super::builder::Settings;
use super::framings::Framings;
use super::group_table::GroupTable;
use super::log::CloseLog;
use super::sizing::Plan;
use crate::driver::Waker;
use crate::sync::{Padded, Signal, lock};
use crate::workers::Gauges;

pub(super) struct Directory {
    pub lanes: Box<[Padded<Lane>]>,
    /// Sized for every membership, so that it never grows.
    groups: Mutex<GroupTable>,
    /// Memberships whose member is at the lag limit.
    at_limit: AtomicUsize,
    catch_ups: AtomicU32,
    framings: Framings,
    stopping: AtomicBool,
    /// The acceptor wants to hear of the next free slot.
    pub accept_paused: AtomicBool,
    /// Rings when something that made a handle's call `Full` has changed.
    pub room: Signal,
    pub addresses: Option<AddressLimit>,
    pub workers: Arc<Gauges>,
    log: CloseLog,
}

/// One I/O thread's part.
pub(super) struct Lane {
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
    pub bell: Bell,
    pub stats: Mutex<Stats>,
}

/// Wakes an I/O thread, with a system call only if it is asleep.
pub(super) struct Bell {
    state: AtomicU8,
    waker: Waker,
}

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const RUNG: u8 = 2;

const OPEN: u64 = 1;
const FULL: u64 = 2;
const CLOSING: u64 = 4;

impl Bell {
    /// Call after making the change that the thread should see.
    pub fn ring(&self) {
        if self.state.swap(RUNG, SeqCst) == ASLEEP {
            (self.waker)();
        }
    }

    /// Whether the thread may sleep: nobody has rung since it last got up.
    pub fn lie_down(&self) -> bool {
        self.state.compare_exchange(AWAKE, ASLEEP, SeqCst, SeqCst).is_ok()
    }

    /// Whether anybody has rung.
    pub fn get_up(&self) -> bool {
        self.state.swap(AWAKE, SeqCst) == RUNG
    }
}

impl Directory {
    pub fn new(
        settings: &Settings,
        plan: &Plan,
        framings: &[Arc<dyn Framing>],
        wakers: Vec<Waker>,
    ) -> Self {
        let lanes = plan.lanes.iter().zip(wakers).map(|(lane, waker)| {
            Padded(Lane {
                statuses: (0..lane.capacity.connections).map(|_| AtomicU64::new(0)).collect(),
                framings: zeroed_slice_box(lane.capacity.connections),
                slots_seen: AtomicUsize::new(0),
                open: AtomicUsize::new(0),
                claimed: AtomicUsize::new(0),
                accepted: AtomicUsize::new(0),
                max_accepted: lane.max_accepted,
                bell: Bell { state: AtomicU8::new(RUNG), waker },
                stats: Mutex::default(),
            })
        });
        let memberships: usize = plan.lanes.iter().map(|lane| lane.capacity.memberships).sum();
        Self {
            lanes: lanes.collect(),
            groups: Mutex::new(GroupTable::new(memberships)),
            at_limit: AtomicUsize::new(0),
            catch_ups: AtomicU32::new(0),
            framings: Framings::new(framings, plan.lanes[0].capacity.max_wire),
            stopping: AtomicBool::new(false),
            accept_paused: AtomicBool::new(false),
            room: Signal::default(),
            addresses: settings.max_per_address.map(|most| AddressLimit::new(most, plan)),
            workers: Arc::default(),
            log: CloseLog::default(),
        }
    }

    pub fn stop(&self) {
        self.stopping.store(true, SeqCst);
        self.ring_all();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(SeqCst)
    }

    pub fn ring_all(&self) {
        self.lanes.iter().for_each(|lane| lane.bell.ring());
        self.room.notify();
    }

    /// Reserves a slot for a client on the least loaded thread that has one.
    pub fn claim_for_client(&self) -> Option<usize> {
        loop {
            let loads = self
                .lanes
                .iter()
                .enumerate()
                .map(|(number, lane)| (lane.claimed.load(SeqCst), number));
            let has_room = |&(load, number): &(usize, usize)| {
                let lane = &self.lanes[number];
                load < lane.statuses.len() && lane.accepted.load(SeqCst) < lane.max_accepted
            };
            let (_, number) = loads.filter(has_room).min()?;
            if self.claim_slot(number as u8) {
                self.lanes[number].accepted.fetch_add(1, SeqCst);
                return Some(number);
            }
        }
    }

    /// Gives back a claim.
    pub fn unclaim(&self, lane: usize, outbound: bool) {
        self.lanes[lane].accepted.fetch_sub(usize::from(!outbound), SeqCst);
        self.lanes[lane].claimed.fetch_sub(1, SeqCst);
        if self.accept_paused.load(SeqCst) {
            self.lanes[0].bell.ring();
        }
    }

    fn framing_of(&self, conn: ConnId) -> Option<&AtomicU32> {
        self.lanes.get(usize::from(conn.engine()))?.framings.get(conn.slot())
    }

    fn set_framing(&self, conn: ConnId, number: u32) {
        let entry = self.framing_of(conn).expect("an engine names its own slots");
        // So a server with one framing never touches the table.
        if entry.load(Relaxed) != number {
            entry.store(number, SeqCst);
        }
    }
}

impl Cluster for Directory {
    fn engines(&self) -> usize {
        self.lanes.len()
    }

    fn publish(&self, conn: ConnId, status: Status) {
        let lane = &self.lanes[usize::from(conn.engine())];
        let bits = match status {
            Status::Open => OPEN,
            Status::Full => FULL,
            Status::Closing => CLOSING,
            Status::Closed => 0,
        };
        let before =
            lane.statuses[conn.slot()].swap(u64::from(conn.generation()) << 32 | bits, SeqCst);
        // Only the lane's own thread writes these.
        let open =
            lane.open.load(Relaxed) + usize::from(is_open(bits)) - usize::from(is_open(before));
        lane.open.store(open, Relaxed);
        lane.slots_seen.store(lane.slots_seen.load(Relaxed).max(conn.slot() + 1), Relaxed);
        if before & FULL != 0 {
            self.room.notify();
        }
    }

    fn status(&self, conn: ConnId) -> Status {
        let entry = self
            .lanes
            .get(usize::from(conn.engine()))
            .and_then(|lane| lane.statuses.get(conn.slot()));
        match entry.map(|entry| entry.load(SeqCst) ^ u64::from(conn.generation()) << 32) {
            Some(OPEN) => Status::Open,
            Some(FULL) => Status::Full,
            Some(CLOSING) => Status::Closing,
            _ => Status::Closed,
        }
    }

    fn claim_slot(&self, engine: u8) -> bool {
        let lane = &self.lanes[usize::from(engine)];
        let claim = |claimed| (claimed < lane.statuses.len()).then_some(claimed + 1);
        lane.claimed.fetch_update(SeqCst, SeqCst, claim).is_ok()
    }

    fn release_slot(&self, conn: ConnId, outbound: bool, reason: CloseReason) {
        self.log.closed(conn, reason);
        if let Some(addresses) = &self.addresses {
            addresses.release_conn(conn);
        }
        // The engine retires a slot whose generations are used up, so it stays claimed.
        if conn.generation() < u32::MAX {
            self.unclaim(conn.engine().into(), outbound);
        }
    }

    fn check_payload(&self, to: Option<ConnId>, payload: &[u8]) -> Result<(), Error> {
        match to {
            Some(to) => {
                self.framings.check(self.framing_of(to).ok_or(Error::Closed)?.load(SeqCst), payload)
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
            self.ring_all();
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
        self.lanes.iter().map(|lane| lane.open.load(Relaxed)).sum()
    }

    fn next_connection(&self, after: Option<ConnId>) -> Option<ConnId> {
        let (first, mut start) =
            after.map_or((0, 0), |conn| (usize::from(conn.engine()), conn.slot() + 1));
        self.lanes.iter().enumerate().skip(first).find_map(|(number, lane)| {
            (std::mem::take(&mut start)..lane.slots_seen.load(Relaxed)).find_map(|slot| {
                let entry = lane.statuses[slot].load(SeqCst);
                is_open(entry).then(|| ConnId::new(number as u8, slot, (entry >> 32) as u32))
            })
        })
    }

    fn group_len(&self, group: u64) -> usize {
        self.group_stats(group).members()
    }
}

/// Whether an entry of [`Lane::statuses`] is that of an open connection.
fn is_open(entry: u64) -> bool {
    entry & (OPEN | FULL) != 0
}
