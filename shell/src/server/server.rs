//! A server and its builder. They share a file because each makes the other.

use std::marker::PhantomData;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use millpond_core::framing::Framing;
use millpond_core::{Capacity, Config, Conn, Error, Handler};

use super::handle::Handle;
use super::listener::Listener;
use super::running::Running;
use crate::driver::Backend;
use crate::runtime::{
    ConnectionLimits, DEFAULT_MAX_CONNECTIONS, Endpoint, MemoryBudget, Plan, Reserve, Runtime,
    Settings,
};
use crate::workers::Size;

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
    runtime: Runtime<M>,
}

/// Collects a [`Server`]'s settings. Those that cannot work together are refused when it is bound.
///
/// ```
/// use std::time::Duration;
/// use millpond::{LengthField, Server};
///
/// let server = Server::builder()
///     .framing(LengthField::U16_BE)
///     .max_connections(500)
///     .idle_timeout(Duration::from_secs(60))
///     .workers(2..=16)
///     .bind("127.0.0.1:0")?;
/// # std::io::Result::Ok(())
/// ```
#[must_use]
pub struct Builder<M = ()> {
    settings: Settings,
    limits: ConnectionLimits,
    listeners: Vec<Listener>,
    messages: PhantomData<fn(M)>,
}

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
        self.runtime.run(&handler, &|| ())
    }

    /// Like [`run_handler`](Self::run_handler), but returns once the server has started.
    pub fn spawn_handler<H>(self, handler: H) -> io::Result<Running<M>>
    where
        H: Handler<M, Session: Send> + Send + Sync + 'static,
        M: 'static,
    {
        let handle = self.handle();
        let thread = std::thread::Builder::new().name("millpond".into());
        let ((ready, readies), io_threads) = (std::sync::mpsc::channel(), self.io_threads());
        let thread = thread.spawn(move || self.runtime.run(&handler, &|| _ = ready.send(())))?;
        let mut running = Running::new(handle, thread);
        if readies.iter().take(io_threads).count() < io_threads {
            running.wait()?;
        }
        Ok(running)
    }

    /// A way to reach the server from any thread, which a handler can also keep.
    pub fn handle(&self) -> Handle<M> {
        Handle::new(Arc::clone(self.runtime.shared()))
    }

    /// The address of the first listener, with the port that was chosen for port 0. `None` if it
    /// is a Unix socket.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.local_addrs().next().flatten()
    }

    /// The address of each listener, in the order they were added.
    pub fn local_addrs(&self) -> impl Iterator<Item = Option<SocketAddr>> {
        self.runtime.shared().endpoints().iter().map(Endpoint::address)
    }

    /// The backend in use, which is never `Auto`.
    pub fn backend(&self) -> Backend {
        self.runtime.backend()
    }

    /// How many I/O threads it has.
    pub fn io_threads(&self) -> usize {
        self.runtime.shared().plan().shards().len()
    }

    /// The connection limit. One that was not set may have shrunk to fit the host.
    pub fn max_connections(&self) -> usize {
        self.runtime.shared().settings().max_connections
    }

    /// The most memory that it will use.
    pub fn memory(&self) -> MemoryBudget {
        self.runtime.shared().plan().budget()
    }
}

impl Default for Builder {
    fn default() -> Self {
        let limits = ConnectionLimits { total: None, outbound: Reserve::Total(0) };
        Self { settings: Settings::default(), limits, listeners: Vec::new(), messages: PhantomData }
    }
}

impl<M> Builder<M> {
    /// The framing of every listener that does not set its own. [`Lines`](crate::Lines) by default.
    pub fn framing(self, framing: impl Framing + 'static) -> Self {
        self.set(|settings| settings.framing = Arc::new(framing))
    }

    /// The kernel interface. By default io_uring on Linux and a completion port on Windows, or
    /// else mio, with a log line that says why.
    pub fn backend(self, backend: Backend) -> Self {
        self.set(|settings| settings.backend = backend)
    }

