//! The io_uring driver.
//!
//! Sends never wait in the ring. Its polls always include the peer's end of input, so a waiting
//! send to a half-closed peer spins and then moves to a kernel thread. A send that would block is
//! retried on the edges of a multishot poll instead.

mod listener;
mod parker;
mod provided;
mod queue;
mod receive;
mod request;
mod stream;

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use io_uring::types::Fd;
use io_uring::{cqueue, opcode};
use millpond_core::io::{Backlog, Done};
use millpond_core::pool::Block;
use millpond_core::{Capacity, ConnId, IoError};
use rustix::event::{EventfdFlags, eventfd};
use socket2::{SockAddr, Socket};

use self::listener::Listener;
use self::provided::BufferRing;
use self::queue::Queue;
use self::receive::{Receives, Ring};
use self::request::{Kind, outcome};
use self::stream::Stream;
use super::alarm::Alarm;
use super::socket::{self, classify};
use super::unsent::{Allowance, Allowances};
use super::{BySlot, Driver, DriverPort, Source, Waker};

/// A turn with no more completions than this sends with plain system calls. A send in the ring
/// would end the next wait at once, and cost one more call and turn before we can sleep.
const MAX_DIRECT_SENDS: usize = 2;

/// The queue comes first, so that the ring is closed before the buffer ring is freed.
pub(crate) struct Reactor {
    queue: Queue,
    buffers: BufferRing,
    notifier: Arc<OwnedFd>,
    alarm: Alarm,
}

pub(super) struct Uring<'m> {
    reactor: Reactor,
    listeners: Vec<Listener>,
    allowances: Allowances,
    allowance: BySlot<Allowance>,
    streams: BySlot<Stream>,
    receives: Receives<'m>,
    connects: Vec<(ConnId, io::Result<()>)>,
    /// How many more sends of this turn are system calls of their own.
    direct_sends: usize,
    /// Whether the notifier, and the alarm, can end a wait.
    wakeups_armed: [bool; 2],
    /// The alarm was reaped. If a full queue let it in early, this turn began before it was due.
    alarmed: bool,
    /// Requests that still have to be cancelled, because the queue was full.
    cancels: Vec<u64>,
}

impl Reactor {
    pub fn new() -> io::Result<(Self, Waker)> {
        // Closing a ring interrupts the thread that made it, and a read with a timeout then fails
        // with `EINTR`. That must not be one of the user's threads.
        let maker = std::thread::Builder::new().spawn(Self::make)?;
        maker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn make() -> io::Result<(Self, Waker)> {
        let notifier = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let queue = Queue::new(&notifier)?;
        let buffers = BufferRing::register(queue.io_uring())?;
        let writer = Arc::clone(&notifier);
        // The ring's poll wakes at every write and never reads the counter, which takes centuries to fill.
        let waker = Box::new(move || _ = rustix::io::write(&writer, &1u64.to_ne_bytes()));
        Ok((Self { queue, buffers, notifier, alarm: Alarm::new()? }, waker))
    }
}

impl<'m> Uring<'m> {
    pub fn new(mut reactor: Reactor, capacity: &Capacity) -> io::Result<Self> {
        reactor.queue.enable(capacity.connections)?;
        Ok(Self {
            wakeups_armed: [reactor.queue.watches_notifier(), false],
            reactor,
            listeners: Vec::new(),
            allowances: Allowances::default(),
            allowance: BySlot::new(capacity),
            streams: BySlot::new(capacity),
            receives: Receives::new(capacity),
            connects: Vec::with_capacity(capacity.connections),
            direct_sends: 0,
            alarmed: false,
            cancels: Vec::with_capacity(6 * capacity.connections + capacity.receive.count + 64),
        })
    }

    /// The receives, and the rest as they need it.
    #[inline]
    fn split(&mut self) -> (&mut Receives<'m>, Ring<'_>) {
        let Self { reactor: Reactor { queue, buffers, .. }, streams, cancels, receives, .. } = self;
        (receives, Ring { queue, buffers, streams, cancels })
    }

    /// Takes a send's result, which is `None` if it would have blocked.
    #[inline]
    fn on_sent(
        &mut self,
        conn: ConnId,
        result: Option<Result<usize, IoError>>,
        port: &mut impl DriverPort<'m>,
    ) {
        if let (Some(socket), Some(Ok(sent))) = (self.streams.at(conn.slot()).socket(), result) {
            self.allowances.count(self.allowance.at(conn.slot()), socket, sent);
        }
        if let Some(result) = result.or_else(|| self.await_room(conn).err().map(Err)) {
            port.complete(Done::Send { conn, result });
        }
    }

