//! What any hook can do to the server as a whole.

use core::fmt;

use super::ConnId;
use crate::engine::{Broadcast, Core, Mail, Replies};
use crate::features::{Absent, Checked, FAST_PATHS, IfFastPaths, IfThreads, Part};
use crate::framing::{Framing, Shortcut, Stamp};
use crate::{Error, Instant};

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
    pub(crate) side: Side<'a, 'm>,
    /// The hook's connection, or `NONE` in the tick.
    pub(super) id: ConnId,
    pub(crate) framing: &'m dyn Framing,
    /// The framing's, once a frame hook has been admitted.
    pub(super) shortcut: IfFastPaths<Shortcut>,
    /// Stamps nothing unless the shortcut is a prefix.
    pub(super) stamp: IfFastPaths<Stamp>,
    /// The framing has changed, and the decoder does not know yet.
    pub(crate) reframed: bool,
    pub(super) max_frame: usize,
    /// Replies gather here and reach the output queue in one piece.
    pub(super) stage: &'a mut [u8],
    pub(super) draft: &'a mut [u8],
    pub(super) staged: usize,
    /// How much of the stage is sure to fit in the output queue.
    pub(super) stage_limit: usize,
    /// Frame hooks may run, with no other check, while less than this is staged.
    pub(super) frames_limit: usize,
    pub(super) in_frame: bool,
}

/// Where a hook runs. On a worker, its calls are recorded for the engine to carry out.
pub(crate) enum Side<'a, 'm> {
    Engine(&'a mut Core<'m>),
    Worker(IfThreads<&'a mut Replies<'m>>),
}

/// Working memory for a hook's sends.
pub(crate) struct Scratch<'a> {
    pub stage: &'a mut [u8],
    /// As long as the largest frame. A payload that comes in parts is put together here.
    pub draft: &'a mut [u8],
}

impl<'a, 'm> Context<'a, 'm> {
    /// The time at the start of this turn of the loop.
    #[inline]
    pub fn now(&self) -> Instant {
        match &self.side {
            Side::Engine(core) => core.now,
            Side::Worker(replies) => replies.now,
        }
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
        self.admit(payload)?;
        match &mut self.side {
            Side::Engine(core) => core.send_to(to, payload, self.stage),
            Side::Worker(replies) => replies.send_to(to, payload),
        }
    }

    /// Sends a frame to every member of `group`, or to none. The members are those in the group
    /// when the frame reaches their thread. An empty group is not an error.
    ///
    /// Once it is accepted, each member gets it or is closed with a reason. A frame hook's
    /// broadcast is accepted even while a member is far behind; the sender is then not read until
    /// the member catches up or is closed as [lagging](crate::CloseReason::Lagging).
    ///
    /// # Errors
    /// [`Error::Full`] if memory is short or, outside a frame hook, a member is far behind.
    /// [`Error::TooLarge`] or [`Error::Unencodable`] if none of the server's framings can carry the
    /// payload, or that of a member on this I/O thread cannot. These are about the members, but `?`
    /// in a hook closes the hook's own connection.
    pub fn broadcast(&mut self, group: u64, payload: &[u8]) -> Result<(), Error> {
        self.broadcast_except(group, ConnId::NONE, payload)
    }

    /// Like [`broadcast`](Self::broadcast), but leaves one member out.
    pub fn broadcast_except(
        &mut self,
        group: u64,
        except: ConnId,
        payload: &[u8],
    ) -> Result<(), Error> {
        self.admit(payload)?;
        let broadcast = Broadcast { group, except, payload };
        let sender = self.in_frame.then_some(self.id.slot());
        match &mut self.side {
            Side::Engine(core) => core.broadcast(broadcast, sender, self.stage),
            Side::Worker(replies) => replies.broadcast(broadcast),
        }
    }

    /// How many members `group` has. On a worker, that misses the job's own joins and leaves.
    pub fn group_len(&self, group: u64) -> usize {
        match &self.side {
            Side::Engine(core) => core.census(group).members,
            Side::Worker(replies) => replies.cluster.census(group).members,
        }
    }

    /// Closes any connection, as [`Conn::close`](crate::Conn::close) would.
    pub fn disconnect(&mut self, conn: ConnId) -> Result<(), Error> {
        self.end(conn, Mail::Close(conn))
    }

    /// Resets any open connection and discards its output, as [`Conn::abort`](crate::Conn::abort)
    /// would.
    pub fn force_disconnect(&mut self, conn: ConnId) -> Result<(), Error> {
        self.end(conn, Mail::Abort(conn))
    }

