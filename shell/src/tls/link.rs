//! One TLS connection: the engine's operations on plaintext, and ours on ciphertext that serve them.
//!
//! After the handshake we start a receive only while the engine has one, and plaintext
//! counts as sent only as its ciphertext is. So backpressure and stall clocks work as without TLS.

use std::collections::VecDeque;
use std::io::Read;
use std::mem;
use std::time::Duration;

use millpond_core::io::{Backlog, Done, PROGRESS, Port};
use millpond_core::pool::Block;
use millpond_core::{ConnId, Instant, IoError};

use super::cipher::Cipher;
use super::config::Tls;
use crate::driver::DriverPort;

/// The most plaintext for one send. A limit below a client's batch would cost a second send.
const MAX_PER_SEND: usize = 128 * 1024;
const MIN_PER_SEND: usize = 4 * 1024;
/// Reading a record through a smaller part of the connection's own buffer would take too many calls.
const MIN_LANDING: usize = 512;
/// How long an alert may wait for room in the socket.
const ALERT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a stopping server waits for a handshake.
const HANDSHAKE_WHEN_STOPPING: Duration = Duration::from_secs(1);
const MAX_SPARES: usize = 32;
/// Buffers from this size on are reused, since freeing one may give its memory back to the kernel.
const MIN_SPARE_BYTES: usize = 16 * 1024;

pub(super) struct Link<'m> {
    conn: ConnId,
    cipher: Cipher,
    state: LinkState,
    deadline: Option<Instant>,
    input: Input<'m>,
    output: Output,
    /// The inner driver was told to cancel, so nothing more is started.
    cancelled: bool,
    /// The peer was sent an alert, which a reset might overtake.
    alerted: bool,
}

/// What the inner driver should do for a link.
pub(super) enum Next<'m> {
    Recv(Option<Block<'m>>),
    Send,
    ShutdownWrite,
    Cancel,
    Close {
        reset: bool,
    },
    /// A handshake needs a receive block, and the engine has none to lend.
    Retry,
    Rest,
}

/// What one thread's links share.
pub(super) struct Common {
    now: Instant,
    frame_timeout: Duration,
    /// Plaintext, during one call.
    plain: Vec<u8>,
    /// Large buffers for ciphertext.
    spares: Vec<Vec<u8>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum LinkState {
    Handshaking,
    Open,
    /// The peer broke the protocol. The engine is told once the peer has been.
    Alerting,
    Failed(IoError),
    Closing {
        reset: bool,
    },
}

#[derive(Default)]
struct Input<'m> {
    /// The engine's receive, with its block unless the inner driver has that.
    request: Option<(u16, Option<Block<'m>>)>,
    /// Where our receive lands, if one is outstanding.
    landing: Option<Landing>,
    /// Plaintext that the engine had no room for.
    unread: VecDeque<u8>,
    /// How the input ended.
    end: Option<Result<usize, IoError>>,
    /// Our last receive found no block.
    starved: bool,
    /// Bytes of an unfinished record, since they last amounted to progress.
    trickled: usize,
    /// An unfinished record made progress, and the engine has not heard of it.
    progressed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Landing {
    AnyBlock,
    EnginesBlock,
}

#[derive(Default)]
struct Output {
    request: Option<Request>,
    /// Ciphertext, which the kernel may be reading while `busy`: it must not move or change.
    lent: Vec<u8>,
    sent: usize,
    /// Our send or shutdown is outstanding.
    busy: bool,
    /// Ciphertext that follows `lent`.
    waiting: Vec<u8>,
    /// How much of the engine's queue is in `lent` already.
    encrypted: usize,
}

/// The engine's outstanding operation on the output.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Request {
    Send,
    Shutdown,
    /// A shutdown whose close_notify is queued.
    Notified,
}

impl<'m> Link<'m> {
    pub fn new(conn: ConnId, tls: &Tls, now: Instant) -> Self {
        Self {
            conn,
            cipher: tls.new_cipher(),
            state: LinkState::Handshaking,
            deadline: Some(tls.handshake_deadline(now)),
            input: Input::default(),
            output: Output::default(),
            cancelled: false,
            alerted: false,
        }
    }

    #[inline]
    pub fn conn(&self) -> ConnId {
        self.conn
    }

