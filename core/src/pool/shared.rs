//! The object pool that threads share, from a `static`.
//!
//! No lock here is ever waited for, because its holder may have been preempted, or interrupted by
//! the waiter. Whoever holds an object's lock has the object. Lanes only remember which objects
//! were put back lately, so a shard that is busy, full or wrong costs a search and nothing more.

use core::fmt;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

use spin::mutex::{SpinMutex, SpinMutexGuard};
use static_cell::StaticCell;

use super::reset::Reset;

/// `N` objects that any thread or interrupt handler can take without waiting.
///
/// Each is built with [`Default`] when it is first needed. A new pool is all zeros, so it takes
/// no room in the executable or on a stack.
///
/// ```
/// use millpond_core::pool::{Pooled, Reset, StaticPool};
///
/// #[derive(Default)]
/// pub struct Packet(Vec<u8>);
///
/// impl Reset for Packet {
///     fn reset(&mut self) {
///         self.0.clear();
///     }
/// }
///
/// pub fn get() -> Option<Pooled<Packet>> {
///     static PACKETS: StaticPool<Packet, 1> = StaticPool::new();
///     PACKETS.get()
/// }
///
/// let mut packet = get().unwrap();
/// packet.0.push(7);
/// assert!(get().is_none());
/// drop(packet);
/// assert!(get().unwrap().0.is_empty());
/// ```
pub struct StaticPool<T: 'static, const N: usize> {
    shards: [Shard; SHARDS],
    homes: [Home<T>; N],
    /// Where the last search ended. The next one starts there.
    cursor: AtomicUsize,
}

/// An object from a [`StaticPool`]. Dropping it, on any thread, resets the object and puts it back.
///
/// ```
/// use millpond_core::pool::{Pooled, StaticPool};
///
/// static NAMES: StaticPool<Option<&str>, 4> = StaticPool::new();
///
/// let mut name = NAMES.get().unwrap();
/// *name = Some("Ada");
/// assert!(NAMES.in_use().eq([Pooled::index(&name)]));
/// std::thread::spawn(|| drop(name)).join().unwrap();
/// assert_eq!(NAMES.in_use().count(), 0);
/// ```
#[must_use = "dropping it puts the object back at once"]
pub struct Pooled<T: Reset + 'static> {
    // Fields drop in this order: the object is free by the time that a shard names it.
    tenant: SpinMutexGuard<'static, Tenant<T>>,
    hint: Hint,
}

/// Threads start from different shards, so that they share no cache line. Bare metal has little
/// memory and few cores.
const SHARDS: usize = if cfg!(target_os = "none") { 1 } else { 32 };

/// With the rest of a shard, this many indices fill 128 bytes.
const LANE_LEN: usize = 26;

#[cfg_attr(not(target_os = "none"), repr(align(128)))]
struct Shard {
    /// One index plus 1, or 0. It spares a put and the next get the lock, which is most of their
    /// cost. Threads that race for it only lose or repeat a hint.
    first: AtomicU32,
    others: SpinMutex<heapless::Vec<u32, LANE_LEN>>,
}

#[cfg_attr(not(target_os = "none"), repr(align(64)))]
struct Home<T: 'static> {
    tenant: SpinMutex<Tenant<T>>,
    storage: StaticCell<T>,
}

struct Tenant<T: 'static> {
    /// Points into the home's storage, once the object is built.
    object: Option<&'static mut T>,
    /// False before the first use, and after a reset that panicked.
    ready: bool,
}

/// Tells a shard about an object when it is dropped.
struct Hint {
    shard: &'static Shard,
    index: usize,
}

impl<T, const N: usize> StaticPool<T, N> {
    /// A pool with every object free.
    pub const fn new() -> Self {
        const { assert!(N <= u32::MAX as usize, "a pool has under 2^32 objects") };
        Self {
            shards: [const { Shard::new() }; SHARDS],
            homes: [const { Home::new() }; N],
            cursor: AtomicUsize::new(0),
        }
    }

