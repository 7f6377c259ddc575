//! The stream under a connection: plain or TLS, and with the timeout that the driver lacks.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use postgres::Socket;
use postgres::tls::{ChannelBinding, TlsStream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep};

use super::replies::Replies;

/// The driver reads only during a call, so a timer may run out while the borrower does something
/// else. The timeout is therefore counted in steps, and such a pause costs one at most.
const STEPS: u32 = 8;

pub(super) enum Transport {
    Plain(Socket),
    #[cfg(feature = "tls")]
    Tls(Box<dyn TlsStream + Send + Unpin>),
}

pub(super) struct Link {
    transport: Transport,
    replies: Replies,
    step: Duration,
    timer: Pin<Box<Sleep>>,
    /// The steps since a byte was last read or written.
    silent_steps: u32,
}

trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

pub(super) fn timed_out() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "the database did not answer in time")
}

impl Link {
    /// Call this within the driver's runtime.
    pub fn new(transport: Transport, timeout: Duration) -> Self {
        let step = timeout / STEPS;
        let timer = Box::pin(tokio::time::sleep(step));
        Self { transport, replies: Replies::new(), step, timer, silent_steps: 0 }
    }

    fn stream(&mut self) -> Pin<&mut dyn Stream> {
        match &mut self.transport {
            Transport::Plain(socket) => Pin::new(socket),
            #[cfg(feature = "tls")]
            Transport::Tls(stream) => Pin::new(stream),
        }
    }

    fn start_step(&mut self) {
        self.timer.as_mut().reset(crate::time::after(Instant::now().into(), self.step).into());
    }

    /// Restarts the timeout. The driver reads before it writes, so after a write nothing else
    /// would have the timer wake it.
    fn note_progress(&mut self, cx: &mut Context<'_>) {
        self.silent_steps = 0;
        self.start_step();
        if self.replies.are_pending() && self.timer.as_mut().poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }

    /// Turns a call that is pending into an error once the link has been silent for the timeout.
    fn limit<T>(&mut self, cx: &mut Context<'_>, poll: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        while poll.is_pending() && self.timer.as_mut().poll(cx).is_ready() {
            self.silent_steps += 1;
            if self.silent_steps >= STEPS {
                return Poll::Ready(Err(timed_out()));
            }
            self.start_step();
        }
        poll
    }
}

impl AsyncRead for Link {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // An answer that comes after the timeout must not pass for that of a later request.
        if self.silent_steps >= STEPS {
            return Poll::Ready(Err(timed_out()));
        }
        let start = buffer.filled().len();
        let poll = self.stream().poll_read(cx, buffer);
        if poll.is_ready() {
            self.replies.note_received(&buffer.filled()[start..]);
            self.note_progress(cx);
        }
        if self.replies.are_pending() { self.limit(cx, poll) } else { poll }
    }
}

impl AsyncWrite for Link {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let poll = self.stream().poll_write(cx, bytes);
        if let Poll::Ready(Ok(len)) = poll {
            self.replies.note_sent(&bytes[..len]);
            self.note_progress(cx);
        }
        self.limit(cx, poll)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = self.stream().poll_flush(cx);
        self.limit(cx, poll)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = self.stream().poll_shutdown(cx);
        self.limit(cx, poll)
    }
}

impl TlsStream for Link {
    fn channel_binding(&self) -> ChannelBinding {
        match &self.transport {
            Transport::Plain(_) => ChannelBinding::none(),
            #[cfg(feature = "tls")]
            Transport::Tls(stream) => stream.channel_binding(),
        }
    }
}
