//! Flow control: what the state of the budget means for one connection.

use super::parts::Parts;
use crate::conn::Pending;
use crate::features::{BUFFER_POOLS, GROUPS};
use crate::group::LagLimits;
use crate::id::SlotId;
use crate::memory::Claim;
use crate::wait::Wait;

pub(super) fn claim(parts: &Parts<'_>, slot: SlotId) -> Claim {
    parts.scheduler.claim(slot, parts.conns[slot].has_pass())
}

/// How many more bytes of replies its frames may start on. It is 0 while it is paused, or while its
/// peer or its partner's has to read first.
pub(super) fn reply_window(parts: &Parts<'_>, slot: SlotId) -> usize {
    let conn = &parts.conns[slot];
    if !conn.is_live() || conn.is_paused() {
        return 0;
    }
    parts.budget.watermark(&parts.pages).saturating_sub(parts.conns.blocking_output(slot))
}

/// Lets a hook run that may send a largest frame. Returns the pages that are spare beyond that.
pub(super) fn admit_hook(parts: &Parts<'_>, slot: SlotId, input_len: usize) -> Result<usize, Wait> {
    let heavy = parts.budget.is_heavy(input_len) || parts.conns[slot].sender().overdrew();
    parts.budget.admit(&parts.pages, heavy, claim(parts, slot))
}

/// Whether a connection that has sent to others may handle another frame.
pub(super) fn check_pacing(parts: &Parts<'_>, slot: SlotId) -> Result<(), Wait> {
    if !parts.conns[slot].pending().has(Pending::Pacing) {
        Ok(())
    } else if GROUPS
        && parts
            .lags
            .held_by(slot)
            .is_some_and(|group| parts.members.blocking_lag(group, &parts.conns).is_some())
    {
        Err(Wait::Group)
    } else if can_fan_out(parts) && parts.scheduler.is_first(slot, Wait::FanOut) {
        Ok(())
    } else {
        Err(Wait::FanOut)
    }
}

pub(super) fn can_fan_out(parts: &Parts<'_>) -> bool {
    parts.scheduler.has_fan_out_left() && !parts.outbox.is_long()
}

/// The most that its next receive should bring, if memory is full enough for that to matter. A
/// connection's own buffer is small enough as it is.
pub(super) fn receive_limit(parts: &Parts<'_>, slot: SlotId) -> Option<usize> {
    if !BUFFER_POOLS {
        return None;
    }
    let (conn, budget) = (&parts.conns[slot], &parts.budget);
    let share = budget.receive_limit(&parts.pages, parts.conns.live(), conn.partner().is_some())?;
    let may_grow = conn.has_pass() || !budget.is_tight(&parts.pages);
    conn.is_live().then(|| if may_grow { share.max(conn.receiver().missing()) } else { share })
}

/// The lag limit is lowered to suit a small budget, and to the least that leaves room for one
/// largest frame while memory is tight. Otherwise slow members would hold every heavy sender up.
pub(super) fn lag_limits(parts: &Parts<'_>) -> LagLimits {
    let Parts { config, budget, pages, .. } = parts;
    let affordable = if budget.is_tight(pages) { 0 } else { budget.heavy_limit(pages) / 2 };
    let limit = config.lag_limit.min(affordable.max(budget.promised_limit()));
    LagLimits { watermark: config.watermark.min(limit), limit }
}
