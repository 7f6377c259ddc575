//! Connections that the handler starts, and ties between two connections.

use core::fmt;

use super::Core;
use super::slot::Step;
use crate::features::OUTBOUND;
use crate::framing::Framing;
use crate::io::Op;
use crate::pool::{Block, Ref};
use crate::{CloseReason, ConnId, Error, IoError};

const NO_OUTBOUND: Error = Error::Unsupported("the `outbound` feature is off");

impl<'m> Core<'m> {
    /// Starts an outbound connection. Its tag and target wait in its ring until they are needed.
    pub fn connect(
        &mut self,
        target: &dyn fmt::Display,
        tag: u64,
        framing: &'m dyn Framing,
    ) -> Result<ConnId, Error> {
        if !OUTBOUND {
            return Err(NO_OUTBOUND);
        }
        let usage = self.slots.usage();
        if self.stop_by.is_some_and(|stop_by| self.now >= stop_by) {
            return Err(Error::Closed);
        } else if usage.used == usage.capacity {
            return Err(Error::Full);
        }
        let ring = self.buffers.hold(0).ok_or(Error::Full)?;
        let text = &mut self.buffers[ring].ring;
        text.push(&tag.to_le_bytes());
        let written = super::config::guarded(self.config.guard, || {
            text.len() == size_of::<u64>() && text.push_text(format_args!("{target}"))
        });
        let refusal = if written != Some(true) {
            Some(Error::Unsupported("the target is longer than the smallest ring"))
        } else {
            let claimed = self.cluster().is_none_or(|cluster| cluster.claim_slot(self.number()));
            (!claimed).then_some(Error::Full)
        };
        if let Some(error) = refusal {
            self.buffers.release(ring);
            return Err(error);
        }
        let at = self.admit(framing).expect("a slot was free");
        let slot = &mut self.slots[at];
        slot.ring = Ref::to(ring);
        slot.outbound.set(true);
        slot.owes_open.set(true);
        slot.connect.set(Step::Wanted);
        slot.dirty = true;
        Ok(self.id(at))
    }

    /// The tag of an outbound connection whose open hook is about to run.
    pub fn take_tag(&mut self, at: usize) -> u64 {
        let ring = self.hold_ring(at);
        let ring = &mut self.buffers[ring].ring;
        let tag = ring.front_mut().first_chunk().map_or(0, |tag| u64::from_le_bytes(*tag));
        ring.consume(size_of::<u64>());
        tag
    }

    pub(super) fn start_connect(&mut self, at: usize) -> Op<'m> {
        self.slots[at].connect.set(Step::Started);
        let (ring, len) = (self.hold_ring(at), self.buffered(at));
        let start = size_of::<u64>();
        Op::Connect { conn: self.id(at), target: self.buffers.lend(ring, start..start + len) }
    }

    pub fn on_connect(&mut self, at: usize, target: Block<'m>, result: Result<(), IoError>) {
        let step = self.slots[at].connect.replace(Step::Done);
        assert!(step == Step::Started, "no connect is outstanding");
        self.buffers.restore(target, 0);
        self.discard_input(at);
        match result {
            Ok(()) if self.stop_by.is_some() => self.stop(at),
            Ok(()) => {}
            Err(error) => self.abort(at, CloseReason::ConnectFailed(error)),
        }
    }

    pub fn tie(&mut self, at: usize, partner: ConnId) -> Result<(), Error> {
        if !OUTBOUND {
            return Err(NO_OUTBOUND);
        } else if partner.engine() != self.number() {
            return Err(Error::Unsupported("tied connections must be on one thread"));
        }
        let other = self.find(partner).ok_or(Error::Closed)?;
        let pair = [(at, other), (other, at)];
        if pair.iter().any(|&(one, _)| !self.slots[one].phase.is_live()) {
            return Err(Error::Closed);
        }
        if at == other || pair.iter().any(|&(one, _)| !self.slots[one].partner.is_none()) {
            return Err(Error::Unsupported("a connection can be tied to one other"));
        }
        for (one, other) in pair {
            self.slots[one].partner.set(Ref::to(other));
            self.slots[one].patient.set(true);
            self.touch(one);
        }
        // Its input was cut off, and passing that on as its end would look like success.
        if pair.iter().any(|&(one, _)| self.slots[one].reason() == CloseReason::Shutdown) {
            self.abort(at, CloseReason::GraceExpired);
        }
        Ok(())
    }

    pub fn partner(&self, at: usize) -> Option<ConnId> {
        self.slots[at].partner.get().map(|partner| self.id(partner))
    }
}
