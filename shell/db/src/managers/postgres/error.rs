//! Why the PostgreSQL manager could not open, check or reset a connection.

use std::error::Error;
use std::{fmt, io};

/// The [`Cause`](crate::Cause) of a [`Postgres`](crate::Postgres) pool's errors. Unlike the
/// driver's own error, its text includes the server's message.
///
/// ```
/// use millpond_db::postgres::error::SqlState;
/// use millpond_db::{Cause, PostgresError};
///
/// fn is_wrong_password(cause: &Cause) -> bool {
///     let Some(PostgresError::Driver(error)) = cause.downcast_ref() else { return false };
///     error.code() == Some(&SqlState::INVALID_PASSWORD)
/// }
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub enum PostgresError {
    /// The server or the link failed.
    Driver(postgres::Error),
    /// The host's name did not resolve, or the connection is no longer fit to lend.
    Io(io::Error),
}

impl fmt::Display for PostgresError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            // The driver files every failure to start a link under TLS, even with TLS off.
            Self::Driver(error) => match error.source() {
                Some(source) => write!(f, "{source}"),
                None => write!(f, "{error}"),
            },
            Self::Io(error) => write!(f, "{error}"),
        }
    }
}

impl Error for PostgresError {}

impl From<postgres::Error> for PostgresError {
    fn from(error: postgres::Error) -> Self {
        Self::Driver(error)
    }
}

impl From<io::Error> for PostgresError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}
