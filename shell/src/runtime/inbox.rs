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

use super::client::Client;
use crate::sync::lock;

/// A batch is long at this many bytes or this many messages.
const LONG_BYTES: usize = 1024 * 1024;
const LONG_MESSAGES: usize = 1024;
/// Recipients are told apart by this many counters.
const RECIPIENT_BUCKETS: usize = 1024;

pub(crate) struct Inbox<M> {
    queue: Mutex<Queue<M>>,
    clients: Mutex<Option<Vec<Client>>>,
}

pub(crate) struct Queue<M> {
    batch: Batch<M>,
    max_messages: usize,
    /// The bytes for each recipient that came after the batch was long.
    excess: Vec<usize>,
    /// Messages that the thread has taken and not run. They count against the limit, so that the
    /// engine can always keep one for a connection that is on a worker, and no command waits behind it.
    unread: usize,
    /// The unread messages that the engine keeps.
    deferred: usize,
    /// A sender found the queue full, and wants to be woken.
    overflowed: bool,
    closed: bool,
}

/// Commands in their wire form, in the order they were sent.
pub(crate) struct Batch<M> {
    commands: Vec<u8>,
    /// One for each [`Command::Message`].
    messages: VecDeque<M>,
}

/// Whether a sender would wait for room, and so loses nothing by being refused early.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sender {
    Waits,
    CannotWait,
}

/// The most bytes in one batch.
pub(crate) fn max_bytes(capacity: &Capacity) -> usize {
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
    pub fn push_client(&self, client: Client) {
        match &mut *lock(&self.clients) {
            Some(clients) => clients.push(client),
            None => client.reset(),
        }
    }

    /// Swaps the clients that were handed over for `empty`.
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
    pub fn new(capacity: &Capacity) -> Self {
        let messages = VecDeque::with_capacity(Self::max_messages(capacity));
        Self { commands: Vec::with_capacity(max_bytes(capacity)), messages }
    }

    pub fn byte_len(&self) -> usize {
        self.commands.len()
    }

    /// How many messages are not delivered yet.
    pub fn message_count(&self) -> usize {
        self.messages.len()
    }

    pub fn clear(&mut self) {
        self.commands.clear();
        // Clearing starts the deque from its front, so no more of it is touched than a batch needs.
        self.messages.clear();
    }

    /// Gives the engine the commands from `offset` on, and returns the offset of the first that it
    /// refused, or else the end.
    pub fn deliver<H: Handler<M>>(
        &mut self,
        mut offset: usize,
        engine: &mut Engine<'_, H, M>,
    ) -> usize {
        let Self { commands, messages } = self;
        while let Some((command, size)) = Command::from_bytes(&commands[offset..]) {
            let taken = match command {
                Command::Message(conn) => messages.pop_front().is_none_or(|message| {
                    engine.post(conn, message).map_err(|back| messages.push_front(back)).is_ok()
                }),
                _ => engine.deliver(command).is_ok(),
            };
            if !taken {
                break;
            }
            offset += size;
        }
        offset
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

    /// Swaps the batch for `empty`, and says whether a sender was refused since the last swap.
    pub fn take_batch(&mut self, empty: &mut Batch<M>) -> bool {
        std::mem::swap(&mut self.batch, empty);
        self.excess.clear();
        self.unread += empty.messages.len();
        std::mem::take(&mut self.overflowed)
    }

    /// How many messages the thread has taken and not run.
    pub fn unread(&self) -> usize {
        self.unread
    }

    /// Records how many messages are still unread, and how many of those the engine keeps.
    pub fn set_unread(&mut self, unread: usize, deferred: usize) {
        (self.unread, self.deferred) = (unread, deferred);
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
