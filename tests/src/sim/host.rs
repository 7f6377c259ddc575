//! One engine, with a driver and workers that take every liberty that their contracts allow.

use std::cell::RefMut;
use std::collections::VecDeque;

use millpond_core::cluster::{Command, Job};
use millpond_core::io::{Backlog, Done, Op, Port};
use millpond_core::pool::Block;
use millpond_core::{CloseReason, ConnId, Engine, Instant, IoError, Opened, Origin};

use super::app::App;
use super::model::Model;
use super::peer::Peer;
use super::trace;

pub struct Host<'m> {
    pub engine: Engine<'m, App, u32>,
    app: &'m App,
    /// Operations that were started, oldest first.
    started: Vec<Started<'m>>,
    /// Results that the engine has not been told.
    results: Vec<Done<'m>>,
    /// Receive blocks that were taken ahead of need.
    stock: Vec<Block<'m>>,
    queued_jobs: Vec<Job<'m, usize>>,
    finished_jobs: Vec<Job<'m, usize>>,
    inbox: VecDeque<Parcel>,
    /// Something has happened that would wake its thread.
    pub notified: bool,
    /// What the driver holds of its own, as TLS does. It need not go down while connections wait.
    charged: usize,
    scratch: Vec<u8>,
    tally: Vec<u32>,
}

pub enum Parcel {
    Command(Vec<u8>),
    Message(ConnId, u32),
}

struct Started<'m> {
    op: Op<'m>,
    peer: usize,
    /// Where each piece of a send's bytes was when it started, and what it held.
    lent: Vec<(*const u8, Vec<u8>)>,
}

impl<'m> Host<'m> {
    pub fn new(app: &'m App, engine: Engine<'m, App, u32>) -> Self {
        let capacity = app.0.borrow().plan.capacity;
        Self {
            engine,
            app,
            started: Vec::new(),
            results: Vec::new(),
            stock: Vec::new(),
            queued_jobs: Vec::new(),
            finished_jobs: Vec::new(),
            inbox: VecDeque::new(),
            notified: true,
            charged: 0,
            scratch: vec![0; capacity.scratch_len()],
            tally: vec![0; capacity.pages.count + capacity.records()],
        }
    }

    pub fn send(&mut self, parcel: Parcel) {
        self.inbox.push_back(parcel);
        self.notified = true;
    }

    /// Whether a real loop would run a turn now, and not sleep.
    pub fn is_awake(&self, now: Instant) -> bool {
        self.notified
            || !self.results.is_empty()
            || !self.finished_jobs.is_empty()
            || self.engine.next_deadline().is_some_and(|deadline| deadline <= now)
    }

    pub fn accept(&mut self) {
        let mut model = self.model();
        let roles = model.plan.roles;
        let role = model.choices.pick(roles);
        let Model { plan, choices, .. } = &mut *model;
        let format = plan.format(role, choices);
        let (peer, now) = (model.draw_peer(role, format), model.now);
        let opened = Opened { origin: Origin::Listener(model.peers.len()), ..Opened::default() };
        model.peers.push(peer);
        drop(model);
        self.engine.advance(now);
        if self.engine.open_with(&opened, format.framing).is_err() {
            self.model().peers.pop();
        }
        self.turn();
    }

    /// One turn of the loop, and an audit.
    pub fn turn(&mut self) {
        let now = self.model().now;
        self.notified = false;
        self.engine.advance(now);
        while !self.results.is_empty() && !self.model().delay() {
            let any = self.model().choices.below(self.results.len());
            let done = self.results.swap_remove(any);
            self.complete(done);
        }
        while let Some(job) = self.finished_jobs.pop() {
            trace!(self.model(), "{} job is back", job.conn());
            self.engine.finish_job(job);
        }
        self.deliver();
        self.restock();
        self.vary_charge();
        for count in 0.. {
            let Some(op) = self.engine.poll_op() else { break };
            assert!(count < 1000, "a turn does not end");
            self.start(op);
        }
        let out = self.blocks_out();
        self.engine.audit(out, &mut self.tally);
        self.queued_jobs.extend(std::iter::from_fn(|| self.engine.poll_job()));
    }

