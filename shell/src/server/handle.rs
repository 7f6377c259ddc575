//! Reaching a server from any thread.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;

use millpond_core::engine::{Broadcast, Cluster, Mail};
use millpond_core::{ConnId, Error};

use super::{Metrics, Shared};

thread_local! {
    /// The address of the server whose hooks this thread runs, and whether it is an I/O thread.
    static ROLE: Cell<(usize, bool)> = const { Cell::new((0, false)) };
}

/// A cheap, cloneable way to reach a server from any thread.
///
/// What one thread gives it for one connection arrives in order, except that a frame may pass a
/// message that waits for the connection to come back from a worker. It is bounded: when there is no
/// room, a call waits, and its `try_` form returns [`Error::Full`]. A form that waits returns
/// [`Error::Unsupported`] on an I/O thread. A connection that has gone is [`Error::Closed`].
///
/// ```
/// let server = millpond::Server::builder().max_connections(100).bind("127.0.0.1:0")?;
/// let running = server.spawn(|conn, line| conn.send(line))?;
///
/// let handle = running.handle();
/// for conn in handle.connections() {
///     let _ = handle.try_send(conn, b"going down");
/// }
/// handle.stop();
/// running.join()?;
/// # std::io::Result::Ok(())
/// ```
pub struct Handle<M = ()> {
    shared: Arc<Shared<M>>,
}

/// Marks the calling thread as one that runs this server's hooks.
pub(super) fn enter<M>(shared: &Shared<M>, io_thread: bool) {
    ROLE.set((std::ptr::from_ref(shared).addr(), io_thread));
}

impl<M> Handle<M> {
    /// Sends a frame, waiting for room.
    pub fn send(&self, to: ConnId, payload: &[u8]) -> Result<(), Error> {
        self.waiting(|| self.try_send(to, payload))
    }

    /// Sends a frame.
    pub fn try_send(&self, to: ConnId, payload: &[u8]) -> Result<(), Error> {
        self.check_size(payload)?;
        self.shared.directory.check(to, payload)?;
        self.shared.directory.status(to).accepts()?;
        self.mail(to, &Mail::Send { to, payload }, &mut None)
    }

    /// Sends a frame to every member of `group`, waiting while any is far behind.
    pub fn broadcast(&self, group: u64, payload: &[u8]) -> Result<(), Error> {
        self.waiting(|| self.try_broadcast(group, payload))
    }

    /// Sends a frame to every member of `group`, or to none.
    pub fn try_broadcast(&self, group: u64, payload: &[u8]) -> Result<(), Error> {
        self.check_size(payload)?;
        self.shared.directory.check_broadcast(payload)?;
        if self.shared.directory.holds_up(group) {
            return Err(Error::Full);
        }
        self.mail_all(0, &Mail::Broadcast(Broadcast::to_all(group, payload)))?;
        self.shared.directory.lanes.iter().for_each(|lane| lane.bell.ring());
        Ok(())
    }

    /// Closes a connection after what was sent to it, waiting for room.
    pub fn disconnect(&self, conn: ConnId) -> Result<(), Error> {
        self.waiting(|| self.try_disconnect(conn))
    }

    /// Closes a connection after what was sent to it.
    pub fn try_disconnect(&self, conn: ConnId) -> Result<(), Error> {
        self.mail(conn, &Mail::Close(conn), &mut None)
    }

    /// Resets a connection and discards its output, waiting for room.
    pub fn force_disconnect(&self, conn: ConnId) -> Result<(), Error> {
        self.waiting(|| self.try_force_disconnect(conn))
    }

    /// Resets a connection and discards its output.
    pub fn try_force_disconnect(&self, conn: ConnId) -> Result<(), Error> {
        self.mail(conn, &Mail::Abort(conn), &mut None)
    }

