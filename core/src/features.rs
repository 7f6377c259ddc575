//! The parts of the engine that a Cargo feature can leave out.
//!
//! All code is compiled and checked whatever the features. A part that is left out has state that
//! takes no memory and reads as a constant, so the optimiser drops the code that depends on it.
//!
//! A few functions are `inline` only with `fast-paths`. Generic and plain code both call them, so
//! with that attribute a binary gets two copies.

use core::ops::{Deref, DerefMut};

use crate::pool::Ref;
use crate::{ConnId, Instant};

pub const BUFFER_POOLS: bool = cfg!(feature = "buffer-pools");
pub const COUNTERS: bool = cfg!(feature = "counters");
pub const FAST_PATHS: bool = cfg!(feature = "fast-paths");
pub const FORWARDING: bool = FAST_PATHS && BUFFER_POOLS;
pub const GROUPS: bool = cfg!(feature = "groups");
pub const OUTBOUND: bool = cfg!(feature = "outbound");
pub const THREADS: bool = cfg!(feature = "threads");
pub const TIMERS: bool = cfg!(feature = "timers");

pub type IfBufferPools<T> = Part<T, { BUFFER_POOLS as usize }>;
pub type IfCounters<T> = Part<T, { COUNTERS as usize }>;
pub type IfFastPaths<T> = Part<T, { FAST_PATHS as usize }>;
pub type IfForwarding<T> = Part<T, { FORWARDING as usize }>;
pub type IfGroups<T> = Part<T, { GROUPS as usize }>;
pub type IfOutbound<T> = Part<T, { OUTBOUND as usize }>;
pub type IfThreads<T> = Part<T, { THREADS as usize }>;
pub type IfTimers<T> = Part<T, { TIMERS as usize }>;

/// A `T` if `N` is 1. If it is 0, a value that reads as [`Absent::absent`] and ignores writes.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Part<T, const N: usize>([T; N]);

/// What a [`Part`] that is left out reads as.
pub trait Absent {
    /// By default there is no such value: its users check the feature first.
    fn absent<'a>() -> &'a Self {
        unreachable!("its feature is off")
    }
}

/// A part that only code behind a check of its feature changes in place.
pub trait Checked: Absent {}

impl<T, const N: usize> Part<T, N> {
    pub fn with(mut make: impl FnMut() -> T) -> Self {
        Self(core::array::from_fn(|_| make()))
    }

    /// The value, unless it is left out.
    #[inline(always)]
    pub fn present(&self) -> Option<&T> {
        self.0.first()
    }

    #[inline(always)]
    pub fn update(&mut self, change: impl FnOnce(&mut T)) {
        if let Some(value) = self.0.first_mut() {
            change(value);
        }
    }

    #[inline(always)]
    pub fn set(&mut self, new: T) {
        self.update(|value| *value = new);
    }
}

impl<T: Copy, const N: usize> Part<T, N> {
    #[inline(always)]
    pub const fn new(value: T) -> Self {
        Self([value; N])
    }

    #[inline(always)]
    pub fn replace(&mut self, new: T) -> T
    where
        T: Absent,
    {
        let old = **self;
        self.set(new);
        old
    }
}

impl<T: Absent, const N: usize> Deref for Part<T, N> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        if N == 0 { T::absent() } else { &self.0[0] }
    }
}

impl<T: Checked, const N: usize> DerefMut for Part<T, N> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        self.0.first_mut().expect("its feature is off")
    }
}

/// Declares what parts of these types read as.
macro_rules! absent {
    ($($type:ty = $value:expr),+) => {$(
        impl $crate::features::Absent for $type {
            #[inline(always)]
            fn absent<'a>() -> &'a Self {
                &$value
            }
        }
    )+};
}
pub(crate) use absent;

absent!(bool = false, u16 = 0, Ref = Ref::NONE, u32 = 0, Option<ConnId> = None, Option<Instant> = None);