    fn vary_charge(&mut self) {
        let mut model = self.model();
        if !model.eager && !model.calm && model.choices.one_in(200) {
            let most = model.plan.capacity.pages.count * model.plan.capacity.pages.size;
            let charge = if model.choices.one_in(2) { 0 } else { model.choices.below(most) };
            drop(model);
            self.engine.charge(std::mem::replace(&mut self.charged, charge), charge);
        }
    }

    /// Lets the kernel finish operations, in the background.
    pub fn run_kernel(&mut self) {
        let before = self.model().events;
        self.bring_part();
        self.notified |= self.model().events != before;
        let mut at = 0;
        while at < self.started.len() {
            if self.can_finish(at) && !self.model().delay() {
                let done = self.finish(at, false);
                self.results.push(done);
            } else {
                at += 1;
            }
        }
    }

    /// Lets a worker run one of the jobs.
    pub fn run_worker(&mut self) {
        if self.queued_jobs.is_empty() {
            return;
        }
        let any = self.model().choices.below(self.queued_jobs.len());
        let mut job = self.queued_jobs.swap_remove(any);
        self.model().on_worker = true;
        job.run(self.app, &mut self.scratch, || self.app.0.borrow_mut().choices.one_in(8));
        self.model().on_worker = false;
        self.model().events += 1;
        self.finished_jobs.push(job);
    }

    /// Checks that nothing is left, and that every pool is full again.
    pub fn check_empty(&mut self) {
        self.stock.drain(..).for_each(|block| self.engine.put_block(block));
        let stats = self.engine.stats();
        let buffers = [stats.pages, stats.receive_blocks, stats.frame_buffers, stats.own_buffers];
        let tables =
            [stats.connections, stats.timers, stats.memberships, stats.jobs, stats.messages];
        let mut all = buffers.iter().chain(&tables);
        assert_eq!(stats.charged, self.charged, "a charge is left");
        assert!(all.all(|pool| pool.used == 0), "a pool is not full again: {stats:#?}");
        assert_eq!(stats.counters.opened, stats.counters.closed.iter().sum::<u64>());
        assert!(self.started.is_empty() && self.inbox.is_empty(), "work is left");
    }

