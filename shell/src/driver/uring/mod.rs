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

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use io_uring::types::Fd;
use io_uring::{cqueue, opcode, squeue};
use millpond_core::io::{Backlog, Done, Port};
use millpond_core::pool::Block;
use millpond_core::{Capacity, ConnId, IoError};
use rustix::event::{EventfdFlags, eventfd};
use socket2::{SockAddr, Socket};

use self::listener::Listener;
use self::provided::{BufferRing, Provided};
use self::queue::Queue;
use self::receive::{Receiver, Receives};
use super::alarm::Alarm;
use super::socket::{self, classify};
use super::unsent::{Allowance, Allowances};
use super::{BySlot, Driver, Source, Waker};

/// A turn with no more completions than this sends with plain system calls. A send in the ring
/// would end the next wait at once, and cost one more call and turn before we can sleep.
const FEW: usize = 2;

/// The queue comes first, so that the ring is closed before the buffer ring is freed.
pub(crate) struct Reactor {
    queue: Queue,
    buffers: BufferRing,
    notifier: Arc<OwnedFd>,
    alarm: Alarm,
}

pub(super) struct Uring<'m> {
    reactor: Reactor,
    provided: Provided<'m>,
    listeners: Vec<Listener>,
    allowances: Allowances,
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

#[derive(Default)]
struct Stream {
    socket: Option<Socket>,
    /// The halves of its id, which as one word would pad this to 40 bytes.
    conn: [u32; 2],
    receiver: Receiver,
    /// The socket is in the ring's table of files, under the slot's number.
    registered: bool,
    /// A bit for each kind of request that is outstanding.
    outstanding: u8,
    /// Its receive stands although the engine is not asking.
    spared: bool,
    allowance: Allowance,
    /// The engine's send waits for the socket to become writable.
    blocked: bool,
    cancelled: bool,
    /// A receive found that the peer has reset it.
    reset: bool,
}

/// What a request is for. It takes the place of the engine's number in the request's key.
#[derive(Clone, Copy)]
enum Kind {
    Recv,
    Standing,
    Send,
    Connect,
    Writable,
    Hangup,
    Listener,
    Wakeup,
    Cancel,
}

impl Kind {
    const ALL: [Self; 9] = [
        Self::Recv,
        Self::Standing,
        Self::Send,
        Self::Connect,
        Self::Writable,
        Self::Hangup,
        Self::Listener,
        Self::Wakeup,
        Self::Cancel,
    ];

    /// With the generation in it, a late cancel cannot hit the slot's next connection.
    #[inline]
    fn key(self, conn: ConnId) -> u64 {
        ConnId::new(self as u8, conn.slot(), conn.generation()).to_bits()
    }

    fn numbered(self, number: usize) -> u64 {
        self.key(ConnId::new(0, number, 0))
    }

