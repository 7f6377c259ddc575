//! The portable driver, on mio's readiness events.
//!
//! mio reports an edge once, so each socket's readiness is remembered until a call would block.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::sync::Arc;
use std::time::Duration;

use millpond_core::io::{Backlog, Done};
use millpond_core::pool::Block;
use millpond_core::{Capacity, ConnId, IoError};
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Token};
use slab::Slab;
use socket2::{SockAddr, SockRef, Socket};

#[cfg(any(target_os = "linux", windows))]
use super::alarm::Alarm;
use super::by_slot::Key;
use super::socket::{self, attempt, classify};
use super::unsent::{Allowance, Allowances};
#[cfg(windows)]
use super::winsock::{Gauge, confirm_read};
use super::{BySlot, Driver, DriverPort, Source, Waker};

const WAKER: Token = Token(usize::MAX);
const FIRST_LISTENER: usize = ConnId::MAX_SLOTS;
const MAX_EVENTS: usize = 256;

/// A turn reads about this much before it sends the replies, so that both stay in the cache.
const WARM_BYTES: usize = 96 * 1024;

/// A short read has emptied the socket, unless it stopped at an end of input or at TCP's urgent
/// mark. Only epoll tells us of both.
const SHORT_READ_DRAINS: bool = cfg!(target_os = "linux");

pub(crate) struct Reactor {
    poll: mio::Poll,
    #[cfg(any(target_os = "linux", windows))]
    alarm: Alarm,
}

pub(super) struct Poll<'m> {
    reactor: Reactor,
    events: Events,
    /// Each with whether a client may be waiting.
    listeners: Vec<(TcpListener, bool)>,
    streams: BySlot<Stream>,
    /// The blocks that the engine gave to outstanding receives. Few have one.
    lent: Slab<Block<'m>>,
    /// Slots with a receive and with bytes for it, in the order in which they came to have both.
    unread: VecDeque<u32>,
    allowances: Allowances,
    connects: Vec<(ConnId, io::Result<()>)>,
}

#[derive(Default)]
struct Stream {
    socket: Option<(ConnId, TcpStream)>,
    /// The kernel refused to watch the socket. Its operations fail with this.
    broken: Option<IoError>,
    /// The sequence number of the outstanding receive.
    recv: Option<u16>,
    lent: Option<Key>,
    sending: bool,
    connecting: bool,
    readable: bool,
    /// A short read proves nothing: an end of input, an error or an urgent mark was seen, or it is
    /// a Unix socket, where a read also stops at descriptors that the peer passed.
    uneven: bool,
    listed: bool,
    allowance: Allowance,
    #[cfg(windows)]
    gauge: Gauge,
}

impl Reactor {
    pub fn new() -> io::Result<(Self, Waker)> {
        let poll = mio::Poll::new()?;
        let waker = Arc::new(mio::Waker::new(poll.registry(), WAKER)?);
        // A wake-up fails only once the poll is gone, and then there is nothing to wake.
        let waker = move || drop(waker.wake());
        #[cfg(windows)]
        let alarm = Alarm::new(Box::new(waker.clone()))?;
        #[cfg(target_os = "linux")]
        let alarm = Alarm::new()?;
        #[cfg(target_os = "linux")]
        poll.registry().register(
            &mut mio::unix::SourceFd(&alarm.fd()),
            WAKER,
            Interest::READABLE,
        )?;
        let reactor = Self {
            poll,
            #[cfg(any(target_os = "linux", windows))]
            alarm,
        };
        Ok((reactor, Box::new(waker)))
    }
}

impl<'m> Poll<'m> {
    pub fn new(reactor: Reactor, capacity: &Capacity) -> Self {
        Self {
            reactor,
            events: Events::with_capacity(MAX_EVENTS),
            listeners: Vec::new(),
            allowances: Allowances::default(),
            streams: BySlot::new(capacity),
            lent: Slab::with_capacity(capacity.connections),
            unread: VecDeque::with_capacity(capacity.connections),
            connects: Vec::with_capacity(capacity.connections),
        }
    }

    fn watch(&mut self, conn: ConnId, socket: Socket, is_unix: bool) -> io::Result<()> {
        let mut socket = TcpStream::from_std(socket.into());
        let all = Interest::READABLE | Interest::WRITABLE;
        #[cfg(target_os = "linux")]
        let all = all | Interest::PRIORITY;
        let result = self.reactor.poll.registry().register(&mut socket, Token(conn.slot()), all);
        let stream = self.streams.at(conn.slot());
        *stream = Stream {
            socket: Some((conn, socket)),
            listed: stream.listed,
            uneven: is_unix,
            ..Stream::default()
        };
        result
    }
}

