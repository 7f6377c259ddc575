//! Where output waits: queues of ranges over shared, reference-counted blocks.
//!
//! Bytes are appended to a *log*, which is a chain of blocks. Connections that keep up all share
//! one log, so a turn's replies lie side by side in a few warm blocks, and a broadcast is stored
//! once. A connection that has fallen behind gets a log of its own, so that it cannot pin a whole
//! block with every few bytes. A [forwarded](super::forwarding) payload is in no log.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::Capacity;
use super::buffers::Buffers;
use crate::features::{IfForwarding, Part};
use crate::pool::{Node, Ref, Table, Usage};

pub(crate) struct Output<'m> {
    pub(super) bytes: &'m mut [u8],
    /// A block's size, as a power of two.
    shift: u32,
    pub(super) blocks: Table<'m, BlockInfo>,
    pub(super) segments: Table<'m, Segment>,
    /// The last block of the shared log.
    pub(super) shared: Ref,
    /// Unsent bytes that are in pinned buffers. As much of the blocks counts as taken.
    pub(super) pinned_bytes: IfForwarding<u32>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct BlockInfo {
    /// The segments with unsent bytes in it, plus one if it is the last of a log.
    pub(super) refs: u32,
    filled: u32,
    next: Ref,
}

/// Consecutive bytes of a log, which may run on through several blocks.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Segment {
    at: u32,
    len: u32,
    pub(super) next: Ref,
    /// The buffer that the bytes are in instead, at the offset `at`.
    pub(super) pinned: IfForwarding<Ref>,
}

/// One connection's unsent bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Queue {
    pub(super) head: Ref,
    tail: Ref,
    /// Where its last segment ends.
    end: u32,
    len: u32,
    /// The last block of its own log.
    pub(super) own: Ref,
}

/// Bytes that were just written to a log, and the queues that have taken them.
pub(crate) struct Span {
    at: u32,
    len: u32,
    end: u32,
    last_block: usize,
    readers: u32,
    /// Readers that do not hold the first block already.
    new_readers: u32,
}

