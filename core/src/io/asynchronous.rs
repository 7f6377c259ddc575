//! A driver for `embedded-io-async` streams, in any single-threaded executor.
//!
//! Those streams need not be cancel-safe: dropping an unfinished read or write may lose bytes. So
//! each connection has a future that keeps its read and its write alive, side by side, until they
//! finish or the connection is over. Deadlines and other connections wake only the engine's future.

use core::cell::RefCell;
use core::future::{pending, poll_fn};
use core::task::{Poll, Waker};

use embassy_futures::select::{select, select3};
use embassy_futures::yield_now;
use embedded_io_async::{Read, Write};

use super::contract::{Backlog, Done, Op, Port};
use super::embedded::io_error;
use super::pending::Pending;
use crate::cluster::Command;
use crate::pool::Block;
use crate::{ConnId, Engine, Error, Handler, Instant, IoError, Opened, Ring};

/// Drives an engine over `embedded-io-async` streams. Await [`run`](Self::run) once, and
/// [`serve`](Self::serve) for each connection, on one thread. Any of these futures may be dropped
/// at any point. Outbound connections fail as unreachable.
///
/// ```
/// use embassy_futures::{block_on, select::{Either, select}};
/// use millpond_core::framing::Lines;
/// use millpond_core::io::{AsyncDriver, AsyncSlot, Clock, Ending};
/// use millpond_core::{Capacity, Config, Engine, Instant, Opened, handler_fn, static_storage};
///
/// struct Stopped;
///
/// impl Clock for Stopped {
///     fn now(&self) -> Instant {
///         Instant::ZERO
///     }
///
///     async fn sleep_until(&self, _: Instant) {
///         core::future::pending().await
///     }
/// }
///
/// let storage = static_storage!(Capacity::minimal(1, 64, 66), ()).unwrap();
/// let echo = &const { handler_fn(|conn, line| conn.send(line)) };
/// let mut engine = Engine::new(echo, Config::new(&Lines::LF), storage);
/// let mut slots = [const { AsyncSlot::new() }; 1];
/// let driver = AsyncDriver::new(&mut engine, &mut slots, Stopped);
///
/// let (opened, mut reply, mut chunk) = (Opened::default(), [0; 3], [0; 64]);
/// let serve = driver.serve(&opened, &b"hi\n"[..], &mut reply[..], &mut chunk);
/// assert!(matches!(block_on(select(serve, driver.run())), Either::First(Ok(Ending::Clean))));
/// assert_eq!(&reply, b"hi\n");
/// ```
pub struct AsyncDriver<'d, 'm, H: Handler<M>, C, M = ()> {
    state: RefCell<Shared<'d, 'm, H, M>>,
    clock: C,
}

/// An [`AsyncDriver`]'s memory for one connection.
#[derive(Debug)]
pub struct AsyncSlot<'m> {
    pending: Pending<'m>,
    stage: Stage,
    waker: Option<Waker>,
}

/// The executor's time. [`AsyncDriver`] has an example.
pub trait Clock {
    /// The present.
    fn now(&self) -> Instant;

    /// Waits until `deadline`. The future is often dropped before that.
    fn sleep_until(&self, deadline: Instant) -> impl Future<Output = ()>;
}

/// How the transport of a connection that has ended must be closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "the peer must be able to tell a failure from an end of input"]
pub enum Ending {
    /// In the ordinary way. Everything was written and flushed.
    Clean,
    /// So that the peer sees a failure. A read or write may have been dropped halfway.
    Reset,
}

struct Shared<'d, 'm, H: Handler<M>, M> {
    engine: &'d mut Engine<'m, H, M>,
    slots: &'d mut [AsyncSlot<'m>],
    /// The engine may have new operations.
    needs_turn: bool,
    runner: Option<Waker>,
}

/// How far a connection's future has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// There is none, so its operations are completed for it.
    Vacant,
    /// It performs the operations.
    Serving,
    /// It has to let go of its streams.
    Cancelled,
    /// It has let go, and waits for the close.
    Waiting,
    /// The close is outstanding.
    Closing(Ending),
}

/// A future's hold on a connection. Dropping it releases whatever the future held.
struct Attachment<'a, 'd, 'm, H: Handler<M>, C: Clock, M> {
    driver: &'a AsyncDriver<'d, 'm, H, C, M>,
    conn: ConnId,
    /// The receive that is being performed.
    recv: Option<(u16, Option<Block<'m>>)>,
}

