//! The pool and its builder: starting, borrowing and stopping.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::error::{Error, unanswered};
use crate::guard::Guard;
use crate::maintenance;
use crate::manager::Manager;
use crate::settings::Settings;
use crate::shared::Shared;
use crate::size::Size;
use crate::stats::Stats;
use crate::time::after;

/// Lends connections to any number of threads. Share it by reference, in an `Arc` or from a
/// `static`, as the [crate's example](crate) does. Dropping it closes its connections.
pub struct Pool<M: Manager> {
    shared: Arc<Shared<M>>,
    maintenance: Option<JoinHandle<()>>,
}

/// Collects a [`Pool`]'s settings. `Duration::MAX` stands for "never".
///
/// ```
/// # use millpond_db::{Error, Manager, Pool};
/// use std::time::Duration;
///
/// fn start<M: Manager>(manager: M) -> Result<Pool<M>, Error> {
///     Pool::builder(manager).size(4..=32).timeout(Duration::from_secs(2)).build()
/// }
/// ```
#[must_use]
pub struct Builder<M> {
    manager: M,
    settings: Settings,
}

impl<M: Manager> Pool<M> {
    /// Starts a pool with the default settings. See [`Builder::build`].
    pub fn new(manager: M) -> Result<Self, Error> {
        Self::builder(manager).build()
    }

    /// The default settings.
    pub fn builder(manager: M) -> Builder<M> {
        Builder { manager, settings: Settings::default() }
    }

    /// Borrows a connection, within the pool's [timeout](Builder::timeout).
    #[inline]
    #[track_caller]
    pub fn get(&self) -> Result<Guard<'_, M>, Error> {
        self.get_timeout(self.shared.settings().timeout)
    }

    /// Borrows a connection. `timeout` covers waiting, connecting and checking together.
    #[inline]
    #[track_caller]
    pub fn get_timeout(&self, timeout: Duration) -> Result<Guard<'_, M>, Error> {
        let loan = self.shared.borrow(Location::caller(), timeout)?;
        Ok(Guard::new(&self.shared, loan))
    }

    /// The pool's state now.
    pub fn stats(&self) -> Stats {
        self.shared.stats(&self.shared.lock())
    }
}

impl<M: Manager> Drop for Pool<M> {
    fn drop(&mut self) {
        self.shared.stop();
        let _ = self.maintenance.take().map(JoinHandle::join);
    }
}

impl<M: Manager> fmt::Debug for Pool<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.stats()).finish()
    }
}

impl<M: Manager> Builder<M> {
    /// How many connections there are: `8`, or `2..=32` to open the minimum ahead of need and
    /// the rest when callers wait. `2..=10` by default.
    pub fn size(mut self, connections: impl Into<Size>) -> Self {
        self.settings.size = connections.into();
        self
    }

    /// How long [`Pool::get`] and [`build`](Self::build) may take in all. 5 s by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// Whether a connection is [reset](Manager::reset) as it comes back. On by default. Without
    /// it, whatever one borrower leaves behind reaches the next.
    pub fn reset(mut self, reset: bool) -> Self {
        self.settings.reset = reset;
        self
    }

    /// A connection that was opened or last [checked](Manager::check) this long ago is checked
    /// before it is lent. Zero checks before every loan. 500 ms by default.
    pub fn check_after(mut self, age: Duration) -> Self {
        self.settings.check_after = age;
        self
    }

    /// Closes connections above the minimum that go unused for this long. 10 minutes by default.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.settings.idle_timeout = timeout;
        self
    }

    /// Replaces each connection, between loans, at a random age from 80% to 100% of this, so that
    /// they do not all go at once. 30 minutes by default.
    pub fn lifetime(mut self, lifetime: Duration) -> Self {
        self.settings.lifetime = lifetime;
        self
    }

    /// Logs a warning with the file and line of a caller that holds a connection for this long.
    /// 10 s by default.
    pub fn warn_after(mut self, held: Duration) -> Self {
        self.settings.warn_after = held;
        self
    }

    /// Starts the pool, and waits for its minimum of connections, or for one if that is zero.
    ///
    /// # Errors
    /// [`Error::Connect`] as soon as the first connection fails, or if it outlasts the timeout.
    /// [`Error::Settings`] if the settings cannot work.
    pub fn build(self) -> Result<Pool<M>, Error> {
        self.settings.validate()?;
        let deadline = after(Instant::now(), self.settings.timeout);
        let wanted = self.settings.size.min().max(1) as u64;
        let shared = Arc::new(Shared::new(self.manager, self.settings));
        let thread =
            maintenance::spawn(&shared).map_err(|error| Error::Connect(Arc::new(error)))?;
        let pool = Pool { shared, maintenance: Some(thread) };

        let state = pool.shared.wait_until(deadline, |state| {
            state.totals().opened >= wanted || state.health().last_failure().is_some()
        });
        let (opened, cause) = (state.totals().opened, state.health().last_failure());
        drop(state);
        if opened > 0 { Ok(pool) } else { Err(Error::Connect(cause.unwrap_or_else(unanswered))) }
    }
}

impl<M> fmt::Debug for Builder<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Builder").field(&self.settings).finish()
    }
}
