//! Sends a large payload from the buffer that it arrived in, when a hook passes it on unchanged.
//!
//! The buffer is then *pinned*: it leaves its connection, and is freed when the payload is written.
//! A peer that does not read would keep it for long, so only a quarter of each pool may be pinned.
//! Past that, and whenever memory is short, the payload is copied like any other.

use core::ops::Range;

use super::Core;
use super::buffers::{Buffers, RECEIVE};
use super::sending::Encoded;
use super::slot::Wait;
use crate::Ring;
use crate::features::{Absent, Checked, FORWARDING};
use crate::framing::Encoder;

/// The buffer whose frames the handler is being given.
pub(crate) struct Source {
    buffer: usize,
    addresses: Range<usize>,
}

impl Absent for Option<Source> {}
impl Checked for Option<Source> {}

impl Core<'_> {
    /// Lets frame hooks forward from `ring`, which is `buffer`'s, until
    /// [`end_forwarding`](Self::end_forwarding).
    #[inline]
    pub fn allow_forwarding(&mut self, buffer: usize, ring: &Ring<'_>) {
        // Content that wraps may have to be moved. A smallest ring is promised to each connection.
        if FORWARDING
            && ring.len() >= Encoder::BORROW_FROM
            && ring.as_slices().1.is_empty()
            && Buffers::class_of(buffer) != 0
        {
            let memory = ring.memory().as_ptr_range();
            *self.source =
                Some(Source { buffer, addresses: memory.start.addr()..memory.end.addr() });
        }
    }

    /// Gives the connection another ring for its leftover, if its own was pinned.
    #[inline]
    pub fn end_forwarding(&mut self, at: usize) {
        if FORWARDING
            && let Some(Source { buffer, .. }) = self.source.take()
            && self.buffers.is_pinned(buffer)
        {
            self.leave_ring(at, buffer);
        }
    }

    /// Queues a frame, without a copy of its payload if it can. The caller has checked the room.
    #[inline]
    pub fn enqueue_frame(&mut self, at: usize, (parts, size): &Encoded<'_>) {
        let &[before, payload, after] = parts;
        let Some((buffer, offset)) = self.place_to_forward(at, payload) else {
            return self.enqueue(at, parts, *size);
        };
        let queue = &mut self.slots[at].queue;
        if !before.is_empty() {
            self.output.append(queue, &[before], false);
        }
        self.output.append_pinned(queue, buffer, offset..offset + payload.len());
        if !after.is_empty() {
            self.output.append(queue, &[after], false);
        }
        self.buffers.pin(buffer);
        self.on_enqueued(at);
    }

    /// The buffer that `payload` is in and where, if it should be sent from there to `to`.
    #[inline]
    fn place_to_forward(&self, to: usize, payload: &[u8]) -> Option<(usize, usize)> {
        let &Source { buffer, ref addresses } = self.source.present()?.as_ref()?;
        let (start, class) = (payload.as_ptr().addr(), Buffers::class_of(buffer));
        // Short slices would cost the kernel more than their copies cost us.
        let worth_it = payload.len() >= self.output.block_size().div_ceil(2)
            && addresses.contains(&start)
            && !self.slots[to].write_clock.is_running();
        // It takes up to three segments where a copy takes one, and a block for its two ends.
        let affordable = self.output.free_segments() >= self.frame_segments() + 3
            && self.output.free_blocks() > self.frame_blocks;
        let uncontended = class == RECEIVE || self.schedule.waiting(Wait::Ring(class)).is_empty();
        (worth_it && affordable && uncontended && self.buffers.can_pin(buffer))
            .then(|| (buffer, start - addresses.start))
    }
}
