//! One connection's socket, and how many of its receives are posted.

use std::io::{self, ErrorKind};

use millpond_core::IoError;
use millpond_core::io::Backlog;
use windows_sys::Win32::Networking::WinSock::SO_UPDATE_CONNECT_CONTEXT;

use super::queue::Joined;
use crate::driver::socket;
use crate::driver::winsock::{Gauge, set_option};

pub(super) struct Stream {
    /// Without a socket, operations fail with this.
    socket: Result<Joined, IoError>,
    gauge: Gauge,
    cancelled: bool,
    /// How many receives with blocks are posted.
    blocks_out: u8,
    posting: Posting,
}

/// How a connection's receives with blocks are posted.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Posting {
    Together,
    /// Receives from before the shutdown are still out. One that brings nothing is posted again.
    Draining,
    OneByOne,
}

impl Stream {
    pub fn new(socket: Result<Joined, IoError>, gauge: Gauge) -> Self {
        Self { socket, gauge, ..Self::default() }
    }

    /// The socket, even after a cancel.
    #[inline]
    pub fn joined(&self) -> Option<&Joined> {
        self.socket.as_ref().ok()
    }

    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.cancelled
    }

    #[inline]
    pub fn posting(&self) -> Posting {
        self.posting
    }

    #[inline]
    pub fn set_posting(&mut self, posting: Posting) {
        self.posting = posting;
    }

    /// Whether any receive with a block is posted.
    #[inline]
    pub fn has_blocks_out(&self) -> bool {
        self.blocks_out > 0
    }

    #[inline]
    pub fn on_block_posted(&mut self) {
        self.blocks_out += 1;
    }

    #[inline]
    pub fn on_block_returned(&mut self) {
        self.blocks_out -= 1;
    }

    #[inline]
    pub fn on_sent(&mut self, count: usize) {
        self.gauge.count(count);
    }

    pub fn backlog(&self) -> Backlog {
        self.usable().map(|joined| self.gauge.backlog(joined.socket())).unwrap_or_default()
    }

    /// The socket for a new operation, or the error that the operation fails with.
    pub fn usable(&self) -> Result<&Joined, IoError> {
        if self.cancelled { Err(IoError::Cancelled) } else { self.socket.as_ref().map_err(|e| *e) }
    }

    pub fn on_connected(&mut self) -> io::Result<()> {
        let Ok(socket) = self.usable().map(Joined::socket) else {
            return Err(ErrorKind::Interrupted.into());
        };
        // As after an accept, `shutdown` fails on Windows without this.
        set_option(socket, SO_UPDATE_CONNECT_CONTEXT, &[])?;
        self.gauge = Gauge::new(socket);
        Ok(())
    }

    pub fn cancel(&mut self) {
        self.cancelled = true;
        self.socket.iter().for_each(Joined::cancel);
    }

    pub fn close(&mut self, reset: bool) {
        if let Some(joined) = std::mem::take(self).socket.ok().filter(|_| reset) {
            socket::reset_on_close(joined.socket());
        }
    }
}

impl Default for Stream {
    fn default() -> Self {
        Self {
            socket: Err(IoError::Reset),
            gauge: Gauge::default(),
            cancelled: false,
            blocks_out: 0,
            posting: Posting::Together,
        }
    }
}