    /// Only the first eight have one.
    #[inline]
    fn bit(self) -> u8 {
        1 << self as u8
    }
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
        let buffers = BufferRing::register(queue.ring())?;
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
            provided: Provided::new(capacity.receive.count),
            listeners: Vec::new(),
            allowances: Allowances::default(),
            streams: BySlot::new(capacity),
            receives: Receives::new(capacity),
            connects: Vec::with_capacity(capacity.connections),
            direct_sends: 0,
            alarmed: false,
            cancels: Vec::with_capacity(6 * capacity.connections + capacity.receive.count + 64),
        })
    }

    fn poll(&mut self, fd: Fd, events: libc::c_short, repeat: bool, key: u64) -> io::Result<()> {
        let request = opcode::PollAdd::new(fd, events as u32).multi(repeat).build().user_data(key);
        // SAFETY: a poll points to no memory. If its descriptor were closed before it is
        // submitted, it would only watch the wrong file until it is cancelled.
        unsafe { self.reactor.queue.push(&request) }
    }

    /// Takes a send's result, which is `None` if it would have blocked.
    #[inline]
    fn on_sent(
        &mut self,
        conn: ConnId,
        result: Option<Result<usize, IoError>>,
        port: &mut impl Port<'m>,
    ) {
        let stream = self.streams.at(conn.slot());
        if let (Some(socket), Some(Ok(sent))) = (&stream.socket, result) {
            self.allowances.count(&mut stream.allowance, socket, sent);
        }
        if let Some(result) = result.or_else(|| self.await_room(conn).err().map(Err)) {
            port.complete(Done::Send { conn, result });
        }
    }

    /// The poll stays until the connection closes. It is silent while sends do not block.
    fn await_room(&mut self, conn: ConnId) -> Result<(), IoError> {
        let stream = self.streams.at(conn.slot());
        if stream.cancelled {
            return Err(IoError::Cancelled);
        }
        if stream.outstanding & Kind::Writable.bit() == 0 {
            let fd = stream.fd();
            self.poll(fd, libc::POLLOUT, true, Kind::Writable.key(conn))
                .map_err(|error| classify(&error))?;
        }
        let stream = self.streams.at(conn.slot());
        stream.outstanding |= Kind::Writable.bit();
        stream.blocked = true;
        Ok(())
    }

    /// By key, since a cancel by descriptor searches every request in the ring.
    fn cancel_requests(&mut self, conn: ConnId, kinds: &[Kind]) {
        let outstanding = self.streams.at(conn.slot()).outstanding;
        let kinds = kinds.iter().filter(|kind| outstanding & kind.bit() != 0);
        self.cancels.extend(kinds.map(|kind| kind.key(conn)));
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
    fn on_completion(&mut self, completion: &cqueue::Entry, port: &mut impl Port<'m>) {
        let (key, flags) = (ConnId::from_bits(completion.user_data()), completion.flags());
        let kind = Kind::ALL[usize::from(key.engine())];
        let code = completion.result();
        match kind {
            Kind::Recv | Kind::Standing => self.on_recv(key, kind, code, flags, port),
            Kind::Send => {
                let (conn, _) = finished(&mut self.streams, key, kind);
                self.on_sent(conn, (code != -libc::EAGAIN).then(|| outcome(code)), port);
            }
            Kind::Writable => {
                let stream = self.streams.at(key.slot());
                let conn = stream.conn();
                if conn.generation() != key.generation() {
                    return;
                }
                if !cqueue::more(flags) {
                    stream.outstanding &= !kind.bit();
                }
                let only_eof = cqueue::more(flags) && code == i32::from(libc::POLLRDHUP);
                if !only_eof && std::mem::take(&mut stream.blocked) {
                    self.send(conn, port);
                }
            }
            Kind::Hangup => self.on_hangup(key),
            Kind::Connect => {
                let (conn, stream) = finished(&mut self.streams, key, kind);
                let ended = stream.socket.as_ref().and_then(socket::connect_result);
                self.connects.push((conn, ended.unwrap_or(Err(ErrorKind::Interrupted.into()))));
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
                if stream.cancelled {
                    self.cancel_requests(conn, &[Kind::Recv, Kind::Standing]);
                } else if stream.receiver.single_shot {
                    self.cancel_requests(conn, &[Kind::Standing]);
                }
            }
            Kind::Cancel => {}
        }
    }
}

#[inline]
fn outcome(code: i32) -> Result<usize, IoError> {
    usize::try_from(code).map_err(|_| match -code {
        libc::ECANCELED => IoError::Cancelled,
        errno => classify(&io::Error::from_raw_os_error(errno)),
    })
}

#[inline]
fn finished(streams: &mut BySlot<Stream>, key: ConnId, kind: Kind) -> (ConnId, &mut Stream) {
    let stream = streams.at(key.slot());
    stream.outstanding &= !kind.bit();
    (stream.conn(), stream)
}

impl Stream {
    #[inline]
    fn conn(&self) -> ConnId {
        ConnId::from_bits(bytemuck::cast(self.conn))
    }

    /// What a receive or a send names the socket by.
    #[inline]
    fn target(&self, conn: ConnId) -> (Fd, squeue::Flags) {
        match self.registered {
            true => (Fd(conn.slot() as i32), squeue::Flags::FIXED_FILE),
            false => (self.fd(), squeue::Flags::empty()),
        }
    }

    /// A request on -1 fails, as one on a connection without a socket should.
    #[inline]
    fn fd(&self) -> Fd {
        Fd(self.socket.as_ref().map_or(-1, AsRawFd::as_raw_fd))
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
        *self.streams.at(conn.slot()) = Stream {
            socket: Some(socket),
            conn: bytemuck::cast(conn.to_bits()),
            receiver: Receiver::new(source.is_unix),
            ..Stream::default()
        };
    }

    fn connect(&mut self, conn: ConnId, socket: Socket, to: &SockAddr) -> io::Result<()> {
        socket::start_connect(&socket, to)?;
        self.poll(Fd(socket.as_raw_fd()), libc::POLLOUT, false, Kind::Connect.key(conn))?;
        self.attach(conn, socket, Source { listener: None, is_unix: to.is_unix() });
        self.streams.at(conn.slot()).outstanding = Kind::Connect.bit();
        Ok(())
    }

    fn poll_connect(&mut self) -> Option<(ConnId, io::Result<()>)> {
        self.connects.pop()
    }

    #[inline]
    fn recv(&mut self, conn: ConnId, seq: u16, into: Option<Block<'m>>, port: &mut impl Port<'m>) {
        self.start_recv(conn, seq, into, port);
    }

