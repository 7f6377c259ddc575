//! Where a server listens.

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use millpond_core::framing::Framing;
use socket2::{Domain, SockAddr, Socket, Type};

use super::builder::Settings;

/// The kernel lowers this to its own limit. Windows gives a long backlog only when it is asked
/// with a negative number, which its headers call `SOMAXCONN_HINT`.
const BACKLOG: i32 = if cfg!(windows) { -65_535 } else { 65_535 };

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
    source: Source,
    framing: Option<Arc<dyn Framing>>,
    #[cfg(feature = "tls")]
    tls: Option<crate::Tls>,
}

#[derive(Debug)]
enum Source {
    Tcp(io::Result<Vec<SocketAddr>>),
    #[cfg(unix)]
    Unix(PathBuf),
    Open(Socket),
}

/// What is kept of a listener once it is bound.
pub(super) struct Endpoint {
    pub address: Option<SocketAddr>,
    /// The caller opened it, and may have other descriptors of it.
    pub shared: bool,
    pub framing: Arc<dyn Framing>,
    #[cfg(feature = "tls")]
    pub tls: Option<crate::Tls>,
    /// The socket file that we made.
    file: std::sync::Mutex<Option<PathBuf>>,
}

impl Listener {
    /// Listens on the first of `address`'s IP addresses that this machine has. `[::]` takes IPv4
    /// clients too.
    pub fn tcp(address: impl ToSocketAddrs) -> Self {
        Self::new(Source::Tcp(address.to_socket_addrs().map(Iterator::collect)))
    }

    /// Listens on a Unix socket. The file is removed when the server stops, and one that a dead
    /// server left behind is replaced.
    #[cfg(unix)]
    pub fn unix(path: impl Into<PathBuf>) -> Self {
        Self::new(Source::Unix(path.into()))
    }

    /// This listener's framing, in place of the server's.
    pub fn framing(self, framing: impl Framing + 'static) -> Self {
        Self { framing: Some(Arc::new(framing)), ..self }
    }

    /// Makes this listener's clients speak TLS. It needs the `tls` feature.
    #[cfg(feature = "tls")]
    pub fn tls(self, tls: crate::Tls) -> Self {
        Self { tls: Some(tls), ..self }
    }

    fn new(source: Source) -> Self {
        Self {
            source,
            framing: None,
            #[cfg(feature = "tls")]
            tls: None,
        }
    }

    pub(super) fn framing_or(&self, default: &Arc<dyn Framing>) -> Arc<dyn Framing> {
        Arc::clone(self.framing.as_ref().unwrap_or(default))
    }

    pub(super) fn bind(self, settings: &Settings) -> io::Result<(Socket, Endpoint)> {
        #[cfg(feature = "tls")]
        self.tls.iter().try_for_each(crate::Tls::check)?;
        let framing = self.framing_or(&settings.framing);
        let shared = matches!(self.source, Source::Open(_));
        let (socket, file) = match self.source {
            Source::Tcp(addresses) => (bind_tcp(addresses)?, None),
            #[cfg(unix)]
            Source::Unix(path) => {
                let socket = once_free(|| bind_unix(&path));
                (socket.map_err(|error| explain(&path.display(), error))?, Some(path))
            }
            Source::Open(socket) => (socket, None),
        };
        let mut endpoint = Endpoint {
            address: None,
            shared,
            framing,
            #[cfg(feature = "tls")]
            tls: self.tls,
            file: file.into(),
        };
        endpoint.address = socket.local_addr()?.as_socket();
        if endpoint.address.is_some() {
            settings.socket.apply(&socket)?;
        }
        // Only now, so that even the first client inherits the options.
        socket.listen(BACKLOG)?;
        socket.set_nonblocking(true)?;
        Ok((socket, endpoint))
    }
}

/// A socket that is already listening, such as one from socket activation.
impl From<TcpListener> for Listener {
    fn from(listener: TcpListener) -> Self {
        Self::new(Source::Open(listener.into()))
    }
}

/// A socket that is already listening. Its file is left in place.
#[cfg(unix)]
impl From<std::os::unix::net::UnixListener> for Listener {
    fn from(listener: std::os::unix::net::UnixListener) -> Self {
        Self::new(Source::Open(listener.into()))
    }
}

impl Endpoint {
    pub fn remove_file(&self) {
        if let Some(file) = crate::sync::lock(&self.file).take() {
            let _ = std::fs::remove_file(file);
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.remove_file();
    }
}

fn bind_tcp(addresses: io::Result<Vec<SocketAddr>>) -> io::Result<Socket> {
    let bind = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        // On Unix this only skips TIME_WAIT. On Windows it would let another program take the port.
        #[cfg(unix)]
        socket.set_reuse_address(true)?;
        #[cfg(windows)]
        crate::driver::winsock::set_exclusive_address(&socket)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&SockAddr::from(address)).map(|()| socket)
    };
    let mut failure =
        io::Error::new(io::ErrorKind::InvalidInput, "the name to listen on has no address");
    for address in addresses.map_err(|error| explain(&"that address", error))? {
        match once_free(|| bind(address)) {
            Ok(socket) => return Ok(socket),
            // Moving on to the name's next address would hide that a server is running already.
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                return Err(explain(&address, error));
            }
            Err(error) => failure = explain(&address, error),
        }
    }
    Err(failure)
}

#[cfg(unix)]
fn bind_unix(path: &std::path::Path) -> io::Result<Socket> {
    use std::os::unix::fs::FileTypeExt;

    let (address, new_socket) =
        (SockAddr::unix(path)?, || Socket::new(Domain::UNIX, Type::STREAM, None));
    if path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket()) {
        let caller = new_socket()?;
        caller.set_nonblocking(true)?;
        if caller
            .connect(&address)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            std::fs::remove_file(path)?;
        }
    }
    let socket = new_socket()?;
    socket.bind(&address).map(|()| socket)
}

/// The io_uring of a server that was killed holds its listeners for some milliseconds more.
fn once_free(bind: impl Fn() -> io::Result<Socket>) -> io::Result<Socket> {
    for pause in [10, 20, 40, 80, 150, 200].map(Duration::from_millis) {
        match bind() {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => std::thread::sleep(pause),
            result => return result,
        }
    }
    bind()
}

fn explain(address: &dyn fmt::Display, error: io::Error) -> io::Error {
    let why = match error.kind() {
        io::ErrorKind::AddrInUse => "it is in use; stop what is using it, or choose another".into(),
        io::ErrorKind::AddrNotAvailable => {
            "this machine does not have that address; choose one that it has".into()
        }
        io::ErrorKind::PermissionDenied => {
            "permission denied; choose a port above 1023, or a path that you can write".into()
        }
        _ => error.to_string(),
    };
    io::Error::new(error.kind(), format!("cannot listen on {address}: {why}"))
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.source).finish()
    }
}
