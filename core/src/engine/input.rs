//! Receiving: where bytes land, how they are put in order, and where leftovers wait.
//!
//! A received block becomes the connection's ring, so frames are parsed where they landed. What
//! is left then moves to the smallest ring that fits, and the block goes back in the same turn.
//! When blocks run out, connections receive straight into their rings. One that waits for a ring
//! always waits for a larger size than it has, so those with the largest can always finish.

use super::Core;
use super::buffers::{Buffers, Class, RECEIVE};
use super::slot::{Inflow, Landing, Phase, Step, Wait};
use crate::features::BUFFER_POOLS;
use crate::io::{Op, PROGRESS};
use crate::pool::{Block, Ref};
use crate::{CloseReason, IoError};

impl<'m> Core<'m> {
    #[inline]
    pub fn take_block(&mut self) -> Option<Block<'m>> {
        if !BUFFER_POOLS {
            return None;
        }
        let buffer = self.buffers.hold(RECEIVE)?;
        let window = self.capacity.headroom()..self.buffers.size(RECEIVE);
        Some(self.buffers.lend(buffer, window))
    }

    pub fn put_block(&mut self, block: Block<'m>) {
        let buffer = self.buffers.restore(block, 0);
        self.buffers.release(buffer);
    }

    /// How many bytes wait in the connection's ring.
    #[inline]
    pub fn buffered(&self, at: usize) -> usize {
        self.slots[at].ring.get().map_or(0, |ring| self.buffers[ring].ring.len())
    }

    /// Whether we want more frames from this peer now.
    #[inline]
    pub fn is_reading(&self, at: usize) -> bool {
        let slot = &self.slots[at];
        slot.phase == Phase::Open
            && slot.hungry
            && !slot.paused
            && slot.job.is_none()
            && slot.wait.is_none()
            && self.slots[self.sink(at)].queue.len() < self.watermark()
    }

    /// Whether it has a receive out and nothing else: no operation to issue and no clock to run.
    #[inline]
    pub fn only_listens(&self, at: usize) -> bool {
        let slot = &self.slots[at];
        slot.phase == Phase::Open
            && slot.recvs > 0
            && *slot.landing == Landing::AnyBlock
            && slot.ring.is_none()
            && slot.queue.is_empty()
            && slot.shutdown != Step::Wanted
            && !slot.read_clock.is_running()
            && self.config.idle_timeout.is_none()
    }

    /// Whether a receive should be issued now.
    #[inline]
    pub fn wants_recv(&self, at: usize) -> bool {
        let slot = &self.slots[at];
        if slot.recvs > 0 {
            return *slot.landing == Landing::Stream
                && slot.recvs < self.config.receive_depth
                && self.can_stream(at)
                && self.is_reading(at);
        }
        match slot.phase {
            Phase::Open => self.is_reading(at) && slot.parked.is_none(),
            // Discarded input lands in a block, or in the ring if no frame is waiting there.
            _ => !slot.eof && (slot.ring.is_none() || self.can_use_block(at)),
        }
    }

    #[inline]
    pub fn start_recv(&mut self, at: usize) -> Op<'m> {
        let (landing, into) = if self.can_stream(at) {
            (Landing::Stream, self.take_block())
        } else if self.can_use_block(at) {
            (Landing::AnyBlock, None)
        } else {
            (Landing::Ring, Some(self.lend_ring(at)))
        };
        let slot = &mut self.slots[at];
        let seq = slot.next_seq;
        slot.next_seq = seq.wrapping_add(1);
        slot.recvs += 1;
        slot.landing.set(landing);

        Op::Recv { conn: self.id(at), seq, into }
    }

    #[inline]
    pub fn on_recv(
        &mut self,
        at: usize,
        seq: u16,
        block: Option<Block<'m>>,
        result: Result<usize, IoError>,
    ) {
        let slot = &mut self.slots[at];
        slot.recvs = slot.recvs.checked_sub(1).expect("no receive is outstanding");
        let count = result.unwrap_or(0);
        let (landing, wanted) = (*slot.landing, slot.phase == Phase::Open && result.is_ok());
        assert!(block.is_some() || count == 0, "bytes were received without a block");
        let filled = block.as_ref().is_some_and(|block| block.len() == count);
        slot.inflow.set(if filled { Inflow::Streaming } else { Inflow::Ordinary });
        slot.received = (usize::from(slot.received) + count).min(PROGRESS) as u16;
        self.counters.update(|counters| counters.received_bytes += count as u64);

        match block.map(|block| self.buffers.restore(block, if wanted { count } else { 0 })) {
            Some(buffer) if landing != Landing::Ring && wanted => {
                return self.park(at, buffer, seq);
            }
            Some(buffer) if landing != Landing::Ring => self.buffers.release(buffer),
            _ => {}
        }
        // Discarded input leaves a gap, so the blocks before it still run and none after it.
        if landing != Landing::Stream && self.slots[at].phase == Phase::Open {
            self.slots[at].expected_seq = seq.wrapping_add(1);
        }
        match result {
            Ok(0) => self.on_eof(at),
            Ok(_) => {}
            // Nothing is lost from input that we no longer want.
            Err(IoError::Truncated) if self.slots[at].phase != Phase::Open => self.on_eof(at),
            Err(IoError::NoBuffer) if landing == Landing::AnyBlock => {
                self.slots[at].inflow.set(Inflow::Starved)
            }
            Err(error) => self.abort(at, CloseReason::Io(error)),
        }
    }

    /// Moves received blocks into the ring, in order, as far as they fit. Says if any byte moved.
    #[inline]
    pub fn absorb(&mut self, at: usize) -> bool {
        !self.slots[at].parked.is_none() && self.absorb_parked(at)
    }

    fn absorb_parked(&mut self, at: usize) -> bool {
        let mut moved = false;
        while let Some(block) = self.next_parked(at) {
            let after = self.buffers[block].next;
            let spent = match self.slots[at].ring.get() {
                _ if self.buffers[block].ring.is_empty() => {
                    self.on_eof(at);
                    Some(block)
                }
                None => None,
                Some(ring) => {
                    let before = self.buffers[block].ring.len();
                    let Some(spent) = self.join_input(ring, block) else {
                        return moved || self.buffers[block].ring.len() < before;
                    };
                    Some(spent)
                }
            };
            let slot = &mut self.slots[at];
            slot.parked.set(after);
            slot.expected_seq = slot.expected_seq.wrapping_add(1);
            if spent != Some(block) {
                slot.ring = Ref::to(block);
            }
            if let Some(spent) = spent {
                self.buffers.release(spent);
            }
            moved = true;
        }
        moved
    }

    /// Whether the block whose turn it is has arrived.
    #[inline]
    pub fn next_parked(&self, at: usize) -> Option<usize> {
        let slot = &self.slots[at];
        slot.parked.get().filter(|&block| self.buffers[block].seq == slot.expected_seq)
    }

    /// Gives a connection whose ring is full of one unfinished frame a larger ring, or a place
    /// in the queue for one.
    pub fn grow_ring(&mut self, at: usize) -> bool {
        let Some(class) = self.buffers.class_for(self.buffered(at) + 1).filter(|_| BUFFER_POOLS)
        else {
            return false;
        };
        let first = self.schedule.waiting(Wait::Ring(class)).front();
        let grown = first.is_none_or(|first| first == at) && self.move_ring(at, class);
        if grown {
            self.set_wait(at, None);
        } else {
            self.schedule.lacks = Some(Wait::Ring(class));
        }
        grown
    }

    /// Frees the ring if it is empty, or else swaps it for a smaller one that is free.
    #[inline]
    pub fn shrink_ring(&mut self, at: usize) {
        let slot = &mut self.slots[at];
        let Some(ring) = slot.ring.get().filter(|_| !slot.ring_is_out()) else { return };
        let len = self.buffers[ring].ring.len();
        if len == 0 {
            slot.ring = Ref::NONE;
            return self.buffers.release(ring);
        }
        // Swapping helps only if it frees a receive block or a larger ring.
        if BUFFER_POOLS && let Some(class) = self.smaller_class(len, Buffers::class_of(ring)) {
            self.move_ring(at, class);
        }
    }

    /// Lets go of a ring that was pinned, and moves its leftover to the smallest that can be had.
    pub fn leave_ring(&mut self, at: usize, ring: usize) {
        let len = self.buffers[ring].ring.len();
        if len == 0 {
            self.slots[at].ring = Ref::NONE;
            return;
        }
        let class = Buffers::class_of(ring);
        let moved =
            self.smaller_class(len, class).is_some_and(|smaller| self.move_ring(at, smaller));
        assert!(moved || self.move_ring(at, class), "one of its size was free when it was pinned");
    }

    /// Drops all input that is not with the driver.
    pub fn discard_input(&mut self, at: usize) {
        let slot = &mut self.slots[at];
        while let Some(block) = slot.parked.get() {
            slot.parked.set(self.buffers[block].next);
            slot.eof |= self.buffers[block].ring.is_empty();
            self.buffers.release(block);
        }
        if !slot.ring_is_out()
            && *slot.connect != Step::Started
            && let Some(ring) = slot.ring.take()
        {
            self.buffers.release(ring);
        }
    }

    /// The size of ring for `len` bytes, if it is below `class` and nobody waits for it.
    fn smaller_class(&self, len: usize, class: Class) -> Option<Class> {
        self.buffers.class_for(len + 1).filter(|&smaller| {
            smaller < class && self.schedule.waiting(Wait::Ring(smaller)).is_empty()
        })
    }

    /// A leftover that fits in a block's headroom can be put in front of the next bytes.
    #[inline]
    fn can_use_block(&self, at: usize) -> bool {
        let slot = &self.slots[at];
        BUFFER_POOLS
            && self.capacity.receive.count > 0
            && *slot.inflow != Inflow::Starved
            && (slot.phase != Phase::Open || self.buffered(at) <= self.capacity.headroom())
    }

    /// A stream that goes quiet keeps its blocks, so streams get only half of them.
    #[inline]
    fn can_stream(&self, at: usize) -> bool {
        self.config.receive_depth > 1
            && *self.slots[at].inflow == Inflow::Streaming
            && self.slots[at].phase == Phase::Open
            && self.buffers.usage(RECEIVE).used < self.capacity.receive.count / 2
    }

    fn lend_ring(&mut self, at: usize) -> Block<'m> {
        // No frame waits in it, and that cannot be looked up again until it is back.
        self.slots[at].hungry = true;
        let ring = self.hold_ring(at);
        let mut spare = self.buffers[ring].ring.spare();
        // Reading far past this frame would keep the ring busy for the next one too. While others
        // wait for its size, stop where the leftover is sure to fit in a smallest ring.
        let class = Buffers::class_of(ring);
        if class != 0 {
            let contended =
                class != RECEIVE && !self.schedule.waiting(Wait::Ring(class)).is_empty();
            let batch = if contended { 0 } else { self.capacity.receive.size };
            let need = self.slots[at].decoder().map_or(0, |decoder| decoder.need as usize);
            let missing = need.saturating_sub(self.buffered(at));
            let most = missing.max(batch).max(self.buffers.size(0));
            spare.end = spare.end.min(spare.start + most);
        }
        self.buffers.lend(ring, spare)
    }

    /// The connection's ring, which is a smallest one if it had none.
    pub fn hold_ring(&mut self, at: usize) -> usize {
        let ring = self.slots[at].ring.get().or_else(|| self.buffers.hold(0));
        let ring = ring.expect("every connection can have a smallest ring");
        self.slots[at].ring = Ref::to(ring);
        ring
    }

    #[inline]
    fn park(&mut self, at: usize, block: usize, seq: u16) {
        let slot = &mut self.slots[at];
        // The usual case: it is next, and nothing is left over for it to join.
        if slot.ring.is_none() && seq == slot.expected_seq && !self.buffers[block].ring.is_empty() {
            (slot.ring, slot.expected_seq) = (Ref::to(block), seq.wrapping_add(1));
            return;
        }
        let first = self.slots[at].expected_seq;
        let (mut before, mut after) = (None, *self.slots[at].parked);
        while let Some(other) = after.get()
            && self.buffers[other].seq.wrapping_sub(first) < seq.wrapping_sub(first)
        {
            (before, after) = (Some(other), self.buffers[other].next);
        }
        let record = &mut self.buffers[block];
        (record.seq, record.next) = (seq, after);
        match before {
            Some(before) => self.buffers[before].next = Ref::to(block),
            None => self.slots[at].parked.set(Ref::to(block)),
        }
    }

    /// Puts a ring and the block after it into one of the two, by copying the shorter if it can.
    /// Returns the one that is no longer needed, or `None` if the block's rest does not fit.
    fn join_input(&mut self, ring: usize, block: usize) -> Option<usize> {
        self.buffers.with_ring(ring, |buffers, old| {
            let new = &mut buffers[block].ring;
            let append = new.len() < old.len() && new.len() <= old.free();
            if !append && new.prepend(old) {
                return Some(ring);
            }
            old.take_from(new);
            new.is_empty().then_some(block)
        })
    }

    fn move_ring(&mut self, at: usize, class: Class) -> bool {
        let Some(new) = self.buffers.hold(class) else { return false };
        if let Some(old) = core::mem::replace(&mut self.slots[at].ring, Ref::to(new)).get() {
            self.buffers.with_ring(old, |buffers, old| buffers[new].ring.take_from(old));
            if !self.buffers.is_pinned(old) {
                self.buffers.release(old);
            }
        }
        true
    }

    fn on_eof(&mut self, at: usize) {
        self.slots[at].eof = true;
        self.drain(at, false);
    }
}
