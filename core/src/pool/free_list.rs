//! The free list under every pool.

use core::ops::{Index, IndexMut};

use super::list::Ref;

/// How much of a pool is in use.
///
/// ```
/// use millpond_core::pool::{Entry, Pool, Usage};
///
/// let mut pool = Pool::new(vec![Entry::new(None::<u8>); 8]);
/// let (id, _) = pool.get().unwrap();
/// pool.put(id).unwrap();
/// assert_eq!(pool.usage(), Usage { used: 0, peak: 1, capacity: 8 });
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Items in use now.
    pub used: usize,
    /// The most that were ever in use at once.
    pub peak: usize,
    /// Items in all.
    pub capacity: usize,
}

/// Hands out indices, the most recently freed first. An index that was never used is taken only
/// when no other is free, so the far end of a table is never touched.
#[derive(Debug, Default)]
pub(crate) struct FreeList {
    head: Ref,
    used: u32,
    peak: u32,
}

impl FreeList {
    pub const fn new() -> Self {
        Self { head: Ref::NONE, used: 0, peak: 0 }
    }

    /// `next` reads the link that [`put`](Self::put) returned for an index.
    #[inline]
    pub fn take(&mut self, capacity: usize, next: impl FnOnce(usize) -> Ref) -> Option<usize> {
        // One comparison both finds an empty list and spares the caller its bounds checks.
        let mut index = self.head.index_or_max();
        if index < capacity {
            self.head = next(index);
        } else {
            index = self.peak as usize;
            if index >= capacity {
                return None;
            }
            self.peak += 1;
        }
        self.used += 1;
        Some(index)
    }

    /// Returns the link that the caller must store in the item.
    #[inline]
    pub fn put(&mut self, index: usize) -> Ref {
        self.used -= 1;
        core::mem::replace(&mut self.head, Ref::to(index))
    }

    #[inline]
    pub fn usage(&self, capacity: usize) -> Usage {
        Usage { used: self.used as usize, peak: self.peak as usize, capacity }
    }
}

/// An item with a field that the free list may use while the item is free.
pub(crate) trait Node {
    fn next(&mut self) -> &mut Ref;
}

/// A pool without generations, for items whose indices never leave the engine.
#[derive(Debug)]
pub(crate) struct Table<'m, T> {
    items: &'m mut [T],
    free: FreeList,
}

impl<'m, T: Node> Table<'m, T> {
    pub fn new(items: &'m mut [T]) -> Self {
        Self { items, free: FreeList::new() }
    }

    /// Takes an item as it was left.
    #[inline]
    pub fn take(&mut self) -> Option<usize> {
        self.free.take(self.items.len(), |index| *self.items[index].next())
    }

    #[inline]
    pub fn insert(&mut self, item: T) -> Option<usize> {
        let index = self.take()?;
        self.items[index] = item;
        Some(index)
    }

    #[inline]
    pub fn remove(&mut self, index: usize) {
        *self.items[index].next() = self.free.put(index);
    }

    #[inline]
    pub fn usage(&self) -> Usage {
        self.free.usage(self.items.len())
    }
}

impl<T> Index<usize> for Table<'_, T> {
    type Output = T;

    #[inline]
    fn index(&self, index: usize) -> &T {
        &self.items[index]
    }
}

impl<T> IndexMut<usize> for Table<'_, T> {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut T {
        &mut self.items[index]
    }
}
