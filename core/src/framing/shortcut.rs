//! The two most common formats, which the engine cuts and frames with no call through a pointer.

use super::{Field, Lines};
use crate::features::absent;

/// What a [`Framing`](super::Framing) comes down to.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortcut {
    /// Nothing that the engine knows.
    None,
    /// A length, and that much payload.
    Prefix(Field),
    /// Those lines.
    Lines(Lines),
}

/// Writes the prefix of a short payload with no branch.
#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    /// It can stamp the lengths below this.
    pub below: usize,
    pub width: u8,
    /// The prefixes of the lengths 1 and 256.
    places: [u64; 2],
}

absent!(Shortcut = Shortcut::None, Stamp = Stamp::NONE);

impl Stamp {
    pub const NONE: Self = Self { below: 0, width: 0, places: [0; 2] };

    /// `longest` is under 65,536.
    #[inline]
    pub fn new(field: Field, longest: usize) -> Self {
        let places = [1, 256].map(|length| u64::from_le_bytes(field.write(length)));
        let below = field.max().min(longest as u64) as usize + 1;
        Self { below, width: field.width() as u8, places }
    }

    /// A word that starts with the prefix.
    #[inline(always)]
    pub fn word(&self, length: u16) -> [u8; 8] {
        let [low, high] = length.to_le_bytes().map(u64::from);
        (low.wrapping_mul(self.places[0]) | high.wrapping_mul(self.places[1])).to_le_bytes()
    }
}

/// The payload and size of the frame at the start of `input`. Whatever is unusual gives `None`,
/// and is left to the framing.
#[inline(always)]
pub(crate) fn cut_prefixed(field: Field, input: &[u8], max_frame: u32) -> Option<(&[u8], usize)> {
    let length = field.read(*input.first_chunk()?);
    let size = (length <= max_frame.into()).then(|| field.width() + length as usize)?;
    Some((input.get(field.width()..size)?, size))
}

/// Like [`cut_prefixed`], for a line.
#[inline(always)]
pub(crate) fn cut_line(input: &[u8], max_frame: usize) -> Option<(&[u8], usize)> {
    let (len, size) = Lines::find_end(input, 0);
    Some((&input[..len], size.filter(|_| len <= max_frame)?))
}
