//! One driver for any kind of non-blocking stream.

use core::task::Poll;

use super::contract::{Backlog, Done, Op, Port};
use super::pending::Pending;
use crate::{ConnId, Engine, Handler, Instant, IoError, Opened};

/// A byte stream whose calls return at once, with [`Poll::Pending`] if they would have to wait.
/// No waker is involved: the driver tries again in its next turn.
///
/// `C` is whatever the streams share, such as a network stack's table of sockets.
///
/// ```
/// use core::task::Poll::{self, Ready};
/// use millpond_core::{IoError, io::Stream};
///
/// /// Says nothing, and takes everything.
/// struct Null;
///
/// impl Stream for Null {
///     fn read(&mut self, _: &mut (), _: &mut [u8]) -> Poll<Result<usize, IoError>> {
///         Ready(Ok(0))
///     }
///
///     fn write(&mut self, _: &mut (), bytes: &[u8]) -> Poll<Result<usize, IoError>> {
///         Ready(Ok(bytes.len()))
///     }
///
///     fn shutdown(&mut self, _: &mut ()) -> Poll<Result<(), IoError>> {
///         Ready(Ok(()))
///     }
/// }
/// ```
pub trait Stream<C = ()> {
    /// Reads some bytes. 0 is the end of the input.
    fn read(&mut self, shared: &mut C, into: &mut [u8]) -> Poll<Result<usize, IoError>>;

    /// Writes some of `bytes`, which is not empty. 0 counts as `Pending`.
    fn write(&mut self, shared: &mut C, bytes: &[u8]) -> Poll<Result<usize, IoError>>;

    /// Ends the output, after what was written. Reading goes on.
    fn shutdown(&mut self, shared: &mut C) -> Poll<Result<(), IoError>>;

    /// What the transport holds. With the default, the engine judges a peer's progress by what
    /// the other calls have moved.
    fn backlog(&mut self, _shared: &mut C) -> Backlog {
        Backlog::default()
    }
}

/// Drives an engine over [`Stream`]s. Each turn tries every waiting operation, so it suits tens
/// of connections and not thousands. Outbound connections fail as unreachable.
///
/// ```
/// use millpond_core::framing::Lines;
/// use millpond_core::io::{Polled, StreamDriver, StreamSlot};
/// use millpond_core::{Capacity, Config, Engine, Instant, Opened, Ring, handler_fn, static_storage};
///
/// let storage = static_storage!(Capacity::minimal(1, 64, 66), ()).unwrap();
/// let refuse = &const { handler_fn(|_, _| Err("not today".into())) };
/// let mut engine = Engine::new(refuse, Config::new(&Lines::LF), storage);
/// let mut slots = [const { StreamSlot::new() }; 1];
/// let mut driver = StreamDriver::new(&mut slots);
///
/// let mut wire = [0; 16];
/// let mut wire = Ring::new(&mut wire);
/// wire.push(b"hello\n");
/// driver.open(&mut engine, Instant::ZERO, Polled::new(wire), &Opened::default()).unwrap();
/// while !engine.is_empty() {
///     driver.turn(&mut engine, Instant::ZERO, &mut (), |_, _stream, reset| assert!(!reset));
/// }
/// ```
#[derive(Debug)]
pub struct StreamDriver<'d, 'm, S> {
    slots: &'d mut [StreamSlot<'m, S>],
}

/// A [`StreamDriver`]'s memory for one connection.
#[derive(Debug)]
pub struct StreamSlot<'m, S> {
    stream: Option<S>,
    pending: Pending<'m>,
}

