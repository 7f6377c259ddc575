//! Makes the driver for a backend.

use std::io;

use millpond_core::Capacity;

use super::backend::Backend;
use super::contract::{Waker, WithDriver};
#[cfg(windows)]
use super::iocp;
use super::poll;
#[cfg(uring)]
use super::uring;

/// The kernel objects of one I/O thread. They are made before the thread is, so that whatever
/// the kernel refuses is known while another backend can still be chosen.
pub(crate) enum Reactor {
    #[cfg(uring)]
    Uring(Box<uring::Reactor>),
    #[cfg(windows)]
    Iocp(iocp::CompletionPort),
    Mio(poll::Reactor),
}

impl Reactor {
    /// `backend` is not `Auto`.
    pub fn new(backend: Backend) -> io::Result<(Self, Waker)> {
        match backend {
            #[cfg(uring)]
            Backend::Uring => {
                uring::Reactor::new().map(|(ring, waker)| (Self::Uring(ring.into()), waker))
            }
            #[cfg(windows)]
            Backend::Iocp => {
                iocp::CompletionPort::new().map(|(port, waker)| (Self::Iocp(port), waker))
            }
            Backend::Mio => poll::Reactor::new().map(|(poll, waker)| (Self::Mio(poll), waker)),
            _ => Err(io::Error::new(io::ErrorKind::Unsupported, "this system does not have it")),
        }
    }

    /// Makes the driver, on the thread that will use it, and runs `work` with it.
    pub fn drive<'m>(self, capacity: &Capacity, work: impl WithDriver<'m>) -> io::Result<()> {
        match self {
            #[cfg(uring)]
            Self::Uring(ring) => work.run(uring::Uring::new(*ring, capacity)?),
            #[cfg(windows)]
            Self::Iocp(port) => work.run(iocp::Iocp::new(port, capacity)),
            Self::Mio(poll) => work.run(poll::Poll::new(poll, capacity)),
        }
    }
}
