//! Small pieces for sharing state between threads.

use std::ops::Deref;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex`. No user code runs under the pool's locks, so a poisoned one holds whole data.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps a value that one thread writes off the cache lines of its neighbours.
#[repr(align(128))]
pub(crate) struct Padded<T>(T);

impl<T> Padded<T> {
    pub fn new(value: T) -> Self {
        Self(value)
    }
}

impl<T> Deref for Padded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}
