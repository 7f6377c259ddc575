//! A listener, and the sockets that are made ahead and kept posted on it with `AcceptEx`.
//!
//! An accepted socket joins no port here, but on the I/O thread that it is assigned to.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::ptr::null_mut;

use socket2::{Domain, Protocol, SockAddr, Socket, Type};
use windows_sys::Win32::Networking::WinSock::{
    LPFN_ACCEPTEX, LPFN_GETACCEPTEXSOCKADDRS, SO_UPDATE_ACCEPT_CONTEXT, SOCKADDR_IN6,
    WSAID_ACCEPTEX, WSAID_GETACCEPTEXSOCKADDRS,
};

use super::queue::{Joined, Queue};
use crate::driver::socket::reset_on_close;
use crate::driver::winsock::{extension, raw, set_option};

/// Sockets in each listener's pool. While the server is full, the first clients wait in these.
pub(super) const POOL_SIZE: usize = 32;
/// `AcceptEx` needs 16 bytes more than an address, for ours and for the peer's.
const ADDRESS: u32 = size_of::<SOCKADDR_IN6>() as u32 + 16;

/// Where one `AcceptEx` writes its two addresses.
type Addresses = UnsafeCell<[u32; 2 * ADDRESS as usize / size_of::<u32>()]>;

pub(super) struct Listener {
    /// After a stop, the socket stays open only until its accepts have ended.
    socket: Option<Joined>,
    domain: Domain,
    accept_ex: LPFN_ACCEPTEX,
    parse_addresses: LPFN_GETACCEPTEXSOCKADDRS,
    address_buffers: Vec<Addresses>,
    /// The address buffers that no accept is using.
    free: Vec<u8>,
    arrived: VecDeque<io::Result<(Socket, SockAddr)>>,
    stopped: bool,
}

/// One posted `AcceptEx`.
pub(super) struct Accept {
    listener: usize,
    buffer: u8,
    socket: Socket,
}

impl Accept {
    /// The number of the listener that it was posted on.
    pub fn listener(&self) -> usize {
        self.listener
    }
}

impl Listener {
    pub fn new(socket: Joined) -> io::Result<Self> {
        Ok(Self {
            domain: socket.socket().local_addr()?.domain(),
            // SAFETY: the type is that function's.
            accept_ex: unsafe { extension(socket.socket(), WSAID_ACCEPTEX) }?,
            // SAFETY: the type is that function's.
            parse_addresses: unsafe { extension(socket.socket(), WSAID_GETACCEPTEXSOCKADDRS) }?,
            socket: Some(socket),
            address_buffers: std::iter::repeat_with(Addresses::default).take(POOL_SIZE).collect(),
            free: (0..POOL_SIZE as u8).collect(),
            arrived: VecDeque::with_capacity(POOL_SIZE),
            stopped: false,
        })
    }

    /// Whether a client has arrived, or the pool needs a refill, which is how it starts too.
    pub fn may_accept(&self) -> bool {
        !self.stopped && !self.free.is_empty()
    }

    /// Takes the client that arrived first, and refills the pool.
    pub fn accept(
        &mut self,
        number: usize,
        queue: &mut Queue<impl From<Accept>>,
    ) -> io::Result<Option<(Socket, SockAddr)>> {
        let client = self.arrived.pop_front();
        let refilled = self.refill(number, queue);
        // A refill that fails is tried again, and reported, once the clients are taken.
        client.map_or(refilled.map(|()| None), |client| client.map(Some))
    }

    pub fn on_accept(&mut self, accept: Accept, result: io::Result<usize>) {
        let Accept { buffer, socket, .. } = accept;
        self.free.push(buffer);
        let peer = result.and_then(|_| self.finish(&socket, buffer));
        self.arrived.push_back(peer.map(|peer| (socket, peer)));
        self.finish_stopping();
    }

    pub fn stop(&mut self) {
        self.stopped = true;
        self.socket.iter().for_each(Joined::cancel);
        self.finish_stopping();
    }

    fn refill(&mut self, listener: usize, queue: &mut Queue<impl From<Accept>>) -> io::Result<()> {
        let (Some(ours), Some(accept_ex)) = (&self.socket, self.accept_ex) else {
            return Err(ErrorKind::Unsupported.into());
        };
        // A client that is not yet taken still counts as one of the pool.
        while let Some(&buffer) = self.free[self.arrived.len()..].last() {
            let socket = Socket::new(self.domain, Type::STREAM, Some(Protocol::TCP))?;
            let (from, into) = (raw(ours.socket()), raw(&socket));
            let addresses = self.address_buffers[usize::from(buffer)].get().cast();
            self.free.pop();
            let request = Accept { listener, buffer, socket }.into();
            // SAFETY: the request owns the socket, and the driver pops it before it frees the
            // buffers. No bytes are asked for, or a silent client would hold the accept up.
            unsafe {
                queue.start(ours, request, |_, record, count| {
                    accept_ex(from, into, addresses, 0, ADDRESS, ADDRESS, count, record) != 0
                });
            }
        }
        Ok(())
    }

    /// Makes an accepted socket usable like any other, and finds its peer.
    fn finish(&self, socket: &Socket, buffer: u8) -> io::Result<SockAddr> {
        let (Some(ours), Some(parse)) = (&self.socket, self.parse_addresses) else {
            return Err(ErrorKind::Unsupported.into());
        };
        // Wine does not need this. On Windows `shutdown` and every option fail without it.
        set_option(socket, SO_UPDATE_ACCEPT_CONTEXT, &raw(ours.socket()).to_ne_bytes())?;
        let addresses = self.address_buffers[usize::from(buffer)].get().cast();
        let (mut local, mut local_len, mut peer) = (null_mut(), 0, null_mut());
        // SAFETY: the accept has succeeded with these sizes, so `peer` is set to an address inside
        // the buffer, of the length that is stored. The storage holds any address.
        let parsed = unsafe {
            SockAddr::try_init(|storage, len| {
                parse(addresses, 0, ADDRESS, ADDRESS, &mut local, &mut local_len, &mut peer, len);
                storage.cast::<u8>().copy_from_nonoverlapping(peer.cast(), *len as usize);
                Ok(())
            })
        };
        parsed.map(|((), peer)| peer)
    }

    /// After a stop, clients in the pool are reset, as those in the kernel's backlog are.
    fn finish_stopping(&mut self) {
        if self.stopped {
            self.arrived.drain(..).flatten().for_each(|(socket, _)| reset_on_close(&socket));
            self.socket.take_if(|_| self.free.len() == POOL_SIZE);
        }
    }
}
