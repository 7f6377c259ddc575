//! The names of a connection: one for the whole server, and one inside its engine.

use core::fmt;
use core::num::NonZeroU32;
use core::ops::{Index, IndexMut};

/// Names one connection across all of a server's threads. Once it closes, the id names nothing,
/// even when another client takes its slot.
///
/// ```
/// use millpond_core::ConnId;
///
/// let id = ConnId::new(1, 42, 7);
/// assert_eq!(ConnId::from_bits(id.to_bits()), id);
/// assert_eq!(id.to_string(), "1.42.7");
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnId(u64);

/// A connection's position in its engine's tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SlotId(NonZeroU32);

impl ConnId {
    /// The most connections that one engine can have.
    pub const MAX_SLOTS: usize = (1 << 24) - 1;
    /// Its slot is past the end of every table.
    pub(crate) const NONE: Self = Self(u64::MAX);

    /// The id with these parts.
    #[inline]
    pub const fn new(engine: u8, slot: usize, generation: u32) -> Self {
        Self((generation as u64) << 32 | (engine as u64) << 24 | (slot & Self::MAX_SLOTS) as u64)
    }

    /// The engine, and so the I/O thread, that has the connection.
    #[inline]
    pub const fn engine(self) -> u8 {
        (self.0 >> 24) as u8
    }

    /// Its position in that engine's table. A driver can keep its sockets under the same index.
    #[inline]
    pub const fn slot(self) -> usize {
        self.0 as usize & Self::MAX_SLOTS
    }

    /// How often the slot was used before.
    #[inline]
    pub const fn generation(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// The id as one number.
    #[inline]
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The id that [`to_bits`](Self::to_bits) gave this number for.
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

impl SlotId {
    #[inline]
    pub fn new(index: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index as u32))
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

impl<T> Index<SlotId> for [T] {
    type Output = T;

    #[inline]
    fn index(&self, slot: SlotId) -> &T {
        &self[slot.index()]
    }
}

impl<T> IndexMut<SlotId> for [T] {
    #[inline]
    fn index_mut(&mut self, slot: SlotId) -> &mut T {
        &mut self[slot.index()]
    }
}

impl fmt::Display for ConnId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.engine(), self.slot(), self.generation())
    }
}

impl fmt::Debug for ConnId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnId({self})")
    }
}
