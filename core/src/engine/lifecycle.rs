//! The transitions between [phases](Phase), and the operation that each phase asks for next.

use core::time::Duration;

use super::slot::{Course, Phase, Step};
use super::{Core, Mail, Status};
use crate::io::Op;
use crate::pool::Ref;
use crate::{CloseReason, ConnId, Error, IoError};

/// What a ready connection needs.
pub(crate) enum Next<'m> {
    Op(Op<'m>),
    /// Nothing, until something happens.
    Rest,
    /// An operation, but it has had its share of this turn.
    Later,
    /// Its close hook, and then the close.
    Finish {
        reset: bool,
    },
}

impl<'m> Core<'m> {
    /// `Open` → `Draining`.
    pub fn drain(&mut self, at: usize, by_server: bool) {
        let slot = &mut self.slots[at];
        if slot.phase == Phase::Open {
            slot.phase = Phase::Draining;
            if let Course::Decoding { stopped, .. } = &mut slot.course {
                *stopped = by_server;
            }
            self.touch(at);
        }
    }

    /// `Open` or `Draining` → `Flushing`.
    pub fn close(&mut self, at: usize, reason: CloseReason) {
        if !self.slots[at].phase.is_live() {
            return;
        }
        // A failure cuts a relay's streams short in both directions, and neither may look whole.
        if !reason.is_clean() && !self.slots[at].partner.is_none() {
            return self.abort(at, reason);
        }
        if let Some(partner) = self.end_life(at, Phase::Flushing, reason) {
            self.close(partner, reason);
        }
    }

    /// Any phase → `Releasing`, with a reset.
    pub fn abort(&mut self, at: usize, reason: CloseReason) {
        if !self.slots[at].phase.is_over()
            && let Some(partner) = self.end_life(at, Phase::Releasing { reset: true }, reason)
        {
            self.abort(partner, CloseReason::PartnerFailed);
        }
    }

    /// `Lingering` → `Releasing`, with nothing lost.
    pub fn release(&mut self, at: usize) {
        self.slots[at].phase = Phase::Releasing { reset: false };
        self.stop_clocks(at);
        self.wake(at);
    }

    /// Enters a closing phase, and returns the partner that the connection was tied to.
    fn end_life(&mut self, at: usize, phase: Phase, reason: CloseReason) -> Option<usize> {
        let slot = &mut self.slots[at];
        let was_live = core::mem::replace(&mut slot.phase, phase).is_live();
        // The first fault is the cause. Whatever goes wrong after it follows from it.
        if !slot.has_failed() {
            slot.course = Course::Closing(reason);
        }
        let partner = slot.partner.replace(Ref::NONE).get();
        if let Some(partner) = partner {
            self.slots[partner].partner.set(Ref::NONE);
            self.slots[at].mate.set(Ref::to(partner));
            self.slots[partner].mate.set(Ref::to(at));
        }
        if was_live {
            self.live -= 1;
            self.publish(at, Status::Closed);
            self.cancel_timers(at);
            self.leave_all(at);
            self.schedule.retry_mail();
        }
        if phase.is_over() {
            self.stop_clocks(at);
        }
        self.set_wait(at, None);
        self.touch(at);
        partner
    }

    /// `Draining` → `Flushing`, for a connection with no frame or hook left to run. One that is
    /// tied passes the end of its input on, and stays until the other direction has ended too.
    pub fn on_drained(&mut self, at: usize) {
        let slot = &self.slots[at];
        let finished = match slot.partner.get() {
            Some(partner) => {
                let both_ended = slot.shutdown == Step::Done;
                if self.slots[partner].shutdown == Step::Idle {
                    self.slots[partner].shutdown = Step::Wanted;
                    self.wake(partner);
                }
                both_ended
            }
            None if self.holding_open && slot.reason() == CloseReason::Shutdown => false,
            None => slot.is_flushed() && !slot.wants_room,
        };
        if finished {
            self.close(at, self.slots[at].reason());
        }
    }

    #[inline]
    pub fn next(&mut self, at: usize) -> Next<'m> {
        let conn = self.id(at);
        let slot = &self.slots[at];
        if slot.phase != Phase::Open || slot.is_connecting() {
            match slot.phase {
                Phase::Closed => return Next::Rest,
                Phase::Releasing { reset } => return self.next_releasing(at, reset),
                _ if *slot.connect == Step::Wanted => return Next::Op(self.start_connect(at)),
                _ if *slot.connect == Step::Started => return Next::Rest,
                Phase::Open | Phase::Draining => {}
                Phase::Flushing | Phase::Lingering => {
                    self.discard_input(at);
                    let slot = &mut self.slots[at];
                    match slot.shutdown {
                        Step::Idle => slot.shutdown = Step::Wanted,
                        Step::Done if slot.eof => {
                            self.release(at);
                            return self.next_releasing(at, false);
                        }
                        Step::Done => slot.phase = Phase::Lingering,
                        Step::Wanted | Step::Started => {}
                    }
                }
            }
        }

