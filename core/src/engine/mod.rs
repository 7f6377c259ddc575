//! The connection state machine, and what a runtime needs to host it.
//!
//! A frame's way through it: `input` puts received bytes in order, `hooks` hands frames to the
//! handler, `sending` queues the replies in `output`, and `lifecycle` asks the driver to write them.

mod audit;
mod broadcast;
mod buffers;
mod capacity;
mod clocks;
mod cluster;
mod config;
mod forwarding;
mod groups;
mod hooks;
mod input;
mod jobs;
mod letters;
mod lifecycle;
mod mail;
mod outbound;
mod output;
mod sending;
mod slot;
mod state;
mod stats;
mod storage;
mod timers;

use core::time::Duration;

pub use broadcast::Broadcast;
pub use capacity::{Blocks, Capacity};
pub use cluster::{Census, Cluster, Status};
pub use config::{Config, Guard};
pub use jobs::Job;
pub(crate) use jobs::Replies;
pub use letters::Letter;
pub use mail::Mail;
pub(crate) use sending::encode;
pub use slot::Slot;
pub(crate) use state::Core;
pub use stats::{Counters, Stats};
pub use storage::Storage;

use self::buffers::{Buffers, RECEIVE};
use self::letters::Letters;
use self::lifecycle::{Next, finish};
use self::slot::{Step, Wait};
use self::storage::{Cutter, cut};
use crate::features::{IfThreads, IfTimers, Part, THREADS, TIMERS};
use crate::framing::Framing;
use crate::io::{Done, Op, Port};
use crate::pool::{Block, Pool, Ref};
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
    core: Core<'m>,
    handler: &'m H,
    sessions: &'m mut [Option<H::Session>],
    letters: IfThreads<Letters<'m, M>>,
    /// The connection whose message came back because it was busy and no letter was free.
    refused: IfThreads<Option<ConnId>>,
    scratch: &'m mut [u8],
    /// Unset until the first turn.
    next_tick: IfTimers<Option<Instant>>,
    grace_ended: bool,
}

impl<'m, H: Handler<M>, M> Engine<'m, H, M> {
    /// An engine with no connections.
    ///
    /// # Panics
    /// If [`Capacity::check`] fails, the storage is shorter than its capacity says, the watermark
    /// is 0 or over 1 GiB, or there are jobs but no cluster.
    pub fn new(handler: &'m H, config: Config<'m>, storage: Storage<'m, H::Session, M>) -> Self {
        let Storage { capacity, mut slots, mut sessions, records, mut letters, words } = storage;
        if let Err(fault) = capacity.check() {
            panic!("{}", fault);
        }
        assert!((1..=1 << 30).contains(&config.watermark), "the watermark is 1 byte to 1 GiB");
        assert!(capacity.jobs == 0 || config.cluster.is_some(), "jobs need a cluster");
        assert!(THREADS || config.cluster.is_none(), "a cluster needs the `threads` feature");
        assert!(TIMERS || config.tick.is_none(), "a tick needs the `timers` feature");

        let mut words = Cutter(words);
        let (blocks, segments) =
            (words.table(capacity.output.count), words.table(capacity.segments));
        let letters = Part::with(|| {
            let lists = words.zeroed(capacity.per_connection(capacity.messages));
            Letters::new(cut(&mut letters, capacity.messages), lists)
        });
        let timers = Part::with(|| timers::Timers::new(&capacity, &mut words));
        let groups = Part::with(|| groups::Groups::new(&capacity, config.seed, &mut words));
        let bytes = &mut words.bytes(capacity.alignment());
        let output = cut(bytes, capacity.output.size * capacity.output.count);
        let core = Core {
            config,
            capacity,
            frame_blocks: capacity.frame_blocks(),
            now: Instant::ZERO,
            turn: 0,
            slots: Pool::new(cut(&mut slots, capacity.connections)),
            live: 0,
            output: output::Output::new(&capacity, output, blocks, segments),
            buffers: Buffers::new(&capacity, bytes, records),
            forwarding: Part::with(Default::default),
            outbox: Part::with(|| mail::Mailbag::new(cut(bytes, capacity.outbox))),
            clocks: Default::default(),
            timers,
            groups,
            counters: Part::with(Default::default),
            schedule: Default::default(),
            stop_by: None,
            holding_open: false,
        };
        Self {
            core,
            handler,
            sessions: cut(&mut sessions, capacity.connections),
            letters,
            scratch: cut(bytes, capacity.scratch_len()),
            refused: Part::new(None),
            next_tick: Part::new(None),
            grace_ended: false,
        }
    }

    /// Starts a turn of the loop at time `now`. Call it after each sleep, before anything else.
    pub fn advance(&mut self, now: Instant) {
        self.core.start_turn(now);
        if let (None, Some(period)) = (*self.next_tick, self.core.config.tick) {
            self.next_tick.set(Some(now + period));
        }
    }

    /// Takes on an accepted connection, and runs its open hook.
    ///
    /// # Errors
    /// [`Error::Full`] if there is no free slot, and [`Error::Closed`] after
    /// [`shut_down`](Self::shut_down). No hook runs then.
    pub fn open(&mut self, opened: &Opened) -> Result<ConnId, Error> {
        self.open_with(opened, self.core.config.framing)
    }

