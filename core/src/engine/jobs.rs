//! Frames that are handled on a worker.
//!
//! A job is one more outstanding operation. It takes the session and a copy of the input, and
//! brings back the session, how much input it used, and what its hooks asked for, as mail.

use super::buffers::JOB;
use super::config::{Guard, guarded};
use super::mail::Mailbag;
use super::slot::{Course, Wait};
use super::{Broadcast, Cluster, Core, Mail};
use crate::framing::{Framing, measure};
use crate::handler::feed::{Decoder, Fed, Route, Stop, feed};
use crate::handler::{Scratch, Side};
use crate::pool::{Block, Ref};
use crate::{CloseReason, Conn, ConnId, Context, Error, Handler, Instant};

/// A batch of one connection's frames, from [`Engine::poll_job`](super::Engine::poll_job).
/// [Run](Self::run) it on any thread, then give it to
/// [`Engine::finish_job`](super::Engine::finish_job).
#[doc(hidden)]
#[must_use = "the connection waits until its job comes back"]
pub struct Job<'m, S> {
    pub(super) session: S,
    pub(super) work: Work<'m>,
}

pub(super) struct Work<'m> {
    conn: ConnId,
    /// The input, then the replies.
    block: Block<'m>,
    input_len: usize,
    replies_at: usize,
    replies_len: usize,
    framing: &'m dyn Framing,
    decoder: Decoder,
    limits: Limits<'m>,
    guard: Guard,
    fed: Fed,
    new_framing: Option<&'static dyn Framing>,
    failure: Option<CloseReason>,
}

/// The engine's state as it was when the job left.
#[derive(Clone, Copy)]
struct Limits<'m> {
    cluster: &'m dyn Cluster,
    now: Instant,
    partner: Option<ConnId>,
    queued: usize,
    watermark: usize,
    queue_limit: usize,
    max_frame: usize,
    max_wire: usize,
    reserve: usize,
}

/// Records what hooks ask for on a worker.
pub(crate) struct Replies<'m> {
    pub cluster: &'m dyn Cluster,
    pub now: Instant,
    pub partner: Option<ConnId>,
    pub queued: usize,
    conn: ConnId,
    limits: Limits<'m>,
    bag: Mailbag<'m>,
    /// The job ends with the hook that sets this.
    new_framing: Option<&'static dyn Framing>,
    /// These come last, in room that is kept for them, so that they cannot fail.
    paused: bool,
    end: Option<Mail<'static>>,
}

/// Room for the change of framing, the pause and the close.
const KEPT: usize = 3 * Mail::HEADER;

impl<S> Job<'_, S> {
    /// The connection whose frames these are.
    pub fn conn(&self) -> ConnId {
        self.work.conn
    }

    /// Runs the frame hook for each frame, once, until the reply room is full or `should_yield`
    /// says to stop. Frames that are left go into a later job.
    ///
    /// # Panics
    /// If `scratch` is shorter than [`Capacity::scratch_len`](crate::Capacity::scratch_len).
    pub fn run<M, H: Handler<M, Session = S>>(
        &mut self,
        handler: &H,
        scratch: &mut [u8],
        should_yield: impl FnMut() -> bool,
    ) {
        let Self { session, work } = self;
        let Limits { cluster, now, partner, queued, max_frame, max_wire, .. } = work.limits;
        if work.input_len == 0 {
            return;
        }
        let (input, room) = work.block.split_at_mut(work.replies_at);
        let input = &mut input[..core::mem::take(&mut work.input_len)];
        let (conn, limits, bag) = (work.conn, work.limits, Mailbag::new(room));
        let mut replies = Replies {
            cluster,
            now,
            partner,
            queued,
            conn,
            limits,
            bag,
            new_framing: None,
            paused: false,
            end: None,
        };

        // A staged batch becomes one piece of mail, which must not exceed a largest frame: that
        // is all the room that the engine is sure to find for it.
        let scratch = Scratch::new(&mut scratch[..max_wire + max_frame], max_frame);
        let mut conn = Conn(Context::new(Side::worker(&mut replies), conn, work.framing, scratch));
        let (decoder, fed) = (&mut work.decoder, &mut work.fed);
        work.failure = match guarded(work.guard, || {
            feed(handler, &mut conn, session, decoder, input, Route::Worker, fed, should_yield)
        }) {
            Some(Stop::Failed(reason)) => Some(reason),
            Some(_) => None,
            None => Some(CloseReason::Panicked),
        };
        conn.flush();
        work.new_framing = replies.new_framing;
        for mail in [replies.paused.then_some(Mail::Pause), replies.end].into_iter().flatten() {
            let _ = replies.bag.push(mail);
        }
        work.replies_len = replies.bag.content().len();
    }
}

