//! The alarm on Windows: a high-resolution waitable timer.
//!
//! The timeout of a wait follows the system clock, which ticks every 15.6 ms by default. No
//! documented call ties a timer to a completion port, and mio does not expose its port. So the
//! system's thread pool waits for the timer, and wakes the driver as another thread would.

use std::ffi::c_void;
use std::io;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use windows_sys::Win32::Foundation::{HANDLE, INVALID_HANDLE_VALUE};
use windows_sys::Win32::System::Threading::{
    CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, CreateWaitableTimerExW, INFINITE,
    RegisterWaitForSingleObject, SYNCHRONIZATION_SYNCHRONIZE, SetWaitableTimer, TIMER_MODIFY_STATE,
    UnregisterWaitEx, WT_EXECUTEINWAITTHREAD,
};

use crate::driver::Waker;
use crate::driver::winsock::check;
use crate::sync::lock;

/// Calls a waker when it goes off, which is never early by [`Instant`].
pub(crate) struct Alarm {
    timer: Arc<Timer>,
    /// The thread pool's wait for the timer.
    registration: HANDLE,
}

// SAFETY: any thread may unregister the wait, and nothing else is done with its handle.
unsafe impl Send for Alarm {}

/// What the thread pool's callback shares with the alarm.
struct Timer {
    handle: OwnedHandle,
    /// Locked while the timer is set, so that the two always agree.
    due: Mutex<Option<Instant>>,
    waker: Waker,
}

impl Alarm {
    pub fn new(waker: Waker) -> io::Result<Self> {
        // Before Windows 10 1803 the flag is refused, and the timer follows the system clock.
        let handle = create(CREATE_WAITABLE_TIMER_HIGH_RESOLUTION).or_else(|_| create(0))?;
        let timer = Arc::new(Timer { handle, due: Mutex::new(None), waker });
        let mut registration = null_mut();
        // SAFETY: the timer and its handle live until `drop` has unregistered the wait.
        let registered = unsafe {
            RegisterWaitForSingleObject(
                &mut registration,
                timer.handle.as_raw_handle(),
                Some(on_signalled),
                Arc::as_ptr(&timer).cast(),
                INFINITE,
                WT_EXECUTEINWAITTHREAD,
            )
        };
        check(registered != 0).map(|()| Self { timer, registration })
    }

    /// Replaces any earlier setting, and says whether that worked.
    pub fn set(&self, delay: Duration) -> bool {
        let mut due = lock(&self.timer.due);
        let next = Instant::now().checked_add(delay).filter(|_| self.timer.start(delay));
        *due = next.or(*due);
        next.is_some()
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // SAFETY: the wait is registered. With this argument the call outlasts any callback.
        if unsafe { UnregisterWaitEx(self.registration, INVALID_HANDLE_VALUE) } == 0 {
            // The callback may still run, so the timer must stay.
            std::mem::forget(Arc::clone(&self.timer));
        }
    }
}

impl Timer {
    fn start(&self, delay: Duration) -> bool {
        // A negative time is relative, in units of 100 ns.
        let time = -i64::try_from(delay.as_nanos().div_ceil(100).max(1)).unwrap_or(i64::MAX);
        // SAFETY: the handle is an open timer, and the time is read before the call returns.
        unsafe { SetWaitableTimer(self.handle.as_raw_handle(), &time, 0, None, null(), 0) != 0 }
    }

    /// The timer's clock is not `Instant`'s, so it can be signalled early. A driver that woke early
    /// would find no deadline due, and sleep on with no alarm.
    fn on_signalled(&self) {
        let mut due = lock(&self.due);
        let Some(left) = due.map(|due| due.saturating_duration_since(Instant::now())) else {
            return;
        };
        if left.is_zero() || !self.start(left) {
            *due = None;
            drop(due);
            (self.waker)();
        }
    }
}

/// Makes a timer that resets itself when it ends a wait.
fn create(flags: u32) -> io::Result<OwnedHandle> {
    let access = SYNCHRONIZATION_SYNCHRONIZE | TIMER_MODIFY_STATE;
    // SAFETY: the attributes and the name are optional.
    let handle = unsafe { CreateWaitableTimerExW(null(), null(), flags, access) };
    check(!handle.is_null())?;
    // SAFETY: the handle is open, and nothing else has it.
    Ok(unsafe { OwnedHandle::from_raw_handle(handle) })
}

/// # Safety
/// `timer` must point to a live [`Timer`].
unsafe extern "system" fn on_signalled(timer: *mut c_void, _timed_out: bool) {
    // SAFETY: the caller's promise.
    unsafe { &*timer.cast::<Timer>() }.on_signalled();
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    /// An alarm, and the times at which it goes off.
    fn recorded() -> (Alarm, mpsc::Receiver<Instant>) {
        let (sender, times) = mpsc::channel();
        (Alarm::new(Box::new(move || _ = sender.send(Instant::now()))).unwrap(), times)
    }

    #[test]
    fn a_timer_that_is_signalled_early_waits_out_the_rest() {
        let ((alarm, times), delay) = (recorded(), Duration::from_millis(200));
        let start = Instant::now();
        assert!(alarm.set(delay) && alarm.timer.start(Duration::ZERO));
        assert!(times.recv_timeout(PATIENCE).unwrap() >= start + delay);
    }

    #[test]
    fn dropping_an_alarm_that_is_set_releases_its_waker() {
        let (alarm, times) = recorded();
        assert!(alarm.set(2 * PATIENCE));
        drop(alarm);
        assert_eq!(times.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    }
}