    /// Like [`open`](Self::open), with another framing.
    pub fn open_with(
        &mut self,
        opened: &Opened,
        framing: &'m dyn Framing,
    ) -> Result<ConnId, Error> {
        if self.core.stop_by.is_some() {
            return Err(Error::Closed);
        }
        let at = self.core.admit(framing).ok_or(Error::Full)?;
        self.run_open(at, opened);
        Ok(self.core.id(at))
    }

    /// The next operation to start. Hooks may run. Call it until it returns `None`, which it
    /// does even if every operation completes at once: each connection's turn is bounded.
    #[inline]
    pub fn poll_op(&mut self) -> Option<Op<'m>> {
        loop {
            let at = match self.core.schedule.ready.front() {
                Some(at) => at,
                None => {
                    self.find_work();
                    self.core.schedule.ready.front()?
                }
            };
            while self.core.slots[at].dirty {
                self.drive(at);
            }
            match self.core.next(at) {
                Next::Op(op) => return Some(op),
                next @ (Next::Rest | Next::Later) => {
                    self.core.update_read_clock(at);
                    self.core.retire(at, matches!(next, Next::Later));
                }
                Next::Finish { reset } => {
                    self.run_close(at);
                    self.core.retire(at, false);
                    return Some(Op::Close { conn: self.core.id(at), reset });
                }
            }
        }
    }

    /// When the next turn is due even if nothing happens. It may be now.
    pub fn next_deadline(&self) -> Option<Instant> {
        let (core, schedule) = (&self.core, &self.core.schedule);
        let ready = !schedule.later.is_empty() || !schedule.ready.is_empty();
        if schedule.again || ready || self.refused.is_some_and(|conn| !self.would_refuse(conn)) {
            return Some(core.now);
        }
        let optional = [*self.next_tick, core.stop_by.filter(|_| !self.grace_ended)];
        let timer = core.timers.present().map_or(Instant::NEVER, |timers| timers.next_deadline());
        let always = [core.next_clock(), timer, core.next_lag_check()];
        optional.into_iter().flatten().chain(always).min().filter(|&next| next != Instant::NEVER)
    }

    /// An optional step before [`shut_down`](Self::shut_down). Each connection finishes the frames
    /// that it has but stays open, for whatever other connections' last frames send to it.
    pub fn stop_input(&mut self) {
        self.core.stop_input();
    }

    /// Stops taking input. Each connection finishes the frames that it has, sends its replies and
    /// closes; any that is left after `grace` is reset. Drive on until [`is_empty`](Self::is_empty).
    pub fn shut_down(&mut self, grace: Duration) {
        self.core.shut_down(grace);
        self.core.config.tick = None;
        self.next_tick.set(None);
    }

    /// Whether every slot is free.
    pub fn is_empty(&self) -> bool {
        self.core.slots.usage().used == 0
    }

    /// Why a connection is closing, from when its hooks stop until its close is completed.
    pub fn close_reason(&self, conn: ConnId) -> Option<CloseReason> {
        let slot = &self.core.slots[self.core.find(conn)?];
        (!slot.phase.is_live()).then_some(slot.reason())
    }

    /// A snapshot of the counters and pools.
    #[inline]
    pub fn stats(&self) -> Stats {
        self.core.stats(self.letters.present().map(Letters::usage).unwrap_or_default())
    }

    /// The next job for a worker. Call it after [`poll_op`](Self::poll_op), until it returns
    /// `None`. Connections get jobs in the order in which they came to need one.
    #[doc(hidden)]
    pub fn poll_job(&mut self) -> Option<Job<'m, H::Session>> {
        let (at, work) = self.core.start_job()?;
        Some(Job { session: self.sessions[at].take().expect("no other job is out"), work })
    }

    /// Takes a job back. Hooks may run.
    #[doc(hidden)]
    pub fn finish_job(&mut self, job: Job<'m, H::Session>) {
        let at = self.core.find(job.conn()).expect("the job belongs to another engine");
        self.sessions[at] = Some(job.session);
        self.core.on_job_back(at, job.work);
        self.drive(at);
    }

    /// [Mail](Mail::from_bytes) for the server's other engines: a broadcast for each of them,
    /// the rest for its [addressee's](Mail::addressee). More is appended until it is cleared.
    #[doc(hidden)]
    pub fn outbox(&self) -> &[u8] {
        self.core.outbox.present().map_or(&[], mail::Mailbag::content)
    }

    /// Empties the outbox, once all of it has been passed on.
    #[doc(hidden)]
    pub fn clear_outbox(&mut self) {
        self.core.outbox.update(mail::Mailbag::clear);
        self.core.schedule.again |= !self.core.schedule.waiting(Wait::Output).is_empty();
    }

    /// Carries out mail from another thread. Mail for a connection that has closed is dropped.
    /// A close waits for the messages that were posted before it.
    ///
    /// # Errors
    /// [`Error::Full`] if there is no memory for it now. Offer it again in each turn, ahead of any
    /// later mail.
    #[doc(hidden)]
    pub fn deliver(&mut self, mail: Mail<'_>) -> Result<(), Error> {
        if let Mail::Close(conn) = mail
            && let Some(at) = self.core.find(conn).filter(|&at| *self.core.slots[at].owes_message)
        {
            self.core.slots[at].owes_close.set(true);
            self.core.schedule.mail_waits = false;
            return Ok(());
        }
        let result = self.core.receive_mail(mail, self.scratch);
        self.core.schedule.mail_waits = result.is_err();
        result
    }

    /// Runs the message hook, now or when the connection's job is back. A message for a
    /// connection that has closed is dropped.
    ///
    /// # Errors
    /// The message comes back if it can neither run nor wait. Offer it again in each turn, ahead
    /// of any later message.
    pub fn post(&mut self, conn: ConnId, message: M) -> Result<(), M> {
        self.core.schedule.mail_waits = false;
        self.refused.set(None);
        let Some(at) = self.core.find_live(conn) else {
            config::guarded(self.core.config.guard, || drop(message));
            return Ok(());
        };
        if self.core.slots[at].dirty {
            self.drive(at);
            return self.post(conn, message);
        }
        let must_wait = self.core.slots[at].defers_messages();
        if must_wait || !self.core.has_output_room() {
            let queued = if THREADS { self.letters.push(at, message) } else { Err(message) };
            self.core.schedule.mail_waits = queued.is_err() && !must_wait;
            self.refused.set((queued.is_err() && must_wait).then_some(conn));
            queued?;
            self.core.slots[at].owes_message.set(true);
        } else {
            self.run_message(at, message);
        }
        self.core.touch(at);
        Ok(())
    }

    /// Whether a message for `conn` could neither run nor wait, whatever the memory for output.
    fn would_refuse(&self, conn: ConnId) -> bool {
        let letters = self.letters.present().map(Letters::usage).unwrap_or_default();
        letters.used == letters.capacity
            && self.core.find_live(conn).is_some_and(|at| self.core.slots[at].defers_messages())
    }

    /// Looks for connections that time or freed memory has made ready. This comes after the
    /// turn's completions, so that no peer is judged on progress that we have yet to look at.
    fn find_work(&mut self) {
        while let Some(at) = self.core.schedule.waiting(Wait::Output).front()
            && self.core.has_output_room()
            && self.core.has_outbox_room()
            && self.core.output.free_blocks() >= self.core.schedule.blocks_wanted
        {
            self.core.set_wait(at, None);
            self.core.schedule.granted = Ref::to(at);
            self.drive(at);
            self.core.schedule.granted = Ref::NONE;
            if self.core.slots[at].wait == Some(Wait::Output) {
                break;
            }
        }
        #[allow(clippy::reversed_empty_ranges, reason = "there may be only one size of ring")]
        for class in 1..RECEIVE {
            while let Some(at) = self.core.schedule.waiting(Wait::Ring(class)).front()
                && self.core.buffers.has_free(class)
            {
                self.drive(at);
            }
        }
        self.core.release_senders();
        if TIMERS {
            self.core.fire_timers();
        }
        self.core.check_lag();
        self.core.check_clocks();

        let now = self.core.now;
        if let (Some(due), Some(period)) =
            (self.next_tick.filter(|&due| due <= now), self.core.config.tick)
        {
            // Ticks stay on their grid: one that is missed is skipped, not made up for.
            let period = (Instant::ZERO + period).as_micros().max(100);
            let late = (now.as_micros() - due.as_micros()) % period;
            self.next_tick.set(Some(now + Duration::from_micros(period - late)));
            self.run_tick();
        }
        if !self.grace_ended && self.core.stop_by.is_some_and(|stop_by| stop_by <= now) {
            self.grace_ended = true;
            self.core.end_grace();
        }
    }
}

