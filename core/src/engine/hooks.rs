//! One connection's *run*: each of its hooks that can be called now, in order.

use super::dispatch::{Caller, Dispatcher, clean_up};
use super::messages::Messages;
use super::parts::Parts;
use super::{flow, input, jobs, timeouts};
use crate::conn::{Pending, Step};
use crate::features::{OUTBOUND, THREADS, TIMERS};
use crate::guard::guarded;
use crate::handler::{Handled, Replies, Route, Stop, run_frames};
use crate::id::SlotId;
use crate::memory::BufferId;
use crate::wait::Wait;
use crate::{CloseReason, Conn, Context, Error, Handler, Opened, Origin};

/// The handler, and all that has its types.
pub(super) struct Hooks<'m, H: Handler<M>, M> {
    handler: &'m H,
    sessions: &'m mut [Option<H::Session>],
    messages: Messages<'m, M>,
    scratch: &'m mut [u8],
}

impl<'m, H: Handler<M>, M> Hooks<'m, H, M> {
    pub fn new(
        handler: &'m H,
        sessions: &'m mut [Option<H::Session>],
        messages: Messages<'m, M>,
        scratch: &'m mut [u8],
    ) -> Self {
        Self { handler, sessions, messages, scratch }
    }

    pub fn session(&mut self, slot: SlotId) -> &mut Option<H::Session> {
        &mut self.sessions[slot]
    }