        let (turn, slot) = (self.turn, &mut self.slots[at]);
        let mut later = false;
        if slot.probe == Step::Wanted {
            slot.probe = Step::Started;
            return Next::Op(Op::Probe(conn));
        }
        if !slot.queue.is_empty() && !slot.sending {
            later = core::mem::replace(&mut slot.send_turn, turn) == turn;
            if !later {
                slot.sending = true;
                self.on_send_started(at);
                return Next::Op(Op::Send(conn));
            }
        } else if slot.shutdown == Step::Wanted && slot.is_flushed() && !slot.sending {
            slot.shutdown = Step::Started;
            self.on_send_started(at);
            return Next::Op(Op::ShutdownWrite(conn));
        }
        if self.wants_recv(at) {
            let slot = &mut self.slots[at];
            if core::mem::replace(&mut slot.recv_turn, turn) != turn || slot.recvs > 0 {
                return Next::Op(self.start_recv(at));
            }
            later = true;
        }
        if later { Next::Later } else { Next::Rest }
    }

    fn next_releasing(&mut self, at: usize, reset: bool) -> Next<'m> {
        let slot = &mut self.slots[at];
        let started = |step| step == Step::Started;
        if slot.recvs > 0 || slot.sending || started(*slot.connect) || started(slot.shutdown) {
            if slot.cancel != Step::Idle {
                return Next::Rest;
            }
            slot.cancel = Step::Started;
            return Next::Op(Op::Cancel(self.id(at)));
        }
        let queued = slot.queue.len();

        let outstanding = started(slot.cancel) || started(slot.probe) || !slot.job.is_none();
        self.drop_output(at, queued);
        self.discard_input(at);
        self.clocks.dismiss(at);
        if queued > 0 {
            self.schedule.retry_mail();
        }
        if outstanding { Next::Rest } else { Next::Finish { reset } }
    }

    pub fn on_shutdown_write(&mut self, at: usize, result: Result<(), IoError>) {
        finish(&mut self.slots[at].shutdown, Step::Done);
        self.on_write_progress(at, 0);
        if let Err(error) = result {
            self.abort(at, CloseReason::Io(error));
        }
    }

    /// `Closed` → free.
    pub fn on_closed(&mut self, at: usize) {
        let (conn, slot) = (self.id(at), &self.slots[at]);
        assert!(slot.phase == Phase::Closed, "no close is outstanding");
        let mut outbound = *slot.outbound;
        if let Some(mate) = slot.mate.get() {
            // The last of a pair keeps the client's place, or a full proxy would accept clients
            // while it has no slot for their partners.
            let mate = &mut self.slots[mate];
            mate.mate.set(Ref::NONE);
            outbound = outbound || mate.outbound.replace(false);
        }
        if let Some(cluster) = self.cluster() {
            cluster.release_slot(conn, outbound, self.slots[at].reason());
        }
        let _ = self.slots.put(conn.pool_id());
    }

    /// Carries out `order`, a close or an abort, for a connection of any engine.
    pub fn disconnect(&mut self, conn: ConnId, order: Mail<'_>) -> Result<(), Error> {
        if let Some(cluster) = self.cluster().filter(|_| conn.engine() != self.number()) {
            cluster.status(conn).is_open()?;
            return self.outbox.push(order);
        }
        self.obey(self.find_live(conn).ok_or(Error::Closed)?, order)
    }

    pub fn stop_input(&mut self) {
        self.holding_open = self.stop_by.is_none();
        (0..self.slots.usage().peak).for_each(|at| self.stop(at));
    }

    pub fn shut_down(&mut self, grace: Duration) {
        let stop_by = self.now + grace;
        if self.stop_by.is_none() {
            self.holding_open = false;
            for at in 0..self.slots.usage().peak {
                self.stop(at);
                if self.slots[at].phase == Phase::Draining {
                    self.touch(at);
                }
            }
        }
        self.stop_by = Some(self.stop_by.map_or(stop_by, |earlier| earlier.min(stop_by)));
    }

    /// Tells a connection that the server is stopping. A relay has no frame boundary to stop at,
    /// so tied connections run on until they end or the grace does.
    pub fn stop(&mut self, at: usize) {
        let slot = &self.slots[at];
        if slot.partner.is_none() && !slot.is_connecting() {
            self.drain(at, true);
        }
    }

    pub fn end_grace(&mut self) {
        for at in 0..self.slots.usage().peak {
            match self.slots[at].phase {
                // Its output is all with the transport, and a reset would destroy that.
                Phase::Lingering if !self.slots[at].write_clock.is_running() => self.release(at),
                _ => self.abort(at, CloseReason::GraceExpired),
            }
        }
    }
}

/// Records an operation's completion.
pub(super) fn finish(step: &mut Step, next: Step) {
    assert!(core::mem::replace(step, next) == Step::Started, "that operation is not outstanding");
}
