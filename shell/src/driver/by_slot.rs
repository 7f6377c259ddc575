//! A driver's state for each connection.

use std::num::NonZeroU32;

use millpond_core::Capacity;

/// State for each connection, by slot. Slots come into use in order, so the memory does too.
pub(crate) struct BySlot<T>(Vec<T>);

impl<T: Default> BySlot<T> {
    pub fn new(capacity: &Capacity) -> Self {
        Self(Vec::with_capacity(capacity.connections))
    }

    /// The state of a slot, unless neither it nor a later one has any yet.
    pub fn get(&mut self, slot: usize) -> Option<&mut T> {
        self.0.get_mut(slot)
    }

    #[cfg(feature = "tls")]
    pub fn peek(&self, slot: usize) -> Option<&T> {
        self.0.get(slot)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }

    #[cfg(windows)]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut()
    }

    #[inline]
    pub fn at(&mut self, slot: usize) -> &mut T {
        if slot >= self.0.len() {
            self.0.resize_with(slot + 1, T::default);
        }
        &mut self.0[slot]
    }
}

/// A slab's key, in four bytes with room for `None`.
#[derive(Clone, Copy)]
pub(super) struct Key(NonZeroU32);

impl Key {
    pub fn new(key: usize) -> Option<Self> {
        NonZeroU32::new(key as u32 + 1).map(Self)
    }

    pub fn get(self) -> usize {
        self.0.get() as usize - 1
    }
}
