//! Runs bytes through a framing: by plain calls, or through the real engine in chosen pieces.

use std::cell::{Cell, RefCell};

use millpond::HeapStorage;
use millpond_core::engine::Blocks;
use millpond_core::framing::{DecodeState, Decoded, Encoder, FrameError, Framing, measure};
use millpond_core::io::{Done, Op, Port};
use millpond_core::{Capacity, CloseReason, Config, Conn, Engine, Error, Handler, Instant, Opened};

/// What a stream held.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stream {
    /// The payloads, in order.
    pub frames: Vec<Vec<u8>>,
    /// What came after them.
    pub end: CloseReason,
}

/// The memory that an engine receives into.
#[derive(Clone, Copy, Debug)]
pub enum Layout {
    /// No receive blocks, so that every leftover goes through the pages.
    OwnBuffer,
    /// Small receive blocks and two sizes of ring, so that leftovers move between them.
    Blocks,
}

/// `payload` as a frame. It must take what `measure` says, and no more than `wire_len` allows.
pub fn encode(framing: &dyn Framing, payload: &[u8]) -> Result<Vec<u8>, FrameError> {
    let mut buffer = vec![0; framing.wire_len(payload.len())];
    let mut out = Encoder::new(&mut buffer);
    let size = framing.encode(payload, &mut out).map(|()| out.size());
    assert_eq!(size, measure(framing, payload));
    assert!(size? <= framing.wire_len(payload.len()));
    Ok(out.finish().unwrap().concat())
}

/// Decodes a stream that is all there, with no engine.
pub fn decode(framing: &dyn Framing, max_frame: usize, wire: &[u8]) -> Stream {
    let (mut wire, mut state, mut frames) = (wire.to_vec(), DecodeState::default(), Vec::new());
    let mut rest = &mut wire[..];
    let end = loop {
        if rest.is_empty() {
            break CloseReason::Eof;
        }
        let size = match framing.decode(&mut state, rest, max_frame) {
            Ok(Decoded::Frame { payload, .. }) if payload.len() > max_frame => {
                break CloseReason::FrameTooLarge;
            }
            Ok(Decoded::Frame { payload, size }) => {
                frames.push(rest[payload].to_vec());
                size
            }
            Ok(Decoded::Skip(size)) => size,
            Ok(Decoded::Incomplete { .. }) => break CloseReason::Truncated,
            Err(error) => break error.into(),
        };
        state.scanned = 0;
        rest = &mut rest[size..];
    };
    Stream { frames, end }
}

/// Sends `pieces`, then an end of input, to an engine that echoes. No receive spans two pieces.
/// Returns what the handler saw and what the engine wrote.
pub fn echo<'a>(
    framing: &dyn Framing,
    max_frame: usize,
    layout: Layout,
    pieces: impl IntoIterator<Item = &'a [u8]>,
) -> (Stream, Vec<u8>) {
    let recorder = Recorder::default();
    let mut storage = HeapStorage::new(layout.capacity(framing, max_frame)).unwrap();
    let mut engine = Engine::new(&recorder, Config::new(framing), storage.lend());
    let mut pieces = pieces.into_iter().filter(|piece| !piece.is_empty()).fuse();
    let (mut piece, mut written) = (&[][..], Vec::new());

    engine.open(&Opened::default()).unwrap();
    while !engine.is_empty() {
        engine.advance(Instant::ZERO);
        let mut idle = true;
        while let Some(op) = engine.poll_op() {
            idle = false;
            let done = match op {
                Op::Recv { conn, seq, into } => {
                    let mut block = into.or_else(|| engine.take_block()).unwrap();
                    if piece.is_empty() {
                        piece = pieces.next().unwrap_or_default();
                    }
                    let count = piece.len().min(block.len());
                    block[..count].copy_from_slice(piece.split_off(..count).unwrap());
                    Done::Recv { conn, seq, block: Some(block), result: Ok(count) }
                }
                Op::Send(conn) => {
                    let before = written.len();
                    engine.output(conn).for_each(|bytes| written.extend_from_slice(bytes));
                    Done::Send { conn, result: Ok(written.len() - before) }
                }
                Op::ShutdownWrite(conn) => Done::ShutdownWrite { conn, result: Ok(()) },
                Op::Cancel(conn) => Done::Cancel(conn),
                Op::Close { conn, .. } => Done::Close(conn),
                op => panic!("unexpected {op:?}"),
            };
            engine.complete(done);
        }
        assert!(!idle || engine.next_deadline() == Some(Instant::ZERO), "the engine is stuck");
    }
    (Stream { frames: recorder.frames.take(), end: recorder.end.get().unwrap() }, written)
}

impl Layout {
    /// Every layout.
    pub const ALL: [Self; 2] = [Self::OwnBuffer, Self::Blocks];

    fn capacity(self, framing: &dyn Framing, max_frame: usize) -> Capacity {
        let max_wire = framing.wire_len(max_frame);
        let mut capacity = Capacity::minimal(1, max_frame, max_wire);
        if let Self::Blocks = self {
            capacity.receive = Blocks { size: 64, count: 3 };
            (capacity.own_buffer, capacity.frame_buffers) = (4, 2);
        }
        capacity
    }
}

#[derive(Default)]
struct Recorder {
    frames: RefCell<Vec<Vec<u8>>>,
    end: Cell<Option<CloseReason>>,
}

impl Handler for Recorder {
    type Session = ();

    fn frame(&self, conn: &mut Conn, (): &mut (), frame: &[u8]) -> Result<(), Error> {
        self.frames.borrow_mut().push(frame.to_vec());
        conn.send(frame)
    }

    fn close(&self, _: &mut Conn, (): (), reason: CloseReason) {
        self.end.set(Some(reason));
    }
}
