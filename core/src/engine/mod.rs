//! The connection state machine, and what a runtime needs to host it.
//!
//! A frame's way through it: `operations` gives received bytes to the connection, `hooks` runs the
//! frame loop over them, `dispatch` queues the replies, and `operations` asks the driver to write
//! them. `flow` applies the memory budget to each of those steps, and `waiters` serves those that
//! it held up. The other overload rules are in `eviction`, `timeouts` and the groups' `lag`.

mod audit;
mod capacity;
mod config;
mod deadlines;
mod dispatch;
mod eviction;
mod flow;
mod hooks;
mod input;
mod jobs;
mod messages;
mod operations;
mod outbox;
mod parts;
mod refusal;
mod scheduler;
mod shutdown;
mod static_storage;
mod stats;
mod storage;
mod tick;
mod timeouts;
mod timers;
mod waiters;

use core::fmt;
use core::time::Duration;

pub use capacity::{Blocks, Capacity};
pub use config::Config;
pub use messages::DeferredMessage;
pub use static_storage::StaticTable;
pub use stats::{Counters, Stats};
pub use storage::Storage;

use self::deadlines::{Side, Timeout};
use self::dispatch::{Caller, Dispatcher};
use self::eviction::{Evictor, Waiter};
use self::hooks::Hooks;
use self::messages::Messages;
use self::parts::Parts;
use self::refusal::Refusal;
use self::tick::Ticker;
use crate::cluster::{Command, Job};
pub use crate::conn::Connection as Slot;
use crate::conn::{Pending, Step};
use crate::features::{GROUPS, OUTBOUND, THREADS, TIMERS};
use crate::framing::Framing;
pub use crate::guard::Guard;
use crate::guard::guarded;
use crate::id::SlotId;
use crate::io::contract::{Done, Op, Port};
use crate::memory::{Arena, BufferKind, cut};
use crate::pool::Block;
use crate::wait::Wait;
use crate::{CloseReason, ConnId, Error, Handler, Instant, Opened};

/// Connections, their memory and their deadlines, for one thread. See [`io`](crate::io) for how
/// to drive it.
///
/// ```
/// use millpond_core::{Capacity, Config, Engine, Opened, handler_fn, static_storage};
/// use millpond_core::{framing::Lines, io::Op};
///
/// const CAPACITY: Capacity = Capacity::minimal(4, 256, 258);
/// let storage = static_storage!(CAPACITY, ()).expect("this line runs once");
/// let echo = &const { handler_fn(|conn, line| conn.send(line)) };
/// let mut engine = Engine::new(echo, Config::new(&Lines::LF), storage);
///
/// engine.open(&Opened::default())?;
/// assert!(matches!(engine.poll_op(), Some(Op::Recv { .. })));
/// # Ok::<(), millpond_core::Error>(())
/// ```
pub struct Engine<'m, H: Handler<M>, M = ()> {
    parts: Parts<'m>,
    hooks: Hooks<'m, H, M>,
    evictor: Evictor,
    ticker: Ticker,
    refusal: Refusal,
}

impl<'m, H: Handler<M>, M> Engine<'m, H, M> {
    /// An engine with no connections.
    ///
    /// # Panics
    /// If [`Capacity::check`] fails, the storage is shorter than its capacity says, the watermark
    /// is 0 or over 1 GiB, or there are jobs but no cluster, or a cluster but no outbox.
    // Inlined, it is built in place, where firmware would otherwise keep copies on its stack.
    #[inline(always)]
    pub fn new(handler: &'m H, config: Config<'m>, storage: Storage<'m, H::Session, M>) -> Self {
        let Storage { capacity, mut slots, mut sessions, records, mut messages, words } = storage;
        if let Err(fault) = capacity.check() {
            panic!("{}", fault);
        }
        assert!((1..=1 << 30).contains(&config.watermark), "the watermark is 1 byte to 1 GiB");
        assert!(capacity.jobs == 0 || config.cluster.is_some(), "jobs need a cluster");
        assert!(capacity.outbox || config.cluster.is_none(), "a cluster needs an outbox");
        assert!(TIMERS || config.tick.is_none(), "a tick needs the `timers` feature");

        let (arena, count) = (&mut Arena::new(words), capacity.connections);
        let parts = Parts::new(config, capacity, cut(&mut slots, count), records, arena);
        let messages = Messages::new(
            cut(&mut messages, capacity.messages),
            capacity.slots_for(capacity.messages),
            arena,
        );
        let scratch = arena.bytes(capacity.scratch_len(), capacity.alignment());
        let hooks = Hooks::new(handler, cut(&mut sessions, count), messages, scratch);
        Self {
            parts,
            hooks,
            evictor: Evictor::NEW,
            ticker: Ticker::new(config.tick),
            refusal: Refusal::None,
        }
    }

