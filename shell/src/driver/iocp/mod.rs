//! The Windows driver, on a completion port.
//!
//! An idle connection waits in a receive of zero bytes, and takes a block only once that ends.
//! A streaming one is given blocks, and has several receives outstanding. The kernel fills them
//! in the order of posting, and the engine puts their completions back in that order.

mod listener;
mod queue;
mod request;
mod stream;
#[cfg(test)]
mod tests;
mod wine;

use std::io::{self, ErrorKind, Read};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ptr::{null, null_mut};
use std::time::Duration;

use millpond_core::io::{Backlog, Done};
use millpond_core::pool::Block;
use millpond_core::{Capacity, ConnId, IoError};
use socket2::{Domain, SockAddr, Socket};
use windows_sys::Win32::Networking::WinSock::{
    LPFN_CONNECTEX, SO_REUSE_UNICASTPORT, WSABUF, WSAID_CONNECTEX, WSARecv, WSASend,
};

use self::listener::Listener;
pub(super) use self::queue::CompletionPort;
use self::queue::{Joined, Queue};
use self::request::Request;
use self::stream::{Posting, Stream};
use self::wine::Wine;
use super::socket::{self, classify};
use super::winsock::{Gauge, confirm_read, extension, raw, set_option};
use super::{BySlot, Driver, DriverPort};

const MAX_SLICES: usize = 64;

pub(super) struct Iocp<'m> {
    queue: Queue<Request<'m>>,
    listeners: Vec<Listener>,
    streams: BySlot<Stream>,
    connects: Vec<(ConnId, io::Result<()>)>,
    wine: Wine<'m>,
}

impl<'m> Iocp<'m> {
    pub fn new(port: CompletionPort, capacity: &Capacity) -> Self {
        // Each connection has a send and a receive, or else a connect. Any further receive holds
        // a receive block.
        let records = 2 * capacity.connections + capacity.receive.count;
        Self {
            queue: Queue::new(port, records),
            listeners: Vec::new(),
            streams: BySlot::new(capacity),
            connects: Vec::with_capacity(capacity.connections),
            wine: Wine::new(capacity),
        }
    }

    /// Joins a connection's socket to the port. Overlapped calls ignore that it does not block.
    fn join(&self, socket: Socket) -> io::Result<Joined> {
        socket.set_nonblocking(true).inspect_err(|_| socket::reset_on_close(&socket))?;
        self.queue.join(socket).map_err(|(socket, error)| {
            socket::reset_on_close(&socket);
            error
        })
    }

    fn sleep(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        let timeout = self.wine.remind(&self.queue, &mut self.streams, timeout);
        self.queue.wait(timeout)
    }

    fn post_recv(
        &mut self,
        conn: ConnId,
        seq: u16,
        into: Option<Block<'m>>,
        port: &mut impl DriverPort<'m>,
    ) {
        let stream = self.streams.at(conn.slot());
        let joined = match stream.usable() {
            Ok(joined) => joined,
            Err(error) => {
                return port.complete(Done::Recv { conn, seq, block: into, result: Err(error) });
            }
        };
        let has_block = into.is_some();
        // SAFETY: the request owns the block. Winsock copies the `WSABUF` before it returns, and
        // does not write the flags later.
        unsafe {
            self.queue.start(
                joined,
                Request::Recv { conn, seq, into },
                |request, record, count| {
                    let buffer = match request {
                        Request::Recv { into: Some(block), .. } => {
                            WSABUF { len: block.len() as u32, buf: block.as_mut_ptr() }
                        }
                        _ => WSABUF { len: 0, buf: null_mut() },
                    };
                    WSARecv(raw(joined.socket()), &buffer, 1, count, &mut 0, record, None) == 0
                },
            );
        }
        if has_block {
            stream.on_block_posted();
            self.wine.remind_later();
        }
    }

    /// Posts the connection's oldest receive that was held back for Wine, once no other is out.
    fn post_held(&mut self, conn: ConnId, port: &mut impl DriverPort<'m>) {
        // On a cancelled connection each receive ends at once, so the next can follow.
        while !self.streams.at(conn.slot()).has_blocks_out() {
            let Some((seq, block)) = self.wine.take_oldest(conn) else { return };
            self.streams.at(conn.slot()).set_posting(Posting::OneByOne);
            self.post_recv(conn, seq, Some(block), port);
        }
    }

