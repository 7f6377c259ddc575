//! Tests a handler with no sockets, no threads and no waiting.
//!
//! ```
//! use millpond::{CloseReason, Server, handler_fn, testing};
//!
//! let shout = handler_fn(|conn, line| conn.send(&line.to_ascii_uppercase()));
//! testing::run(Server::builder(), &shout, |server| {
//!     let client = server.connect();
//!     server.feed(client, b"hello\nwor");
//!     assert_eq!(server.output(client), b"HELLO\n");
//!
//!     server.advance(std::time::Duration::from_secs(120));
//!     assert_eq!(server.close_reason(client), Some(CloseReason::StalledFrame));
//! });
//! ```

use std::collections::{HashMap, VecDeque};
use std::io::Read;
use std::time::Duration;

pub use millpond_core::engine::{Counters, Stats};
use millpond_core::io::{Backlog, Done, Op, Port};
use millpond_core::pool::Block;
use millpond_core::{Config, Engine};

use crate::{Builder, CloseReason, ConnId, Error, Handler, HeapStorage, Instant, IoError, Opened};

/// Runs `test` against a server that has the builder's framing, limits and timeouts.
///
/// It is the real engine, on this one thread. Listeners and workers are ignored, and a hook's
/// panic is not caught, so a handler can make assertions.
///
/// # Panics
/// If the settings cannot work together.
pub fn run<H: Handler<M>, M, R>(
    builder: Builder<M>,
    handler: &H,
    test: impl FnOnce(&mut TestServer<'_, H, M>) -> R,
) -> R {
    let (framing, config, capacity, grace) =
        builder.into_one_engine().expect("the settings are wrong");
    let mut storage = HeapStorage::new(capacity).expect("there is not enough memory");
    let config = Config { framing: &*framing, ..config };
    let mut server = TestServer {
        engine: Engine::new(handler, config, storage.lend()),
        peers: HashMap::new(),
        down: Vec::new(),
        now: Instant::ZERO,
        grace,
    };
    server.settle();
    test(&mut server)
}

/// A server whose peers and clock you control. The [module](self) has an example.
///
/// Each call returns when the server has done all that it can. Those that take a connection panic
/// if it was never one of this server's.
pub struct TestServer<'m, H: Handler<M>, M = ()> {
    engine: Engine<'m, H, M>,
    peers: HashMap<ConnId, Peer<'m>>,
    /// Targets that refuse every connection at once.
    down: Vec<String>,
    now: Instant,
    grace: Duration,
}

/// The far end of a connection, and the operations that wait for it.
#[derive(Default)]
struct Peer<'m> {
    input: VecDeque<u8>,
    input_ended: bool,
    output: Vec<u8>,
    /// How many more bytes it will read, if there is a limit.
    allowance: Option<usize>,
    ending: Option<Result<(), IoError>>,
    failure: Option<IoError>,
    reason: Option<CloseReason>,
    recv: Option<(u16, Option<Block<'m>>)>,
    send: bool,
    target: Option<Block<'m>>,
}

impl<'m, H: Handler<M>, M> TestServer<'m, H, M> {
    /// Connects a client, which reads all that it is sent.
    ///
    /// # Panics
    /// If the server is full or stopping.
    pub fn connect(&mut self) -> ConnId {
        self.connect_as(&Opened::default()).expect("the server takes no more clients")
    }

    /// Connects a client with these addresses.
    ///
    /// # Errors
    /// [`Error::Full`] if the server is full, and [`Error::Closed`] if it is stopping.
    pub fn connect_as(&mut self, opened: &Opened) -> Result<ConnId, Error> {
        let conn = self.engine.open(opened)?;
        self.peers.insert(conn, Peer::default());
        self.settle();
        Ok(conn)
    }

    /// Sends bytes from the peer. Those that the server does not read yet wait for it.
    pub fn feed(&mut self, conn: ConnId, bytes: &[u8]) {
        self.change(conn, |peer| peer.input.extend(bytes));
    }

    /// Ends the peer's input. It goes on reading.
    pub fn end_input(&mut self, conn: ConnId) {
        self.change(conn, |peer| peer.input_ended = true);
    }

    /// Resets the connection from the peer's side.
    pub fn reset(&mut self, conn: ConnId) {
        self.change(conn, |peer| peer.failure = Some(IoError::Reset));
    }

    /// Makes the peer stop reading after `bytes` more. No buffer takes output on its behalf.
    pub fn stop_reading_after(&mut self, conn: ConnId, bytes: usize) {
        self.change(conn, |peer| peer.allowance = Some(bytes));
    }

    /// Makes the peer read all that it is sent again.
    pub fn resume_reading(&mut self, conn: ConnId) {
        self.change(conn, |peer| peer.allowance = None);
    }

    /// Takes the bytes that the peer has read since the last call.
    pub fn output(&mut self, conn: ConnId) -> Vec<u8> {
        std::mem::take(&mut self.peers.get_mut(&conn).expect(UNKNOWN).output)
    }

    /// How the peer's reading has ended, if it has: with an end of input, or with a reset.
    pub fn ending(&self, conn: ConnId) -> Option<Result<(), IoError>> {
        self.peers.get(&conn).expect(UNKNOWN).ending
    }

    /// Why the connection is closed or closing. Its close hook may still wait for the peer to
    /// read its replies and end its input.
    pub fn close_reason(&self, conn: ConnId) -> Option<CloseReason> {
        self.peers.get(&conn).expect(UNKNOWN).reason.or_else(|| self.engine.close_reason(conn))
    }

