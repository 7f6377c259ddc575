//! Contiguous working buffers, which move to a driver or a worker by value.
//!
//! A buffer is normally given back in the turn that filled it. A bounded number may be *retained*
//! for longer to save a copy: while a large frame arrives, or while a payload that a hook passed
//! on unchanged is sent from where it arrived. If none can be retained, the bytes go to pages.

use core::num::NonZeroU32;
use core::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::arena::{Arena, cut, words};
use crate::features::{BUFFER_POOLS, FORWARDING};
use crate::pool::{Block, BlockPool, BlockRecord, Usage};

pub(crate) struct Buffers<'m> {
    pools: [BlockPool<'m>; BufferKind::COUNT],
    /// The index of each pool's first buffer.
    firsts: [u32; BufferKind::COUNT],
    retained: [u16; BufferKind::COUNT],
    info: &'m mut [BufferInfo],
    headroom: usize,
    /// The buffer whose frames the handler is being given, and the address of its content.
    exposed: Option<(BufferId, usize)>,
}

/// What a buffer is for. Those that can be pinned come first, so that their ids are small.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BufferKind {
    /// Holds a largest frame. One is always free, to put together a frame that is in pages.
    Frame,
    /// Where a receive lands. It has headroom, for the unfinished frame from the receive before.
    Receive,
    /// A job's input and replies.
    Job,
    /// A small one, of which there is one for every connection. It keeps a short leftover, and a
    /// receive lands in it when no receive block is free.
    Own,
}

/// The size and number of the buffers of each [`BufferKind`].
pub(crate) type BufferLayout = [(usize, usize); BufferKind::COUNT];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BufferId(NonZeroU32);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BufferInfo {
    start: u32,
    end: u32,
    /// Its holder, and the segments that pin it.
    refs: u32,
    /// The [`BufferId`] after it in its holder's list, or 0.
    next: u32,
    /// The receive that filled it.
    seq: u16,
    kind: u8,
    retained: u8,
}

impl BufferKind {
    const COUNT: usize = 4;
}

impl BufferId {
    #[inline]
    pub fn from_bits(bits: u32) -> Option<Self> {
        NonZeroU32::new(bits).map(Self)
    }

    #[inline]
    pub fn to_bits(self) -> u32 {
        self.0.get()
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

impl<'m> Buffers<'m> {
    pub const fn words(count: usize) -> usize {
        words::<BufferInfo>(count)
    }

    pub fn new(
        layout: BufferLayout,
        headroom: usize,
        mut bytes: &'m mut [u8],
        mut records: &'m mut [BlockRecord<'m>],
        arena: &mut Arena<'m>,
    ) -> Self {
        let (mut firsts, mut total) = ([0; BufferKind::COUNT], 0);
        let pools = core::array::from_fn(|kind| {
            let (size, count) = layout[kind];
            firsts[kind] = total as u32;
            total += count;
            BlockPool::new(cut(&mut bytes, size * count), size, cut(&mut records, count))
        });
        let (info, retained) = (arena.table(total), [0; BufferKind::COUNT]);
        Self { pools, firsts, retained, info, headroom, exposed: None }
    }

    #[inline]
    pub fn usage(&self, kind: BufferKind) -> Usage {
        self.pools[kind as usize].usage()
    }

    #[inline]
    pub fn size(&self, kind: BufferKind) -> usize {
        self.pools[kind as usize].block_size()
    }

    /// The room in front of the bytes of a receive.
    #[inline]
    pub fn headroom(&self) -> usize {
        self.headroom
    }

    /// An empty buffer, whose content will start at `start`.
    #[inline]
    pub fn take(&mut self, kind: BufferKind, start: usize) -> Option<BufferId> {
        let index = self.firsts[kind as usize] + self.pools[kind as usize].hold()? as u32;
        let (start, kind) = (start as u32, kind as u8);
        self.info[index as usize] =
            BufferInfo { start, end: start, refs: 1, kind, ..Zeroable::zeroed() };
        BufferId::from_bits(index + 1)
    }

    /// A receive block for a driver, which will fill at most `limit` bytes of it.
    #[inline]
    pub fn take_receive_block(&mut self, limit: usize) -> Option<Block<'m>> {
        let buffer = BUFFER_POOLS.then(|| self.take(BufferKind::Receive, self.headroom))??;
        Some(self.lend_spare(buffer, limit))
    }

