//! What the pool knows about the database: its last failure, and when to connect again.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::error::{Cause, unanswered};
use crate::time::jitter;

const MIN_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// At most one failure is logged in this time.
const LOG_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Health {
    /// `None` once anything has worked since.
    last_failure: Option<Cause>,
    /// The deadline of each connect that is under way.
    connects: Vec<Instant>,
    /// The last connect worked, so several may run at once.
    reachable: bool,
    backoff: Duration,
    retry_at: Instant,
    /// A connection broke, so the idle ones are to be checked.
    recheck_wanted: bool,
    last_recheck: Instant,
    unlogged: Option<Cause>,
    next_log: Instant,
}

impl Health {
    pub fn new(now: Instant) -> Self {
        Self {
            last_failure: None,
            connects: Vec::new(),
            reachable: false,
            backoff: MIN_BACKOFF,
            retry_at: now,
            recheck_wanted: false,
            last_recheck: now,
            unlogged: None,
            next_log: now,
        }
    }

    pub fn last_failure(&self) -> Option<Cause> {
        self.last_failure.clone()
    }

    pub fn is_connecting(&self) -> bool {
        !self.connects.is_empty()
    }

    /// When the backoff ends, if it has not yet.
    pub fn backoff_end(&self, now: Instant) -> Option<Instant> {
        Some(self.retry_at).filter(|&retry_at| retry_at > now)
    }

    /// Brings the connects under way up to `wanted`, and returns how many to start. Until the
    /// database has shown that it accepts them, only one runs at a time.
    pub fn start_connects(&mut self, wanted: usize, deadline: Instant, now: Instant) -> usize {
        let limit = match self.backoff_end(now) {
            Some(_) => 0,
            None if self.reachable => wanted,
            None => wanted.min(1),
        };
        let new = limit.saturating_sub(self.connects.len());
        self.connects.resize(self.connects.len() + new, deadline);
        new
    }

    pub fn connect_succeeded(&mut self, deadline: Instant, now: Instant) {
        self.forget_connect(deadline);
        (self.reachable, self.backoff, self.retry_at) = (true, MIN_BACKOFF, now);
    }

    /// An expired connect was counted when it expired, and the database may have recovered since.
    pub fn connect_failed(&mut self, deadline: Instant, cause: Cause, now: Instant) {
        if self.forget_connect(deadline) {
            self.back_off(cause, now);
        }
    }

    /// Counts the connects that are past their deadline as failed.
    pub fn expire_connects(&mut self, now: Instant) {
        if self.connects.extract_if(.., |deadline| *deadline <= now).count() > 0 {
            self.back_off(unanswered(), now);
        }
    }

    pub fn connection_worked(&mut self) {
        self.last_failure = None;
    }

    /// Records that a connection broke which last worked at `checked_at`. Returns whether all
    /// others need a check, which they do not if this one broke in such a round of checks.
    pub fn connection_broke(&mut self, checked_at: Instant, cause: Cause, now: Instant) -> bool {
        self.record(cause);
        let is_news = checked_at > self.last_recheck;
        if is_news {
            (self.recheck_wanted, self.last_recheck) = (true, now);
        }
        is_news
    }

    pub fn take_recheck(&mut self) -> bool {
        mem::take(&mut self.recheck_wanted)
    }

    pub fn take_unlogged(&mut self, now: Instant) -> Option<Cause> {
        let cause = self.unlogged.take_if(|_| now >= self.next_log)?;
        self.next_log = now + LOG_INTERVAL;
        Some(cause)
    }

    fn forget_connect(&mut self, deadline: Instant) -> bool {
        let position = self.connects.iter().position(|&other| other == deadline);
        position.map(|position| self.connects.swap_remove(position)).is_some()
    }

    fn back_off(&mut self, cause: Cause, now: Instant) {
        self.record(cause);
        self.reachable = false;
        // Connects that fail together count once.
        if self.retry_at <= now {
            self.retry_at = now + jitter(self.backoff);
            self.backoff = (self.backoff * 2).min(MAX_BACKOFF);
        }
    }

    fn record(&mut self, cause: Cause) {
        self.unlogged = Some(Arc::clone(&cause));
        self.last_failure = Some(cause);
    }
}
