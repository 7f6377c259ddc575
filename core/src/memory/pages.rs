//! The one pool of equal, reference-counted pages that holds all waiting bytes.
//!
//! Bytes are appended to a *log*, which runs on through linked pages. A page is freed when no
//! extent has bytes in it any more. The lowest free page is always taken first, so the memory in
//! use stays warm, and a long extent mostly lies in one piece.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::arena::{Arena, words};
use crate::features::COUNTERS;
use crate::pool::{Ref, Usage};

pub(crate) struct Pages<'m> {
    bytes: &'m mut [u8],
    /// A page's size, as a power of two.
    shift: u32,
    info: &'m mut [PageInfo],
    /// A bit for each page that is in use. No word before `search_from` has a free one.
    taken: &'m mut [u32],
    search_from: usize,
    used: usize,
    peak: usize,
    /// Those with [`Role::Chain`].
    chained: usize,
    /// The most that had that role at once, and the most that had another.
    peaks: [usize; 2],
    /// The logs that all connections share, for output and for segments.
    shared: [Log; 2],
}

/// What a page holds. A log never continues in a page with another role.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Output = 1,
    Segments,
    /// Bytes that no peer's reading will free: input, and the outbox.
    Chain,
}

/// Where a log ends. It holds no page: once that page is freed, the log starts in a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Log(u32);

/// Consecutive bytes of a log.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Extent {
    pub start: u32,
    pub len: u32,
}

/// An extent that was just appended. It must be [held](Pages::hold) at least once.
pub(crate) struct Span {
    extent: Extent,
    /// The end of the bytes that it continues, if it does.
    follows: Log,
    end: Log,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PageInfo {
    /// The extents that have bytes in it.
    refs: u32,
    next: Ref,
    filled: u16,
    /// A [`Role`], or 0 if it is free.
    role: u16,
}

impl Log {
    pub const NEW: Self = Self(0);
}

impl Span {
    #[inline]
    pub fn extent(&self) -> Extent {
        self.extent
    }

    #[inline]
    pub fn end(&self) -> Log {
        self.end
    }

    /// Whether it directly follows an extent that ends at `end`.
    #[inline]
    pub fn follows(&self, end: Log) -> bool {
        self.follows == end && end != Log::NEW
    }
}

impl<'m> Pages<'m> {
    pub const MAX_SIZE: usize = 4096;

    pub const fn words(count: usize) -> usize {
        words::<PageInfo>(count) + words::<u32>(count.div_ceil(32))
    }

    /// Pages of `size` bytes, which is a power of two. `bytes` are aligned for any record.
    pub fn new(bytes: &'m mut [u8], size: usize, arena: &mut Arena<'m>) -> Self {
        let count = bytes.len() / size;
        Self {
            bytes,
            shift: size.trailing_zeros(),
            info: arena.table(count),
            taken: arena.zeroed(count.div_ceil(32)),
            search_from: 0,
            used: 0,
            peak: 0,
            chained: 0,
            peaks: [0; 2],
            shared: [Log::NEW; 2],
        }
    }

    #[inline]
    pub fn size(&self) -> usize {
        1 << self.shift
    }

    #[inline]
    pub fn usage(&self) -> Usage {
        Usage { used: self.used, peak: self.peak, capacity: self.info.len() }
    }

    /// The bytes of all pages, of those with [`Role::Chain`], and of the others.
    #[inline]
    pub fn byte_usage(&self) -> [Usage; 3] {
        let counts = [
            (self.used, self.peak),
            (self.chained, self.peaks[0]),
            (self.used - self.chained, self.peaks[1]),
        ];
        counts.map(|(used, peak)| Usage {
            used: used << self.shift,
            peak: peak << self.shift,
            capacity: self.bytes.len(),
        })
    }

    #[inline]
    pub fn free(&self) -> usize {
        self.info.len() - self.used
    }

    /// The pages that would be free if every peer read all its output.
    pub fn reclaimable(&self) -> usize {
        self.info.len() - self.chained
    }

    /// The most pages that appending `len` bytes can take.
    #[inline]
    pub fn needed_for(&self, len: usize) -> usize {
        (len + self.size() - 1) >> self.shift
    }

    /// Adds `len` bytes, at least one, to `log`, or with `None` to the shared log for `role`. The
    /// caller has checked the room.
    #[inline]
    pub fn append(&mut self, log: Option<&mut Log>, role: Role, len: usize) -> Span {
        let shared = usize::from(role == Role::Segments);
        let end = log.as_deref().copied().unwrap_or(self.shared[shared]);
        let (follows, mut page) = match self.last_page(end, role) {
            Some(page) => (end, page),
            None => (Log::NEW, self.take(role)),
        };
        if usize::from(self.info[page].filled) == self.size() {
            page = self.take_next(page, role);
        }
        let filled = usize::from(self.info[page].filled);
        let (start, mut fill) = ((page << self.shift) + filled, filled + len);
        while fill > self.size() {
            fill -= self.size();
            page = self.take_next(page, role);
        }
        self.info[page].filled = fill as u16;
        let end = Log(((page << self.shift) + fill) as u32);
        *log.unwrap_or(&mut self.shared[shared]) = end;
        Span { extent: Extent { start: start as u32, len: len as u32 }, follows, end }
    }

    /// Counts one more extent in a span's pages. With `extends`, it is the extent that the span
    /// follows, which is counted already in a page that they share.
    #[inline]
    pub fn hold(&mut self, span: &Span, extends: bool) {
        let start = span.extent.start as usize;
        let (mut page, last) = (start >> self.shift, (span.end.0 as usize - 1) >> self.shift);
        if !extends || start & (self.size() - 1) == 0 {
            self.info[page].refs += 1;
        }
        while page != last {
            page = self.next(page);
            self.info[page].refs += 1;
        }
    }

