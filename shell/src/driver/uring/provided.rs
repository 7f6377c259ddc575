//! The receive blocks that the kernel chooses from.

use std::io;
use std::sync::atomic::{AtomicU16, Ordering};

use io_uring::IoUring;
use io_uring::types::BufRingEntry;
use millpond_core::io::Port;
use millpond_core::pool::Block;

pub(super) const GROUP: u16 = 0;
const ENTRIES: usize = 64;
/// The largest page size of the systems that have io_uring. The ring must start on a page.
const PAGE: usize = 64 * 1024;

/// A buffer ring that is registered with one io_uring, and must outlive it.
pub(super) struct BufferRing {
    /// Only here to be freed. The kernel reads it, so it is reached through `entries` alone.
    _memory: Vec<u8>,
    entries: *mut BufRingEntry,
    tail: u16,
}

// SAFETY: `entries` points into memory that this value owns.
unsafe impl Send for BufferRing {}

/// The blocks that are in the buffer ring, by buffer id.
pub(super) struct Provided<'m> {
    blocks: Vec<Option<Block<'m>>>,
    vacant: Vec<u16>,
}

impl BufferRing {
    pub fn register(ring: &IoUring) -> io::Result<Self> {
        const LEN: usize = ENTRIES * size_of::<BufRingEntry>();
        let mut memory = Vec::<u8>::with_capacity(PAGE + LEN);
        let start = memory.as_mut_ptr();
        let entries = start.wrapping_add(start.addr().wrapping_neg() % PAGE);
        // SAFETY: fewer than `PAGE` bytes were skipped, so `LEN` more are inside the allocation.
        // The memory is page-aligned and stays in place until this value is dropped, after the ring.
        unsafe {
            entries.write_bytes(0, LEN);
            ring.submitter().register_buf_ring_with_flags(
                entries as u64,
                ENTRIES as u16,
                GROUP,
                0,
            )?;
        }
        Ok(Self { _memory: memory, entries: entries.cast(), tail: 0 })
    }
}

impl<'m> Provided<'m> {
    /// Half of the engine's `blocks` at most, which leaves some for receives that it lends one to.
    pub fn new(blocks: usize) -> Self {
        let count = blocks.div_ceil(2).min(ENTRIES);
        Self { blocks: (0..count).map(|_| None).collect(), vacant: (0..count as u16).collect() }
    }

    /// How many the kernel has to choose from.
    #[inline]
    pub fn len(&self) -> usize {
        self.blocks.len() - self.vacant.len()
    }

    /// The block that the kernel put bytes in.
    #[inline]
    pub fn take(&mut self, id: u16) -> Option<Block<'m>> {
        self.vacant.push(id);
        self.blocks[usize::from(id)].take()
    }

    #[inline]
    pub fn refill(&mut self, ring: &mut BufferRing, port: &mut impl Port<'m>) {
        while let Some(&id) = self.vacant.last()
            && let Some(block) = port.take_block()
        {
            self.vacant.pop();
            let block = self.blocks[usize::from(id)].insert(block);
            // SAFETY: the index is inside the ring. No more than `ENTRIES` ids exist and this one
            // was vacant, so the kernel has finished with the entry at the tail. The setters leave
            // alone the first entry's last field, which is the shared tail.
            let entry = unsafe { &mut *ring.entries.add(usize::from(ring.tail) % ENTRIES) };
            entry.set_addr(block.as_mut_ptr() as u64);
            entry.set_len(block.len() as u32);
            entry.set_bid(id);
            ring.tail = ring.tail.wrapping_add(1);
        }
        // SAFETY: the tail is an aligned `u16` in the ring's memory, which the kernel only reads.
        let tail = unsafe { AtomicU16::from_ptr(BufRingEntry::tail(ring.entries).cast_mut()) };
        tail.store(ring.tail, Ordering::Release);
    }
}
