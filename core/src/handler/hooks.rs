//! What a user implements.

use core::net::SocketAddr;

use super::conn::Conn;
use super::context::Context;
use crate::{CloseReason, Error};

/// A server's logic. Only [`frame`](Self::frame) is required.
///
/// One handler serves every connection on every thread, so hooks take `&self`. What changes lives
/// in the session, or behind your own lock. One connection's hooks never run at the same time. A
/// hook that returns an error closes its connection, after the replies sent so far.
///
/// `M` is the type of the [messages](Self::message) that other threads can post.
///
/// ```
/// use millpond_core::{Conn, Error, Handler};
///
/// /// Numbers each client's lines.
/// struct Numbering;
///
/// impl Handler for Numbering {
///     type Session = u64;
///
///     fn frame(&self, conn: &mut Conn, count: &mut u64, line: &[u8]) -> Result<(), Error> {
///         *count += 1;
///         conn.send_fmt(format_args!("{count}: {}", line.escape_ascii()))
///     }
/// }
/// ```
#[allow(unused_variables)]
pub trait Handler<M = ()> {
    /// What is kept for each connection.
    type Session: Default;

    /// A connection was accepted, or [started](Context::connect). An error refuses it.
    fn open(
        &self,
        conn: &mut Conn,
        session: &mut Self::Session,
        opened: &Opened,
    ) -> Result<(), Error> {
        Ok(())
    }

    /// An outbound connection was established.
    fn connected(&self, conn: &mut Conn, session: &mut Self::Session) -> Result<(), Error> {
        Ok(())
    }

    /// A frame arrived. This runs only when there is room to reply with one largest frame, or as
    /// many bytes in smaller ones. Until there is, the connection is not read.
    fn frame(
        &self,
        conn: &mut Conn,
        session: &mut Self::Session,
        frame: &[u8],
    ) -> Result<(), Error>;

    /// Whether [`frame`](Self::frame) should run on a worker. Asked only if there are workers,
    /// but then any number of times for one frame, on the I/O thread or on a worker.
    fn wants_worker(&self, session: &Self::Session, frame: &[u8]) -> bool {
        true
    }

    /// `bytes` more were written, and the output is under its watermark. After a send failed with
    /// [`Error::Full`] because this connection was behind, this is the sign that there is room.
    fn sent(
        &self,
        conn: &mut Conn,
        session: &mut Self::Session,
        bytes: usize,
    ) -> Result<(), Error> {
        Ok(())
    }

    /// A [timer](Conn::set_timer) fired.
    fn timer(&self, conn: &mut Conn, session: &mut Self::Session, token: u64) -> Result<(), Error> {
        Ok(())
    }

    /// A message was posted to this connection.
    fn message(
        &self,
        conn: &mut Conn,
        session: &mut Self::Session,
        message: M,
    ) -> Result<(), Error> {
        Ok(())
    }

    /// The server's periodic tick came. It runs once per server, however many threads there are,
    /// and only if a period is set with `Builder::tick` or [`Config::tick`](crate::Config::tick).
    fn tick(&self, server: &mut Context) {}

    /// The connection is about to close because of bad input or a hook's error. It can still
    /// send a last word.
    fn error(&self, conn: &mut Conn, session: &mut Self::Session, reason: CloseReason) {}

    /// The connection has closed. This runs exactly once for each [`open`](Self::open), last.
    fn close(&self, conn: &mut Conn, session: Self::Session, reason: CloseReason) {}
}

/// Where a new connection comes from.
///
/// ```
/// use core::net::SocketAddr;
/// use millpond_core::{Conn, Error, Handler, Opened};
///
/// struct WhoAmI;
///
/// impl Handler for WhoAmI {
///     type Session = Option<SocketAddr>;
///
///     // Only this hook is told the address, so it saves it.
///     fn open(&self, _: &mut Conn, peer: &mut Self::Session, new: &Opened) -> Result<(), Error> {
///         *peer = new.peer;
///         Ok(())
///     }
///
///     fn frame(&self, conn: &mut Conn, peer: &mut Self::Session, _: &[u8]) -> Result<(), Error> {
///         conn.send_fmt(format_args!("{peer:?}"))
///     }
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Opened {
    /// The client's address, if it was accepted over IP.
    pub peer: Option<SocketAddr>,
    /// The address that the client connected to.
    pub local: Option<SocketAddr>,
    /// Who started it.
    pub origin: Origin,
}

/// Who started a connection.
///
/// ```
/// use millpond_core::{Opened, Origin};
///
/// fn is_on_the_admin_port(opened: &Opened) -> bool {
///     opened.origin == Origin::Listener(1)
/// }
/// assert!(!is_on_the_admin_port(&Opened::default()));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A client, on the listener with this number. They count from 0, in the order they were added.
    Listener(usize),
    /// The handler, which gave [`Context::connect`] this tag.
    Outbound(u64),
}

impl Default for Origin {
    fn default() -> Self {
        Self::Listener(0)
    }
}

/// A closure is a handler with only a frame hook.
impl<F: Fn(&mut Conn, &[u8]) -> Result<(), Error>> Handler for F {
    type Session = ();

    #[inline(always)]
    fn frame(&self, conn: &mut Conn, (): &mut (), frame: &[u8]) -> Result<(), Error> {
        self(conn, frame)
    }
}

/// Lets the compiler infer a closure's argument types where any [`Handler`] is accepted.
///
/// ```
/// let echo = millpond_core::handler_fn(|conn, frame| conn.send(frame));
/// ```
pub const fn handler_fn<F: Fn(&mut Conn, &[u8]) -> Result<(), Error>>(closure: F) -> F {
    closure
}
