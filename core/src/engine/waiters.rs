//! Serves the queues of waiting connections, in order, as far as what they wait for is there.

use super::flow;
use super::hooks::Hooks;
use super::parts::Parts;
use crate::Handler;
use crate::features::{GROUPS, THREADS};
use crate::wait::Wait;

pub(super) fn serve<'m, H: Handler<M>, M>(hooks: &mut Hooks<'m, H, M>, parts: &mut Parts<'m>) {
    // A job's broadcast in several framings may need more than a hook's room, and fail with this.
    let mut failed_at_pages = 0;
    // A run can free what an earlier queue waits for, so each step starts from the top.
    while let Some(wait) = next_queue(parts, failed_at_pages) {
        let (slot, free) =
            (parts.scheduler.front(wait).expect("somebody waits"), parts.pages.free());
        if wait == Wait::HeavyMemory && parts.budget.can_give_pass(&parts.pages) {
            parts.budget.give_pass();
            parts.conns[slot].set_pass(true);
            parts.scheduler.set(slot, Wait::Event);
        }
        hooks.run(parts, slot);
        if parts.scheduler.front(wait) == Some(slot) {
            match wait {
                // It has had this turn's share, and the others in the queue come first now.
                Wait::FanOut => {
                    parts.scheduler.set(slot, Wait::Event);
                    parts.scheduler.set(slot, wait);
                }
                Wait::LightMemory if parts.pages.free() == free => failed_at_pages = free,
                _ => {}
            }
        }
    }
    if GROUPS
        && parts.scheduler.len(Wait::Group) > 0
        && parts.scheduler.note_catch_ups(parts.members.catch_ups(&parts.conns))
    {
        while let Some(slot) = parts.scheduler.front(Wait::Group) {
            parts.scheduler.set(slot, Wait::Event);
            parts.conns.schedule_run(slot);
        }
    }
}

/// Whether any queue but the light one can go on, as after a change in charges or in the outbox.
#[inline]
pub(super) fn any_can_go_on(parts: &Parts<'_>) -> bool {
    !parts.scheduler.is_empty() && next_queue(parts, usize::MAX).is_some()
}

/// The first queue whose front can go on.
fn next_queue(parts: &Parts<'_>, failed_at_pages: usize) -> Option<Wait> {
    let Parts { scheduler, budget, pages, .. } = parts;
    let (waits, tight) = (|wait| scheduler.len(wait) > 0, budget.is_tight(pages));
    let can_go_on = |wait| match wait {
        Wait::LightMemory => budget.spare_pages(pages) > 0 && pages.free() > failed_at_pages,
        Wait::HeavyMemory => !waits(Wait::LightMemory) && (!tight || budget.can_give_pass(pages)),
        Wait::SpareMemory => !waits(Wait::LightMemory) && !tight,
        Wait::FanOut => (GROUPS || THREADS) && flow::can_fan_out(parts),
        Wait::Group | Wait::Job | Wait::Event => false,
    };
    Wait::QUEUES.into_iter().find(|&wait| waits(wait) && can_go_on(wait))
}
