//! The engine's state apart from the handler, and its lists of who is ready and who waits.

use super::buffers::{Buffers, RECEIVE};
use super::clocks::Clocks;
use super::forwarding::Forwarding;
use super::groups::Groups;
use super::mail::Mailbag;
use super::output::Output;
use super::slot::{Phase, Slot, Wait};
use super::stats::Counters;
use super::timers::Timers;
use super::{Capacity, Cluster, Config, Status};
use crate::features::{IfCounters, IfForwarding, IfGroups, IfThreads, IfTimers, THREADS};
use crate::framing::Framing;
use crate::pool::{Entry, List, Pool, Ref};
use crate::{ConnId, Instant};

/// Everything that a hook can change. Methods name a connection by its slot's index, `at`.
pub(crate) struct Core<'m> {
    pub config: Config<'m>,
    pub capacity: Capacity,
    /// [`Capacity::frame_blocks`], which takes a division.
    pub frame_blocks: usize,
    pub now: Instant,
    /// When this wraps onto an old turn, an operation only waits for the next one.
    pub turn: u8,
    pub slots: Pool<&'m mut [Entry<Slot<'m>>]>,
    /// Connections that are open to the handler.
    pub live: usize,
    pub buffers: Buffers<'m>,
    pub output: Output<'m>,
    pub forwarding: IfForwarding<Forwarding>,
    pub outbox: IfThreads<Mailbag<'m>>,
    pub clocks: Clocks,
    pub timers: IfTimers<Timers<'m>>,
    pub groups: IfGroups<Groups<'m>>,
    pub counters: IfCounters<Counters>,
    pub schedule: Schedule,
    /// When the shutdown grace ends, once the engine is stopping.
    pub stop_by: Option<Instant>,
    /// Input has been stopped, but the closes that follow from that have to wait.
    pub holding_open: bool,
}

#[derive(Default)]
pub(crate) struct Schedule {
    /// Connections that may have a hook to run or an operation to issue.
    pub ready: List,
    /// Those that have had their share of this turn.
    pub later: List,
    waiting: [List; 3 + RECEIVE as usize],
    /// The length of the queue for jobs.
    pub waiting_for_job: usize,
    /// What the connection whose hooks are running turned out to lack.
    pub lacks: Option<Wait>,
    /// The connection whose turn it is to use output memory, when others queue for it.
    pub granted: Ref,
    /// The queue for output waits until this many blocks are free. Room for a largest frame is
    /// too little for a job's broadcast to members with several framings.
    pub blocks_wanted: usize,
    /// Mail from outside was refused for lack of output memory.
    pub mail_waits: bool,
    /// Something was freed that calls for another turn at once.
    pub again: bool,
}

impl Schedule {
    #[inline]
    pub fn waiting(&self, wait: Wait) -> &List {
        &self.waiting[Self::index(wait)]
    }

    /// Calls for another turn if mail was refused, now that there is more room or it needs less.
    #[inline]
    pub fn retry_mail(&mut self) {
        self.again |= self.mail_waits;
    }

    #[inline]
    fn index(wait: Wait) -> usize {
        match wait {
            Wait::Output => 0,
            Wait::Job => 1,
            Wait::Group => 2,
            Wait::Ring(class) => 3 + usize::from(class),
        }
    }
}

impl<'m> Core<'m> {
    #[inline]
    pub fn number(&self) -> u8 {
        self.config.cluster.filter(|_| THREADS).map_or(0, |(number, _)| number)
    }

