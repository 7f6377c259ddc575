//! The states of a connection, and of each of its operations.

/// The state machine. A connection only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Frames flow.
    Open,
    /// No more input is taken, because it ended or, with `stopped`, the server is stopping. The
    /// frames that are here still run. → `Flushing` when nothing is left to do or to write.
    Draining { stopped: bool },
    /// Closed to the handler. Output is written and input discarded. → `Lingering` once the end
    /// of our output is sent.
    Flushing,
    /// Input is discarded, since closing with any unread would reset the connection and destroy
    /// our reply. → `Releasing` at the peer's end of input, or at a deadline.
    Lingering,
    /// Operations are cancelled and awaited. A failure in any phase above comes straight here,
    /// with `reset`. → `Closed` once nothing is outstanding; the close hook runs then.
    Releasing { reset: bool },
    /// The close is with the driver, or the slot is free.
    Closed,
}

/// Where an operation is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OpState {
    Idle,
    Wanted,
    Started,
    Done,
}

impl Phase {
    /// Whether hooks run and sends are taken.
    #[inline]
    pub fn is_live(self) -> bool {
        matches!(self, Self::Open | Self::Draining { .. })
    }

    /// Whether nothing more will be written or read.
    #[inline]
    pub fn is_over(self) -> bool {
        matches!(self, Self::Releasing { .. } | Self::Closed)
    }
}

impl OpState {
    /// Asks for the operation, unless that was done before. Says whether it did.
    #[inline]
    pub fn want(&mut self) -> bool {
        let idle = *self == Self::Idle;
        if idle {
            *self = Self::Wanted;
        }
        idle
    }

    /// Records the operation's completion.
    pub fn finish(&mut self, next: Self) {
        assert!(
            core::mem::replace(self, next) == Self::Started,
            "that operation is not outstanding"
        );
    }
}
