//! Checks that an engine's books add up, for the simulator. Nothing else calls it, and as it is
//! generic it is not even compiled into other programs.

use core::fmt;
use core::iter::successors;

use super::Engine;
use super::buffers::{Buffers, JOB, RECEIVE};
use super::output::{Queue, Segment};
use super::slot::{Slot, Step, Wait};
use crate::Handler;
use crate::pool::{Link, List};

#[doc(hidden)]
impl<H: Handler<M>, M> Engine<'_, H, M> {
    /// Panics unless everything is accounted for. `lent` is how many blocks the driver and the
    /// workers have, and `tally` is working memory, with a word for each output block.
    pub fn audit(&self, lent: usize, tally: &mut [u32]) {
        self.audit_buffers(lent);
        self.audit_output(tally);
        self.audit_lists();
        self.audit_groups();
        self.audit_sleepers();
    }

    /// Writes a line on each connection, for the trace of a run.
    pub fn describe(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        self.open_slots().try_for_each(|(at, slot)| {
            let (id, input, output) = (self.core.id(at), self.core.buffered(at), slot.queue.len());
            let Slot { phase, wait, paused, hungry, recvs, .. } = slot;
            let ring = slot.ring.get().map(Buffers::class_of);
            write!(out, "\n    {id} {phase:?}, waits for {wait:?}, ring {ring:?}, {input} in, ")?;
            write!(out, "{output} out, {recvs} receives, paused {paused}, hungry {hungry}")
        })
    }

    fn open_slots(&self) -> impl Iterator<Item = (usize, &Slot<'_>)> {
        self.core.slots.iter().map(|(id, slot)| (id.index(), slot))
    }

    fn segments(&self, queue: &Queue) -> impl Iterator<Item = &Segment> {
        let segments = &self.core.output.segments;
        successors(queue.head.get(), |&at| segments[at].next.get()).map(|at| &segments[at])
    }

    fn audit_buffers(&self, lent: usize) {
        let buffers = &self.core.buffers;
        let (mut held, mut held_but_lent) = ([0; JOB as usize + 1], 0);
        for (_, slot) in self.open_slots() {
            let parked = successors(slot.parked.get(), |&block| buffers[block].next.get());
            for buffer in parked.chain(slot.ring.get()).chain(slot.job.get()) {
                held[usize::from(Buffers::class_of(buffer))] += 1;
                held_but_lent += usize::from(buffers[buffer].ring.capacity() == 0);
            }
        }
        let pins = || {
            let queues = self.open_slots().map(|(_, slot)| &slot.queue);
            let segments = queues.flat_map(|queue| self.segments(queue));
            segments.filter_map(|segment| segment.pinned.get())
        };
        for (nth, buffer) in pins().enumerate() {
            let same = |other: &usize| *other == buffer;
            assert_eq!(
                pins().filter(same).count(),
                usize::from(*buffers[buffer].pins),
                "a pin is lost"
            );
            held[usize::from(Buffers::class_of(buffer))] +=
                usize::from(pins().take(nth).find(same).is_none());
        }
        // Only a receive block can be out with no connection holding it.
        held[usize::from(RECEIVE)] += lent.checked_sub(held_but_lent).expect("a block is lost");
        let used = core::array::from_fn(|class| buffers.usage(class as u8).used);
        assert_eq!(held, used, "free, held and lent blocks do not add up");
    }

    fn audit_output(&self, tally: &mut [u32]) {
        let output = &self.core.output;
        let (blocks, segments) = output.usage();
        let (tally, mut counted, mut pinned) = (&mut tally[..blocks.peak], 0, 0);
        tally.fill(0);
        for (_, Slot { queue, .. }) in self.open_slots() {
            let mut len = 0;
            for slice in output.slices(queue, &self.core.buffers) {
                if output.bytes.as_ptr_range().contains(&slice.as_ptr()) {
                    tally[(slice.as_ptr().addr() - output.bytes.as_ptr().addr())
                        / output.block_size()] += 1;
                } else {
                    pinned += slice.len() as u32;
                }
                len += slice.len();
            }
            assert_eq!(len, queue.len(), "a queue's length is wrong");
            queue.own.get().into_iter().for_each(|block| tally[block] += 1);
            counted += self.segments(queue).count();
        }
        output.shared.get().into_iter().for_each(|block| tally[block] += 1);
        for (block, &refs) in tally.iter().enumerate() {
            assert_eq!(output.blocks[block].refs, refs, "a block's reference count is wrong");
        }
        assert_eq!(tally.iter().filter(|&&refs| refs > 0).count(), blocks.used, "a block is lost");
        assert_eq!(pinned, *output.pinned_bytes, "the count of pinned bytes is wrong");
        assert_eq!(counted, segments.used, "a segment is lost");
    }

    fn audit_lists(&self) {
        let (core, schedule) = (&self.core, &self.core.schedule);
        let count = |is: fn(&Slot) -> bool| self.open_slots().filter(|(_, slot)| is(slot)).count();
        let walk = |list: &List, link: fn(&Slot) -> Link| {
            successors(list.front(), move |&at| link(&core.slots[at]).next.get())
                .inspect(|&at| assert!(core.slots.id_at(at).is_some(), "a free slot is listed"))
        };
        assert_eq!(count(|slot| slot.phase.is_live()), core.live, "the live count is wrong");

        let ready = [&schedule.ready, &schedule.later].map(|list| walk(list, |at| at.ready_link));
        let ready = ready.into_iter().flatten().count();
        assert_eq!(ready, count(|slot| slot.scheduled), "the ready lists are wrong");

        let waits = (0..RECEIVE).map(Wait::Ring).chain([Wait::Output, Wait::Job, Wait::Group]);
        let waiting = waits.flat_map(|wait| {
            let queue = walk(schedule.waiting(wait), |slot| slot.wait_link);
            queue.filter(move |&at| core.slots[at].wait == Some(wait))
        });
        assert_eq!(waiting.count(), count(|slot| slot.wait.is_some()), "a queue is wrong");
    }

    /// A later event often wakes a connection that was forgotten, which would hide the fault.
    fn audit_sleepers(&self) {
        let asleep = |slot: &Slot| !slot.scheduled && slot.phase.is_live() && !slot.is_connecting();
        for (_, slot) in self.open_slots().filter(|(_, slot)| asleep(slot)) {
            let may_shut_down = slot.shutdown == Step::Wanted && slot.is_flushed();
            let may_write = !slot.sending && (may_shut_down || !slot.queue.is_empty());
            assert!(!may_write && slot.probe != Step::Wanted, "an operation was forgotten");
        }
    }

    fn audit_groups(&self) {
        let (groups, mut memberships) = (&self.core.groups, 0);
        for (at, slot) in self.open_slots() {
            for (_, roster) in groups.memberships_of(at) {
                let roster = &groups.rosters[roster];
                let next = |&member: &usize| groups.members[member].link.next.get();
                let members = successors(roster.members.front(), next)
                    .map(|member| &self.core.slots[groups.members[member].conn as usize]);
                let counts = members.fold((0, 0), |(len, behind), slot| {
                    (len + 1, behind + u32::from(*slot.behind))
                });
                assert_eq!(counts, (roster.len, roster.behind), "a roster's counts are wrong");
                assert!(slot.phase.is_live(), "a closed connection is in a group");
                memberships += 1;
            }
        }
        assert_eq!(memberships, groups.memberships(), "a membership is lost");
    }
}