    pub fn messages(&self) -> &Messages<'m, M> {
        &self.messages
    }

    /// The working memory, which holds nothing between two calls.
    pub fn scratch(&mut self) -> &mut [u8] {
        self.scratch
    }

    /// Runs every hook that can run now. The connection then waits for whatever stopped it first.
    #[inline]
    pub fn run(&mut self, parts: &mut Parts<'m>, slot: SlotId) {
        parts.conns[slot].pending_mut().take(Pending::Run);
        let events = self.run_events(parts, slot);
        let (stop, progressed) = self.run_input(parts, slot);
        if let Stop::Failed(reason) = stop {
            self.fail(parts, slot, reason);
        } else if matches!(stop, Stop::NeedsInput) && input::is_drained(&parts.conns[slot]) {
            match input::is_truncated(&parts.conns[slot]) {
                true => self.fail(parts, slot, CloseReason::Truncated),
                false => input::on_drained(&mut parts.conns, &parts.shutdown, slot),
            }
        }
        let blocked = match (events, stop) {
            (Err(wait), _) | (Ok(()), Stop::Blocked(wait)) => Some(wait),
            (Ok(()), _) => None,
        };
        let wait = if parts.conns[slot].is_live() {
            input::end_run(parts, slot, blocked, progressed)
        } else {
            clean_up(parts, slot);
            input::wind_down(parts, slot);
            events.err().filter(|_| parts.conns[slot].has_job()).unwrap_or(Wait::Event)
        };
        let Parts { conns, buffers, scheduler, counters, .. } = parts;
        if scheduler.set(slot, wait) && matches!(wait, Wait::LightMemory | Wait::HeavyMemory) {
            counters.record(|counters| counters.memory_waits += 1);
        }
        if !conns.is_scheduled(slot) {
            match conns[slot].next_step(conns.turn(), buffers) {
                Step::Rest => timeouts::update(parts, slot),
                _ => conns.schedule(slot),
            }
        }
    }

    pub fn open(&mut self, parts: &mut Parts<'m>, slot: SlotId, opened: &Opened) {
        self.sessions[slot] = guarded(parts.config.guard, H::Session::default);
        if self.sessions[slot].is_none() {
            return parts.conns.abort(slot, CloseReason::Panicked);
        }
        self.call(parts, slot, Caller::Hook, |handler, conn, session| {
            handler.open(conn, session, opened)
        });
    }

    /// Runs the message hook now, or else keeps the message for a later run if there is room.
    pub fn post(&mut self, parts: &mut Parts<'m>, slot: SlotId, message: M) -> Result<(), M> {
        if !parts.conns[slot].defers_messages() && parts.budget.can_deliver(&parts.pages) {
            self.message(parts, slot, message);
        } else if THREADS {
            self.messages.push(slot, message)?;
            parts.conns[slot].pending_mut().insert(Pending::Message);
        } else {
            return Err(message);
        }
        parts.conns.schedule_run(slot);
        Ok(())
    }

    pub fn tick(&mut self, parts: &mut Parts<'m>) {
        let (guard, framing, max_frame) =
            (parts.config.guard, parts.config.framing, parts.capacity.max_frame);
        let mut host = Dispatcher::new(parts, None, Caller::Hook);
        let mut server = Context::new(Replies::new(&mut host, framing, self.scratch, max_frame));
        if guarded(guard, || self.handler.tick(&mut server)).is_none() {
            parts.counters.record(|counters| counters.panics += 1);
        }
    }

    pub fn close(&mut self, parts: &mut Parts<'m>, slot: SlotId) {
        let reason = parts.conns[slot].reason();
        parts.conns.start_close(slot);
        parts.counters.record(|counters| counters.closed[reason.kind()] += 1);
        while THREADS && let Some(message) = self.messages.pop(slot) {
            guarded(parts.config.guard, || drop(message));
        }
        if let Some(session) = self.sessions[slot].take() {
            let handler = self.handler;
            with_conn(parts, slot, Caller::Hook, self.scratch, |conn| {
                handler.close(conn, session, reason)
            });
        }
    }

    /// The hooks that are not about input.
    #[inline]
    fn run_events(&mut self, parts: &mut Parts<'m>, slot: SlotId) -> Result<(), Wait> {
        use Pending::{Close, Connected, Error, Message, Open, Timer};
        let conn = &parts.conns[slot];
        if conn.has_job()
            || conn.pending().has_any(&[Open, Error, Connected, Timer, Message, Close])
        {
            self.run_rare_events(parts, slot)?;
        }
        let conn = &parts.conns[slot];
        let promised = conn.pending().has(Pending::Writable);
        if (promised || conn.sender().has_unreported())
            && conn.is_live()
            && conn.queued() < parts.budget.watermark(&parts.pages)
        {
            let caller = if promised {
                flow::admit_hook(parts, slot, 0).map(|_| Caller::SentHook)?
            } else {
                Caller::Hook
            };
            parts.conns[slot].pending_mut().take(Pending::Writable);
            let bytes = parts.conns[slot].sender_mut().take_unreported();
            self.call(parts, slot, caller, |handler, conn, session| {
                handler.sent(conn, session, bytes)
            });
        }
        Ok(())
    }

    #[inline(never)]
    fn run_rare_events(&mut self, parts: &mut Parts<'m>, slot: SlotId) -> Result<(), Wait> {
        let take = |parts: &mut Parts<'m>, item| {
            parts.conns[slot].pending_mut().take(item) && parts.conns[slot].is_live()
        };
        if OUTBOUND && parts.conns[slot].pending_mut().take(Pending::Open) {
            let origin = Origin::Outbound(input::take_tag(&parts.conns[slot], &mut parts.buffers));
            self.open(parts, slot, &Opened { origin, ..Opened::default() });
        }
        jobs::replay(parts, slot, self.scratch)?;
        if THREADS && take(parts, Pending::Error) {
            self.fail(parts, slot, parts.conns[slot].reason());
        }
        if OUTBOUND && take(parts, Pending::Connected) {
            self.call(parts, slot, Caller::Hook, |handler, conn, session| {
                handler.connected(conn, session)
            });
        }
        if TIMERS && take(parts, Pending::Timer) {
            while parts.conns[slot].is_live()
                && let Some(token) = parts.timers.take_fired(slot)
            {
                self.call(parts, slot, Caller::Hook, |handler, conn, session| {
                    handler.timer(conn, session, token)
                });
            }
        }
        while THREADS && parts.conns[slot].is_live() && self.messages.has_any(slot) {
            parts.budget.admit(&parts.pages, false, flow::claim(parts, slot))?;
            let message = self.messages.pop(slot).expect("it has one");
            self.message(parts, slot, message);
        }
        take(parts, Pending::Message);
        if THREADS && take(parts, Pending::Close) {
            parts.conns.close(slot, CloseReason::Closed);
        }
        Ok(())
    }

    fn message(&mut self, parts: &mut Parts<'m>, slot: SlotId, message: M) {
        self.call(parts, slot, Caller::AdmittedHook, |handler, conn, session| {
            handler.message(conn, session, message)
        });
    }

    /// Hands the input to the frame hook, as far as it can go. Says too whether any was handled.
    #[inline]
    fn run_input(&mut self, parts: &mut Parts<'m>, slot: SlotId) -> (Stop, bool) {
        let mut progressed = false;
        loop {
            let stop = match input::next(parts, slot) {
                Ok(Some(buffer)) => {
                    let (handled, stop) = self.run_frames(parts, slot, buffer);
                    progressed |= handled.bytes > 0;
                    match stop {
                        Stop::NeedsInput => continue,
                        stop => stop,
                    }
                }
                Ok(None) => Stop::NeedsInput,
                Err(wait) => Stop::Blocked(wait),
            };
            return (stop, progressed);
        }
    }

    #[inline]
    fn run_frames(
        &mut self,
        parts: &mut Parts<'m>,
        slot: SlotId,
        buffer: BufferId,
    ) -> (Handled, Stop) {
        let route = if THREADS && parts.capacity.jobs > 0 { Route::Inline } else { Route::All };
        let mut decoder = *parts.conns[slot].receiver_mut().decoder();
        let mut block = parts.buffers.expose(buffer);
        let (handler, session) =
            (self.handler, self.sessions[slot].as_mut().expect("it has no job"));
        let outcome = with_conn(parts, slot, Caller::FrameHook, self.scratch, |conn| {
            run_frames((handler, route), conn, session, &mut decoder, &mut block, || false)
        });
        let (handled, stop) =
            outcome.unwrap_or((Handled::default(), Stop::Failed(CloseReason::Panicked)));

        let Parts { conns, pages, buffers, capacity, .. } = parts;
        buffers.restore(block, 0);
        let too_large = decoder.need() > capacity.max_wire && !matches!(stop, Stop::Failed(_));
        let receiver = conns[slot].receiver_mut();
        // An assignment would link `memmove` into firmware.
        core::mem::swap(receiver.decoder(), &mut decoder);
        receiver.finish_input(buffer, handled.bytes, pages, buffers);
        timeouts::on_frames(parts, slot, handled.frames);
        (handled, if too_large { Stop::Failed(CloseReason::FrameTooLarge) } else { stop })
    }

    /// Runs a hook, and closes the connection if it fails.
    #[inline]
    fn call(
        &mut self,
        parts: &mut Parts<'m>,
        slot: SlotId,
        caller: Caller,
        hook: impl FnOnce(&H, &mut Conn, &mut H::Session) -> Result<(), Error>,
    ) {
        let (handler, Some(session)) = (self.handler, &mut self.sessions[slot]) else { return };
        match with_conn(parts, slot, caller, self.scratch, |conn| hook(handler, conn, session)) {
            Some(Ok(())) => {}
            Some(Err(error)) => self.fail(parts, slot, CloseReason::Failed(error)),
            None => self.fail(parts, slot, CloseReason::Panicked),
        }
    }

    #[cold]
    fn fail(&mut self, parts: &mut Parts<'m>, slot: SlotId, reason: CloseReason) {
        if let (true, Some(session)) = (parts.conns[slot].is_live(), &mut self.sessions[slot]) {
            // Set first, so that it stands even if the hook closes the connection itself.
            parts.conns[slot].set_reason(reason);
            with_conn(parts, slot, Caller::Hook, self.scratch, |conn| {
                self.handler.error(conn, session, reason)
            });
            parts.conns.close(slot, reason);
        }
    }
}

/// What `hook` returns, or `None` if it panicked.
#[inline(always)]
fn with_conn<R>(
    parts: &mut Parts<'_>,
    slot: SlotId,
    caller: Caller,
    scratch: &mut [u8],
    hook: impl FnOnce(&mut Conn) -> R,
) -> Option<R> {
    let (id, framing) = (parts.conns.id(slot), parts.conns[slot].framing());
    let (guard, max_frame) = (parts.config.guard, parts.capacity.max_frame);
    let mut host = Dispatcher::new(parts, Some(slot), caller);
    let mut conn = Conn::new(id, Replies::new(&mut host, framing, scratch, max_frame));
    let result = guarded(guard, || hook(&mut conn));
    conn.replies().flush();
    parts.counters.record(|counters| counters.panics += u64::from(result.is_none()));
    result
}
