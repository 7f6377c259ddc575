//! The core's own drivers, over streams in memory. These pass with any set of features.

#[cfg(feature = "async")]
mod asynchronous;
mod streams;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use millpond_core::engine::Slot;
use millpond_core::framing::Lines;
use millpond_core::pool::{BlockRecord, Entry};
use millpond_core::{Capacity, CloseReason, Config, Conn, Engine, Error, Handler, Storage};

const SMALL: Capacity = Capacity::minimal(2, 64, 66);

/// Echoes lines, and records what happened.
#[derive(Default)]
struct Echo {
    frames: Cell<usize>,
    closes: RefCell<Vec<CloseReason>>,
}

/// A connection, as the test's side of it sees it.
#[derive(Debug, Default)]
struct Wire {
    input: VecDeque<u8>,
    input_ended: bool,
    output: Vec<u8>,
    /// How many more bytes of output it takes.
    room: usize,
    broken: bool,
}

impl Handler for Echo {
    type Session = ();

    fn frame(&self, conn: &mut Conn, (): &mut (), line: &[u8]) -> Result<(), Error> {
        self.frames.set(self.frames.get() + 1);
        conn.send(line)?;
        match line {
            b"quit" => conn.close(),
            b"dial" => _ = conn.connect("elsewhere:1", 0)?,
            _ => {}
        }
        Ok(())
    }

    fn close(&self, _: &mut Conn, (): (), reason: CloseReason) {
        self.closes.borrow_mut().push(reason);
    }
}

impl Wire {
    fn new(input: &[u8], room: usize) -> &'static RefCell<Self> {
        leak(RefCell::new(Self { input: input.to_vec().into(), room, ..Self::default() }))
    }

    /// Moves a few bytes, so that frames arrive in pieces.
    fn read(&mut self, into: &mut [u8]) -> usize {
        let count = into.len().min(self.input.len()).min(7);
        into[..count].fill_with(|| self.input.pop_front().unwrap());
        count
    }

    fn write(&mut self, bytes: &[u8]) -> usize {
        let count = bytes.len().min(self.room).min(5);
        self.output.extend(&bytes[..count]);
        self.room -= count;
        count
    }

    fn is_readable(&self) -> bool {
        !self.input.is_empty() || self.input_ended || self.broken
    }
}

fn leak<T>(value: T) -> &'static mut T {
    Box::leak(Box::new(value))
}

fn table<T>(len: usize, item: impl FnMut() -> T) -> &'static mut [T] {
    std::iter::repeat_with(item).take(len).collect::<Vec<_>>().leak()
}

fn engine(capacity: Capacity) -> (&'static Echo, Engine<'static, Echo>) {
    let storage = Storage {
        capacity,
        slots: table(capacity.connections, || Entry::new(Slot::new())),
        sessions: table(capacity.connections, || None),
        records: table(capacity.records(), BlockRecord::new),
        messages: &mut [],
        words: table(capacity.words(), || 0),
    };
    let echo = &*leak(Echo::default());
    (echo, Engine::new(echo, Config { watermark: 16, ..Config::new(&Lines::LF) }, storage))
}

/// With rings alone, and with receive blocks if they are compiled in.
fn capacities() -> impl Iterator<Item = Capacity> {
    let pooled = Capacity::fit(2, 64, 66, 64 * 1024).filter(|_| cfg!(feature = "buffer-pools"));
    [SMALL].into_iter().chain(pooled)
}

/// A line of every length up to the largest.
fn lines() -> Vec<u8> {
    (0..=64).flat_map(|len| (0..len).map(move |at| b'a' + (len + at) % 26).chain([b'\n'])).collect()
}

fn assert_all_is_free(engine: &Engine<'static, Echo>) {
    let stats = engine.stats();
    let pools = [stats.connections, stats.receive_blocks, stats.pages, stats.frame_buffers];
    assert!(pools.iter().chain([&stats.own_buffers]).all(|pool| pool.used == 0), "{stats:?}");
}
