//! One suite over real sockets, run on every driver with one and with several I/O threads.
//!
//! A test is a function of a [`harness::Setup`], listed in its module's [`every_setup!`]. Each
//! setup is a test of its own, such as `frames::frames_of_any_size_survive_any_split::uring_3`.

#[macro_use]
mod harness;

mod backpressure;
mod bad_input;
mod builder;
mod closing;
mod crowds;
mod deadlines;
mod frames;
#[cfg(target_os = "linux")]
mod host;
#[cfg(target_os = "linux")]
mod iowait;
#[cfg(target_os = "linux")]
mod large_blocks;
mod logic;
mod obedient;
#[cfg(target_os = "linux")]
mod process;
mod stopping;
#[cfg(feature = "tls")]
mod tls;
#[cfg(feature = "tls")]
mod tls_files;