    /// The poll stays until the connection closes. It is silent while sends do not block.
    fn await_room(&mut self, conn: ConnId) -> Result<(), IoError> {
        let stream = self.streams.at(conn.slot());
        if stream.is_cancelled() {
            return Err(IoError::Cancelled);
        }
        let polled = stream.poll(Kind::Writable, libc::POLLOUT, true, &mut self.reactor.queue);
        stream.replace_blocked(polled.is_ok());
        polled.map_err(|error| classify(&error))
    }

    /// By key, since a cancel by descriptor searches every request in the ring.
    fn cancel_requests(&mut self, conn: ConnId, kinds: &[Kind]) {
        self.cancels.extend(self.streams.at(conn.slot()).keys(kinds));
    }

    fn push_cancels(&mut self) {
        while let Some(&key) = self.cancels.last() {
            let own_key = Kind::Cancel.key(ConnId::from_bits(key));
            let request = opcode::AsyncCancel::new(key).build().user_data(own_key);
            // SAFETY: a cancel has no descriptor and points to no memory.
            if unsafe { self.reactor.queue.push(&request) }.is_err() {
                return;
            }
            self.cancels.pop();
        }
    }

    #[inline]
    fn on_completion(&mut self, completion: &cqueue::Entry, port: &mut impl DriverPort<'m>) {
        let ((kind, key), code, flags) =
            (Kind::of(completion.user_data()), completion.result(), completion.flags());
        match kind {
            Kind::Recv | Kind::Multishot => {
                let (receives, ring) = &mut self.split();
                receives.on_completion(key.slot(), kind, completion, ring, port);
            }
            Kind::Send => {
                let conn = self.streams.at(key.slot()).conn();
                self.on_sent(conn, (code != -libc::EAGAIN).then(|| outcome(code)), port);
            }
            // These polls outlive their connection until their cancel arrives.
            Kind::Writable | Kind::Hangup | Kind::Connect => {
                let stream = self.streams.at(key.slot());
                if stream.conn().generation() == key.generation() {
                    stream.set_outstanding(kind, cqueue::more(flags));
                    let only_eof = cqueue::more(flags) && code == i32::from(libc::POLLRDHUP);
                    self.on_poll(key.slot(), kind, only_eof, port);
                }
            }
            Kind::Listener => self.listeners[key.slot()].complete(code, flags),
            Kind::Wakeup => {
                self.wakeups_armed[key.slot()] = cqueue::more(flags);
                self.alarmed |= key.slot() == 1;
            }
            // A receive that is between two waits cannot be found, and may go on to wait again.
            Kind::Cancel if code < 0 => {
                let Some(stream) = self.streams.get(key.slot()) else { return };
                let conn = stream.conn();
                if stream.is_cancelled() {
                    self.cancel_requests(conn, &[Kind::Recv, Kind::Multishot]);
                } else if self.receives.is_single_shot(conn) {
                    self.cancel_requests(conn, &[Kind::Multishot]);
                }
            }
            Kind::Cancel => {}
        }
    }

    fn on_poll(&mut self, slot: usize, kind: Kind, only_eof: bool, port: &mut impl DriverPort<'m>) {
        let stream = self.streams.at(slot);
        let conn = stream.conn();
        match kind {
            Kind::Hangup => {
                let (receives, ring) = &mut self.split();
                receives.on_hangup(conn, ring);
            }
            Kind::Connect => {
                let ended = stream.socket().and_then(socket::connect_result);
                self.connects.push((conn, ended.unwrap_or(Err(ErrorKind::Interrupted.into()))));
            }
            _ if !only_eof && stream.replace_blocked(false) => self.send(conn, port),
            _ => {}
        }
    }
}

impl<'m> Driver<'m> for Uring<'m> {
    fn listen(&mut self, listener: Socket, shared: bool) -> io::Result<()> {
        let key = Kind::Listener.numbered(self.listeners.len());
        // SAFETY: it gets only our queue and every completion with its key, and our drop drains.
        self.listeners.push(unsafe { Listener::new(listener, shared, key) });
        Ok(())
    }

    fn may_accept(&self, listener: usize) -> bool {
        self.listeners[listener].may_accept()
    }

    fn accept(&mut self, listener: usize) -> io::Result<Option<(Socket, SockAddr)>> {
        self.listeners[listener].accept(&mut self.reactor.queue)
    }

    fn stop_listening(&mut self) {
        self.cancels.extend(self.listeners.iter_mut().filter_map(Listener::stop));
    }

    fn attach(&mut self, conn: ConnId, socket: Socket, source: Source) {
        *self.streams.at(conn.slot()) = Stream::new(conn, socket);
        self.receives.attach(conn, source.is_unix);
    }

    fn connect(&mut self, conn: ConnId, socket: Socket, to: &SockAddr) -> io::Result<()> {
        socket::start_connect(&socket, to)?;
        self.reactor.queue.push_poll(
            Fd(socket.as_raw_fd()),
            libc::POLLOUT,
            false,
            Kind::Connect.key(conn),
        )?;
        self.attach(conn, socket, Source { listener: None, is_unix: to.is_unix() });
        self.streams.at(conn.slot()).set_outstanding(Kind::Connect, true);
        Ok(())
    }

