//! Moves commands from an I/O thread's inbox to its engine, and from its engine to other inboxes.

use millpond_core::cluster::Command;
use millpond_core::{Engine, Error, Handler};

use super::inbox::{Batch, Sender};
use super::shared::Shared;

/// An I/O thread's end of the exchange of commands.
pub(crate) struct Exchange<'s, M> {
    shared: &'s Shared<M>,
    shard: usize,
    taken: Batch<M>,
    delivered: usize,
    /// The counts of messages that the inbox was last told.
    reported: (usize, usize),
    /// How much of the engine's outbox each thread has been offered.
    passed: Vec<usize>,
}

impl<'s, M> Exchange<'s, M> {
    pub fn new(shared: &'s Shared<M>, shard: usize) -> Self {
        let (taken, passed) =
            (Batch::new(&shared.plan().shards()[shard].capacity), vec![0; shared.inboxes().len()]);
        Self { shared, shard, taken, delivered: 0, reported: (0, 0), passed }
    }

    /// Whether the engine refused a command, which it must be offered again.
    pub fn is_blocked(&self) -> bool {
        self.delivered < self.taken.byte_len()
    }

    /// Gives the engine the commands that have come so far, as far as it takes them.
    pub fn receive<H: Handler<M>>(&mut self, engine: &mut Engine<'_, H, M>) {
        self.deliver(engine);
        if self.is_blocked() {
            return;
        }
        self.delivered = 0;
        self.taken.clear();
        let mut queue = self.shared.inboxes()[self.shard].lock();
        let overflowed = queue.take_batch(&mut self.taken);
        self.reported.0 = queue.unread();
        drop(queue);
        if overflowed {
            self.shared.directory().notify_all();
        }
        self.deliver(engine);
    }

    /// Gives senders the room of the messages that have run. The engine still has `deferred`.
    pub fn account(&mut self, deferred: usize) {
        let counts = (self.taken.message_count() + deferred, deferred);
        if std::mem::replace(&mut self.reported, counts) != counts {
            let mut queue = self.shared.inboxes()[self.shard].lock();
            queue.set_unread(counts.0, deferred);
            drop(queue);
            self.shared.directory().room().notify();
        }
    }

    /// Passes the engine's outbox on to the inboxes, as far as they have room.
    pub fn pass_on<H: Handler<M>>(&mut self, engine: &mut Engine<'_, H, M>) {
        loop {
            let outbox = engine.outbox();
            if outbox.is_empty() {
                return;
            }
            for shard in 0..self.passed.len() {
                let rest = outbox.get(self.passed[shard]..).unwrap_or_default();
                self.passed[shard] += self.pass_to(shard, rest);
            }
            let Some(done @ 1..) = self.passed.iter().copied().min() else { return };
            self.passed.iter_mut().for_each(|passed| *passed -= done);
            engine.consume_outbox(done);
        }
    }

    /// Gives one thread its share of `commands`, and says how many of the bytes it is done with.
    fn pass_to(&self, shard: usize, commands: &[u8]) -> usize {
        let (mut queue, mut done) = (None, 0);
        while let Some((command, size)) = Command::from_bytes(&commands[done..]) {
            if command.goes_to(self.shard as u8, shard as u8) {
                let queue = queue.get_or_insert_with(|| self.shared.inboxes()[shard].lock());
                match queue.check_room(&command, Sender::Waits) {
                    Ok(()) => queue.push(&command, None),
                    Err(Error::Full) => break,
                    // The receiving thread has ended, and its connections with it.
                    Err(_) => {}
                }
            }
            done += size;
        }
        if queue.take().is_some() && done > 0 {
            self.shared.directory().notify(shard);
        }
        done
    }

    fn deliver<H: Handler<M>>(&mut self, engine: &mut Engine<'_, H, M>) {
        self.delivered = self.taken.deliver(self.delivered, engine);
    }
}