impl<'m, H: Handler<M>, M> Port<'m> for Engine<'m, H, M> {
    #[inline]
    fn take_block(&mut self) -> Option<Block<'m>> {
        self.core.take_block()
    }

    fn put_block(&mut self, block: Block<'m>) {
        self.core.put_block(block);
    }

    #[inline]
    fn output(&self, conn: ConnId) -> impl Iterator<Item = &[u8]> {
        self.core.output.slices(&self.core.slots[conn.slot()].queue, &self.core.buffers)
    }

    #[inline]
    fn complete(&mut self, done: Done<'m>) {
        let at = self.core.find(done.conn()).expect("the connection has no operation outstanding");
        match done {
            Done::Recv { seq, block, result, .. } => self.core.on_recv(at, seq, block, result),
            Done::Send { result, .. } => self.core.on_sent(at, result),
            Done::Connect { target, result, .. } => self.core.on_connect(at, target, result),
            Done::ShutdownWrite { result, .. } => self.core.on_shutdown_write(at, result),
            Done::Probe { backlog, .. } => self.core.on_probe(at, backlog),
            Done::Cancel(_) => finish(&mut self.core.slots[at].cancel, Step::Done),
            Done::Close(_) => return self.core.on_closed(at),
        }
        self.drive(at);
    }
}
