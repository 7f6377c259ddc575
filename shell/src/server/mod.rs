//! A server: its settings, its threads, and how they reach each other.

mod acceptor;
mod addresses;
mod builder;
mod connect_thread;
mod connector;
mod descriptors;
mod directory;
mod event_loop;
mod framings;
mod group_table;
mod handle;
mod happy_eyeballs;
mod host;
mod inbox;
mod jobs;
mod listener;
pub(crate) mod log;
mod metrics;
mod resolver;
mod sizing;
#[cfg(unix)]
mod socket_file;
mod threads;
mod unix_backlog;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::{fmt, io};

use millpond_core::{Conn, Error, Handler};
use socket2::Socket;

pub use self::builder::Builder;
use self::builder::Settings;
use self::directory::Directory;
pub use self::handle::Handle;
use self::inbox::Inbox;
use self::listener::Endpoint;
pub use self::listener::Listener;
pub use self::metrics::Metrics;
pub use self::sizing::MemoryBudget;
use self::sizing::Plan;
use crate::Backend;
use crate::driver::Reactor;
use crate::sync::Padded;

/// A server that is bound to its addresses. Clients wait in the backlog until it runs.
///
/// ```
/// use std::io::{Read, Write};
///
/// let server = millpond::Server::builder().max_connections(100).bind("127.0.0.1:0")?;
/// let mut client = std::net::TcpStream::connect(server.local_addr().unwrap())?;
/// let running = server.spawn(|conn, line| conn.send(&line.to_ascii_uppercase()))?;
///
/// client.write_all(b"hello\n")?;
/// let mut reply = [0; 6];
/// client.read_exact(&mut reply)?;
/// assert_eq!(&reply, b"HELLO\n");
/// running.stop()?;
/// # std::io::Result::Ok(())
/// ```
pub struct Server<M = ()> {
    shared: Owner<M>,
    backend: Backend,
    reactors: Vec<Reactor>,
    sockets: Vec<Socket>,
    log_thread: log::LogThread,
}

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
    grace_ended: Arc<AtomicBool>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

/// What a server's threads and handles share.
struct Shared<M> {
    settings: Settings,
    plan: Plan,
    endpoints: Vec<Endpoint>,
    directory: Directory,
    /// Set by [`Running::stop_now`], before it stops the server.
    grace_ended: Arc<AtomicBool>,
    inboxes: Box<[Padded<Inbox<M>>]>,
}

/// Tells the handles that the server is gone, whether or not it ever ran.
struct Owner<M>(Arc<Shared<M>>);

impl Server {
    /// The default settings.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Serves with `on_frame` as the frame hook, until a [`Handle`] stops the server.
    pub fn run(
        self,
        on_frame: impl Fn(&mut Conn, &[u8]) -> Result<(), Error> + Sync,
    ) -> io::Result<()> {
        self.run_handler(on_frame)
    }

    /// Like [`run`](Self::run), but returns once the server has started.
    pub fn spawn(
        self,
        on_frame: impl Fn(&mut Conn, &[u8]) -> Result<(), Error> + Send + Sync + 'static,
    ) -> io::Result<Running> {
        self.spawn_handler(on_frame)
    }
}

impl<M: Send> Server<M> {
    /// Serves with `handler`, until a [`Handle`] stops the server.
    pub fn run_handler<H>(self, handler: H) -> io::Result<()>
    where
        H: Handler<M, Session: Send> + Sync,
    {
        threads::run(self, &handler, &|| ())
    }

    /// Like [`run_handler`](Self::run_handler), but returns once the server has started.
    pub fn spawn_handler<H>(self, handler: H) -> io::Result<Running<M>>
    where
        H: Handler<M, Session: Send> + Send + Sync + 'static,
        M: 'static,
    {
        let (handle, grace_ended) = (self.handle(), Arc::clone(&self.shared.0.grace_ended));
        let thread = std::thread::Builder::new().name("millpond".into());
        let ((ready, readies), io_threads) = (std::sync::mpsc::channel(), self.io_threads());
        let thread = thread.spawn(move || threads::run(self, &handler, &|| _ = ready.send(())))?;
        let mut running = Running { handle, grace_ended, thread: Some(thread) };
        if readies.iter().take(io_threads).count() < io_threads {
            running.wait()?;
        }
        Ok(running)
    }

    /// A way to reach the server from any thread, which a handler can also keep.
    pub fn handle(&self) -> Handle<M> {
        Handle::new(Arc::clone(&self.shared.0))
    }

    /// The address of the first listener, with the port that was chosen for port 0. `None` if it
    /// is a Unix socket.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.local_addrs().next().flatten()
    }

    /// The address of each listener, in the order they were added.
    pub fn local_addrs(&self) -> impl Iterator<Item = Option<SocketAddr>> {
        self.shared.0.endpoints.iter().map(|endpoint| endpoint.address)
    }

    /// The backend in use, which is never `Auto`.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// How many I/O threads it has.
    pub fn io_threads(&self) -> usize {
        self.reactors.len()
    }

    /// The connection limit. One that was not set may have shrunk to fit the host.
    pub fn max_connections(&self) -> usize {
        self.shared.0.settings.max_connections
    }

    /// The most memory that it will use.
    pub fn memory(&self) -> MemoryBudget {
        self.shared.0.plan.budget()
    }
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
        self.grace_ended.store(true, SeqCst);
        self.stop()
    }

    /// Waits until something else stops the server.
    pub fn join(mut self) -> io::Result<()> {
        self.wait()
    }

    fn wait(&mut self) -> io::Result<()> {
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

impl<M> Drop for Owner<M> {
    fn drop(&mut self) {
        // In this order, so that the handles that it wakes find the inboxes closed.
        self.0.inboxes.iter().for_each(|inbox| inbox.close());
        self.0.directory.stop();
        self.0.endpoints.iter().for_each(Endpoint::remove_file);
    }
}

impl<M> fmt::Debug for Server<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("backend", &self.backend).finish_non_exhaustive()
    }
}

impl<M> fmt::Debug for Running<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Running").finish_non_exhaustive()
    }
}