    /// Starts a turn of the loop at time `now`. Call it after each sleep, before anything else.
    pub fn advance(&mut self, now: Instant) {
        self.parts.now = self.parts.now.max(now);
        self.parts.conns.start_turn();
        self.parts.scheduler.start_turn();
        if TIMERS {
            self.ticker.start(self.parts.now);
        }
        if self.refusal.is_due(self.parts.pages.free()) {
            self.refusal = Refusal::None;
        }
    }

    /// Takes on an accepted connection, and runs its open hook.
    ///
    /// # Errors
    /// [`Error::Full`] if there is no free slot, and [`Error::Closed`] after
    /// [`shut_down`](Self::shut_down). No hook runs then.
    pub fn open(&mut self, opened: &Opened) -> Result<ConnId, Error> {
        self.open_with(opened, self.parts.config.framing)
    }

    /// Like [`open`](Self::open), with another framing.
    pub fn open_with(
        &mut self,
        opened: &Opened,
        framing: &'m dyn Framing,
    ) -> Result<ConnId, Error> {
        // In a cluster, a client may have been on its way to this engine when the stop began.
        let Parts { shutdown, conns, .. } = &self.parts;
        if shutdown.is_closing() || (shutdown.is_settling() && conns.cluster().is_none()) {
            return Err(Error::Closed);
        }
        let slot = self.parts.conns.open(framing).ok_or(Error::Full)?;
        self.parts.counters.record(|counters| counters.opened += 1);
        self.parts.conns.schedule_run(slot);
        self.hooks.open(&mut self.parts, slot, opened);
        Ok(self.parts.conns.id(slot))
    }

