//! The operations that an engine asks for, and their results.

use crate::pool::Block;
use crate::{ConnId, IoError};

/// This many bytes are progress to a stall clock. One now and then is not.
pub const PROGRESS: usize = 4096;

/// Something for the driver to do.
#[derive(Debug)]
#[must_use = "every operation needs its completion"]
pub enum Op<'m> {
    /// Wait for at least one byte, or the end of the input, and read what is there.
    ///
    /// Several are outstanding only if [`Config::receive_depth`](crate::Config::receive_depth)
    /// allows it. They must be filled in the order of issue, but may complete in any.
    Recv {
        /// The connection.
        conn: ConnId,
        /// Goes back with the completion.
        seq: u16,
        /// Where the bytes go. With `None`, get a block from [`Port::take_block`] once there are
        /// bytes; if there is no block, complete with [`IoError::NoBuffer`].
        into: Option<Block<'m>>,
    },
    /// Write at least one byte from the start of [`Port::output`]. Those bytes stay as they are,
    /// and where they are, until the completion. One is outstanding per connection.
    Send(ConnId),
    /// Make an outbound connection.
    Connect {
        /// The connection.
        conn: ConnId,
        /// The address or name that the handler gave, as UTF-8.
        target: Block<'m>,
    },
    /// Send an end of input, and keep reading. No send is outstanding, and none follows. If it
    /// has to wait for the peer to read, as TLS's does, it is timed like a send.
    ShutdownWrite(ConnId),
    /// Say what the transport is holding, before the engine takes the peer to be stalled. Look
    /// first, then complete any of its receives and sends that have finished, and then this.
    Probe(ConnId),
    /// Make the connection's other outstanding operations complete soon, with any result.
    Cancel(ConnId),
    /// Close the transport. This is the last operation, and no other is outstanding.
    Close {
        /// The connection.
        conn: ConnId,
        /// The peer must see a failure, not an end of input.
        reset: bool,
    },
}

/// The result of the [`Op`] with the same name.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Done<'m> {
    /// `result` counts the bytes at the start of `block`; 0 is the end of the input. A block
    /// that the operation was given or took always comes back here.
    Recv { conn: ConnId, seq: u16, block: Option<Block<'m>>, result: Result<usize, IoError> },
    /// `result` counts the bytes written.
    Send { conn: ConnId, result: Result<usize, IoError> },
    /// The target comes back whatever the result.
    Connect { conn: ConnId, target: Block<'m>, result: Result<(), IoError> },
    /// A connection whose end of input cannot be sent has failed.
    ShutdownWrite { conn: ConnId, result: Result<(), IoError> },
    /// A driver that cannot tell reports the default.
    Probe { conn: ConnId, backlog: Backlog },
    /// This may come before or after the completions that it hurried.
    Cancel(ConnId),
    /// The connection's [slot](ConnId::slot) may be reused from now on.
    Close(ConnId),
}

impl Op<'_> {
    /// The connection that it is for.
    #[inline]
    pub fn conn(&self) -> ConnId {
        let (Self::Recv { conn, .. }
        | Self::Send(conn)
        | Self::Connect { conn, .. }
        | Self::ShutdownWrite(conn)
        | Self::Probe(conn)
        | Self::Cancel(conn)
        | Self::Close { conn, .. }) = *self;
        conn
    }
}

impl Done<'_> {
    /// The connection that the operation was for.
    #[inline]
    pub fn conn(&self) -> ConnId {
        let (Self::Recv { conn, .. }
        | Self::Send { conn, .. }
        | Self::Connect { conn, .. }
        | Self::ShutdownWrite { conn, .. }
        | Self::Probe { conn, .. }
        | Self::Cancel(conn)
        | Self::Close(conn)) = *self;
        conn
    }
}

/// Bytes that the transport holds for one connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Backlog {
    /// Written, but not yet acknowledged by the peer.
    pub unacked: usize,
    /// Arrived, but not yet read.
    pub unread: usize,
}

/// What a driver needs while it performs operations. The engine is one; a driver that wraps
/// another, as TLS does, is one to the driver inside it.
pub trait Port<'m> {
    /// A block for a receive that was issued without one. A driver may take some ahead of need.
    fn take_block(&mut self) -> Option<Block<'m>>;

    /// Gives back a block from [`take_block`](Self::take_block) that no receive used.
    fn put_block(&mut self, block: Block<'m>);

    /// The connection's unsent bytes, in order, as slices that are not empty.
    ///
    /// A driver that gives their addresses to a kernel relies on more than the borrow says: that
    /// they neither move nor change until the send is completed, whatever else is called meanwhile.
    /// [`Engine`](crate::Engine) promises that. Any other port must be checked for it.
    fn output(&self, conn: ConnId) -> impl Iterator<Item = &[u8]>;

    /// Reports an operation's result. Hooks may run.
    ///
    /// # Panics
    /// If that operation is not outstanding.
    fn complete(&mut self, done: Done<'m>);
}
