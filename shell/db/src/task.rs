//! Background tasks: the calls that may hang on a dead link. Each has a thread to itself.

use std::convert::Infallible;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use millpond_core::pool::Id;

use crate::error::attempt;
use crate::manager::Manager;
use crate::shared::Shared;
use crate::time::jitter;

pub(crate) enum Task<C> {
    /// A connect takes a slot only when it succeeds, so even an overdue one can be of use.
    Connect {
        deadline: Instant,
    },
    Check(Id, C),
    Close(Id, C),
}

impl<C: Send + 'static> Task<C> {
    pub fn spawn<M: Manager<Connection = C>>(self, shared: &Arc<Shared<M>>) {
        let shared = Arc::clone(shared);
        let run = move || match self {
            Self::Connect { deadline } => connect(&shared, deadline),
            Self::Check(id, connection) => check(&shared, id, connection),
            Self::Close(id, connection) => close(&shared, id, connection),
        };
        // A task that never starts becomes overdue, which the maintenance thread recovers from.
        if let Err(error) = thread::Builder::new().name("millpond-db-io".into()).spawn(run) {
            tracing::warn!("the database pool could not start a thread: {error}");
        }
    }
}

/// Closes a connection, and survives a panic in its `Drop`.
pub(crate) fn drop_connection<C>(connection: C) {
    let _ = attempt(|| {
        drop(connection);
        Ok::<(), Infallible>(())
    });
}

fn connect<M: Manager>(shared: &Shared<M>, deadline: Instant) {
    let result = attempt(|| shared.manager().connect());
    let mut state = shared.lock();
    let now = Instant::now();
    shared.request_maintenance(&mut state);
    let connection = match result {
        Ok(connection) => connection,
        Err(cause) => return state.health_mut().connect_failed(deadline, cause, now),
    };
    state.health_mut().connect_succeeded(deadline, now);
    let Some(id) = state.admit() else {
        drop(state);
        return drop_connection(connection);
    };
    shared.slots().occupy(id.index(), jitter(shared.settings().lifetime), now);
    shared.offer(state, id.index(), connection);
}

fn check<M: Manager>(shared: &Shared<M>, id: Id, mut connection: M::Connection) {
    let result = attempt(|| shared.manager().check(&mut connection));
    let mut state = shared.lock();
    if state.holds(id) {
        match result {
            Ok(()) => return shared.offer(state, id.index(), connection),
            Err(cause) => shared.report_broken(&mut state, id.index(), cause),
        }
    }
    drop(state);
    close(shared, id, connection);
}

/// Frees the slot last, so that the database never has more connections than the maximum.
fn close<M: Manager>(shared: &Shared<M>, id: Id, connection: M::Connection) {
    drop_connection(connection);
    let mut state = shared.lock();
    if state.free(id) {
        shared.slots().lock(id.index()).vacate();
        shared.request_maintenance(&mut state);
    }
}
