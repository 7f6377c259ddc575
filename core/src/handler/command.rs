//! What a hook or a handle can ask of an engine, and how that travels as bytes.

use core::time::Duration;

use crate::{ConnId, Instant};

/// A request to an engine. A hook's own engine carries it out at once. From a worker, a handle or
/// another engine it travels as bytes, and is carried out by the same code.
///
/// Those from [`Reply`](Self::Reply) on come only from a hook, and apply to its connection.
///
/// ```
/// use millpond_core::{ConnId, cluster::Command};
///
/// let command = Command::Send { to: ConnId::new(1, 0, 0), payload: b"hello" };
/// let (header, payload) = command.to_bytes();
/// let bytes = [&header, payload].concat();
/// assert_eq!(Command::from_bytes(&bytes), Some((command, bytes.len())));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Command<'a> {
    /// Sends a frame.
    Send {
        /// The recipient.
        to: ConnId,
        /// The frame's payload.
        payload: &'a [u8],
    },
    /// Sends a frame to a group.
    Broadcast(Broadcast<'a>),
    /// Closes a connection after its output.
    Close(ConnId),
    /// Resets a connection.
    Abort(ConnId),
    /// Keeps a typed message's place in the order. The message itself travels beside the bytes.
    Message(ConnId),
    /// Says that a stopping engine has passed on all that its last frames sent. It goes to every
    /// engine, its sender included.
    Settled,
    /// Sends frames that are already encoded.
    Reply(&'a [u8]),
    /// Stops frames.
    Pause,
    /// Lets frames through again.
    Resume,
    /// Sets the timer with this token.
    SetTimer(u64, Duration),
    /// Cancels the timer with this token.
    CancelTimer(u64),
    /// Joins this group.
    Join(u64),
    /// Leaves this group.
    Leave(u64),
    /// Keeps a change of framing in its place, since frames are encoded as they are carried out.
    Reframe,
}

/// A frame for a group. [`Command`] has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Broadcast<'a> {
    /// The group.
    pub group: u64,
    /// A member to leave out.
    pub except: ConnId,
    /// The frame's payload.
    pub payload: &'a [u8],
}

/// The tag of [`Command::Reply`], whose payload is also written in parts.
const REPLY: u8 = 6;

impl<'a> Command<'a> {
    /// The bytes that each command takes besides its payload.
    pub const HEADER: usize = 24;

    /// A broadcast to every member of `group`.
    pub const fn broadcast(group: u64, payload: &'a [u8]) -> Self {
        Self::Broadcast(Broadcast { group, except: ConnId::NONE, payload })
    }

    /// The connection that it is for, if it names one.
    #[inline]
    pub fn addressee(&self) -> Option<ConnId> {
        match *self {
            Self::Send { to, .. } | Self::Close(to) | Self::Abort(to) | Self::Message(to) => {
                Some(to)
            }
            _ => None,
        }
    }

    /// The bytes that it carries.
    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        match *self {
            Self::Send { payload, .. }
            | Self::Broadcast(Broadcast { payload, .. })
            | Self::Reply(payload) => payload,
            _ => &[],
        }
    }

    /// Whether engine `to` should be given it, when it comes out of the outbox of engine `from`.
    #[inline]
    pub fn goes_to(&self, from: u8, to: u8) -> bool {
        match self {
            Self::Broadcast(_) => to != from,
            _ => self.addressee().is_none_or(|conn| conn.engine() == to),
        }
    }

    /// The command as a header and a payload, which travel one after the other.
    #[inline]
    pub fn to_bytes(&self) -> ([u8; Command::HEADER], &'a [u8]) {
        let (tag, first, second) = match *self {
            Self::Send { to, .. } => (0, to.to_bits(), 0),
            Self::Broadcast(all) => (1, all.except.to_bits(), all.group),
            Self::Close(conn) => (2, conn.to_bits(), 0),
            Self::Abort(conn) => (3, conn.to_bits(), 0),
            Self::Message(conn) => (4, conn.to_bits(), 0),
            Self::Settled => (5, 0, 0),
            Self::Reply(_) => (REPLY, 0, 0),
            Self::Pause => (7, 0, 0),
            Self::Resume => (8, 0, 0),
            Self::SetTimer(token, delay) => (9, token, (Instant::ZERO + delay).as_micros()),
            Self::CancelTimer(token) => (10, token, 0),
            Self::Join(group) => (11, group, 0),
            Self::Leave(group) => (12, group, 0),
            Self::Reframe => (13, 0, 0),
        };
        (header(tag, self.payload().len(), first, second), self.payload())
    }

    /// The first command in `bytes` and the number of bytes that it takes, if all of it is there.
    #[inline]
    pub fn from_bytes(bytes: &'a [u8]) -> Option<(Self, usize)> {
        let (header, rest) = bytes.split_first_chunk()?;
        let [word, first, second]: [u64; 3] = bytemuck::cast(*header);
        let size = Self::size(header);
        let (conn, payload) = (ConnId::from_bits(first), rest.get(..size - Self::HEADER)?);
        let command = match word as u8 {
            0 => Self::Send { to: conn, payload },
            1 => Self::Broadcast(Broadcast { group: second, except: conn, payload }),
            2 => Self::Close(conn),
            3 => Self::Abort(conn),
            4 => Self::Message(conn),
            5 => Self::Settled,
            REPLY => Self::Reply(payload),
            7 => Self::Pause,
            8 => Self::Resume,
            9 => Self::SetTimer(first, Duration::from_micros(second)),
            10 => Self::CancelTimer(first),
            11 => Self::Join(first),
            12 => Self::Leave(first),
            13 => Self::Reframe,
            _ => return None,
        };
        Some((command, size))
    }

    /// The bytes that the command with this header takes.
    #[inline]
    pub(crate) fn size(header: &[u8; Command::HEADER]) -> usize {
        let [word, ..]: [u64; 3] = bytemuck::cast(*header);
        Self::HEADER + (word >> 8) as usize
    }

    /// The header of a [`Reply`](Self::Reply) of `len` bytes.
    pub(crate) fn reply_header(len: usize) -> [u8; Command::HEADER] {
        header(REPLY, len, 0, 0)
    }
}

#[inline]
fn header(tag: u8, len: usize, first: u64, second: u64) -> [u8; Command::HEADER] {
    bytemuck::cast([u64::from(tag) | (len as u64) << 8, first, second])
}
