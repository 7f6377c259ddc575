//! Frames that end in a terminator.

use memchr::memchr_iter;

use super::encoder::Encoder;
use super::format::{DecodeState, Decoded, FrameError, Framing, Shape};
use super::short::{find_line_feed, has_line_feed};

/// Lines that end in LF or CRLF. The handler gets them without the ending.
///
/// Sending a payload with a line feed in it is an error, so text from one client can never
/// become an extra line for another.
///
/// ```
/// use millpond_core::framing::{Lines, measure};
///
/// assert_eq!(measure(&Lines::CRLF, b"250 OK"), Ok(8));
/// assert!(measure(&Lines::LF, b"two\nlines").is_err());
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lines {
    send_crlf: bool,
}

/// Frames that end in a given sequence of bytes, which a payload must not contain.
///
/// ```
/// use millpond_core::framing::Delimiter;
///
/// const STOMP: Delimiter = Delimiter::new(b"\0");
/// const NETCONF: Delimiter = Delimiter::new(b"]]>]]>");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delimiter {
    bytes: [u8; Self::MAX_LEN],
    len: u8,
}

impl Lines {
    /// Sends LF. This is the default.
    pub const LF: Self = Self { send_crlf: false };
    /// Sends CRLF.
    pub const CRLF: Self = Self { send_crlf: true };

    /// The first line and its size, if it has ended and is not too long.
    #[inline(always)]
    pub(crate) fn split(input: &[u8], max_frame: usize) -> Option<(&[u8], usize)> {
        let (len, size) = Self::find_end(input, 0);
        Some((&input[..len], size.filter(|_| len <= max_frame)?))
    }

    /// The first line's length so far, and its size if it has ended. It does not end before `from`.
    #[inline(always)]
    fn find_end(input: &[u8], from: usize) -> (usize, Option<usize>) {
        let feed = find_line_feed(&input[from..]).map(|at| from + at);
        let line = &input[..feed.unwrap_or(input.len())];
        (line.strip_suffix(b"\r").unwrap_or(line).len(), feed.map(|feed| feed + 1))
    }
}

impl Framing for Lines {
    fn decode(
        &self,
        state: &mut DecodeState,
        input: &mut [u8],
        max_frame: usize,
    ) -> Result<Decoded, FrameError> {
        let (len, size) = Self::find_end(input, state.scanned as usize);
        match size {
            _ if len > max_frame => Err(FrameError::TooLarge),
            Some(size) => Ok(Decoded::Frame { payload: 0..len, size }),
            None => {
                state.scanned = input.len() as u32;
                Ok(Decoded::Incomplete { need: 0 })
            }
        }
    }

    #[cfg_attr(feature = "fast-paths", inline(always))]
    fn encode<'p>(&self, payload: &'p [u8], out: &mut Encoder<'_, 'p>) -> Result<(), FrameError> {
        if has_line_feed(payload) {
            return Err(FrameError::Malformed("a line cannot contain a line feed"));
        }
        out.put_payload(payload);
        // A reader takes one CR as part of the ending, so a payload's own needs a second.
        if self.send_crlf || payload.ends_with(b"\r") {
            out.put(b"\r");
        }
        out.put(b"\n");
        Ok(())
    }

    fn wire_len(&self, payload_len: usize) -> usize {
        payload_len.saturating_add(2)
    }

    fn shape(&self) -> Shape {
        Shape::Lines { crlf: self.send_crlf }
    }
}

impl Delimiter {
    /// The longest delimiter, which is enough for a MIME boundary with its dashes and line ends.
    pub const MAX_LEN: usize = 80;

    /// Frames that end in `delimiter`.
    ///
    /// # Panics
    /// If it is empty or longer than [`MAX_LEN`](Self::MAX_LEN).
    pub const fn new(delimiter: &[u8]) -> Self {
        let len = delimiter.len();
        assert!(len >= 1 && len <= Self::MAX_LEN, "a delimiter is 1 to 80 bytes long");
        let mut bytes = [0; Self::MAX_LEN];
        bytes.split_at_mut(len).0.copy_from_slice(delimiter);
        Self { bytes, len: len as u8 }
    }

    fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }

    /// Where the first delimiter that ends after `from` ends.
    fn find_end(&self, input: &[u8], from: usize) -> Option<usize> {
        let delimiter = self.bytes();
        memchr_iter(delimiter[delimiter.len() - 1], &input[from..])
            .map(|at| from + at + 1)
            .find(|&end| input[..end].ends_with(delimiter))
    }
}

impl Framing for Delimiter {
    fn decode(
        &self,
        state: &mut DecodeState,
        input: &mut [u8],
        max_frame: usize,
    ) -> Result<Decoded, FrameError> {
        let largest = self.wire_len(max_frame);
        match self.find_end(input, state.scanned as usize) {
            Some(size) if size <= largest => {
                Ok(Decoded::Frame { payload: 0..size - self.bytes().len(), size })
            }
            None if input.len() < largest => {
                state.scanned = input.len() as u32;
                Ok(Decoded::Incomplete { need: 0 })
            }
            _ => Err(FrameError::TooLarge),
        }
    }

    fn encode<'p>(&self, payload: &'p [u8], out: &mut Encoder<'_, 'p>) -> Result<(), FrameError> {
        let delimiter = self.bytes();
        // With "aa" as the delimiter, a payload that ends in "a" would be cut a byte early.
        let ends_early = (1..delimiter.len()).any(|shared| {
            payload.ends_with(&delimiter[..shared]) && delimiter.starts_with(&delimiter[shared..])
        });
        if ends_early || self.find_end(payload, 0).is_some() {
            return Err(FrameError::Malformed("a payload cannot contain its delimiter"));
        }
        out.put_payload(payload);
        out.put(delimiter);
        Ok(())
    }

    fn wire_len(&self, payload_len: usize) -> usize {
        payload_len.saturating_add(self.len.into())
    }

    fn shape(&self) -> Shape {
        Shape::Terminated(self.bytes[usize::from(self.len) - 1])
    }
}