    /// How many threads do I/O and run hooks. One for each core by default.
    pub fn io_threads(self, threads: usize) -> Self {
        self.set(|settings| settings.io_threads = Some(threads))
    }

    /// The most connections of the whole server, accepted and outbound. When it is full, new
    /// clients wait in the backlog. By default 10,000, or fewer if the process cannot have that
    /// many descriptors.
    pub fn max_connections(mut self, connections: usize) -> Self {
        self.limits.total = Some(connections);
        self
    }

    /// The most connections from one IP address. Any more are reset. No limit by default.
    pub fn max_connections_per_address(self, connections: usize) -> Self {
        self.set(|settings| settings.max_per_address = Some(connections))
    }

    /// Keeps this many of the connections for outbound ones, so that clients cannot take them
    /// all. None by default.
    ///
    /// The reserve is divided among the I/O threads, and raised so that each has at least one. A
    /// hook's `connect` uses its own thread's share, and the tick's uses the first thread's.
    pub fn reserve_outbound(mut self, connections: usize) -> Self {
        self.limits.outbound = Reserve::Total(connections);
        self
    }

    /// Like [`reserve_outbound`](Self::reserve_outbound), but keeps this many for each client,
    /// whatever the connection limit is. A proxy should keep 1, which is half of all connections.
    pub fn reserve_outbound_per_client(mut self, connections: usize) -> Self {
        self.limits.outbound = Reserve::PerClient(connections);
        self
    }

    /// The largest payload, in bytes, in either direction. 1 MiB by default. A length field that
    /// cannot count that far sets its own limit.
    pub fn max_frame(self, bytes: usize) -> Self {
        self.set(|settings| settings.max_frame = bytes)
    }

    /// The ceiling for buffers, in bytes, which become resident only once used. By default
    /// 256 MiB, or 64 MiB for each I/O thread if that is more, but at most a quarter of the memory
    /// that the machine, the container and `ulimit` allow.
    pub fn memory(self, bytes: usize) -> Self {
        self.set(|settings| settings.memory = Some(bytes))
    }

    /// A connection with this many bytes of its own replies queued is not read. 128 KiB by default.
    ///
    /// Sends are [`Full`](crate::Error::Full) only at this plus a [largest frame](Self::max_frame).
    /// A server that drops stale updates for slow clients should lower both.
    pub fn watermark(self, bytes: usize) -> Self {
        self.set(|settings| settings.engine.watermark = bytes)
    }

    /// How many bytes a member may fall behind its groups' broadcasts before it is reset as
    /// [lagging](crate::CloseReason::Lagging). 8 MiB by default, and never more than three eighths
    /// of an I/O thread's memory.
    pub fn lag_limit(self, bytes: usize) -> Self {
        self.set(|settings| settings.engine.lag_limit = bytes)
    }

    /// The most timers that can be set at once. 8 for each connection by default.
    pub fn max_timers(self, timers: usize) -> Self {
        self.set(|settings| settings.max_timers = Some(timers))
    }

    /// The most pairs of a connection and a group that it is in. 16 for each connection by default.
    pub fn max_memberships(self, memberships: usize) -> Self {
        self.set(|settings| settings.max_memberships = Some(memberships))
    }

    /// Runs the frame hook on a pool of threads, so that it may block: `8`, or `4..=64` for an
    /// elastic pool. [`Handler::wants_worker`](crate::Handler::wants_worker) can keep cheap
    /// frames inline. No workers by default.
    pub fn workers(self, threads: impl Into<Size>) -> Self {
        self.set(|settings| settings.workers = Some(threads.into()))
    }

    /// Runs the [`tick`](crate::Handler::tick) hook with this period. Off by default.
    pub fn tick(self, period: Duration) -> Self {
        self.set(|settings| settings.engine.tick = Some(period))
    }

    /// Closes a connection that carries nothing in either direction for this long. Off by default.
    pub fn idle_timeout(self, timeout: Duration) -> Self {
        self.set(|settings| settings.engine.idle_timeout = Some(timeout))
    }

