//! Drivers: what performs an engine's operations on each kernel. All `unsafe` I/O is here.

#[cfg(any(target_os = "linux", windows))]
mod alarm;
mod backend;
mod by_slot;
mod contract;
#[cfg(windows)]
mod iocp;
mod poll;
mod port;
mod reactor;
pub(crate) mod socket;
#[cfg(all(test, any(target_os = "linux", windows)))]
mod tests;
mod unsent;
#[cfg(uring)]
mod uring;
#[cfg(windows)]
pub(crate) mod winsock;

pub use self::backend::Backend;
pub(crate) use self::by_slot::BySlot;
pub(crate) use self::contract::{Driver, Source, Waker, WithDriver};
pub(crate) use self::port::DriverPort;
pub(crate) use self::reactor::Reactor;