    /// The next operation to start. Hooks may run. Call it until it returns `None`, which it
    /// does even if every operation completes at once: each connection's turn is bounded.
    #[inline]
    pub fn poll_op(&mut self) -> Option<Op<'m>> {
        loop {
            if self.parts.conns.first_ready().is_none() {
                self.find_work();
            }
            let slot = self.parts.conns.first_ready()?;
            self.refusal.note_event();
            self.catch_up(slot);
            let step =
                self.parts.conns[slot].next_step(self.parts.conns.turn(), &self.parts.buffers);
            if let Step::Close { .. } = step {
                self.hooks.close(&mut self.parts, slot);
            }
            if let Some(op) = operations::start(&mut self.parts, slot, step) {
                return Some(op);
            }
            timeouts::update(&mut self.parts, slot);
            let conns = &mut self.parts.conns;
            if step == Step::NextTurn { conns.defer(slot) } else { conns.unschedule(slot) }
        }
    }

    /// When the next turn is due even if nothing happens. It may be now.
    pub fn next_deadline(&self) -> Option<Instant> {
        let Parts { conns, scheduler, outbox, deadlines, timers, lags, shutdown, now, .. } =
            &self.parts;
        let fans_out = scheduler.len(Wait::FanOut) > 0 && !outbox.is_long();
        let has_work = conns.any_scheduled() || fans_out || waiters::any_can_go_on(&self.parts);
        if has_work || self.refusal.is_due(self.parts.pages.free()) {
            return Some(*now);
        }
        let deadlines = [
            deadlines.next_deadline(),
            self.evictor.next_deadline(self.waiter()),
            shutdown.next_deadline(self.refusal != Refusal::None, conns),
            if TIMERS {
                timers.next_deadline().min(self.ticker.next_deadline())
            } else {
                Instant::NEVER
            },
            if GROUPS { lags.next_deadline() } else { Instant::NEVER },
        ];
        Some(deadlines.iter().fold(Instant::NEVER, |next, &due| next.min(due)).max(*now))
            .filter(|&next| next != Instant::NEVER)
    }

    /// Stops taking input. Each connection finishes the frames that it has, sends its replies and
    /// closes; any that is left after `grace` is reset. Drive on until [`is_empty`](Self::is_empty).
    /// A second call can shorten the grace.
    ///
    /// Connections first stay open for what the last frames send them, for up to half of the grace.
    /// In a [cluster](crate::cluster) that covers every engine, and each must be told to shut down.
    pub fn shut_down(&mut self, grace: Duration) {
        let Parts { conns, shutdown, deadlines, config, now, .. } = &mut self.parts;
        shutdown.begin(*now, grace, conns);
        deadlines.set_timeout(Timeout::Linger, config.linger.min(timeouts::LINGER_WHEN_STOPPING));
        self.ticker = Ticker::new(None);
    }

    /// Whether every slot is free.
    pub fn is_empty(&self) -> bool {
        self.parts.conns.usage().used == 0
    }

    /// Whether it has [shut down](Self::shut_down), and has nothing left to do or to pass on.
    pub fn is_finished(&self) -> bool {
        self.parts.shutdown.is_closing() && self.is_empty() && self.parts.outbox.is_empty()
    }

    /// Why a connection is closing, from when its hooks stop until its close is completed.
    pub fn close_reason(&self, conn: ConnId) -> Option<CloseReason> {
        let conn = &self.parts.conns[self.parts.conns.find(conn)?];
        (!conn.is_live()).then(|| conn.reason())
    }

    /// A snapshot of the counters and pools.
    #[inline]
    pub fn stats(&self) -> Stats {
        let Parts { conns, pages, buffers, budget, scheduler, timers, members, counters, .. } =
            &self.parts;
        let [all, input, output] = pages.byte_usage();
        Stats {
            counters: counters.totals(),
            connections: conns.usage(),
            pages: all,
            input,
            output,
            charged: budget.charged(),
            heavy_limit: budget.heavy_limit(pages),
            receive_blocks: buffers.usage(BufferKind::Receive),
            frame_buffers: buffers.usage(BufferKind::Frame),
            own_buffers: buffers.usage(BufferKind::Own),
            timers: timers.usage(),
            memberships: members.usage(),
            jobs: buffers.usage(BufferKind::Job),
            waiting_for_memory: scheduler.len(Wait::LightMemory) + scheduler.len(Wait::HeavyMemory),
            waiting_for_job: scheduler.len(Wait::Job),
            messages: self.hooks.messages().usage(),
        }
    }

    /// The most that a receive should bring, if it was issued without a block. It is less than a
    /// block once memory is filling. A driver may ignore it, at a cost in memory.
    #[inline]
    pub fn receive_limit(&self, conn: ConnId) -> usize {
        operations::receive_limit(&self.parts, SlotId::new(conn.slot()))
    }

    /// Reports `count` bytes, at least one, from a multishot receive that goes on. It was issued
    /// without a block, and still needs its [`Done::Recv`], which should come once it has brought
    /// about the [limit](Self::receive_limit). Hooks may run.
    ///
    /// Says whether it may go on. If not, the driver should turn it into a single-shot receive.
    ///
    /// # Panics
    /// If the connection has no receive outstanding.
    #[inline]
    pub fn complete_part(&mut self, conn: ConnId, block: Block<'m>, count: usize) -> bool {
        let slot = self.slot_with_op(conn);
        let wanted = operations::on_part(&mut self.parts, slot, block, count);
        self.hooks.run(&mut self.parts, slot);
        wanted
    }

    /// Counts memory that the driver holds for a connection, such as ciphertext, against the
    /// budget. It has gone from `before` bytes to `after`.
    pub fn charge(&mut self, before: usize, after: usize) {
        self.parts.budget.charge(before, after);
    }

    /// Runs the message hook, now or when the connection's job is back. A message for a
    /// connection that has closed is dropped.
    ///
    /// # Errors
    /// The message comes back if it can neither run nor wait. Offer it again in each turn, ahead
    /// of any later message.
    pub fn post(&mut self, conn: ConnId, message: M) -> Result<(), M> {
        self.refusal.note_event();
        if let Some(slot) = self.parts.conns.find(conn) {
            self.catch_up(slot);
        }
        let Some(slot) = self.parts.conns.find_live(conn) else {
            guarded(self.parts.config.guard, || drop(message));
            return Ok(());
        };
        let for_memory = !self.parts.conns[slot].defers_messages();
        self.hooks.post(&mut self.parts, slot, message).inspect_err(|_| {
            let free = self.parts.pages.free();
            self.refusal = if for_memory { Refusal::ForMemory(free) } else { Refusal::Other };
        })
    }

    /// Carries out a command from another thread. One for a connection that has closed is
    /// dropped. A close waits for the messages that were posted before it.
    ///
    /// # Errors
    /// [`Error::Full`] if there is no memory for it now, or this turn has had its share of
    /// broadcasts. Offer it again in each turn, ahead of any later command.
    pub fn deliver(&mut self, command: Command<'_>) -> Result<(), Error> {
        self.refusal.note_event();
        let Parts { conns, scheduler, .. } = &mut self.parts;
        if let Command::Close(conn) = command
            && let Some(slot) =
                conns.find(conn).filter(|&slot| conns[slot].pending().has(Pending::Message))
        {
            conns[slot].pending_mut().insert(Pending::Close);
            return Ok(());
        } else if matches!(command, Command::Broadcast(_)) && !scheduler.has_fan_out_left() {
            self.refusal = Refusal::Due { for_memory: false };
            return Err(Error::Full);
        }
        let mut dispatcher = Dispatcher::new(&mut self.parts, None, Caller::Remote);
        dispatcher
            .execute_accepted(command, self.hooks.scratch())
            .inspect_err(|_| self.refusal = Refusal::ForMemory(self.parts.pages.free()))
    }

    /// The first bytes of the [commands](Command::from_bytes) for other engines: none, or at least
    /// one whole command, and perhaps a part of another at the end. Call it after
    /// [`poll_op`](Self::poll_op).
    pub fn outbox(&mut self) -> &[u8] {
        if self.parts.outbox.is_empty() {
            &[]
        } else {
            self.parts.outbox.peek(&self.parts.pages, self.hooks.scratch())
        }
    }

    /// Drops the first `count` bytes of the [outbox](Self::outbox), which have been passed on.
    /// That may let connections go on, so call [`poll_op`](Self::poll_op) again before sleeping, or
    /// heed [`next_deadline`](Self::next_deadline).
    pub fn consume_outbox(&mut self, count: usize) {
        self.parts.outbox.consume(count, &mut self.parts.pages);
        self.refusal.note_event();
        // The freed pages may be what the first in a queue waits for.
        let Parts { conns, scheduler, .. } = &mut self.parts;
        if let Some(slot) = scheduler.front(Wait::LightMemory).filter(|_| count > 0) {
            conns.schedule(slot);
        }
    }

    /// The next job for a worker. Call it after [`poll_op`](Self::poll_op), until it returns
    /// `None`. Connections get jobs in the order in which they came to need one.
    pub fn poll_job(&mut self) -> Option<Job<'m, H::Session>> {
        loop {
            let slot = self.parts.scheduler.front(Wait::Job)?;
            self.catch_up(slot);
            if self.parts.scheduler.front(Wait::Job) == Some(slot) {
                return jobs::start(&mut self.parts, slot, self.hooks.session(slot));
            }
        }
    }

    /// Takes a job back. Hooks may run.
    ///
    /// # Panics
    /// If the job is another engine's.
    pub fn finish_job(&mut self, job: Job<'m, H::Session>) {
        let slot = self.slot_with_op(job.conn());
        *self.hooks.session(slot) = Some(jobs::finish(&mut self.parts, slot, job));
        self.hooks.run(&mut self.parts, slot);
    }

    /// For tests of a driver: panics unless all memory is accounted for, no connection is
    /// forgotten, and none waits for memory without cause. Call it when
    /// [`poll_op`](Self::poll_op) has returned `None`.
    ///
    /// `lent` is how many blocks the driver and the workers have. `tally` is working memory, with
    /// a word for each page and each [record](Capacity::records).
    pub fn audit(&self, lent: usize, tally: &mut [u32]) {
        audit::audit(&self.parts, lent, tally);
    }

    /// Looks for connections that time or freed memory has made ready. This comes after the
    /// turn's completions, so that no peer is timed out with progress that we have yet to look at.
    fn find_work(&mut self) {
        if !self.parts.scheduler.is_empty() {
            waiters::serve(&mut self.hooks, &mut self.parts);
        }
        let Parts { conns, deadlines, timers, lags, members, now, .. } = &mut self.parts;
        if TIMERS {
            timers.expire(*now, |slot| {
                conns[slot].pending_mut().insert(Pending::Timer);
                conns.schedule_run(slot);
            });
        }
        if GROUPS && lags.next_deadline() <= *now {
            lags.check(*now, members, conns);
        }
        timeouts::expire(conns, deadlines, *now);
        if let Some(waiter) = self.waiter() {
            self.evictor.search(waiter, &mut self.parts);
        }
        if TIMERS && self.ticker.take_due(self.parts.now) {
            self.hooks.tick(&mut self.parts);
        }
        if !self.parts.shutdown.is_running() {
            go_on_stopping(&mut self.parts, self.refusal != Refusal::None);
        }
    }

    /// Runs the hooks that a connection is owed.
    #[inline]
    fn catch_up(&mut self, slot: SlotId) {
        while self.parts.conns[slot].pending().has(Pending::Run) {
            self.hooks.run(&mut self.parts, slot);
        }
    }

    #[inline]
    fn waiter(&self) -> Option<Waiter> {
        Waiter::most_urgent(&self.parts, self.refusal.is_for_memory())
    }

    /// The slot of a connection whose operation has finished.
    #[inline]
    fn slot_with_op(&mut self, conn: ConnId) -> SlotId {
        self.refusal.note_event();
        self.parts.conns.find(conn).expect("the connection has no operation outstanding")
    }
}