impl Replies<'_> {
    pub fn frames_room(&self) -> usize {
        if self.paused || self.end.is_some() || self.new_framing.is_some() {
            return 0;
        }
        let room = self.bag.free().saturating_sub(self.limits.reserve + KEPT);
        room.min(self.limits.watermark.saturating_sub(self.queued))
    }

    pub fn stage_room(&self) -> usize {
        if self.end.is_some() {
            return 0;
        }
        self.room().min(self.limits.queue_limit.saturating_sub(self.queued))
    }

    pub fn check_room(&self, size: usize) -> Result<(), Error> {
        if self.end.is_some() {
            Err(Error::Closed)
        } else if size > self.limits.max_wire {
            Err(Error::TooLarge)
        } else if self.queued >= self.limits.queue_limit || size >= self.room() {
            Err(Error::Full)
        } else {
            Ok(())
        }
    }

    pub fn enqueue(&mut self, parts: &[&[u8]], size: usize) {
        self.bag.push_reply(parts, size);
        self.queued += size;
    }

    pub fn send_to(&mut self, to: ConnId, payload: &[u8]) -> Result<(), Error> {
        self.cluster.status(to).accepts()?;
        // The cluster hears of this job's change of framing only when the job is back.
        match self.new_framing.filter(|_| to == self.conn) {
            Some(framing) if measure(framing, payload)? > self.limits.max_wire => {
                return Err(Error::TooLarge);
            }
            Some(_) => {}
            None => self.cluster.check(to, payload)?,
        }
        self.push(Mail::Send { to, payload }, payload.len())?;
        // What a relay forwards fills its partner's queue, which is the one that it is paced by.
        if self.partner == Some(to) {
            self.queued += payload.len();
        }
        Ok(())
    }

    pub fn broadcast(&mut self, broadcast: Broadcast<'_>) -> Result<(), Error> {
        self.cluster.check_broadcast(broadcast.payload)?;
        self.push(Mail::Broadcast(broadcast), broadcast.payload.len())
    }

    pub fn disconnect(&mut self, conn: ConnId, order: Mail<'_>) -> Result<(), Error> {
        self.cluster.status(conn).is_open()?;
        if conn == self.conn { self.record(order) } else { self.push(order, 0) }
    }

    pub fn set_framing(&mut self, framing: &'static dyn Framing) {
        if self.new_framing.replace(framing).is_none() {
            let _ = self.bag.push(Mail::Reframe);
        }
    }

    /// Records an order for the job's own connection.
    pub fn record(&mut self, mail: Mail<'_>) -> Result<(), Error> {
        match mail {
            Mail::Abort(conn) => self.end = Some(Mail::Abort(conn)),
            _ if self.end.is_some() => return Err(Error::Closed),
            Mail::Close(conn) => self.end = Some(Mail::Close(conn)),
            Mail::Pause | Mail::Resume => self.paused = mail == Mail::Pause,
            _ => self.push(mail, 0)?,
        }
        Ok(())
    }

    /// The longest payload that one more piece of mail can have.
    fn room(&self) -> usize {
        self.bag.free().saturating_sub(KEPT + Mail::HEADER)
    }

    fn push(&mut self, mail: Mail<'_>, payload_len: usize) -> Result<(), Error> {
        if payload_len >= self.room() { Err(Error::Full) } else { self.bag.push(mail) }
    }
}

