//! Byte blocks of one size, which move by value.

use core::fmt;
use core::ops::{Deref, DerefMut, Range};

use super::free_list::{Node, Table, Usage};
use super::list::Ref;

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
    records: Table<'m, BlockRecord<'m>>,
}

/// Where a [`BlockPool`] keeps a block that is not out. The pool has an example.
#[derive(Default, bytemuck::Zeroable)]
pub struct BlockRecord<'m> {
    /// `None` is all zeros, so a table of records need not be written to before it is used.
    bytes: Option<&'m mut [u8]>,
    next: Ref,
}

/// Sole access to some bytes of a pool. It must go back to where it came from.
/// [`BlockPool`] has an example.
#[derive(Debug)]
#[must_use = "a block that is dropped is lost to its pool"]
pub struct Block<'m> {
    bytes: &'m mut [u8],
    window: Range<u32>,
    tag: u32,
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
        Some(self.lend(index, 0..self.size, index as u32))
    }

    /// Puts back a block that came from this pool.
    ///
    /// # Panics
    /// If it has another size, or this pool does not miss it.
    pub fn put(&mut self, block: Block<'m>) {
        let index = block.tag as usize;
        let missed = index < self.usage().peak && self.records[index].bytes.is_none();
        assert!(missed && block.bytes.len() == self.size, "the block belongs to another pool");
        self.restore(index, block);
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

    /// Takes a block but leaves it in its record.
    #[inline]
    pub(crate) fn hold(&mut self) -> Option<usize> {
        let cut = self.usage().peak;
        let index = self.records.take()?;
        if index == cut {
            self.records[index].bytes = self.uncut.split_off_mut(..self.size);
        }
        Some(index)
    }

    #[inline]
    pub(crate) fn release(&mut self, index: usize) {
        self.records.remove(index);
    }

    /// A held block's bytes, which are empty while it is lent.
    #[inline]
    pub(crate) fn bytes(&self, index: usize) -> &[u8] {
        self.records[index].bytes.as_deref().unwrap_or_default()
    }

    /// Hands a held block out, with `window` as the part that may be used.
    #[inline]
    pub(crate) fn lend(&mut self, index: usize, window: Range<usize>, tag: u32) -> Block<'m> {
        let bytes = self.records[index].bytes.take().unwrap_or_default();
        Block { bytes, window: window.start as u32..window.end as u32, tag }
    }

    #[inline]
    pub(crate) fn restore(&mut self, index: usize, block: Block<'m>) {
        self.records[index].bytes = Some(block.bytes);
    }
}

impl BlockRecord<'_> {
    /// A record with no block.
    pub const fn new() -> Self {
        Self { bytes: None, next: Ref::NONE }
    }
}

impl Block<'_> {
    /// What its lender knows it by.
    #[inline]
    pub(crate) fn tag(&self) -> u32 {
        self.tag
    }
}

impl fmt::Debug for BlockRecord<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockRecord").finish_non_exhaustive()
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
