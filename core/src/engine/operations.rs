//! Starts a connection's operations, and applies their results.

use super::deadlines::Side;
use super::parts::Parts;
use super::{flow, shutdown, timeouts};
use crate::conn::{Phase, Step};
use crate::features::{GROUPS, OUTBOUND};
use crate::id::SlotId;
use crate::io::contract::{Backlog, Op};
use crate::pool::Block;
use crate::{CloseReason, IoError};

/// The operation for `step`, if it is one.
#[inline]
pub(super) fn start<'m>(parts: &mut Parts<'m>, slot: SlotId, step: Step) -> Option<Op<'m>> {
    let (conn, turn) = (parts.conns.id(slot), parts.conns.turn());
    let connection = &mut parts.conns[slot];
    Some(match step {
        Step::Send => {
            connection.sender_mut().start_send(turn);
            Op::Send(conn)
        }
        Step::Recv(landing) => {
            let limit = if landing.has_block() { receive_limit(parts, slot) } else { 0 };
            let (seq, into) =
                parts.conns[slot].receiver_mut().start(landing, limit, turn, &mut parts.buffers);
            Op::Recv { conn, seq, into }
        }
        Step::Connect if OUTBOUND => {
            Op::Connect { conn, target: connection.start_connect(&mut parts.buffers) }
        }
        Step::ShutdownWrite => {
            connection.sender_mut().start_shutdown();
            Op::ShutdownWrite(conn)
        }
        Step::Probe => {
            connection.start_probe();
            Op::Probe(conn)
        }
        Step::Cancel => {
            connection.start_cancel();
            Op::Cancel(conn)
        }
        Step::Close { reset } => Op::Close { conn, reset },
        Step::Connect | Step::NextTurn | Step::Rest => return None,
    })
}

/// The most that a connection's next receive should bring. Reading far past the end of a large
/// frame would keep its buffer busy for the next one too.
#[inline]
pub(super) fn receive_limit(parts: &Parts<'_>, slot: SlotId) -> usize {
    let (conn, block) = (&parts.conns[slot], parts.capacity.receive.size);
    // A receive may wait long, and many may end at once. So a quiet relay starts with a small one.
    let starts_slowly = conn.partner().is_some() && !conn.receiver().is_fast();
    let usual = if starts_slowly { block / 4 } else { block };
    let usual = usual.max(parts.capacity.own_buffer).max(conn.receiver().missing());
    flow::receive_limit(parts, slot).map_or(usual, |limit| limit.min(usual))
}

/// Says whether the receive may go on: only while we want input, and have the memory for any.
#[inline]
pub(super) fn on_part<'m>(
    parts: &mut Parts<'m>,
    slot: SlotId,
    block: Block<'m>,
    count: usize,
) -> bool {
    let keep = note_received(parts, slot, count);
    let receiver = parts.conns[slot].receiver_mut();
    receiver.on_part(block, count, keep, &mut parts.buffers);
    !keep || (receiver.is_reading() && flow::receive_limit(parts, slot).is_none())
}

#[inline]
pub(super) fn on_recv<'m>(
    parts: &mut Parts<'m>,
    slot: SlotId,
    (seq, block): (u16, Option<Block<'m>>),
    result: Result<usize, IoError>,
) {
    let keep = note_received(parts, slot, result.unwrap_or(0));
    // Nothing is lost from input that we no longer want.
    let result = if !keep && result == Err(IoError::Truncated) { Ok(0) } else { result };
    let receiver = parts.conns[slot].receiver_mut();
    receiver.on_recv(seq, block, result.ok(), keep, &mut parts.buffers);
    match result {
        Ok(_) if receiver.has_ended() => parts.conns.drain(slot, false),
        Ok(_) => {}
        Err(IoError::NoBuffer) if receiver.on_starved() => {}
        Err(error) => parts.conns.abort(slot, CloseReason::Io(error)),
    }
}

#[inline]
pub(super) fn on_sent(parts: &mut Parts<'_>, slot: SlotId, result: Result<usize, IoError>) {
    let Parts { conns, pages, buffers, budget, counters, .. } = parts;
    let count = result.unwrap_or(0);
    conns[slot].sender_mut().on_sent(count, pages, buffers);
    counters.record(|counters| counters.sent_bytes += count as u64);
    conns.update_full(slot, budget.queue_limit(pages));
    timeouts::on_sent(parts, slot, count);
    let conns = &mut parts.conns;
    if let Err(error) = result {
        conns.abort(slot, CloseReason::Io(error));
    } else if let Some(partner) = conns[slot].partner() {
        conns.schedule_run(partner);
    }
    update_lag(parts, slot, count);
}

pub(super) fn on_connect<'m>(
    parts: &mut Parts<'m>,
    slot: SlotId,
    target: Block<'m>,
    result: Result<(), IoError>,
) {
    parts.conns[slot].on_connect(target, &mut parts.buffers);
    match result {
        Ok(()) if parts.shutdown.is_closing() => shutdown::stop(slot, &mut parts.conns),
        Ok(()) => {}
        Err(error) => parts.conns.abort(slot, CloseReason::ConnectFailed(error)),
    }
}

pub(super) fn on_shutdown_write(parts: &mut Parts<'_>, slot: SlotId, result: Result<(), IoError>) {
    parts.conns[slot].sender_mut().on_shutdown();
    parts.deadlines.set(slot, Side::Write, None, parts.now);
    if let Err(error) = result {
        parts.conns.abort(slot, CloseReason::Io(error));
    }
}

pub(super) fn on_probe(parts: &mut Parts<'_>, slot: SlotId, backlog: Backlog) {
    update_lag(parts, slot, 0);
    parts.conns[slot].on_probe();
    // What has completed since the probe was issued may have changed which clocks run.
    timeouts::update(parts, slot);
    timeouts::on_probe(parts, slot, backlog);
    if GROUPS && parts.lags.should_reset(slot, parts.now, &parts.members, &parts.conns) {
        parts.conns.abort(slot, CloseReason::Lagging);
    }
}

/// Counts received bytes, and says whether they are wanted.
#[inline]
fn note_received(parts: &mut Parts<'_>, slot: SlotId, count: usize) -> bool {
    parts.counters.record(|counters| counters.received_bytes += count as u64);
    timeouts::on_received(slot, count, &mut parts.deadlines, parts.now);
    parts.conns[slot].phase() == Phase::Open
}

#[inline]
fn update_lag(parts: &mut Parts<'_>, slot: SlotId, read: usize) {
    if GROUPS && parts.lags.is_behind(slot) {
        let limits = flow::lag_limits(parts);
        parts.lags.update(slot, read, (limits, parts.now), &mut parts.members, &parts.conns);
    }
}
