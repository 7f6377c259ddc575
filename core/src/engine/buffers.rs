//! The engine's block pools, under one numbering.

use core::ops::{Index, IndexMut, Range};

use super::Capacity;
use super::capacity::{Blocks, RING_CLASSES};
use super::storage::cut;
use crate::Ring;
use crate::features::BUFFER_POOLS;
use crate::pool::{Block, BlockPool, BlockRecord, Usage};

/// A pool's number. Those below `RECEIVE` are the rings, from small to large.
pub(crate) type Class = u8;

pub(crate) const RECEIVE: Class = if BUFFER_POOLS { RING_CLASSES as Class } else { 1 };
pub(crate) const JOB: Class = RECEIVE + 1;

/// Without the feature, there are only the smallest rings.
const POOLS: usize = if BUFFER_POOLS { JOB as usize + 1 } else { 1 };

/// A buffer's number is its class above its index in that class.
const INDEX_BITS: u32 = 28;

pub(crate) struct Buffers<'m> {
    pools: [BlockPool<'m>; POOLS],
}

impl<'m> Buffers<'m> {
    pub fn new(
        capacity: &Capacity,
        bytes: &mut &'m mut [u8],
        mut records: &'m mut [BlockRecord<'m>],
    ) -> Self {
        let pools = core::array::from_fn(|class| {
            let Blocks { size, count } = match class as Class {
                RECEIVE => Blocks { size: capacity.receive_stride(), ..capacity.receive },
                JOB => Blocks {
                    size: capacity.job_input() + capacity.job_replies(),
                    count: capacity.jobs,
                },
                _ => capacity.rings[class],
            };
            BlockPool::new(cut(bytes, size * count), size, cut(&mut records, count))
        });
        Self { pools }
    }

    #[inline]
    pub fn class_of(buffer: usize) -> Class {
        if BUFFER_POOLS { (buffer >> INDEX_BITS) as Class } else { 0 }
    }

    #[inline]
    pub fn usage(&self, class: Class) -> Usage {
        self.pools.get(usize::from(class)).map(BlockPool::usage).unwrap_or_default()
    }

    #[inline]
    pub fn has_free(&self, class: Class) -> bool {
        let usage = self.usage(class);
        usage.used < usage.capacity
    }

    /// The smallest class of ring that holds `len` bytes.
    pub fn class_for(&self, len: usize) -> Option<Class> {
        (0..RECEIVE).find(|&class| self.size(class) >= len && self.usage(class).capacity > 0)
    }

    #[inline]
    pub fn size(&self, class: Class) -> usize {
        self.pools[usize::from(class)].block_size()
    }

    #[inline]
    pub fn hold(&mut self, class: Class) -> Option<usize> {
        let index = self.pools[usize::from(class)].hold()?;
        Some(usize::from(class) << INDEX_BITS | index)
    }

    #[inline]
    pub fn release(&mut self, buffer: usize) {
        self.pools[usize::from(Self::class_of(buffer))].release(buffer & ((1 << INDEX_BITS) - 1));
    }

    #[inline]
    pub fn is_pinned(&self, buffer: usize) -> bool {
        *self[buffer].pins > 0
    }

    /// Hands a held buffer's memory out, with `window` as the part that may be used.
    #[inline]
    pub fn lend(&mut self, buffer: usize, window: Range<usize>) -> Block<'m> {
        let window = window.start as u32..window.end as u32;
        Block { bytes: self[buffer].ring.lend(), window, record: buffer as u32 }
    }

    /// Takes a block back, adds the first `filled` bytes of its window to its buffer's content,
    /// and returns the buffer, which is still held.
    #[inline]
    pub fn restore(&mut self, block: Block<'m>, filled: usize) -> usize {
        assert!(filled <= block.len(), "more bytes were reported than the block holds");
        let (buffer, start) = (block.record as usize, block.window.start as usize);
        self[buffer].ring.restore(block.bytes, start..start + filled);
        buffer
    }

    /// Lets `work` use a buffer's ring together with the other buffers.
    #[inline]
    pub fn with_ring<R>(
        &mut self,
        buffer: usize,
        work: impl FnOnce(&mut Self, &mut Ring<'m>) -> R,
    ) -> R {
        let mut ring = core::mem::take(&mut self[buffer].ring);
        let result = work(self, &mut ring);
        self[buffer].ring = ring;
        result
    }
}

impl<'m> Index<usize> for Buffers<'m> {
    type Output = BlockRecord<'m>;

    #[inline]
    fn index(&self, buffer: usize) -> &Self::Output {
        &self.pools[usize::from(Self::class_of(buffer))].records[buffer & ((1 << INDEX_BITS) - 1)]
    }
}

impl IndexMut<usize> for Buffers<'_> {
    #[inline]
    fn index_mut(&mut self, buffer: usize) -> &mut Self::Output {
        &mut self.pools[usize::from(Self::class_of(buffer))].records
            [buffer & ((1 << INDEX_BITS) - 1)]
    }
}
