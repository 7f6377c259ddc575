//! Why a pool did not start, or had nothing to lend.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

/// A [`Manager`](crate::Manager)'s own error, or an [`io::Error`] if it panicked or did not answer.
///
/// ```
/// use std::io;
///
/// fn timed_out(cause: &millpond_db::Cause) -> bool {
///     cause.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::TimedOut)
/// }
/// ```
pub type Cause = Arc<dyn std::error::Error + Send + Sync>;

/// Why a pool did not start, or had nothing to lend.
///
/// ```
/// use millpond_db::Error;
///
/// fn advice(error: &Error) -> &'static str {
///     match error {
///         Error::TimedOut { cause: None, .. } => "the pool is too small",
///         Error::TimedOut { .. } => "the database is in trouble",
///         _ => "the configuration is wrong",
///     }
/// }
/// assert_eq!(advice(&Error::Settings("no URL".into())), "the configuration is wrong");
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error {
    /// A setting cannot work. The text names the fix.
    Settings(String),
    /// The first connection could not be opened.
    Connect(Cause),
    /// No connection was ready by the deadline.
    #[non_exhaustive]
    TimedOut {
        /// How long the caller waited.
        waited: Duration,
        /// Connections that were lent out.
        in_use: usize,
        /// Other callers that were waiting.
        waiting: usize,
        /// The last failure, unless the database has worked since.
        cause: Option<Cause>,
    },
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Settings(fix) => f.write_str(fix),
            Self::Connect(cause) => write!(f, "could not connect to the database: {cause}"),
            Self::TimedOut { waited, in_use, waiting, cause } => {
                write!(f, "no database connection after {waited:.0?}")?;
                write!(f, ", with {in_use} in use and {waiting} more waiting")?;
                cause.iter().try_for_each(|cause| write!(f, "; last failure: {cause}"))
            }
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Connect(cause) | Self::TimedOut { cause: Some(cause), .. } => Some(&**cause),
            _ => None,
        }
    }
}

/// Runs one of a manager's calls, and turns a panic into an error.
pub(crate) fn attempt<T, E>(call: impl FnOnce() -> Result<T, E>) -> Result<T, Cause>
where
    E: std::error::Error + Send + Sync + 'static,
{
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(error)) => Err(Arc::new(error)),
        Err(_) => Err(Arc::new(io::Error::other("the connection manager panicked"))),
    }
}

pub(crate) fn unanswered() -> Cause {
    Arc::new(io::Error::new(io::ErrorKind::TimedOut, "the database did not answer"))
}
