//! Carries out commands, whether they come from a hook on this thread, a job or another thread.

use core::fmt;

use super::flow;
use super::parts::Parts;
use crate::cluster::{Broadcast, Command, Directory, Lag, accept};
use crate::conn::Pending;
use crate::features::{FAST_PATHS, GROUPS, OUTBOUND, THREADS, TIMERS};
use crate::framing::{Framing, encode, total_len};
use crate::group::Delivery;
use crate::guard::guarded;
use crate::handler::Host;
use crate::id::SlotId;
use crate::memory::{BufferKind, Source};
use crate::wait::Wait;
use crate::{CloseReason, ConnId, Error, Instant, Ring};

const NO_OUTBOUND: Error = Error::Unsupported("the `outbound` feature is off");

pub(super) struct Dispatcher<'a, 'm> {
    parts: &'a mut Parts<'m>,
    /// The connection whose hook or job gives the commands.
    slot: Option<SlotId>,
    caller: Caller,
}

/// Who gives the commands, which decides what may refuse them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caller {
    /// A hook that was promised nothing.
    Hook,
    /// A hook that was promised room for a largest reply.
    AdmittedHook,
    /// A sent hook that was promised one frame. It may well send until it is refused.
    SentHook,
    /// A frame hook: promised room for a largest reply, and paced by what it sends to others.
    FrameHook,
    /// A frame hook on a worker, which was told that its commands succeeded.
    Job,
    /// Another thread, which was told the same.
    Remote,
}

impl<'a, 'm> Dispatcher<'a, 'm> {
    #[inline]
    pub fn new(parts: &'a mut Parts<'m>, slot: Option<SlotId>, caller: Caller) -> Self {
        Self { parts, slot, caller }
    }

