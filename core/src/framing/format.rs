//! The trait that every wire format implements, and what it answers with.

use core::fmt;
use core::ops::Range;

use super::encoder::Encoder;
use super::prefix::Prefix;

/// A wire format. One value serves every connection, so what changes lives in [`DecodeState`].
///
/// ```
/// use millpond_core::framing::{DecodeState, Decoded, Encoder, FrameError, Framing};
///
/// /// One decimal digit for the length, then the payload.
/// struct Digit;
///
/// impl Framing for Digit {
///     fn decode(&self, _: &mut DecodeState, input: &mut [u8], _: usize) -> Result<Decoded, FrameError> {
///         let len = (input[0] as char).to_digit(10).ok_or(FrameError::Malformed("not a digit"))?;
///         let size = 1 + len as usize;
///         Ok(match input.len() < size {
///             true => Decoded::Incomplete { need: size },
///             false => Decoded::Frame { payload: 1..size, size },
///         })
///     }
///
///     fn encode<'p>(&self, payload: &'p [u8], out: &mut Encoder<'_, 'p>) -> Result<(), FrameError> {
///         let digit = char::from_digit(payload.len() as u32, 10).ok_or(FrameError::TooLarge)?;
///         out.put(&[digit as u8]);
///         out.put_payload(payload);
///         Ok(())
///     }
///
///     fn wire_len(&self, payload_len: usize) -> usize {
///         1 + payload_len
///     }
/// }
/// ```
pub trait Framing: Send + Sync {
    /// Looks for one frame at the start of `input`, which is never empty.
    ///
    /// After [`Decoded::Incomplete`] it is called with the same bytes and more behind them. It
    /// may rewrite bytes, to unescape them, only in the call that consumes them as a frame or a
    /// skip. The engine refuses a payload longer than `max_frame`; a framing that can tell
    /// sooner should return [`FrameError::TooLarge`] itself.
    fn decode(
        &self,
        state: &mut DecodeState,
        input: &mut [u8],
        max_frame: usize,
    ) -> Result<Decoded, FrameError>;

    /// Writes `payload` as one frame. After an error, nothing that was written is sent.
    ///
    /// It has no state, because a broadcast is encoded once for all its members.
    fn encode<'p>(&self, payload: &'p [u8], out: &mut Encoder<'_, 'p>) -> Result<(), FrameError>;

    /// The most bytes that a payload of this length can take on the wire. It sizes the memory.
    fn wire_len(&self, payload_len: usize) -> usize;

    /// What the format comes down to, which lets the engine do less work for it.
    fn shape(&self) -> Shape {
        Shape::Other
    }
}

/// A promise about a [`Framing`]'s frames.
///
/// ```
/// use millpond_core::framing::{Delimiter, Framing, Shape};
///
/// assert_eq!(Delimiter::new(b"]]>").shape(), Shape::Terminated(b'>'));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shape {
    /// No promise.
    Other,
    /// Every frame ends in this byte. A large frame that arrives in many pieces is then put
    /// together and decoded only when such a byte comes, and not for each piece.
    Terminated(u8),
    /// The format is exactly that of [`Lines`](super::Lines).
    Lines {
        /// Whether it sends CRLF.
        crlf: bool,
    },
    /// A frame is exactly a length, and that much payload.
    Prefixed(Prefix),
}

/// What [`Framing::decode`] found.
///
/// ```
/// use millpond_core::framing::{DecodeState, Decoded, Framing, LengthField};
///
/// let decode = |input: &mut [u8]| LengthField::U8.decode(&mut DecodeState::default(), input, 16);
/// assert_eq!(decode(&mut [2, b'h']), Ok(Decoded::Incomplete { need: 3 }));
/// assert_eq!(decode(&mut [2, b'h', b'i']), Ok(Decoded::Frame { payload: 1..3, size: 3 }));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decoded {
    /// A whole frame.
    Frame {
        /// The part of the input that the handler gets.
        payload: Range<usize>,
        /// How many bytes of input the frame took: at least 1.
        size: usize,
    },
    /// This many bytes, at least 1, are junk between frames.
    Skip(usize),
    /// The frame is not all here.
    Incomplete {
        /// How long the input must be before it is worth another look, or 0 if that is unknown.
        need: usize,
    },
}

/// What a framing remembers about one connection. It starts as zeros.
///
/// ```
/// use millpond_core::framing::{DecodeState, Framing, Lines};
///
/// let (mut state, mut input) = (DecodeState::default(), *b"hel");
/// Lines::LF.decode(&mut state, &mut input, 16).unwrap();
/// assert_eq!(state.scanned, 3);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DecodeState {
    /// Where to resume searching. The engine zeroes it after each frame or skip.
    pub scanned: u32,
    /// The framing's own. These last until the connection changes its framing.
    pub words: [u32; 3],
}

/// Why bytes are not a frame, or a payload cannot become one.
///
/// ```
/// use millpond_core::framing::{FrameError, LengthField, measure};
///
/// assert_eq!(measure(&LengthField::U8, &[0; 256]), Err(FrameError::TooLarge));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameError {
    /// The payload is longer than allowed.
    TooLarge,
    /// It breaks the format, in the way that the text says.
    Malformed(&'static str),
}

/// Checks that `framing` can carry `payload`, and returns the frame's size on the wire.
pub fn measure(framing: &dyn Framing, payload: &[u8]) -> Result<usize, FrameError> {
    let mut counter = Encoder::new(&mut []);
    framing.encode(payload, &mut counter)?;
    Ok(counter.size())
}

/// Encodes a frame as consecutive parts, with `scratch` for those that are not the payload's own.
#[inline]
pub(crate) fn encode<'a>(
    framing: &dyn Framing,
    payload: &'a [u8],
    scratch: &'a mut [u8],
) -> Result<[&'a [u8]; 3], FrameError> {
    let mut out = Encoder::new(scratch);
    framing.encode(payload, &mut out)?;
    out.finish().ok_or(FrameError::TooLarge)
}

/// The length of `parts` together.
#[inline(always)]
pub(crate) fn total_len(parts: &[&[u8]]) -> usize {
    parts.iter().fold(0, |len, part| len.saturating_add(part.len()))
}

/// Drops the `width` bytes at `offset` from a frame of `size` bytes, and keeps those before them.
#[inline]
pub(super) fn cut_field(input: &mut [u8], offset: usize, width: usize, size: usize) -> Decoded {
    if offset > 0 {
        input.copy_within(..offset, width);
    }
    Decoded::Frame { payload: width..size, size }
}

pub(super) const SHORT_HEADER: FrameError =
    FrameError::Malformed("the payload is shorter than its header");

impl fmt::Display for FrameError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TooLarge => "the frame is too large",
            Self::Malformed(why) => why,
        })
    }
}

impl core::error::Error for FrameError {}
