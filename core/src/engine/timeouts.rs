//! Which clocks run for a connection, and what happens when one runs out.
//!
//! A clock runs only while it is the peer that we wait for. When it runs out, the transport is
//! probed first, because its buffers can hide a slow peer's progress for a long time.

use core::time::Duration;

use super::deadlines::{Deadlines, Side, Timeout};
use super::parts::Parts;
use crate::conn::{Connection, Connections, Phase};
use crate::features::OUTBOUND;
use crate::id::SlotId;
use crate::io::contract::{Backlog, PROGRESS};
use crate::{CloseReason, Instant, IoError};

/// A stopping server does not wait long for peers that have all their replies but stay connected.
pub(super) const LINGER_WHEN_STOPPING: Duration = Duration::from_millis(100);

/// Sets the clocks of a connection that has done all that it can.
pub(super) fn update(parts: &mut Parts<'_>, slot: SlotId) {
    let (conn, deadlines, now) = (&parts.conns[slot], &mut parts.deadlines, parts.now);
    let (receiver, current) = (conn.receiver(), deadlines.kind(slot, Side::Write));
    let read = match conn.phase() {
        Phase::Releasing { .. } | Phase::Closed => None,
        _ if conn.is_connecting() => Some(Timeout::Connect),
        Phase::Lingering => Some(Timeout::Linger),
        Phase::Open if receiver.is_reading() && receiver.len() > 0 => Some(Timeout::Frame),
        Phase::Open if receiver.is_reading() && conn.queued() == 0 => {
            parts.config.idle_timeout.map(|_| Timeout::Idle)
        }
        Phase::Open | Phase::Draining { .. } | Phase::Flushing => None,
    };
    let write = match current {
        _ if conn.phase() == Phase::Lingering => current,
        _ if !conn.sender().is_busy() || conn.phase().is_over() || conn.is_connecting() => None,
        None | Some(Timeout::Send) => Some(Timeout::Send),
        Some(_) => Some(write_timeout(conn)),
    };
    deadlines.set(slot, Side::Read, read, now);
    deadlines.set(slot, Side::Write, write, now);
}

pub(super) fn on_received(slot: SlotId, count: usize, deadlines: &mut Deadlines<'_>, now: Instant) {
    deadlines.note_progress(slot, Side::Read, count, now);
    if deadlines.kind(slot, Side::Write) == Some(Timeout::RelayWrite) {
        deadlines.note_progress(slot, Side::Write, count, now);
    }
}

pub(super) fn on_sent(parts: &mut Parts<'_>, slot: SlotId, count: usize) {
    let (conn, deadlines, now) = (&parts.conns[slot], &mut parts.deadlines, parts.now);
    if deadlines.kind(slot, Side::Read) == Some(Timeout::Idle) {
        deadlines.note_progress(slot, Side::Read, count, now);
    }
    match count >= PROGRESS || !conn.sender().is_busy() {
        true => deadlines.set(slot, Side::Write, None, now),
        false => deadlines.note_progress(slot, Side::Write, count, now),
    }
}

/// A finished frame is progress, however short it is.
pub(super) fn on_frames(parts: &mut Parts<'_>, slot: SlotId, frames: usize) {
    parts.counters.record(|counters| counters.frames += frames as u64);
    parts.deadlines.note_progress(slot, Side::Read, frames.min(1) * PROGRESS, parts.now);
}

/// Acts on the clocks that have run out.
pub(super) fn expire(conns: &mut Connections<'_>, deadlines: &mut Deadlines<'_>, now: Instant) {
    while let Some((slot, kind)) = deadlines.pop_expired(now) {
        match kind {
            Timeout::Connect => conns.abort(slot, CloseReason::ConnectFailed(IoError::TimedOut)),
            _ => conns.request_probe(slot),
        }
    }
}

/// Counts what a probe found as progress, and closes the connection if a clock is still out.
pub(super) fn on_probe(parts: &mut Parts<'_>, slot: SlotId, backlog: Backlog) {
    let (conns, deadlines, now) = (&mut parts.conns, &mut parts.deadlines, parts.now);
    let acked = conns[slot].sender_mut().on_probe(backlog.unacked);
    deadlines.note_progress(slot, Side::Write, acked, now);
    // Its bytes are here. It is we who are late.
    deadlines.note_progress(slot, Side::Read, if backlog.unread > 0 { PROGRESS } else { 0 }, now);

    let (read, write) = (deadlines.expired(slot, Side::Read), deadlines.expired(slot, Side::Write));
    if conns[slot].phase() == Phase::Lingering && backlog.unacked == 0 && read.or(write).is_some() {
        return conns.stop_lingering(slot);
    }
    match write {
        Some(Timeout::Send) => {
            deadlines.set(slot, Side::Write, Some(write_timeout(&conns[slot])), now)
        }
        Some(Timeout::Write) => conns.abort(slot, CloseReason::StalledWrite),
        Some(Timeout::RelayWrite) => conns.abort(slot, CloseReason::Idle),
        _ => {}
    }
    match read {
        Some(Timeout::Idle) => conns.close(slot, CloseReason::Idle),
        Some(Timeout::Frame) => conns.abort(slot, CloseReason::StalledFrame),
        Some(Timeout::Linger) => {
            deadlines.restart(slot, Side::Read, read, now);
            deadlines.set(slot, Side::Write, Some(Timeout::Write), now);
        }
        _ => {}
    }
}

fn write_timeout(conn: &Connection<'_>) -> Timeout {
    // Only a relay can still have output when the end of both inputs has closed it.
    let is_relays_tail = conn.phase() == Phase::Flushing
        && conn.queued() > 0
        && matches!(conn.reason(), CloseReason::Eof);
    let is_relay = conn.partner().is_some() || (OUTBOUND && is_relays_tail);
    if is_relay { Timeout::RelayWrite } else { Timeout::Write }
}
