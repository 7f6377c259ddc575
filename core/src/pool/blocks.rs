//! Byte blocks of one size, which move by value.

use core::fmt;
use core::ops::{Deref, DerefMut, Range};

use super::{Node, Ref, Table, Usage};
use crate::Ring;
use crate::features::{IfForwarding, IfThreads, Part};
use crate::framing::Framing;

/// Blocks of one size. Each is cut from the memory when it is first needed, and the block that
/// came back last goes out first, so memory that is not needed is never touched.
///
/// ```
/// use millpond_core::pool::{BlockPool, BlockRecord};
///
/// let (mut memory, mut records) = ([0; 128], [const { BlockRecord::new() }; 2]);
/// let mut pool = BlockPool::new(&mut memory, 64, &mut records);
/// let (mut first, _second) = (pool.get().unwrap(), pool.get().unwrap());
/// first.fill(1);
/// assert!(pool.get().is_none());
/// pool.put(first);
/// assert_eq!(pool.usage().used, 1);
/// ```
#[derive(Debug)]
pub struct BlockPool<'m> {
    uncut: &'m mut [u8],
    size: usize,
    pub(crate) records: Table<'m, BlockRecord<'m>>,
}

/// Where a [`BlockPool`] keeps a block that is not out. The pool has an example.
#[derive(bytemuck::Zeroable)]
pub struct BlockRecord<'m> {
    pub(crate) ring: Ring<'m>,
    pub(crate) next: Ref,
    /// The receive that filled it, while it waits for earlier ones.
    pub(crate) seq: u16,
    /// The segments of output that are in it.
    pub(crate) pins: IfForwarding<u16>,
    /// The framing that the job in it changed to, until that point of its replies is reached.
    pub(crate) next_framing: IfThreads<Option<&'static dyn Framing>>,
}

/// Sole access to some bytes of a pool. It must go back to where it came from.
/// [`BlockPool`] has an example.
#[derive(Debug)]
#[must_use = "a block that is dropped is lost to its pool"]
pub struct Block<'m> {
    pub(crate) bytes: &'m mut [u8],
    pub(crate) window: Range<u32>,
    pub(crate) record: u32,
}

impl<'m> BlockPool<'m> {
    /// A pool with one block of `size` bytes for each record.
    ///
    /// # Panics
    /// If `memory` is too short for that.
    pub fn new(memory: &'m mut [u8], size: usize, records: &'m mut [BlockRecord<'m>]) -> Self {
        Self { uncut: &mut memory[..size * records.len()], size, records: Table::new(records) }
    }

    /// Takes a block, whose content is whatever was left in it.
    pub fn get(&mut self) -> Option<Block<'m>> {
        let index = self.hold()?;
        let bytes = self.records[index].ring.lend();
        Some(Block { window: 0..bytes.len() as u32, bytes, record: index as u32 })
    }

    /// Puts back a block that came from this pool.
    ///
    /// # Panics
    /// If it has another size, or this pool does not miss it.
    pub fn put(&mut self, block: Block<'m>) {
        let index = block.record as usize;
        let missed = index < self.usage().peak && self.records[index].ring.capacity() == 0;
        assert!(missed && block.bytes.len() == self.size, "the block belongs to another pool");
        self.records[index].ring.restore(block.bytes, 0..0);
        self.release(index);
    }

    /// How many blocks are out.
    #[inline]
    pub fn usage(&self) -> Usage {
        self.records.usage()
    }

    /// The size of each block.
    #[inline]
    pub fn block_size(&self) -> usize {
        self.size
    }

    /// Takes a block but leaves it in its record, as an empty ring.
    #[inline]
    pub(crate) fn hold(&mut self) -> Option<usize> {
        let cut = self.usage().peak;
        let index = self.records.take()?;
        if index == cut {
            let (bytes, uncut) = core::mem::take(&mut self.uncut).split_at_mut(self.size);
            self.uncut = uncut;
            self.records[index].ring = Ring::new(bytes);
        }
        Some(index)
    }

    #[inline]
    pub(crate) fn release(&mut self, index: usize) {
        self.records[index].ring.consume(usize::MAX);
        self.records.remove(index);
    }
}

impl BlockRecord<'_> {
    /// A record with no block.
    pub const fn new() -> Self {
        Self {
            ring: Ring::new(&mut []),
            next: Ref::NONE,
            seq: 0,
            pins: Part::new(0),
            next_framing: Part::new(None),
        }
    }
}

impl Default for BlockRecord<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for BlockRecord<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockRecord").field("size", &self.ring.capacity()).finish_non_exhaustive()
    }
}

impl Node for BlockRecord<'_> {
    #[inline]
    fn next(&mut self) -> &mut Ref {
        &mut self.next
    }
}

impl Deref for Block<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[self.window.start as usize..self.window.end as usize]
    }
}

impl DerefMut for Block<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.window.start as usize..self.window.end as usize]
    }
}
