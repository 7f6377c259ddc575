//! Where a server listens.

use std::fmt;
use std::net::{TcpListener, ToSocketAddrs};
#[cfg(unix)]
use std::path::PathBuf;
use std::sync::Arc;

use millpond_core::framing::Framing;

use crate::runtime::{ListenOn, ListenerSettings};

/// One address of a server, with its own settings.
///
/// ```
/// use millpond::{LengthField, Lines, Listener, Server};
///
/// let server = Server::builder()
///     .max_connections(100)
///     .listen(Listener::tcp("127.0.0.1:0").framing(LengthField::U32_BE))
///     .listen(Listener::tcp("127.0.0.1:0").framing(Lines::CRLF))
///     .build()?;
/// assert_eq!(server.local_addrs().count(), 2);
/// # std::io::Result::Ok(())
/// ```
#[must_use]
pub struct Listener {
    settings: ListenerSettings,
}

impl Listener {
    /// Listens on the first of `address`'s IP addresses that this machine has. `[::]` takes IPv4
    /// clients too, unless the server also has an IPv4 listener on that port.
    pub fn tcp(address: impl ToSocketAddrs) -> Self {
        Self::new(ListenOn::Tcp(address.to_socket_addrs().map(Iterator::collect)))
    }

    /// Listens on a Unix socket. The file is removed when the server stops, unless another has
    /// taken its place. One that a dead server left behind is replaced.
    #[cfg(unix)]
    pub fn unix(path: impl Into<PathBuf>) -> Self {
        Self::new(ListenOn::Unix(path.into()))
    }

    /// This listener's framing, in place of the server's.
    pub fn framing(self, framing: impl Framing + 'static) -> Self {
        Self { settings: ListenerSettings { framing: Some(Arc::new(framing)), ..self.settings } }
    }

    /// Makes this listener's clients speak TLS. It needs the `tls` feature.
    #[cfg(feature = "tls")]
    pub fn tls(self, tls: crate::Tls) -> Self {
        Self { settings: ListenerSettings { tls: Some(tls), ..self.settings } }
    }

    pub(super) fn into_settings(self) -> ListenerSettings {
        self.settings
    }

    fn new(on: ListenOn) -> Self {
        Self { settings: ListenerSettings::new(on) }
    }
}

/// A socket that is already listening, such as one from socket activation.
impl From<TcpListener> for Listener {
    fn from(listener: TcpListener) -> Self {
        Self::new(ListenOn::Open(listener.into()))
    }
}

/// A socket that is already listening. Its file is left in place.
#[cfg(unix)]
impl From<std::os::unix::net::UnixListener> for Listener {
    fn from(listener: std::os::unix::net::UnixListener) -> Self {
        Self::new(ListenOn::Open(listener.into()))
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.settings.on).finish()
    }
}
