//! What a hook can do to its own connection.

use core::fmt;
use core::ops::{Deref, DerefMut};
use core::time::Duration;

use super::{ConnId, Context, Side};
use crate::engine::{Mail, encode};
use crate::features::FAST_PATHS;
use crate::framing::{Encoder, Framing, Raw, Shortcut, Stamp};
use crate::{Error, Ring};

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
pub struct Conn<'a, 'm>(pub(crate) Context<'a, 'm>);

impl Conn<'_, '_> {
    /// This connection's id.
    #[inline]
    pub fn id(&self) -> ConnId {
        self.0.id
    }

    /// Queues `payload` as one frame: all of it, or with an error none of it. It never blocks.
    ///
    /// # Errors
    /// - [`Error::Full`] if the watermark plus a largest frame is queued, or memory is short. The
    ///   [`sent`](crate::Handler::sent) hook runs when there is room. Only the frame hook is sure
    ///   of room for a reply; a send in `open` or `timer` is not.
    /// - [`Error::TooLarge`] or [`Error::Unencodable`] if the payload cannot become a frame.
    /// - [`Error::Closed`] if the connection is closing.
    #[inline(always)]
    pub fn send(&mut self, payload: &[u8]) -> Result<(), Error> {
        match self.stage_prefixed(payload.len()) {
            Some(room) => room.copy_from_slice(&payload[..room.len()]),
            None => {
                out_of_line();
                return self.send_framed(payload);
            }
        }
        Ok(())
    }