    /// Takes an object. `None` means that it looked at every one, and each was in use just then.
    #[inline]
    pub fn get(&'static self) -> Option<Pooled<T>>
    where
        T: Default + Reset,
    {
        let shard = self.own_shard();
        let (index, mut tenant) =
            shard.pop().and_then(|index| self.claim(index as usize)).or_else(|| self.search())?;
        if !tenant.ready {
            tenant.build(&self.homes[index].storage);
        }
        Some(Pooled { tenant, hint: Hint { shard, index } })
    }

    /// The [indices](Pooled::index) of the objects in use. Only their holders can look inside them.
    pub fn in_use(&self) -> impl Iterator<Item = usize> {
        (0..N).filter(|&index| self.homes[index].tenant.is_locked())
    }

    /// There are no thread-locals without `std`, but each thread has its own stack.
    #[inline]
    fn own_shard(&self) -> &Shard {
        let marker = 0u8;
        let region = ((&raw const marker).addr() >> 16) as u32;
        &self.shards[(region.wrapping_mul(0x9E37_79B9) >> 27) as usize % SHARDS]
    }

    #[inline]
    fn claim(&self, index: usize) -> Option<(usize, SpinMutexGuard<'_, Tenant<T>>)> {
        Some((index, self.homes[index].tenant.try_lock()?))
    }

    #[inline(never)]
    fn search(&self) -> Option<(usize, SpinMutexGuard<'_, Tenant<T>>)> {
        let start = self.cursor.load(Relaxed);
        // Reading first leaves a busy object's cache line with its holder.
        let mut free = (start..N).chain(0..start).filter(|&at| !self.homes[at].tenant.is_locked());
        free.find_map(|at| self.claim(at)).inspect(|&(at, _)| self.cursor.store(at, Relaxed))
    }
}

impl<T: Reset> Pooled<T> {
    /// The object's position in its pool, for tables kept beside it.
    pub fn index(this: &Self) -> usize {
        this.hint.index
    }
}

impl Shard {
    const fn new() -> Self {
        Self { first: AtomicU32::new(0), others: SpinMutex::new(heapless::Vec::new()) }
    }

    #[inline]
    fn pop(&self) -> Option<u32> {
        let first = self.first.load(Relaxed).checked_sub(1);
        first.inspect(|_| self.first.store(0, Relaxed)).or_else(|| self.others.try_lock()?.pop())
    }

    #[inline]
    fn push(&self, index: u32) {
        if self.first.load(Relaxed) == 0 {
            self.first.store(index + 1, Relaxed);
        } else if let Some(mut others) = self.others.try_lock() {
            // A search finds the object if the shard is full.
            let _ = others.push(index);
        }
    }
}

impl<T> Home<T> {
    const fn new() -> Self {
        let tenant = SpinMutex::new(Tenant { object: None, ready: false });
        Self { tenant, storage: StaticCell::new() }
    }
}

impl<T: Default> Tenant<T> {
    #[cold]
    fn build(&mut self, storage: &'static StaticCell<T>) {
        // Built before the cell is claimed, so that after a panic it can be tried again.
        let fresh = T::default();
        match &mut self.object {
            Some(spoiled) => **spoiled = fresh,
            None => self.object = Some(storage.init(fresh)),
        }
    }
}

impl<T: Reset> Drop for Pooled<T> {
    #[inline]
    fn drop(&mut self) {
        self.tenant.ready = false;
        T::reset(self);
        self.tenant.ready = true;
    }
}

impl Drop for Hint {
    #[inline]
    fn drop(&mut self) {
        self.shard.push(self.index as u32);
    }
}

impl<T: Reset> Deref for Pooled<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.tenant.object.as_ref().expect("an object is built before it is handed out")
    }
}

impl<T: Reset> DerefMut for Pooled<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.tenant.object.as_mut().expect("an object is built before it is handed out")
    }
}

impl<T, const N: usize> Default for StaticPool<T, N> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T, const N: usize> fmt::Debug for StaticPool<T, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StaticPool({} of {N} in use)", self.in_use().count())
    }
}

impl<T: Reset + fmt::Debug> fmt::Debug for Pooled<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}
