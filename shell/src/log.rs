//! The server's log lines: limited to a rate that peers cannot raise, and handed to `tracing` on a
//! thread of their own, so that a subscriber that blocks or panics cannot affect the server.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, mem, panic, thread};

use millpond_core::{CloseReason, ConnId, IoError};
use tracing::Level;

use crate::sync::{lock, wait};

/// The `tracing` target, which users' filters may name.
const TARGET: &str = "millpond::server::log";
/// The most lines that wait for the subscriber. Any more are dropped and counted.
const MAX_QUEUED: usize = 4096;
/// A longer line is cut.
const MAX_LINE_BYTES: usize = 232;
/// How long a server that has stopped waits for the subscriber to take its last lines.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// The period over which a [`Throttle`] counts lines.
const WINDOW: Duration = Duration::from_secs(10);

/// All servers share one queue and one thread, as they share the subscriber.
static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { lines: Vec::new(), dropped: 0, servers: 0, thread: ThreadState::Absent });
static QUEUE_CHANGED: Condvar = Condvar::new();

/// Queues a line. This never allocates, and never waits for the subscriber.
#[inline]
pub(crate) fn write(level: Level, conn: Option<ConnId>, message: fmt::Arguments<'_>) {
    if level != Level::DEBUG || tracing::enabled!(Level::DEBUG) {
        enqueue(Line::new(level, conn, message));
    }
}

/// Logs a client's arrival.
pub(crate) fn opened(conn: ConnId, peer: Option<SocketAddr>) {
    write(Level::DEBUG, Some(conn), format_args!("opened peer={peer:?}"));
}

/// Keeps the log thread running. Each server holds one until it has stopped.
pub(crate) struct LogThread(());

impl LogThread {
    pub fn start() -> io::Result<Self> {
        let mut queue = lock(&QUEUE);
        if queue.thread == ThreadState::Absent {
            let spare = Vec::with_capacity(MAX_QUEUED);
            thread::Builder::new().name("millpond-log".into()).spawn(|| emit_lines(spare))?;
            queue.lines = Vec::with_capacity(MAX_QUEUED);
            queue.thread = ThreadState::Idle;
        }
        queue.servers += 1;
        Ok(Self(()))
    }
}

impl Drop for LogThread {
    fn drop(&mut self) {
        let mut queue = lock(&QUEUE);
        queue.servers -= 1;
        QUEUE_CHANGED.notify_all();
        drop(QUEUE_CHANGED.wait_timeout_while(queue, FLUSH_TIMEOUT, |queue| {
            !queue.lines.is_empty() || queue.thread == ThreadState::Emitting
        }));
    }
}

struct Queue {
    lines: Vec<Line>,
    dropped: u64,
    servers: usize,
    thread: ThreadState,
}

#[derive(PartialEq, Eq)]
enum ThreadState {
    Absent,
    Idle,
    Emitting,
}

struct Line {
    level: Level,
    conn: Option<ConnId>,
    text: io::Cursor<[u8; MAX_LINE_BYTES]>,
}

impl Line {
    fn new(level: Level, conn: Option<ConnId>, message: fmt::Arguments<'_>) -> Self {
        let mut text = io::Cursor::new([0; MAX_LINE_BYTES]);
        let _ = text.write_fmt(message);
        Self { level, conn, text }
    }

    fn emit(&self) {
        let conn = self.conn.map(tracing::field::display);
        let text = String::from_utf8_lossy(&self.text.get_ref()[..self.text.position() as usize]);
        match self.level {
            Level::DEBUG => tracing::debug!(target: TARGET, conn, "{text}"),
            Level::INFO => tracing::info!(target: TARGET, conn, "{text}"),
            _ => tracing::warn!(target: TARGET, conn, "{text}"),
        }
    }
}

fn enqueue(line: Line) {
    let mut queue = lock(&QUEUE);
    if queue.lines.len() == queue.lines.capacity() {
        queue.dropped += 1;
        return;
    }
    queue.lines.push(line);
    if queue.lines.len() == 1 {
        QUEUE_CHANGED.notify_all();
    }
}

/// The log thread, which ends with the last server.
fn emit_lines(mut lines: Vec<Line>) {
    let mut queue = lock(&QUEUE);
    while queue.servers > 0 || !queue.lines.is_empty() {
        if queue.lines.is_empty() {
            queue = wait(&QUEUE_CHANGED, queue);
            continue;
        }
        mem::swap(&mut lines, &mut queue.lines);
        let dropped = mem::take(&mut queue.dropped);
        queue.thread = ThreadState::Emitting;
        drop(queue);
        let notice = (dropped > 0).then(|| {
            Line::new(
                Level::WARN,
                None,
                format_args!("the log is too slow: {dropped} lines were dropped"),
            )
        });
        for line in lines.drain(..).chain(notice) {
            // A subscriber that cannot write often says so with `eprintln!`, which then panics.
            let _ = panic::catch_unwind(|| line.emit());
        }
        queue = lock(&QUEUE);
        queue.thread = ThreadState::Idle;
        QUEUE_CHANGED.notify_all();
    }
    queue.thread = ThreadState::Absent;
}

/// Allows a few lines in each window, and counts the rest.
#[derive(Default)]
pub(crate) struct Throttle<const LINES: u32> {
    window_start: Option<Instant>,
    lines: u32,
    suppressed: u64,
}

impl<const LINES: u32> Throttle<LINES> {
    /// If a line may be logged now, how many were left out before it.
    pub fn allow(&mut self) -> Option<u64> {
        if self.window_start.is_none_or(|start| start.elapsed() >= WINDOW) {
            (self.window_start, self.lines) = (Some(Instant::now()), 0);
        }
        if self.lines == LINES {
            self.suppressed += 1;
            return None;
        }
        self.lines += 1;
        Some(mem::take(&mut self.suppressed))
    }
}

/// Logs why connections closed.
#[derive(Default)]
pub(crate) struct CloseLog(Mutex<Throttle<10>>);

impl CloseLog {
    pub fn closed(&self, conn: ConnId, reason: CloseReason) {
        use CloseReason::{Aborted, Idle, Io, PartnerFailed};
        let is_ordinary = reason.is_clean()
            || matches!(
                reason,
                Aborted | Idle | PartnerFailed | Io(IoError::Reset | IoError::Truncated)
            );
        let allowed = if is_ordinary { None } else { lock(&self.0).allow() };
        let conn = Some(conn);
        match allowed {
            None => write(Level::DEBUG, conn, format_args!("closed: {reason}")),
            Some(0) => write(Level::WARN, conn, format_args!("closed: {reason}")),
            Some(others) => write(
                Level::WARN,
                conn,
                format_args!("closed: {reason} ({others} earlier closes were not logged)"),
            ),
        }
    }
}