    /// How many connections are open. Those that are closing do not count.
    pub fn connection_count(&self) -> usize {
        match &self.side {
            Side::Engine(core) => core.connection_count(),
            Side::Worker(replies) => replies.cluster.count(),
        }
    }

    /// Calls `visit` for each open connection.
    pub fn for_each_connection(&mut self, mut visit: impl FnMut(&mut Self, ConnId)) {
        let mut last = None;
        loop {
            last = match &self.side {
                Side::Engine(core) => core.next_connection(last),
                Side::Worker(replies) => replies.cluster.next_connection(last),
            };
            let Some(conn) = last else { return };
            visit(self, conn);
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
        let framing = self.framing;
        self.engine()?.connect(&target, tag, framing)
    }

    #[inline]
    pub(crate) fn new(
        side: Side<'a, 'm>,
        id: ConnId,
        framing: &'m dyn Framing,
        scratch: Scratch<'a>,
    ) -> Self {
        Self {
            side,
            id,
            framing,
            stamp: Part::new(Stamp::NONE),
            shortcut: Part::new(Shortcut::None),
            reframed: false,
            max_frame: scratch.draft.len(),
            stage: scratch.stage,
            draft: scratch.draft,
            staged: 0,
            stage_limit: 0,
            frames_limit: 0,
            in_frame: false,
        }
    }

    /// Queues what is staged. Any call that may use memory or stop the connection starts with
    /// this, so the limits are worked out again after it.
    #[inline]
    pub(crate) fn flush(&mut self) {
        (self.stage_limit, self.frames_limit) = (0, 0);
        if FAST_PATHS && self.staged > 0 {
            let staged = &self.stage[..core::mem::take(&mut self.staged)];
            match &mut self.side {
                Side::Engine(core) => core.enqueue(self.id.slot(), &[staged], staged.len()),
                Side::Worker(replies) => replies.enqueue(&[staged], staged.len()),
            }
        }
    }

    /// Works out how much may be staged.
    #[inline(always)]
    pub(super) fn open_stage(&mut self) {
        if FAST_PATHS {
            let room = match &self.side {
                Side::Engine(core) => core.stage_room(self.id.slot()),
                Side::Worker(replies) => replies.stage_room(),
            };
            self.stage_limit = room.min(self.stage.len());
        }
    }

    pub(super) fn admit(&mut self, payload: &[u8]) -> Result<(), Error> {
        self.flush();
        if payload.len() > self.max_frame { Err(Error::TooLarge) } else { Ok(()) }
    }

    /// Carries out an order for the hook's own connection, now or when its job returns.
    #[inline(always)]
    pub(super) fn order(&mut self, mail: Mail<'_>) -> Result<(), Error> {
        self.flush();
        match &mut self.side {
            Side::Engine(core) => core.obey(self.id.slot(), mail),
            Side::Worker(replies) => replies.record(mail),
        }
    }

    /// Carries out a close or an abort of any connection.
    fn end(&mut self, conn: ConnId, order: Mail<'_>) -> Result<(), Error> {
        self.flush();
        match &mut self.side {
            Side::Engine(core) => core.disconnect(conn, order),
            Side::Worker(replies) => replies.disconnect(conn, order),
        }
    }

    pub(super) fn engine(&mut self) -> Result<&mut Core<'m>, Error> {
        self.flush();
        match &mut self.side {
            Side::Engine(core) => Ok(core),
            Side::Worker(_) => Err(Error::Unsupported("a worker cannot connect or tie")),
        }
    }
}

impl<'a, 'm> Side<'a, 'm> {
    pub fn worker(replies: &'a mut Replies<'m>) -> Self {
        let mut replies = Some(replies);
        Self::Worker(Part::with(|| replies.take().expect("a part has one value")))
    }
}

impl Absent for &mut Replies<'_> {}
impl Checked for &mut Replies<'_> {}

impl<'a> Scratch<'a> {
    /// Splits `bytes`, which are [`Capacity::scratch_len`](crate::Capacity) long.
    #[inline]
    pub fn new(bytes: &'a mut [u8], max_frame: usize) -> Self {
        let (stage, draft) = bytes.split_at_mut(bytes.len() - max_frame);
        Self { stage, draft }
    }
}

impl fmt::Debug for Context<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("now", &self.now()).finish_non_exhaustive()
    }
}
