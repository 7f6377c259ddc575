//! The submission and completion queues, and the memory that requests point to.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use io_uring::types::{CancelBuilder, Fd, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};

use super::parker::Parker;

const SUBMISSIONS: u32 = 256;
/// The kernel buffers any completions beyond this many, so none is lost.
const COMPLETIONS: u32 = 2048;
const SLICES_PER_SEND: usize = 128;
const SLICES: usize = 16 * SLICES_PER_SEND;

pub(super) struct Queue {
    ring: IoUring,
    /// Only on a kernel that would count a wait in the ring as iowait.
    parker: Option<Parker>,
    /// Requests whose last completion has not been taken.
    outstanding: usize,
    /// The kernel copies the headers and slices of a send when it takes the request, so both are
    /// reused after each submission. Neither grows past its capacity, which would move it.
    messages: Vec<libc::msghdr>,
    slices: Vec<libc::iovec>,
    enabled: bool,
}

// SAFETY: the pointers are in `messages` and `slices`, which are empty until the ring is enabled.
// From then on the queue is part of a driver, which stays on its thread.
unsafe impl Send for Queue {}

impl Queue {
    /// `notifier` is a blocking eventfd, which other threads write to in order to end a wait.
    pub fn new(notifier: &Arc<OwnedFd>) -> io::Result<Self> {
        // A sandbox may allow making a ring and still deny using it.
        IoUring::new(1)?.submit_and_wait(0)?;
        // With deferred task work, completions never interrupt the thread, and come in batches.
        let mut ring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_r_disabled()
            .setup_cqsize(COMPLETIONS)
            .build(SUBMISSIONS)?;
        let parker = match ring.params().is_feature_no_iowait() {
            true => None,
            false => Some(Parker::new(&mut ring, Arc::clone(notifier))?),
        };
        let (messages, slices) =
            (Vec::with_capacity(SUBMISSIONS as usize), Vec::with_capacity(SLICES));
        Ok(Self { ring, parker, outstanding: 0, messages, slices, enabled: false })
    }

    pub fn io_uring(&self) -> &IoUring {
        &self.ring
    }

    /// Whether a write to the notifier ends a wait by itself. If so, the ring must not poll the
    /// notifier. If not, it has to.
    pub fn watches_notifier(&self) -> bool {
        self.parker.is_some()
    }

    /// Binds the ring to the calling thread, and makes a table for that many files.
    pub fn enable(&mut self, files: usize) -> io::Result<()> {
        self.ring.submitter().register_enable_rings()?;
        self.enabled = true;
        // Before Linux 6.13, a file that leaves the table stays open while any older request waits.
        // `NO_IOWAIT` came in 6.15. Without the table, `set_file` fails and descriptors are used.
        if self.ring.params().is_feature_no_iowait() {
            let _ = self.ring.submitter().register_files_sparse(files as u32);
        }
        Ok(())
    }

    /// Puts a file in the table, or with -1 takes one out, and says whether that worked.
    pub fn set_file(&self, index: usize, fd: Fd) -> bool {
        self.ring.submitter().register_files_update(index as u32, &[fd.0]).is_ok()
    }

    /// Queues a request, or fails if the queue is full and the kernel takes nothing.
    ///
    /// # Safety
    /// The request's descriptor and memory must stay valid until its last completion is taken, or
    /// [`drain`](Self::drain) returns.
    #[inline]
    pub unsafe fn push(&mut self, request: &squeue::Entry) -> io::Result<()> {
        if self.ring.submission().is_full() {
            self.submit_all()?;
        }
        // SAFETY: the caller's promise.
        unsafe { self.ring.submission().push(request) }.map_err(|_| ErrorKind::OutOfMemory)?;
        self.outstanding += 1;
        Ok(())
    }

    /// Queues a poll for `events`, which with `repeat` goes on until it is cancelled.
    pub fn push_poll(
        &mut self,
        fd: Fd,
        events: libc::c_short,
        repeat: bool,
        key: u64,
    ) -> io::Result<()> {
        let request = opcode::PollAdd::new(fd, events as u32).multi(repeat).build().user_data(key);
        // SAFETY: a poll points to no memory. If its descriptor were closed before it is
        // submitted, it would only watch the wrong file until it is cancelled.
        unsafe { self.push(&request) }
    }