impl<'m> Driver<'m> for Poll<'m> {
    fn listen(&mut self, listener: Socket, _: bool) -> io::Result<()> {
        let mut listener = TcpListener::from_std(listener.into());
        let token = Token(FIRST_LISTENER + self.listeners.len());
        self.reactor.poll.registry().register(&mut listener, token, Interest::READABLE)?;
        self.listeners.push((listener, true));
        Ok(())
    }

    fn may_accept(&self, listener: usize) -> bool {
        self.listeners[listener].1
    }

    fn accept(&mut self, listener: usize) -> io::Result<Option<(Socket, SockAddr)>> {
        let (listener, ready) = &mut self.listeners[listener];
        // Only mio's own call re-arms its emulated edge on Windows.
        let accepted = if cfg!(windows) {
            listener
                .accept()
                .map(|(socket, peer)| (std::net::TcpStream::from(socket).into(), peer.into()))
        } else {
            socket::accept(&SockRef::from(&*listener))
        };
        let none = accepted.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        *ready = !none && socket::may_have_client(&SockRef::from(&*listener));
        if none { Ok(None) } else { accepted.map(Some) }
    }

    fn stop_listening(&mut self) {
        self.listeners.clear();
    }

    fn attach(&mut self, conn: ConnId, socket: Socket, source: Source) {
        if let Err(error) = self.watch(conn, socket, source.is_unix) {
            self.streams.at(conn.slot()).broken = Some(classify(&error));
        }
        #[cfg(windows)]
        self.streams.at(conn.slot()).start_gauge();
    }

    fn connect(&mut self, conn: ConnId, socket: Socket, to: &SockAddr) -> io::Result<()> {
        socket::start_connect(&socket, to)?;
        self.watch(conn, socket, to.is_unix())?;
        self.streams.at(conn.slot()).connecting = true;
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
        let stream = self.streams.at(conn.slot());
        if let Some(error) = stream.broken {
            return port.complete(Done::Recv { conn, seq, block: into, result: Err(error) });
        }
        stream.recv = Some(seq);
        stream.lent = into.and_then(|block| Key::new(self.lent.insert(block)));
        stream.list_if_unread(conn.slot(), &mut self.unread);
    }

    #[inline]
    fn send(&mut self, conn: ConnId, port: &mut impl DriverPort<'m>) {
        let stream = self.streams.at(conn.slot());
        stream.sending = true;
        stream.write(&mut self.allowances, port);
    }

    fn shutdown_write(&mut self, conn: ConnId, port: &mut impl DriverPort<'m>) {
        let result = self.streams.at(conn.slot()).with_socket(socket::shutdown_write);
        port.complete(Done::ShutdownWrite { conn, result: result.unwrap_or(Err(IoError::Reset)) });
    }

    fn probe(&mut self, conn: ConnId) -> Backlog {
        let stream = self.streams.at(conn.slot());
        #[cfg(unix)]
        let backlog = socket::backlog;
        #[cfg(windows)]
        let backlog = |socket: &Socket| stream.gauge.backlog(socket);
        stream.with_socket(backlog).unwrap_or_default()
    }

    fn cancel(&mut self, conn: ConnId, port: &mut impl DriverPort<'m>) {
        let (stream, result) = (self.streams.at(conn.slot()), Err(IoError::Cancelled));
        if let Some(seq) = stream.recv.take() {
            let block = stream.lent.take().map(|key| self.lent.remove(key.get()));
            port.complete(Done::Recv { conn, seq, block, result });
        }
        if std::mem::take(&mut stream.sending) {
            port.complete(Done::Send { conn, result });
        }
        if std::mem::take(&mut stream.connecting) {
            self.connects.push((conn, Err(ErrorKind::Interrupted.into())));
        }
    }

    fn close_socket(&mut self, conn: ConnId, reset: bool) {
        let stream = self.streams.at(conn.slot());
        if reset {
            stream.with_socket(socket::reset_on_close);
        }
        stream.socket = None;
        self.allowances.give_back(&mut stream.allowance);
    }

    #[cfg(any(target_os = "linux", windows))]
    fn set_alarm(&mut self, delay: Duration) -> bool {
        self.reactor.alarm.set(delay)
    }

    fn wait(&mut self, timeout: Option<Duration>, _: &mut impl DriverPort<'m>) -> io::Result<()> {
        let idle = self.unread.is_empty() && self.connects.is_empty();
        let timeout = if idle { timeout } else { Some(Duration::ZERO) };

        match self.reactor.poll.poll(&mut self.events, timeout) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {
                self.events.clear();
                Ok(())
            }
            result => result,
        }
    }

    fn reap(&mut self, port: &mut impl DriverPort<'m>) {
        for event in &self.events {
            let Token(token) = event.token();
            if let Some(listener) = token.checked_sub(FIRST_LISTENER) {
                self.listeners.get_mut(listener).into_iter().for_each(|(_, ready)| *ready = true);
                continue;
            }
            // An event may be for the slot's last socket. That only causes a call that would block.
            let stream = self.streams.at(token);
            let marked = event.is_read_closed() || event.is_error() || event.is_priority();
            stream.uneven |= marked;
            stream.readable |= event.is_readable() || marked;
            if stream.connecting
                && let Some((conn, socket)) = &stream.socket
                && let Some(result) = socket::connect_result(&SockRef::from(socket))
            {
                stream.connecting = false;
                self.connects.push((*conn, result));
                #[cfg(windows)]
                stream.start_gauge();
            }
            if stream.sending
                && (event.is_writable() || event.is_write_closed() || event.is_error())
            {
                stream.write(&mut self.allowances, port);
            }
            stream.list_if_unread(token, &mut self.unread);
        }
        let mut bytes = 0;
        for _ in 0..MAX_EVENTS {
            let Some(slot) = self.unread.pop_front() else { break };
            let stream = self.streams.at(slot as usize);
            stream.listed = false;
            bytes += stream.read(&mut self.lent, port).unwrap_or(0);
            if bytes >= WARM_BYTES {
                break;
            }
        }
        if self.unread.is_empty() {
            // This starts it from the front again, so no more of it is touched than a turn needs.
            self.unread.clear();
        }
    }
}

