//! Receiving on io_uring.
//!
//! A receive takes a provided block only when bytes arrive. A single-shot one keeps backpressure,
//! but arming it costs a twentieth of a small exchange. So a connection has a *standing* multishot
//! receive, which ends after a limited number of bytes and is cancelled when the engine stops
//! asking. What it brings meanwhile waits here. A connection that floods or is held up goes over to
//! single-shot receives until it is steady again.
//!
//! While a request is with a worker, its client is usually silent. So a limited number of standing
//! receives are *spared*: they are cancelled only once they bring something unasked.
//!
//! A multishot receive that has read the last bytes waits for another wake-up, so it can miss a
//! reset that came together with them. A send finds such a reset. A connection that sends nothing
//! in reply gets a poll for it. On a Unix socket even an end of input can be missed, which a send
//! does not find, so there no receive stands.

use std::collections::VecDeque;

use io_uring::{cqueue, opcode, squeue};
use millpond_core::io::{Done, Port};
use millpond_core::pool::Block;
use millpond_core::{Capacity, ConnId, IoError};
use slab::Slab;

use super::provided::GROUP;
use super::queue::with_options;
use super::{Kind, Uring, outcome};
use crate::driver::Key;
use crate::driver::socket::classify;

/// `IORING_RECVSEND_POLL_FIRST`: wait for bytes before trying to read them.
const POLL_FIRST: u16 = 1;
/// After this many receives in a row that emptied the socket, a connection is steady again.
const STEADY_AFTER: u8 = 8;
/// After this many receives it is worth the system calls that register a socket with the ring.
const REGISTER_AFTER: u8 = 8;
/// No standing receive is started while this many arrivals wait for the engine.
const MOST_EARLY: usize = 8;

/// What the driver keeps for all receives.
pub(super) struct Receives<'m> {
    /// The blocks that the engine gave to outstanding receives. Few have one.
    lent: Slab<Block<'m>>,
    /// What standing receives brought before the engine asked for it.
    early: Slab<Arrival<'m>>,
    /// Receives that found every provided block taken, oldest first.
    starved: VecDeque<ConnId>,
    /// Those whose standing receive has answered the engine in this turn, or is no longer spared.
    answered: Vec<ConnId>,
    /// How many more may be spared. Each could come to hold two blocks for as long as it is held up.
    spares: usize,
    /// Before Linux 6.17 a multishot receive cannot be limited, and asking for that fails.
    can_stand: bool,
    block_size: u32,
}

/// What it keeps for one connection's.
#[derive(Default)]
pub(super) struct Receiver {
    lent: Option<Key>,
    early: Option<Key>,
    seq: u16,
    /// The engine's receive is outstanding.
    wanted: bool,
    /// The last receive left bytes behind.
    readable: bool,
    /// How many more receives must empty the socket before one may stand.
    unsteady: u8,
    /// The engine's receives that were answered, as far as a byte counts.
    answers: u8,
    /// No receive may stand again.
    pub single_shot: bool,
    /// A send was started after the standing receive last brought anything.
    pub replied: bool,
}

struct Arrival<'m> {
    block: Option<Block<'m>>,
    result: Result<usize, IoError>,
    next: Option<Key>,
}

impl Receiver {
    pub fn new(single_shot: bool) -> Self {
        Self { single_shot, ..Self::default() }
    }
}

impl Receives<'_> {
    pub fn new(capacity: &Capacity) -> Self {
        let arrivals = capacity.connections + capacity.receive.count;
        Self {
            lent: Slab::with_capacity(capacity.connections),
            early: Slab::with_capacity(arrivals),
            starved: VecDeque::with_capacity(capacity.connections),
            answered: Vec::with_capacity(arrivals + capacity.receive.count),
            spares: capacity.receive.count / 4,
            can_stand: true,
            block_size: capacity.receive.size as u32,
        }
    }

    pub fn are_starved(&self) -> bool {
        !self.starved.is_empty()
    }
}

impl<'m> Uring<'m> {
    #[inline]
    pub(super) fn start_recv(
        &mut self,
        conn: ConnId,
        seq: u16,
        into: Option<Block<'m>>,
        port: &mut impl Port<'m>,
    ) {
        self.stop_sparing(conn);
        let receiver = &mut self.streams.at(conn.slot()).receiver;
        (receiver.seq, receiver.wanted) = (seq, true);
        receiver.lent = into.and_then(|block| Key::new(self.receives.lent.insert(block)));
        self.serve(conn, port);
    }

