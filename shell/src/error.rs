//! The error for settings that cannot work.

use std::io;

/// `message` says what is wrong, and what to change.
pub(crate) fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message.into())
}