    /// Copies `parts` to the start of `extent`.
    #[inline]
    pub fn write(&mut self, mut extent: Extent, parts: &[&[u8]]) {
        let mut room = 0..0;
        for mut part in parts.iter().copied() {
            while !part.is_empty() {
                if room.is_empty() {
                    room = self.take_run(&mut extent);
                }
                let now;
                (now, part) = part.split_at(part.len().min(room.len()));
                self.bytes[room.start..][..now.len()].copy_from_slice(now);
                room.start += now.len();
            }
        }
    }

    /// The first bytes of `extent` that lie side by side. The extent moves past them.
    #[inline]
    pub fn read(&self, extent: &mut Extent) -> &[u8] {
        &self.bytes[self.take_run(extent)]
    }

    /// The record at `start`, which lies in one page.
    #[inline]
    pub fn record<T: Pod>(&self, start: usize) -> &T {
        bytemuck::from_bytes(&self.bytes[start..start + size_of::<T>()])
    }

    #[inline]
    pub fn record_mut<T: Pod>(&mut self, start: usize) -> &mut T {
        bytemuck::from_bytes_mut(&mut self.bytes[start..start + size_of::<T>()])
    }

    /// Drops `count` bytes from the front of a held extent, and lets go of the pages that it leaves.
    #[inline]
    pub fn consume(&mut self, extent: &mut Extent, mut count: usize) {
        while count > 0 {
            let page = extent.start as usize >> self.shift;
            let in_page = ((page + 1) << self.shift) - extent.start as usize;
            let step = count.min(in_page);
            count -= step;
            extent.len -= step as u32;
            extent.start += step as u32;
            if step == in_page && extent.len > 0 {
                extent.start = (self.next(page) << self.shift) as u32;
            }
            if step == in_page || extent.len == 0 {
                self.unref(page);
            }
        }
    }

    /// Adds one to `tally` for each page that `extent` holds.
    pub fn tally(&self, extent: Extent, tally: &mut [u32]) {
        let mut rest = extent;
        while rest.len > 0 {
            let run = self.take_run(&mut rest);
            tally[run.start >> self.shift..self.needed_for(run.end)]
                .iter_mut()
                .for_each(|refs| *refs += 1);
        }
    }

    /// Panics unless `tally` has each page's reference count.
    pub fn audit(&self, tally: &[u32]) {
        let (mut used, mut chained) = (0, 0);
        for (page, &refs) in tally.iter().enumerate() {
            let taken = self.taken[page / 32] >> (page % 32) & 1 == 1;
            assert_eq!(taken, refs > 0, "a page is lost, or is free while in use");
            assert!(!taken || self.info[page].refs == refs, "a page's reference count is wrong");
            used += usize::from(taken);
            chained += usize::from(taken && self.info[page].role == Role::Chain as u16);
        }
        assert_eq!((used, chained), (self.used, self.chained), "the counts of pages are wrong");
    }

    /// The page in which a log can go on. A stale log may find another's last page, which is
    /// harmless: whichever appends first keeps the page.
    #[inline]
    fn last_page(&self, Log(end): Log, role: Role) -> Option<usize> {
        let page = (end as usize).checked_sub(1)? >> self.shift;
        let info = &self.info[page];
        let at_end = (page << self.shift) + usize::from(info.filled) == end as usize;
        (at_end && info.role == role as u16 && info.next.is_none()).then_some(page)
    }

    #[inline]
    fn take_run(&self, extent: &mut Extent) -> Range<usize> {
        let (start, end) = (extent.start as usize, extent.start as usize + extent.len as usize);
        let mut page = start >> self.shift;
        while (page + 1) << self.shift < end {
            let next = self.next(page);
            if next != page + 1 {
                let run = start..(page + 1) << self.shift;
                *extent =
                    Extent { start: (next << self.shift) as u32, len: (end - run.end) as u32 };
                return run;
            }
            page = next;
        }
        extent.len = 0;
        start..end
    }

    #[inline]
    fn next(&self, page: usize) -> usize {
        self.info[page].next.get().expect("the log goes on")
    }

    #[inline]
    fn take_next(&mut self, page: usize, role: Role) -> usize {
        let next = self.take(role);
        self.info[page].next = Ref::to(next);
        next
    }

    #[inline]
    fn take(&mut self, role: Role) -> usize {
        while self.taken[self.search_from] == u32::MAX {
            self.search_from += 1;
        }
        let bit = self.taken[self.search_from].trailing_ones();
        self.taken[self.search_from] |= 1 << bit;
        let page = self.search_from * 32 + bit as usize;
        self.info[page] = PageInfo { refs: 0, next: Ref::NONE, filled: 0, role: role as u16 };
        self.used += 1;
        self.peak = self.peak.max(self.used);
        self.chained += usize::from(role == Role::Chain);
        if COUNTERS {
            self.peaks =
                [self.peaks[0].max(self.chained), self.peaks[1].max(self.used - self.chained)];
        }
        page
    }

    #[inline]
    fn unref(&mut self, page: usize) {
        let info = &mut self.info[page];
        info.refs -= 1;
        if info.refs == 0 {
            self.chained -= usize::from(core::mem::take(&mut info.role) == Role::Chain as u16);
            self.used -= 1;
            self.taken[page / 32] &= !(1 << (page % 32));
            self.search_from = self.search_from.min(page / 32);
        }
    }
}