    /// Sends the parts, one after another, as the payload of one frame.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub fn send_parts(&mut self, parts: &[&[u8]]) -> Result<(), Error> {
        let len = total_len(parts);
        match self.stage_prefixed(len) {
            Some(room) => _ = join(parts, room),
            None => return self.send_draft(len, |room| join(parts, room), Self::send),
        }
        Ok(())
    }

    /// Lets `write` build a payload of up to `max_len` bytes in place, and sends as many as it
    /// returns. The bytes that it is given are zeros.
    #[inline]
    pub fn send_with(
        &mut self,
        max_len: usize,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), Error> {
        self.send_draft(
            max_len,
            |room| {
                room.fill(0);
                write(room)
            },
            Self::send,
        )
    }

    /// Sends formatted text as one frame, without allocating: `conn.send_fmt(format_args!(..))`.
    pub fn send_fmt(&mut self, text: fmt::Arguments<'_>) -> Result<(), Error> {
        self.send_draft(
            self.0.max_frame,
            |room| {
                let mut ring = Ring::new(room);
                if ring.push_text(text) { ring.len() } else { usize::MAX }
            },
            Self::send,
        )
    }

    /// Queues bytes as they are, with no framing around them.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub fn send_raw(&mut self, bytes: &[u8]) -> Result<(), Error> {
        match self.stage_raw(bytes.len()) {
            Some(room) => room.copy_from_slice(bytes),
            None => return self.send_unstaged(bytes, &Raw),
        }
        Ok(())
    }

    /// Queues the parts as they are, one after another: all of them, or with an error none.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub fn send_raw_parts(&mut self, parts: &[&[u8]]) -> Result<(), Error> {
        let len = total_len(parts);
        match self.stage_raw(len) {
            Some(room) => _ = join(parts, room),
            None => return self.send_draft(len, |room| join(parts, room), Self::send_raw),
        }
        Ok(())
    }

    /// How many bytes wait to be written. On a worker, that is as of the start of its job, plus
    /// what the job has sent.
    pub fn queued(&self) -> usize {
        self.0.staged
            + match &self.0.side {
                Side::Engine(core) => core.queued(self.id().slot()),
                Side::Worker(replies) => replies.queued,
            }
    }

    /// Stops frames, and reading, until [`resume`](Self::resume). No deadline runs against the
    /// peer's input meanwhile, and the connection stays open even if that input has ended.
    pub fn pause(&mut self) {
        self.steer(Mail::Pause);
    }

    /// Lets frames through again. Only a connection's own hooks can resume it: from elsewhere,
    /// post it a [message](crate::Handler::message).
    pub fn resume(&mut self) {
        self.steer(Mail::Resume);
    }

    /// Delivers what was sent, then closes. No more frames arrive, and no more can be sent.
    pub fn close(&mut self) {
        self.steer(Mail::Close(self.id()));
    }

    /// Discards what is queued and resets the connection.
    pub fn abort(&mut self) {
        self.steer(Mail::Abort(self.id()));
    }

    /// Uses `framing` in both directions, from the next frame on.
    ///
    /// Memory is sized at start: a frame of the new framing must fit in what a largest frame of
    /// the server's own takes, plus a margin for a larger header.
    ///
    /// To switch from a timer or a message, [`pause`](Self::pause) in the frame hook first. Input
    /// that has already arrived may otherwise be decoded only when more comes.
    pub fn set_framing(&mut self, framing: &'static dyn Framing) {
        let this = &mut self.0;
        this.flush();
        (this.framing, this.reframed) = (framing, true);
        this.shortcut.set(Shortcut::None);
        this.stamp.set(Stamp::NONE);
        match &mut this.side {
            Side::Engine(core) => core.set_framing(this.id.slot(), framing),
            Side::Worker(replies) => replies.set_framing(framing),
        }
    }

    /// Runs the [`timer`](crate::Handler::timer) hook with `token` once, after `delay`. Setting a
    /// token again moves its timer. Timers end with the connection, and do not keep it open.
    ///
    /// # Errors
    /// [`Error::Full`] if the server's timers are used up, or this connection has 64.
    pub fn set_timer(&mut self, token: u64, delay: Duration) -> Result<(), Error> {
        self.0.order(Mail::SetTimer { token, delay })
    }

    /// Cancels the timer with this token, if there is one.
    pub fn cancel_timer(&mut self, token: u64) -> Result<(), Error> {
        self.0.order(Mail::CancelTimer { token })
    }

    /// Joins `group`, which is any number that you choose. Joining twice is joining once.
    ///
    /// # Errors
    /// [`Error::Full`] if the server's memberships are used up, or this connection has 1,024.
    pub fn join(&mut self, group: u64) -> Result<(), Error> {
        self.0.order(Mail::Join { group })
    }

    /// Leaves `group`. Closing leaves them all.
    pub fn leave(&mut self, group: u64) -> Result<(), Error> {
        self.0.order(Mail::Leave { group })
    }

    /// Ties this connection to `partner`, for relaying with [`send_to`](Context::send_to).
    ///
    /// Each is then read only while the other has room, whatever its own output holds. An end of
    /// input passes through in each direction separately, and a failure as a reset. Either peer
    /// may stop reading for as long as it likes, unless memory runs out.
    ///
    /// # Errors
    /// [`Error::Unsupported`] if either is tied already, or they are on different threads. One
    /// that this connection [started](Context::connect) is always on its thread.
    pub fn tie(&mut self, partner: ConnId) -> Result<(), Error> {
        let slot = self.id().slot();
        self.0.engine()?.tie(slot, partner)
    }

    /// The connection that this one is tied to.
    pub fn partner(&self) -> Option<ConnId> {
        match &self.0.side {
            Side::Engine(core) => core.partner(self.id().slot()),
            Side::Worker(replies) => replies.partner,
        }
    }

    /// The draft holds other connections' bytes, so `write` must set every one that it counts.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn send_draft(
        &mut self,
        max_len: usize,
        write: impl FnOnce(&mut [u8]) -> usize,
        send: impl FnOnce(&mut Self, &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let len = write(self.0.draft.get_mut(..max_len).ok_or(Error::TooLarge)?);
        if len > max_len {
            return Err(Error::TooLarge);
        }
        let draft = core::mem::take(&mut self.0.draft);
        let result = send(self, &draft[..len]);
        self.0.draft = draft;
        result
    }

    #[inline(always)]
    fn steer(&mut self, mail: Mail<'_>) {
        // These need no memory, so they cannot fail.
        let _ = self.0.order(mail);
    }

    #[inline(never)]
    fn send_framed(&mut self, payload: &[u8]) -> Result<(), Error> {
        let framing = self.0.framing;
        let staged = match *self.0.shortcut {
            Shortcut::Lines(lines) => self.stage(payload, &lines),
            _ => self.stage(payload, framing),
        };
        if staged { Ok(()) } else { self.send_unstaged(payload, framing) }
    }

    /// Stages a length prefix and returns the room for its payload, if that is the framing and the
    /// frame is small and sure to be taken from there.
    #[inline(always)]
    fn stage_prefixed(&mut self, len: usize) -> Option<&mut [u8]> {
        let this = &mut self.0;
        if len >= this.stamp.below {
            return None;
        }
        // With these bounds, which change nothing, the optimiser drops every check but two.
        let (start, len) = (this.staged as u32 as usize, len % Encoder::BORROW_FROM);
        let width = usize::from(this.stamp.width % 16);
        let end = start + width + len;
        if end > this.stage_limit {
            return None;
        }
        let room = this.stage.get_mut(start..start + Encoder::BORROW_FROM + 16)?;
        *room.first_chunk_mut()? = this.stamp.word(len as u16);
        this.staged = end;
        Some(&mut room[width..][..len])
    }

    /// Stages room for a few bytes, if they are sure to be taken from there.
    #[inline(always)]
    fn stage_raw(&mut self, len: usize) -> Option<&mut [u8]> {
        let this = &mut self.0;
        if !FAST_PATHS || len >= Encoder::BORROW_FROM || len > this.max_frame {
            return None;
        }
        // An empty send to a connection that is closing must fail too.
        let end = Some(this.staged + len).filter(|&end| end < this.stage_limit)?;
        let room = this.stage.get_mut(this.staged..end)?;
        this.staged = end;
        Some(room)
    }

    /// Adds a small frame to the stage, if it is sure to be taken from there.
    #[inline(always)]
    fn stage<F: Framing + ?Sized>(&mut self, payload: &[u8], framing: &F) -> bool {
        let this = &mut self.0;
        if FAST_PATHS
            && payload.len() < Encoder::BORROW_FROM
            && payload.len() <= this.max_frame
            && this.staged < this.stage_limit
            && let Some(room) = this.stage.get_mut(this.staged..this.stage_limit)
        {
            let mut out = Encoder::new(room);
            if let Some(size) = framing.encode(payload, &mut out).ok().and_then(|()| out.copied()) {
                this.staged += size;
                return true;
            }
        }
        false
    }

    #[inline(never)]
    fn send_unstaged(&mut self, payload: &[u8], framing: &dyn Framing) -> Result<(), Error> {
        let this = &mut self.0;
        this.admit(payload)?;
        let (parts, size) = encode(framing, payload, this.stage)?;
        match &mut this.side {
            Side::Engine(core) => {
                core.check_room(this.id.slot(), size)?;
                core.enqueue_frame(this.id.slot(), &(parts, size));
            }
            Side::Worker(replies) => {
                replies.check_room(size)?;
                replies.enqueue(&parts, size);
            }
        }
        this.open_stage();
        Ok(())
    }
}

/// Lays a branch out away from the one that should need no jump.
#[cold]
#[inline]
fn out_of_line() {}

#[inline(always)]
fn total_len(parts: &[&[u8]]) -> usize {
    parts.iter().fold(0, |len, part| len.saturating_add(part.len()))
}

/// Copies the parts into `room`, which they fill, and returns its length.
#[inline(always)]
fn join(parts: &[&[u8]], mut room: &mut [u8]) -> usize {
    let len = room.len();
    for part in parts {
        let here;
        (here, room) = room.split_at_mut(part.len());
        here.copy_from_slice(part);
    }
    len
}

impl<'a, 'm> Deref for Conn<'a, 'm> {
    type Target = Context<'a, 'm>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Conn<'_, '_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