    #[inline]
    pub fn cluster(&self) -> Option<&'m dyn Cluster> {
        self.config.cluster.filter(|_| THREADS).map(|(_, cluster)| cluster)
    }

    #[inline]
    pub fn id(&self, at: usize) -> ConnId {
        ConnId::new(self.number(), at, self.slots.generation(at))
    }

    /// The slot of a connection of this engine, unless the id is stale.
    #[inline]
    pub fn find(&self, conn: ConnId) -> Option<usize> {
        let here = conn.engine() == self.number() && self.slots.lookup(conn.pool_id()).is_some();
        here.then_some(conn.slot())
    }

    /// Like [`find`](Self::find), but only while the connection is open to the handler.
    pub fn find_live(&self, conn: ConnId) -> Option<usize> {
        self.find(conn).filter(|&at| self.slots[at].phase.is_live())
    }

    /// Takes a slot for a new connection.
    pub fn admit(&mut self, framing: &'m dyn Framing) -> Option<usize> {
        let last_turn = self.turn.wrapping_sub(1);
        let (id, slot) = self.slots.get()?;
        *slot = Slot {
            framing,
            phase: Phase::Open,
            recv_turn: last_turn,
            send_turn: last_turn,
            ..Slot::new()
        };
        self.live += 1;
        self.counters.update(|counters| counters.opened += 1);
        if let Some(cluster) = self.cluster() {
            cluster.note_first_framing(self.id(id.index()), framing);
        }
        self.publish(id.index(), Status::Open);
        self.wake(id.index());
        Some(id.index())
    }

    pub fn publish(&self, at: usize, status: Status) {
        if let Some(cluster) = self.cluster() {
            cluster.publish(self.id(at), status);
        }
    }

    pub fn connection_count(&self) -> usize {
        self.cluster().map_or(self.live, |cluster| cluster.count())
    }

    pub fn next_connection(&self, after: Option<ConnId>) -> Option<ConnId> {
        if let Some(cluster) = self.cluster() {
            return cluster.next_connection(after);
        }
        (after.map_or(0, |conn| conn.slot() + 1)..self.slots.usage().peak)
            .find(|&at| self.slots[at].phase.is_live())
            .map(|at| self.id(at))
    }

    /// Notes that the connection may have an operation to issue.
    #[inline]
    pub fn wake(&mut self, at: usize) {
        if !core::mem::replace(&mut self.slots[at].scheduled, true) {
            self.schedule.ready.push(&mut self.slots, |slot| &mut slot.ready_link, at);
        }
    }

    /// Notes that one of the connection's hooks may be able to run.
    #[inline]
    pub fn touch(&mut self, at: usize) {
        self.slots[at].dirty = true;
        self.wake(at);
    }

    /// Takes the first connection off the ready list, and with `later` keeps it for the next turn.
    #[inline]
    pub fn retire(&mut self, at: usize, later: bool) {
        self.schedule.ready.remove(&mut self.slots, |slot| &mut slot.ready_link, at);
        self.slots[at].scheduled = later;
        if later {
            self.schedule.later.push(&mut self.slots, |slot| &mut slot.ready_link, at);
        }
    }

    pub fn start_turn(&mut self, now: Instant) {
        self.now = self.now.max(now);
        self.turn = self.turn.wrapping_add(1);
        self.schedule.again = false;
        while let Some(at) = self.schedule.later.front() {
            self.schedule.later.remove(&mut self.slots, |slot| &mut slot.ready_link, at);
            self.schedule.ready.push(&mut self.slots, |slot| &mut slot.ready_link, at);
        }
    }

    /// Puts the connection at the back of a queue, unless it is in that queue already.
    #[inline]
    pub fn set_wait(&mut self, at: usize, wait: Option<Wait>) {
        if self.slots[at].wait != wait {
            self.change_wait(at, wait);
        }
    }

    fn change_wait(&mut self, at: usize, wait: Option<Wait>) {
        let lists = &mut self.schedule.waiting;
        if let Some(old) = core::mem::replace(&mut self.slots[at].wait, wait) {
            lists[Schedule::index(old)].remove(&mut self.slots, |slot| &mut slot.wait_link, at);
            self.schedule.waiting_for_job -= usize::from(old == Wait::Job);
        }
        if let Some(new) = wait {
            lists[Schedule::index(new)].push(&mut self.slots, |slot| &mut slot.wait_link, at);
            self.schedule.waiting_for_job += usize::from(new == Wait::Job);
            let for_memory = matches!(new, Wait::Output | Wait::Ring(_));
            self.counters.update(|counters| counters.memory_waits += u64::from(for_memory));
        }
    }
}