    /// The one place where a request's result is reported, however it ended.
    fn on_ended(
        &mut self,
        request: Request<'m>,
        result: io::Result<usize>,
        port: &mut impl DriverPort<'m>,
    ) {
        match request {
            Request::Recv { conn, seq, into: None } if result.is_ok() => self.read(conn, seq, port),
            Request::Recv { conn, seq, into } => {
                let stream = self.streams.at(conn.slot());
                if into.is_some() {
                    stream.on_block_returned();
                }
                let result = match stream.joined() {
                    Some(joined) => result.and_then(|count| confirm_read(joined.socket(), count)),
                    None => result,
                };
                match (into, result.map_err(failure)) {
                    (Some(block), Ok(0)) if stream.posting() == Posting::Draining => {
                        self.wine.hold(conn, seq, block)
                    }
                    (block, result) => port.complete(Done::Recv { conn, seq, block, result }),
                }
                self.post_held(conn, port);
            }
            // Wine 8 ends a waiting send like this when the peer's end of input arrives.
            Request::Send(conn) if matches!(result, Ok(0)) => self.send(conn, port),
            Request::Send(conn) => {
                self.streams.at(conn.slot()).on_sent(*result.as_ref().unwrap_or(&0));
                port.complete(Done::Send { conn, result: result.map_err(failure) });
            }
            Request::Connect(conn) => {
                let result = result.and_then(|_| self.streams.at(conn.slot()).on_connected());
                self.connects.push((conn, result));
            }
            Request::Accept(accept) => self.listeners[accept.listener()].on_accept(accept, result),
        }
    }

    /// Follows a receive of zero bytes, which ends alike for bytes and for the end of the input.
    fn read(&mut self, conn: ConnId, seq: u16, port: &mut impl DriverPort<'m>) {
        let socket = self.streams.at(conn.slot()).usable().map(Joined::socket);
        let mut block = socket.ok().and_then(|_| port.take_block());
        let room = block.as_ref().map_or(0, |block| block.len().min(port.receive_limit(conn)));
        let result = match (socket, &mut block) {
            (Err(error), _) => Err(error),
            (_, None) => Err(IoError::NoBuffer),
            (Ok(socket), Some(bytes)) => match { socket }.read(&mut bytes[..room]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    block.into_iter().for_each(|block| port.put_block(block));
                    return self.post_recv(conn, seq, None, port);
                }
                result => result.and_then(|count| confirm_read(socket, count)).map_err(failure),
            },
        };
        port.complete(Done::Recv { conn, seq, block, result });
    }
}

