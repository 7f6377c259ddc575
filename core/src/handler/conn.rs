//! What a hook can do to its own connection.

use core::fmt;
use core::ops::{Deref, DerefMut};
use core::time::Duration;

use super::command::Command;
use super::context::Context;
use super::replies::Replies;
use crate::framing::Framing;
use crate::{ConnId, Error, Ring};

/// The connection that a hook runs for. It is also a [`Context`], for reaching the others.
///
/// ```
/// use millpond_core::{Conn, Error};
///
/// fn on_line(conn: &mut Conn, line: &[u8]) -> Result<(), Error> {
///     if line == b"quit" {
///         conn.send(b"bye")?;
///         conn.close();
///         return Ok(());
///     }
///     conn.send_parts(&[b"you said: ", line])
/// }
/// ```
#[derive(Debug)]
pub struct Conn<'a, 'm> {
    id: ConnId,
    context: Context<'a, 'm>,
}

impl<'a, 'm> Conn<'a, 'm> {
    /// This connection's id.
    #[inline]
    pub fn id(&self) -> ConnId {
        self.id
    }

    /// Queues `payload` as one frame: all of it, or with an error none of it. It never blocks.
    ///
    /// # Errors
    /// - [`Error::Full`] if the watermark plus a largest frame of its own replies is queued.
    ///   While memory is tight that is 4 KiB, and large frames take turns. The
    ///   [`sent`](crate::Handler::sent) hook runs when there is room. Only the frame hook is sure
    ///   of room for a reply; a send in `open` or `timer` is not.
    /// - [`Error::TooLarge`] or [`Error::Unencodable`] if the payload cannot become a frame.
    /// - [`Error::Closed`] if the connection is closing.
    #[inline(always)]
    pub fn send(&mut self, payload: &[u8]) -> Result<(), Error> {
        self.replies().send(payload)
    }

    /// Sends the parts, one after another, as the payload of one frame.
    #[inline(always)]
    pub fn send_parts(&mut self, parts: &[&[u8]]) -> Result<(), Error> {
        self.replies().send_parts(parts)
    }

    /// Lets `write` build a payload of up to `max_len` bytes in place, and sends as many as it
    /// returns. The bytes that it is given are zeros.
    #[inline]
    pub fn send_with(
        &mut self,
        max_len: usize,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), Error> {
        let write = |room: &mut [u8]| {
            room.fill(0);
            write(room)
        };
        self.replies().send_draft(max_len, write, Replies::send)
    }

    /// Sends formatted text as one frame, without allocating: `conn.send_fmt(format_args!(..))`.
    pub fn send_fmt(&mut self, text: fmt::Arguments<'_>) -> Result<(), Error> {
        let write = |room: &mut [u8]| {
            let mut ring = Ring::new(room);
            if ring.push_text(text) { ring.len() } else { usize::MAX }
        };
        let max_len = self.replies().max_frame();
        self.replies().send_draft(max_len, write, Replies::send)
    }

    /// Queues bytes as they are, with no framing around them.
    #[inline(always)]
    pub fn send_raw(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.replies().send_raw(bytes)
    }

    /// Queues the parts as they are, one after another: all of them, or with an error none.
    #[inline(always)]
    pub fn send_raw_parts(&mut self, parts: &[&[u8]]) -> Result<(), Error> {
        self.replies().send_raw_parts(parts)
    }

    /// How many bytes wait to be written. On a worker, that is as of the start of its job, plus
    /// what the job has sent.
    pub fn queued(&self) -> usize {
        self.context.replies_ref().queued()
    }

    /// Stops frames, and reading, until [`resume`](Self::resume). No deadline runs against the
    /// peer's input meanwhile, and the connection stays open even if that input has ended.
    pub fn pause(&mut self) {
        self.control(Command::Pause);
    }

    /// Lets frames through again. Only a connection's own hooks can resume it: from elsewhere,
    /// post it a [message](crate::Handler::message).
    pub fn resume(&mut self) {
        self.control(Command::Resume);
    }

    /// Delivers what was sent, then closes. No more frames arrive, and no more can be sent.
    pub fn close(&mut self) {
        self.control(Command::Close(self.id));
    }

    /// Discards what is queued and resets the connection.
    pub fn abort(&mut self) {
        self.control(Command::Abort(self.id));
    }

    /// Uses `framing` in both directions, from the next frame on, even if that has arrived already.
    ///
    /// Memory is sized at start: a frame of the new framing must fit in what a largest frame of
    /// the server's own takes, plus a margin for a larger header.
    pub fn set_framing(&mut self, framing: &'static dyn Framing) {
        self.replies().set_framing(framing);
    }

    /// Runs the [`timer`](crate::Handler::timer) hook with `token` once, after `delay`. Setting a
    /// token again moves its timer. Timers end with the connection, and do not keep it open.
    ///
    /// # Errors
    /// [`Error::Full`] if the server's timers are used up, or this connection has 64.
    pub fn set_timer(&mut self, token: u64, delay: Duration) -> Result<(), Error> {
        self.replies().submit(Command::SetTimer(token, delay))
    }

    /// Cancels the timer with this token, if there is one.
    pub fn cancel_timer(&mut self, token: u64) -> Result<(), Error> {
        self.replies().submit(Command::CancelTimer(token))
    }

    /// Joins `group`, which is any number that you choose. Joining twice is joining once.
    ///
    /// # Errors
    /// [`Error::Full`] if the server's memberships are used up, or this connection has 1,024.
    pub fn join(&mut self, group: u64) -> Result<(), Error> {
        self.replies().submit(Command::Join(group))
    }

    /// Leaves `group`. Closing leaves them all.
    pub fn leave(&mut self, group: u64) -> Result<(), Error> {
        self.replies().submit(Command::Leave(group))
    }

    /// Ties this connection to `partner`, for relaying with [`send_to`](Context::send_to).
    ///
    /// Each is then read only while the other has room, whatever its own output holds. An end of
    /// input passes through in each direction separately, and a failure as a reset. Either peer
    /// may stop reading for as long as it likes, until the idle timeout or until memory runs out.
    ///
    /// # Errors
    /// [`Error::Unsupported`] if either is tied already, or they are on different threads. One
    /// that this connection [started](Context::connect) is always on its thread.
    pub fn tie(&mut self, partner: ConnId) -> Result<(), Error> {
        self.replies().flush().tie(partner)
    }

    /// The connection that this one is tied to.
    pub fn partner(&self) -> Option<ConnId> {
        self.context.replies_ref().host().partner()
    }

    #[inline]
    pub(crate) fn new(id: ConnId, replies: Replies<'a, 'm>) -> Self {
        Self { id, context: Context::new(replies) }
    }

    /// Gives a command that needs no memory, and so fails only if it has nothing left to do.
    fn control(&mut self, command: Command<'_>) {
        let _ = self.replies().submit(command);
    }
}

impl<'a, 'm> Deref for Conn<'a, 'm> {
    type Target = Context<'a, 'm>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.context
    }
}

impl DerefMut for Conn<'_, '_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.context
    }
}
