//! Cuts the engine's tables from the words that it was lent.

use bytemuck::Pod;

/// The words that are not cut yet.
pub(crate) struct Arena<'m>(&'m mut [u64]);

impl<'m> Arena<'m> {
    pub fn new(words: &'m mut [u64]) -> Self {
        Self(words)
    }

    /// A table whose items are set when they are first used.
    #[inline(always)]
    pub fn table<T: Pod>(&mut self, count: usize) -> &'m mut [T] {
        cast(self.take(size_of::<T>() * count, false), count)
    }

    /// A table of zeros.
    #[inline(always)]
    pub fn zeroed<T: Pod>(&mut self, count: usize) -> &'m mut [T] {
        cast(self.take(size_of::<T>() * count, true), count)
    }

    /// `len` bytes from the next multiple of `alignment`, which is a power of two. They take
    /// `len + alignment - 1` bytes of the arena.
    pub fn bytes(&mut self, len: usize, alignment: usize) -> &'m mut [u8] {
        let bytes = self.table::<u8>(len + alignment - 1);
        let padding = bytes.as_ptr().addr().wrapping_neg() & (alignment - 1);
        &mut bytes[padding..][..len]
    }

    fn take(&mut self, bytes: usize, zero: bool) -> &'m mut [u64] {
        let words = cut(&mut self.0, words::<u8>(bytes));
        if zero {
            // Reading a fresh page leaves it out of resident memory; writing would not.
            words.iter_mut().filter(|word| **word != 0).for_each(|word| *word = 0);
        }
        words
    }
}

fn cast<T: Pod>(words: &mut [u64], count: usize) -> &mut [T] {
    let bytes = bytemuck::cast_slice_mut::<_, u8>(words);
    bytemuck::cast_slice_mut(&mut bytes[..count * size_of::<T>()])
}

/// The words that `count` items take.
pub(crate) const fn words<T>(count: usize) -> usize {
    (size_of::<T>() * count).div_ceil(size_of::<u64>())
}

/// Splits `count` items off the front of `items`.
pub(crate) fn cut<'m, T>(items: &mut &'m mut [T], count: usize) -> &'m mut [T] {
    items.split_off_mut(..count).expect("the storage is shorter than its capacity says")
}