impl Queue {
    pub const EMPTY: Self =
        Self { head: Ref::NONE, tail: Ref::NONE, end: 0, len: 0, own: Ref::NONE };

    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl<'m> Output<'m> {
    pub fn new(
        capacity: &Capacity,
        bytes: &'m mut [u8],
        blocks: &'m mut [BlockInfo],
        segments: &'m mut [Segment],
    ) -> Self {
        Self {
            bytes,
            shift: capacity.output.size.trailing_zeros(),
            blocks: Table::new(blocks),
            segments: Table::new(segments),
            shared: Ref::NONE,
            pinned_bytes: Part::new(0),
        }
    }

    #[inline]
    pub fn block_size(&self) -> usize {
        1 << self.shift
    }

    #[inline]
    pub fn free_blocks(&self) -> usize {
        self.blocks.available().saturating_sub(self.blocks_for(*self.pinned_bytes as usize))
    }

    #[inline]
    pub fn free_segments(&self) -> usize {
        self.segments.available()
    }

    /// The most blocks that appending `len` bytes can take. It takes at most one segment a queue.
    #[inline]
    pub fn blocks_for(&self, len: usize) -> usize {
        (len + self.block_size() - 1) >> self.shift
    }

    pub fn usage(&self) -> (Usage, Usage) {
        (self.blocks.usage(), self.segments.usage())
    }

    /// Appends `parts`, which are not all empty, to one queue. The caller has checked the room.
    #[cfg_attr(feature = "fast-paths", inline)]
    pub fn append(&mut self, queue: &mut Queue, parts: &[&[u8]], own_log: bool) {
        let log = if own_log { queue.own } else { self.shared };
        let mut span = self.write(log, parts);
        self.attach(queue, &mut span);
        let last = self.seal(log, &span);
        *(if own_log { &mut queue.own } else { &mut self.shared }) = last;
    }

    /// Appends bytes that stay in `buffer`. The caller has checked the room, and pins the buffer.
    #[inline]
    pub fn append_pinned(&mut self, queue: &mut Queue, buffer: usize, bytes: Range<usize>) {
        let (at, len) = (bytes.start as u32, bytes.len() as u32);
        self.push_segment(queue, at, len, Ref::to(buffer));
        // Nothing continues from the start of a block.
        queue.end = 0;
        queue.len += len;
        self.pinned_bytes.update(|pinned| *pinned += len);
    }

    /// Stores `parts` for many queues: [`attach`](Self::attach) each, then
    /// [`finish_shared`](Self::finish_shared), with no other use of the shared log in between.
    pub fn start_shared(&mut self, parts: &[&[u8]]) -> Span {
        self.write(self.shared, parts)
    }

    pub fn finish_shared(&mut self, span: &Span) {
        self.shared = self.seal(self.shared, span);
    }

    #[inline]
    pub fn attach(&mut self, queue: &mut Queue, span: &mut Span) {
        // A block's start also equals the end of the block before it, which may be in another log.
        let continues = queue.end == span.at && span.at as usize & (self.block_size() - 1) != 0;
        match queue.tail.get() {
            Some(tail) if continues => self.segments[tail].len += span.len,
            _ => {
                self.push_segment(queue, span.at, span.len, Ref::NONE);
                span.new_readers += 1;
            }
        }
        span.readers += 1;
        queue.end = span.end;
        queue.len += span.len;
    }

    /// The queue's bytes, in order.
    #[inline]
    pub fn slices<'a>(
        &'a self,
        queue: &Queue,
        buffers: &'a Buffers<'m>,
    ) -> impl Iterator<Item = &'a [u8]> + use<'a, 'm> {
        let mut rest = Segment { next: queue.head, ..Segment::zeroed() };
        core::iter::from_fn(move || {
            if rest.len == 0 {
                rest = self.segments[rest.next.get()?];
            }
            let memory =
                rest.pinned.get().map_or(&*self.bytes, |buffer| buffers[buffer].ring.memory());
            let at = rest.at as usize;
            let len = self.step(&mut rest, usize::MAX);
            Some(&memory[at..at + len])
        })
    }

    /// Drops `count` bytes from the front of the queue, and tells of each pin that ends.
    #[inline]
    pub fn consume(&mut self, queue: &mut Queue, mut count: usize, mut unpin: impl FnMut(usize)) {
        queue.len -= count as u32;
        while let Some(head) = queue.head.get().filter(|_| count > 0) {
            let mut segment = self.segments[head];
            let block = segment.at as usize >> self.shift;
            let step = self.step(&mut segment, count);
            count -= step;
            self.segments[head] = segment;
            if segment.len == 0 {
                queue.head = segment.next;
                self.segments.remove(head);
            }
            match segment.pinned.get() {
                Some(buffer) => {
                    self.pinned_bytes.update(|pinned| *pinned -= step as u32);
                    if segment.len == 0 {
                        unpin(buffer);
                    }
                }
                None if segment.len == 0 || segment.at as usize >> self.shift != block => {
                    self.release(block)
                }
                None => {}
            }
        }
        if queue.is_empty() {
            queue.tail = Ref::NONE;
            if let Some(own) = queue.own.take() {
                self.release(own);
            }
        }
    }

    #[inline]
    fn push_segment(&mut self, queue: &mut Queue, at: u32, len: u32, pinned: Ref) {
        let segment = Segment { at, len, next: Ref::NONE, pinned: Part::new(pinned) };
        let new = Ref::to(self.segments.insert(segment).expect("room was checked"));
        let tail = core::mem::replace(&mut queue.tail, new).get();
        *tail.map_or(&mut queue.head, |tail| &mut self.segments[tail].next) = new;
    }

    /// Moves a segment's start by up to `limit` bytes, within one block, and says how far.
    #[inline]
    fn step(&self, segment: &mut Segment, limit: usize) -> usize {
        let (at, size) = (segment.at as usize, self.block_size());
        let in_block = if segment.pinned.is_none() { size - (at & (size - 1)) } else { usize::MAX };
        let step = in_block.min(segment.len as usize).min(limit);
        segment.len -= step as u32;
        segment.at = match step == in_block && segment.len > 0 {
            true => (self.next_block(at >> self.shift) << self.shift) as u32,
            false => (at + step) as u32,
        };
        step
    }

    #[inline]
    fn next_block(&self, block: usize) -> usize {
        self.blocks[block].next.get().expect("the log goes on")
    }

    #[inline]
    fn write(&mut self, log: Ref, parts: &[&[u8]]) -> Span {
        let size = self.block_size();
        let mut block = match log.get() {
            Some(block) if (self.blocks[block].filled as usize) < size => block,
            _ => self.new_block(),
        };
        let mut filled = self.blocks[block].filled as usize;
        let (at, mut len) = ((block << self.shift) + filled, 0);
        for mut part in parts.iter().copied() {
            len += part.len();
            while !part.is_empty() {
                if filled == size {
                    let next = self.new_block();
                    self.blocks[block].next = Ref::to(next);
                    (block, filled) = (next, 0);
                }
                let now;
                (now, part) = part.split_at(part.len().min(size - filled));
                self.bytes[(block << self.shift) + filled..][..now.len()].copy_from_slice(now);
                filled += now.len();
            }
        }
        self.blocks[block].filled = filled as u32;
        let end = ((block << self.shift) + filled) as u32;
        Span { at: at as u32, len: len as u32, end, last_block: block, readers: 0, new_readers: 0 }
    }

    /// Counts a span's readers, of which there is at least one, and returns its log's new end.
    #[inline]
    fn seal(&mut self, log: Ref, span: &Span) -> Ref {
        let mut block = span.at as usize >> self.shift;
        self.blocks[block].refs += span.new_readers;
        while block != span.last_block {
            block = self.next_block(block);
            self.blocks[block].refs += span.readers;
        }
        if log != Ref::to(block) {
            self.blocks[block].refs += 1;
            if let Some(old) = log.get() {
                self.unref(old);
            }
        }
        Ref::to(block)
    }

    #[inline]
    fn new_block(&mut self) -> usize {
        self.blocks.insert(BlockInfo::zeroed()).expect("room was checked")
    }

    #[cfg_attr(feature = "fast-paths", inline)]
    fn release(&mut self, block: usize) {
        // Once all of it is sent, the shared log starts again in the warmest block.
        if self.unref(block) == 1 && self.shared == Ref::to(block) {
            self.shared = Ref::NONE;
            self.unref(block);
        }
    }

    #[cfg_attr(feature = "fast-paths", inline)]
    fn unref(&mut self, block: usize) -> u32 {
        let refs = self.blocks[block].refs - 1;
        self.blocks[block].refs = refs;
        if refs == 0 {
            self.blocks.remove(block);
        }
        refs
    }
}

impl Node for BlockInfo {
    #[inline]
    fn next(&mut self) -> &mut Ref {
        &mut self.next
    }
}

impl Node for Segment {
    #[inline]
    fn next(&mut self) -> &mut Ref {
        &mut self.next
    }
}
