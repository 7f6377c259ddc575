//! Peers that send or read at a rate, in steps of virtual time.

use std::time::Duration;

use millpond::testing::TestServer;
use millpond::{ConnId, Handler};

use crate::KIB;

pub const STEPS_PER_SECOND: usize = 20;
pub const STEP: Duration = Duration::from_millis(1000 / STEPS_PER_SECOND as u64);

/// A client that sends a line, and reads its echo at full speed.
pub struct Sender {
    pub conn: ConnId,
    line: Vec<u8>,
    sent: usize,
}

/// A client that reads slowly, and checks every byte.
pub struct Reader {
    pub conn: ConnId,
    expected: Vec<u8>,
    read: usize,
    bytes_per_second: usize,
    /// How much it has to consume before its kernel takes more.
    window: usize,
    consumed: usize,
}

impl Sender {
    pub fn connect<H: Handler>(server: &mut TestServer<H>, line: Vec<u8>) -> Self {
        Self { conn: server.connect(), line, sent: 0 }
    }

    /// Sends up to `count` more bytes.
    pub fn send<H: Handler>(&mut self, server: &mut TestServer<H>, count: usize) {
        let end = self.line.len().min(self.sent + count);
        server.feed(self.conn, &self.line[self.sent..end]);
        self.sent = end;
    }

    pub fn is_finished(&self) -> bool {
        self.sent == self.line.len()
    }

    #[track_caller]
    pub fn assert_echoed<H: Handler>(&self, server: &mut TestServer<H>) {
        assert!(server.output(self.conn) == self.line, "an echo is missing or wrong");
    }
}

impl Reader {
    /// The window of a slow link, which acknowledges each segment.
    pub const SMOOTH: usize = 1;
    /// The window of a slow program behind a large receive buffer.
    pub const STEPPED: usize = 64 * KIB;

    pub fn new<H: Handler>(
        server: &mut TestServer<H>,
        conn: ConnId,
        expected: Vec<u8>,
        bytes_per_second: usize,
        window: usize,
    ) -> Self {
        server.stop_reading_after(conn, 0);
        Self { conn, expected, read: 0, bytes_per_second, window, consumed: 0 }
    }

    /// Reads what one [`STEP`] allows.
    pub fn step<H: Handler>(&mut self, server: &mut TestServer<H>) {
        self.consumed += self.bytes_per_second / STEPS_PER_SECOND;
        if self.consumed >= self.window {
            server.stop_reading_after(self.conn, std::mem::take(&mut self.consumed));
        }
        let bytes = server.output(self.conn);
        assert!(self.expected[self.read..].starts_with(&bytes), "a wrong byte arrived");
        self.read += bytes.len();
    }

    pub fn is_finished(&self) -> bool {
        self.read == self.expected.len()
    }
}

/// Runs `step` once for each [`STEP`] until it returns true, which it must within `seconds`.
#[track_caller]
pub fn run_until<H: Handler>(
    server: &mut TestServer<H>,
    seconds: usize,
    mut step: impl FnMut(&mut TestServer<H>, usize) -> bool,
) {
    for number in 0..seconds * STEPS_PER_SECOND {
        if step(server, number) {
            return;
        }
        server.advance(STEP);
    }
    panic!("it did not finish in {seconds} s");
}
