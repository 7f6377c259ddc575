//! Bridges to `embedded-io`: its streams as ours, and the ring as one of its streams.

use core::task::Poll;

use embedded_io::{
    BufRead, Error, ErrorKind, ErrorType, Read, ReadReady, SliceWriteError, Write, WriteReady,
};

use super::stream::Stream;
use crate::{IoError, Ring};

/// An `embedded-io` stream that reports readiness, as a [`Stream`].
///
/// Such a stream cannot end one direction alone, so once our output ends, its input counts as
/// ended too. It is never flushed, because that may block: it must transmit what it is given.
///
/// ```
/// use core::task::Poll;
/// use millpond_core::Ring;
/// use millpond_core::io::{Polled, Stream};
///
/// let mut memory = [0; 2];
/// let mut stream = Polled::new(Ring::new(&mut memory));
/// assert_eq!(stream.read(&mut (), &mut [0; 8]), Poll::Pending);
/// assert_eq!(stream.write(&mut (), b"abc"), Poll::Ready(Ok(2)));
/// assert_eq!(stream.write(&mut (), b"c"), Poll::Pending);
/// ```
#[derive(Debug)]
pub struct Polled<T> {
    stream: T,
    ended: bool,
}

impl<T> Polled<T> {
    /// Wraps a stream, for one connection.
    pub const fn new(stream: T) -> Self {
        Self { stream, ended: false }
    }

    /// The stream, which can be wrapped again for another connection.
    pub fn into_inner(self) -> T {
        self.stream
    }
}

impl<C, T: Read + ReadReady + Write + WriteReady> Stream<C> for Polled<T> {
    fn read(&mut self, _: &mut C, into: &mut [u8]) -> Poll<Result<usize, IoError>> {
        if self.ended {
            Poll::Ready(Ok(0))
        } else if self.stream.read_ready().map_err(io_error)? {
            Poll::Ready(self.stream.read(into).map_err(io_error))
        } else {
            Poll::Pending
        }
    }

    fn write(&mut self, _: &mut C, bytes: &[u8]) -> Poll<Result<usize, IoError>> {
        if self.stream.write_ready().map_err(io_error)? {
            Poll::Ready(self.stream.write(bytes).map_err(io_error))
        } else {
            Poll::Pending
        }
    }

    fn shutdown(&mut self, _: &mut C) -> Poll<Result<(), IoError>> {
        self.ended = true;
        Poll::Ready(Ok(()))
    }
}

pub(super) fn io_error(error: impl Error) -> IoError {
    match error.kind() {
        ErrorKind::ConnectionReset | ErrorKind::ConnectionAborted | ErrorKind::BrokenPipe => {
            IoError::Reset
        }
        ErrorKind::TimedOut => IoError::TimedOut,
        _ => IoError::Other(0),
    }
}

impl ErrorType for Ring<'_> {
    type Error = SliceWriteError;
}

/// A ring cannot wait, so reading an empty one gives 0. Ask [`ReadReady`] first.
impl Read for Ring<'_> {
    fn read(&mut self, into: &mut [u8]) -> Result<usize, Self::Error> {
        let (front, back) = self.as_slices();
        let mut count = 0;
        for part in [front, back] {
            let len = part.len().min(into.len() - count);
            into[count..][..len].copy_from_slice(&part[..len]);
            count += len;
        }
        self.consume(count);
        Ok(count)
    }
}

impl BufRead for Ring<'_> {
    fn fill_buf(&mut self) -> Result<&[u8], Self::Error> {
        Ok(self.as_slices().0)
    }

    fn consume(&mut self, count: usize) {
        Ring::consume(self, count);
    }
}

impl ReadReady for Ring<'_> {
    fn read_ready(&mut self) -> Result<bool, Self::Error> {
        Ok(!self.is_empty())
    }
}

/// A ring cannot wait, so writing to a full one is an error. Ask [`WriteReady`] first.
impl Write for Ring<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result<usize, Self::Error> {
        match self.push(bytes) {
            0 if !bytes.is_empty() => Err(SliceWriteError::Full),
            count => Ok(count),
        }
    }

    fn flush(&mut self) -> Result<(), Self::Error> {
        Ok(())
    }
}

impl WriteReady for Ring<'_> {
    fn write_ready(&mut self) -> Result<bool, Self::Error> {
        Ok(self.free() > 0)
    }
}
