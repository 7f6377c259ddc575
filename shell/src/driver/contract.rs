//! What the event loop asks of a driver.

use std::io;
use std::time::Duration;

use millpond_core::ConnId;
use millpond_core::io::{Backlog, Done};
use millpond_core::pool::Block;
use socket2::{SockAddr, Socket};

use super::port::DriverPort;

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
    fn close_socket(&mut self, conn: ConnId, reset: bool);

    /// Performs the engine's close. A driver with operations of its own completes it once they end.
    fn close(&mut self, conn: ConnId, reset: bool, port: &mut impl DriverPort<'m>) {
        self.close_socket(conn, reset);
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
