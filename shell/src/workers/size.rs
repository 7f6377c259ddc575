//! The size of a pool of threads.

use std::io;
use std::ops::RangeInclusive;

/// How many threads a pool has: a number, or a range such as `4..=64`.
///
/// An elastic pool grows in batches when work has waited a millisecond with no thread free, and
/// each second retires half of the threads that it did not need.
///
/// ```
/// use millpond::workers::Size;
///
/// assert_eq!(Size::from(4), Size::from(4..=4));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub(crate) min: usize,
    pub(crate) max: usize,
}

impl Size {
    /// A larger pool is refused as a likely mistake.
    const MAX_THREADS: usize = 4096;

    pub(crate) fn checked(self) -> io::Result<Self> {
        if self.min <= self.max && (1..=Self::MAX_THREADS).contains(&self.max) {
            return Ok(self);
        }
        let message = "workers must number 1 to 4096, with the minimum no larger than the maximum";
        Err(io::Error::new(io::ErrorKind::InvalidInput, message))
    }
}

impl From<usize> for Size {
    fn from(threads: usize) -> Self {
        Self { min: threads, max: threads }
    }
}

impl From<RangeInclusive<usize>> for Size {
    fn from(threads: RangeInclusive<usize>) -> Self {
        Self { min: *threads.start(), max: *threads.end() }
    }
}
