//! The object pool: constant-time get and put, with ids that go stale.

use core::fmt;
use core::ops::{DerefMut, Index, IndexMut};

use super::free_list::{FreeList, Usage};
use super::list::Ref;
use super::reset::Reset;

/// Objects that are built once and reused, in any storage that is a slice of [`Entry`].
///
/// ```
/// use millpond_core::pool::{Entry, Pool, Stale};
///
/// let mut entries = [const { Entry::new(None) }; 8];
/// let mut pool = Pool::new(&mut entries[..]);
/// let (id, score) = pool.get().unwrap();
/// *score = Some(7);
/// assert_eq!(pool.lookup(id), Some(&Some(7)));
/// pool.put(id).unwrap();
/// assert_eq!(pool.put(id), Err(Stale));
/// ```
#[derive(Debug)]
pub struct Pool<S> {
    entries: S,
    /// The next id of the object that was put back last, if none was taken since. It is kept off
    /// the free list, whose links make each get wait for the stores of the put before it.
    newest: Id,
    free: FreeList,
    /// Objects that have used up their generations.
    retired: u32,
}

/// The place of one object in a [`Pool`].
///
/// ```
/// use millpond_core::pool::{Entry, Pool};
///
/// let buffers: Vec<_> = (0..4).map(|_| Entry::new(String::with_capacity(100))).collect();
/// assert!(Pool::new(buffers).get().unwrap().1.capacity() >= 100);
/// ```
#[derive(Clone, Debug)]
pub struct Entry<T> {
    object: T,
    /// The id of an object that is in use or the newest. For any other, this has its next
    /// generation, but in place of its index that of the next free object, or of none.
    tag: Id,
}

/// Names an object from one [`Pool::get`] to the matching [`Pool::put`], and nothing after it.
///
/// It means something only to the pool that gave it out.
///
/// ```
/// use millpond_core::pool::{Entry, Pool};
///
/// let mut pool = Pool::new(vec![Entry::new(None::<u8>)]);
/// let (first, _) = pool.get().unwrap();
/// pool.put(first).unwrap();
/// let (second, _) = pool.get().unwrap();
/// assert!(first.index() == second.index() && first != second);
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Id(u64);

/// The object was already put back. [`Pool`] has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stale;

impl<T, S: DerefMut<Target = [Entry<T>]>> Pool<S> {
    /// A pool of all the objects in `entries`, which no other pool has left in use.
    pub const fn new(entries: S) -> Self {
        Self { entries, newest: Id::NONE, free: FreeList::new(), retired: 0 }
    }

    /// Takes the object that was put back last, or else one that was never used.
    #[inline]
    pub fn get(&mut self) -> Option<(Id, &mut T)> {
        let entries = &mut *self.entries;
        let mut id = core::mem::replace(&mut self.newest, Id::NONE);
        if id.index() >= entries.len() {
            let index = self
                .free
                .take(entries.len(), |index| Ref::from_index_or_max(entries[index].tag.index()))?;
            id = entries[index].tag.with_index(index);
            entries[index].tag = id;
        }
        Some((id, &mut entries[id.index()].object))
    }

    /// Resets an object and puts it back, which makes its id stale. If the reset panics, the
    /// object stays in use. After 2³² uses an object is retired, so that no id comes twice.
    #[inline]
    pub fn put(&mut self, id: Id) -> Result<(), Stale>
    where
        T: Reset,
    {
        let (entries, older) = (&mut *self.entries, self.newest);
        let entry = entries
            .get_mut(id.index())
            .filter(|entry| entry.tag == id && older != id)
            .ok_or(Stale)?;
        entry.object.reset();
        let Some(next) = id.next_generation() else {
            entry.tag = Id::NONE;
            self.retired += 1;
            return Ok(());
        };
        entry.tag = next;
        self.newest = entry.tag;
        if let Some(entry) = entries.get_mut(older.index()) {
            entry.tag = older.with_index(self.free.put(older.index()).index_or_max());
        }
        Ok(())
    }

    /// The object, unless the id is stale.
    #[inline]
    pub fn lookup(&self, id: Id) -> Option<&T> {
        self.entries
            .get(id.index())
            .filter(|entry| entry.tag == id && self.newest != id)
            .map(|entry| &entry.object)
    }