impl Drop for Poll<'_> {
    /// Any socket that is left belongs to a thread that failed, and its output is lost.
    fn drop(&mut self) {
        self.streams.iter().for_each(|stream| _ = stream.with_socket(socket::reset_on_close));
    }
}

impl Stream {
    fn with_socket<T>(&self, call: impl FnOnce(&Socket) -> T) -> Option<T> {
        self.socket.as_ref().map(|(_, socket)| call(&SockRef::from(socket)))
    }

    #[cfg(windows)]
    fn start_gauge(&mut self) {
        self.gauge = self.with_socket(Gauge::new).unwrap_or_default();
    }

    #[inline]
    fn list_if_unread(&mut self, slot: usize, unread: &mut VecDeque<u32>) {
        if self.readable && self.recv.is_some() && !std::mem::replace(&mut self.listed, true) {
            unread.push_back(slot as u32);
        }
    }

    /// Says how many bytes it read, if any.
    #[inline]
    fn read<'m>(
        &mut self,
        lent: &mut Slab<Block<'m>>,
        port: &mut impl DriverPort<'m>,
    ) -> Option<usize> {
        let &mut (conn, ref mut socket) = self.socket.as_mut().filter(|_| self.readable)?;
        let seq = self.recv.take()?;
        let into = self.lent.take().map(|key| lent.remove(key.get()));
        let was_lent = into.is_some();
        let Some(mut block) = into.or_else(|| port.take_block()) else {
            port.complete(Done::Recv { conn, seq, block: None, result: Err(IoError::NoBuffer) });
            return None;
        };
        let room = block.len().min(port.receive_limit(conn));
        let read = || {
            let count = socket.read(&mut block[..room])?;
            #[cfg(windows)]
            confirm_read(&SockRef::from(&*socket), count)?;
            Ok(count)
        };
        match attempt(read) {
            Some(result) => {
                let short = result.is_ok_and(|count| 0 < count && count < room);
                self.readable = !(SHORT_READ_DRAINS && short) || self.uneven;
                port.complete(Done::Recv { conn, seq, block: Some(block), result });
                result.ok()
            }
            None => {
                self.readable = false;
                self.recv = Some(seq);
                if was_lent {
                    self.lent = Key::new(lent.insert(block));
                } else {
                    port.put_block(block);
                }
                None
            }
        }
    }

    #[inline]
    fn write<'m>(&mut self, allowances: &mut Allowances, port: &mut impl DriverPort<'m>) {
        let Some((conn, socket)) = &self.socket else { return };
        let raw = SockRef::from(socket);
        let result = match self.broken {
            Some(error) => Some(Err(error)),
            None => attempt(|| {
                let output = port.output(*conn);
                #[cfg(windows)]
                let output = Gauge::ration(output);
                socket.try_io(|| socket::send(&raw, output))
            }),
        };
        if let Some(result) = result {
            #[cfg(windows)]
            self.gauge.count(result.unwrap_or(0));
            allowances.count(&mut self.allowance, &raw, result.unwrap_or(0));
            self.sending = false;
            port.complete(Done::Send { conn: *conn, result });
        }
    }
}