    /// When the handshake, the rest of a record, or an alert is overdue.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn recv(&mut self, seq: u16, into: Option<Block<'m>>) {
        self.input.request = Some((seq, into));
    }

    pub fn send(&mut self) {
        self.output.request = Some(Request::Send);
    }

    pub fn shutdown_write(&mut self) {
        self.output.request = Some(Request::Shutdown);
    }

    pub fn cancel(&mut self) {
        self.fail(IoError::Cancelled);
    }

    pub fn close(&mut self, reset: bool) {
        (self.state, self.deadline) = (LinkState::Closing { reset: reset && !self.alerted }, None);
    }

    /// Adds what we hold to the socket's backlog, so that a slow record counts as progress.
    pub fn backlog(&mut self, socket: Backlog) -> Backlog {
        let held = self.input.unread.len() + usize::from(mem::take(&mut self.input.progressed));
        Backlog { unread: socket.unread + held, ..socket }
    }

    /// The bytes in the link's buffers.
    pub fn held(&self) -> usize {
        let Output { lent, waiting, .. } = &self.output;
        self.input.unread.len() + self.cipher.unfinished_len() + lent.len() + waiting.len()
    }

    /// The ciphertext to send.
    pub fn unsent(&self) -> &[u8] {
        &self.output.lent[self.output.sent..]
    }

    pub fn on_stop(&mut self, now: Instant) {
        if self.state == LinkState::Handshaking {
            self.deadline = self.deadline.min(Some(now + HANDSHAKE_WHEN_STOPPING));
        }
    }

    pub fn on_retry(&mut self) {
        self.input.starved = false;
    }

    pub fn on_deadline(&mut self, socket: Backlog, common: &Common) {
        match self.state {
            // The peer's bytes wait in the socket, so the delay is ours.
            LinkState::Open if socket.unread > 0 => {
                self.deadline = Some(common.now + common.frame_timeout);
            }
            _ => self.fail(IoError::TimedOut),
        }
    }