    fn model(&self) -> RefMut<'m, Model> {
        self.app.0.borrow_mut()
    }

    fn deliver(&mut self) {
        while let Some(parcel) = self.inbox.front() {
            let taken = match parcel {
                Parcel::Command(bytes) => {
                    let (command, _) = Command::from_bytes(bytes).expect("it is a command");
                    self.engine.deliver(command).is_ok()
                }
                &Parcel::Message(conn, number) => self.engine.post(conn, number).is_ok(),
            };
            trace!(self.model(), "a parcel is taken: {taken}");
            if !taken {
                return;
            }
            self.model().events += 1;
            self.inbox.pop_front();
        }
    }

    fn restock(&mut self) {
        match self.model().choices.below(16) {
            1 => self.stock.extend(self.engine.take_block()),
            2 => self.stock.drain(..).for_each(|block| self.engine.put_block(block)),
            _ => {}
        }
    }

    fn start(&mut self, op: Op<'m>) {
        let conn = op.conn();
        let mut model = self.model();
        model.events += 1;
        let peer = model.index_of(conn);
        let socket = &mut model.peers[peer].socket;
        assert!(!socket.closed, "{conn} has an operation after its close");
        socket.outstanding += 1;
        let (mut lent, refusable) = (Vec::new(), !matches!(op, Op::Cancel(_) | Op::Close { .. }));
        match &op {
            Op::Send(_) | Op::ShutdownWrite(_) => {
                assert!(!socket.sending && !socket.output_ended, "{conn} cannot write now");
                socket.sending = true;
                lent.extend(self.engine.output(conn).map(|slice| (slice.as_ptr(), slice.to_vec())));
            }
            Op::Recv { into, .. } => assert!(into.as_ref().is_none_or(|into| !into.is_empty())),
            Op::Connect { target, .. } => assert_eq!(&target[..], b"far"),
            Op::Probe(_) => {}
            Op::Cancel(_) => socket.cancelled = true,
            &Op::Close { reset, .. } => model.on_close(peer, reset),
        }
        trace!(model, "{conn} starts {}", describe(&op));
        let refused = refusable && model.fault() && model.choices.one_in(8);
        let at_once = !model.choices.one_in(3);
        drop(model);
        self.started.push(Started { op, peer, lent });
        let at = self.started.len() - 1;
        if refused || (at_once && self.can_finish(at)) {
            let done = self.finish(at, refused);
            self.complete(done);
        }
    }

    fn can_finish(&self, at: usize) -> bool {
        let (Started { op, peer: index, .. }, model) = (&self.started[at], self.app.0.borrow());
        let (peer, earlier) = (&model.peers[*index], &self.started[..at]);
        let socket = &peer.socket;
        let failing = socket.cancelled || socket.reset;
        match op {
            Op::Recv { .. } => {
                let ahead =
                    |other: &Started| other.peer == *index && matches!(other.op, Op::Recv { .. });
                (failing || socket.read < socket.arrived || socket.input_ended)
                    && !earlier.iter().any(ahead)
            }
            Op::Send(_) => failing || socket.unacked < socket.window,
            Op::Connect { .. } => failing || !peer.stalls_sending,
            _ => true,
        }
    }

    /// Performs an operation that can finish, or fails one that is refused.
    fn finish(&mut self, at: usize, refused: bool) -> Done<'m> {
        let Started { op, peer: index, lent } = self.started.remove(at);
        let model = &mut *self.model();
        let (peer, choices) = (&mut model.peers[index], &mut model.choices);
        if refused {
            peer.excuse(&["io", "connect_failed"]);
        }
        let socket = &mut peer.socket;
        let (unread, room) = (socket.arrived - socket.read, socket.window - socket.unacked);
        let blocked = match op {
            Op::Recv { .. } => unread == 0 && !socket.input_ended,
            Op::Send(_) => room == 0,
            _ => false,
        };
        let result = match () {
            () if refused => Err(IoError::Other(12)),
            () if socket.reset => Err(IoError::Reset),
            // A cancellation races the operation, and may lose.
            () if socket.cancelled && (blocked || choices.one_in(2)) => Err(IoError::Cancelled),
            () => Ok(()),
        };
        match op {
            Op::Recv { conn, seq, into } => {
                let mut block = into;
                socket.filled += 1;
                if block.is_none() && result.is_ok() && !choices.one_in(16) {
                    block = self.stock.pop().or_else(|| self.engine.take_block());
                }
                let result = result.and_then(|()| {
                    let block = block.as_mut().ok_or(IoError::NoBuffer)?;
                    let limit = if choices.one_in(4) {
                        usize::MAX
                    } else {
                        self.engine.receive_limit(conn)
                    };
                    let count = choices.size(unread.min(1), unread.min(block.len()).min(limit));
                    block[..count].copy_from_slice(&socket.input[socket.read..][..count]);
                    socket.read += count;
                    Ok(count)
                });
                trace!(model, "{conn} receives #{seq}: {result:?}");
                Done::Recv { conn, seq, block, result }
            }
            Op::Send(conn) => {
                let mut slices = self.engine.output(conn);
                assert!(!lent.is_empty(), "a send has bytes");
                for (address, bytes) in lent {
                    let slice = slices.next().filter(|slice| slice.as_ptr() == address);
                    assert!(
                        slice.is_some_and(|slice| slice.starts_with(&bytes)),
                        "output moved or changed during a send"
                    );
                }
                let queued: usize = self.engine.output(conn).map(<[u8]>::len).sum();
                let result = result.map(|()| choices.size(1, room.min(queued)));
                let mut left = result.unwrap_or(0);
                socket.unacked += left;
                peer.unreported += left;
                trace!(model, "{conn} writes {result:?} of {queued}");
                for slice in self.engine.output(conn) {
                    let count = left.min(slice.len());
                    if count == 0 {
                        break;
                    }
                    model.on_written(index, &slice[..count]);
                    left -= count;
                }
                Done::Send { conn, result }
            }
            Op::Connect { conn, target } => {
                socket.connecting = result.is_err();
                Done::Connect { conn, target, result }
            }
            Op::ShutdownWrite(conn) => {
                socket.output_ended = result.is_ok();
                model.on_output_ended(index);
                Done::ShutdownWrite { conn, result }
            }
            Op::Probe(conn) => {
                Done::Probe { conn, backlog: Backlog { unacked: socket.unacked, unread } }
            }
            Op::Cancel(conn) => Done::Cancel(conn),
            Op::Close { conn, .. } => Done::Close(conn),
        }
    }

    fn complete(&mut self, done: Done<'m>) {
        let mut model = self.model();
        let index = model.index_of(done.conn());
        trace!(model, "{} completes {}", done.conn(), name(&done));
        model.events += 1;
        let socket = &mut model.peers[index].socket;
        socket.outstanding -= 1;
        socket.filled -= usize::from(matches!(done, Done::Recv { .. }));
        socket.sending &= !matches!(done, Done::Send { .. } | Done::ShutdownWrite { .. });
        drop(model);
        let (conn, stats) = (done.conn(), self.engine.stats());
        let is_evicted =
            |engine: &Engine<'_, _, _>| engine.close_reason(conn) == Some(CloseReason::Evicted);
        let was_evicted = is_evicted(&self.engine);
        self.engine.complete(done);
        let page = self.model().plan.capacity.pages.size;
        let is_tight = stats.pages.used + stats.charged.next_multiple_of(page) >= stats.heavy_limit;
        assert!(
            is_tight || was_evicted || !is_evicted(&self.engine),
            "{conn} was evicted below the heavy limit"
        );
    }

    /// Lets one of the receives act as a multishot one, which brings some bytes and goes on.
    fn bring_part(&mut self) {
        let mut model = self.model();
        let Model { peers, choices, .. } = &mut *model;
        let has_bytes = |peer: &Peer| peer.socket.read < peer.socket.arrived && !peer.socket.reset;
        let receive = self.started.iter().find(|started| {
            matches!(started.op, Op::Recv { into: None, .. }) && has_bytes(&peers[started.peer])
        });
        let Some(Started { op, peer, .. }) = receive.filter(|_| choices.one_in(2)) else { return };
        let Some(mut block) = self.engine.take_block() else { return };
        let (conn, socket) = (op.conn(), &mut peers[*peer].socket);
        let count = choices.size(1, (socket.arrived - socket.read).min(block.len()));
        block[..count].copy_from_slice(&socket.input[socket.read..][..count]);
        socket.read += count;
        model.events += 1;
        trace!(model, "{conn} receives a part: {count}");
        self.engine.advance(model.now);
        drop(model);
        self.engine.complete_part(conn, block, count);
    }

    /// How many blocks the driver and the workers have.
    fn blocks_out(&self) -> usize {
        let in_ops = self.started.iter().filter(|started| {
            matches!(started.op, Op::Recv { into: Some(_), .. } | Op::Connect { .. })
        });
        let in_results = self.results.iter().filter(|done| {
            matches!(done, Done::Recv { block: Some(_), .. } | Done::Connect { .. })
        });
        let jobs = self.queued_jobs.len() + self.finished_jobs.len();
        in_ops.count() + in_results.count() + self.stock.len() + jobs
    }
}

/// An operation, without the bytes of its block.
fn describe(op: &Op<'_>) -> String {
    match op {
        Op::Recv { seq, into, .. } => {
            format!("Recv #{seq} into {:?}", into.as_deref().map(<[u8]>::len))
        }
        Op::Connect { .. } => "Connect".into(),
        _ => format!("{op:?}"),
    }
}

fn name(done: &Done<'_>) -> String {
    format!("{done:?}").chars().take_while(char::is_ascii_alphabetic).collect()
}
