//! A timer that ends a driver's wait, and stays set from one wait to the next.
//!
//! A wait with a timeout of its own starts and cancels a kernel timer each time that it sleeps,
//! which is a tenth of a short turn. Deadlines mostly move later, so this one is rarely set again:
//! it goes off early instead, and causes one turn with nothing to do.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

/// How late Linux lets a thread's timeouts be by default.
const SLACK: Duration = Duration::from_micros(50);

/// A descriptor that becomes readable, with an edge, each time that it goes off.
pub(crate) struct Alarm {
    timer: OwnedFd,
    /// It goes off no earlier than this.
    due: Instant,
}

impl Alarm {
    pub fn new() -> io::Result<Self> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        Ok(Self { timer, due: Instant::now() })
    }

    pub fn fd(&self) -> RawFd {
        self.timer.as_raw_fd()
    }

    /// Makes it go off within `timeout`, and returns the timeout that the wait still needs.
    #[inline]
    pub fn take_over(&mut self, timeout: Option<Duration>) -> Option<Duration> {
        timeout.filter(|&timeout| timeout.is_zero() || self.set_within(timeout).is_none())
    }

    fn set_within(&mut self, timeout: Duration) -> Option<()> {
        let now = Instant::now();
        let due = now.checked_add(timeout)?;
        if self.due <= now || self.due.saturating_duration_since(due) > SLACK {
            let once =
                Itimerspec { it_value: timeout.try_into().ok()?, it_interval: Timespec::default() };
            timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once).ok()?;
            self.due = due;
        }
        Some(())
    }
}