impl<'m, H: Handler<M>, M> Port<'m> for Engine<'m, H, M> {
    #[inline]
    fn take_block(&mut self) -> Option<Block<'m>> {
        self.parts.buffers.take_receive_block(usize::MAX)
    }

    fn put_block(&mut self, block: Block<'m>) {
        let buffer = self.parts.buffers.restore(block, 0);
        self.parts.buffers.release(buffer);
    }

    #[inline]
    fn output(&self, conn: ConnId) -> impl Iterator<Item = &[u8]> {
        let Parts { conns, pages, buffers, .. } = &self.parts;
        conns[SlotId::new(conn.slot())].sender().queue().slices(pages, buffers)
    }

    #[inline]
    fn complete(&mut self, done: Done<'m>) {
        let slot = self.slot_with_op(done.conn());
        let parts = &mut self.parts;
        match done {
            Done::Recv { seq, block, result, .. } => {
                operations::on_recv(parts, slot, (seq, block), result)
            }
            Done::Send { result, .. } => operations::on_sent(parts, slot, result),
            Done::Connect { target, result, .. } if OUTBOUND => {
                operations::on_connect(parts, slot, target, result)
            }
            Done::Connect { .. } => panic!("no connect is outstanding"),
            Done::ShutdownWrite { result, .. } => {
                operations::on_shutdown_write(parts, slot, result)
            }
            Done::Probe { backlog, .. } => {
                operations::on_probe(parts, slot, backlog);
                self.evictor.on_probe(slot, self.waiter(), &mut self.parts);
            }
            Done::Cancel(_) => parts.conns[slot].on_cancel(),
            Done::Close(_) => {
                timeouts::update(parts, slot);
                return parts.conns.free(slot);
            }
        }
        self.hooks.run(&mut self.parts, slot);
    }
}

