//! A ring buffer of bytes over borrowed memory.

use core::fmt;
use core::ops::Range;

use crate::features::FAST_PATHS;

/// A queue of bytes that wraps around, so that consuming never moves what is left.
///
/// ```
/// use millpond_core::Ring;
///
/// let mut memory = [0; 4];
/// let mut ring = Ring::new(&mut memory);
/// assert_eq!(ring.push(b"abc"), 3);
/// ring.consume(2);
/// assert_eq!(ring.push(b"defg"), 3);
/// assert_eq!(ring.as_slices(), (&b"cd"[..], &b"ef"[..]));
/// assert_eq!(ring.make_contiguous(), b"cdef");
/// ```
#[derive(Debug, Default, bytemuck::Zeroable)]
pub struct Ring<'m> {
    /// `None` is all zeros, so a table of rings without memory need not be written to.
    bytes: Option<&'m mut [u8]>,
    head: u32,
    len: u32,
}

impl<'m> Ring<'m> {
    /// An empty ring over `bytes`.
    ///
    /// # Panics
    /// If `bytes` is 2 GiB or longer.
    #[inline]
    pub const fn new(bytes: &'m mut [u8]) -> Self {
        assert!(bytes.len() <= i32::MAX as usize, "a ring holds less than 2 GiB");
        Self { bytes: Some(bytes), head: 0, len: 0 }
    }

    /// How many bytes it holds.
    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// Whether it holds nothing.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many bytes it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.memory().len()
    }

    /// How many more bytes fit.
    #[inline]
    pub fn free(&self) -> usize {
        self.capacity() - self.len()
    }

    /// The content, oldest first. The second slice is empty unless the content wraps.
    #[inline]
    pub fn as_slices(&self) -> (&[u8], &[u8]) {
        let front = self.front();
        let wrapped = self.len() - front.len();
        (&self.memory()[front], &self.memory()[..wrapped])
    }

    /// The content up to the point where it wraps.
    #[inline]
    pub fn front_mut(&mut self) -> &mut [u8] {
        let front = self.front();
        &mut self.memory_mut()[front]
    }

    /// Appends as much of `data` as fits, and returns how much that was.
    pub fn push(&mut self, data: &[u8]) -> usize {
        let taken = data.len().min(self.free());
        let mut rest = &data[..taken];
        while !rest.is_empty() {
            let spare = self.spare();
            let (now, later) = rest.split_at(spare.len().min(rest.len()));
            self.memory_mut()[spare][..now.len()].copy_from_slice(now);
            self.len += now.len() as u32;
            rest = later;
        }
        taken
    }

    /// Drops the oldest `count` bytes, or all of them if there are fewer.
    #[inline]
    pub fn consume(&mut self, count: usize) {
        let count = count.min(self.len());
        self.len -= count as u32;
        self.head = if self.len == 0 { 0 } else { self.wrap(self.head as usize + count) as u32 };
    }

    /// The whole content as one slice. Bytes move only if the content wraps.
    #[cfg_attr(feature = "fast-paths", inline(never))]
    pub fn make_contiguous(&mut self) -> &mut [u8] {
        let front = self.front();
        let wrapped = self.len() - front.len();
        if wrapped > 0 {
            // The general `memmove` is large on a microcontroller.
            if FAST_PATHS && front.len() <= self.free() {
                self.memory_mut().copy_within(..wrapped, front.len());
                self.memory_mut().copy_within(front, 0);
            } else {
                // Three reversals rotate in place, in far less code than `rotate_left`.
                let (back, front) = self.memory_mut().split_at_mut(front.start);
                back.reverse();
                front.reverse();
                self.memory_mut().reverse();
            }
            self.head = 0;
        }
        self.front_mut()
    }

    /// Appends formatted text, and says whether all of it fit.
    pub(crate) fn push_text(&mut self, text: fmt::Arguments<'_>) -> bool {
        struct Text<'a, 'm>(&'a mut Ring<'m>);

        impl fmt::Write for Text<'_, '_> {
            fn write_str(&mut self, text: &str) -> fmt::Result {
                (self.0.push(text.as_bytes()) == text.len()).then_some(()).ok_or(fmt::Error)
            }
        }

        fmt::write(&mut Text(self), text).is_ok()
    }

    /// Moves as much of `source` as fits to the end of this ring.
    pub(crate) fn take_from(&mut self, source: &mut Ring<'_>) {
        let (front, back) = source.as_slices();
        let moved = self.push(front) + self.push(back);
        source.consume(moved);
    }

    /// Copies `earlier` into the unused bytes in front of the content, if it fits there.
    pub(crate) fn prepend(&mut self, earlier: &Ring<'_>) -> bool {
        if earlier.len > self.head || earlier.len() > self.free() {
            return false;
        }
        let (front, back) = earlier.as_slices();
        self.head -= earlier.len;
        self.len += earlier.len;
        let head = self.head as usize;
        let (first, second) = self.memory_mut()[head..].split_at_mut(front.len());
        first.copy_from_slice(front);
        second[..back.len()].copy_from_slice(back);
        true
    }

    /// The unused bytes that directly follow the content.
    #[inline]
    pub(crate) fn spare(&self) -> Range<usize> {
        let start = self.wrap(self.head as usize + self.len());
        start..self.capacity().min(start + self.free())
    }

    /// Takes the memory out, for a driver to fill. The content's place is remembered.
    #[inline]
    pub(crate) fn lend(&mut self) -> &'m mut [u8] {
        self.bytes.take().unwrap_or_default()
    }

    /// Takes the memory back, with new content in `filled`, which follows any old content.
    #[inline]
    pub(crate) fn restore(&mut self, bytes: &'m mut [u8], filled: Range<usize>) {
        self.bytes = Some(bytes);
        if self.len == 0 && !filled.is_empty() {
            self.head = filled.start as u32;
        }
        self.len += filled.len() as u32;
    }

    #[inline]
    pub(crate) fn memory(&self) -> &[u8] {
        self.bytes.as_deref().unwrap_or_default()
    }

    #[inline]
    fn memory_mut(&mut self) -> &mut [u8] {
        self.bytes.as_deref_mut().unwrap_or_default()
    }

    #[inline]
    fn front(&self) -> Range<usize> {
        let head = self.head as usize;
        head..self.capacity().min(head + self.len())
    }

    #[inline]
    fn wrap(&self, at: usize) -> usize {
        if at >= self.capacity() { at - self.capacity() } else { at }
    }
}
