//! What each request in the ring is for, and how its result reads.

use std::io;

use millpond_core::{ConnId, IoError};

use crate::driver::socket::classify;

/// What a request is for. It takes the place of the engine's number in the request's key.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Recv,
    Multishot,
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
        Self::Multishot,
        Self::Send,
        Self::Connect,
        Self::Writable,
        Self::Hangup,
        Self::Listener,
        Self::Wakeup,
        Self::Cancel,
    ];

    /// The kind in a key, and the rest of the key.
    #[inline]
    pub fn of(key: u64) -> (Self, ConnId) {
        let key = ConnId::from_bits(key);
        (Self::ALL[usize::from(key.engine())], key)
    }

    /// With the generation in it, a late cancel cannot hit the slot's next connection.
    #[inline]
    pub fn key(self, conn: ConnId) -> u64 {
        ConnId::new(self as u8, conn.slot(), conn.generation()).to_bits()
    }

    pub fn numbered(self, number: usize) -> u64 {
        self.key(ConnId::new(0, number, 0))
    }

    /// Only the first eight have one.
    #[inline]
    pub fn bit(self) -> u8 {
        1 << self as u8
    }
}

#[inline]
pub(super) fn outcome(code: i32) -> Result<usize, IoError> {
    usize::try_from(code).map_err(|_| match -code {
        libc::ECANCELED => IoError::Cancelled,
        errno => classify(&io::Error::from_raw_os_error(errno)),
    })
}
