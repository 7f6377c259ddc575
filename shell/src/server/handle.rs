//! Reaching a server from any thread.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use millpond_core::cluster::{Cluster, Command, Directory, Lag, accept};
use millpond_core::{ConnId, Error};

use super::metrics::Metrics;
use crate::runtime::{Sender, Shared, Stop, role};

/// A cheap, cloneable way to reach a server from any thread.
///
/// What one thread gives it for one connection arrives in order, except that a frame may pass a
/// message that waits for the connection's job or for memory. It is bounded: when there is no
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

impl<M> Handle<M> {
    /// Sends a frame, waiting for room.
    pub fn send(&self, to: ConnId, payload: &[u8]) -> Result<(), Error> {
        self.waiting(|| self.submit(Command::Send { to, payload }, &mut None, Sender::Waits))
    }

    /// Sends a frame.
    pub fn try_send(&self, to: ConnId, payload: &[u8]) -> Result<(), Error> {
        self.try_submit(Command::Send { to, payload })
    }

    /// Sends a frame to every member of `group`, waiting while any is at the lag limit.
    pub fn broadcast(&self, group: u64, payload: &[u8]) -> Result<(), Error> {
        self.waiting(|| self.submit(Command::broadcast(group, payload), &mut None, Sender::Waits))
    }

    /// Sends a frame to every member of `group`, or to none.
    pub fn try_broadcast(&self, group: u64, payload: &[u8]) -> Result<(), Error> {
        self.try_submit(Command::broadcast(group, payload))
    }

    /// Closes a connection after what was sent to it, waiting for room.
    pub fn disconnect(&self, conn: ConnId) -> Result<(), Error> {
        self.waiting(|| self.try_disconnect(conn))
    }

    /// Closes a connection after what was sent to it.
    pub fn try_disconnect(&self, conn: ConnId) -> Result<(), Error> {
        self.try_submit(Command::Close(conn))
    }

    /// Resets a connection, even one that is closing, and discards its output, waiting for room.
    pub fn force_disconnect(&self, conn: ConnId) -> Result<(), Error> {
        self.waiting(|| self.try_force_disconnect(conn))
    }

    /// Resets a connection, even one that is closing, and discards its output.
    pub fn try_force_disconnect(&self, conn: ConnId) -> Result<(), Error> {
        self.try_submit(Command::Abort(conn))
    }

    /// Has the [`message`](crate::Handler::message) hook run for a connection, waiting for room.
    /// That works while it is paused, even after its peer's end of input.
    ///
    /// A worker gets [`Error::Full`] if all the room is taken by messages whose connections are on
    /// workers, since it might be waiting for itself.
    pub fn post(&self, to: ConnId, message: M) -> Result<(), Error> {
        let mut message = Some(message);
        let inbox = || self.shared.inboxes()[usize::from(to.engine())].lock();
        self.waiting(|| match self.submit(Command::Message(to), &mut message, Sender::Waits) {
            full @ Err(Error::Full) if self.is_in_hook() && inbox().waits_for_workers() => Ok(full),
            result => result.map(Ok),
        })?
    }

    /// Has the [`message`](crate::Handler::message) hook run for a connection. With an error, the
    /// message comes back.
    pub fn try_post(&self, to: ConnId, message: M) -> Result<(), (Error, M)> {
        let mut message = Some(message);
        let result = self.submit(Command::Message(to), &mut message, Sender::CannotWait);
        result.err().zip(message).map_or(Ok(()), Err)
    }

    /// The open connections. Those that come or go meanwhile may or may not be among them.
    pub fn connections(&self) -> impl Iterator<Item = ConnId> {
        let directory = self.shared.directory();
        std::iter::successors(directory.next_connection(None), |&conn| {
            directory.next_connection(Some(conn))
        })
    }

    /// How many connections are open.
    pub fn connection_count(&self) -> usize {
        self.shared.directory().connection_count()
    }

    /// How many members `group` has.
    pub fn group_len(&self, group: u64) -> usize {
        self.shared.directory().group_len(group)
    }

    /// The server's counters and gauges, as of each I/O thread's last turn.
    pub fn metrics(&self) -> Metrics {
        Metrics::read(&self.shared)
    }

    /// Starts a graceful stop, and returns at once. The listeners close. Each connection finishes
    /// the frames that it has, gets its replies and closes, or is reset when the grace ends.
    pub fn stop(&self) {
        self.shared.directory().stop(Stop::Graceful);
    }

    /// Starts a stop with no grace, or ends the grace of one that has begun.
    pub(super) fn stop_now(&self) {
        self.shared.directory().stop(Stop::Now);
    }

    pub(super) fn new(shared: Arc<Shared<M>>) -> Self {
        Self { shared }
    }

    pub(super) fn is_in_hook(&self) -> bool {
        role::runs_hooks_of(&self.shared)
    }

    fn try_submit(&self, command: Command<'_>) -> Result<(), Error> {
        self.submit(command, &mut None, Sender::CannotWait)
    }

    /// Takes `message` only if it succeeds.
    fn submit(
        &self,
        command: Command<'_>,
        message: &mut Option<M>,
        sender: Sender,
    ) -> Result<(), Error> {
        let directory = self.shared.directory();
        accept(directory, &command, self.shared.settings().max_frame)?;
        if let Command::Broadcast(broadcast) = command {
            let refused_at = if sender == Sender::Waits { Lag::AtLimit } else { Lag::OverLimit };
            if directory.any_at_limit()
                && directory.group_stats(broadcast.group).worst() >= refused_at
            {
                return Err(Error::Full);
            }
        }
        let engine = command.addressee().map(|to| usize::from(to.engine()));
        let shards = engine.map_or(0..directory.shards().len(), |shard| shard..shard + 1);
        self.push(shards.clone(), &command, message, sender)?;
        shards.for_each(|shard| directory.notify(shard));
        Ok(())
    }

    /// Locks these inboxes in order, and pushes only once all have room.
    fn push(
        &self,
        mut shards: Range<usize>,
        command: &Command<'_>,
        message: &mut Option<M>,
        sender: Sender,
    ) -> Result<(), Error> {
        let Some(shard) = shards.next() else { return Ok(()) };
        let mut queue = self.shared.inboxes()[shard].lock();
        queue.check_room(command, sender)?;
        self.push(shards, command, message, sender)?;
        queue.push(command, message.take());
        Ok(())
    }

    fn waiting<T>(&self, mut attempt: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
        if role::is_io_thread() {
            return Err(Error::Unsupported("an I/O thread cannot wait; use the try_ form"));
        }
        // An I/O thread that fails leaves its connections' last statuses behind.
        let is_gone = || self.shared.inboxes().iter().all(|inbox| inbox.lock().is_closed());
        self.shared.directory().room().until(|| match attempt() {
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
