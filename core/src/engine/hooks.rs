//! When each of the handler's hooks runs.

use super::Engine;
use super::config::guarded;
use super::slot::{Course, Phase, Step, Wait};
use crate::features::{FAST_PATHS, THREADS, TIMERS};
use crate::handler::feed::{Fed, Route, Stop, feed};
use crate::handler::{Scratch, Side};
use crate::{CloseReason, Conn, ConnId, Context, Error, Handler, Opened, Origin};

impl<'m, H: Handler<M>, M> Engine<'m, H, M> {
    /// Runs every hook of one connection that can run now.
    #[inline]
    pub(super) fn drive(&mut self, at: usize) {
        self.core.schedule.lacks = None;
        let slot = &mut self.core.slots[at];
        slot.dirty = false;
        if *slot.owes_open {
            let origin = Origin::Outbound(self.core.take_tag(at));
            self.run_open(at, &Opened { origin, ..Opened::default() });
        }
        let slot = &self.core.slots[at];
        let home = slot.job.is_none() || (!*slot.job_out && self.core.replay_job(at, self.scratch));
        if home && self.core.slots[at].phase.is_live() {
            self.run_events(at);
        }
        if self.core.slots[at].phase.is_live() && !self.core.slots[at].is_connecting() {
            self.run_frames(at);
        }
        let slot = &self.core.slots[at];
        let lacks =
            self.core.schedule.lacks.filter(|_| slot.phase.is_live() || !slot.job.is_none());
        self.core.set_wait(at, lacks);
        if !(FAST_PATHS && self.core.only_listens(at)) {
            self.core.wake(at);
        }
    }

    pub(super) fn run_open(&mut self, at: usize, opened: &Opened) {
        self.core.slots[at].owes_open.set(false);
        self.sessions[at] = guarded(self.core.config.guard, H::Session::default);
        if self.sessions[at].is_none() {
            return self.core.abort(at, CloseReason::Panicked);
        }
        self.run(at, |handler, conn, session| handler.open(conn, session, opened));
    }

    pub(super) fn run_close(&mut self, at: usize) {
        let (slot, guard) = (&mut self.core.slots[at], self.core.config.guard);
        slot.phase = Phase::Closed;
        let reason = slot.reason();
        self.core.counters.update(|counters| counters.closed[reason.kind()] += 1);
        while THREADS && let Some(message) = self.letters.pop(at) {
            guarded(guard, || drop(message));
            self.core.schedule.retry_mail();
        }
        if let Some(session) = self.sessions[at].take() {
            let (id, framing) = (self.core.id(at), self.core.slots[at].framing);
            let scratch = Scratch::new(self.scratch, self.core.capacity.max_frame);
            let mut conn = Conn(Context::new(Side::Engine(&mut self.core), id, framing, scratch));
            guarded(guard, || self.handler.close(&mut conn, session, reason));
        }
    }

    pub(super) fn run_tick(&mut self) {
        let (guard, framing) = (self.core.config.guard, self.core.config.framing);
        let scratch = Scratch::new(self.scratch, self.core.capacity.max_frame);
        let mut server = Context::new(Side::Engine(&mut self.core), ConnId::NONE, framing, scratch);
        guarded(guard, || self.handler.tick(&mut server));
    }

    pub(super) fn run_message(&mut self, at: usize, message: M) {
        self.run(at, |handler, conn, session| handler.message(conn, session, message));
    }

    /// The hooks that are not about input.
    #[inline]
    fn run_events(&mut self, at: usize) {
        let slot = &self.core.slots[at];
        if *slot.owes_error || *slot.connect == Step::Done || *slot.owes_timer || *slot.owes_message
        {
            self.run_rare_events(at);
        }
        let slot = &self.core.slots[at];
        if (slot.unreported > 0 || slot.wants_room)
            && slot.phase.is_live()
            && slot.queue.len() < self.core.watermark()
            && (!slot.wants_room || self.core.claim_room(at))
        {
            let slot = &mut self.core.slots[at];
            let bytes = core::mem::take(&mut slot.unreported) as usize;
            slot.wants_room = false;
            self.run(at, |handler, conn, session| handler.sent(conn, session, bytes));
        }
    }

    fn run_rare_events(&mut self, at: usize) {
        let slot = &mut self.core.slots[at];
        if slot.owes_error.replace(false) {
            let reason = slot.reason();
            return self.fail(at, reason);
        }
        if *slot.connect == Step::Done {
            slot.connect.set(Step::Idle);
            self.run(at, |handler, conn, session| handler.connected(conn, session));
        }
        // Closing cancels the timers, so this stops when a hook closes.
        while TIMERS && let Some(token) = self.core.timers.take_fired(at) {
            self.run(at, |handler, conn, session| handler.timer(conn, session, token));
        }
        while THREADS
            && self.core.slots[at].phase.is_live()
            && self.letters.has_any(at)
            && self.core.claim_room(at)
            && let Some(message) = self.letters.pop(at)
        {
            self.run_message(at, message);
        }
        let slot = &mut self.core.slots[at];
        slot.owes_timer.set(false);
        slot.owes_message.set(THREADS && self.letters.has_any(at));
        if *slot.owes_close && !*slot.owes_message {
            self.core.close(at, CloseReason::Closed);
        }
    }

