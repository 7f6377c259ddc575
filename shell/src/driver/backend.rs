//! The choice of a kernel interface.

use std::fmt;

/// The kernel interface that a server runs on.
///
/// ```
/// use millpond::{Backend, Server};
///
/// let server = Server::builder().backend(Backend::Mio).max_connections(100).bind("127.0.0.1:0")?;
/// assert_eq!(server.backend(), Backend::Mio);
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// The best that works here. Only this one falls back to another.
    #[default]
    Auto,
    /// io_uring, on 64-bit Linux 6.1 or later.
    Uring,
    /// epoll, kqueue or their equivalent, through mio.
    Mio,
    /// A completion port, on Windows.
    Iocp,
}

impl Backend {
    /// What `Auto` tries first.
    pub(crate) const NATIVE: Self = if cfg!(uring) {
        Self::Uring
    } else if cfg!(windows) {
        Self::Iocp
    } else {
        Self::Mio
    };
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Uring => "uring",
            Self::Mio => "mio",
            Self::Iocp => "iocp",
        })
    }
}
