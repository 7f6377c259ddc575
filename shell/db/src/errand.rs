//! The calls that may hang on a dead link. Each has a thread to itself, so it holds up nobody.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};
use std::thread;
use std::time::Instant;

use millpond_core::pool::Id;

use super::Manager;
use super::builder::after;
use super::error::attempt;
use super::keeper::jitter;
use super::pool::{Ledger, Shared};
use super::slot::State;
use crate::sync::lock;

pub(super) enum Errand<C> {
    /// It takes a slot only when it succeeds, so even one that is overdue can be of use.
    Connect {
        due: Instant,
    },
    Check(Id, C),
    Close(Id, C),
}

impl<C: Send + 'static> Errand<C> {
    pub fn start<M: Manager<Connection = C>>(self, shared: &Arc<Shared<M>>) {
        let shared = Arc::clone(shared);
        let run = move || match self {
            Self::Connect { due } => shared.connect(due),
            Self::Check(id, connection) => shared.check(id, connection),
            Self::Close(id, connection) => shared.close(id, connection),
        };
        // One that never starts becomes overdue, and the keeper recovers from that.
        if let Err(error) = thread::Builder::new().name("millpond-db-io".into()).spawn(run) {
            tracing::warn!("the database pool could not start a thread: {error}");
        }
    }
}

impl<M: Manager> Shared<M> {
    fn connect(&self, due: Instant) {
        let result = attempt(|| self.manager.connect());
        let mut ledger = lock(&self.ledger);
        let now = Instant::now();
        let health = &mut ledger.health;
        let awaited = health.connects.iter().position(|&other| other == due);
        awaited.map(|position| health.connects.swap_remove(position));
        self.wake_keeper(&mut ledger);
        let connection = match result {
            Ok(connection) => connection,
            Err(cause) if awaited.is_some() => return ledger.health.connect_failed(cause, now),
            // The keeper has counted this failure, and the database may have recovered since.
            Err(_) => return,
        };
        ledger.health.connected(now);
        ledger.counts.opened += 1;
        let stopped = ledger.stopped;
        let Some((id, _)) = ledger.occupied.get().filter(|_| !stopped) else {
            return drop(ledger);
        };
        self.reach.fetch_max(id.index() + 1, Relaxed);
        let mut slot = lock(&self.slots[id.index()]);
        (slot.used, slot.expires) = (now, after(now, jitter(self.settings.lifetime)));
        drop(slot);
        self.offer(ledger, id, connection);
    }

    fn check(&self, id: Id, mut connection: M::Connection) {
        let result = attempt(|| self.manager.check(&mut connection));
        let mut ledger = lock(&self.ledger);
        if !ledger.stopped && ledger.occupied.lookup(id).is_some() {
            match result {
                Ok(()) => return self.offer(ledger, id, connection),
                Err(cause) => {
                    let proven = lock(&self.slots[id.index()]).proven;
                    self.note_broken(&mut ledger, proven, cause);
                }
            }
        }
        drop(ledger);
        self.close(id, connection);
    }

    /// Frees the slot last, so that the database never has more connections than the maximum.
    fn close(&self, id: Id, connection: M::Connection) {
        let _ = attempt(|| {
            drop(connection);
            Ok::<(), Infallible>(())
        });
        let mut ledger = lock(&self.ledger);
        if ledger.occupied.put(id).is_ok() {
            lock(&self.slots[id.index()]).state = State::Vacant;
            self.wake_keeper(&mut ledger);
        }
    }

    /// Puts a connection that has just worked into its slot.
    fn offer(&self, mut ledger: MutexGuard<'_, Ledger>, id: Id, connection: M::Connection) {
        let now = Instant::now();
        let mut slot = lock(&self.slots[id.index()]);
        slot.trusted_until = after(now, self.settings.check_after).min(slot.expires);
        slot.state = State::Idle { connection, fresh: true };
        slot.proven = now;
        drop(slot);
        ledger.health.cause = None;
        self.wake_first_waiter(ledger);
    }
}