    #[inline]
    fn send(&mut self, conn: ConnId, port: &mut impl Port<'m>) {
        let stream = self.streams.at(conn.slot());
        stream.receiver.replied = true;
        if let Some(socket) = stream.socket.as_ref().filter(|_| self.direct_sends > 0) {
            self.direct_sends -= 1;
            let result = socket::attempt(|| socket::send(socket, port.output(conn)));
            return self.on_sent(conn, result, port);
        }
        // SAFETY: a port keeps its output in place until the completion, and its memory outlives
        // this driver, which drains the ring when it is dropped. The socket stays as for a receive.
        match unsafe {
            self.reactor.queue.push_send(
                stream.target(conn),
                port.output(conn),
                Kind::Send.key(conn),
            )
        } {
            Ok(()) => {}
            Err(error) => port.complete(Done::Send { conn, result: Err(classify(&error)) }),
        }
    }

    /// The ring would run this on a kernel thread of its own, although it never blocks.
    fn shutdown_write(&mut self, conn: ConnId, port: &mut impl Port<'m>) {
        let socket = self.streams.at(conn.slot()).socket.as_ref();
        port.complete(Done::ShutdownWrite {
            conn,
            result: socket.map_or(Err(IoError::Reset), socket::shutdown_write),
        });
    }

    fn probe(&mut self, conn: ConnId) -> Backlog {
        let backlog =
            self.streams.at(conn.slot()).socket.as_ref().map(socket::backlog).unwrap_or_default();
        Backlog { unread: backlog.unread + self.early_bytes(conn), ..backlog }
    }

    fn cancel(&mut self, conn: ConnId, port: &mut impl Port<'m>) {
        self.cancel_requests(conn, &[Kind::Recv, Kind::Standing, Kind::Connect]);
        let stream = self.streams.at(conn.slot());
        stream.cancelled = true;
        if std::mem::take(&mut stream.blocked) {
            port.complete(Done::Send { conn, result: Err(IoError::Cancelled) });
        }
    }

    fn release(&mut self, conn: ConnId, reset: bool, port: &mut impl Port<'m>) {
        self.discard_early(conn, port);
        self.close(conn, reset);
        port.complete(Done::Close(conn));
    }

    fn close(&mut self, conn: ConnId, reset: bool) {
        self.stop_sparing(conn);
        self.cancel_requests(conn, &[Kind::Standing, Kind::Writable, Kind::Hangup]);
        let stream = self.streams.at(conn.slot());
        stream.outstanding = 0;
        if std::mem::take(&mut stream.registered) {
            self.reactor.queue.set_file(conn.slot(), Fd(-1));
        }
        self.allowances.give_back(&mut stream.allowance);
        if let Some(socket) = stream.socket.take().filter(|_| reset && !stream.reset) {
            socket::reset_on_close(&socket);
        }
    }

    fn set_alarm(&mut self, delay: Duration) -> bool {
        self.reactor.alarm.set(delay)
    }

    fn wait(&mut self, timeout: Option<Duration>, port: &mut impl Port<'m>) -> io::Result<()> {
        self.provided.refill(&mut self.reactor.buffers, port);
        self.stand_down();
        self.push_cancels();
        let wakeups = [self.reactor.notifier.as_raw_fd(), self.reactor.alarm.fd()];
        for (number, fd) in wakeups.into_iter().enumerate() {
            self.wakeups_armed[number] = self.wakeups_armed[number]
                || self.poll(Fd(fd), libc::POLLIN, true, Kind::Wakeup.numbered(number)).is_ok();
        }
        let idle = !std::mem::take(&mut self.alarmed)
            && self.wakeups_armed == [true; 2]
            && self.cancels.is_empty()
            && self.connects.is_empty()
            && !self.receives.are_starved();
        self.reactor.queue.wait(if idle { timeout } else { Some(Duration::ZERO) })
    }

    fn reap(&mut self, port: &mut impl Port<'m>) {
        let mut reaped = 0;
        while let Some(completion) = self.reactor.queue.pop() {
            self.on_completion(&completion, port);
            reaped += 1;
        }
        self.direct_sends = if reaped <= FEW { FEW } else { 0 };
        if self.receives.are_starved() {
            self.feed_starved(port);
        }
    }
}

impl Drop for Uring<'_> {
    fn drop(&mut self) {
        self.reactor.queue.drain(|completion| {
            let key = ConnId::from_bits(completion.user_data());
            if key.engine() == Kind::Listener as u8 {
                self.listeners[key.slot()].complete(completion.result(), completion.flags());
            }
        });
        // Any that are left belong to a thread that failed, and their output is lost.
        self.streams
            .iter()
            .filter_map(|stream| stream.socket.as_ref())
            .for_each(socket::reset_on_close);
    }
}
