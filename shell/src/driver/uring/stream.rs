//! One connection's socket, and the requests that are in the ring for it.

use std::os::fd::AsRawFd;

use io_uring::squeue;
use io_uring::types::Fd;
use millpond_core::ConnId;
use socket2::Socket;

use super::queue::Queue;
use super::request::Kind;
use crate::driver::socket;

#[derive(Default)]
pub(super) struct Stream {
    socket: Option<Socket>,
    /// The halves of its id, which as one word would pad this.
    conn: [u32; 2],
    /// The socket is in the ring's table of files, under the slot's number.
    registered: bool,
    /// A bit for each kind of request that is outstanding.
    outstanding: u8,
    /// The engine's send waits for the socket to become writable.
    blocked: bool,
    cancelled: bool,
    /// A receive found that the peer has reset it.
    reset: bool,
}

impl Stream {
    pub fn new(conn: ConnId, socket: Socket) -> Self {
        Self { socket: Some(socket), conn: bytemuck::cast(conn.to_bits()), ..Self::default() }
    }

    #[inline]
    pub fn conn(&self) -> ConnId {
        ConnId::from_bits(bytemuck::cast(self.conn))
    }

    #[inline]
    pub fn socket(&self) -> Option<&Socket> {
        self.socket.as_ref()
    }

    /// A request on -1 fails, as one on a connection without a socket should.
    #[inline]
    pub fn fd(&self) -> Fd {
        Fd(self.socket.as_ref().map_or(-1, AsRawFd::as_raw_fd))
    }

    /// What a receive or a send names the socket by.
    #[inline]
    pub fn target(&self) -> (Fd, squeue::Flags) {
        match self.registered {
            true => (Fd(self.conn().slot() as i32), squeue::Flags::FIXED_FILE),
            false => (self.fd(), squeue::Flags::empty()),
        }
    }

    pub fn register(&mut self, queue: &Queue) {
        self.registered = queue.set_file(self.conn().slot(), self.fd());
    }

    #[inline]
    pub fn has(&self, kind: Kind) -> bool {
        self.outstanding & kind.bit() != 0
    }

    #[inline]
    pub fn set_outstanding(&mut self, kind: Kind, outstanding: bool) {
        self.outstanding =
            self.outstanding & !kind.bit() | if outstanding { kind.bit() } else { 0 };
    }

    /// Starts a poll of this kind, unless one is outstanding.
    pub fn poll(
        &mut self,
        kind: Kind,
        events: libc::c_short,
        repeat: bool,
        queue: &mut Queue,
    ) -> std::io::Result<()> {
        if !self.has(kind) {
            queue.push_poll(self.fd(), events, repeat, kind.key(self.conn()))?;
            self.set_outstanding(kind, true);
        }
        Ok(())
    }

    /// The keys of those of `kinds` that are outstanding.
    pub fn keys(&self, kinds: &[Kind]) -> impl Iterator<Item = u64> {
        kinds.iter().filter(|&&kind| self.has(kind)).map(|kind| kind.key(self.conn()))
    }

    /// Records whether a send waits for room, and returns whether one did.
    pub fn replace_blocked(&mut self, blocked: bool) -> bool {
        std::mem::replace(&mut self.blocked, blocked)
    }

    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.cancelled
    }

    pub fn cancel(&mut self) {
        self.cancelled = true;
    }

    pub fn note_reset(&mut self) {
        self.reset = true;
    }

    pub fn close(&mut self, reset: bool, queue: &Queue) {
        self.outstanding = 0;
        if std::mem::take(&mut self.registered) {
            queue.set_file(self.conn().slot(), Fd(-1));
        }
        if let Some(socket) = self.socket.take().filter(|_| reset && !self.reset) {
            socket::reset_on_close(&socket);
        }
    }
}