impl<'d, 'm, H: Handler<M>, C: Clock, M> AsyncDriver<'d, 'm, H, C, M> {
    /// A driver with a slot for each connection that `engine` can have.
    pub fn new(engine: &'d mut Engine<'m, H, M>, slots: &'d mut [AsyncSlot<'m>], clock: C) -> Self {
        Self {
            state: RefCell::new(Shared { engine, slots, needs_turn: false, runner: None }),
            clock,
        }
    }

    /// Hands out the engine's operations and keeps its deadlines, for ever. Connections only
    /// stand still while this is not awaited, and lose nothing.
    ///
    /// # Panics
    /// If [`Config::receive_depth`](crate::Config::receive_depth) is above 1.
    pub async fn run(&self) -> ! {
        loop {
            let now = self.clock.now();
            let deadline = self.state.borrow_mut().turn(now);
            let needs_turn = poll_fn(|context| {
                let state = &mut *self.state.borrow_mut();
                state.runner = Some(context.waker().clone());
                if state.needs_turn { Poll::Ready(()) } else { Poll::Pending }
            });
            match deadline {
                Some(deadline) if deadline <= now => {}
                Some(deadline) => _ = select(needs_turn, self.clock.sleep_until(deadline)).await,
                None => needs_turn.await,
            }
            // Streams that are always ready must not keep the executor to themselves.
            yield_now().await;
        }
    }

    /// Serves one connection until it ends. Dropping the future aborts the connection, whose
    /// transport should then be reset.
    ///
    /// Output is copied to `chunk` and written from there, so its size is the most that one write
    /// takes. Once our output ends, the input counts as ended too. For a transport that can end
    /// one direction alone, use [`serve_with_shutdown`](Self::serve_with_shutdown).
    ///
    /// # Errors
    /// As for [`Engine::open`]. The streams were not touched.
    ///
    /// # Panics
    /// If `chunk` is empty, or the driver has fewer slots than the engine has connections.
    pub async fn serve(
        &self,
        opened: &Opened,
        reader: impl Read,
        writer: impl Write,
        chunk: &mut [u8],
    ) -> Result<Ending, Error> {
        self.serve_halves(opened, reader, writer, chunk, async |_| None).await
    }

    /// Like [`serve`](Self::serve), but `shutdown` ends the output, and the input is read to its
    /// end. On a kernel's TCP this keeps unread input from destroying the last reply.
    pub async fn serve_with_shutdown<W: Write>(
        &self,
        opened: &Opened,
        reader: impl Read,
        writer: W,
        chunk: &mut [u8],
        shutdown: impl AsyncFnOnce(&mut W) -> Result<(), W::Error>,
    ) -> Result<Ending, Error> {
        let shutdown = async |writer: &mut W| Some(shutdown(writer).await.map_err(io_error));
        self.serve_halves(opened, reader, writer, chunk, shutdown).await
    }

    /// Lends the engine, to post a message, read its counters or shut it down.
    ///
    /// # Panics
    /// If it is called from a hook, or from inside itself.
    pub fn with_engine<R>(&self, work: impl FnOnce(&mut Engine<'m, H, M>) -> R) -> R {
        self.update(|state| work(state.engine))
    }

    async fn serve_halves<W: Write>(
        &self,
        opened: &Opened,
        reader: impl Read,
        writer: W,
        chunk: &mut [u8],
        shutdown: impl AsyncFnOnce(&mut W) -> Option<Result<(), IoError>>,
    ) -> Result<Ending, Error> {
        assert!(!chunk.is_empty(), "the chunk cannot be empty");
        let conn = self.with_engine(|engine| engine.open(opened))?;
        self.state.borrow_mut().slots[conn.slot()].stage = Stage::Serving;
        let mut attachment = Attachment { driver: self, conn, recv: None };
        select3(
            self.wait(conn, |slot| (slot.stage != Stage::Serving).then_some(())),
            self.read_all(conn, reader, &mut attachment.recv),
            self.write_all(conn, writer, chunk, shutdown),
        )
        .await;
        attachment.detach();
        let ending = self.wait(conn, |slot| match slot.stage {
            Stage::Closing(ending) => Some(ending),
            _ => None,
        });
        Ok(ending.await)
    }

    async fn read_all(
        &self,
        conn: ConnId,
        mut reader: impl Read,
        recv: &mut Option<(u16, Option<Block<'m>>)>,
    ) {
        loop {
            let (_, block) = recv.insert(self.wait(conn, |slot| slot.pending.recv.take()).await);
            // A read holds its memory while it waits, so it must be the connection's own buffer.
            let result = match block {
                Some(block) => reader.read(block).await.map_err(io_error),
                None => Err(IoError::NoBuffer),
            };
            if let Some((seq, block)) = recv.take() {
                self.with_engine(|engine| engine.complete(Done::Recv { conn, seq, block, result }));
            }
        }
    }

    /// Returns once the output has ended, if the input cannot go on without it.
    async fn write_all<W: Write>(
        &self,
        conn: ConnId,
        mut writer: W,
        chunk: &mut [u8],
        shutdown: impl AsyncFnOnce(&mut W) -> Option<Result<(), IoError>>,
    ) {
        let is_send = |slot: &mut AsyncSlot| {
            (slot.pending.send || slot.pending.shutdown).then_some(slot.pending.send)
        };
        while self.wait(conn, is_send).await {
            let result = self.write_some(conn, &mut writer, chunk).await;
            self.update(|state| {
                state.slots[conn.slot()].pending.send = false;
                state.engine.complete(Done::Send { conn, result });
            });
        }
        let half_closed = shutdown(&mut writer).await;
        self.update(|state| {
            state.slots[conn.slot()].pending.shutdown = false;
            let result = half_closed.unwrap_or(Ok(()));
            state.engine.complete(Done::ShutdownWrite { conn, result });
        });
        if half_closed.is_some() {
            pending().await
        }
    }

    async fn write_some(
        &self,
        conn: ConnId,
        writer: &mut impl Write,
        chunk: &mut [u8],
    ) -> Result<usize, IoError> {
        // The engine cannot stay borrowed while the write waits.
        let mut copy = Ring::new(chunk);
        let is_all =
            self.state.borrow().engine.output(conn).all(|slice| copy.push(slice) == slice.len());
        let count = writer.write(copy.front_mut()).await.map_err(io_error)?;
        if count == 0 {
            return Err(IoError::Other(0));
        }
        if is_all && count == copy.len() {
            writer.flush().await.map_err(io_error)?;
        }
        Ok(count)
    }

    /// Waits until `check` finds something in the connection's slot.
    fn wait<R>(
        &self,
        conn: ConnId,
        mut check: impl FnMut(&mut AsyncSlot<'m>) -> Option<R>,
    ) -> impl Future<Output = R> {
        poll_fn(move |context| {
            let slot = &mut self.state.borrow_mut().slots[conn.slot()];
            check(slot).map(Poll::Ready).unwrap_or_else(|| {
                slot.waker = Some(context.waker().clone());
                Poll::Pending
            })
        })
    }

    /// Lets `work` change the engine, at the present time, and asks for a turn.
    fn update<R>(&self, work: impl FnOnce(&mut Shared<'d, 'm, H, M>) -> R) -> R {
        let state = &mut *self.state.borrow_mut();
        state.engine.advance(self.clock.now());
        state.needs_turn = true;
        wake(&mut state.runner);
        work(state)
    }
}

impl AsyncSlot<'_> {
    /// A free slot.
    pub const fn new() -> Self {
        Self { pending: Pending::NONE, stage: Stage::Vacant, waker: None }
    }
}

impl Default for AsyncSlot<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl<H: Handler<M>, M> Shared<'_, '_, H, M> {
    /// Hands out every operation, and returns the next deadline.
    fn turn(&mut self, now: Instant) -> Option<Instant> {
        self.needs_turn = false;
        self.engine.advance(now);
        while let Some(op) = self.engine.poll_op() {
            let slot = &mut self.slots[op.conn().slot()];
            match slot.pending.keep(op) {
                Some(Op::Connect { conn, target }) => {
                    let result = Err(IoError::Unreachable);
                    self.engine.complete(Done::Connect { conn, target, result });
                }
                Some(Op::Probe(conn)) => {
                    self.engine.complete(Done::Probe { conn, backlog: Backlog::default() });
                    continue;
                }
                Some(Op::Cancel(conn)) => {
                    if slot.stage == Stage::Serving {
                        slot.stage = Stage::Cancelled;
                    }
                    self.engine.complete(Done::Cancel(conn));
                }
                Some(Op::Close { conn, .. }) if slot.stage == Stage::Vacant => {
                    self.engine.complete(Done::Close(conn));
                }
                Some(Op::Close { reset, .. }) => {
                    slot.stage = Stage::Closing(if reset { Ending::Reset } else { Ending::Clean });
                }
                _ if matches!(slot.stage, Stage::Vacant | Stage::Waiting) => {
                    slot.pending.end(self.engine);
                }
                _ => {}
            }
            wake(&mut slot.waker);
        }
        self.engine.next_deadline()
    }
}

impl<H: Handler<M>, C: Clock, M> Attachment<'_, '_, '_, H, C, M> {
    /// Completes the operations, now that no read or write refers to them.
    fn detach(&mut self) {
        self.driver.update(|state| {
            let slot = &mut state.slots[self.conn.slot()];
            if let Some(recv) = self.recv.take() {
                slot.pending.recv = Some(recv);
            }
            slot.pending.end(state.engine);
            if matches!(slot.stage, Stage::Serving | Stage::Cancelled) {
                slot.stage = Stage::Waiting;
            }
        });
    }
}

impl<H: Handler<M>, C: Clock, M> Drop for Attachment<'_, '_, '_, H, C, M> {
    fn drop(&mut self) {
        let conn = self.conn;
        // An abort needs no memory, and does nothing to a connection that has ended.
        let _ = self.driver.with_engine(|engine| engine.deliver(Command::Abort(conn)));
        self.detach();
        self.driver.update(|state| {
            if let Stage::Closing(_) = core::mem::take(&mut state.slots[conn.slot()]).stage {
                state.engine.complete(Done::Close(conn));
            }
        });
    }
}

fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}
