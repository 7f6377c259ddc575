//! Everything above one connection's frames: workers, handles, timers, groups, outbound and tied
//! connections, listeners and metrics.

mod arrivals;
#[cfg(target_os = "linux")]
mod crowds;
mod gate;
mod groups;
mod handles;
mod listeners;
mod messages;
mod metrics;
mod others;
mod outbound;
mod ties;
mod timers;
#[cfg(unix)]
mod unix;
mod workers;

use std::io::{ErrorKind, Write};
use std::net::{SocketAddr, TcpStream};

use millpond::{Conn, Error, Handler, Opened};

use crate::harness::{Client, framed};

type Outcome = Result<(), Error>;

/// A frame hook whose connections are all in group 1.
struct InGroup<F>(F);

impl<F: Fn(&mut Conn, &[u8]) -> Outcome> Handler for InGroup<F> {
    type Session = ();

    fn open(&self, conn: &mut Conn, (): &mut (), _: &Opened) -> Outcome {
        conn.join(1)
    }

    fn frame(&self, conn: &mut Conn, (): &mut (), frame: &[u8]) -> Outcome {
        self.0(conn, frame)
    }
}

/// A payload of `len` bytes that starts with `number`.
fn numbered(number: u64, len: usize) -> Vec<u8> {
    let mut payload = number.to_be_bytes().to_vec();
    payload.resize(len, number as u8);
    payload
}

fn number_of(payload: &[u8]) -> u64 {
    u64::from_be_bytes(*payload.first_chunk().unwrap())
}

/// Sends the frames in one write, so that a few small ones arrive together.
fn pipeline<P: AsRef<[u8]>>(client: &mut Client, payloads: impl IntoIterator<Item = P>) {
    let wire: Vec<_> = payloads.into_iter().map(|payload| framed(payload.as_ref())).collect();
    client.write_all(&wire.concat()).unwrap();
}

/// Reads the [`numbered`] frames from 0 up to `count`.
#[track_caller]
fn assert_sequence(client: &mut Client, count: u64, len: usize) {
    for number in 0..count {
        assert!(client.recv() == numbered(number, len), "frame {number} differs");
    }
}

/// A new client is reset, which can come so soon that connecting reports it.
#[track_caller]
fn assert_turned_away(address: SocketAddr) {
    match TcpStream::connect(address) {
        Ok(socket) => Client::from(socket).assert_reset(),
        Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
    }
}

fn on_worker() -> bool {
    std::thread::current().name() == Some("millpond-worker")
}
