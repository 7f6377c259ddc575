//! A connection on loan, and its way back.

use std::ops::{Deref, DerefMut};
use std::time::Instant;
use std::{fmt, thread};

use crate::error::attempt;
use crate::manager::Manager;
use crate::shared::Shared;
use crate::slot::Loan;

/// A borrowed connection. Dropping it resets the connection and gives it back, or discards it if
/// the reset fails or the thread is panicking.
///
/// ```
/// # use millpond_db::{Error, Guard, Manager, Pool};
/// fn use_once<M: Manager>(pool: &Pool<M>, work: fn(&mut M::Connection)) -> Result<(), Error> {
///     let mut connection = pool.get()?;
///     work(&mut connection);
///     Guard::discard(connection);
///     Ok(())
/// }
/// ```
pub struct Guard<'p, M: Manager> {
    shared: &'p Shared<M>,
    slot: usize,
    since: Instant,
    /// `None` only once the connection has gone back.
    connection: Option<M::Connection>,
}

impl<'p, M: Manager> Guard<'p, M> {
    /// Closes the connection, and lets the pool open another.
    pub fn discard(mut guard: Self) {
        if let Some(connection) = guard.connection.take() {
            guard.shared.discard(guard.slot, connection, None);
        }
    }

    #[inline]
    pub(crate) fn new(shared: &'p Shared<M>, loan: Loan<M::Connection>) -> Self {
        Self { shared, slot: loan.slot, since: loan.since, connection: Some(loan.connection) }
    }

    /// The margin of an eighth is for kernels whose timers fire a tick early.
    fn may_have_timed_out(&self) -> bool {
        let timeout = self.shared.manager().io_timeout();
        timeout.is_some_and(|timeout| self.since.elapsed() >= timeout - timeout / 8)
    }
}

impl<M: Manager> Drop for Guard<'_, M> {
    #[inline]
    fn drop(&mut self) {
        let shared = self.shared;
        let Some(mut connection) = self.connection.take() else { return };
        if thread::panicking() || self.may_have_timed_out() {
            return shared.discard(self.slot, connection, None);
        }
        if shared.settings().reset
            && let Err(cause) = attempt(|| shared.manager().reset(&mut connection))
        {
            return shared.discard(self.slot, connection, Some(cause));
        }
        shared.give_back(self.slot, connection);
    }
}

impl<M: Manager> Deref for Guard<'_, M> {
    type Target = M::Connection;

    fn deref(&self) -> &M::Connection {
        self.connection.as_ref().expect("a guard holds its connection until it is dropped")
    }
}

impl<M: Manager> DerefMut for Guard<'_, M> {
    fn deref_mut(&mut self) -> &mut M::Connection {
        self.connection.as_mut().expect("a guard holds its connection until it is dropped")
    }
}

/// Leaves the connection out, since a driver's own `Debug` may print its password.
impl<M: Manager> fmt::Debug for Guard<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").field("held", &self.since.elapsed()).finish_non_exhaustive()
    }
}
