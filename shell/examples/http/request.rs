//! Cuts the input into requests: a frame for each head, and another for its body if it has one.
//!
//! A head is parsed once, here. A framing may rewrite the frame that it returns, so what the
//! handler needs from the headers is left in place of the HTTP version.

use std::mem::MaybeUninit;

use millpond::framing::{DecodeState, Decoded, Encoder, FrameError, Framing};

use crate::response::Persistence;

pub const MAX_BODY: usize = 1024 * 1024;
const MAX_HEAD: usize = 16 * 1024;
const MAX_HEADERS: usize = 100;

// The error hook answers with the text as the status.
const BAD_REQUEST: FrameError = FrameError::Malformed("400 Bad Request");
const BODY_TOO_LARGE: FrameError = FrameError::Malformed("413 Content Too Large");
const BAD_EXPECTATION: FrameError = FrameError::Malformed("417 Expectation Failed");
const HEAD_TOO_LARGE: FrameError = FrameError::Malformed("431 Request Header Fields Too Large");
const NOT_IMPLEMENTED: FrameError = FrameError::Malformed("501 Not Implemented");
const BAD_VERSION: FrameError = FrameError::Malformed("505 HTTP Version Not Supported");

pub struct Requests;

/// What the handler learns of a request before its body.
pub struct Head<'a> {
    pub method: Method,
    target: &'a [u8],
    pub persistence: Persistence,
    pub has_body: bool,
    pub expects_continue: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Get,
    Head,
    Post,
    Other,
}

/// What the headers say.
struct Facts {
    persistence: Persistence,
    body_len: usize,
    expects_continue: bool,
}

impl<'a> Head<'a> {
    /// Reads a frame that [`Requests`] made: the target and four facts.
    #[inline]
    pub fn from_frame(frame: &'a [u8]) -> Self {
        let (target, &[method, persistence, has_body, expects_continue]) =
            frame.split_last_chunk().expect("a head ends with its facts");
        Self {
            method: Method::ALL[usize::from(method)],
            target,
            persistence: Persistence::ALL[usize::from(persistence)],
            has_body: has_body != 0,
            expects_continue: expects_continue != 0,
        }
    }

    /// The target without its query, and without the scheme and host that a proxy may send.
    #[inline]
    pub fn path(&self) -> &'a [u8] {
        let path = self.target.split(|&byte| byte == b'?').next().unwrap_or_default();
        match path.strip_prefix(b"http://") {
            Some(rest) => memchr::memchr(b'/', rest).map_or(b"/", |slash| &rest[slash..]),
            None => path,
        }
    }
}

impl Method {
    const ALL: [Self; 4] = [Self::Get, Self::Head, Self::Post, Self::Other];

    fn named(name: &str) -> Self {
        match name {
            "GET" => Self::Get,
            "HEAD" => Self::Head,
            "POST" => Self::Post,
            _ => Self::Other,
        }
    }
}

impl Framing for Requests {
    fn decode(
        &self,
        state: &mut DecodeState,
        input: &mut [u8],
        _: usize,
    ) -> Result<Decoded, FrameError> {
        let [body_len, ..] = &mut state.words;
        match *body_len as usize {
            0 if matches!(input[0], b'\r' | b'\n') => Ok(Decoded::Skip(1)),
            0 => decode_head(state, input),
            need if input.len() < need => Ok(Decoded::Incomplete { need }),
            size => {
                *body_len = 0;
                Ok(Decoded::Frame { payload: 0..size, size })
            }
        }
    }

    fn encode<'p>(&self, payload: &'p [u8], out: &mut Encoder<'_, 'p>) -> Result<(), FrameError> {
        out.put_payload(payload);
        Ok(())
    }

    fn wire_len(&self, payload_len: usize) -> usize {
        payload_len
    }
}

/// Decimal digits, with no sign or space.
pub fn number(digits: &[u8]) -> Option<u64> {
    digits.first().filter(|first| first.is_ascii_digit())?;
    std::str::from_utf8(digits).ok()?.parse().ok()
}

