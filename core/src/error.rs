//! Why a call failed, and why a connection closed.

use core::fmt;

use crate::framing::FrameError;

/// Why a call failed. A hook that returns one closes its own connection.
///
/// ```
/// use millpond_core::Error;
///
/// fn age(frame: &[u8]) -> Result<u8, Error> {
///     Ok(*frame.first().ok_or("empty frame")?)
/// }
/// assert_eq!(age(b""), Err(Error::Rejected("empty frame")));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// There is no room now, and nothing was taken.
    Full,
    /// The connection is closed or closing.
    Closed,
    /// The payload is larger than the largest frame, or than the framing can express.
    TooLarge,
    /// The framing cannot carry this payload, such as a line with a line feed in it.
    Unencodable(&'static str),
    /// The call is not possible from this thread, or with these settings.
    Unsupported(&'static str),
    /// The handler's own objection to a connection or a frame.
    Rejected(&'static str),
}

/// A failure that a driver reports.
///
/// ```
/// use millpond_core::{CloseReason, IoError};
///
/// fn is_worth_retrying(reason: CloseReason) -> bool {
///     matches!(reason, CloseReason::ConnectFailed(IoError::Refused | IoError::TimedOut))
/// }
/// assert!(!is_worth_retrying(CloseReason::ConnectFailed(IoError::Unresolved)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IoError {
    /// The peer reset the connection.
    Reset,
    /// Nothing listens at the address.
    Refused,
    /// The peer did not answer in time.
    TimedOut,
    /// There is no route to the address.
    Unreachable,
    /// The name has no address.
    Unresolved,
    /// The peer broke the TLS protocol, or the handshake failed.
    Tls,
    /// The input ended without TLS's close_notify, so some of it may be missing.
    Truncated,
    /// The operation was cancelled.
    Cancelled,
    /// Bytes are waiting but there was no block for them. The engine asks again with one.
    NoBuffer,
    /// Any other failure, with the operating system's code for it, or 0.
    Other(i32),
}

/// Why a connection closed.
///
/// ```
/// let reason = millpond_core::CloseReason::StalledWrite;
/// assert!(!reason.is_clean());
/// assert_eq!(reason.label(), "stalled_write");
/// assert_eq!(reason.to_string(), "the peer stopped reading");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CloseReason {
    /// The peer ended its input, and every reply was sent.
    Eof,
    /// The handler closed it, and every reply was sent.
    Closed,
    /// The server stopped, and every reply was sent.
    Shutdown,
    /// The handler aborted it.
    Aborted,
    /// The peer sent a frame larger than the largest allowed.
    FrameTooLarge,
    /// The peer sent bytes that are not a frame.
    Malformed(&'static str),
    /// The peer's input ended in the middle of a frame.
    Truncated,
    /// A hook returned this error.
    Failed(Error),
    /// A hook or a framing panicked.
    Panicked,
    /// The peer stopped in the middle of a frame.
    StalledFrame,
    /// The peer stopped reading.
    StalledWrite,
    /// Nothing moved in either direction for the idle timeout.
    Idle,
    /// It made no progress for seconds while holding memory that another connection waited for.
    Evicted,
    /// It fell further behind a group's broadcasts than the lag limit allows.
    Lagging,
    /// It had not finished when the shutdown grace ended.
    GraceExpired,
    /// The connection that it was tied to failed.
    PartnerFailed,
    /// An outbound connection could not be made.
    ConnectFailed(IoError),
    /// The transport failed.
    Io(IoError),
}

impl CloseReason {
    /// Every value that [`label`](Self::label) returns.
    pub const LABELS: [&'static str; 18] = [
        "eof",
        "closed",
        "shutdown",
        "aborted",
        "frame_too_large",
        "malformed",
        "truncated",
        "failed",
        "panicked",
        "stalled_frame",
        "stalled_write",
        "idle",
        "evicted",
        "lagging",
        "grace_expired",
        "partner_failed",
        "connect_failed",
        "io",
    ];

    /// Whether the connection ended in the ordinary way, with nothing lost.
    pub const fn is_clean(self) -> bool {
        matches!(self, Self::Eof | Self::Closed | Self::Shutdown)
    }

    /// A short name for logs and metrics.
    pub const fn label(self) -> &'static str {
        Self::LABELS[self.kind()]
    }

    pub(crate) const fn kind(self) -> usize {
        match self {
            Self::Eof => 0,
            Self::Closed => 1,
            Self::Shutdown => 2,
            Self::Aborted => 3,
            Self::FrameTooLarge => 4,
            Self::Malformed(_) => 5,
            Self::Truncated => 6,
            Self::Failed(_) => 7,
            Self::Panicked => 8,
            Self::StalledFrame => 9,
            Self::StalledWrite => 10,
            Self::Idle => 11,
            Self::Evicted => 12,
            Self::Lagging => 13,
            Self::GraceExpired => 14,
            Self::PartnerFailed => 15,
            Self::ConnectFailed(_) => 16,
            Self::Io(_) => 17,
        }
    }
}

impl From<&'static str> for Error {
    fn from(why: &'static str) -> Self {
        Self::Rejected(why)
    }
}

impl From<FrameError> for Error {
    fn from(error: FrameError) -> Self {
        match error {
            FrameError::TooLarge => Self::TooLarge,
            FrameError::Malformed(why) => Self::Unencodable(why),
        }
    }
}

impl From<FrameError> for CloseReason {
    fn from(error: FrameError) -> Self {
        match error {
            FrameError::TooLarge => Self::FrameTooLarge,
            FrameError::Malformed(why) => Self::Malformed(why),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full => f.write_str("there is no room now"),
            Self::Closed => f.write_str("the connection is closed"),
            Self::TooLarge => f.write_str("the payload is larger than the largest frame"),
            Self::Unencodable(why) => write!(f, "the payload cannot be framed: {why}"),
            Self::Unsupported(why) | Self::Rejected(why) => f.write_str(why),
        }
    }
}

impl fmt::Display for IoError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Reset => "reset by the peer",
            Self::Refused => "refused",
            Self::TimedOut => "timed out",
            Self::Unreachable => "unreachable",
            Self::Unresolved => "the name has no address",
            Self::Tls => "TLS failed",
            Self::Truncated => "the input ended without a TLS close_notify",
            Self::Cancelled => "cancelled",
            Self::NoBuffer => "no receive block was free",
            Self::Other(code) => return write!(f, "system error {code}"),
        })
    }
}

impl fmt::Display for CloseReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Eof => "the peer finished",
            Self::Closed => "the handler closed it",
            Self::Shutdown => "the server stopped",
            Self::Aborted => "the handler aborted it",
            Self::FrameTooLarge => "a frame was larger than the largest allowed",
            Self::Malformed(why) => return write!(f, "malformed frame: {why}"),
            Self::Truncated => "the input ended in the middle of a frame",
            Self::Failed(error) => return write!(f, "the handler failed: {error}"),
            Self::Panicked => "the handler panicked",
            Self::StalledFrame => "the peer stalled in the middle of a frame",
            Self::StalledWrite => "the peer stopped reading",
            Self::Idle => "it was idle for too long",
            Self::Evicted => "it stalled while others waited for its memory",
            Self::Lagging => "it lagged behind its group",
            Self::GraceExpired => "the shutdown grace ended",
            Self::PartnerFailed => "the connection that it was tied to failed",
            Self::ConnectFailed(error) => return write!(f, "could not connect: {error}"),
            Self::Io(error) => return error.fmt(f),
        })
    }
}

impl core::error::Error for Error {}
impl core::error::Error for IoError {}
