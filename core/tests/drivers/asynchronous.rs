//! The async driver, over streams that lose bytes if a read or write is dropped.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};

use embassy_futures::yield_now;
use embedded_io_async::{ErrorKind, ErrorType, Read, Write};
use millpond_core::io::{AsyncDriver, AsyncSlot, Clock, Ending};
use millpond_core::{Capacity, CloseReason, Error, Instant, IoError, Opened};

use super::{Echo, SMALL, Wire, assert_all_is_free, capacities, engine, leak, lines, table};

/// The time, and the futures that wait for it or for a wire.
#[derive(Default)]
struct World {
    now: Cell<Instant>,
    waiting: RefCell<Vec<Waker>>,
    flushed: Cell<usize>,
}

/// Moves bytes first and finishes later, as DMA does.
#[derive(Clone, Copy)]
struct Dma(&'static World, &'static RefCell<Wire>);

/// A future that is polled only when it was woken.
struct Task {
    future: Option<Pin<Box<dyn Future<Output = ()>>>>,
    woken: Arc<Flag>,
}

struct Flag(AtomicBool);

type Outcome = &'static Cell<Option<Result<Ending, Error>>>;

struct Rig {
    echo: &'static Echo,
    world: &'static World,
    driver: &'static AsyncDriver<'static, 'static, Echo, &'static World>,
    /// The engine's, then the connections'.
    tasks: Vec<Task>,
}

