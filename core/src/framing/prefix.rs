//! A length of 1 to 8 bytes on the wire.

/// The width and byte order of a length field. It is read and written as a whole word.
///
/// ```
/// use millpond_core::framing::{Framing, LengthField, Prefix, Shape};
///
/// assert_eq!(LengthField::U16_BE.shape(), Shape::Prefixed(Prefix::new(2, true)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix {
    /// The bits of a word that the field does not take.
    unused_bits: u8,
    big_endian: bool,
}

/// Writes the prefix of a short payload with no branch.
#[derive(Clone, Copy)]
pub(crate) struct PrefixWriter {
    /// It can write the lengths below this.
    limit: usize,
    width: u8,
    /// The prefixes of the lengths 1 and 256.
    places: [u64; 2],
}

impl Prefix {
    /// A field of `width` bytes.
    ///
    /// # Panics
    /// Unless `width` is 1 to 8.
    pub const fn new(width: u8, big_endian: bool) -> Self {
        assert!(width >= 1 && width <= 8, "a length field is 1 to 8 bytes wide");
        Self { unused_bits: 64 - 8 * width, big_endian }
    }

    #[inline(always)]
    pub(crate) const fn width(self) -> usize {
        8 - (self.unused_bits as usize / 8) % 8
    }

    /// The largest value that it holds.
    #[inline(always)]
    pub(crate) const fn max(self) -> u64 {
        u64::MAX.wrapping_shr(self.unused_bits as u32)
    }

    /// The value in the first bytes of `word`.
    #[inline(always)]
    pub(crate) fn read(self, word: [u8; 8]) -> u64 {
        match self.big_endian {
            true => u64::from_be_bytes(word).wrapping_shr(self.unused_bits.into()),
            false => u64::from_le_bytes(word) & self.max(),
        }
    }

    /// A word that starts with `value`.
    #[inline(always)]
    pub(crate) fn write(self, value: u64) -> [u8; 8] {
        match self.big_endian {
            true => value.wrapping_shl(self.unused_bits.into()).to_be_bytes(),
            false => value.to_le_bytes(),
        }
    }

    /// The payload and size of the frame at the start of `input`. Whatever is unusual gives
    /// `None`, and is left to the framing.
    #[inline(always)]
    pub(crate) fn split(self, input: &[u8], max_frame: u32) -> Option<(&[u8], usize)> {
        let length = self.read(*input.first_chunk()?);
        let size = (length <= max_frame.into()).then(|| self.width() + length as usize)?;
        Some((input.get(self.width()..size)?, size))
    }
}

impl PrefixWriter {
    /// One that can write no length.
    pub const NONE: Self = Self { limit: 0, width: 0, places: [0; 2] };

    /// `longest` is under 65,536.
    #[inline]
    pub fn new(prefix: Prefix, longest: usize) -> Self {
        let places = [1, 256].map(|length| u64::from_le_bytes(prefix.write(length)));
        let limit = prefix.max().min(longest as u64) as usize + 1;
        Self { limit, width: prefix.width() as u8, places }
    }

    /// The width of the prefix, if it can write this length.
    #[inline(always)]
    pub fn width_for(&self, length: usize) -> Option<usize> {
        // The remainder changes nothing, but lets the optimiser drop a bounds check.
        (length < self.limit).then_some(usize::from(self.width % 16))
    }

    /// A word that starts with the prefix.
    #[inline(always)]
    pub fn word(&self, length: u16) -> [u8; 8] {
        let [low, high] = length.to_le_bytes().map(u64::from);
        (low.wrapping_mul(self.places[0]) | high.wrapping_mul(self.places[1])).to_le_bytes()
    }
}
