//! Drivers: what performs an engine's operations on each kernel. All `unsafe` I/O is here.

#[cfg(any(target_os = "linux", windows))]
mod alarm;
#[cfg(windows)]
mod iocp;
mod poll;
mod port;
// Only Linux and Apple's systems are asked for a socket's unacknowledged bytes.
#[cfg_attr(not(any(target_os = "linux", target_vendor = "apple")), allow(unused_mut))]
pub(crate) mod socket;
#[cfg(all(test, any(target_os = "linux", windows)))]
mod tests;
mod unsent;
#[cfg(uring)]
mod uring;
#[cfg(windows)]
pub(crate) mod winsock;

use std::num::NonZeroU32;
use std::time::Duration;
use std::{fmt, io};

use millpond_core::io::Done;
use millpond_core::pool::Block;
use millpond_core::{Capacity, ConnId, io::Backlog};
use socket2::{SockAddr, Socket};

pub(crate) use self::port::DriverPort;

/// The kernel interface that a server runs on.
///
/// ```
/// use millpond::{Backend, Server};
///
/// let server = Server::builder().backend(Backend::Mio).max_connections(100).bind("127.0.0.1:0")?;
/// assert_eq!(server.backend(), Backend::Mio);
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// The best that works here. Only this one falls back to another.
    #[default]
    Auto,
    /// io_uring, on 64-bit Linux 6.1 or later.
    Uring,
    /// epoll, kqueue or their equivalent, through mio.
    Mio,
    /// A completion port, on Windows.
    Iocp,
}

/// Performs operations on sockets, and holds no connection logic. Each operation's result goes to
/// a [`DriverPort`], at once or from [`reap`](Self::reap), as [`millpond_core::io`] describes.
pub(crate) trait Driver<'m> {
    /// How many receives it can keep outstanding on one connection.
    const RECEIVE_DEPTH: u8 = 1;

    /// Takes a listening socket. Listeners are numbered in the order of these calls. One that is
    /// `shared` may have other owners, and outlive the server.
    fn listen(&mut self, listener: Socket, shared: bool) -> io::Result<()>;

    /// Whether a client may be waiting. When this turns true, [`wait`](Self::wait) returns.
    fn may_accept(&self, listener: usize) -> bool;

    /// A client that is waiting. `None` makes [`may_accept`](Self::may_accept) false.
    fn accept(&mut self, listener: usize) -> io::Result<Option<(Socket, SockAddr)>>;

    /// Closes all listeners.
    fn stop_listening(&mut self);

    /// Takes the socket of a connection, which any thread may have accepted or connected.
    fn attach(&mut self, conn: ConnId, socket: Socket, source: Source);

    /// Starts connecting `socket`, in place of any socket that `conn` had. Unless this fails at
    /// once, the result comes from [`poll_connect`](Self::poll_connect), even after a cancel.
    fn connect(&mut self, conn: ConnId, socket: Socket, to: &SockAddr) -> io::Result<()>;

    /// A connect that has ended.
    fn poll_connect(&mut self) -> Option<(ConnId, io::Result<()>)>;

    fn recv(
        &mut self,
        conn: ConnId,
        seq: u16,
        into: Option<Block<'m>>,
        port: &mut impl DriverPort<'m>,
    );

    fn send(&mut self, conn: ConnId, port: &mut impl DriverPort<'m>);

    fn shutdown_write(&mut self, conn: ConnId, port: &mut impl DriverPort<'m>);

    fn probe(&mut self, conn: ConnId) -> Backlog;

    /// Hurries the connection's outstanding operations. It may have no socket yet.
    fn cancel(&mut self, conn: ConnId, port: &mut impl DriverPort<'m>);

    /// Closes the connection's socket, if it has one. Nothing is outstanding.
    fn close(&mut self, conn: ConnId, reset: bool);

    /// The engine's close, which a driver with operations of its own completes once they end.
    fn release(&mut self, conn: ConnId, reset: bool, port: &mut impl DriverPort<'m>) {
        self.close(conn, reset);
        port.complete(Done::Close(conn));
    }

    /// Makes a [`wait`](Self::wait) return after `delay`, be it the next one or a later one, in place
    /// of any earlier alarm, and never sooner. Says whether the driver has an alarm and could set it.
    fn set_alarm(&mut self, _delay: Duration) -> bool {
        false
    }

    /// Hands what was started to the kernel, and sleeps until there is something to reap, a
    /// [`Waker`] is called, a signal arrives or `timeout` passes. It completes nothing.
    fn wait(&mut self, timeout: Option<Duration>, port: &mut impl DriverPort<'m>)
    -> io::Result<()>;

    /// Completes all that had finished before the last wait, and at most a bounded amount more for
    /// each connection.
    fn reap(&mut self, port: &mut impl DriverPort<'m>);
}

/// Where a socket came from. An outbound one has no listener.
#[derive(Clone, Copy, Default)]
pub(crate) struct Source {
    #[cfg_attr(not(feature = "tls"), allow(dead_code))]
    pub listener: Option<usize>,
    pub is_unix: bool,
}

/// Work that needs a driver, whichever it turns out to be.
pub(crate) trait WithDriver<'m> {
    fn run<D: Driver<'m>>(self, driver: D) -> io::Result<()>;
}

/// Ends a driver's [`wait`](Driver::wait) from any thread.
pub(crate) type Waker = Box<dyn Fn() + Send + Sync>;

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

impl Backend {
    /// What `Auto` tries first.
    pub(crate) const NATIVE: Self = if cfg!(uring) {
        Self::Uring
    } else if cfg!(windows) {
        Self::Iocp
    } else {
        Self::Mio
    };
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Uring => "uring",
            Self::Mio => "mio",
            Self::Iocp => "iocp",
        })
    }
}

/// State for each connection, by slot. Slots come into use in order, so the memory does too.
pub(crate) struct BySlot<T>(Vec<T>);

impl<T: Default> BySlot<T> {
    pub fn new(capacity: &Capacity) -> Self {
        Self(Vec::with_capacity(capacity.connections))
    }

    /// The state of a slot, unless neither it nor a later one has any yet.
    pub fn get(&mut self, slot: usize) -> Option<&mut T> {
        self.0.get_mut(slot)
    }

    #[cfg(feature = "tls")]
    pub fn peek(&self, slot: usize) -> Option<&T> {
        self.0.get(slot)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }

    #[inline]
    pub fn at(&mut self, slot: usize) -> &mut T {
        if slot >= self.0.len() {
            self.0.resize_with(slot + 1, T::default);
        }
        &mut self.0[slot]
    }
}

/// A slab's key, in four bytes with room for `None`.
#[derive(Clone, Copy)]
struct Key(NonZeroU32);

impl Key {
    fn new(key: usize) -> Option<Self> {
        NonZeroU32::new(key as u32 + 1).map(Self)
    }

    fn get(self) -> usize {
        self.0.get() as usize - 1
    }
}
