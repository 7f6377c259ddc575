//! Wakes an I/O thread, with a system call only if it is parked.

use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use crate::driver::Waker;

const RUNNING: u8 = 0;
const PARKED: u8 = 1;
const NOTIFIED: u8 = 2;

pub(crate) struct Notifier {
    state: AtomicU8,
    waker: Waker,
}

impl Notifier {
    /// A notifier starts notified, so that the thread's first turn looks at its inbox.
    pub fn new(waker: Waker) -> Self {
        Self { state: AtomicU8::new(NOTIFIED), waker }
    }

    /// Call after making the change that the thread should see.
    pub fn notify(&self) {
        if self.state.swap(NOTIFIED, SeqCst) == PARKED {
            (self.waker)();
        }
    }

    /// Marks the thread as parked and returns true, unless it was notified since it last unparked.
    pub fn try_park(&self) -> bool {
        self.state.compare_exchange(RUNNING, PARKED, SeqCst, SeqCst).is_ok()
    }

    /// Marks the thread as running, and says whether it was notified.
    pub fn unpark(&self) -> bool {
        self.state.swap(RUNNING, SeqCst) == NOTIFIED
    }
}
