//! Packs a connection's frames into a job, and carries out what comes back.
//!
//! A job's copy of the input, and then its commands, are charged to the budget.

use super::dispatch::{Caller, Dispatcher};
use super::flow;
use super::parts::Parts;
use super::timeouts;
use crate::cluster::{Command, Job, JobSpec};
use crate::conn::{JobState, Pending};
use crate::handler::Host;
use crate::id::SlotId;
use crate::memory::BufferKind;
use crate::wait::Wait;

/// A job for a connection that waits for one, if a job's buffer is free.
pub(super) fn start<'m, S>(
    parts: &mut Parts<'m>,
    slot: SlotId,
    session: &mut Option<S>,
) -> Option<Job<'m, S>> {
    let (cluster, room) = (parts.conns.cluster()?, flow::reply_window(parts, slot));
    let Parts { conns, pages, buffers, budget, capacity, config, scheduler, now, .. } = parts;
    let buffer = buffers.take(BufferKind::Job, 0)?;
    let (limits, decoder) = (capacity.job_limits(), *conns[slot].receiver_mut().decoder());
    let input_len = conns[slot].receiver().len().min(decoder.need() + limits.batch);
    let mut block = buffers.lend_spare(buffer, usize::MAX);
    conns[slot].receiver().peek(&mut block[..input_len], pages, buffers);
    conns[slot].set_job(JobState::Out);
    scheduler.set(slot, Wait::Event);
    budget.charge(0, input_len);
    let spec = JobSpec {
        conn: conns.id(slot),
        partner: conns[slot].partner().map(|partner| conns.id(partner)),
        framing: conns[slot].framing(),
        cluster,
        guard: config.guard,
        now: *now,
        limits,
        input_len,
        queued: conns[slot].queued(),
        // It was admitted when it joined the queue, so at least one frame runs.
        room: room.max(1),
    };
    Some(Job::new(session.take().expect("no other job is out"), spec, block, decoder))
}

/// Takes a job back, and returns its session.
pub(super) fn finish<'m, S>(parts: &mut Parts<'m>, slot: SlotId, job: Job<'m, S>) -> S {
    let (session, block, input_len, result) = job.into_parts();
    timeouts::on_frames(parts, slot, result.handled.frames);
    let Parts { conns, pages, buffers, budget, .. } = parts;
    let conn = &mut conns[slot];
    let buffer = buffers.restore(block, result.commands.end);
    buffers.consume(buffer, result.commands.start);
    budget.charge(input_len, result.commands.len());
    conn.set_job(JobState::Back(buffer, result.new_framing));
    if let Some(reason) = result.failure {
        conn.set_reason(reason);
        conn.pending_mut().insert(Pending::Error);
    }
    if conn.is_live() {
        *conn.receiver_mut().decoder() = result.decoder;
        conn.receiver_mut().consume(result.handled.bytes, pages, buffers);
    }
    session
}

/// Carries out what the connection's job recorded. `Ok` means that it has no job any more.
#[inline]
pub(super) fn replay(parts: &mut Parts<'_>, slot: SlotId, scratch: &mut [u8]) -> Result<(), Wait> {
    let (buffer, framing) = match parts.conns[slot].job() {
        JobState::None => return Ok(()),
        JobState::Out => return Err(Wait::Event),
        JobState::Back(buffer, framing) => (buffer, framing),
    };
    let (block, mut done) = (parts.buffers.lend_content(buffer), 0);
    let result = loop {
        let Some((command, size)) = Command::from_bytes(&block[done..]) else { break Ok(()) };
        // Any other command takes effect together with the reply before it, which may announce it.
        let takes_room = matches!(command, Command::Reply(_) | Command::Broadcast(_))
            || command.addressee().is_some();
        if takes_room
            && let Err(wait) = parts.budget.admit(&parts.pages, false, flow::claim(parts, slot))
        {
            break Err(wait);
        }
        let mut dispatcher = Dispatcher::new(parts, Some(slot), Caller::Job);
        match framing.filter(|_| command == Command::Reframe) {
            Some(framing) => dispatcher.set_framing(framing),
            None if dispatcher.execute_accepted(command, scratch).is_err() => {
                break Err(Wait::LightMemory);
            }
            None => {}
        }
        done += size;
    };
    parts.buffers.restore(block, 0);
    parts.buffers.consume(buffer, done);
    parts.budget.charge(done, 0);
    if result.is_ok() {
        parts.conns[slot].set_job(JobState::None);
        parts.buffers.release(buffer);
    }
    result
}