/// Takes the stop as far as it can go. `delivering` is whether other threads' commands still wait.
#[cold]
fn go_on_stopping(parts: &mut Parts<'_>, delivering: bool) {
    let has_frames = parts.conns.first_ready().is_some()
        || parts.scheduler.len(Wait::Job) + parts.scheduler.len(Wait::FanOut) > 0
        || parts.buffers.usage(BufferKind::Job).used > 0;
    let Parts { conns, shutdown, outbox, pages, budget, deadlines, now, .. } = parts;
    if !has_frames {
        let is_alone = !THREADS || conns.cluster().is_none();
        shutdown.settle(|| is_alone || outbox.push(&Command::Settled, pages, budget).is_ok());
    }
    shutdown.advance(*now, delivering, conns, |slot| deadlines.kind(slot, Side::Write).is_some());
}

/// A line for each connection.
impl<H: Handler<M>, M> fmt::Debug for Engine<'_, H, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Parts { conns, scheduler, pages, .. } = &self.parts;
        write!(f, "Engine with pages {:?}", pages.usage())?;
        conns.slots().filter(|&slot| conns.find(conns.id(slot)).is_some()).try_for_each(|slot| {
            write!(
                f,
                "\n    {} waits for {:?}: {:?}",
                conns.id(slot),
                scheduler.wait_of(slot),
                conns[slot]
            )
        })
    }
}
