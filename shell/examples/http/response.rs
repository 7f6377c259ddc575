//! Writes responses, with no allocation.

use std::cell::Cell;
use std::io::Write;
use std::time::{Duration, SystemTime};

use millpond::{Conn, Error, Instant};

/// How a request wants to be answered.
#[derive(Clone, Copy)]
pub struct Style {
    pub persistence: Persistence,
    pub head_only: bool,
}

/// Whether the connection outlives the response.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Persistence {
    Close,
    /// It does, as is the default in HTTP/1.1.
    Implied,
    /// It does, and an HTTP/1.0 client must be told.
    KeepAlive,
}

impl Persistence {
    pub const ALL: [Self; 3] = [Self::Close, Self::Implied, Self::KeepAlive];
}

impl Style {
    /// Sends a whole response. Each of the `headers` ends with CRLF.
    #[inline(always)]
    pub fn send(
        self,
        conn: &mut Conn,
        status: &'static str,
        headers: &'static str,
        body: &[u8],
    ) -> Result<(), Error> {
        self.send_head(conn, status, headers, body.len() as u64)?;
        if !self.head_only {
            conn.send_raw(body)?;
        }
        self.finish(conn);
        Ok(())
    }

    /// Starts a response. Send its body, and then [`finish`](Self::finish). Inlined, the parts'
    /// lengths are constants, and copying them takes no calls.
    #[inline(always)]
    pub fn send_head(
        self,
        conn: &mut Conn,
        status: &'static str,
        headers: &'static str,
        length: u64,
    ) -> Result<(), Error> {
        let date = date(conn.now());
        conn.send_raw_parts(&[
            b"HTTP/1.1 ",
            status.as_bytes(),
            b"\r\nDate:",
            &date,
            headers.as_bytes(),
            b"Content-Length: ",
            itoa::Buffer::new().format(length).as_bytes(),
        ])?;
        match self.persistence {
            Persistence::Close => conn.send_raw(b"\r\nConnection: close\r\n\r\n"),
            Persistence::Implied => conn.send_raw(b"\r\n\r\n"),
            Persistence::KeepAlive => conn.send_raw(b"\r\nConnection: keep-alive\r\n\r\n"),
        }
    }

    pub fn finish(self, conn: &mut Conn) {
        if self.persistence == Persistence::Close {
            conn.close();
        }
    }
}

/// The date header after its colon, which each thread works out twice a second.
#[inline(always)]
fn date(now: Instant) -> [u8; 32] {
    thread_local! {
        static TEXT: Cell<[u8; 32]> = const { Cell::new([0; 32]) };
        static STALE_AT: Cell<Instant> = const { Cell::new(Instant::ZERO) };
    }
    if now >= STALE_AT.get() {
        TEXT.set(current_date());
        STALE_AT.set(now + Duration::from_millis(500));
    }
    TEXT.get()
}

#[cold]
fn current_date() -> [u8; 32] {
    let (mut text, date) = ([0; 32], httpdate::HttpDate::from(SystemTime::now()));
    write!(&mut text[..], " {date}\r\n").expect("a date has 29 bytes");
    text
}
