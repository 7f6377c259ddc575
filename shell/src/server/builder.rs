//! A server's settings, and their defaults.

use std::marker::PhantomData;
use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use millpond_core::framing::{Framing, Lines};
use millpond_core::{Capacity, Config};
use tracing::Level;

use super::descriptors::Descriptors;
use super::directory::Directory;
use super::inbox::Inbox;
use super::log::{self, LogThread};
use super::sizing::Plan;
use super::{Listener, Owner, Server, Shared, host};
use crate::driver::socket::Options;
use crate::driver::{Backend, Reactor, Waker};
use crate::sync::Padded;
use crate::workers::Size;

const DEFAULT_MAX_CONNECTIONS: usize = 10_000;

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

/// The connection limit and the outbound reserve as they were asked for. [`Settings`] gets their
/// final values.
#[derive(Clone, Copy)]
struct ConnectionLimits {
    total: Option<usize>,
    outbound: Reserve,
}

#[derive(Clone, Copy)]
enum Reserve {
    Total(usize),
    PerClient(usize),
}

pub(super) struct Settings {
    pub framing: Arc<dyn Framing>,
    /// The engines' timeouts and watermark. Its other fields are set for each engine.
    pub engine: Config<'static>,
    pub backend: Backend,
    pub io_threads: Option<usize>,
    pub max_connections: usize,
    pub max_per_address: Option<usize>,
    pub reserve_outbound: usize,
    pub max_frame: usize,
    pub memory: Option<usize>,
    pub max_timers: Option<usize>,
    pub max_memberships: Option<usize>,
    pub workers: Option<Size>,
    pub socket: Options,
    pub grace: Duration,
}

impl Default for Builder {
    fn default() -> Self {
        let settings = Settings {
            framing: Arc::new(Lines::LF),
            engine: Config::new(&Lines::LF),
            backend: Backend::Auto,
            io_threads: None,
            max_connections: DEFAULT_MAX_CONNECTIONS,
            max_per_address: None,
            reserve_outbound: 0,
            max_frame: 1024 * 1024,
            memory: None,
            max_timers: None,
            max_memberships: None,
            workers: None,
            socket: Options { nodelay: true, keepalive: Some(Duration::from_secs(120)) },
            grace: Duration::from_secs(10),
        };
        let limits = ConnectionLimits { total: None, outbound: Reserve::Total(0) };
        Self { settings, limits, listeners: Vec::new(), messages: PhantomData }
    }
}

impl<M> Builder<M> {
    /// The framing of every listener that does not set its own. [`Lines`] by default.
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

    /// Sets the type of the messages that a [`Handle`](crate::Handle) can post to the handler.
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
        let Self { mut settings, limits, mut listeners, .. } = self;
        let arena_bytes = host::limit_malloc_arenas();
        let log_thread = LogThread::start()?;
        if listeners.is_empty() {
            listeners.push(Listener::tcp("127.0.0.1:7878"));
        }
        let framings: Vec<_> =
            listeners.iter().map(|listener| listener.framing_or(&settings.framing)).collect();
        fit_descriptors(&mut settings, limits, &framings)?;
        let plan = fit_memory(&mut settings, &framings, host::memory())?;
        let (backend, reactors) = choose_backend(settings.backend, plan.lanes.len())?;
        let (reactors, wakers): (_, Vec<_>) = reactors.into_iter().unzip();
        check_reservable(&plan, arena_bytes)?;
        let (sockets, endpoints) = Listener::bind_all(listeners, &settings)?;

        let directory = Directory::new(&settings, &plan, &framings, wakers);
        let inboxes = plan.lanes.iter().map(|lane| Padded(Inbox::new(&lane.capacity))).collect();
        let shared = Owner(Arc::new(Shared {
            settings,
            plan,
            endpoints,
            directory,
            grace_ended: Arc::default(),
            inboxes,
        }));
        Ok(Server { shared, backend, reactors, sockets, log_thread })
    }

    /// The framing, settings, sizes and shutdown grace of one engine that does all the work.
    pub(crate) fn into_one_engine(
        self,
    ) -> io::Result<(Arc<dyn Framing>, Config<'static>, Capacity, Duration)> {
        let mut settings = Settings { io_threads: Some(1), workers: None, ..self.settings };
        self.limits.apply(&mut settings, DEFAULT_MAX_CONNECTIONS);
        let capacity = Plan::new(&settings, &[])?.lanes[0].capacity;
        Ok((settings.framing, settings.engine, capacity, settings.grace))
    }

    fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }
}

impl ConnectionLimits {
    /// `default` is the limit if none was set.
    fn apply(self, settings: &mut Settings, default: usize) {
        let total = self.total.unwrap_or(default);
        settings.max_connections = total;
        settings.reserve_outbound = match self.outbound {
            Reserve::Total(outbound) => outbound,
            Reserve::PerClient(each) => total - total / each.saturating_add(1),
        };
    }
}

