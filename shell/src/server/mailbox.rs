//! How clients, frames and messages reach an I/O thread from other threads.
//!
//! Senders append to its inbox under a lock. The thread swaps the whole inbox for an empty one, so
//! a batch costs one lock and at most one wake-up.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard};

use millpond_core::engine::Mail;
use millpond_core::{Capacity, Engine, Error, Handler};

use super::Shared;
use super::acceptor::Client;
use super::sizing::{MESSAGES, mail_bytes};
use crate::sync::lock;

pub(super) struct Inbox<M> {
    contents: Mutex<Contents<M>>,
    clients: Mutex<Option<Vec<Client>>>,
    /// The server is stopping, and this thread has passed on what its last frames sent.
    pub settled: AtomicBool,
}

pub(super) struct Contents<M> {
    mail: Vec<u8>,
    /// One for each [`Mail::Message`].
    messages: VecDeque<M>,
    /// Messages that the thread has taken and not run. They count against the limit, so that the
    /// engine can always keep one for a connection that is on a worker, and no mail waits behind it.
    unread: usize,
    /// Those of them that the engine keeps.
    kept: usize,
    /// A sender found it full, and wants to be woken.
    overflowed: bool,
    closed: bool,
}

/// An I/O thread's end of the mail.
pub(super) struct Mailbox<'s, M> {
    shared: &'s Shared<M>,
    lane: usize,
    taken: Contents<M>,
    delivered: usize,
    /// How much of the engine's outbox each other thread has been offered.
    passed: Vec<usize>,
}

impl<M> Inbox<M> {
    pub fn new(capacity: &Capacity) -> Self {
        let clients = Some(Vec::with_capacity(capacity.connections));
        Self {
            contents: Mutex::new(Contents::new(capacity)),
            clients: Mutex::new(clients),
            settled: AtomicBool::new(false),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Contents<M>> {
        lock(&self.contents)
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
        self.settled.store(true, SeqCst);
        lock(&self.clients).take().into_iter().flatten().for_each(Client::reset);
        let mut contents = self.lock();
        contents.closed = true;
        let messages = std::mem::take(&mut contents.messages);
        // Dropping a message runs the user's code, which may use a handle.
        drop(contents);
        drop(messages);
    }
}

impl<M> Contents<M> {
    fn new(capacity: &Capacity) -> Self {
        let mail = Vec::with_capacity(mail_bytes(capacity.max_frame));
        Self {
            mail,
            messages: VecDeque::with_capacity(MESSAGES),
            unread: 0,
            kept: 0,
            overflowed: false,
            closed: false,
        }
    }

    pub fn check_room(&mut self, mail: &Mail<'_>) -> Result<(), Error> {
        let fits = self.mail.len() + Mail::HEADER + mail.to_bytes().1.len() <= self.mail.capacity()
            && (!matches!(mail, Mail::Message(_)) || self.messages.len() + self.unread < MESSAGES);
        self.overflowed |= !fits;
        if self.closed { Err(Error::Closed) } else { fits.then_some(()).ok_or(Error::Full) }
    }

    /// Whether there will be no room for a message until some job has finished.
    pub fn waits_for_workers(&self) -> bool {
        self.kept == MESSAGES
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// The caller has checked the room.
    pub fn push(&mut self, mail: &Mail<'_>, message: Option<M>) {
        let (header, payload) = mail.to_bytes();
        self.mail.extend_from_slice(&header);
        self.mail.extend_from_slice(payload);
        self.messages.extend(message);
    }
}

impl<'s, M> Mailbox<'s, M> {
    pub fn new(shared: &'s Shared<M>, lane: usize) -> Self {
        let taken = Contents::new(&shared.plan.lanes[lane].capacity);
        Self { shared, lane, taken, delivered: 0, passed: vec![0; shared.inboxes.len()] }
    }

    /// Whether the engine refused some mail, which it must be offered again.
    pub fn is_blocked(&self) -> bool {
        self.delivered < self.taken.mail.len()
    }

    /// Gives the engine the mail that has come so far, as far as it has the memory.
    pub fn receive<H: Handler<M>>(&mut self, engine: &mut Engine<'_, H, M>) {
        self.deliver(engine);
        if self.is_blocked() {
            return;
        }
        self.delivered = 0;
        self.taken.mail.clear();
        let mut inbox = self.shared.inboxes[self.lane].lock();
        std::mem::swap(&mut inbox.mail, &mut self.taken.mail);
        std::mem::swap(&mut inbox.messages, &mut self.taken.messages);
        inbox.unread += self.taken.messages.len();
        self.taken.unread = inbox.unread;
        let overflowed = std::mem::take(&mut inbox.overflowed);
        drop(inbox);
        if overflowed {
            self.shared.directory.ring_all();
        }
        self.deliver(engine);
    }

    /// Gives senders the room of the messages that have run. The engine still has `kept`.
    pub fn account(&mut self, kept: usize) {
        let counts = (self.taken.messages.len() + kept, kept);
        if counts != (self.taken.unread, self.taken.kept) {
            (self.taken.unread, self.taken.kept) = counts;
            let mut inbox = self.shared.inboxes[self.lane].lock();
            (inbox.unread, inbox.kept) = counts;
            drop(inbox);
            self.shared.directory.room.notify();
        }
    }

    /// Passes the engine's outbox on to the other threads, as far as their inboxes have room.
    pub fn pass_on<H: Handler<M>>(&mut self, engine: &mut Engine<'_, H, M>) {
        let outbox = engine.outbox();
        if outbox.is_empty() {
            return;
        }
        self.passed[self.lane] = outbox.len();
        for (lane, passed) in self.passed.iter_mut().enumerate() {
            let (mut inbox, mut pushed) = (None, false);
            while let Some((mail, size)) = Mail::from_bytes(&outbox[*passed..]) {
                if mail.addressee().is_none_or(|to| usize::from(to.engine()) == lane) {
                    let inbox = inbox.get_or_insert_with(|| self.shared.inboxes[lane].lock());
                    match inbox.check_room(&mail) {
                        Ok(()) => inbox.push(&mail, None),
                        Err(Error::Full) => break,
                        // That thread has ended, and its connections with it.
                        Err(_) => {}
                    }
                    pushed = true;
                }
                *passed += size;
            }
            drop(inbox);
            if pushed {
                self.shared.directory.lanes[lane].bell.ring();
            }
        }
        if self.passed.iter().all(|&passed| passed == outbox.len()) {
            self.passed.fill(0);
            engine.clear_outbox();
        }
    }

    fn deliver<H: Handler<M>>(&mut self, engine: &mut Engine<'_, H, M>) {
        let Contents { mail, messages, .. } = &mut self.taken;
        while let Some((mail, size)) = Mail::from_bytes(&mail[self.delivered..]) {
            let taken = match mail {
                Mail::Message(conn) => messages.pop_front().is_none_or(|message| {
                    engine.post(conn, message).map_err(|back| messages.push_front(back)).is_ok()
                }),
                _ => engine.deliver(mail).is_ok(),
            };
            if !taken {
                return;
            }
            self.delivered += size;
        }
    }
}
