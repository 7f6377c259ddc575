//! The handlers and payloads of the overload tests, which run both on sockets and in virtual time.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use millpond::{CloseReason, Conn, ConnId, Context, Error, Handler, LengthField, Opened, Origin};

type Outcome = Result<(), Error>;

/// Up to 1 MiB of random capitals. Each `seed` gives different ones, and none is a command.
pub fn text(seed: usize, len: usize) -> &'static [u8] {
    const MIB: usize = 1 << 20;
    static TEXT: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut random = fastrand::Rng::with_seed(0);
        (0..MIB + 4096).map(|_| random.u8(b'A'..=b'Z')).collect()
    });
    &TEXT[seed % 4096..][..len]
}

/// [`text`] and a line feed.
pub fn line(seed: usize, len: usize) -> Vec<u8> {
    [text(seed, len), b"\n"].concat()
}

/// `count` different lines, each of `size` bytes with its line feed.
pub fn lines(seed: usize, count: usize, size: usize) -> Vec<u8> {
    (seed..seed + count).map(|seed| line(seed, size - 1)).collect::<Vec<_>>().concat()
}

/// A count that a handler shares with its test.
#[derive(Clone, Debug, Default)]
pub struct Count(Arc<AtomicUsize>);

impl Count {
    /// Adds one, and returns the count from before.
    pub fn increment(&self) -> usize {
        self.0.fetch_add(1, SeqCst)
    }

    /// The count so far.
    pub fn get(&self) -> usize {
        self.0.load(SeqCst)
    }
}

/// Echoes lines. `pause` also pauses its connection, until any message.
pub struct Pausing;

impl Handler for Pausing {
    type Session = ();

    fn frame(&self, conn: &mut Conn, (): &mut (), line: &[u8]) -> Outcome {
        if line == b"pause" {
            conn.pause();
        }
        conn.send(line)
    }

    fn message(&self, conn: &mut Conn, (): &mut (), (): ()) -> Outcome {
        conn.resume();
        Ok(())
    }
}

/// One group. `join` joins it and is echoed, `pong` is counted, and any other line goes to the
/// members. The close hook announces a member with `left`, as the tutorial's does.
#[derive(Clone, Default)]
pub struct Chat {
    /// How many times `pong` was heard.
    pub pongs: Count,
}

impl Handler for Chat {
    /// Whether it has joined.
    type Session = bool;

    fn frame(&self, conn: &mut Conn, joined: &mut bool, line: &[u8]) -> Outcome {
        match line {
            b"join" => {
                *joined = true;
                conn.join(0)?;
                conn.send(line)
            }
            b"pong" => {
                self.pongs.increment();
                Ok(())
            }
            _ => conn.broadcast(0, line),
        }
    }

    fn close(&self, conn: &mut Conn, joined: bool, _: CloseReason) {
        if joined {
            let _ = conn.broadcast(0, b"left");
        }
    }
}

/// Each client names a room with a line, which is echoed. Once all [`Self::COUNT`] have, each of
/// the next [`Self::TICKS`] ticks broadcasts to every room.
#[derive(Clone, Default)]
pub struct Rooms {
    joined: Count,
    /// Ticks that have made all their broadcasts.
    pub ticks: Count,
    /// Broadcasts that returned an error.
    pub refused: Count,
}

impl Rooms {
    /// How many rooms there are.
    pub const COUNT: usize = 3000;
    /// How many ticks broadcast.
    pub const TICKS: usize = 3;
    const PAYLOAD: usize = 1000;

    /// All that the ticks send to `room`.
    pub fn updates(room: usize) -> Vec<u8> {
        lines(room, Self::TICKS, Self::PAYLOAD + 1)
    }
}

impl Handler for Rooms {
    type Session = ();

    fn frame(&self, conn: &mut Conn, (): &mut (), room: &[u8]) -> Outcome {
        conn.join(String::from_utf8_lossy(room).parse().map_err(|_| "that is not a room")?)?;
        conn.send(room)?;
        self.joined.increment();
        Ok(())
    }

    fn tick(&self, server: &mut Context) {
        if self.joined.get() < Self::COUNT || self.ticks.get() == Self::TICKS {
            return;
        }
        for room in 0..Self::COUNT {
            if server.broadcast(room as u64, text(room + self.ticks.get(), Self::PAYLOAD)).is_err()
            {
                self.refused.increment();
            }
        }
        self.ticks.increment();
    }
}

/// The manual's proxy, to this target. A message ends another connection.
pub struct Proxy(pub String);

/// How a [`Proxy`]'s message hook ends a connection. If that fails, its own connection closes.
#[derive(Clone, Copy, Debug)]
pub enum End {
    /// With `disconnect`.
    Disconnect(ConnId),
    /// With `force_disconnect`.
    Force(ConnId),
}

impl Handler<End> for Proxy {
    type Session = ();