impl<'d, 'm, S> StreamDriver<'d, 'm, S> {
    /// A driver for one engine, with a slot for each connection that the engine can have.
    pub fn new(slots: &'d mut [StreamSlot<'m, S>]) -> Self {
        Self { slots }
    }

    /// Serves `stream` from the next turn on. Its open hook runs now.
    ///
    /// # Errors
    /// The stream comes back if the engine is full or stopping.
    ///
    /// # Panics
    /// If the driver has fewer slots than the engine has connections.
    pub fn open<M, H: Handler<M>>(
        &mut self,
        engine: &mut Engine<'m, H, M>,
        now: Instant,
        stream: S,
        opened: &Opened,
    ) -> Result<ConnId, S> {
        engine.advance(now);
        let Ok(conn) = engine.open(opened) else { return Err(stream) };
        self.slots[conn.slot()].stream = Some(stream);
        Ok(conn)
    }

    /// Does all that can be done without waiting. Call it again when a stream may be ready, or at
    /// [`Engine::next_deadline`], which may be now.
    ///
    /// `closed` gets each stream whose connection has ended, and whether the peer must see that
    /// as a failure.
    ///
    /// # Panics
    /// If [`Config::receive_depth`](crate::Config::receive_depth) is above 1.
    pub fn turn<C, M, H: Handler<M>>(
        &mut self,
        engine: &mut Engine<'m, H, M>,
        now: Instant,
        shared: &mut C,
        mut closed: impl FnMut(&mut C, S, bool),
    ) where
        S: Stream<C>,
    {
        engine.advance(now);
        for slot in self.slots.iter_mut() {
            slot.attempt(engine, shared);
        }
        while let Some(op) = engine.poll_op() {
            let slot = &mut self.slots[op.conn().slot()];
            let done = match slot.pending.keep(op) {
                Some(Op::Connect { conn, target }) => {
                    Done::Connect { conn, target, result: Err(IoError::Unreachable) }
                }
                Some(Op::Probe(conn)) => {
                    let backlog = slot.stream.as_mut().map(|stream| stream.backlog(shared));
                    Done::Probe { conn, backlog: backlog.unwrap_or_default() }
                }
                Some(Op::Cancel(conn)) => {
                    slot.pending.end(engine);
                    Done::Cancel(conn)
                }
                Some(Op::Close { conn, reset }) => {
                    if let Some(stream) = slot.stream.take() {
                        closed(shared, stream, reset);
                    }
                    Done::Close(conn)
                }
                _ => {
                    slot.attempt(engine, shared);
                    continue;
                }
            };
            engine.complete(done);
        }
    }
}

impl<'m, S> StreamSlot<'m, S> {
    /// A free slot.
    pub const fn new() -> Self {
        Self { stream: None, pending: Pending::NONE }
    }

    /// Completes the waiting operations that the stream is ready for.
    fn attempt<C>(&mut self, port: &mut impl Port<'m>, shared: &mut C)
    where
        S: Stream<C>,
    {
        let Self { stream: Some(stream), pending } = self else { return };
        let conn = pending.conn;
        if pending.send
            && let Poll::Ready(result) = write_slices(stream, shared, port.output(conn))
        {
            pending.send = false;
            port.complete(Done::Send { conn, result });
        }
        if pending.shutdown
            && let Poll::Ready(result) = stream.shutdown(shared)
        {
            pending.shutdown = false;
            port.complete(Done::ShutdownWrite { conn, result });
        }
        let Some((seq, given)) = pending.recv.take() else { return };
        let borrowed = given.is_none();
        let mut block = given.or_else(|| port.take_block());
        let read = block.as_mut().map(|block| stream.read(shared, block));
        match read.unwrap_or(Poll::Ready(Err(IoError::NoBuffer))) {
            Poll::Ready(result) => port.complete(Done::Recv { conn, seq, block, result }),
            Poll::Pending => {
                // A connection that is quiet keeps no block.
                if let Some(block) = block.take_if(|_| borrowed) {
                    port.put_block(block);
                }
                pending.recv = Some((seq, block));
            }
        }
    }
}

impl<S> Default for StreamSlot<'_, S> {
    fn default() -> Self {
        Self::new()
    }
}

/// Writes until the stream takes no more.
fn write_slices<'a, C>(
    stream: &mut impl Stream<C>,
    shared: &mut C,
    slices: impl Iterator<Item = &'a [u8]>,
) -> Poll<Result<usize, IoError>> {
    let mut total = 0;
    'full: for mut slice in slices {
        while !slice.is_empty() {
            let Poll::Ready(count @ 1..) = stream.write(shared, slice)? else { break 'full };
            slice = &slice[count..];
            total += count;
        }
    }
    if total > 0 { Poll::Ready(Ok(total)) } else { Poll::Pending }
}
