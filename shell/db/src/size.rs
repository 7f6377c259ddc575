//! The least and the most connections that a pool holds.

use std::ops::RangeInclusive;

/// Each connection has a slot, and the slots are allocated at start.
const MAX_CONNECTIONS: usize = 4096;

/// How many connections a pool has: a number, or a range such as `2..=32`.
///
/// ```
/// use millpond_db::Size;
///
/// assert_eq!(Size::from(4), Size::from(4..=4));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    min: usize,
    max: usize,
}

impl Size {
    pub(crate) fn min(self) -> usize {
        self.min
    }

    pub(crate) fn max(self) -> usize {
        self.max
    }

    pub(crate) fn is_valid(self) -> bool {
        self.min <= self.max && (1..=MAX_CONNECTIONS).contains(&self.max)
    }
}

impl From<usize> for Size {
    fn from(connections: usize) -> Self {
        Self { min: connections, max: connections }
    }
}

impl From<RangeInclusive<usize>> for Size {
    fn from(range: RangeInclusive<usize>) -> Self {
        Self { min: *range.start(), max: *range.end() }
    }
}
