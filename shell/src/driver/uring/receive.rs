//! Receiving on io_uring.
//!
//! A receive takes a provided block only when bytes arrive. Arming it costs a twentieth of a small
//! exchange, so the engine's receive is made a multishot one where it can be, and each arrival but
//! the last is reported as a part. It ends at the engine's limit, or becomes single-shot when the
//! engine says so.
//!
//! A multishot receive that has read the last bytes waits for another wake-up, so it can miss a
//! reset that came together with them. A send finds such a reset. A connection that sends nothing
//! in reply gets a poll for it. On a Unix socket even an end of input can be missed, which a send
//! does not find, so there all receives are single-shot.

use std::collections::VecDeque;

use io_uring::{cqueue, opcode, squeue};
use millpond_core::io::Done;
use millpond_core::pool::Block;
use millpond_core::{Capacity, ConnId, IoError};
use slab::Slab;

use super::provided::{BufferRing, GROUP, Provided};
use super::queue::{Queue, with_options};
use super::request::{Kind, outcome};
use super::stream::Stream;
use crate::driver::by_slot::Key;
use crate::driver::socket::classify;
use crate::driver::{BySlot, DriverPort};

/// `IORING_RECVSEND_POLL_FIRST`: wait for bytes before trying to read them.
const POLL_FIRST: u16 = 1;
/// After this many arrivals it is worth the system calls that register a socket with the ring.
const REGISTER_AFTER: u8 = 8;

pub(super) struct Receives<'m> {
    receives: BySlot<Receive>,
    provided: Provided<'m>,
    /// The blocks that the engine gave to outstanding receives. Few have one.
    lent: Slab<Block<'m>>,
    /// Receives that found every provided block taken, oldest first.
    starved: VecDeque<ConnId>,
    /// Connections whose multishot receive has brought something since the last wait.
    unwatched: Vec<ConnId>,
    /// Before Linux 6.17 a multishot receive cannot be limited, and asking for that fails.
    has_multishot: bool,
    block_size: usize,
}

/// The parts of the driver that receives borrow.
pub(super) struct Ring<'a> {
    pub queue: &'a mut Queue,
    pub buffers: &'a mut BufferRing,
    pub streams: &'a mut BySlot<Stream>,
    /// The keys of requests to cancel.
    pub cancels: &'a mut Vec<u64>,
}

/// One connection's receive.
#[derive(Default)]
struct Receive {
    lent: Option<Key>,
    seq: u16,
    /// The last arrival left bytes behind.
    readable: bool,
    /// The last arrival was large. Arming then costs little, and a multishot receive would put the
    /// rest of a frame in another block, from which it has to be copied.
    is_bulk: bool,
    /// Arrivals so far, as far as a byte counts.
    arrivals: u8,
    mode: Mode,
    /// The connection is among the unwatched, and no send has been started since.
    unanswered: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Mode {
    #[default]
    Multishot,
    /// Until the engine's receive is completed.
    SingleShot,
    AlwaysSingleShot,
}

impl<'m> Receives<'m> {
    pub fn new(capacity: &Capacity) -> Self {
        Self {
            receives: BySlot::new(capacity),
            provided: Provided::new(capacity.receive.count),
            lent: Slab::with_capacity(capacity.connections),
            starved: VecDeque::with_capacity(capacity.connections),
            unwatched: Vec::with_capacity(capacity.connections + capacity.receive.count),
            has_multishot: true,
            block_size: capacity.receive.size,
        }
    }

    pub fn attach(&mut self, conn: ConnId, is_unix: bool) {
        let mode = if is_unix { Mode::AlwaysSingleShot } else { Mode::Multishot };
        *self.receives.at(conn.slot()) = Receive { mode, ..Receive::default() };
    }

    pub fn are_starved(&self) -> bool {
        !self.starved.is_empty()
    }

    #[inline]
    pub fn start(
        &mut self,
        conn: ConnId,
        seq: u16,
        into: Option<Block<'m>>,
        ring: &mut Ring<'_>,
        port: &mut impl DriverPort<'m>,
    ) {
        let receive = self.receives.at(conn.slot());
        receive.seq = seq;
        receive.lent = into.and_then(|block| Key::new(self.lent.insert(block)));
        if receive.mode == Mode::SingleShot {
            receive.mode = Mode::Multishot;
        }
        self.arm(conn, ring, port);
    }

    #[inline]
    pub fn on_send(&mut self, conn: ConnId) {
        self.receives.at(conn.slot()).unanswered = false;
    }

    /// Takes a completion of either kind of receive.
    #[inline]
    pub fn on_completion(
        &mut self,
        slot: usize,
        kind: Kind,
        completion: &cqueue::Entry,
        ring: &mut Ring<'_>,
        port: &mut impl DriverPort<'m>,
    ) {
        let (code, flags) = (completion.result(), completion.flags());
        let block = cqueue::buffer_select(flags).and_then(|id| self.provided.take(id));
        let (stream, receive) = (ring.streams.at(slot), self.receives.at(slot));
        let (conn, is_multishot) = (stream.conn(), matches!(kind, Kind::Multishot));
        stream.set_outstanding(kind, cqueue::more(flags));
        receive.readable = cqueue::sock_nonempty(flags) || code == -libc::ENOBUFS;
        receive.is_bulk = code >= (self.block_size / 4) as i32;
        if code > 0 && receive.arrivals < REGISTER_AFTER {
            receive.arrivals += 1;
            if receive.arrivals == REGISTER_AFTER {
                stream.register(ring.queue);
            }
        }
        match (-code, block) {
            (_, Some(block)) if cqueue::more(flags) => {
                if !stream.has(Kind::Hangup) && !std::mem::replace(&mut receive.unanswered, true) {
                    self.unwatched.push(conn);
                }
                if !port.complete_part(conn, block, code as usize) {
                    self.make_single_shot(conn, Mode::SingleShot, ring);
                }
            }
            (libc::ENOBUFS, None) => {
                // Starting again would give it a new limit, and so no limit at all.
                receive.mode = receive.mode.max(Mode::SingleShot);
                self.starved.push_back(conn);
            }
            (libc::ECANCELED | libc::EINVAL, None) if is_multishot => {
                self.has_multishot &= code != -libc::EINVAL;
                self.arm(conn, ring, port);
            }
            (errno, block) => {
                if errno == libc::ECONNRESET {
                    stream.note_reset();
                }
                self.complete(conn, block, outcome(code), port);
            }
        }
    }