    /// Completes the engine's operations that are done, and says what the others need.
    pub fn next(&mut self, common: &mut Common, port: &mut impl DriverPort<'m>) -> Next<'m> {
        if self.state == LinkState::Open && self.output.lent.is_empty() {
            self.encrypt(common, port);
        }
        if self.state == LinkState::Alerting && self.output.is_flushed() {
            self.fail(IoError::Tls);
        }
        self.answer_recv(port);
        let busy = self.input.landing.is_some() || self.output.busy;
        match self.state {
            LinkState::Handshaking | LinkState::Open | LinkState::Alerting => {
                self.output.next().unwrap_or_else(|| self.next_recv(common, port))
            }
            _ if busy && !mem::replace(&mut self.cancelled, true) => Next::Cancel,
            _ if busy => Next::Rest,
            LinkState::Closing { reset } => Next::Close { reset },
            LinkState::Failed(error) => {
                let conn = self.conn;
                match self.output.request.take() {
                    Some(Request::Send) => port.complete(Done::Send { conn, result: Err(error) }),
                    Some(_) => port.complete(Done::ShutdownWrite { conn, result: Err(error) }),
                    None => {}
                }
                Next::Rest
            }
        }
    }

    /// Takes bytes from a multishot receive that goes on, and says whether they were wanted.
    pub fn on_part(
        &mut self,
        block: Block<'m>,
        count: usize,
        common: &mut Common,
        port: &mut impl Port<'m>,
    ) -> bool {
        let wanted = self.state == LinkState::Handshaking || self.input.request.is_some();
        self.on_recv(Some(block), Ok(count), common, port);
        self.input.landing = Some(Landing::AnyBlock);
        wanted
    }

    pub fn on_recv(
        &mut self,
        mut block: Option<Block<'m>>,
        result: Result<usize, IoError>,
        common: &mut Common,
        port: &mut impl Port<'m>,
    ) {
        let engines = self.input.landing.take() == Some(Landing::EnginesBlock);
        common.plain.clear();
        match (result, &mut block) {
            _ if !matches!(self.state, LinkState::Handshaking | LinkState::Open) => {}
            // A multishot receive goes on past close_notify, and then finds the socket's own end.
            _ if self.input.end.is_some() => {}
            (Ok(count @ 1..), Some(block)) => self.decrypt(&mut block[..count], common),
            (Ok(_), _) if self.state == LinkState::Handshaking => self.fail(IoError::Truncated),
            (Ok(_), _) => (self.input.end, self.deadline) = (Some(Err(IoError::Truncated)), None),
            (Err(IoError::NoBuffer), _) => self.input.starved = true,
            (Err(error), _) => self.fail(error),
        }

        // The block that brought the ciphertext takes the plaintext on to the engine.
        let (input, mut plain) = (&mut self.input, &common.plain[..]);
        match (&mut input.request, block) {
            (Some((_, into @ None)), block) if engines || !plain.is_empty() => *into = block,
            (_, Some(block)) => port.put_block(block),
            (_, None) => {}
        }
        let direct = !plain.is_empty() && input.unread.is_empty();
        if let Some((seq, Some(mut block))) = input.request.take_if(|_| direct) {
            let result = Ok(plain.read(&mut block).unwrap_or(0));
            port.complete(Done::Recv { conn: self.conn, seq, block: Some(block), result });
        }
        input.unread.extend(plain);
    }

    pub fn on_sent(
        &mut self,
        result: Result<usize, IoError>,
        common: &mut Common,
        port: &mut impl Port<'m>,
    ) {
        let output = &mut self.output;
        output.busy = false;
        output.sent += match result {
            Ok(count) => count,
            Err(error) => return self.fail(error),
        };
        let unsent = output.lent.len() - output.sent;
        if unsent == 0 {
            output.sent = 0;
            common.recycle(mem::take(&mut output.lent));
        }
        // Some plaintext stays in the engine's queue for as long as any ciphertext is unsent.
        let done = output.encrypted.saturating_sub(unsent);
        if done > 0 {
            (output.request, output.encrypted) = (None, output.encrypted - done);
            port.complete(Done::Send { conn: self.conn, result: Ok(done) });
        }
    }

    pub fn on_shutdown_write(&mut self, result: Result<(), IoError>, port: &mut impl Port<'m>) {
        (self.output.busy, self.output.request) = (false, None);
        // A peer need not wait for our close_notify, and then that is what draws its reset.
        let result = if self.cipher.peer_closed() { Ok(()) } else { result };
        port.complete(Done::ShutdownWrite { conn: self.conn, result });
    }

    fn decrypt(&mut self, ciphertext: &mut [u8], common: &mut Common) {
        let (input, count) = (&mut self.input, ciphertext.len());
        let result = self.cipher.decrypt(ciphertext, &mut common.plain, &mut self.output.waiting);
        if let Err(error) = result {
            return self.alert(&error, common);
        }
        if self.cipher.is_handshaking() {
            return;
        }
        input.end = self.cipher.peer_closed().then_some(Ok(0));
        input.trickled += count;
        let finished = self.state == LinkState::Handshaking
            || !common.plain.is_empty()
            || !self.cipher.is_mid_record();
        if finished || input.trickled >= PROGRESS {
            (input.trickled, input.progressed) = (0, !finished);
            (self.state, self.deadline) = (LinkState::Open, None);
        }
    }

    fn encrypt(&mut self, common: &mut Common, port: &mut impl DriverPort<'m>) {
        let Output { request, waiting, encrypted, .. } = &mut self.output;
        let result = match request {
            Some(Request::Send) => {
                // Each member of a group needs its own copy, so sends shrink as receives do.
                let limit = port.receive_limit(self.conn).clamp(MIN_PER_SEND, MAX_PER_SEND);
                let plaintext = || {
                    port.output(self.conn).scan(limit, |left, part| {
                        let len = part.len().min(*left);
                        *left -= len;
                        (len > 0).then(|| &part[..len])
                    })
                };
                *encrypted = plaintext().map(<[u8]>::len).sum();
                if *encrypted >= MIN_SPARE_BYTES && waiting.is_empty() {
                    *waiting = common.spares.pop().unwrap_or_default();
                }
                self.cipher.encrypt(plaintext(), &mut common.plain, waiting)
            }
            Some(Request::Shutdown) => {
                *request = Some(Request::Notified);
                self.cipher.close(waiting)
            }
            Some(Request::Notified) | None => Ok(()),
        };
        if let Err(error) = result {
            self.alert(&error, common);
        }
    }

    /// Completes the engine's receive, if that takes no more bytes from the peer.
    fn answer_recv(&mut self, port: &mut impl Port<'m>) {
        let input = &mut self.input;
        let end = if let LinkState::Failed(error) = self.state { Some(Err(error)) } else { None };
        let end = input.end.or(end);
        let ready = (end.is_some() || !input.unread.is_empty())
            && input.landing != Some(Landing::EnginesBlock);
        let Some((seq, mut block)) = input.request.take_if(|_| ready) else { return };
        let result = end.filter(|_| input.unread.is_empty()).unwrap_or_else(|| {
            block = block.take().or_else(|| port.take_block());
            let count = input.unread.read(block.as_mut().ok_or(IoError::NoBuffer)?).unwrap_or(0);
            if input.unread.is_empty() {
                input.unread = VecDeque::new();
            }
            Ok(count)
        });
        port.complete(Done::Recv { conn: self.conn, seq, block, result });
    }

    fn next_recv(&mut self, common: &Common, port: &mut impl Port<'m>) -> Next<'m> {
        let input = &mut self.input;
        // The handshake goes on even if the handler has paused, or its output could never start.
        let wanted = match self.state {
            LinkState::Handshaking => true,
            state => state == LinkState::Open && input.request.is_some(),
        };
        if !wanted {
            return Next::Rest;
        } else if input.landing.is_some() {
            self.time_record(common);
            return Next::Rest;
        }
        let least = if input.starved { 0 } else { MIN_LANDING };
        let into = input.request.as_mut().and_then(|(_, into)| into.take_if(|b| b.len() >= least));
        if input.starved && into.is_none() {
            if let Some((seq, block)) = input.request.take() {
                let result = Err(IoError::NoBuffer);
                port.complete(Done::Recv { conn: self.conn, seq, block, result });
            }
            if self.state == LinkState::Handshaking {
                return Next::Retry;
            }
            self.deadline = None;
            return Next::Rest;
        }
        input.starved = false;
        input.landing =
            Some(if into.is_some() { Landing::EnginesBlock } else { Landing::AnyBlock });
        self.time_record(common);
        Next::Recv(into)
    }

    /// Starts the clock for the rest of a record, if we wait for that.
    fn time_record(&mut self, common: &Common) {
        if self.cipher.is_mid_record() {
            self.deadline.get_or_insert(common.now + common.frame_timeout);
        }
    }

    #[cold]
    fn alert(&mut self, error: &rustls::Error, common: &Common) {
        crate::log::write(
            tracing::Level::DEBUG,
            Some(self.conn),
            format_args!("TLS failed: {error}"),
        );
        (self.state, self.deadline) = (LinkState::Alerting, Some(common.now + ALERT_TIMEOUT));
        self.alerted = !self.output.waiting.is_empty();
        self.output.encrypted = 0;
    }

    #[cold]
    fn fail(&mut self, error: IoError) {
        self.state = match self.state {
            LinkState::Handshaking | LinkState::Open => LinkState::Failed(error),
            LinkState::Alerting => LinkState::Failed(IoError::Tls),
            over => over,
        };
        self.alerted &= self.output.is_flushed();
        (self.deadline, self.output.encrypted) = (None, 0);
    }
}

impl Output {
    fn is_flushed(&self) -> bool {
        self.lent.is_empty() && self.waiting.is_empty()
    }

    fn next<'m>(&mut self) -> Option<Next<'m>> {
        // The rest of a partial send waits for the engine's next, which bounds a turn's work.
        if self.busy || (self.encrypted > 0 && self.request.is_none()) {
            return None;
        }
        if self.lent.is_empty() {
            self.lent = mem::take(&mut self.waiting);
        }
        let next = match self.request {
            _ if !self.lent.is_empty() => Next::Send,
            Some(Request::Notified) => Next::ShutdownWrite,
            _ => return None,
        };
        self.busy = true;
        Some(next)
    }
}

impl Common {
    pub fn new(frame_timeout: Duration) -> Self {
        Self { now: Instant::ZERO, frame_timeout, plain: Vec::new(), spares: Vec::new() }
    }

    #[inline]
    pub fn set_now(&mut self, now: Instant) {
        self.now = now;
    }

    fn recycle(&mut self, mut buffer: Vec<u8>) {
        if buffer.capacity() >= MIN_SPARE_BYTES && self.spares.len() < MAX_SPARES {
            buffer.clear();
            self.spares.push(buffer);
        }
    }
}
