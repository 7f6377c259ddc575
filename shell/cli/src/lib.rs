//! The parts of the `millpond` command. The benchmarks share them; they are not a stable API.

#![doc(hidden)]
#![allow(missing_docs)]
#![deny(unsafe_code)]

pub mod load;
mod metrics;
mod program;
pub mod serve;
mod signals;
pub mod values;