    /// Takes a completion of either kind of receive.
    #[inline]
    pub(super) fn on_recv(
        &mut self,
        key: ConnId,
        kind: Kind,
        code: i32,
        flags: u32,
        port: &mut impl Port<'m>,
    ) {
        let block = cqueue::buffer_select(flags).and_then(|id| self.provided.take(id));
        let stream = self.streams.at(key.slot());
        let conn = stream.conn();
        if conn.generation() != key.generation() || stream.socket.is_none() {
            // A standing receive outlives its connection until its cancel arrives.
            return block.into_iter().for_each(|block| port.put_block(block));
        }
        stream.reset |= code == -libc::ECONNRESET;
        let (standing, receiver) = (matches!(kind, Kind::Standing), &mut stream.receiver);
        if !cqueue::more(flags) {
            stream.outstanding &= !kind.bit();
        }
        receiver.replied = false;
        receiver.readable = cqueue::sock_nonempty(flags) || code == -libc::ENOBUFS;
        match -code {
            libc::ENOBUFS if receiver.wanted => self.receives.starved.push_back(conn),
            libc::ENOBUFS | libc::ECANCELED | libc::EINVAL if standing => {
                self.receives.can_stand &= code != -libc::EINVAL;
                if receiver.wanted {
                    self.serve(conn, port);
                }
            }
            _ if !receiver.wanted => {
                let arrival = Arrival { block, result: outcome(code), next: None };
                let (early, first) = (&mut self.receives.early, receiver.early);
                let last = std::iter::successors(first, |key| early[key.get()].next).last();
                let key = Key::new(early.insert(arrival));
                *last.map_or(&mut receiver.early, |last| &mut early[last.get()].next) = key;
                self.stop_sparing(conn);
            }
            _ => {
                receiver.unsteady = if receiver.readable {
                    STEADY_AFTER
                } else {
                    receiver.unsteady.saturating_sub(1)
                };
                receiver.answers = receiver.answers.saturating_add(1);
                if receiver.answers == REGISTER_AFTER {
                    stream.registered = self.reactor.queue.set_file(conn.slot(), stream.fd());
                }
                if standing {
                    self.receives.answered.push(conn);
                }
                self.answer(conn, block, outcome(code), port);
            }
        }
    }

    /// Tries as many starved receives again as there are blocks for. The engine hears of the
    /// shortage only if it has no block left to provide.
    pub(super) fn feed_starved(&mut self, port: &mut impl Port<'m>) {
        self.provided.refill(&mut self.reactor.buffers, port);
        let blocks = self.provided.len();
        for _ in 0..if blocks > 0 { blocks } else { self.receives.starved.len() } {
            let Some(conn) = self.receives.starved.pop_front() else { break };
            if blocks == 0 && self.streams.at(conn.slot()).receiver.lent.is_none() {
                self.answer(conn, None, Err(IoError::NoBuffer), port);
            } else {
                self.serve(conn, port);
            }
        }
        if self.receives.starved.is_empty() {
            // This starts it from the front again, so no more of it is touched than a turn needs.
            self.receives.starved.clear();
        }
    }

    /// Cancels the standing receives that the engine has stopped asking of, and watches the others.
    #[inline]
    pub(super) fn stand_down(&mut self) {
        while let Some(conn) = self.receives.answered.pop() {
            let stream = self.streams.at(conn.slot());
            if stream.conn() != conn || stream.outstanding & Kind::Standing.bit() == 0 {
                continue;
            }
            let Receiver { wanted, replied, early, .. } = stream.receiver;
            let stays = if wanted {
                replied || self.watch_for_hangup(conn)
            } else {
                early.is_none() && self.spare(conn)
            };
            if !stays {
                self.streams.at(conn.slot()).receiver.unsteady = STEADY_AFTER;
                self.cancel_requests(conn, &[Kind::Standing]);
            }
        }
    }

    /// Has a spared receive looked at again before the next wait.
    #[inline]
    pub(super) fn stop_sparing(&mut self, conn: ConnId) {
        if std::mem::take(&mut self.streams.at(conn.slot()).spared) {
            self.receives.spares += 1;
            self.receives.answered.push(conn);
        }
    }

    fn spare(&mut self, conn: ConnId) -> bool {
        let (stream, receives) = (self.streams.at(conn.slot()), &mut self.receives);
        if !stream.spared && receives.spares > 0 && receives.early.len() < MOST_EARLY {
            stream.spared = true;
            receives.spares -= 1;
        }
        stream.spared
    }

    /// A single-shot receive looks at the socket before it waits, and so finds what has happened.
    pub(super) fn on_hangup(&mut self, key: ConnId) {
        let stream = self.streams.at(key.slot());
        let conn = stream.conn();
        if conn.generation() == key.generation() {
            stream.outstanding &= !Kind::Hangup.bit();
            stream.receiver.single_shot = true;
            self.cancel_requests(conn, &[Kind::Standing]);
        }
    }

    /// Bytes that have arrived but that the engine has not asked for.
    pub(super) fn early_bytes(&mut self, conn: ConnId) -> usize {
        let (early, first) = (&self.receives.early, self.streams.at(conn.slot()).receiver.early);
        let keys = std::iter::successors(first, |key| early[key.get()].next);
        keys.map(|key| early[key.get()].result.unwrap_or(0)).sum()
    }