    /// The outbound connections that wait for an [`answer`](Self::answer), with their targets.
    pub fn dialed(&self) -> Vec<(ConnId, &str)> {
        let targets = self.peers.iter().filter_map(|(&conn, peer)| {
            Some((conn, str::from_utf8(peer.target.as_ref()?).expect("a target is text")))
        });
        let mut targets: Vec<_> = targets.collect();
        targets.sort_unstable();
        targets
    }

    /// Lets an outbound connection succeed or fail.
    ///
    /// # Panics
    /// If it is not among the [`dialed`](Self::dialed).
    pub fn answer(&mut self, conn: ConnId, result: Result<(), IoError>) {
        let target = self.peers.get_mut(&conn).and_then(|peer| peer.target.take());
        let target = target.expect("that connection waits for no answer");
        self.engine.complete(Done::Connect { conn, target, result });
        self.settle();
    }

    /// Makes each later connection to `target` fail within the call that starts it, as one to a
    /// Unix socket that is down does.
    pub fn refuse(&mut self, target: &str) {
        self.down.push(target.into());
    }

    /// Posts a message to the connection's [`message`](Handler::message) hook.
    ///
    /// # Errors
    /// The message comes back if there is no memory for a reply to it.
    pub fn post(&mut self, conn: ConnId, message: M) -> Result<(), M> {
        let result = self.engine.post(conn, message);
        self.settle();
        result
    }

    /// Lets time pass. Each timer, tick and deadline on the way comes at its own moment.
    pub fn advance(&mut self, span: Duration) {
        let end = self.now + span;
        while let Some(deadline) = self.engine.next_deadline().filter(|&deadline| deadline < end) {
            self.now = deadline;
            self.settle();
        }
        self.now = end;
        self.settle();
    }

    /// Starts a graceful stop.
    pub fn stop(&mut self) {
        self.engine.shut_down(self.grace);
        self.settle();
    }

    /// The engine's counters, and how full its pools are.
    pub fn stats(&self) -> Stats {
        self.engine.stats()
    }

    fn change(&mut self, conn: ConnId, change: impl FnOnce(&mut Peer<'m>)) {
        let peer = self.peers.get_mut(&conn).expect(UNKNOWN);
        change(peer);
        peer.serve(conn, &mut self.engine);
        self.settle();
    }

    fn settle(&mut self) {
        loop {
            self.engine.advance(self.now);
            while let Some(op) = self.engine.poll_op() {
                self.start(op);
            }
            if self.engine.next_deadline().is_none_or(|deadline| deadline > self.now) {
                return;
            }
        }
    }

    fn start(&mut self, op: Op<'m>) {
        let (conn, engine) = (op.conn(), &mut self.engine);
        let peer = self.peers.entry(conn).or_default();
        match op {
            Op::Recv { seq, into, .. } => peer.recv = Some((seq, into)),
            Op::Send(_) => peer.send = true,
            Op::Connect { target, .. } => {
                if self.down.iter().any(|down| down.as_bytes() == &*target) {
                    peer.failure = Some(IoError::Refused);
                }
                peer.target = Some(target);
            }
            Op::ShutdownWrite(_) => {
                let result = *peer.ending.insert(peer.failure.map_or(Ok(()), Err));
                engine.complete(Done::ShutdownWrite { conn, result });
            }
            Op::Probe(_) => {
                let backlog = Backlog { unacked: 0, unread: peer.input.len() };
                engine.complete(Done::Probe { conn, backlog });
            }
            Op::Cancel(_) => {
                peer.failure = Some(IoError::Cancelled);
                engine.complete(Done::Cancel(conn));
            }
            Op::Close { reset, .. } => {
                peer.reason = engine.close_reason(conn);
                peer.ending = peer.ending.or(reset.then_some(Err(IoError::Reset)));
                engine.complete(Done::Close(conn));
            }
        }
        peer.serve(conn, engine);
    }
}

const UNKNOWN: &str = "the server has had no such connection";

impl<'m> Peer<'m> {
    /// Completes the operations that need not wait any more.
    fn serve<H: Handler<M>, M>(&mut self, conn: ConnId, port: &mut Engine<'m, H, M>) {
        let health = self.failure.map_or(Ok(()), Err);
        if let Some(target) = self.target.take_if(|_| health.is_err()) {
            port.complete(Done::Connect { conn, target, result: health });
        }
        if self.send && (health.is_err() || self.allowance != Some(0)) {
            self.send = false;
            let result = health.map(|()| self.read(port.output(conn)));
            port.complete(Done::Send { conn, result });
        }
        let readable = health.is_err() || self.input_ended || !self.input.is_empty();
        if let Some((seq, into)) = self.recv.take_if(|_| readable) {
            let mut block = into.or_else(|| port.take_block());
            let result = health.and_then(|()| {
                let block = block.as_mut().ok_or(IoError::NoBuffer)?;
                let room = block.len().min(port.receive_limit(conn));
                Ok(self.input.read(&mut block[..room]).expect("a queue can always be read"))
            });
            port.complete(Done::Recv { conn, seq, block, result });
        }
    }

    fn read<'a>(&mut self, slices: impl Iterator<Item = &'a [u8]>) -> usize {
        let before = self.output.len();
        for slice in slices {
            let count = slice.len().min(self.allowance.unwrap_or(usize::MAX));
            self.output.extend_from_slice(&slice[..count]);
            self.allowance = self.allowance.map(|left| left - count);
        }
        self.output.len() - before
    }
}
