//! A pool's settings, and their defaults.

use std::fmt;
use std::time::{Duration, Instant};

use super::{Error, Manager, Pool};
use crate::Size;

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

#[derive(Debug)]
pub(super) struct Settings {
    pub size: Size,
    pub timeout: Duration,
    pub reset: bool,
    pub check_after: Duration,
    pub idle_timeout: Duration,
    pub lifetime: Duration,
    pub warn_after: Duration,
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
        let Settings { size, timeout, lifetime, .. } = self.settings;
        let fix = if !size.is_valid() {
            "a pool must hold 1 to 4096 connections, with the minimum no larger than the maximum"
        } else if timeout.is_zero() || lifetime.is_zero() {
            "a pool's timeout and lifetime must be above zero; for no limit, use Duration::MAX"
        } else {
            return Pool::start(self.manager, self.settings);
        };
        Err(Error::Settings(fix.into()))
    }

    pub(super) fn new(manager: M) -> Self {
        let settings = Settings {
            size: Size::from(2..=10),
            timeout: Duration::from_secs(5),
            reset: true,
            check_after: Duration::from_millis(500),
            idle_timeout: Duration::from_secs(10 * 60),
            lifetime: Duration::from_secs(30 * 60),
            warn_after: Duration::from_secs(10),
        };
        Self { manager, settings }
    }
}

impl<M> fmt::Debug for Builder<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Builder").field(&self.settings).finish()
    }
}

/// Adds a setting to a time. `Duration::MAX` would overflow, and 30 years is as good as never.
pub(super) fn after(time: Instant, delay: Duration) -> Instant {
    time + delay.min(Duration::from_secs(30 * 365 * 24 * 60 * 60))
}