    pub(super) fn discard_early(&mut self, conn: ConnId, port: &mut impl Port<'m>) {
        while let Some(arrival) = self.take_early(conn) {
            arrival.block.into_iter().for_each(|block| port.put_block(block));
        }
    }

    /// Says whether a poll is outstanding that a reset or an end of input completes.
    fn watch_for_hangup(&mut self, conn: ConnId) -> bool {
        let stream = self.streams.at(conn.slot());
        let (fd, bit) = (stream.fd(), Kind::Hangup.bit());
        let watched = stream.outstanding & bit != 0
            || self.poll(fd, libc::POLLRDHUP, false, Kind::Hangup.key(conn)).is_ok();
        self.streams.at(conn.slot()).outstanding |= if watched { bit } else { 0 };
        watched
    }

    /// Sees to it that the engine's receive is answered, now or by a request in the ring.
    #[inline]
    fn serve(&mut self, conn: ConnId, port: &mut impl Port<'m>) {
        if let Some(Arrival { block, result, .. }) = self.take_early(conn) {
            self.receives.answered.push(conn);
            return self.answer(conn, block, result, port);
        }
        let stream = self.streams.at(conn.slot());
        if stream.outstanding & Kind::Standing.bit() != 0 {
            return;
        }
        let started =
            if stream.cancelled { Err(IoError::Cancelled) } else { self.push_recv(conn, port) };
        if let Err(error) = started {
            self.answer(conn, None, Err(error), port);
        }
    }

    fn push_recv(&mut self, conn: ConnId, port: &mut impl Port<'m>) -> Result<(), IoError> {
        let (stream, receives) = (self.streams.at(conn.slot()), &mut self.receives);
        let Receiver { lent, readable, unsteady, single_shot, answers, .. } = stream.receiver;
        let ((fd, flags), options) = (stream.target(conn), if readable { 0 } else { POLL_FIRST });
        let stands = unsteady == 0
            && !single_shot
            && receives.can_stand
            && receives.early.len() < MOST_EARLY;
        // A flood then brings one block more than the engine asked for, or at first none.
        let most = receives.block_size << u8::from(answers >= REGISTER_AFTER);
        let (kind, request) = match lent.map(|key| &mut receives.lent[key.get()]) {
            Some(block) => {
                (Kind::Recv, opcode::Recv::new(fd, block.as_mut_ptr(), block.len() as u32).build())
            }
            None if stands => {
                (Kind::Standing, opcode::RecvMulti::new(fd, GROUP).total_len(most).build())
            }
            None => {
                let request = opcode::Recv::new(fd, std::ptr::null_mut(), 0).buf_group(GROUP);
                (Kind::Recv, request.build().flags(squeue::Flags::BUFFER_SELECT))
            }
        };
        let request = with_options(request, options).flags(flags).user_data(kind.key(conn));
        if readable {
            // It reads as soon as it is submitted, which a full queue can bring about early.
            self.provided.refill(&mut self.reactor.buffers, port);
        }
        // SAFETY: we hold the lent block, and the provided ones, until the completion or the
        // drain. The engine's receive is outstanding, so the socket stays open until this is taken.
        let pushed = unsafe { self.reactor.queue.push(&request) };
        pushed.map(|()| stream.outstanding |= kind.bit()).map_err(|error| classify(&error))
    }

    /// Completes the engine's receive. If it gave a block and the bytes are in a provided one,
    /// as many as fit are copied, and the rest stay first in line.
    #[inline]
    fn answer(
        &mut self,
        conn: ConnId,
        chosen: Option<Block<'m>>,
        mut result: Result<usize, IoError>,
        port: &mut impl Port<'m>,
    ) {
        let receiver = &mut self.streams.at(conn.slot()).receiver;
        receiver.wanted = false;
        let block =
            match (receiver.lent.take().map(|key| self.receives.lent.remove(key.get())), chosen) {
                (Some(mut lent), Some(mut chosen)) => {
                    let arrived = result.unwrap_or(0);
                    let taken = arrived.min(lent.len());
                    lent[..taken].copy_from_slice(&chosen[..taken]);
                    result = result.map(|_| taken);
                    if taken < arrived {
                        chosen.copy_within(taken..arrived, 0);
                        let rest = Arrival {
                            block: Some(chosen),
                            result: Ok(arrived - taken),
                            next: receiver.early,
                        };
                        receiver.early = Key::new(self.receives.early.insert(rest));
                    } else {
                        port.put_block(chosen);
                    }
                    Some(lent)
                }
                (lent, chosen) => lent.or(chosen),
            };
        port.complete(Done::Recv { conn, seq: receiver.seq, block, result });
    }

    #[inline]
    fn take_early(&mut self, conn: ConnId) -> Option<Arrival<'m>> {
        let receiver = &mut self.streams.at(conn.slot()).receiver;
        let arrival = self.receives.early.remove(receiver.early?.get());
        receiver.early = arrival.next;
        Some(arrival)
    }
}
