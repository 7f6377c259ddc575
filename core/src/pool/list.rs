//! Lists that are threaded through the items of a table, by index.

use core::ops::IndexMut;

use bytemuck::{Pod, Zeroable};

/// An optional index. Zero is "none", so untouched memory is a valid table of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Ref(u32);

impl Ref {
    pub const NONE: Self = Self(0);

    #[inline]
    pub const fn to(index: usize) -> Self {
        Self(index as u32 + 1)
    }

    #[inline]
    pub const fn get(self) -> Option<usize> {
        (self.0 as usize).checked_sub(1)
    }

    /// The index, or for "none" one that is past the end of every table.
    #[inline]
    pub const fn index_or_max(self) -> usize {
        self.0.wrapping_sub(1) as usize
    }

    #[inline]
    pub const fn from_index_or_max(index: usize) -> Self {
        Self((index as u32).wrapping_add(1))
    }

    #[inline]
    pub const fn is_none(self) -> bool {
        self.0 == 0
    }
}

/// An item's place in a [`List`].
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Link {
    prev: Ref,
    next: Ref,
}

impl Link {
    pub const NONE: Self = Self { prev: Ref::NONE, next: Ref::NONE };

    /// The item after this one.
    #[inline]
    pub fn next(&self) -> Option<usize> {
        self.next.get()
    }

    /// The link that a free list may use while the item is in no [`List`].
    #[inline]
    pub fn next_mut(&mut self) -> &mut Ref {
        &mut self.next
    }
}

/// A first-in, first-out list from which any item can be removed in constant time.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct List {
    head: Ref,
    tail: Ref,
}

impl List {
    #[inline]
    pub fn front(&self) -> Option<usize> {
        self.head.get()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head.is_none()
    }

    #[inline]
    pub fn push<T, Items>(&mut self, items: &mut Items, link: fn(&mut T) -> &mut Link, at: usize)
    where
        Items: IndexMut<usize, Output = T> + ?Sized,
    {
        *link(&mut items[at]) = Link { prev: self.tail, next: Ref::NONE };
        match self.tail.get() {
            Some(tail) => link(&mut items[tail]).next = Ref::to(at),
            None => self.head = Ref::to(at),
        }
        self.tail = Ref::to(at);
    }

    #[inline]
    pub fn remove<T, Items>(&mut self, items: &mut Items, link: fn(&mut T) -> &mut Link, at: usize)
    where
        Items: IndexMut<usize, Output = T> + ?Sized,
    {
        let Link { prev, next } = core::mem::take(link(&mut items[at]));
        match prev.get() {
            Some(prev) => link(&mut items[prev]).next = next,
            None => self.head = next,
        }
        match next.get() {
            Some(next) => link(&mut items[next]).prev = prev,
            None => self.tail = prev,
        }
    }
}
