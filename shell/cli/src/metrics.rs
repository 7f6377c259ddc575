//! Serves a server's metrics over HTTP, from a small server of its own, so that they can be read
//! while the first one is full or busy.

use std::io;
use std::time::Duration;

use millpond::{Backend, Conn, Error, Handle, Running, Server};

use crate::program::{Program, Service};
use crate::values::Address;

/// What the request line asked for, once it has come.
pub type Request = Option<Reply>;

#[derive(Clone, Copy)]
pub enum Reply {
    Metrics { with_body: bool },
    NotFound,
    WrongMethod,
}

/// Starts the endpoint, and returns the address that it got.
pub fn serve(address: &Address, watched: Handle) -> io::Result<(String, Running)> {
    let server = Server::builder()
        .backend(Backend::Mio)
        .io_threads(1)
        .max_connections(16)
        .max_frame(32 * 1024)
        .memory(2 * 1024 * 1024)
        .idle_timeout(Duration::from_secs(5))
        .frame_timeout(Duration::from_secs(5))
        .listen(address.listener())
        .build()?;
    let bound = server.local_addr().map_or(address.to_string(), |address| address.to_string());
    Ok((bound, server.spawn_handler(Program::new(Service::Metrics(watched)))?))
}

/// Takes one line of a request, and answers after the last.
#[cold]
pub fn on_line(
    watched: &Handle,
    conn: &mut Conn,
    request: &mut Request,
    line: &[u8],
) -> Result<(), Error> {
    let reply = *request.get_or_insert_with(|| route(line));
    if !line.is_empty() {
        return Ok(());
    }
    let (status, body) = match reply {
        Reply::Metrics { .. } => ("200 OK", watched.metrics().to_string()),
        Reply::NotFound => ("404 Not Found", String::new()),
        Reply::WrongMethod => ("405 Method Not Allowed", String::new()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4\r\nAllow: GET, HEAD\r\n\
             Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len(),
    );
    conn.send_raw(head.as_bytes())?;
    if let Reply::Metrics { with_body: true } = reply {
        conn.send_raw(body.as_bytes())?;
    }
    conn.close();
    Ok(())
}

fn route(request_line: &[u8]) -> Reply {
    let mut words = request_line.split(|byte| b" ?".contains(byte));
    match (words.next(), words.next()) {
        (Some(method @ (b"GET" | b"HEAD")), Some(b"/" | b"/metrics")) => {
            Reply::Metrics { with_body: method == b"GET" }
        }
        (Some(b"GET" | b"HEAD"), _) => Reply::NotFound,
        _ => Reply::WrongMethod,
    }
}