    /// Carries out a command that was accepted on another thread. A lack of memory is all that can
    /// refuse it, so whoever it fails for is closed with the reason.
    pub fn execute_accepted(
        &mut self,
        command: Command<'_>,
        scratch: &mut [u8],
    ) -> Result<(), Error> {
        let result = guarded(self.parts.config.guard, || self.execute(command, scratch));
        let conns = &mut self.parts.conns;
        match (result.unwrap_or(Err(Error::Unencodable("the framing panicked"))), command) {
            (Ok(()) | Err(Error::Closed), _) => {}
            (Err(error), Command::Join(_) | Command::SetTimer(..)) => conns
                .close(self.slot.expect("only a job records these"), CloseReason::Failed(error)),
            (Err(Error::Full), _) => return Err(Error::Full),
            (Err(error), _) => {
                if let Some(slot) = command.addressee().and_then(|to| conns.find(to)) {
                    conns.abort(slot, CloseReason::Failed(error));
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn execute(&mut self, command: Command<'_>, scratch: &mut [u8]) -> Result<(), Error> {
        let conns = &mut self.parts.conns;
        match command {
            _ if conns.cluster().is_some()
                && command.addressee().is_some_and(|to| to.engine() != conns.engine()) =>
            {
                self.forward(&command)?;
                self.pace(None);
            }
            Command::Send { to, payload } => {
                let slot = conns.find(to).ok_or(Error::Closed)?;
                let frame = encode(conns[slot].framing(), payload, scratch)?;
                self.send(slot, frame)?;
            }
            Command::Broadcast(broadcast) if GROUPS => self.broadcast(&broadcast, scratch)?,
            Command::Close(conn) => {
                conns.close(conns.find_live(conn).ok_or(Error::Closed)?, CloseReason::Closed)
            }
            Command::Abort(conn) => {
                let slot = conns.find(conn).filter(|&slot| !conns[slot].phase().is_over());
                conns.abort(slot.ok_or(Error::Closed)?, CloseReason::Aborted);
            }
            Command::Settled => self.parts.shutdown.on_settled(),
            Command::Broadcast(_) | Command::Message(_) | Command::Reframe => {}
            _ => self.execute_own(command)?,
        }
        // So that the hook's own counts of members agree with what it has just done.
        if let Command::Close(conn) | Command::Abort(conn) = command
            && let Some(slot) = self.parts.conns.find(conn)
        {
            clean_up(self.parts, slot);
        }
        Ok(())
    }

    /// Carries out a command for the caller's own connection.
    fn execute_own(&mut self, command: Command<'_>) -> Result<(), Error> {
        let slot = self.slot.ok_or(Error::Closed)?;
        let Parts { conns, timers, members, lags, counters, now, .. } = self.parts;
        match command {
            Command::Reply(frames) if THREADS && conns[slot].accepts_late_replies() => {
                self.fits(frames.len())
                    .then(|| self.push(slot, [frames, &[], &[]]))
                    .ok_or(Error::Full)?;
            }
            _ if !conns[slot].is_live() => return Err(Error::Closed),
            Command::Pause | Command::Resume => {
                let pause = command == Command::Pause;
                counters.record(|counters| {
                    counters.pauses += u64::from(pause && !conns[slot].is_paused())
                });
                conns[slot].set_paused(pause);
            }
            Command::SetTimer(token, delay) if TIMERS => timers.set(slot, token, *now + delay)?,
            Command::CancelTimer(token) if TIMERS => timers.cancel(slot, token),
            Command::Join(group) if GROUPS => members.join(slot, group, lags.of(slot), conns)?,
            Command::Leave(group) if GROUPS => members.leave(slot, group, lags.of(slot), conns),
            Command::SetTimer(..) => return Err(Error::Unsupported("the `timers` feature is off")),
            Command::Join(_) => return Err(Error::Unsupported("the `groups` feature is off")),
            _ => {}
        }
        Ok(())
    }

    /// Queues one frame for a connection of this engine.
    #[inline]
    fn send(&mut self, to: SlotId, frame: [&[u8]; 3]) -> Result<(), Error> {
        let (conn, size) = (&self.parts.conns[to], total_len(&frame));
        if !conn.accepts_sends() {
            Err(Error::Closed)
        } else if size > self.parts.capacity.max_wire {
            Err(Error::TooLarge)
        } else if self.is_accepted() {
            self.fits(size).then(|| self.push(to, frame)).ok_or(Error::Full)
        } else if self.fits(size) && self.allowance(to, size) > 0 {
            self.push(to, frame);
            Ok(())
        } else {
            self.parts.conns[to].pending_mut().insert(Pending::Writable);
            self.parts.conns.schedule_run(to);
            Err(Error::Full)
        }
    }

    /// How many more bytes a hook may start on for `to`, if the next frame takes `size`.
    #[inline]
    fn allowance(&self, to: SlotId, size: usize) -> usize {
        let Parts { conns, budget, pages, .. } = &*self.parts;
        let (conn, is_own) = (&conns[to], self.slot == Some(to));
        let queued = if is_own { conn.sender().queue().replies() } else { conn.queued() };
        let promised = self.caller != Caller::Hook
            && (is_own || conn.partner().is_some_and(|partner| Some(partner) == self.slot));
        let is_heavy = conn.sender().overdrew() && budget.is_heavy(size);
        let limit = match promised {
            true if is_own && self.caller == Caller::SentHook => budget.queue_limit(pages),
            true => budget.promised_limit(),
            false if is_heavy && budget.is_tight(pages) => 0,
            false => budget.queue_limit(pages),
        };
        limit.saturating_sub(queued)
    }

    /// Whether there are pages for a frame and for its segment.
    #[inline]
    fn fits(&self, size: usize) -> bool {
        self.parts.pages.needed_for(size) < self.parts.pages.free()
    }

    /// Queues a frame that [fits](Self::fits).
    #[inline]
    fn push(&mut self, to: SlotId, frame: [&[u8]; 3]) {
        let Parts { conns, pages, buffers, budget, .. } = self.parts;
        let source = if self.slot == Some(to) { Source::Reply } else { Source::Other };
        let has_pass = conns[to].has_pass();
        conns[to].sender_mut().push(frame, source, has_pass, pages, buffers, budget);
        conns.update_full(to, budget.queue_limit(pages));
        conns.schedule(to);
    }

    fn broadcast(&mut self, broadcast: &Broadcast<'_>, scratch: &mut [u8]) -> Result<(), Error> {
        let (command, accepted) = (Command::Broadcast(*broadcast), self.is_accepted());
        let forwarded = THREADS
            && self.caller != Caller::Remote
            && self.parts.conns.cluster().is_some_and(|all| all.engines() > 1);
        let (mut needed, carried) = self.delivery().measure(broadcast);
        let Parts { members, conns, pages, budget, .. } = &*self.parts;
        if !accepted {
            carried?;
            if self.caller != Caller::FrameHook
                && members.blocking_lag(broadcast.group, conns) == Some(Lag::OverLimit)
            {
                return Err(Error::Full);
            }
        }
        needed +=
            if forwarded { pages.needed_for(Command::HEADER + broadcast.payload.len()) } else { 0 };
        // With so many framings that no amount of reading would make room, waiting cannot help.
        let hopeless = accepted && needed > pages.reclaimable() && budget.can_deliver(pages);
        if needed > pages.free() && !hopeless {
            return Err(Error::Full);
        } else if forwarded {
            self.forward(&command)?;
        }
        let deliveries = self.delivery().deliver(broadcast, needed, scratch);
        self.parts.scheduler.note_fan_out(deliveries);
        self.pace(Some(broadcast.group));
        Ok(())
    }

    /// Puts a command in the outbox.
    fn forward(&mut self, command: &Command<'_>) -> Result<(), Error> {
        let accepted = self.is_accepted();
        let Parts { conns, outbox, pages, budget, capacity, .. } = self.parts;
        if let Some(cluster) = conns.cluster().filter(|_| !accepted) {
            accept(cluster, command, capacity.max_frame)?;
        }
        // The reserve is not for a sender that cannot be paced.
        let has_payload = !command.payload().is_empty();
        if self.caller == Caller::Hook && has_payload && outbox.is_long() && budget.is_tight(pages)
        {
            return Err(Error::Full);
        }
        outbox.push(command, pages, budget)
    }

    /// Has the sender's next frame wait, if what it has sent to others calls for that.
    fn pace(&mut self, group: Option<u64>) {
        let (Some(slot), Caller::FrameHook | Caller::Job) = (self.slot, self.caller) else {
            return;
        };
        let held_by = group
            .filter(|&group| self.parts.members.blocking_lag(group, &self.parts.conns).is_some());
        if let Some(group) = held_by {
            self.parts.lags.set_held_by(slot, group);
        }
        if held_by.is_some() || !flow::can_fan_out(self.parts) {
            self.parts.conns[slot].pending_mut().insert(Pending::Pacing);
        }
    }

    fn delivery(&mut self) -> Delivery<'_, 'm> {
        let limits = flow::lag_limits(self.parts);
        let Parts { members, lags, conns, pages, budget, config, now, .. } = self.parts;
        Delivery { members, lags, conns, pages, budget, limits, guard: config.guard, now: *now }
    }

    #[inline]
    fn is_accepted(&self) -> bool {
        matches!(self.caller, Caller::Job | Caller::Remote)
    }

    #[inline]
    fn own(&self) -> SlotId {
        self.slot.expect("only a connection's hook has a `Conn`")
    }
}

/// Takes a connection that has closed out of its groups, and cancels its timers.
pub(super) fn clean_up(parts: &mut Parts<'_>, slot: SlotId) {
    let Parts { conns, members, lags, timers, .. } = parts;
    if conns[slot].pending_mut().take(Pending::CleanUp) {
        if GROUPS {
            members.leave_all(slot, lags.of(slot), conns);
            lags.clear(slot);
        }
        if TIMERS {
            timers.cancel_all(slot);
        }
    }
}

impl<'m> Host<'m> for Dispatcher<'_, 'm> {
    fn now(&self) -> Instant {
        self.parts.now
    }

    fn directory(&self) -> &dyn Directory {
        self.parts.conns.cluster().map_or(self, |cluster| cluster)
    }

    fn admit_frames(&mut self) -> Result<usize, Wait> {
        let (slot, parts) = (self.own(), &mut *self.parts);
        let window = flow::reply_window(parts, slot);
        if window == 0 {
            return Err(Wait::Event);
        }
        flow::check_pacing(parts, slot)?;
        let spare = flow::admit_hook(parts, slot, parts.conns[slot].receiver().len())?;
        parts.conns[slot].pending_mut().take(Pending::Pacing);
        Ok(window.min((spare - 1) * parts.pages.size() + 1))
    }

    fn reply_room(&self) -> usize {
        let (slot, pages) = (self.own(), &self.parts.pages);
        match self.parts.conns[slot].accepts_sends() {
            true => self.allowance(slot, 0).min(pages.free().saturating_sub(1) * pages.size()),
            false => 0,
        }
    }

    fn push_replies(&mut self, frames: &[u8]) {
        if FAST_PATHS {
            self.push(self.own(), [frames, &[], &[]]);
        }
    }

    fn reply(&mut self, frame: [&[u8]; 3]) -> Result<(), Error> {
        self.send(self.own(), frame)
    }

    fn queued(&self) -> usize {
        self.parts.conns[self.own()].queued()
    }

    fn submit(&mut self, command: Command<'_>, scratch: &mut [u8]) -> Result<(), Error> {
        if command.payload().len() > self.parts.capacity.max_frame {
            return Err(Error::TooLarge);
        }
        self.execute(command, scratch)
    }

    fn set_framing(&mut self, framing: &'static dyn Framing) {
        let slot = self.own();
        let Parts { conns, members, lags, .. } = self.parts;
        conns[slot].set_framing(framing);
        if let Some(cluster) = conns.cluster() {
            cluster.note_framing(conns.id(slot), framing);
        }
        if GROUPS {
            members.on_reframed(slot, lags.of(slot), conns);
        }
    }

    fn partner(&self) -> Option<ConnId> {
        let conns = &self.parts.conns;
        conns[self.own()].partner().map(|partner| conns.id(partner))
    }

    fn tie(&mut self, partner: ConnId) -> Result<(), Error> {
        let slot = self.own();
        if OUTBOUND { self.parts.conns.tie(slot, partner) } else { Err(NO_OUTBOUND) }
    }

    /// The tag and the target wait in the new connection's own buffer until they are needed.
    fn connect(&mut self, target: &dyn fmt::Display, tag: u64) -> Result<ConnId, Error> {
        let Parts { conns, buffers, shutdown, config, counters, now, .. } = self.parts;
        if !OUTBOUND {
            return Err(NO_OUTBOUND);
        } else if shutdown.is_over(*now) {
            return Err(Error::Closed);
        }
        let buffer = buffers.take(BufferKind::Own, 0).ok_or(Error::Full)?;
        let mut block = buffers.lend_spare(buffer, usize::MAX);
        let len = guarded(config.guard, || {
            let mut text = Ring::new(&mut block);
            let fits = text.push(&tag.to_le_bytes()) == size_of::<u64>()
                && text.push_text(format_args!("{target}"));
            fits.then(|| text.len())
        });
        buffers.restore(block, len.flatten().unwrap_or(0));
        let framing = self.slot.map_or(config.framing, |slot| conns[slot].framing());
        let slot = len.flatten().ok_or(Error::Unsupported("the target is too long"));
        let slot = slot.and_then(|_| conns.dial(framing, buffer).ok_or(Error::Full));
        let slot = slot.inspect_err(|_| buffers.release(buffer))?;
        counters.record(|counters| counters.opened += 1);
        Ok(conns.id(slot))
    }
}

/// The directory of an engine that works alone.
impl Directory for Dispatcher<'_, '_> {
    fn connection_count(&self) -> usize {
        self.parts.conns.live()
    }

    fn next_connection(&self, after: Option<ConnId>) -> Option<ConnId> {
        let conns = &self.parts.conns;
        let mut later =
            (after.map_or(0, |conn| conn.slot() + 1)..conns.usage().peak).map(SlotId::new);
        later.find(|&slot| conns[slot].is_live()).map(|slot| conns.id(slot))
    }

    fn group_len(&self, group: u64) -> usize {
        if GROUPS { self.parts.members.stats(group, &self.parts.conns).members() } else { 0 }
    }
}
