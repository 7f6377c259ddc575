//! A queue of bytes in pages of its own.

use super::pages::{Extent, Log, Pages, Role};
use crate::framing::total_len;

#[derive(Debug)]
pub(crate) struct Chain {
    content: Extent,
    log: Log,
}

impl Chain {
    pub const EMPTY: Self = Self { content: Extent { start: 0, len: 0 }, log: Log::NEW };

    #[inline]
    pub fn len(&self) -> usize {
        self.content.len as usize
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.content.len == 0
    }

    /// Appends `parts`, which are not all empty. The caller has checked the room.
    pub fn push(&mut self, pages: &mut Pages<'_>, parts: &[&[u8]]) {
        let span = pages.append(Some(&mut self.log), Role::Chain, total_len(parts));
        pages.hold(&span, !self.is_empty());
        pages.write(span.extent(), parts);
        if self.is_empty() {
            self.content.start = span.extent().start;
        }
        self.content.len += span.extent().len;
    }

    /// Copies the first bytes to `into`, as far as there are any, and says how many.
    pub fn peek(&self, pages: &Pages<'_>, mut into: &mut [u8]) -> usize {
        let count = self.len().min(into.len());
        let mut rest = self.front(count);
        while rest.len > 0 {
            let run = pages.read(&mut rest);
            let room;
            (room, into) = into.split_at_mut(run.len());
            room.copy_from_slice(run);
        }
        count
    }

    /// Replaces the first bytes with `bytes`.
    pub fn overwrite(&self, pages: &mut Pages<'_>, bytes: &[u8]) {
        pages.write(self.front(bytes.len()), &[bytes]);
    }

    /// Drops the first `count` bytes.
    pub fn consume(&mut self, pages: &mut Pages<'_>, count: usize) {
        pages.consume(&mut self.content, count);
        if self.is_empty() {
            self.log = Log::NEW;
        }
    }

    pub fn tally(&self, pages: &Pages<'_>, tally: &mut [u32]) {
        pages.tally(self.content, tally);
    }

    fn front(&self, len: usize) -> Extent {
        Extent { len: len as u32, ..self.content }
    }
}
