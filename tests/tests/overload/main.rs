//! A slow client costs only itself: real sockets, paced clients and default settings.
//!
//! Each case runs on both backends and, where it can, on a plain tokio server as the control. No
//! test asserts how long something took. Waits are printed instead (`--nocapture`), and the same
//! cases in `engine/overload` hold the engine to exact times.

// Slow links are imitated with Linux's socket options.
#![cfg(target_os = "linux")]

#[allow(unused_macros, unused_imports)]
#[path = "../conformance/harness/mod.rs"]
mod harness;
#[macro_use]
mod subject;

mod client;
mod control;
mod groups;
mod hooks;
mod relays;
mod slow_peers;
