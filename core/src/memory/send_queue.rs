//! One connection's unsent bytes, as a list of segments.
//!
//! A segment is an extent of pages, which a broadcast's members share, or a forwarded payload in
//! the buffer that it arrived in. The segments themselves lie in pages too, so they have no limit
//! of their own. Queued bytes are never moved or changed.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::buffers::{BufferId, Buffers};
use super::pages::{Extent, Log, Pages, Role, Span};
use crate::features::FORWARDING;
use crate::pool::Ref;

#[derive(Debug)]
pub(crate) struct SendQueue {
    /// The addresses of its first and last segments.
    head: Ref,
    tail: Ref,
    /// Where the last segment ends, if that is in pages, and who sent it.
    end: Log,
    last_source: Source,
    len: u32,
    replies: u32,
    /// The logs for [`Placement::Own`].
    output_log: Log,
    segment_log: Log,
}

/// Who sent some output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// One of the connection's own hooks.
    Reply,
    Other,
}

/// Which pages new bytes go to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placement {
    /// Those that all connections share, so that a turn's replies lie side by side.
    Shared,
    /// Pages of its own, so that a slow reader cannot pin a shared page with every few bytes.
    Own,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Segment {
    extent: Extent,
    next: Ref,
    /// The [`BufferId`] that the extent is in, or 0 if it is in pages.
    buffer: u16,
    is_reply: u16,
}

impl SendQueue {
    pub const SEGMENT_SIZE: usize = size_of::<Segment>();
    pub const EMPTY: Self = Self {
        head: Ref::NONE,
        tail: Ref::NONE,
        end: Log::NEW,
        last_source: Source::Reply,
        len: 0,
        replies: 0,
        output_log: Log::NEW,
        segment_log: Log::NEW,
    };

    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many of its bytes are from [`Source::Reply`].
    #[inline]
    pub fn replies(&self) -> usize {
        self.replies as usize
    }

    /// Copies `parts`, which total `len` bytes, to the end. The caller has checked that there are
    /// pages for them, and one more.
    pub fn push(
        &mut self,
        pages: &mut Pages<'_>,
        (parts, len): (&[&[u8]], usize),
        source: Source,
        placement: Placement,
    ) {
        if len > 0 {
            let log = (placement == Placement::Own).then_some(&mut self.output_log);
            let span = pages.append(log, Role::Output, len);
            pages.write(span.extent(), parts);
            self.attach(pages, &span, source, placement);
        }
    }

    /// Adds bytes that are in pages already. That takes at most one segment.
    pub fn attach(
        &mut self,
        pages: &mut Pages<'_>,
        span: &Span,
        source: Source,
        placement: Placement,
    ) {
        let extent = span.extent();
        let tail = self.tail.get().filter(|_| span.follows(self.end) && source == self.last_source);
        pages.hold(span, tail.is_some());
        match tail {
            Some(tail) => pages.record_mut::<Segment>(tail).extent.len += extent.len,
            None => self.push_segment(pages, extent, 0, source, placement),
        }
        self.grow(span.end(), source, extent.len);
    }

    /// Adds bytes that stay in `buffer`, which the caller has pinned.
    #[inline]
    pub fn attach_pinned(
        &mut self,
        pages: &mut Pages<'_>,
        (buffer, range): (BufferId, Range<usize>),
        source: Source,
    ) {
        let extent = Extent { start: range.start as u32, len: range.len() as u32 };
        self.push_segment(pages, extent, buffer.to_bits() as u16, source, Placement::Shared);
        self.grow(Log::NEW, source, extent.len);
    }

    /// The bytes, in order.
    #[inline]
    pub fn slices<'a, 'm>(
        &self,
        pages: &'a Pages<'m>,
        buffers: &'a Buffers<'m>,
    ) -> impl Iterator<Item = &'a [u8]> + use<'a, 'm> {
        let mut rest = Segment { next: self.head, ..Segment::zeroed() };
        core::iter::from_fn(move || {
            if rest.extent.len == 0 {
                rest = *pages.record(rest.next.get()?);
            }
            let Some(buffer) = rest.pinned() else { return Some(pages.read(&mut rest.extent)) };
            let len = core::mem::take(&mut rest.extent.len) as usize;
            Some(&buffers.memory(buffer)[rest.extent.start as usize..][..len])
        })
    }

    /// Drops the first `count` bytes.
    pub fn consume(&mut self, pages: &mut Pages<'_>, buffers: &mut Buffers<'_>, mut count: usize) {
        self.len -= count as u32;
        while let Some(head) = self.head.get().filter(|_| count > 0) {
            let mut segment: Segment = *pages.record(head);
            let step = segment.extent.len.min(count as u32);
            count -= step as usize;
            self.replies -= step * u32::from(segment.is_reply);
            match segment.pinned() {
                None => pages.consume(&mut segment.extent, step as usize),
                Some(buffer) => {
                    segment.extent.start += step;
                    segment.extent.len -= step;
                    if segment.extent.len == 0 {
                        buffers.release(buffer);
                    }
                }
            }
            if segment.extent.len > 0 {
                *pages.record_mut(head) = segment;
            } else {
                self.head = segment.next;
                pages.consume(&mut Segment::at(head), Self::SEGMENT_SIZE);
            }
        }
        if self.is_empty() {
            *self = Self::EMPTY;
        }
    }

    /// Adds its references to the counts for `pages`, and for `buffers`.
    pub fn tally(&self, pages: &Pages<'_>, page_refs: &mut [u32], buffer_refs: &mut [u32]) {
        let (mut next, mut lens) = (self.head, (0, 0));
        while let Some(address) = next.get() {
            let segment: &Segment = pages.record(address);
            pages.tally(Segment::at(address), page_refs);
            match segment.pinned() {
                Some(buffer) => buffer_refs[buffer.index()] += 1,
                None => pages.tally(segment.extent, page_refs),
            }
            let len = segment.extent.len;
            (next, lens) =
                (segment.next, (lens.0 + len, lens.1 + len * u32::from(segment.is_reply)));
        }
        assert_eq!(lens, (self.len, self.replies), "a queue's lengths are wrong");
    }

    #[inline]
    fn grow(&mut self, end: Log, source: Source, len: u32) {
        (self.end, self.last_source) = (end, source);
        self.len += len;
        self.replies += len * u32::from(source == Source::Reply);
    }

    #[inline]
    fn push_segment(
        &mut self,
        pages: &mut Pages<'_>,
        extent: Extent,
        buffer: u16,
        source: Source,
        placement: Placement,
    ) {
        let log = (placement == Placement::Own).then_some(&mut self.segment_log);
        let span = pages.append(log, Role::Segments, Self::SEGMENT_SIZE);
        pages.hold(&span, false);
        let (address, is_reply) = (span.extent().start as usize, (source == Source::Reply).into());
        *pages.record_mut(address) = Segment { extent, next: Ref::NONE, buffer, is_reply };
        match core::mem::replace(&mut self.tail, Ref::to(address)).get() {
            Some(tail) => pages.record_mut::<Segment>(tail).next = self.tail,
            None => self.head = self.tail,
        }
    }
}

impl Segment {
    /// The bytes that the segment at `address` itself takes.
    #[inline]
    fn at(address: usize) -> Extent {
        Extent { start: address as u32, len: size_of::<Self>() as u32 }
    }

    #[inline]
    fn pinned(&self) -> Option<BufferId> {
        BufferId::from_bits(self.buffer.into()).filter(|_| FORWARDING)
    }
}