    /// The object, unless the id is stale.
    #[inline]
    pub fn lookup_mut(&mut self, id: Id) -> Option<&mut T> {
        self.entries
            .get_mut(id.index())
            .filter(|entry| entry.tag == id && self.newest != id)
            .map(|entry| &mut entry.object)
    }

    /// The objects in use.
    pub fn iter<'a>(&'a self) -> impl Iterator<Item = (Id, &'a T)>
    where
        T: 'a,
    {
        (0..self.usage().peak).filter_map(|index| Some((self.id_at(index)?, &self[index])))
    }

    /// The objects in use.
    pub fn iter_mut<'a>(&'a mut self) -> impl Iterator<Item = (Id, &'a mut T)>
    where
        T: 'a,
    {
        let (peak, newest) = (self.usage().peak, self.newest);
        let entries = self.entries[..peak].iter_mut().enumerate();
        entries
            .filter_map(move |(index, entry)| Some((entry.id(index, newest)?, &mut entry.object)))
    }

    /// How much of the pool is in use.
    #[inline]
    pub fn usage(&self) -> Usage {
        let retired = self.retired as usize;
        let usage = self.free.usage(self.entries.len() - retired);
        Usage { used: usage.used - retired - usize::from(self.newest != Id::NONE), ..usage }
    }

    /// The id of the object at `index`, if it is in use.
    #[inline]
    pub(crate) fn id_at(&self, index: usize) -> Option<Id> {
        self.entries[index].id(index, self.newest)
    }

    #[inline]
    pub(crate) fn generation(&self, index: usize) -> u32 {
        self.entries[index].tag.generation()
    }
}

/// Adds free objects, where the storage can grow.
impl<T, S: Extend<Entry<T>>> Extend<T> for Pool<S> {
    fn extend<I: IntoIterator<Item = T>>(&mut self, objects: I) {
        self.entries.extend(objects.into_iter().map(Entry::new));
    }
}

/// The object at an [index](Id::index), whether it is in use or not.
impl<T, S: DerefMut<Target = [Entry<T>]>> Index<usize> for Pool<S> {
    type Output = T;

    #[inline]
    fn index(&self, index: usize) -> &T {
        &self.entries[index].object
    }
}

impl<T, S: DerefMut<Target = [Entry<T>]>> IndexMut<usize> for Pool<S> {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut T {
        &mut self.entries[index].object
    }
}

impl<T> Entry<T> {
    /// A free entry that holds `object`.
    pub const fn new(object: T) -> Self {
        Self { object, tag: Id::NONE }
    }

    /// Its id, if it is in use.
    #[inline]
    fn id(&self, index: usize, newest: Id) -> Option<Id> {
        Some(self.tag).filter(|&id| id.index() == index && id != newest)
    }
}

impl<T: Default> Default for Entry<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl Id {
    /// No storage is long enough to have this index.
    const NONE: Self = Self::new(u32::MAX as usize, 0);

    /// The object's position in the storage, for tables kept beside the pool.
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as u32 as usize
    }

    #[inline]
    pub(crate) const fn new(index: usize, generation: u32) -> Self {
        Self((generation as u64) << 32 | index as u32 as u64)
    }

    #[inline]
    const fn generation(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline]
    const fn with_index(self, index: usize) -> Self {
        Self::new(index, self.generation())
    }

    #[inline]
    fn next_generation(self) -> Option<Self> {
        self.0.checked_add(1 << 32).map(Self)
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Id({}.{})", self.index(), self.generation())
    }
}

impl fmt::Display for Stale {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the object was already put back")
    }
}

impl core::error::Error for Stale {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_whose_generation_would_wrap_is_retired() {
        let mut entries = [const { Entry::new(None::<u8>) }; 2];
        entries[0].tag = Id::new(u32::MAX as usize, u32::MAX);
        let mut pool = Pool::new(&mut entries[..]);
        let (last, _) = pool.get().unwrap();
        pool.put(last).unwrap();

        assert_eq!(pool.get().unwrap().0.index(), 1);
        assert!(pool.get().is_none());
        assert_eq!([pool.lookup(last), pool.lookup(Id::new(0, 0))], [None; 2]);
        assert_eq!(pool.usage(), Usage { used: 1, peak: 2, capacity: 1 });
    }
}