    /// Queues a send of the first slices of `output`, which fails with `EAGAIN` rather than wait.
    ///
    /// # Safety
    /// As for [`push`](Self::push), and the bytes must not change until then.
    #[inline]
    pub unsafe fn push_send<'a>(
        &mut self,
        (fd, flags): (Fd, squeue::Flags),
        output: impl Iterator<Item = &'a [u8]>,
        key: u64,
    ) -> io::Result<()> {
        // A submission that the kernel took only in part frees the queue, but neither of these.
        let room = self.slices.len() + SLICES_PER_SEND <= SLICES
            && self.messages.len() < self.messages.capacity();
        if !room || self.ring.submission().is_full() {
            self.submit_all()?;
        }
        let start = self.slices.len();
        for part in output {
            let (base, len) = (part.as_ptr().cast_mut().cast(), part.len());
            match &mut self.slices[start..] {
                [.., last] if last.iov_base.wrapping_byte_add(last.iov_len) == base => {
                    last.iov_len += len
                }
                _ => self.slices.push(libc::iovec { iov_base: base, iov_len: len }),
            }
            if self.slices.len() - start == SLICES_PER_SEND {
                break;
            }
        }
        let request = if let [only] = self.slices[start..] {
            self.slices.pop();
            opcode::Send::new(fd, only.iov_base.cast(), only.iov_len as u32)
                .flags(libc::MSG_DONTWAIT)
                .build()
        } else {
            // SAFETY: a message header is integers and pointers, for which zero is valid.
            let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
            message.msg_iov = self.slices.as_mut_ptr().wrapping_add(start);
            message.msg_iovlen = (self.slices.len() - start) as _;
            self.messages.push(message);
            opcode::SendMsg::new(fd, self.messages.as_ptr().wrapping_add(self.messages.len() - 1))
                .flags(libc::MSG_DONTWAIT as u32)
                .build()
        };
        // SAFETY: the caller's promise, and the header and slices stay until it is submitted.
        unsafe { self.push(&request.flags(flags).user_data(key)) }
    }

    /// Submits what is queued, and waits for a completion.
    pub fn wait(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        let result = if timeout == Some(Duration::ZERO) {
            self.ring.submit().map(drop)
        } else if let Some(parker) = &self.parker {
            parker.park(&mut self.ring, timeout)
        } else {
            let timeout = timeout.map(Timespec::from);
            let args = timeout.iter().fold(SubmitArgs::new(), SubmitArgs::timespec);
            self.ring
                .submitter()
                .submit_with_args_and_flags(1, &args, EnterFlags::NO_IOWAIT)
                .map(drop)
        };
        if self.ring.submission().is_empty() {
            self.messages.clear();
            self.slices.clear();
        }
        match result {
            Err(error) if !is_transient(&error) => Err(error),
            _ => Ok(()),
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<cqueue::Entry> {
        let next = self.ring.completion().next();
        let completion = next.or_else(|| self.next_overflowed())?;
        self.outstanding -= usize::from(!cqueue::more(completion.flags()));
        Some(completion)
    }

    /// Cancels every request and waits until the kernel has let go of their memory and sockets.
    /// Closing the ring would do that only some time later.
    pub fn drain(&mut self, mut on_completion: impl FnMut(cqueue::Entry)) {
        while self.enabled && self.outstanding > 0 {
            let submitted = self.wait(Some(Duration::ZERO));
            // Finding nothing to cancel is an error too, so only completions count.
            let _ = self.ring.submitter().register_sync_cancel(None, CancelBuilder::any());
            if submitted.and_then(|()| self.wait(Some(Duration::from_millis(1)))).is_err() {
                // Going on would free memory that the kernel may still write to.
                std::process::abort();
            }
            std::iter::from_fn(|| self.pop()).for_each(&mut on_completion);
        }
    }

    /// Fetches the completions that overflowed the queue. The next wait meets any failure again.
    fn next_overflowed(&mut self) -> Option<cqueue::Entry> {
        self.ring.submission().cq_overflow().then_some(())?;
        self.wait(Some(Duration::ZERO)).ok()?;
        self.ring.completion().next()
    }

    #[cold]
    fn submit_all(&mut self) -> io::Result<()> {
        self.wait(Some(Duration::ZERO))?;
        if self.ring.submission().is_empty() { Ok(()) } else { Err(ErrorKind::OutOfMemory.into()) }
    }
}

/// Adds to the options that an accept or a receive has in its `ioprio` field, where the request's
/// builder has no setter for them.
#[inline]
pub(super) fn with_options(mut request: squeue::Entry, options: u16) -> squeue::Entry {
    // SAFETY: an entry is the kernel's `io_uring_sqe`, whose second `u16` is that field.
    unsafe { *(&raw mut request).cast::<u16>().add(1) |= options };
    request
}

/// The timeout, a signal, or a shortage that reaping completions relieves.
fn is_transient(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ETIME | libc::EINTR | libc::EBUSY | libc::EAGAIN))
}
