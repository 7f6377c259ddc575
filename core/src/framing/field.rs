//! An integer of 1 to 8 bytes on the wire.

/// The width and byte order of a length field. It is read and written as a whole word.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    /// The bits of a word that the field does not take.
    unused_bits: u8,
    big_endian: bool,
}

impl Field {
    pub(crate) const fn new(width: u8, big_endian: bool) -> Self {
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
}
