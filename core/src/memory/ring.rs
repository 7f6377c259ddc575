//! A ring buffer of bytes over borrowed memory.

use core::fmt;
use core::ops::Range;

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
#[derive(Debug, Default)]
pub struct Ring<'m> {
    bytes: &'m mut [u8],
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
        Self { bytes, head: 0, len: 0 }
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
        self.bytes.len()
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
        (&self.bytes[front], &self.bytes[..wrapped])
    }

    /// The content up to the point where it wraps.
    #[inline]
    pub fn front_mut(&mut self) -> &mut [u8] {
        let front = self.front();
        &mut self.bytes[front]
    }

    /// Appends as much of `data` as fits, and returns how much that was.
    pub fn push(&mut self, data: &[u8]) -> usize {
        let taken = data.len().min(self.free());
        let mut rest = &data[..taken];
        while !rest.is_empty() {
            let spare = self.spare();
            let (now, later) = rest.split_at(spare.len().min(rest.len()));
            self.bytes[spare][..now.len()].copy_from_slice(now);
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
    pub fn make_contiguous(&mut self) -> &mut [u8] {
        if self.front().len() < self.len() {
            self.bytes.rotate_left(core::mem::take(&mut self.head) as usize);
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

    /// The unused bytes that directly follow the content.
    #[inline]
    fn spare(&self) -> Range<usize> {
        let start = self.wrap(self.head as usize + self.len());
        start..self.capacity().min(start + self.free())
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
