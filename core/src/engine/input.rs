//! The steps of a run that are about input, apart from the frame hook itself.

use super::flow;
use super::parts::Parts;
use super::shutdown::Shutdown;
use crate::CloseReason;
use crate::conn::{Connection, Connections, Demand, InputMemory, Pending, Phase};
use crate::features::THREADS;
use crate::id::SlotId;
use crate::memory::{BufferId, Buffers, Claim};
use crate::wait::Wait;

/// A buffer with input for the frame hook, or `None` if there is too little for a frame.
#[inline]
pub(super) fn next(parts: &mut Parts<'_>, slot: SlotId) -> Result<Option<BufferId>, Wait> {
    let conn = &parts.conns[slot];
    if !conn.is_live() || conn.has_job() || conn.is_connecting() {
        return Err(Wait::Event);
    } else if !conn.receiver().may_have_frame() {
        return Ok(None);
    } else if flow::reply_window(parts, slot) == 0 {
        return Err(Wait::Event);
    } else if THREADS && parts.scheduler.wait_of(slot) == Some(Wait::Job) {
        return Err(Wait::Job);
    }
    let (framing, claim) = (conn.framing(), flow::claim(parts, slot));
    let Parts { conns, pages, buffers, budget, .. } = parts;
    conns[slot]
        .receiver_mut()
        .next_input(framing, &mut InputMemory { pages, buffers, budget, claim })
}

/// Ends the run of a live connection: finds a place for the input that is left, and decides whether
/// to read more. `blocked` is what stopped its hooks, unless they only need input. Returns what it
/// has to wait for.
#[inline]
pub(super) fn end_run(
    parts: &mut Parts<'_>,
    slot: SlotId,
    blocked: Option<Wait>,
    progressed: bool,
) -> Wait {
    let is_rationed = flow::receive_limit(parts, slot).is_some();
    let reading = blocked.is_none() && wants_input(parts, slot, is_rationed);
    if parts.conns[slot].has_pass() {
        let is_finishing = (reading && parts.conns[slot].receiver().len() > 0)
            || blocked == Some(Wait::LightMemory);
        if progressed || !is_finishing {
            return_pass(parts, slot);
        }
    }
    let depth = if is_rationed { 1 } else { parts.config.receive_depth };
    let receiver = parts.conns[slot].receiver_mut();
    receiver.set_demand(if reading { Demand::UpTo(depth) } else { Demand::None });
    if receiver.len() == 0 {
        return blocked.unwrap_or(Wait::Event);
    }

    let claim = flow::claim(parts, slot);
    let claim = Claim { has_pass: claim.has_pass && reading, ..claim };
    let Parts { conns, pages, buffers, budget, .. } = parts;
    let (framing, receiver) = (conns[slot].framing(), conns[slot].receiver_mut());
    match (
        receiver.store_leftover(framing, &mut InputMemory { pages, buffers, budget, claim }),
        blocked,
    ) {
        (Err(wait), _) if reading => {
            receiver.set_demand(Demand::None);
            wait
        }
        (Err(_), None | Some(Wait::Event)) => Wait::SpareMemory,
        _ => blocked.unwrap_or(Wait::Event),
    }
}

/// While memory is rationed, a relay reads only when its partner has taken everything.
#[inline]
fn wants_input(parts: &Parts<'_>, slot: SlotId, is_rationed: bool) -> bool {
    let conn = &parts.conns[slot];
    let is_held = is_rationed && conn.partner().is_some() && parts.conns.blocking_output(slot) > 0;
    conn.phase() == Phase::Open && !is_held && flow::reply_window(parts, slot) > 0
}

/// Ends the run of a connection that is closed to the handler.
pub(super) fn wind_down(parts: &mut Parts<'_>, slot: SlotId) {
    parts.conns[slot].wind_down(&mut parts.pages, &mut parts.buffers);
    if parts.conns[slot].has_pass() {
        return_pass(parts, slot);
    }
}

/// Whether a connection with no whole frame left takes no more input, and owes no hook a reply.
#[inline]
pub(super) fn is_drained(conn: &Connection<'_>) -> bool {
    matches!(conn.phase(), Phase::Draining { .. })
        && !conn.is_paused()
        && !conn.pending().has(Pending::Message)
}

/// Whether the peer of a drained connection ended its input in the middle of a frame.
pub(super) fn is_truncated(conn: &Connection<'_>) -> bool {
    matches!(conn.reason(), CloseReason::Eof) && conn.receiver().len() > 0
}

/// `Draining` → `Flushing`, once its output is written. One that is tied passes the end of its
/// input on, and stays until the other direction has ended too.
pub(super) fn on_drained(conns: &mut Connections<'_>, shutdown: &Shutdown, slot: SlotId) {
    let (conn, reason) = (&conns[slot], conns[slot].reason());
    let finished = match conn.partner() {
        Some(partner) => {
            if conns[partner].sender_mut().request_shutdown() {
                conns.schedule(partner);
            }
            conns[slot].has_ended_output()
        }
        None if shutdown.is_settling() && matches!(reason, CloseReason::Shutdown) => false,
        None => conn.is_flushed() && !conn.pending().has(Pending::Writable),
    };
    if finished {
        conns.close(slot, reason);
    }
}

/// The tag of an outbound connection whose open hook is about to run.
pub(super) fn take_tag(conn: &Connection<'_>, buffers: &mut Buffers<'_>) -> u64 {
    let buffer = conn.target().expect("it has not connected yet");
    let tag = buffers.content(buffer).first_chunk().map_or(0, |tag| u64::from_le_bytes(*tag));
    buffers.consume(buffer, size_of::<u64>());
    tag
}

fn return_pass(parts: &mut Parts<'_>, slot: SlotId) {
    let conn = &mut parts.conns[slot];
    if parts.budget.try_return_pass(&parts.pages, conn.receiver().stored() > 0) {
        conn.set_pass(false);
    }
}
