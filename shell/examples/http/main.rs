//! An HTTP/1.1 server with keep-alive and pipelining.
//!
//! `cargo run --release --example http [ADDR] [IO_THREADS]`, then `curl 127.0.0.1:8080`.
//!
//! | Request | Response |
//! |---|---|
//! | `GET /` | `Hello, world!` |
//! | `GET /bytes/N` | N bytes, streamed in constant memory |
//! | `POST /echo` | the request's body |

#[path = "../launch/mod.rs"]
mod launch;
mod request;
mod response;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::LazyLock;
use std::time::Duration;

use millpond::{Builder, CloseReason, Conn, Error, Handler, Server};

use crate::request::{Head, MAX_BODY, Method, Requests};
use crate::response::{Persistence, Style};

/// A download keeps about this much queued.
const STREAM_AHEAD: usize = 256 * 1024;

/// What a download repeats.
static FILLER: LazyLock<Vec<u8>> = LazyLock::new(|| b"0123456789".repeat(6000));

fn main() -> io::Result<()> {
    launch::bind(settings(), "127.0.0.1:8080")?.run_handler(Site)
}

fn settings() -> Builder {
    // A frame hook is sure to have room for a largest frame, here a body with its head.
    Server::builder()
        .framing(Requests)
        .max_frame(MAX_BODY + 1024)
        .idle_timeout(Duration::from_secs(60))
}

struct Site;

#[derive(Clone, Copy, Default)]
enum Session {
    #[default]
    AwaitingHead,
    AwaitingBody(Route, Style),
    /// Later requests are paused until this many more bytes are queued.
    Streaming(u64, Style),
}

#[derive(Clone, Copy)]
enum Route {
    Hello,
    Bytes(u64),
    Echo,
    NotFound,
    /// With the header that names the right methods.
    WrongMethod(&'static str),
}

impl Handler for Site {
    type Session = Session;

    fn frame(&self, conn: &mut Conn, session: &mut Session, frame: &[u8]) -> Result<(), Error> {
        let (route, style, body) = if let Session::AwaitingBody(route, style) = *session {
            *session = Session::AwaitingHead;
            (route, style, frame)
        } else {
            let head = Head::from_frame(frame);
            let style =
                Style { persistence: head.persistence, head_only: head.method == Method::Head };
            let route = route(&head);
            if head.has_body {
                *session = Session::AwaitingBody(route, style);
                return if head.expects_continue {
                    conn.send(b"HTTP/1.1 100 Continue\r\n\r\n")
                } else {
                    Ok(())
                };
            }
            (route, style, &[][..])
        };
        respond(conn, session, route, style, body)
    }

    fn sent(&self, conn: &mut Conn, session: &mut Session, _: usize) -> Result<(), Error> {
        stream(conn, session)
    }

    fn error(&self, conn: &mut Conn, _: &mut Session, reason: CloseReason) {
        if let CloseReason::Malformed(status) = reason {
            let style = Style { persistence: Persistence::Close, head_only: false };
            // The connection closes whether or not there is room for this.
            let _ = style.send(conn, status, "", &[]);
        }
    }
}

fn route(head: &Head) -> Route {
    let reading = |route| match head.method {
        Method::Get | Method::Head => route,
        _ => Route::WrongMethod("Allow: GET, HEAD\r\n"),
    };
    match head.path() {
        b"/" => reading(Route::Hello),
        b"/echo" if head.method == Method::Post => Route::Echo,
        b"/echo" => Route::WrongMethod("Allow: POST\r\n"),
        path => match path.strip_prefix(b"/bytes/").and_then(request::number) {
            Some(length) => reading(Route::Bytes(length)),
            None => Route::NotFound,
        },
    }
}

fn respond(
    conn: &mut Conn,
    session: &mut Session,
    route: Route,
    style: Style,
    body: &[u8],
) -> Result<(), Error> {
    const TEXT: &str = "Content-Type: text/plain\r\n";
    const BINARY: &str = "Content-Type: application/octet-stream\r\n";
    match route {
        Route::Hello => style.send(conn, "200 OK", TEXT, b"Hello, world!"),
        Route::Echo => style.send(conn, "200 OK", BINARY, body),
        Route::NotFound => style.send(conn, "404 Not Found", "", &[]),
        Route::WrongMethod(allow) => style.send(conn, "405 Method Not Allowed", allow, &[]),
        Route::Bytes(length) => {
            style.send_head(conn, "200 OK", TEXT, length)?;
            *session = Session::Streaming(if style.head_only { 0 } else { length }, style);
            conn.pause();
            stream(conn, session)
        }
    }
}

/// Tops up the output with more of a download, if one is under way.
fn stream(conn: &mut Conn, session: &mut Session) -> Result<(), Error> {
    let Session::Streaming(left, style) = session else { return Ok(()) };
    while *left > 0 && conn.queued() < STREAM_AHEAD {
        let length = (*left).min(FILLER.len() as u64);
        match conn.send(&FILLER[..length as usize]) {
            // The sent hook runs again when there is room.
            Err(Error::Full) => return Ok(()),
            result => result?,
        }
        *left -= length;
    }
    if *left == 0 {
        conn.resume();
        style.finish(conn);
        *session = Session::AwaitingHead;
    }
    Ok(())
}