    /// Has the [`message`](crate::Handler::message) hook run for a connection, waiting for room.
    /// That works while it is paused, even after its peer's end of input.
    ///
    /// A worker gets [`Error::Full`] if all the room is taken by messages whose connections are on
    /// workers, since it might be waiting for itself.
    pub fn post(&self, to: ConnId, message: M) -> Result<(), Error> {
        let mut message = Some(message);
        let inbox = || self.shared.inboxes[usize::from(to.engine())].lock();
        self.waiting(|| match self.mail(to, &Mail::Message(to), &mut message) {
            full @ Err(Error::Full) if self.is_in_hook() && inbox().waits_for_workers() => Ok(full),
            result => result.map(Ok),
        })?
    }

    /// Has the [`message`](crate::Handler::message) hook run for a connection. With an error, the
    /// message comes back.
    pub fn try_post(&self, to: ConnId, message: M) -> Result<(), (Error, M)> {
        let mut message = Some(message);
        let result = self.mail(to, &Mail::Message(to), &mut message);
        result.err().zip(message).map_or(Ok(()), Err)
    }

    /// The open connections. Those that come or go meanwhile may or may not be among them.
    pub fn connections(&self) -> impl Iterator<Item = ConnId> {
        let directory = &self.shared.directory;
        std::iter::successors(directory.next_connection(None), |&conn| {
            directory.next_connection(Some(conn))
        })
    }

    /// How many connections are open.
    pub fn connection_count(&self) -> usize {
        self.shared.directory.count()
    }

    /// How many members `group` has.
    pub fn group_len(&self, group: u64) -> usize {
        self.shared.directory.census(group).members
    }

    /// The server's counters and gauges, as of each I/O thread's last turn.
    pub fn metrics(&self) -> Metrics {
        Metrics::read(&self.shared)
    }

    /// Starts a graceful stop, and returns at once. The listeners close. Each connection finishes
    /// the frames that it has, gets its replies and closes, or is reset when the grace ends.
    pub fn stop(&self) {
        self.shared.directory.stop();
    }

    pub(super) fn new(shared: Arc<Shared<M>>) -> Self {
        Self { shared }
    }

    pub(super) fn is_in_hook(&self) -> bool {
        ROLE.get().0 == Arc::as_ptr(&self.shared).addr()
    }

    fn check_size(&self, payload: &[u8]) -> Result<(), Error> {
        if payload.len() > self.shared.settings.max_frame { Err(Error::TooLarge) } else { Ok(()) }
    }

    /// Takes `message` only if it succeeds.
    fn mail(&self, to: ConnId, mail: &Mail<'_>, message: &mut Option<M>) -> Result<(), Error> {
        self.shared.directory.status(to).is_open()?;
        let lane = usize::from(to.engine());
        let mut inbox = self.shared.inboxes[lane].lock();
        inbox.check_room(mail)?;
        inbox.push(mail, message.take());
        drop(inbox);
        self.shared.directory.lanes[lane].bell.ring();
        Ok(())
    }

    /// Locks the inboxes from `first` on, in order, and pushes only once all have room.
    fn mail_all(&self, first: usize, mail: &Mail<'_>) -> Result<(), Error> {
        let Some(inbox) = self.shared.inboxes.get(first) else { return Ok(()) };
        let mut inbox = inbox.lock();
        inbox.check_room(mail)?;
        self.mail_all(first + 1, mail)?;
        inbox.push(mail, None);
        Ok(())
    }

    fn waiting<T>(&self, mut attempt: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
        if ROLE.get().1 {
            return Err(Error::Unsupported("an I/O thread cannot wait; use the try_ form"));
        }
        // An I/O thread that fails leaves its connections' last statuses behind.
        let is_gone = || self.shared.inboxes.iter().all(|inbox| inbox.lock().is_closed());
        self.shared.directory.room.until(|| match attempt() {
            Err(Error::Full) => is_gone().then_some(Err(Error::Closed)),
            result => Some(result),
        })
    }
}

impl<M> Clone for Handle<M> {
    fn clone(&self) -> Self {
        Self::new(Arc::clone(&self.shared))
    }
}

impl<M> fmt::Debug for Handle<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("connections", &self.connection_count()).finish()
    }
}
