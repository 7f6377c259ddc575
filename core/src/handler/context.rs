//! What any hook can do to the server as a whole.

use core::fmt;

use super::command::{Broadcast, Command};
use super::replies::Replies;
use crate::{ConnId, Error, Instant};

/// The server, as a hook sees it. Every call covers all I/O threads.
///
/// ```
/// use millpond_core::{Context, Error};
///
/// fn announce(server: &mut Context) -> Result<(), Error> {
///     const EVERYONE: u64 = 0;
///     server.broadcast(EVERYONE, b"the round starts")
/// }
/// ```
pub struct Context<'a, 'm> {
    replies: Replies<'a, 'm>,
}

impl<'a, 'm> Context<'a, 'm> {
    /// The time at the start of this turn of the loop.
    #[inline]
    pub fn now(&self) -> Instant {
        self.replies.host().now()
    }

    /// Sends a frame to any connection, in that connection's framing.
    ///
    /// # Errors
    /// These are about the recipient, but `?` in a hook closes the hook's own connection.
    ///
    /// - [`Error::Closed`] if it has gone.
    /// - [`Error::Full`] if it is too far behind or memory is short. Only if it is behind is its
    ///   [`sent`](crate::Handler::sent) hook sure to run when there is room.
    /// - [`Error::TooLarge`] or [`Error::Unencodable`] if its framing cannot carry the payload.
    ///
    /// ```
    /// use millpond_core::{Conn, ConnId, Error};
    ///
    /// fn whisper(conn: &mut Conn, to: ConnId, text: &[u8]) -> Result<(), Error> {
    ///     match conn.send_to(to, text) {
    ///         Err(Error::Closed | Error::Full) => conn.send(b"not delivered"),
    ///         result => result,
    ///     }
    /// }
    /// ```
    pub fn send_to(&mut self, to: ConnId, payload: &[u8]) -> Result<(), Error> {
        self.replies.submit(Command::Send { to, payload })
    }

    /// Sends a frame to every member of `group`, or to none. The members are those in the group
    /// when the frame reaches their thread. An empty group is not an error.
    ///
    /// Once it is accepted, each member gets it or is closed with a reason. A slow member falls
    /// behind by itself, and at the lag limit is closed as [lagging](crate::CloseReason::Lagging).
    /// If that member reads megabytes a second, or every member is behind, a frame hook's
    /// connection is not read for a while instead.
    ///
    /// # Errors
    /// [`Error::Full`] if memory has run out, or if a hook that cannot be held up in that way has
    /// taken a member half as far again past the limit.
    /// [`Error::TooLarge`] or [`Error::Unencodable`] if none of the server's framings can carry the
    /// payload, or that of a member on this I/O thread cannot. These are about the members, but `?`
    /// in a hook closes the hook's own connection.
    pub fn broadcast(&mut self, group: u64, payload: &[u8]) -> Result<(), Error> {
        self.replies.submit(Command::broadcast(group, payload))
    }

    /// Like [`broadcast`](Self::broadcast), but leaves one member out.
    pub fn broadcast_except(
        &mut self,
        group: u64,
        except: ConnId,
        payload: &[u8],
    ) -> Result<(), Error> {
        self.replies.submit(Command::Broadcast(Broadcast { group, except, payload }))
    }

    /// How many members `group` has. On a worker, that misses the job's own joins and leaves.
    pub fn group_len(&self, group: u64) -> usize {
        self.replies.host().directory().group_len(group)
    }

    /// Closes any connection, as [`Conn::close`](crate::Conn::close) would.
    pub fn disconnect(&mut self, conn: ConnId) -> Result<(), Error> {
        self.replies.submit(Command::Close(conn))
    }

    /// Resets any connection, even one that is closing, and discards its output, as
    /// [`Conn::abort`](crate::Conn::abort) would.
    pub fn force_disconnect(&mut self, conn: ConnId) -> Result<(), Error> {
        self.replies.submit(Command::Abort(conn))
    }

    /// How many connections are open. Those that are closing do not count.
    pub fn connection_count(&self) -> usize {
        self.replies.host().directory().connection_count()
    }

    /// Calls `visit` for each open connection.
    pub fn for_each_connection(&mut self, mut visit: impl FnMut(&mut Self, ConnId)) {
        let mut last = None;
        while let Some(conn) = self.replies.host().directory().next_connection(last) {
            visit(self, conn);
            last = Some(conn);
        }
    }

    /// Starts an outbound connection to `target`, such as `"db.internal:3306"`.
    ///
    /// It starts with this connection's framing, and can be sent to at once. Its open hook gets
    /// `tag` in [`Origin::Outbound`](crate::Origin::Outbound). Then either its `connected` hook
    /// runs, or it closes with [`ConnectFailed`](crate::CloseReason::ConnectFailed).
    ///
    /// In the tick, it starts with the first listener's framing, on the first I/O thread.
    ///
    /// # Errors
    /// [`Error::Full`] if this thread has no free slot. [`Error::Unsupported`] on a worker.
    pub fn connect(&mut self, target: impl fmt::Display, tag: u64) -> Result<ConnId, Error> {
        self.replies.flush().connect(&target, tag)
    }

    #[inline]
    pub(crate) fn new(replies: Replies<'a, 'm>) -> Self {
        Self { replies }
    }

    #[inline(always)]
    pub(crate) fn replies(&mut self) -> &mut Replies<'a, 'm> {
        &mut self.replies
    }

    pub(super) fn replies_ref(&self) -> &Replies<'a, 'm> {
        &self.replies
    }
}

impl fmt::Debug for Context<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("now", &self.now()).finish_non_exhaustive()
    }
}
