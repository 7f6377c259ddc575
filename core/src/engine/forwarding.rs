//! Sends a large payload from the buffer that it arrived in, when a hook passes it on unchanged.
//!
//! The buffer is then *pinned*: it leaves its connection, and is freed when the payload is written.
//! A peer that does not read would keep it for long, so only a quarter of each pool may be pinned.
//! Past that, and whenever memory is short, the payload is copied like any other. Either way it
//! counts against the memory for output.

use core::ops::Range;

use super::Core;
use super::buffers::{Buffers, Class, RECEIVE};
use super::sending::Encoded;
use super::slot::Wait;
use crate::Ring;
use crate::features::{Absent, Checked, FORWARDING};
use crate::framing::Encoder;

/// Eviction looks at each of them.
const MOST_PINNED_RINGS: usize = 16;

#[derive(Default)]
pub(crate) struct Forwarding {
    source: Option<Source>,
    pinned_blocks: usize,
    /// Each with the one connection whose output is in it.
    pinned_rings: heapless::Vec<(usize, usize), MOST_PINNED_RINGS>,
}

/// The buffer whose frames the handler is being given.
struct Source {
    buffer: usize,
    /// The address of its memory, and those of the input in it.
    base: usize,
    input: Range<usize>,
}

impl Absent for Forwarding {}
impl Checked for Forwarding {}

impl Forwarding {
    /// The class of each pinned ring, and the connection whose peer has to read it.
    pub fn pinned_rings(&self) -> impl Iterator<Item = (Class, usize)> {
        self.pinned_rings.iter().map(|&(ring, reader)| (Buffers::class_of(ring), reader))
    }

    /// Takes one segment's pin off a buffer. The last frees it.
    #[inline]
    pub fn unpin(&mut self, buffers: &mut Buffers<'_>, buffer: usize) {
        buffers[buffer].pins.update(|pins| *pins -= 1);
        if !buffers.is_pinned(buffer) {
            buffers.release(buffer);
            match Buffers::class_of(buffer) {
                RECEIVE => self.pinned_blocks -= 1,
                _ => self.pinned_rings.retain(|&(ring, _)| ring != buffer),
            }
        }
    }
}

impl Core<'_> {
    /// Lets frame hooks forward from `ring`, which is `buffer`'s, until
    /// [`end_forwarding`](Self::end_forwarding).
    #[inline]
    pub fn allow_forwarding(&mut self, buffer: usize, ring: &Ring<'_>) {
        // Content that wraps may have to be moved. A smallest ring is promised to each connection.
        if FORWARDING
            && ring.len() >= Encoder::BORROW_FROM
            && let (input, []) = ring.as_slices()
            && Buffers::class_of(buffer) != 0
        {
            let (base, start) = (ring.memory().as_ptr().addr(), input.as_ptr().addr());
            self.forwarding.source =
                Some(Source { buffer, base, input: start..start + input.len() });
        }
    }

    /// Gives the connection another ring for its leftover, if its own was pinned.
    #[inline]
    pub fn end_forwarding(&mut self, at: usize) {
        if FORWARDING
            && let Some(Source { buffer, .. }) = self.forwarding.source.take()
            && self.buffers.is_pinned(buffer)
        {
            self.leave_ring(at, buffer);
        }
    }

    /// Queues a frame, without a copy of its payload if it can. The caller has checked the room.
    #[inline]
    pub fn enqueue_frame(&mut self, at: usize, (parts, size): &Encoded<'_>) {
        let &[before, payload, after] = parts;
        let Some((buffer, offset)) = self.pin(at, payload) else {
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
        self.on_enqueued(at);
    }

    /// Pins the buffer that `payload` is in, if it should be sent from there to `to`, and returns
    /// that buffer and the payload's offset.
    #[inline]
    fn pin(&mut self, to: usize, payload: &[u8]) -> Option<(usize, usize)> {
        let &Source { buffer, base, ref input } = self.forwarding.present()?.source.as_ref()?;
        let (input, start) = (input.clone(), payload.as_ptr().addr());
        // Short slices would cost the kernel more than their copies cost us.
        let worth_it = payload.len() >= self.output.block_size().div_ceil(2)
            && input.contains(&start)
            && !self.slots[to].write_clock.is_running();
        // It takes up to three segments where a copy takes one, and a block for its two ends.
        let affordable = self.output.free_segments() >= self.frame_segments() + 3
            && self.output.free_blocks() > self.frame_blocks;
        let pins =
            (*self.buffers[buffer].pins).checked_add(1).filter(|_| worth_it && affordable)?;

        let class = Buffers::class_of(buffer);
        let (share, forwarding) = (self.buffers.usage(class).capacity / 4, &mut *self.forwarding);
        if pins > 1 {
            (class == RECEIVE || forwarding.pinned_rings.contains(&(buffer, to))).then_some(())?;
        } else if !self.buffers.has_free(class) {
            // The connection may need another of this size for its leftover.
            return None;
        } else if class == RECEIVE {
            (forwarding.pinned_blocks < share).then(|| forwarding.pinned_blocks += 1)?;
        } else {
            // What is left in a ring could have stayed there, so moving it must cost less.
            let allowed = input.end - start <= 2 * payload.len()
                && self.schedule.waiting(Wait::Ring(class)).is_empty()
                && forwarding.pinned_rings().filter(|&(other, _)| other == class).count() < share;
            allowed.then(|| forwarding.pinned_rings.push((buffer, to)))?.ok()?;
        }
        self.buffers[buffer].pins.set(pins);
        Some((buffer, start - base))
    }
}
