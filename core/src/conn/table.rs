//! An engine's connections: their ids, the changes of phase that others must know of, and which
//! of them are ready for a turn.

use core::ops::{Index, IndexMut};

use super::connection::{Connection, Relay};
use super::lists::SlotLists;
use super::pending::Pending;
use super::phase::Phase;
use crate::cluster::{Cluster, Status};
use crate::features::{OUTBOUND, THREADS};
use crate::framing::Framing;
use crate::id::SlotId;
use crate::memory::{Arena, BufferId};
use crate::pool::{Entry, Id, Pool, Usage};
use crate::{CloseReason, ConnId, Error};

/// The list of those that may have a hook to run or an operation to start.
const READY: usize = 0;
/// The list of those that have had their share of this turn.
const NEXT_TURN: usize = 1;

pub(crate) struct Connections<'m> {
    pool: Pool<&'m mut [Entry<Connection<'m>>]>,
    schedule: SlotLists<'m, 2>,
    cluster: Option<(u8, &'m dyn Cluster)>,
    /// Those that are open to the handler.
    live: usize,
    /// When this wraps onto an old turn, an operation only waits for the next one.
    turn: u8,
}

impl<'m> Connections<'m> {
    pub const fn words(slots: usize) -> usize {
        SlotLists::<2>::words(slots)
    }

    pub fn new(
        slots: &'m mut [Entry<Connection<'m>>],
        cluster: Option<(u8, &'m dyn Cluster)>,
        arena: &mut Arena<'m>,
    ) -> Self {
        let schedule = SlotLists::new(slots.len(), arena);
        Self { pool: Pool::new(slots), schedule, cluster, live: 0, turn: 0 }
    }

