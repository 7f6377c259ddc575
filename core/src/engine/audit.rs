//! Checks that an engine's accounts add up, and that it keeps its overload contract.

use super::parts::Parts;
use crate::conn::{JobState, Pending, Step};
use crate::memory::BufferId;
use crate::wait::Wait;

pub(super) fn audit(parts: &Parts<'_>, lent: usize, tally: &mut [u32]) {
    audit_memory(parts, lent, tally);
    audit_connections(parts);
    parts.members.audit(&parts.conns, |slot| parts.lags.of(slot));
}

fn audit_memory(parts: &Parts<'_>, lent: usize, tally: &mut [u32]) {
    let Parts { conns, pages, buffers, outbox, .. } = parts;
    tally.fill(0);
    let (page_refs, buffer_refs) = tally.split_at_mut(pages.usage().capacity);
    for conn in conns.slots().map(|slot| &conns[slot]) {
        conn.receiver().tally(pages, buffers, page_refs, buffer_refs);
        conn.sender().queue().tally(pages, page_refs, buffer_refs);
        let job = if let JobState::Back(buffer, _) = conn.job() { Some(buffer) } else { None };
        job.into_iter()
            .chain(conn.target())
            .map(BufferId::index)
            .for_each(|at| buffer_refs[at] += 1);
    }
    outbox.tally(pages, page_refs);
    pages.audit(page_refs);
    buffers.audit(buffer_refs, lent);
}

fn audit_connections(parts: &Parts<'_>) {
    let Parts { conns, buffers, budget, pages, scheduler, .. } = parts;
    let count = |is: &dyn Fn(_) -> bool| conns.slots().filter(|&slot| is(slot)).count();
    assert_eq!(count(&|slot| conns[slot].is_live()), conns.live(), "the live count is wrong");
    assert_eq!(count(&|slot| conns[slot].has_pass()), budget.passes(), "a pass is lost");

    // A later event often wakes a connection that was forgotten, which would hide the fault.
    for conn in conns.slots().filter(|&slot| !conns.is_scheduled(slot)).map(|slot| &conns[slot]) {
        let step = conn.next_step(conns.turn(), buffers);
        assert!(
            matches!(step, Step::Rest) || conn.receiver().is_receiving(),
            "{step:?} was forgotten"
        );
        assert!(!conn.pending().has_any(&[Pending::Run, Pending::CleanUp]), "a run was forgotten");
    }

    // Only a job's broadcast can need more than the reserve, if its members have many framings.
    let first_light = scheduler.front(Wait::LightMemory);
    if !budget.is_tight(pages) && !first_light.is_some_and(|slot| conns[slot].has_job()) {
        let waits = [Wait::LightMemory, Wait::HeavyMemory, Wait::SpareMemory]
            .map(|wait| scheduler.len(wait));
        assert_eq!(waits, [0; 3], "a connection waits for memory below the heavy limit");
    }
}