    fn poll_connect(&mut self) -> Option<(ConnId, io::Result<()>)> {
        self.connects.pop()
    }

    #[inline]
    fn recv(
        &mut self,
        conn: ConnId,
        seq: u16,
        into: Option<Block<'m>>,
        port: &mut impl DriverPort<'m>,
    ) {
        let (receives, ring) = &mut self.split();
        receives.start(conn, seq, into, ring, port);
    }

    #[inline]
    fn send(&mut self, conn: ConnId, port: &mut impl DriverPort<'m>) {
        let stream = self.streams.at(conn.slot());
        self.receives.on_send(conn);
        if let Some(socket) = stream.socket().filter(|_| self.direct_sends > 0) {
            self.direct_sends -= 1;
            let result = socket::attempt(|| socket::send(socket, port.output(conn)));
            return self.on_sent(conn, result, port);
        }
        // SAFETY: a `DriverPort` keeps its output in place until the completion or the drop of
        // this driver, which drains the ring. The socket stays as for a receive.
        match unsafe {
            self.reactor.queue.push_send(stream.target(), port.output(conn), Kind::Send.key(conn))
        } {
            Ok(()) => {}
            Err(error) => port.complete(Done::Send { conn, result: Err(classify(&error)) }),
        }
    }

    /// The ring would run this on a kernel thread of its own, although it never blocks.
    fn shutdown_write(&mut self, conn: ConnId, port: &mut impl DriverPort<'m>) {
        let socket = self.streams.at(conn.slot()).socket();
        port.complete(Done::ShutdownWrite {
            conn,
            result: socket.map_or(Err(IoError::Reset), socket::shutdown_write),
        });
    }

    fn probe(&mut self, conn: ConnId) -> Backlog {
        self.streams.at(conn.slot()).socket().map(socket::backlog).unwrap_or_default()
    }

    fn cancel(&mut self, conn: ConnId, port: &mut impl DriverPort<'m>) {
        self.cancel_requests(conn, &[Kind::Recv, Kind::Multishot, Kind::Connect]);
        let stream = self.streams.at(conn.slot());
        stream.cancel();
        if stream.replace_blocked(false) {
            port.complete(Done::Send { conn, result: Err(IoError::Cancelled) });
        }
    }

    fn close_socket(&mut self, conn: ConnId, reset: bool) {
        self.cancel_requests(conn, &[Kind::Writable, Kind::Hangup]);
        self.allowances.give_back(self.allowance.at(conn.slot()));
        self.streams.at(conn.slot()).close(reset, &self.reactor.queue);
    }

    fn set_alarm(&mut self, delay: Duration) -> bool {
        self.reactor.alarm.set(delay)
    }

    fn wait(
        &mut self,
        timeout: Option<Duration>,
        port: &mut impl DriverPort<'m>,
    ) -> io::Result<()> {
        let (receives, ring) = &mut self.split();
        receives.before_wait(ring, port);
        self.push_cancels();
        let wakeups = [self.reactor.notifier.as_raw_fd(), self.reactor.alarm.fd()];
        for (number, fd) in wakeups.into_iter().enumerate() {
            self.wakeups_armed[number] = self.wakeups_armed[number]
                || self
                    .reactor
                    .queue
                    .push_poll(Fd(fd), libc::POLLIN, true, Kind::Wakeup.numbered(number))
                    .is_ok();
        }
        let idle = !std::mem::take(&mut self.alarmed)
            && self.wakeups_armed == [true; 2]
            && self.cancels.is_empty()
            && self.connects.is_empty()
            && !self.receives.are_starved();
        self.reactor.queue.wait(if idle { timeout } else { Some(Duration::ZERO) })
    }

    fn reap(&mut self, port: &mut impl DriverPort<'m>) {
        let mut reaped = 0;
        while let Some(completion) = self.reactor.queue.pop() {
            self.on_completion(&completion, port);
            reaped += 1;
        }
        self.direct_sends = if reaped <= MAX_DIRECT_SENDS { MAX_DIRECT_SENDS } else { 0 };
        if self.receives.are_starved() {
            let (receives, ring) = &mut self.split();
            receives.feed_starved(ring, port);
        }
    }
}

impl Drop for Uring<'_> {
    fn drop(&mut self) {
        self.reactor.queue.drain(|completion| {
            if let (Kind::Listener, key) = Kind::of(completion.user_data()) {
                self.listeners[key.slot()].complete(completion.result(), completion.flags());
            }
        });
        // Any that are left belong to a thread that failed, and their output is lost.
        self.streams.iter().filter_map(|stream| stream.socket()).for_each(socket::reset_on_close);
    }
}