    #[inline]
    pub fn cluster(&self) -> Option<&'m dyn Cluster> {
        self.cluster.filter(|_| THREADS).map(|(_, cluster)| cluster)
    }

    /// This engine's number in its cluster.
    #[inline]
    pub fn engine(&self) -> u8 {
        self.cluster.filter(|_| THREADS).map_or(0, |(number, _)| number)
    }

    #[inline]
    pub fn id(&self, slot: SlotId) -> ConnId {
        ConnId::new(self.engine(), slot.index(), self.pool.generation(slot.index()))
    }

    /// The slot of a connection of this engine, unless the id is stale.
    #[inline]
    pub fn find(&self, conn: ConnId) -> Option<SlotId> {
        let found = self.pool.lookup(Id::new(conn.slot(), conn.generation())).is_some();
        (found && conn.engine() == self.engine()).then(|| SlotId::new(conn.slot()))
    }

    /// Like [`find`](Self::find), but only while the connection is open to the handler.
    pub fn find_live(&self, conn: ConnId) -> Option<SlotId> {
        self.find(conn).filter(|&slot| self[slot].is_live())
    }

    #[inline]
    pub fn usage(&self) -> Usage {
        self.pool.usage()
    }

    #[inline]
    pub fn live(&self) -> usize {
        self.live
    }

    /// Every slot that was ever used. A free one is in [`Phase::Closed`].
    pub fn slots(&self) -> impl Iterator<Item = SlotId> + use<> {
        (0..self.usage().peak).map(SlotId::new)
    }

    /// The output that holds up its reading: its own replies, or all that its partner has queued.
    #[inline]
    pub fn blocking_output(&self, slot: SlotId) -> usize {
        match self[slot].partner() {
            Some(partner) => self[partner].queued(),
            None => self[slot].sender().queue().replies(),
        }
    }

    /// Takes a slot for a new connection.
    pub fn open(&mut self, framing: &'m dyn Framing) -> Option<SlotId> {
        let (id, connection) = self.pool.get()?;
        *connection = Connection::with(framing, Phase::Open, self.turn.wrapping_sub(1));
        let slot = SlotId::new(id.index());
        self.live += 1;
        if let Some(cluster) = self.cluster() {
            cluster.note_first_framing(self.id(slot), framing);
        }
        self.publish(slot, Status::Open);
        Some(slot)
    }

    /// Takes a slot for an outbound connection, whose tag and target are in `target`. It starts in
    /// the next turn, so that a close hook that redials cannot keep this one from ending.
    pub fn dial(&mut self, framing: &'m dyn Framing, target: BufferId) -> Option<SlotId> {
        let Usage { used, capacity, .. } = self.usage();
        if used == capacity
            || self.cluster().is_some_and(|cluster| !cluster.claim_slot(self.engine()))
        {
            return None;
        }
        let slot = self.open(framing)?;
        self[slot].dial(target);
        self.defer(slot);
        self.schedule_run(slot);
        Some(slot)
    }

    pub fn tie(&mut self, slot: SlotId, partner: ConnId) -> Result<(), Error> {
        if partner.engine() != self.engine() {
            return Err(Error::Unsupported("tied connections must be on one thread"));
        }
        let other =
            self.find_live(partner).filter(|_| self[slot].is_live()).ok_or(Error::Closed)?;
        if slot == other || self[slot].partner().or(self[other].partner()).is_some() {
            return Err(Error::Unsupported("a connection can be tied to one other"));
        }
        for (one, other) in [(slot, other), (other, slot)] {
            self[one].replace_relay(Relay::Tied(other));
            self.schedule_run(one);
        }
        // Its input was cut off, and passing that on as its end would look like success.
        if [slot, other].iter().any(|&one| self[one].reason() == CloseReason::Shutdown) {
            self.abort(slot, CloseReason::GraceExpired);
        }
        Ok(())
    }

    /// `Open` → `Draining`, because the input has ended or the server has `stopped` taking it.
    pub fn drain(&mut self, slot: SlotId, stopped: bool) {
        if self[slot].phase() == Phase::Open {
            self[slot].set_phase(Phase::Draining { stopped });
            self.schedule_run(slot);
        }
    }

    /// `Open` or `Draining` → `Flushing`, together with its partner.
    pub fn close(&mut self, slot: SlotId, reason: CloseReason) {
        // A failure cuts a relay's streams short in both directions, and neither may look whole.
        if !reason.is_clean() && self[slot].partner().is_some() {
            self.abort(slot, reason);
        } else if self[slot].is_live()
            && let Some(partner) = self.end_life(slot, Phase::Flushing, reason)
        {
            self.close(partner, reason);
        }
    }

    /// Any phase → `Releasing`, with a reset, together with its partner.
    pub fn abort(&mut self, slot: SlotId, reason: CloseReason) {
        if !self[slot].phase().is_over()
            && let Some(partner) = self.end_life(slot, Phase::Releasing { reset: true }, reason)
        {
            self.abort(partner, CloseReason::PartnerFailed);
        }
    }

    /// `Lingering` → `Releasing`, with nothing lost.
    pub fn stop_lingering(&mut self, slot: SlotId) {
        self[slot].set_phase(Phase::Releasing { reset: false });
        self.schedule_run(slot);
    }

    /// `Releasing` → `Closed`. Whoever hears of its close hook must find it gone.
    pub fn start_close(&mut self, slot: SlotId) {
        self[slot].set_phase(Phase::Closed);
        self.publish(slot, Status::Closed);
    }

    /// `Closed` → free.
    pub fn free(&mut self, slot: SlotId) {
        assert!(self[slot].phase() == Phase::Closed, "no close is outstanding");
        let (conn, mut outbound) = (self.id(slot), self[slot].take_outbound());
        if OUTBOUND && let Relay::Closing(other) = self[slot].replace_relay(Relay::None) {
            // The last of a pair keeps the client's place, or a full proxy would accept clients
            // while it has no slot for their partners.
            self[other].replace_relay(Relay::None);
            outbound = outbound || self[other].take_outbound();
        }
        if let Some(cluster) = self.cluster() {
            cluster.release_slot(conn, outbound, self[slot].reason());
        }
        self.unschedule(slot);
        let _ = self.pool.put(Id::new(conn.slot(), conn.generation()));
    }

    /// Notes that its output has changed. It takes no more from other threads at `limit`.
    #[inline]
    pub fn update_full(&mut self, slot: SlotId, limit: usize) {
        let full = self[slot].queued() >= limit;
        if THREADS && self[slot].set_full(full) && self[slot].is_live() {
            self.publish(slot, if full { Status::Full } else { Status::Open });
        }
    }

    pub fn request_probe(&mut self, slot: SlotId) {
        if self[slot].want_probe() {
            self.schedule(slot);
        }
    }

    /// Notes that the connection may have an operation to start.
    #[inline]
    pub fn schedule(&mut self, slot: SlotId) {
        if !self.is_scheduled(slot) {
            self.schedule.move_to(slot, Some(READY));
        }
    }

    /// Notes that one of the connection's hooks may be able to run.
    #[inline]
    pub fn schedule_run(&mut self, slot: SlotId) {
        self[slot].pending_mut().insert(Pending::Run);
        self.schedule(slot);
    }

    #[inline]
    pub fn defer(&mut self, slot: SlotId) {
        self.schedule.move_to(slot, Some(NEXT_TURN));
    }

    #[inline]
    pub fn unschedule(&mut self, slot: SlotId) {
        self.schedule.move_to(slot, None);
    }

    #[inline]
    pub fn is_scheduled(&self, slot: SlotId) -> bool {
        self.schedule.list_of(slot).is_some()
    }

    #[inline]
    pub fn first_ready(&self) -> Option<SlotId> {
        self.schedule.front(READY)
    }

    /// Whether any connection is ready, in this turn or for the next.
    #[inline]
    pub fn any_scheduled(&self) -> bool {
        self.schedule.len(READY) + self.schedule.len(NEXT_TURN) > 0
    }

    #[inline]
    pub fn turn(&self) -> u8 {
        self.turn
    }

    #[inline]
    pub fn start_turn(&mut self) {
        self.turn = self.turn.wrapping_add(1);
        while let Some(slot) = self.schedule.front(NEXT_TURN) {
            self.schedule.move_to(slot, Some(READY));
        }
    }

    /// Enters a closing phase, and returns the partner that the connection was tied to.
    fn end_life(&mut self, slot: SlotId, phase: Phase, reason: CloseReason) -> Option<SlotId> {
        if self[slot].is_live() {
            self.live -= 1;
            self[slot].pending_mut().insert(Pending::CleanUp);
            self.publish(slot, Status::Closing);
        }
        self[slot].set_phase(phase);
        self[slot].set_reason(reason);
        self.schedule_run(slot);
        let partner = self[slot].partner()?;
        self[slot].replace_relay(Relay::Closing(partner));
        self[partner].replace_relay(Relay::Closing(slot));
        Some(partner)
    }

    fn publish(&self, slot: SlotId, status: Status) {
        if let Some(cluster) = self.cluster() {
            cluster.publish(self.id(slot), status);
        }
    }
}

impl<'m> Index<SlotId> for Connections<'m> {
    type Output = Connection<'m>;

    #[inline]
    fn index(&self, slot: SlotId) -> &Self::Output {
        &self.pool[slot.index()]
    }
}

impl IndexMut<SlotId> for Connections<'_> {
    #[inline]
    fn index_mut(&mut self, slot: SlotId) -> &mut Self::Output {
        &mut self.pool[slot.index()]
    }
}