impl World {
    async fn until(&self, ready: impl Fn() -> bool) {
        poll_fn(|context| {
            self.waiting.borrow_mut().push(context.waker().clone());
            if ready() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}

impl Clock for &World {
    fn now(&self) -> Instant {
        self.now.get()
    }

    async fn sleep_until(&self, deadline: Instant) {
        self.until(|| self.now.get() >= deadline).await;
    }
}

impl ErrorType for Dma {
    type Error = ErrorKind;
}

impl Read for Dma {
    async fn read(&mut self, into: &mut [u8]) -> Result<usize, ErrorKind> {
        self.0.until(|| self.1.borrow().is_readable()).await;
        let count = self.1.borrow_mut().read(into);
        yield_now().await;
        if self.1.borrow().broken { Err(ErrorKind::ConnectionReset) } else { Ok(count) }
    }
}

impl Write for Dma {
    async fn write(&mut self, bytes: &[u8]) -> Result<usize, ErrorKind> {
        self.0.until(|| self.1.borrow().room > 0).await;
        let count = self.1.borrow_mut().write(bytes);
        yield_now().await;
        Ok(count)
    }

    async fn flush(&mut self) -> Result<(), ErrorKind> {
        self.0.flushed.set(self.1.borrow().output.len());
        Ok(())
    }
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl Task {
    fn new(future: impl Future<Output = ()> + 'static) -> Self {
        Self { future: Some(Box::pin(future)), woken: Arc::new(Flag(true.into())) }
    }

    fn poll_if_woken(&mut self) -> bool {
        let woken = self.woken.0.swap(false, Relaxed);
        let waker = Waker::from(Arc::clone(&self.woken));
        let mut context = Context::from_waker(&waker);
        self.future.take_if(|future| woken && future.as_mut().poll(&mut context).is_ready());
        woken
    }
}

impl Rig {
    fn new(capacity: Capacity) -> Self {
        let ((echo, engine), world) = (engine(capacity), &*leak(World::default()));
        let slots = table(capacity.connections, AsyncSlot::new);
        let driver = &*leak(AsyncDriver::new(leak(engine), slots, world));
        Self { echo, world, driver, tasks: vec![Task::new(async { driver.run().await })] }
    }

    fn serve(&mut self, wire: &'static RefCell<Wire>, half_close: bool) -> Outcome {
        let (driver, stream, outcome) =
            (self.driver, Dma(self.world, wire), &*leak(Cell::new(None)));
        self.tasks.push(Task::new(async move {
            let (opened, chunk) = (&Opened::default(), &mut [0; 16]);
            outcome.set(Some(if half_close {
                driver.serve_with_shutdown(opened, stream, stream, chunk, async |_| Ok(())).await
            } else {
                driver.serve(opened, stream, stream, chunk).await
            }));
        }));
        outcome
    }

    fn step(&mut self) -> bool {
        self.tasks.iter_mut().map(Task::poll_if_woken).filter(|&woken| woken).count() > 0
    }

    /// Tells the futures that the world has changed, and runs until all of them wait.
    fn settle(&mut self) {
        self.world.waiting.take().into_iter().for_each(Waker::wake);
        assert!((0..100_000).any(|_| !self.step()), "the driver spins");
    }

    fn assert_closed(&self, reasons: &[CloseReason]) {
        assert_eq!(*self.echo.closes.borrow(), reasons);
        self.driver.with_engine(|engine| assert_all_is_free(engine));
    }
}

#[test]
fn dropping_the_engines_future_again_and_again_loses_no_byte() {
    for capacity in capacities() {
        let mut rig = Rig::new(capacity);
        let wire = Wire::new(&lines(), usize::MAX);
        wire.borrow_mut().input_ended = true;
        let (outcome, driver) = (rig.serve(wire, false), rig.driver);
        for _ in 0..10_000 {
            rig.step();
            rig.tasks[0] = Task::new(async { driver.run().await });
        }
        assert_eq!((outcome.get(), &wire.borrow().output), (Some(Ok(Ending::Clean)), &lines()));
        rig.assert_closed(&[CloseReason::Eof]);
    }
}

#[test]
fn dropping_a_connections_future_at_any_point_closes_it_once_and_frees_its_slot() {
    for half_close in [false, true] {
        for steps in 1..60 {
            let mut rig = Rig::new(Capacity::minimal(1, 64, 66));
            rig.serve(Wire::new(b"a longer line\nquit\n", 100), half_close);
            (0..steps).for_each(|_| _ = rig.step());
            rig.tasks.pop();
            rig.settle();
            let reason = rig.echo.closes.borrow()[0];
            assert!(matches!(reason, CloseReason::Aborted | CloseReason::Closed), "{reason}");
            rig.assert_closed(&[reason]);

            let wire = Wire::new(b"quit\n", 100);
            let outcome = rig.serve(wire, false);
            rig.settle();
            assert_eq!(outcome.get(), Some(Ok(Ending::Clean)));
            assert_eq!(wire.borrow().output, b"quit\n");
        }
    }
}

#[test]
fn reading_goes_on_while_a_write_is_blocked() {
    let mut rig = Rig::new(SMALL);
    let wire = Wire::new(b"a\n", 0);
    rig.serve(wire, false);
    rig.settle();
    wire.borrow_mut().input.extend(b"b\n");
    rig.settle();
    assert_eq!((rig.echo.frames.get(), wire.borrow().output.len()), (2, 0));
    wire.borrow_mut().room = 100;
    rig.settle();
    assert_eq!((&wire.borrow().output[..], rig.world.flushed.get()), (&b"a\nb\n"[..], 4));
}

#[test]
fn a_write_that_never_finishes_ends_in_a_reset() {
    let mut rig = Rig::new(SMALL);
    let outcome = rig.serve(Wire::new(b"a\n", 0), false);
    for second in 0..130 {
        rig.world.now.set(Instant::from_millis(1000 * second));
        rig.settle();
        assert!(second > 120 || outcome.get().is_none());
    }
    assert_eq!(outcome.get(), Some(Ok(Ending::Reset)));
    rig.assert_closed(&[CloseReason::StalledWrite]);
}

#[test]
fn after_a_half_close_the_input_is_read_to_its_end() {
    let mut rig = Rig::new(SMALL);
    let wire = Wire::new(&[b"quit\n", &lines()[..]].concat(), 100);
    let outcome = rig.serve(wire, true);
    rig.settle();
    assert_eq!((outcome.get(), wire.borrow().input.len()), (None, 0));
    wire.borrow_mut().input_ended = true;
    rig.settle();
    assert_eq!(outcome.get(), Some(Ok(Ending::Clean)));
    rig.assert_closed(&[CloseReason::Closed]);
}

#[test]
fn a_failed_read_ends_in_a_reset() {
    let mut rig = Rig::new(SMALL);
    let wire = Wire::new(b"", 0);
    wire.borrow_mut().broken = true;
    let outcome = rig.serve(wire, false);
    rig.settle();
    assert_eq!(outcome.get(), Some(Ok(Ending::Reset)));
    rig.assert_closed(&[CloseReason::Io(IoError::Reset)]);
}

#[test]
fn a_full_engine_refuses_the_connection() {
    let mut rig = Rig::new(SMALL);
    let outcomes = [(); 3].map(|()| rig.serve(Wire::new(b"", 0), false));
    rig.settle();
    assert_eq!(outcomes.map(Cell::get), [None, None, Some(Err(Error::Full))]);
}
