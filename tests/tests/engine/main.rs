//! The engine's exact behaviour, under virtual time.

mod deadlines;
mod forwarding;
mod groups;
mod memory;
mod overload;
mod races;
mod relays;
mod sessions;
mod timers;

use std::time::Duration;

use millpond::{Builder, Conn, Error, Server};

const KIB: usize = 1024;

/// A server of lines that is quick to set up.
fn small() -> Builder {
    Server::builder().max_connections(16).max_frame(64 * KIB).memory(8 * KIB * KIB)
}

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A line with a payload of `len` bytes.
fn line(len: usize) -> Vec<u8> {
    let mut line = vec![b'x'; len];
    line.push(b'\n');
    line
}

fn echo(conn: &mut Conn, frame: &[u8]) -> Result<(), Error> {
    conn.send(frame)
}
