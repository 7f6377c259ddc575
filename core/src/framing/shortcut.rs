//! The two most common formats, which the engine cuts and frames with no call through a pointer.

use core::ops::Range;

use super::{Field, Lines};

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

impl Shortcut {
    /// The payload and size of the frame at the start of `input`, which may not all be there.
    /// Whatever is unusual gives `None`, and is left to the framing.
    #[inline(always)]
    pub(crate) fn cut(self, input: &[u8], max_frame: usize) -> Option<(Range<usize>, usize)> {
        match self {
            Self::None => None,
            Self::Prefix(prefix) => {
                let length = prefix.read(*input.first_chunk()?);
                let size =
                    (length <= max_frame as u64).then(|| prefix.width() + length as usize)?;
                Some((prefix.width()..size, size))
            }
            Self::Lines(_) => {
                let (len, size) = Lines::measure(input, 0);
                Some((0..len, size.filter(|_| len <= max_frame)?))
            }
        }
    }
}
