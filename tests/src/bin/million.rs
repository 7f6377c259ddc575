//! Prints what a frame and a timer cost with ten thousand simulated connections and with a million.
//! The engine scans nothing, so the two differ only by cache misses.

use std::cell::Cell;
use std::time::Duration;

use millpond::{Conn, ConnId, Error, Handler, HeapStorage, Instant, LengthField, Opened};
use millpond_core::io::{Done, Op, Port};
use millpond_core::{Capacity, Config, Engine};

const FRAME: &[u8] = b"\0\x20a payload of thirty-two bytes...";
/// How many frames, and how many timers, are timed at each size.
const EVENTS: usize = 4_000_000;
/// Events in one turn of the loop.
const BATCH: usize = 250;

/// Echoes frames, and keeps one timer going for each connection.
struct Clockwork {
    /// Timers are due at random within this many microseconds.
    spread: u64,
    fired: Cell<usize>,
}

impl Clockwork {
    fn wind(&self, conn: &mut Conn) -> Result<(), Error> {
        conn.set_timer(0, Duration::from_micros(fastrand::u64(..self.spread)))
    }
}

impl Handler for Clockwork {
    type Session = ();

    fn open(&self, conn: &mut Conn, (): &mut (), _: &Opened) -> Result<(), Error> {
        self.wind(conn)
    }

    fn frame(&self, conn: &mut Conn, (): &mut (), frame: &[u8]) -> Result<(), Error> {
        conn.send(frame)
    }

    fn timer(&self, conn: &mut Conn, (): &mut (), _: u64) -> Result<(), Error> {
        self.fired.set(self.fired.get() + 1);
        self.wind(conn)
    }
}

fn main() -> std::io::Result<()> {
    fastrand::seed(1);
    println!("connections  ns/frame in order  ns/frame at random  ns/timer");
    for connections in [10_000, 1_000_000] {
        let [ordered, random, timer] = measure(connections)?;
        println!("{connections:>11}  {ordered:>17.1}  {random:>18.1}  {timer:>8.1}");
    }
    Ok(())
}

fn measure(connections: usize) -> std::io::Result<[f64; 3]> {
    // A batch of timers is due in each millisecond, whatever the number of connections.
    let handler = Clockwork { spread: (2000 * connections / BATCH) as u64, fired: Cell::new(0) };
    let capacity = Capacity::fit(connections, 1024, 1026, 256 << 20).expect("that is enough");
    let mut storage = HeapStorage::new(Capacity { timers: connections, ..capacity })?;
    let mut engine = Engine::new(&handler, Config::new(&LengthField::U16_BE), storage.lend());
    let mut clients: Vec<ConnId> =
        (0..connections).map(|_| engine.open(&Opened::default()).expect("there is room")).collect();
    // The sequence number of each slot's outstanding receive.
    let mut receives = vec![0; connections];
    turn(&mut engine, &mut receives, Instant::ZERO);

    let ordered = echo(&mut engine, &mut receives, &clients);
    fastrand::shuffle(&mut clients);
    let random = echo(&mut engine, &mut receives, &clients);
    assert_eq!(engine.stats().counters.sent_bytes as usize, 2 * EVENTS * FRAME.len());

    let (start, mut now) = (std::time::Instant::now(), Instant::ZERO);
    while handler.fired.get() < EVENTS {
        now = now + Duration::from_millis(1);
        turn(&mut engine, &mut receives, now);
    }
    Ok([ordered, random, start.elapsed().as_nanos() as f64 / handler.fired.get() as f64])
}

/// Sends one frame at a time from each client in turn, and returns the nanoseconds that each took.
fn echo(engine: &mut Engine<Clockwork>, receives: &mut [u16], clients: &[ConnId]) -> f64 {
    let start = std::time::Instant::now();
    for batch in clients.chunks(BATCH).cycle().take(EVENTS / BATCH) {
        for &conn in batch {
            let mut block = engine.take_block().expect("blocks come back at once");
            block[..FRAME.len()].copy_from_slice(FRAME);
            let (seq, block) = (receives[conn.slot()], Some(block));
            engine.complete(Done::Recv { conn, seq, block, result: Ok(FRAME.len()) });
        }
        turn(engine, receives, Instant::ZERO);
    }
    start.elapsed().as_nanos() as f64 / EVENTS as f64
}

fn turn(engine: &mut Engine<Clockwork>, receives: &mut [u16], now: Instant) {
    engine.advance(now);
    while let Some(op) = engine.poll_op() {
        match op {
            Op::Recv { conn, seq, into: None } => receives[conn.slot()] = seq,
            Op::Send(conn) => {
                assert!(engine.output(conn).flatten().eq(FRAME), "the echo is wrong");
                engine.complete(Done::Send { conn, result: Ok(FRAME.len()) });
            }
            op => panic!("no connection has a reason for {op:?}"),
        }
    }
}
