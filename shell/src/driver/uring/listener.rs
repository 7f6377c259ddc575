//! Accepting on io_uring.
//!
//! An idle listener has one accept in the ring, so at most one client is taken before there is a
//! slot for it. A multishot accept would empty the backlog. When clients queue up, the rest are
//! accepted with system calls, each once its slot is claimed.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, FromRawFd};

use io_uring::types::Fd;
use io_uring::{cqueue, opcode};
use socket2::{SockAddr, SockAddrStorage, Socket};

use super::queue::{Queue, with_options};
use crate::driver::socket;

/// `IORING_ACCEPT_POLL_FIRST`. Without it, an accept builds a socket only to find no client, and
/// fails at the descriptor limit while there is none.
const POLL_FIRST: u16 = 4;

pub(super) struct Listener {
    /// After a stop the socket stays open until its request ends, since that may not be submitted yet.
    socket: Option<Socket>,
    key: u64,
    state: AcceptState,
    /// The client that the accept in the ring returned.
    accepted: Option<(Socket, SockAddr)>,
    /// The kernel writes the client's address here, so this is a pointer and not a box.
    peer: *mut Peer,
    /// If false, the ring only polls. Before Linux 6.10 an accept cannot be told to wait first, and
    /// a shared backlog must keep its clients for whoever listens after us.
    accepts_in_ring: bool,
    stopped: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum AcceptState {
    /// No request is outstanding, and the backlog was last seen empty.
    Drained,
    /// No request is outstanding, and a client may be in the backlog.
    Ready,
    /// An accept or a poll is in the ring.
    Waiting,
}

struct Peer {
    address: SockAddrStorage,
    len: libc::socklen_t,
}

impl Listener {
    /// # Safety
    /// The listener's requests must all be in one queue, with their completions given to
    /// [`complete`](Self::complete). That queue must be drained before this is dropped.
    pub unsafe fn new(socket: Socket, shared: bool, key: u64) -> Self {
        Self {
            socket: Some(socket),
            key,
            state: AcceptState::Ready,
            accepted: None,
            peer: Box::into_raw(Box::new(Peer::new())),
            accepts_in_ring: !shared,
            stopped: false,
        }
    }

    pub fn may_accept(&self) -> bool {
        self.state != AcceptState::Waiting
    }

    pub fn accept(&mut self, queue: &mut Queue) -> io::Result<Option<(Socket, SockAddr)>> {
        let Some(listener) = &self.socket else { return Ok(None) };
        let accepted = self.accepted.take().map(Ok).unwrap_or_else(|| {
            let accepted = socket::accept(listener);
            let none = accepted.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
            let drained = none || !socket::may_have_client(listener);
            self.state = if drained { AcceptState::Drained } else { AcceptState::Ready };
            accepted
        });
        // If the queue is full, the next call tries again.
        if self.state == AcceptState::Drained
            && self.await_client(Fd(listener.as_raw_fd()), queue).is_ok()
        {
            self.state = AcceptState::Waiting;
        }
        match accepted {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            accepted => accepted.map(Some),
        }
    }

    pub fn complete(&mut self, code: i32, flags: u32) {
        self.state = AcceptState::Ready;
        if self.accepts_in_ring && code >= 0 {
            // SAFETY: the accept is over. It made this descriptor for us, and wrote an address
            // and its length.
            let client = unsafe {
                let Peer { address, len } = self.peer.replace(Peer::new());
                (Socket::from_raw_fd(code), SockAddr::new(address, len))
            };
            // `SOCK_NONEMPTY` is never set for a Unix socket.
            let more = cqueue::sock_nonempty(flags)
                || client.1.is_unix() && self.socket.as_ref().is_some_and(socket::may_have_client);
            self.accepted = Some(client);
            self.state = if more { AcceptState::Ready } else { AcceptState::Drained };
        }
        // Any other failure is met again by the system call, if it lasts.
        self.accepts_in_ring &= code != -libc::EINVAL;
        if self.stopped {
            self.stop();
        }
    }

    /// Resets a client that was taken, as the kernel does those in the backlog. Returns the key
    /// of a request that has to be cancelled.
    pub fn stop(&mut self) -> Option<u64> {
        self.stopped = true;
        if let Some((client, _)) = self.accepted.take() {
            socket::reset_on_close(&client);
        }
        self.socket.take_if(|_| self.state != AcceptState::Waiting);
        self.socket.as_ref().map(|_| self.key)
    }

    fn await_client(&self, listener: Fd, queue: &mut Queue) -> io::Result<()> {
        let request = if self.accepts_in_ring {
            // SAFETY: the pointer is to a live `Peer`, and nothing is read.
            let (address, len) =
                unsafe { (&raw mut (*self.peer).address, &raw mut (*self.peer).len) };
            let accept = opcode::Accept::new(listener, address.cast(), len);
            with_options(accept.flags(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC).build(), POLL_FIRST)
        } else {
            opcode::PollAdd::new(listener, libc::POLLIN as u32).build()
        };
        // SAFETY: the socket stays until the completion, and the peer until the queue is drained.
        unsafe { queue.push(&request.user_data(self.key)) }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.stop();
        // SAFETY: the peer came from a box, and the promise to `new` is that no request is outstanding.
        drop(unsafe { Box::from_raw(self.peer) });
    }
}

impl Peer {
    fn new() -> Self {
        let address = SockAddrStorage::zeroed();
        Self { len: address.size_of(), address }
    }
}