fn decode_head(state: &mut DecodeState, input: &mut [u8]) -> Result<Decoded, FrameError> {
    let window = &input[..input.len().min(MAX_HEAD)];
    let mut headers = [const { MaybeUninit::uninit() }; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut []);
    // A head that trickles in is parsed again for each line, not for each byte.
    let parsed = match state.scanned as usize {
        seen @ 1.. if !window[seen..].contains(&b'\n') => Ok(httparse::Status::Partial),
        _ => request.parse_with_uninit_headers(window, &mut headers),
    };
    let size = match parsed {
        Ok(httparse::Status::Complete(size)) => size,
        Ok(httparse::Status::Partial) if window.len() < MAX_HEAD => {
            state.scanned = window.len() as u32;
            return Ok(Decoded::Incomplete { need: 0 });
        }
        Ok(_) | Err(httparse::Error::TooManyHeaders) => return Err(HEAD_TOO_LARGE),
        Err(httparse::Error::Version) => return Err(BAD_VERSION),
        Err(_) => return Err(BAD_REQUEST),
    };
    // httparse lets a bare line feed end a line. A proxy in front of us may not have.
    if !lines_end_in_crlf(&window[..size], &request) {
        return Err(BAD_REQUEST);
    }

    let Facts { persistence, body_len, expects_continue } = read_headers(&request)?;
    let method = request.method.unwrap_or_default();
    let facts = [
        Method::named(method) as u8,
        persistence as u8,
        u8::from(body_len > 0),
        u8::from(expects_continue),
    ];
    let target_start = method.len() + 1;
    let target_end = target_start + request.path.map_or(0, str::len);
    let end = target_end + facts.len();
    input[target_end..end].copy_from_slice(&facts);
    state.words[0] = body_len as u32;
    Ok(Decoded::Frame { payload: target_start..end, size })
}

/// A line ends only before a header's name, and twice at the end of the head.
fn lines_end_in_crlf(head: &[u8], request: &httparse::Request) -> bool {
    let before = |name: &str| &head[..name.as_ptr().addr() - head.as_ptr().addr()];
    head.ends_with(b"\r\n\r\n")
        && request.headers.iter().all(|header| before(header.name).ends_with(b"\r\n"))
}

/// Refuses every request whose end another program might find in another place.
fn read_headers(request: &httparse::Request) -> Result<Facts, FrameError> {
    let modern = request.version == Some(1);
    let (mut length, mut hosts, mut encoded) = (None, 0, false);
    let (mut close, mut keep_alive, mut expects_continue) = (false, false, false);
    for httparse::Header { name, value } in request.headers.iter() {
        if name.eq_ignore_ascii_case("host") {
            hosts += 1;
        } else if name.eq_ignore_ascii_case("content-length") {
            length = Some(number(value).filter(|_| length.is_none()).ok_or(BAD_REQUEST)?);
        } else if name.eq_ignore_ascii_case("transfer-encoding") {
            encoded = true;
        } else if name.eq_ignore_ascii_case("connection") {
            for option in value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii) {
                close |= option.eq_ignore_ascii_case(b"close");
                keep_alive |= option.eq_ignore_ascii_case(b"keep-alive");
            }
        } else if name.eq_ignore_ascii_case("expect") {
            if !value.eq_ignore_ascii_case(b"100-continue") {
                return Err(BAD_EXPECTATION);
            }
            expects_continue = modern;
        }
    }
    let persistence = match (close, modern, keep_alive) {
        (false, true, _) => Persistence::Implied,
        (false, false, true) => Persistence::KeepAlive,
        _ => Persistence::Close,
    };
    match length.unwrap_or(0) {
        _ if hosts > 1 || (modern && hosts == 0) => Err(BAD_REQUEST),
        _ if encoded => Err(if length.is_some() { BAD_REQUEST } else { NOT_IMPLEMENTED }),
        length if length > MAX_BODY as u64 => Err(BODY_TOO_LARGE),
        length => Ok(Facts { persistence, body_len: length as usize, expects_continue }),
    }
}
