//! How clients, commands and messages reach an I/O thread from other threads.
//!
//! Senders append to its inbox under a lock. The thread swaps the whole batch for an empty one, so
//! a batch costs one lock and at most one wake-up.
//!
//! A sender that can wait does so once a batch is long. One that cannot may go on, up to a share of
//! the memory budget, as long as it does not pile up a long batch for one recipient.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};

use millpond_core::cluster::Command;
use millpond_core::{Capacity, Engine, Error, Handler};

use super::Shared;
use super::acceptor::Client;
use crate::sync::lock;

/// A batch is long at this many bytes or this many messages.
const LONG_BYTES: usize = 1024 * 1024;
const LONG_MESSAGES: usize = 1024;
/// Recipients are told apart by this many counters.
const RECIPIENT_BUCKETS: usize = 1024;

pub(super) struct Inbox<M> {
    queue: Mutex<Queue<M>>,
    clients: Mutex<Option<Vec<Client>>>,
}

pub(super) struct Queue<M> {
    batch: Batch<M>,
    max_messages: usize,
    /// The bytes for each recipient that came after the batch was long.
    excess: Vec<usize>,
    /// Messages that the thread has taken and not run. They count against the limit, so that the
    /// engine can always keep one for a connection that is on a worker, and no command waits behind it.
    unread: usize,
    /// Those of them that the engine keeps.
    deferred: usize,
    /// A sender found it full, and wants to be woken.
    overflowed: bool,
    closed: bool,
}

struct Batch<M> {
    commands: Vec<u8>,
    /// One for each [`Command::Message`].
    messages: VecDeque<M>,
}

/// Whether a sender would wait for room, and so loses nothing by being refused early.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sender {
    Waits,
    CannotWait,
}

/// An I/O thread's end of the exchange of commands.
pub(super) struct Exchange<'s, M> {
    shared: &'s Shared<M>,
    lane: usize,
    taken: Batch<M>,
    delivered: usize,
    /// The counts of messages that the inbox was last told.
    reported: (usize, usize),
    /// How much of the engine's outbox each thread has been offered.
    passed: Vec<usize>,
}

/// The most bytes in one batch.
pub(super) fn max_bytes(capacity: &Capacity) -> usize {
    (capacity.buffer_bytes() / 8).max(LONG_BYTES + Command::HEADER + capacity.max_frame)
}