impl<'m> Core<'m> {
    /// Packs a job for the connection that has waited longest for one.
    pub(super) fn start_job(&mut self) -> Option<(usize, Work<'m>)> {
        let at = self.schedule.waiting(Wait::Job).front()?;
        let (cluster, buffer) = (self.cluster()?, self.buffers.hold(JOB)?);
        let mut block = self.buffers.lend(buffer, 0..self.buffers.size(JOB));
        self.set_wait(at, None);

        let ring = self.hold_ring(at);
        let input = self.buffers[ring].ring.make_contiguous();
        let slot = &mut self.slots[at];
        let decoder = *slot.decoder().expect("one that is closing waits for no job");
        let input_len = input.len().min(decoder.kept_size() + self.capacity.job_batch());
        block[..input_len].copy_from_slice(&input[..input_len]);
        slot.job.set(Ref::to(buffer));
        slot.job_out.set(true);

        let queued = self.queued(self.sink(at));
        let limits = Limits {
            cluster,
            now: self.now,
            partner: self.partner(at),
            queued,
            // It passed the watermark when it joined the queue, so at least one frame runs.
            watermark: self.watermark().max(queued + 1),
            queue_limit: self.queue_limit().max(queued + self.capacity.max_wire),
            max_frame: self.capacity.max_frame,
            max_wire: self.capacity.max_wire,
            reserve: self.capacity.job_reserve(),
        };
        let slot = &self.slots[at];
        let work = Work {
            conn: self.id(at),
            // Replies start on the cache line after the input, so a small job touches one page.
            replies_at: input_len.next_multiple_of(64).min(self.capacity.job_input()),
            block,
            input_len,
            replies_len: 0,
            framing: slot.framing,
            decoder,
            limits,
            guard: self.config.guard,
            fed: Fed::default(),
            new_framing: None,
            failure: None,
        };
        Some((at, work))
    }

    pub(super) fn on_job_back(&mut self, at: usize, mut work: Work<'m>) {
        work.block.window.start = work.replies_at as u32;
        let buffer = self.buffers.restore(work.block, work.replies_len);
        self.buffers[buffer].next_framing.set(work.new_framing);
        self.note_frames(at, work.fed.frames);
        let slot = &mut self.slots[at];
        slot.job_out.set(false);

        if let Some(reason) = work.failure.filter(|_| !slot.has_failed()) {
            slot.course = Course::Closing(reason);
            slot.owes_error.set(true);
        }
        if slot.phase.is_live() {
            if let Some(decoder) = slot.decoder() {
                *decoder = work.decoder;
            }
            if let Some(ring) = slot.ring.get() {
                self.buffers[ring].ring.consume(work.fed.consumed);
            }
        }
    }

    /// Carries out what the connection's job recorded, and says whether that is finished.
    pub(super) fn replay_job(&mut self, at: usize, scratch: &mut [u8]) -> bool {
        let Some(buffer) = self.slots[at].job.get() else { return true };
        let mut replies = core::mem::take(&mut self.buffers[buffer].ring);
        while let Some((mail, size)) = Mail::from_bytes(replies.as_slices().0) {
            // An order takes effect together with the reply before it, which may announce it.
            let takes_room =
                matches!(mail, Mail::Reply(_) | Mail::Broadcast(_)) || mail.addressee().is_some();
            if takes_room && !self.claim_room(at) {
                break;
            }
            self.schedule.blocks_wanted = 0;
            if self.replay(at, mail, scratch).is_err() {
                self.schedule.blocks_wanted = self.output.free_blocks() + 1;
                self.schedule.lacks = Some(Wait::Output);
                break;
            }
            replies.consume(size);
        }
        let finished = replies.is_empty();
        self.buffers[buffer].ring = replies;
        if finished {
            self.slots[at].job.set(Ref::NONE);
            self.buffers.release(buffer);
        }
        finished
    }
}