    /// Drops one reference. The last frees the buffer.
    #[inline]
    pub fn release(&mut self, buffer: BufferId) {
        let ((kind, index), info) = (self.locate(buffer), &mut self.info[buffer.index()]);
        info.refs -= 1;
        if info.refs == 0 {
            self.retained[kind] -= u16::from(info.retained);
            self.pools[kind].release(index);
        }
    }

    #[inline]
    pub fn is(&self, buffer: BufferId, kind: BufferKind) -> bool {
        self.info[buffer.index()].kind == kind as u8
    }

    #[inline]
    pub fn len(&self, buffer: BufferId) -> usize {
        self.range(buffer).len()
    }

    #[inline]
    pub fn content(&self, buffer: BufferId) -> &[u8] {
        &self.memory(buffer)[self.range(buffer)]
    }

    /// The whole buffer, whatever its content.
    #[inline]
    pub fn memory(&self, buffer: BufferId) -> &[u8] {
        let (kind, index) = self.locate(buffer);
        self.pools[kind].bytes(index)
    }

    /// The unused bytes after the content.
    #[inline]
    pub fn spare(&self, buffer: BufferId) -> usize {
        self.pools[self.locate(buffer).0].block_size() - self.range(buffer).end
    }

    /// The bytes in front of the content that may be written.
    #[inline]
    pub fn room_in_front(&self, buffer: BufferId) -> usize {
        if self.is_pinned(buffer) { 0 } else { self.range(buffer).start }
    }

    #[inline]
    pub fn consume(&mut self, buffer: BufferId, count: usize) {
        self.info[buffer.index()].start += count as u32;
    }

    /// Adds `len` bytes after the content, which `write` sets.
    pub fn append(&mut self, buffer: BufferId, len: usize, write: impl FnOnce(&Self, &mut [u8])) {
        let mut block = self.lend_spare(buffer, len);
        write(self, &mut block);
        self.restore(block, len);
    }

    /// Adds `len` bytes in front of the content, which `write` sets.
    pub fn prepend(&mut self, buffer: BufferId, len: usize, write: impl FnOnce(&Self, &mut [u8])) {
        self.info[buffer.index()].start -= len as u32;
        let start = self.range(buffer).start;
        let mut block = self.lend(buffer, start..start + len);
        write(self, &mut block);
        self.restore(block, 0);
    }

    /// Moves the content of `from`, which fits, to the end of `to`, and releases `from`.
    pub fn move_to_end(&mut self, from: BufferId, to: BufferId) {
        self.append(to, self.len(from), |this, room| room.copy_from_slice(this.content(from)));
        self.release(from);
    }

