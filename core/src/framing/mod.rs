//! How a stream of bytes is cut into frames, and how a payload becomes one.
//!
//! | Format | Framing |
//! |---|---|
//! | a length, then the payload | [`LengthField`], [`Varint`] |
//! | the payload, then a terminator | [`Lines`], [`Delimiter`] |
//! | records of one size | [`Fixed`] |
//! | bytes as they arrive | [`Raw`] |
//! | anything else | implement [`Framing`] |

mod delimiter;
mod encoder;
mod field;
mod fixed;
mod length;
mod short;
mod shortcut;
mod varint;

use core::fmt;
use core::ops::Range;

pub use delimiter::{Delimiter, Lines};
pub use encoder::Encoder;
#[doc(hidden)]
pub use field::Field;
pub use fixed::{Fixed, Raw};
pub use length::LengthField;
#[doc(hidden)]
pub use shortcut::Shortcut;
pub(crate) use shortcut::{Stamp, cut_line, cut_prefixed};
pub use varint::Varint;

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

    /// Only the built-in framings have one.
    #[doc(hidden)]
    fn shortcut(&self) -> Shortcut {
        Shortcut::None
    }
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

/// Drops the `width` bytes at `offset` from a frame of `size` bytes, and keeps those before them.
#[inline]
fn cut_field(input: &mut [u8], offset: usize, width: usize, size: usize) -> Decoded {
    if offset > 0 {
        input.copy_within(..offset, width);
    }
    Decoded::Frame { payload: width..size, size }
}

const SHORT_HEADER: FrameError = FrameError::Malformed("the payload is shorter than its header");

impl fmt::Display for FrameError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TooLarge => "the frame is too large",
            Self::Malformed(why) => why,
        })
    }
}

impl core::error::Error for FrameError {}