    /// Resets a peer that makes no progress in the middle of a frame for this long. 120 s by default.
    ///
    /// Progress is a finished frame, or 4 KiB received. However long this is, a stalled peer can be
    /// [evicted](crate::CloseReason::Evicted) when others wait for its memory.
    pub fn frame_timeout(self, timeout: Duration) -> Self {
        self.set(|settings| settings.engine.frame_timeout = timeout)
    }

    /// Resets a peer that makes no progress in reading for this long. 120 s by default.
    ///
    /// Progress is 4 KiB acknowledged. However long this is, a stalled peer can be
    /// [evicted](crate::CloseReason::Evicted) or closed as [lagging](crate::CloseReason::Lagging).
    /// It does not apply to [tied](crate::Conn::tie) connections.
    pub fn write_timeout(self, timeout: Duration) -> Self {
        self.set(|settings| settings.engine.write_timeout = timeout)
    }

    /// How long an outbound connection may take, with looking up its name. 10 s by default.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        self.set(|settings| settings.engine.connect_timeout = timeout)
    }

    /// How long a close waits for a peer that has all its replies to close too. 5 s by default.
    pub fn linger(self, linger: Duration) -> Self {
        self.set(|settings| settings.engine.linger = linger)
    }

    /// How long a stopping server lets connections finish before it resets them. 10 s by default.
    pub fn shutdown_grace(self, grace: Duration) -> Self {
        self.set(|settings| settings.grace = grace)
    }

    /// Sets `TCP_NODELAY`. On by default, since the engine coalesces replies itself.
    pub fn nodelay(self, nodelay: bool) -> Self {
        self.set(|settings| settings.socket.nodelay = nodelay)
    }

    /// About how long TCP keepalive takes to find a dead peer, or `None` to turn it off.
    /// 2 minutes by default.
    pub fn keepalive(self, within: Option<Duration>) -> Self {
        self.set(|settings| settings.socket.keepalive = within)
    }

    /// Sets the type of the messages that a [`Handle`] can post to the handler.
    pub fn messages<T: Send>(self) -> Builder<T> {
        Builder {
            settings: self.settings,
            limits: self.limits,
            listeners: self.listeners,
            messages: PhantomData,
        }
    }

    /// Adds a listener.
    pub fn listen(mut self, listener: Listener) -> Self {
        self.listeners.push(listener);
        self
    }

    /// Adds a TCP listener on `address`, and [builds](Self::build) the server.
    pub fn bind(self, address: impl ToSocketAddrs) -> io::Result<Server<M>> {
        self.listen(Listener::tcp(address)).build()
    }

    /// Binds the listeners, or `127.0.0.1:7878` if none was added. Raises the process's limit on
    /// descriptors if the connections need that. Under a tight `ulimit -v`, it also lowers the
    /// number of glibc's malloc arenas.
    pub fn build(self) -> io::Result<Server<M>> {
        let Self { settings, limits, mut listeners, .. } = self;
        if listeners.is_empty() {
            listeners.push(Listener::tcp("127.0.0.1:7878"));
        }
        let listeners = listeners.into_iter().map(Listener::into_settings).collect();
        Ok(Server { runtime: Runtime::bind(settings, limits, listeners)? })
    }

    /// The framing, settings, sizes and shutdown grace of one engine that does all the work.
    pub(crate) fn into_one_engine(
        self,
    ) -> io::Result<(Arc<dyn Framing>, Config<'static>, Capacity, Duration)> {
        let mut settings = Settings { io_threads: Some(1), workers: None, ..self.settings };
        self.limits.apply(&mut settings, DEFAULT_MAX_CONNECTIONS);
        let capacity = Plan::new(&settings, &[])?.shards()[0].capacity;
        Ok((settings.framing, settings.engine, capacity, settings.grace))
    }

    fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }
}

impl<M> fmt::Debug for Server<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("backend", &self.runtime.backend()).finish_non_exhaustive()
    }
}

impl<M> fmt::Debug for Builder<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").finish_non_exhaustive()
    }
}
