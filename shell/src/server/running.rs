//! A server that runs on threads of its own.

use std::thread::JoinHandle;
use std::{fmt, io};

use super::handle::Handle;

/// A server on threads of its own. Dropping this stops the server and waits for it.
///
/// ```
/// let server = millpond::Server::builder().max_connections(100).bind("127.0.0.1:0")?;
/// let running = server.spawn(|conn, line| conn.send(line))?;
/// assert_eq!(running.handle().connection_count(), 0);
/// running.stop()?;
/// # std::io::Result::Ok(())
/// ```
#[must_use = "dropping it stops the server"]
pub struct Running<M = ()> {
    handle: Handle<M>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl<M> Running<M> {
    /// A way to reach the server from any thread.
    pub fn handle(&self) -> Handle<M> {
        self.handle.clone()
    }

    /// [Stops](Handle::stop) the server and waits for it.
    pub fn stop(self) -> io::Result<()> {
        self.handle.stop();
        self.join()
    }

    /// Like [`stop`](Self::stop), but with no grace, even if a stop has begun already: connections
    /// that have output left are reset.
    pub fn stop_now(self) -> io::Result<()> {
        self.handle.stop_now();
        self.join()
    }

    /// Waits until something else stops the server.
    pub fn join(mut self) -> io::Result<()> {
        self.wait()
    }

    pub(super) fn new(handle: Handle<M>, thread: JoinHandle<io::Result<()>>) -> Self {
        Self { handle, thread: Some(thread) }
    }

    pub(super) fn wait(&mut self) -> io::Result<()> {
        // One of the server's own hooks would wait for itself.
        match self.thread.take().filter(|_| !self.handle.is_in_hook()).map(JoinHandle::join) {
            Some(Ok(result)) => result,
            Some(Err(_)) => Err(io::Error::other("an I/O thread panicked")),
            None => Ok(()),
        }
    }
}

impl<M> Drop for Running<M> {
    fn drop(&mut self) {
        self.handle.stop();
        let _ = self.wait();
    }
}

impl<M> fmt::Debug for Running<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Running").finish_non_exhaustive()
    }
}
