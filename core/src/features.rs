//! The parts of the engine that a Cargo feature can leave out.
//!
//! All code is compiled and checked whatever the features. A part that is left out has no tables,
//! and each way into it tests one of these constants, so the optimiser drops its code.

pub const BUFFER_POOLS: bool = cfg!(feature = "buffer-pools");
pub const COUNTERS: bool = cfg!(feature = "counters");
pub const FAST_PATHS: bool = cfg!(feature = "fast-paths");
pub const FORWARDING: bool = FAST_PATHS && BUFFER_POOLS;
pub const GROUPS: bool = cfg!(feature = "groups");
pub const OUTBOUND: bool = cfg!(feature = "outbound");
pub const THREADS: bool = cfg!(feature = "threads");
pub const TIMERS: bool = cfg!(feature = "timers");