    /// A single-shot receive looks at the socket before it waits, and so finds what has happened.
    pub fn on_hangup(&mut self, conn: ConnId, ring: &mut Ring<'_>) {
        self.make_single_shot(conn, Mode::AlwaysSingleShot, ring);
    }

    /// Whether the connection's multishot receive, if it has one, was told to end.
    pub fn is_single_shot(&mut self, conn: ConnId) -> bool {
        self.receives.at(conn.slot()).mode != Mode::Multishot
    }

    /// Tries as many starved receives again as there are blocks for. The engine hears of the
    /// shortage only if it has no block left to provide.
    pub fn feed_starved(&mut self, ring: &mut Ring<'_>, port: &mut impl DriverPort<'m>) {
        self.provided.refill(ring.buffers, port);
        let blocks = self.provided.len();
        for _ in 0..if blocks > 0 { blocks } else { self.starved.len() } {
            let Some(conn) = self.starved.pop_front() else { break };
            match blocks {
                0 => self.complete(conn, None, Err(IoError::NoBuffer), port),
                _ => self.arm(conn, ring, port),
            }
        }
        if self.starved.is_empty() {
            // Clearing starts the deque from its front, so no more of it is touched than a turn needs.
            self.starved.clear();
        }
    }

    /// Gives the kernel blocks, and watches the multishot receives that got no reply for a reset.
    #[inline]
    pub fn before_wait(&mut self, ring: &mut Ring<'_>, port: &mut impl DriverPort<'m>) {
        self.provided.refill(ring.buffers, port);
        while let Some(conn) = self.unwatched.pop() {
            let stream = ring.streams.at(conn.slot());
            if stream.conn() == conn
                && std::mem::take(&mut self.receives.at(conn.slot()).unanswered)
                && stream.has(Kind::Multishot)
                && stream.poll(Kind::Hangup, libc::POLLRDHUP, false, ring.queue).is_err()
            {
                self.make_single_shot(conn, Mode::SingleShot, ring);
            }
        }
    }

    fn make_single_shot(&mut self, conn: ConnId, mode: Mode, ring: &mut Ring<'_>) {
        let receive = self.receives.at(conn.slot());
        if receive.mode == Mode::Multishot {
            ring.cancels.extend(ring.streams.at(conn.slot()).keys(&[Kind::Multishot]));
        }
        receive.mode = receive.mode.max(mode);
    }

    /// Puts a request for the engine's receive in the ring, or fails that receive.
    fn arm(&mut self, conn: ConnId, ring: &mut Ring<'_>, port: &mut impl DriverPort<'m>) {
        let stream = ring.streams.at(conn.slot());
        if stream.is_cancelled() {
            return self.complete(conn, None, Err(IoError::Cancelled), port);
        }
        let &mut Receive { lent, readable, mode, is_bulk, .. } = self.receives.at(conn.slot());
        let ((fd, flags), limit) = (stream.target(), port.receive_limit(conn).min(self.block_size));
        let is_multishot = mode == Mode::Multishot && self.has_multishot && !is_bulk;
        let (kind, request) = match lent.map(|key| &mut self.lent[key.get()]) {
            Some(block) => {
                (Kind::Recv, opcode::Recv::new(fd, block.as_mut_ptr(), block.len() as u32).build())
            }
            None if is_multishot && limit >= self.block_size / 4 => {
                // `len` limits each arrival, and `total_len` ends the request.
                let request = opcode::RecvMulti::new(fd, GROUP).len(limit as u32);
                (Kind::Multishot, request.total_len(limit as u32).build())
            }
            None => {
                let request =
                    opcode::Recv::new(fd, std::ptr::null_mut(), limit as u32).buf_group(GROUP);
                (Kind::Recv, request.build().flags(squeue::Flags::BUFFER_SELECT))
            }
        };
        let options = if readable { 0 } else { POLL_FIRST };
        let request = with_options(request, options).flags(flags).user_data(kind.key(conn));
        if readable {
            // The request reads as soon as it is submitted, which a full queue can bring about early.
            self.provided.refill(ring.buffers, port);
        }
        // SAFETY: we hold the lent block, and the provided ones, until the completion or the
        // drain. The engine's receive is outstanding, so the socket stays open until this is taken.
        match unsafe { ring.queue.push(&request) } {
            Ok(()) => stream.set_outstanding(kind, true),
            Err(error) => self.complete(conn, None, Err(classify(&error)), port),
        }
    }

    /// Completes the engine's receive, with the block that it gave or the one that the kernel chose.
    #[inline]
    fn complete(
        &mut self,
        conn: ConnId,
        chosen: Option<Block<'m>>,
        result: Result<usize, IoError>,
        port: &mut impl DriverPort<'m>,
    ) {
        let receive = self.receives.at(conn.slot());
        let block = receive.lent.take().map(|key| self.lent.remove(key.get())).or(chosen);
        port.complete(Done::Recv { conn, seq: receive.seq, block, result });
    }
}
