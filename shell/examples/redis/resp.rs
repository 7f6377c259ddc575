//! RESP2, Redis's protocol: where a command ends, what its arguments are, and how to reply.

use std::fmt::Display;
use std::ops::Range;

use millpond::framing::{DecodeState, Decoded, Encoder, FrameError, Framing};
use millpond::{Conn, Error};

const MAX_INLINE: usize = 64 * 1024;
const MAX_DIGITS: usize = 9;

/// A frame is a command: an array of strings, or a line of words as someone would type it.
pub struct Commands;

/// The strings of a frame that [`Commands`] made.
#[derive(Clone)]
pub struct Arguments<'a> {
    frame: &'a [u8],
    at: usize,
}

/// RESP's replies.
pub trait Reply {
    fn status(&mut self, text: &'static str) -> Result<(), Error>;
    /// `text` has no line break.
    fn error(&mut self, text: impl Display) -> Result<(), Error>;
    fn integer(&mut self, number: impl itoa::Integer) -> Result<(), Error>;
    fn string(&mut self, bytes: Option<&[u8]>) -> Result<(), Error>;
    fn strings(&mut self, items: &[&[u8]]) -> Result<(), Error>;
}

/// Why there is no value at a place in the input.
enum Missing {
    /// The input must be at least this long.
    Yet(usize),
    Ever(FrameError),
}

impl Framing for Commands {
    fn decode(
        &self,
        state: &mut DecodeState,
        input: &mut [u8],
        max_frame: usize,
    ) -> Result<Decoded, FrameError> {
        let end = if input[0] == b'*' { array_end(state, input) } else { line_end(state, input) };
        match end {
            Ok(size) => Ok(Decoded::Frame { payload: 0..size, size }),
            Err(Missing::Yet(need)) if need > max_frame => Err(FrameError::TooLarge),
            Err(Missing::Yet(need)) => Ok(Decoded::Incomplete { need }),
            Err(Missing::Ever(error)) => Err(error),
        }
    }

    /// Replies carry their own framing.
    fn encode<'p>(&self, payload: &'p [u8], out: &mut Encoder<'_, 'p>) -> Result<(), FrameError> {
        out.put_payload(payload);
        Ok(())
    }

    fn wire_len(&self, payload_len: usize) -> usize {
        payload_len
    }
}

impl<'a> Arguments<'a> {
    pub fn new(frame: &'a [u8]) -> Self {
        Self { frame, at: length(frame, 0, b'*').map_or(0, |(_, first)| first) }
    }
}

impl<'a> Iterator for Arguments<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        if self.frame[0] == b'*' {
            let bytes = string(self.frame, self.at).ok()?;
            self.at = bytes.end + 2;
            return Some(&self.frame[bytes]);
        }
        let rest = self.frame[self.at..].trim_ascii_start();
        let word = rest.split(u8::is_ascii_whitespace).next().filter(|word| !word.is_empty())?;
        self.at = self.frame.len() - rest.len() + word.len();
        Some(word)
    }
}

impl Reply for Conn<'_, '_> {
    fn status(&mut self, text: &'static str) -> Result<(), Error> {
        self.send_raw_parts(&[b"+", text.as_bytes(), b"\r\n"])
    }

    fn error(&mut self, text: impl Display) -> Result<(), Error> {
        self.send_fmt(format_args!("-ERR {text}\r\n"))
    }

    fn integer(&mut self, number: impl itoa::Integer) -> Result<(), Error> {
        self.send_raw_parts(&[b":", itoa::Buffer::new().format(number).as_bytes(), b"\r\n"])
    }

    fn string(&mut self, bytes: Option<&[u8]>) -> Result<(), Error> {
        let Some(bytes) = bytes else { return self.send(b"$-1\r\n") };
        with_string(bytes, |parts| self.send_raw_parts(parts))
    }

    fn strings(&mut self, items: &[&[u8]]) -> Result<(), Error> {
        self.send_fmt(format_args!("*{}\r\n", items.len()))?;
        items.iter().try_for_each(|item| self.string(Some(item)))
    }
}

/// Calls `take` with the parts that make up a string on the wire.
#[inline]
pub fn with_string<R>(bytes: &[u8], take: impl FnOnce(&[&[u8]]) -> R) -> R {
    take(&[b"$", itoa::Buffer::new().format(bytes.len()).as_bytes(), b"\r\n", bytes, b"\r\n"])
}

/// Hops from length to length, and goes on from the last whole string when more input comes.
fn array_end(state: &mut DecodeState, input: &[u8]) -> Result<usize, Missing> {
    let DecodeState { scanned, words: [strings_left, ..] } = state;
    if *scanned == 0 {
        let (count, first) = length(input, 0, b'*')?;
        (*strings_left, *scanned) = (count as u32, first as u32);
    }
    while *strings_left > 0 {
        *scanned = string(input, *scanned as usize)?.end as u32 + 2;
        *strings_left -= 1;
    }
    Ok(*scanned as usize)
}

fn line_end(state: &mut DecodeState, input: &[u8]) -> Result<usize, Missing> {
    let (window, from) = (&input[..input.len().min(MAX_INLINE)], state.scanned as usize);
    state.scanned = window.len() as u32;
    match memchr::memchr3(b'\n', b'"', b'\'', &window[from..]).map(|found| from + found) {
        Some(end) if window[end] == b'\n' => Ok(end + 1),
        Some(_) => Err(malformed("quotes in an inline command are not supported")),
        None if window.len() == MAX_INLINE => Err(malformed("an inline command is too long")),
        None => Err(Missing::Yet(window.len() + 1)),
    }
}

/// Where the bytes of the string at `at` are.
#[inline]
fn string(input: &[u8], at: usize) -> Result<Range<usize>, Missing> {
    let (len, start) = length(input, at, b'$')?;
    let end = start + len;
    match input.get(end..end + 2) {
        Some(b"\r\n") => Ok(start..end),
        Some(_) => Err(malformed("a string is longer than its length")),
        None => Err(Missing::Yet(end + 2)),
    }
}

/// The number in the line at `at`, which starts with `marker`, and where the next line starts.
#[inline]
fn length(input: &[u8], at: usize, marker: u8) -> Result<(usize, usize), Missing> {
    let more = Missing::Yet(input.len() + 1);
    let mut rest = match &input[at..] {
        [] => return Err(more),
        [first, rest @ ..] if *first == marker => rest,
        _ => return Err(malformed("a command must be an array of strings")),
    };
    let (mut number, mut digits) = (0, 0);
    loop {
        match rest {
            [digit @ b'0'..=b'9', after @ ..] if digits < MAX_DIGITS => {
                (number, digits, rest) =
                    (number * 10 + usize::from(digit - b'0'), digits + 1, after);
            }
            [b'\r', b'\n', ..] if digits > 0 => return Ok((number, at + digits + 3)),
            [] | [b'\r'] => return Err(more),
            _ => return Err(malformed("a length is not a number of 1 to 9 digits")),
        }
    }
}

fn malformed(why: &'static str) -> Missing {
    Missing::Ever(FrameError::Malformed(why))
}