    fn open(&self, conn: &mut Conn, (): &mut (), opened: &Opened) -> Outcome {
        tie_to(&self.0, conn, opened)
    }

    fn frame(&self, conn: &mut Conn, (): &mut (), bytes: &[u8]) -> Outcome {
        let partner = conn.partner().ok_or("the partner has gone")?;
        conn.send_to(partner, bytes)
    }

    fn message(&self, conn: &mut Conn, (): &mut (), end: End) -> Outcome {
        match end {
            End::Disconnect(other) => conn.disconnect(other),
            End::Force(other) => conn.force_disconnect(other),
        }
    }
}

/// Ties each client to this target. A line is relayed and then echoed, and a second reply gives
/// `queued` before, between and after those two sends.
pub struct ReportsQueued(pub String);

impl ReportsQueued {
    /// The replies to `hello`, for a client that has none waiting. Only the echo is its own output.
    pub const REPLIES: &[u8] = b"hello\n0 0 6\n";
}

impl Handler for ReportsQueued {
    type Session = ();

    fn open(&self, conn: &mut Conn, (): &mut (), opened: &Opened) -> Outcome {
        tie_to(&self.0, conn, opened)
    }

    fn frame(&self, conn: &mut Conn, (): &mut (), line: &[u8]) -> Outcome {
        let (partner, before) = (conn.partner().ok_or("it is not tied")?, conn.queued());
        conn.send_to(partner, line)?;
        let between = conn.queued();
        conn.send(line)?;
        let after = conn.queued();
        conn.send_fmt(format_args!("{before} {between} {after}"))
    }
}

fn tie_to(target: &str, conn: &mut Conn, opened: &Opened) -> Outcome {
    if let Origin::Listener(_) = opened.origin {
        let upstream = conn.connect(target, 0)?;
        conn.tie(upstream)?;
    }
    Ok(())
}

/// `dial` connects to a target, and the close hook redials it after each failure. Every other line
/// is answered with whether that still goes on: `dialing` or `gave up`.
#[derive(Clone)]
pub struct Redialing {
    /// What is dialled.
    pub target: String,
    /// The most failures, so that an engine that does nothing else fails its test and ends.
    pub limit: usize,
    /// Connects that have failed.
    pub failures: Count,
}

impl Handler for Redialing {
    type Session = ();

    fn frame(&self, conn: &mut Conn, (): &mut (), line: &[u8]) -> Outcome {
        if line == b"dial" {
            return conn.connect(&self.target, 0).map(drop);
        }
        conn.send(if self.failures.get() < self.limit { b"dialing" } else { b"gave up" })
    }

    fn close(&self, conn: &mut Conn, (): (), reason: CloseReason) {
        match reason {
            CloseReason::ConnectFailed(_) if self.failures.increment() + 1 < self.limit => {
                // This fails once the server stops.
                let _ = conn.connect(&self.target, 0);
            }
            _ => {}
        }
    }
}

/// Echoes frames, and changes from lines to `U32_BE` in this hook, after the first line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum ReframeIn {
    Frame,
    Sent,
    Timer,
    Message,
}

impl ReframeIn {
    /// Every hook that can follow a frame.
    pub const ALL: [Self; 4] = [Self::Frame, Self::Sent, Self::Timer, Self::Message];
    /// The first line.
    pub const LINE: &[u8] = b"switch\n";
    /// Payloads that the engine may hold in different ways. No length has a line feed in it.
    pub const SIZES: [usize; 4] = [5, 3000, 40_000, 300_000];

    /// [`Self::LINE`], and then a frame of the new framing that is no whole line.
    pub fn input(size: usize) -> Vec<u8> {
        [Self::LINE, &(size as u32).to_be_bytes(), text(0, size)].concat()
    }

    fn reframe(self, hook: Self, conn: &mut Conn, done: &mut bool) -> Outcome {
        if self == hook && !std::mem::replace(done, true) {
            conn.set_framing(&LengthField::U32_BE);
        }
        Ok(())
    }
}

impl Handler for ReframeIn {
    /// Whether the framing has changed.
    type Session = bool;

    fn frame(&self, conn: &mut Conn, done: &mut bool, frame: &[u8]) -> Outcome {
        conn.send(frame)?;
        if *self == Self::Timer {
            conn.set_timer(0, Duration::from_millis(100))?;
        }
        self.reframe(Self::Frame, conn, done)
    }

    fn sent(&self, conn: &mut Conn, done: &mut bool, _: usize) -> Outcome {
        self.reframe(Self::Sent, conn, done)
    }

    fn timer(&self, conn: &mut Conn, done: &mut bool, _: u64) -> Outcome {
        self.reframe(Self::Timer, conn, done)
    }

    fn message(&self, conn: &mut Conn, done: &mut bool, (): ()) -> Outcome {
        self.reframe(Self::Message, conn, done)
    }
}
