//! Where a server listens.

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
#[cfg(unix)]
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use millpond_core::framing::Framing;
use socket2::{Domain, SockAddr, Socket, Type};

use super::builder::Settings;
#[cfg(unix)]
use super::socket_file::SocketFile;

/// The kernel lowers the backlog to its own limit. Windows gives a long backlog only when it is asked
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
    /// The caller opened the socket, and may have other descriptors of it.
    pub shared: bool,
    pub framing: Arc<dyn Framing>,
    #[cfg(feature = "tls")]
    pub tls: Option<crate::Tls>,
    #[cfg(unix)]
    file: Option<SocketFile>,
}

impl Listener {
    /// Listens on the first of `address`'s IP addresses that this machine has. `[::]` takes IPv4
    /// clients too, unless the server also has an IPv4 listener on that port.
    pub fn tcp(address: impl ToSocketAddrs) -> Self {
        Self::new(Source::Tcp(address.to_socket_addrs().map(Iterator::collect)))
    }

    /// Listens on a Unix socket. The file is removed when the server stops, unless another has
    /// taken its place. One that a dead server left behind is replaced.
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

    /// Binds a server's listeners, in order.
    pub(super) fn bind_all(
        listeners: Vec<Self>,
        settings: &Settings,
    ) -> io::Result<(Vec<Socket>, Vec<Endpoint>)> {
        let addresses = listeners.iter().flat_map(Self::addresses);
        let ipv4_ports = addresses.filter(SocketAddr::is_ipv4).map(|address| address.port());
        let mut siblings = Siblings {
            ipv4_ports: ipv4_ports.filter(|&port| port != 0).collect(),
            bound: Vec::new(),
        };
        let bind = |listener: Self| {
            let (socket, endpoint) = listener.bind(settings, &siblings)?;
            siblings.bound.extend(endpoint.address);
            Ok((socket, endpoint))
        };
        listeners.into_iter().map(bind).collect()
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        match &self.source {
            Source::Tcp(Ok(addresses)) => addresses.clone(),
            Source::Open(socket) => {
                socket.local_addr().ok().and_then(|ours| ours.as_socket()).into_iter().collect()
            }
            _ => Vec::new(),
        }
    }

    fn bind(self, settings: &Settings, siblings: &Siblings) -> io::Result<(Socket, Endpoint)> {
        #[cfg(feature = "tls")]
        self.tls.iter().try_for_each(crate::Tls::check)?;
        let mut endpoint = Endpoint {
            address: None,
            shared: matches!(self.source, Source::Open(_)),
            framing: self.framing_or(&settings.framing),
            #[cfg(feature = "tls")]
            tls: self.tls,
            #[cfg(unix)]
            file: None,
        };
        let socket = match self.source {
            Source::Tcp(addresses) => bind_tcp(addresses, siblings)?,
            #[cfg(unix)]
            Source::Unix(path) => {
                let bound = once_free(|| SocketFile::bind(&path));
                let (socket, file) = bound.map_err(|error| explain(&path.display(), error))?;
                endpoint.file = Some(file);
                socket
            }
            Source::Open(socket) => socket,
        };
        endpoint.address = socket.local_addr()?.as_socket();
        if endpoint.address.is_some() {
            settings.socket.apply(&socket)?;
        }
        // Listening comes after the options, so that even the first client inherits them.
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
    /// Removes the Unix socket file, if this listener made one.
    pub fn remove_file(&self) {
        #[cfg(unix)]
        self.file.iter().for_each(SocketFile::remove);
    }
}

/// What binding one listener needs to know of the server's others.
struct Siblings {
    ipv4_ports: Vec<u16>,
    bound: Vec<SocketAddr>,
}

impl Siblings {
    /// A listener that is bound already, and takes some of the clients that `address` would.
    fn overlapping(&self, address: SocketAddr) -> Option<&SocketAddr> {
        self.bound.iter().find(|other| {
            let ips = [other.ip(), address.ip()];
            (other.port(), other.is_ipv4()) == (address.port(), address.is_ipv4())
                && (ips[0] == ips[1] || ips.iter().any(|ip| ip.is_unspecified()))
        })
    }
}

fn bind_tcp(addresses: io::Result<Vec<SocketAddr>>, siblings: &Siblings) -> io::Result<Socket> {
    let bind = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        // On Unix this only skips TIME_WAIT. On Windows it would let another program take the port.
        #[cfg(unix)]
        socket.set_reuse_address(true)?;
        #[cfg(windows)]
        crate::driver::winsock::set_exclusive_address(&socket)?;
        if address.is_ipv6() {
            let shares_port = siblings.ipv4_ports.contains(&address.port());
            socket.set_only_v6(address.ip().is_unspecified() && shares_port)?;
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
                let Some(other) = siblings.overlapping(address) else {
                    return Err(explain(&address, error));
                };
                let why =
                    format!("it overlaps this server's listener on {other}; keep one of them");
                return Err(io::Error::new(
                    error.kind(),
                    format!("cannot listen on {address}: {why}"),
                ));
            }
            Err(error) => failure = explain(&address, error),
        }
    }
    Err(failure)
}

/// The io_uring of a server that was killed holds its listeners for some milliseconds more.
fn once_free<T>(bind: impl Fn() -> io::Result<T>) -> io::Result<T> {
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
