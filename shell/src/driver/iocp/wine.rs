//! When to remind Wine of the requests that it may have lost. On Windows that is never.
//!
//! Wine 8 lets a waiting request try its socket again in this process. Until the result is back,
//! `wineserver` skips that request for a reset or a cancel, and after a reset it stops watching the
//! socket. A send that has to wait on, or a receive posted behind another, then never ends.

use std::time::{Duration, Instant};

use windows_sys::Win32::System::LibraryLoader::{GetModuleHandleA, GetProcAddress};
use windows_sys::core::s;

const PERIOD: Duration = Duration::from_millis(250);

pub(super) struct Reminder {
    under_wine: bool,
    due: Option<Instant>,
}

impl Reminder {
    pub fn new() -> Self {
        // SAFETY: both names end in a zero, and every process has that library loaded.
        let export =
            unsafe { GetProcAddress(GetModuleHandleA(s!("ntdll")), s!("wine_get_version")) };
        Self { under_wine: export.is_some(), due: None }
    }

    /// Something is outstanding that Wine may lose.
    pub fn set(&mut self) {
        if self.under_wine {
            self.due.get_or_insert_with(|| Instant::now() + PERIOD);
        }
    }

    /// Whether it is due, which clears it.
    pub fn take_due(&mut self) -> bool {
        self.due.take_if(|due| *due <= Instant::now()).is_some()
    }

    /// Shortens a wait, so that it ends when this is due.
    pub fn limit(&self, timeout: Option<Duration>) -> Option<Duration> {
        let left = self.due.map(|due| due.saturating_duration_since(Instant::now()));
        timeout.into_iter().chain(left).min()
    }
}