    /// Hands the input to the frame hook, as far as it can go, and finds a place for the rest.
    #[inline]
    fn run_frames(&mut self, at: usize) {
        let slot = &mut self.core.slots[at];
        if FAST_PATHS && slot.phase == Phase::Open && slot.ring.is_none() && slot.parked.is_none() {
            slot.hungry = true;
            return;
        }
        let waits_for_output = self.core.schedule.lacks;
        self.core.absorb(at);
        let slot = &self.core.slots[at];
        if slot.job.is_none() && !slot.ring_is_out() {
            loop {
                self.feed_ring(at);
                let slot = &self.core.slots[at];
                if !slot.phase.is_live() {
                    return;
                }
                let full =
                    slot.ring.get().is_some_and(|ring| self.core.buffers[ring].ring.free() == 0);
                let more = slot.phase == Phase::Open || self.core.next_parked(at).is_some();
                if slot.hungry && full && more && !self.core.grow_ring(at) || !self.core.absorb(at)
                {
                    break;
                }
            }
        }
        // Only one queue can be joined, and whatever else it needs is found again after this one.
        self.core.schedule.lacks = waits_for_output.or(self.core.schedule.lacks);
        self.core.shrink_ring(at);

        let slot = &self.core.slots[at];
        if slot.phase == Phase::Draining
            && slot.hungry
            && !slot.paused
            && !*slot.owes_message
            && slot.job.is_none()
            && self.core.next_parked(at).is_none()
        {
            if slot.reason() == CloseReason::Eof && self.core.buffered(at) > 0 {
                self.fail(at, CloseReason::Truncated);
            } else {
                self.core.on_drained(at);
            }
        }
    }

    #[inline]
    fn feed_ring(&mut self, at: usize) {
        let slot = &mut self.core.slots[at];
        slot.hungry = true;
        let (Some(buffer), Some(&mut mut decoder)) = (slot.ring.get(), slot.decoder()) else {
            return;
        };
        let mut ring = core::mem::take(&mut self.core.buffers[buffer].ring);
        self.core.allow_forwarding(buffer, &ring);
        let route = if THREADS && self.core.capacity.jobs > 0 { Route::Inline } else { Route::All };
        let mut stop = Stop::Hungry;
        while matches!(stop, Stop::Hungry) && ring.len() >= (decoder.need as usize).max(1) {
            if decoder.need as usize > ring.front_mut().len() {
                ring.make_contiguous();
            }
            let (mut fed, input) = (Fed::default(), ring.front_mut());
            let outcome = self.with_conn(at, |handler, conn, session| {
                feed(handler, conn, session, &mut decoder, input, route, &mut fed, || false)
            });
            stop = outcome.unwrap_or(Stop::Failed(CloseReason::Panicked));
            ring.consume(fed.consumed);
            self.core.note_frames(at, fed.frames);
        }
        // Assignments here would link `memmove`, which is large on a microcontroller.
        core::mem::swap(&mut self.core.buffers[buffer].ring, &mut ring);
        self.core.end_forwarding(at);
        let slot = &mut self.core.slots[at];
        slot.hungry = matches!(stop, Stop::Hungry);
        let need = decoder.need as usize;
        if let Some(own) = slot.decoder() {
            core::mem::swap(own, &mut decoder);
        }
        match stop {
            Stop::Hungry | Stop::Elsewhere if need > self.core.capacity.max_wire => {
                self.fail(at, CloseReason::FrameTooLarge);
            }
            Stop::Elsewhere => self.core.schedule.lacks = Some(Wait::Job),
            Stop::Failed(reason) => self.fail(at, reason),
            Stop::Hungry | Stop::Blocked => {}
        }
    }

    /// Runs a hook, and closes the connection if it fails.
    #[inline]
    fn run(
        &mut self,
        at: usize,
        hook: impl FnOnce(&H, &mut Conn, &mut H::Session) -> Result<(), Error>,
    ) {
        match self.with_conn(at, hook) {
            Some(Ok(())) => {}
            Some(Err(error)) => self.fail(at, CloseReason::Failed(error)),
            None => self.fail(at, CloseReason::Panicked),
        }
    }

    #[cold]
    fn fail(&mut self, at: usize, reason: CloseReason) {
        if self.core.slots[at].phase.is_live() {
            // Set first, so that it stands even if the hook closes the connection itself.
            self.core.slots[at].course = Course::Closing(reason);
            self.with_conn(at, |handler, conn, session| handler.error(conn, session, reason));
            self.core.close(at, reason);
        }
    }

    /// What `hook` returns, or `None` if it panicked.
    #[inline(always)]
    fn with_conn<R>(
        &mut self,
        at: usize,
        hook: impl FnOnce(&H, &mut Conn, &mut H::Session) -> R,
    ) -> Option<R> {
        let (id, framing, guard) =
            (self.core.id(at), self.core.slots[at].framing, self.core.config.guard);
        let session = self.sessions[at].as_mut()?;
        let scratch = Scratch::new(self.scratch, self.core.capacity.max_frame);
        let mut conn = Conn(Context::new(Side::Engine(&mut self.core), id, framing, scratch));
        let result = guarded(guard, || hook(self.handler, &mut conn, session));
        conn.flush();
        if conn.reframed
            && let Some(decoder) = self.core.slots[at].decoder()
        {
            decoder.reset();
        }
        result
    }
}