impl<'m> Driver<'m> for Iocp<'m> {
    const RECEIVE_DEPTH: u8 = 4;

    fn listen(&mut self, listener: Socket, _: bool) -> io::Result<()> {
        let listener = self.queue.join(listener).map_err(|(_, error)| error)?;
        self.listeners.push(Listener::new(listener)?);
        self.queue.add_records(listener::POOL_SIZE);
        Ok(())
    }

    fn may_accept(&self, listener: usize) -> bool {
        self.listeners[listener].may_accept()
    }

    fn accept(&mut self, listener: usize) -> io::Result<Option<(Socket, SockAddr)>> {
        self.listeners[listener].accept(listener, &mut self.queue)
    }

    fn stop_listening(&mut self) {
        self.listeners.iter_mut().for_each(Listener::stop);
    }

    fn attach(&mut self, conn: ConnId, socket: Socket, _: super::Source) {
        let gauge = Gauge::new(&socket);
        let socket = self.join(socket).map_err(failure);
        *self.streams.at(conn.slot()) = Stream::new(socket, gauge);
    }

    fn connect(&mut self, conn: ConnId, socket: Socket, to: &SockAddr) -> io::Result<()> {
        let any = match to.domain() {
            Domain::IPV4 => SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)),
            Domain::IPV6 => SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)),
            _ => return Err(ErrorKind::Unsupported.into()),
        };
        // `ConnectEx` needs a bound socket. Where this option exists, that reserves no port.
        let _ = set_option(&socket, SO_REUSE_UNICASTPORT, &1u32.to_ne_bytes());
        socket.bind(&any.into())?;
        // SAFETY: the type is that function's.
        let connect_ex: LPFN_CONNECTEX = unsafe { extension(&socket, WSAID_CONNECTEX) }?;
        let (connect_ex, joined) = (connect_ex.ok_or(ErrorKind::Unsupported)?, self.join(socket)?);
        let socket = raw(joined.socket());
        // SAFETY: the address is copied before the call returns, and no bytes are sent with it.
        unsafe {
            self.queue.start(&joined, Request::Connect(conn), |_, record, count| {
                connect_ex(socket, to.as_ptr().cast(), to.len(), null(), 0, count, record) != 0
            });
        }
        *self.streams.at(conn.slot()) = Stream::new(Ok(joined), Gauge::default());
        Ok(())
    }

    fn poll_connect(&mut self) -> Option<(ConnId, io::Result<()>)> {
        self.connects.pop()
    }

    fn recv(
        &mut self,
        conn: ConnId,
        seq: u16,
        into: Option<Block<'m>>,
        port: &mut impl DriverPort<'m>,
    ) {
        match into {
            Some(block) if self.streams.at(conn.slot()).posting() != Posting::Together => {
                self.wine.hold(conn, seq, block);
                self.post_held(conn, port);
            }
            into => self.post_recv(conn, seq, into, port),
        }
    }

    fn send(&mut self, conn: ConnId, port: &mut impl DriverPort<'m>) {
        let joined = match self.streams.at(conn.slot()).usable() {
            Ok(joined) => joined,
            Err(error) => return port.complete(Done::Send { conn, result: Err(error) }),
        };
        let (mut buffers, mut used) = ([WSABUF::default(); MAX_SLICES], 0);
        for (buffer, part) in buffers.iter_mut().zip(Gauge::ration(port.output(conn))) {
            *buffer = WSABUF { len: part.len() as u32, buf: part.as_ptr().cast_mut() };
            used += 1;
        }
        self.wine.remind_later();
        // SAFETY: a `DriverPort` keeps its output in place until the completion or the drop of
        // this driver, which waits for every request when it is dropped. The array is copied.
        unsafe {
            self.queue.start(joined, Request::Send(conn), |_, record, count| {
                WSASend(raw(joined.socket()), buffers.as_ptr(), used, count, 0, record, None) == 0
            });
        }
    }

    fn shutdown_write(&mut self, conn: ConnId, port: &mut impl DriverPort<'m>) {
        let stream = self.streams.at(conn.slot());
        self.wine.on_shutdown(stream);
        let result = stream.usable().and_then(|joined| socket::shutdown_write(joined.socket()));
        port.complete(Done::ShutdownWrite { conn, result });
    }

    fn probe(&mut self, conn: ConnId) -> Backlog {
        self.streams.at(conn.slot()).backlog()
    }

    fn cancel(&mut self, conn: ConnId, _: &mut impl DriverPort<'m>) {
        self.streams.at(conn.slot()).cancel();
        self.wine.remind_later();
    }

    fn close_socket(&mut self, conn: ConnId, reset: bool) {
        self.streams.at(conn.slot()).close(reset);
    }

    fn set_alarm(&mut self, delay: Duration) -> bool {
        self.queue.set_alarm(delay)
    }

    fn wait(&mut self, timeout: Option<Duration>, _: &mut impl DriverPort<'m>) -> io::Result<()> {
        self.sleep(if self.connects.is_empty() { timeout } else { Some(Duration::ZERO) })
    }

    fn reap(&mut self, port: &mut impl DriverPort<'m>) {
        // What is started from here, and ends at once, waits for the next turn.
        for _ in 0..self.queue.ended() {
            if let Some((request, result)) = self.queue.pop() {
                self.on_ended(request, result, port);
            }
        }
    }
}

impl Drop for Iocp<'_> {
    fn drop(&mut self) {
        self.stop_listening();
        self.streams.iter_mut().for_each(Stream::cancel);
        self.wine.remind_later();
        while !self.queue.is_idle() {
            match self.queue.pop() {
                Some((Request::Accept(accept), result)) => {
                    self.listeners[accept.listener()].on_accept(accept, result)
                }
                Some(_) => {}
                // Returning would free memory that the kernel may still write to.
                None => self.sleep(None).unwrap_or_else(|_| std::process::abort()),
            }
        }
        // The remaining streams' output may be cut short, which must not look like its end.
        self.streams.iter_mut().for_each(|stream| stream.close(true));
    }
}

fn failure(error: io::Error) -> IoError {
    if error.kind() == ErrorKind::Interrupted { IoError::Cancelled } else { classify(&error) }
}