/// Settles the connection limit, and gets the descriptors for it. There is a framing for each
/// listener.
fn fit_descriptors(
    settings: &mut Settings,
    limits: ConnectionLimits,
    framings: &[Arc<dyn Framing>],
) -> io::Result<()> {
    limits.apply(settings, DEFAULT_MAX_CONNECTIONS);
    let (wanted, threads) = (settings.max_connections, Plan::new(settings, framings)?.lanes.len());
    let descriptors = Descriptors::raise_for(wanted, threads, framings.len())?;
    let available = descriptors.max_connections();
    if limits.total.is_none() && available < wanted {
        // Nobody chose this limit, so some descriptors are left for the program's own files.
        let fitting = available - available / 16;
        limits.apply(settings, fitting);
        if fitting <= settings.reserve_outbound {
            return descriptors.reserve(wanted);
        }
        log::write(
            Level::INFO,
            None,
            format_args!("the connection limit is {fitting}, not {wanted}, to fit `ulimit -n`"),
        );
    }
    descriptors.reserve(settings.max_connections)
}

/// Plans the server. A default budget is cut to a quarter of `host_memory`, and the default number
/// of I/O threads to as many as that is enough for.
fn fit_memory(
    settings: &mut Settings,
    framings: &[Arc<dyn Framing>],
    host_memory: usize,
) -> io::Result<Plan> {
    let usual = Plan::new(settings, framings)?;
    if settings.memory.is_some() || usual.budget().buffers <= host_memory / 4 {
        return Ok(usual);
    }
    settings.memory = Some(host_memory / 4);
    let fewest_threads = settings.io_threads.unwrap_or(1);
    let mut threads = usual.lanes.len();
    loop {
        match Plan::new(settings, framings) {
            Err(_) if threads > fewest_threads => threads -= 1,
            result => return result,
        }
        settings.io_threads = Some(threads);
    }
}

/// Refuses a plan whose memory could not be had when the server starts to run.
fn check_reservable(plan: &Plan, arena_bytes: usize) -> io::Result<()> {
    /// The connect thread, the workers' manager, and the thread that `spawn` starts.
    const OTHER_THREADS: usize = 3;
    let (budget, threads) = (plan.budget(), plan.lanes.len());
    let parts = [budget.buffers, budget.tables, budget.workers, arena_bytes];
    let bytes = parts.into_iter().fold(0, usize::saturating_add);
    if host::can_reserve(bytes, threads, threads + OTHER_THREADS) {
        return Ok(());
    }
    let or_raise = host::mapping_limit().map_or("", |_| "raise `ulimit -v` and `-d`, or ");
    let largest = if budget.workers > budget.buffers {
        "the workers or the largest frame"
    } else {
        "the memory"
    };
    let message = format!("cannot reserve {budget}; {or_raise}lower {largest}");
    Err(io::Error::new(io::ErrorKind::OutOfMemory, message))
}

fn choose_backend(wanted: Backend, threads: usize) -> io::Result<(Backend, Vec<(Reactor, Waker)>)> {
    let start = |backend| (0..threads).map(|_| Reactor::new(backend)).collect::<io::Result<_>>();
    let first = if wanted == Backend::Auto { Backend::NATIVE } else { wanted };
    match start(first) {
        Ok(reactors) => Ok((first, reactors)),
        Err(error) if first == Backend::Mio => Err(error),
        Err(error) if wanted == Backend::Auto => {
            log::write(
                Level::WARN,
                None,
                format_args!("using the mio backend, because {first} is not available: {error}"),
            );
            Ok((Backend::Mio, start(Backend::Mio)?))
        }
        Err(error) => {
            let message =
                format!("the {first} backend is not available: {error}; choose auto or mio");
            Err(io::Error::new(error.kind(), message))
        }
    }
}

impl<M> fmt::Debug for Builder<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1024 * 1024;

    fn fit(builder: Builder, host_memory: usize) -> io::Result<Plan> {
        fit_memory(&mut { builder.settings }, &[], host_memory)
    }

    #[test]
    fn many_threads_in_a_small_container_share_a_quarter_of_it() {
        let plan = fit(Server::builder().io_threads(64), 4096 * MIB).unwrap();
        assert_eq!(plan.lanes.len(), 64);
        assert!((512 * MIB..=1024 * MIB).contains(&plan.budget().buffers));
    }

    #[test]
    fn threads_give_way_to_a_small_host_only_if_they_were_not_set() {
        let fits = |threads, host| fit(Server::builder().io_threads(threads), host).is_ok();
        let smallest_host = (1..1024).map(|size| size * MIB).find(|&host| fits(1, host)).unwrap();
        assert!(!fits(2, smallest_host));
        assert_eq!(fit(Server::builder(), smallest_host).unwrap().lanes.len(), 1);
    }
}
