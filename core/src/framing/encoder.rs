//! Where a framing writes a frame.

/// Collects the bytes of one frame.
///
/// ```
/// use millpond_core::framing::{Encoder, Framing, LengthField};
///
/// let mut buffer = [0; 16];
/// let mut out = Encoder::new(&mut buffer);
/// LengthField::U16_BE.encode(b"hi", &mut out).unwrap();
/// assert_eq!(out.finish().unwrap().concat(), b"\0\x02hi");
/// ```
#[derive(Debug)]
pub struct Encoder<'b, 'p> {
    buffer: &'b mut [u8],
    /// Keeps counting past the end of the buffer.
    written: usize,
    borrowed: &'p [u8],
    borrowed_at: usize,
}

impl<'b, 'p> Encoder<'b, 'p> {
    /// From this length on, a second copy of a payload costs more than a third slice.
    pub(crate) const BORROW_FROM: usize = 2048;

    /// An encoder that writes to `buffer`.
    #[inline]
    pub fn new(buffer: &'b mut [u8]) -> Self {
        Self { buffer, written: 0, borrowed: &[], borrowed_at: 0 }
    }

    /// Appends a copy of `bytes`.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub fn put(&mut self, bytes: &[u8]) {
        let end = self.written + bytes.len();
        if let Some(room) = self.buffer.get_mut(self.written..end) {
            super::short::copy(room, bytes);
        }
        self.written = end;
    }

    /// Appends some of the payload unchanged, which spares a large one a copy.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub fn put_payload(&mut self, bytes: &'p [u8]) {
        if bytes.len() >= Self::BORROW_FROM && self.borrowed.is_empty() {
            (self.borrowed, self.borrowed_at) = (bytes, self.written);
        } else {
            self.put(bytes);
        }
    }

    /// The size of the frame so far, even if the buffer was too short for it.
    #[inline]
    pub fn size(&self) -> usize {
        self.written + self.borrowed.len()
    }

    /// The frame, in three consecutive parts, or `None` if the buffer was too short.
    #[inline]
    pub fn finish<'r>(self) -> Option<[&'r [u8]; 3]>
    where
        'b: 'r,
        'p: 'r,
    {
        let (before, after) = self.buffer.get(..self.written)?.split_at(self.borrowed_at);
        Some([before, self.borrowed, after])
    }

    /// The size of the frame, if all of it is in the buffer.
    #[inline]
    pub(crate) fn copied(&self) -> Option<usize> {
        (self.borrowed.is_empty() && self.written <= self.buffer.len()).then_some(self.written)
    }

    /// Appends the first `width` bytes of `word`, with one store where there is room for it.
    #[inline]
    pub(crate) fn put_word(&mut self, word: [u8; 8], width: usize) {
        match self.buffer.get_mut(self.written..).and_then(<[u8]>::first_chunk_mut) {
            Some(room) => {
                *room = word;
                self.written += width;
            }
            None => self.put(&word[..width]),
        }
    }
}