    /// Hands out up to `limit` of the unused bytes after the content.
    #[inline]
    pub fn lend_spare(&mut self, buffer: BufferId, limit: usize) -> Block<'m> {
        let end = self.range(buffer).end;
        self.lend(buffer, end..end + limit.min(self.spare(buffer)))
    }

    #[inline]
    pub fn lend_content(&mut self, buffer: BufferId) -> Block<'m> {
        self.lend(buffer, self.range(buffer))
    }

    /// Hands out the content, and lets [`pin`](Self::pin) find payloads in it until it is restored.
    #[inline]
    pub fn expose(&mut self, buffer: BufferId) -> Block<'m> {
        let block = self.lend_content(buffer);
        if FORWARDING {
            self.exposed = Some((buffer, block.as_ptr().addr()));
        }
        block
    }

    /// Takes a block back, with `filled` more bytes of content. Its buffer is still held.
    #[inline]
    pub fn restore(&mut self, block: Block<'m>, filled: usize) -> BufferId {
        assert!(filled <= block.len(), "more bytes were reported than the block holds");
        let buffer = BufferId::from_bits(block.tag()).expect("the block is not this engine's");
        let (kind, index) = self.locate(buffer);
        self.pools[kind].restore(index, block);
        self.info[buffer.index()].end += filled as u32;
        self.exposed = None;
        buffer
    }

    /// Keeps the exposed buffer for a segment, if `payload` lies in it and is worth sending from
    /// there. Returns where it is.
    #[inline]
    pub fn pin(&mut self, payload: &[u8]) -> Option<(BufferId, Range<usize>)> {
        let (buffer, content) = self.exposed.filter(|_| FORWARDING)?;
        let offset = payload.as_ptr().addr().wrapping_sub(content);
        // Short slices would cost the kernel more than their copies cost us.
        let worth_it = payload.len() > self.headroom / 2 && offset < self.len(buffer);
        (worth_it && self.try_retain(buffer)).then(|| {
            self.info[buffer.index()].refs += 1;
            let start = self.range(buffer).start + offset;
            (buffer, start..start + payload.len())
        })
    }

    /// Whether output is being sent from it, so that it must not be lent.
    #[inline]
    pub fn is_pinned(&self, buffer: BufferId) -> bool {
        FORWARDING && self.info[buffer.index()].refs > 1
    }

    #[inline]
    pub fn is_retained(&self, buffer: BufferId) -> bool {
        BUFFER_POOLS && self.info[buffer.index()].retained != 0
    }

    /// Lets a buffer stay in use past this turn, unless too many of its kind do.
    pub fn try_retain(&mut self, buffer: BufferId) -> bool {
        let kind = self.locate(buffer).0;
        if !self.is_retained(buffer) && self.retained[kind] < self.max_retained(kind) {
            self.retained[kind] += 1;
            self.info[buffer.index()].retained = 1;
        }
        self.is_retained(buffer)
    }

    /// Whether at most half of the buffers of `kind` that may be retained are.
    pub fn is_plentiful(&self, kind: BufferKind) -> bool {
        self.retained[kind as usize] <= self.max_retained(kind as usize) / 2
    }

    /// The buffer after this one in its holder's list.
    #[inline]
    pub fn next(&self, buffer: BufferId) -> Option<BufferId> {
        BufferId::from_bits(self.info[buffer.index()].next)
    }

    #[inline]
    pub fn set_next(&mut self, buffer: BufferId, next: Option<BufferId>) {
        self.info[buffer.index()].next = next.map_or(0, BufferId::to_bits);
    }

    /// The list that starts at `first`.
    pub fn list(&self, first: Option<BufferId>) -> impl Iterator<Item = BufferId> {
        core::iter::successors(first, |&buffer| self.next(buffer))
    }

    pub fn seq(&self, buffer: BufferId) -> u16 {
        self.info[buffer.index()].seq
    }

    pub fn set_seq(&mut self, buffer: BufferId, seq: u16) {
        self.info[buffer.index()].seq = seq;
    }

    /// Panics unless `tally` has the references of each buffer, apart from `lent` that are out.
    pub fn audit(&self, tally: &[u32], lent: usize) {
        let mut out = 0;
        for (kind, pool) in self.pools.iter().enumerate() {
            let (mut used, mut retained) = (0, 0);
            for index in 0..pool.usage().peak {
                let id = self.firsts[kind] as usize + index;
                let (info, is_out) = (self.info[id], pool.bytes(index).is_empty());
                assert_eq!(info.refs, tally[id].max(is_out.into()), "a buffer's count is wrong");
                out += usize::from(is_out);
                used += usize::from(info.refs > 0);
                retained += u16::from(info.refs > 0 && info.retained != 0);
            }
            assert_eq!(
                (used, retained),
                (pool.usage().used, self.retained[kind]),
                "a buffer is lost"
            );
        }
        assert_eq!(out, lent, "a block is lost");
    }

    /// A driver may keep half of the receive blocks in stock, and needs some to refill with.
    fn max_retained(&self, kind: usize) -> u16 {
        let count = self.pools[kind].usage().capacity as u16;
        match kind {
            _ if kind == BufferKind::Frame as usize => count - 1,
            _ if kind == BufferKind::Receive as usize => count / 3,
            _ => 0,
        }
    }

    #[inline]
    fn lend(&mut self, buffer: BufferId, window: Range<usize>) -> Block<'m> {
        let (kind, index) = self.locate(buffer);
        self.pools[kind].lend(index, window, buffer.to_bits())
    }

    #[inline]
    fn range(&self, buffer: BufferId) -> Range<usize> {
        let info = &self.info[buffer.index()];
        info.start as usize..info.end as usize
    }

    /// Its pool, and its index there.
    #[inline]
    fn locate(&self, buffer: BufferId) -> (usize, usize) {
        let kind = usize::from(self.info[buffer.index()].kind) % BufferKind::COUNT;
        (kind, buffer.index() - self.firsts[kind] as usize)
    }
}
