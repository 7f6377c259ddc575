//! Sleeping outside the ring, for kernels that count a sleep inside it as iowait.
//!
//! Before Linux 6.15 a thread that waits in `io_uring_enter` with any request pending is counted as
//! waiting for a disk, so an idle server shows as 100% iowait on every core. There the thread parks
//! in a read of the notifier's eventfd, which the ring signals too. A thread that finds completions
//! does not park, so only a real sleep pays for the extra system calls.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use io_uring::types::{SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring};
use rustix::event::{PollFd, PollFlags, poll};

/// Parks the thread of one ring on a blocking eventfd.
pub(super) struct Parker {
    notifier: Arc<OwnedFd>,
}

impl Parker {
    /// The ring must not poll `notifier` or any other eventfd. The kernel delays or drops the signal
    /// for a completion that a write to an eventfd causes.
    pub fn new(ring: &mut IoUring, notifier: Arc<OwnedFd>) -> io::Result<Self> {
        ring.completion().disable_eventfd();
        ring.submitter().register_eventfd(notifier.as_raw_fd())?;
        Ok(Self { notifier })
    }

    /// Submits what is queued, and waits for a completion, a notification or the timeout.
    pub fn park(&self, ring: &mut IoUring, timeout: Option<Duration>) -> io::Result<()> {
        advance(ring)?;
        if !is_idle(ring) {
            return Ok(());
        }
        // The ring signals only during a park. A signal from a busy turn would end the next park.
        ring.completion().enable_eventfd();
        fence(Ordering::SeqCst);
        let parked = run_deferred_work(ring)
            .and_then(|()| if is_idle(ring) { self.sleep(timeout) } else { Ok(()) });
        ring.completion().disable_eventfd();
        parked.and_then(|()| advance(ring))
    }

    fn sleep(&self, timeout: Option<Duration>) -> io::Result<()> {
        if let Some(timeout) = timeout.and_then(|timeout| timeout.try_into().ok())
            && poll(&mut [PollFd::new(&self.notifier, PollFlags::IN)], Some(&timeout))? == 0
        {
            return Ok(());
        }
        rustix::io::read(&self.notifier, &mut [0; size_of::<u64>()])?;
        Ok(())
    }
}

fn is_idle(ring: &mut IoUring) -> bool {
    ring.completion().is_empty() && ring.submission().is_empty()
}

/// Enters the ring without waiting, if it has requests to take or deferred work to run.
fn advance(ring: &mut IoUring) -> io::Result<()> {
    if !ring.submission().is_empty() || ring.submission().taskrun() {
        ring.submit()?;
    }
    Ok(())
}

/// Runs the ring's deferred work until there is a completion or no work is left. The kernel signals
/// the eventfd only for work that finds its list empty, so parking with any left would hang.
fn run_deferred_work(ring: &mut IoUring) -> io::Result<()> {
    // `submit` goes by the `TASKRUN` flag, which the kernel does not order against its check of
    // whether the eventfd is enabled.
    // SAFETY: the call submits nothing and is given no argument to read.
    unsafe { ring.submitter().enter::<libc::sigset_t>(0, 0, EnterFlags::GETEVENTS.bits(), None) }?;
    // One call may run only a batch. The flag can also outlive its work, so looping on it could spin.
    if ring.completion().is_empty() && ring.submission().taskrun() {
        let no_time = Timespec::new();
        match ring.submitter().submit_with_args(1, &SubmitArgs::new().timespec(&no_time)) {
            Err(error) if error.raw_os_error() != Some(libc::ETIME) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