impl<M> Inbox<M> {
    pub fn new(capacity: &Capacity) -> Self {
        let queue = Queue {
            batch: Batch::new(capacity),
            max_messages: Batch::<M>::max_messages(capacity),
            excess: Vec::with_capacity(RECIPIENT_BUCKETS),
            unread: 0,
            deferred: 0,
            overflowed: false,
            closed: false,
        };
        Self {
            queue: Mutex::new(queue),
            clients: Mutex::new(Some(Vec::with_capacity(capacity.connections))),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Queue<M>> {
        lock(&self.queue)
    }

    /// Hands over a client for which a slot is claimed. It is reset if the thread has ended.
    pub fn deal(&self, client: Client) {
        match &mut *lock(&self.clients) {
            Some(clients) => clients.push(client),
            None => client.reset(),
        }
    }

    /// Swaps the clients that were dealt for `empty`.
    pub fn take_clients(&self, empty: &mut Vec<Client>) {
        if let Some(clients) = &mut *lock(&self.clients) {
            std::mem::swap(clients, empty);
        }
    }

    pub fn close(&self) {
        lock(&self.clients).take().into_iter().flatten().for_each(Client::reset);
        let mut queue = self.lock();
        queue.closed = true;
        let messages = std::mem::take(&mut queue.batch.messages);
        // Dropping a message runs the user's code, which may use a handle.
        drop(queue);
        drop(messages);
    }
}

impl<M> Batch<M> {
    fn new(capacity: &Capacity) -> Self {
        let messages = VecDeque::with_capacity(Self::max_messages(capacity));
        Self { commands: Vec::with_capacity(max_bytes(capacity)), messages }
    }

    /// As many as the engine can defer, if it ever has to.
    fn max_messages(capacity: &Capacity) -> usize {
        match capacity.messages {
            0 => (max_bytes(capacity) / (Command::HEADER + size_of::<M>())).max(LONG_MESSAGES),
            deferred => deferred,
        }
    }
}

impl<M> Queue<M> {
    #[inline]
    pub fn check_room(&mut self, command: &Command<'_>, sender: Sender) -> Result<(), Error> {
        let (Batch { commands, messages }, is_message) =
            (&self.batch, matches!(command, Command::Message(_)));
        let has_room = commands.len() + Command::HEADER + command.payload().len()
            <= commands.capacity()
            && (!is_message || messages.len() + self.unread < self.max_messages);
        let is_fair = match sender {
            Sender::Waits => {
                commands.len() < LONG_BYTES && (!is_message || messages.len() < LONG_MESSAGES)
            }
            Sender::CannotWait => {
                self.excess.get(bucket(command)).is_none_or(|&excess| excess < LONG_BYTES)
            }
        };
        self.overflowed |= !(has_room && is_fair);
        if self.closed {
            Err(Error::Closed)
        } else {
            (has_room && is_fair).then_some(()).ok_or(Error::Full)
        }
    }

    /// The caller has checked the room.
    #[inline]
    pub fn push(&mut self, command: &Command<'_>, message: Option<M>) {
        let (header, payload) = command.to_bytes();
        if self.batch.commands.len() >= LONG_BYTES {
            self.excess.resize(RECIPIENT_BUCKETS, 0);
            self.excess[bucket(command)] += header.len() + payload.len();
        }
        self.batch.commands.extend_from_slice(&header);
        self.batch.commands.extend_from_slice(payload);
        self.batch.messages.extend(message);
    }

    /// Whether there will be no room for a message until some job has finished.
    pub fn waits_for_workers(&self) -> bool {
        self.deferred == self.max_messages
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }
}

fn bucket(command: &Command<'_>) -> usize {
    let recipient = match command {
        Command::Broadcast(broadcast) => broadcast.group as usize,
        _ => command.addressee().map_or(0, |conn| conn.slot()),
    };
    // A prime, since groups may be numbered in steps of any power of two.
    recipient % (RECIPIENT_BUCKETS - 3)
}

impl<'s, M> Exchange<'s, M> {
    pub fn new(shared: &'s Shared<M>, lane: usize) -> Self {
        let (taken, passed) =
            (Batch::new(&shared.plan.lanes[lane].capacity), vec![0; shared.inboxes.len()]);
        Self { shared, lane, taken, delivered: 0, reported: (0, 0), passed }
    }

    /// Whether the engine refused a command, which it must be offered again.
    pub fn is_blocked(&self) -> bool {
        self.delivered < self.taken.commands.len()
    }

    /// Gives the engine the commands that have come so far, as far as it takes them.
    pub fn receive<H: Handler<M>>(&mut self, engine: &mut Engine<'_, H, M>) {
        self.deliver(engine);
        if self.is_blocked() {
            return;
        }
        self.delivered = 0;
        self.taken.commands.clear();
        // This starts it from the front again, so no more of it is touched than a batch needs.
        self.taken.messages.clear();
        let mut queue = self.shared.inboxes[self.lane].lock();
        std::mem::swap(&mut queue.batch, &mut self.taken);
        queue.excess.clear();
        queue.unread += self.taken.messages.len();
        self.reported.0 = queue.unread;
        let overflowed = std::mem::take(&mut queue.overflowed);
        drop(queue);
        if overflowed {
            self.shared.directory.ring_all();
        }
        self.deliver(engine);
    }

    /// Gives senders the room of the messages that have run. The engine still has `deferred`.
    pub fn account(&mut self, deferred: usize) {
        let counts = (self.taken.messages.len() + deferred, deferred);
        if std::mem::replace(&mut self.reported, counts) != counts {
            let mut queue = self.shared.inboxes[self.lane].lock();
            (queue.unread, queue.deferred) = counts;
            drop(queue);
            self.shared.directory.room.notify();
        }
    }

    /// Passes the engine's outbox on to the inboxes, as far as they have room.
    pub fn pass_on<H: Handler<M>>(&mut self, engine: &mut Engine<'_, H, M>) {
        loop {
            let outbox = engine.outbox();
            if outbox.is_empty() {
                return;
            }
            for lane in 0..self.passed.len() {
                let rest = outbox.get(self.passed[lane]..).unwrap_or_default();
                self.passed[lane] += self.pass_to(lane, rest);
            }
            let Some(done @ 1..) = self.passed.iter().copied().min() else { return };
            self.passed.iter_mut().for_each(|passed| *passed -= done);
            engine.consume_outbox(done);
        }
    }

    /// Gives one thread its share of `commands`, and says how many of the bytes it is done with.
    fn pass_to(&self, lane: usize, commands: &[u8]) -> usize {
        let (mut queue, mut done) = (None, 0);
        while let Some((command, size)) = Command::from_bytes(&commands[done..]) {
            if command.goes_to(self.lane as u8, lane as u8) {
                let queue = queue.get_or_insert_with(|| self.shared.inboxes[lane].lock());
                match queue.check_room(&command, Sender::Waits) {
                    Ok(()) => queue.push(&command, None),
                    Err(Error::Full) => break,
                    // That thread has ended, and its connections with it.
                    Err(_) => {}
                }
            }
            done += size;
        }
        if queue.take().is_some() && done > 0 {
            self.shared.directory.lanes[lane].bell.ring();
        }
        done
    }

    fn deliver<H: Handler<M>>(&mut self, engine: &mut Engine<'_, H, M>) {
        let Batch { commands, messages } = &mut self.taken;
        while let Some((command, size)) = Command::from_bytes(&commands[self.delivered..]) {
            let taken = match command {
                Command::Message(conn) => messages.pop_front().is_none_or(|message| {
                    engine.post(conn, message).map_err(|back| messages.push_front(back)).is_ok()
                }),
                _ => engine.deliver(command).is_ok(),
            };
            if !taken {
                return;
            }
            self.delivered += size;
        }
    }
}
