//! Binds a server's listeners, and keeps what its threads need to know of each.

use std::net::SocketAddr;
#[cfg(unix)]
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use millpond_core::framing::Framing;
use socket2::{Domain, SockAddr, Socket, Type};

use super::settings::Settings;
#[cfg(unix)]
use super::socket_file::SocketFile;

/// The kernel lowers the backlog to its own limit. Windows gives a long backlog only when it is asked
/// with a negative number, which its headers call `SOMAXCONN_HINT`.
const BACKLOG: i32 = if cfg!(windows) { -65_535 } else { 65_535 };

/// What was asked for one listener.
pub(crate) struct ListenerSettings {
    pub on: ListenOn,
    pub framing: Option<Arc<dyn Framing>>,
    #[cfg(feature = "tls")]
    pub tls: Option<crate::Tls>,
}

#[derive(Debug)]
pub(crate) enum ListenOn {
    Tcp(io::Result<Vec<SocketAddr>>),
    #[cfg(unix)]
    Unix(PathBuf),
    Open(Socket),
}

/// What is kept of a listener once it is bound.
pub(crate) struct Endpoint {
    address: Option<SocketAddr>,
    shared: bool,
    framing: Arc<dyn Framing>,
    #[cfg(feature = "tls")]
    tls: Option<crate::Tls>,
    #[cfg(unix)]
    file: Option<SocketFile>,
}

impl ListenerSettings {
    pub fn new(on: ListenOn) -> Self {
        Self {
            on,
            framing: None,
            #[cfg(feature = "tls")]
            tls: None,
        }
    }

    pub fn framing_or(&self, default: &Arc<dyn Framing>) -> Arc<dyn Framing> {
        Arc::clone(self.framing.as_ref().unwrap_or(default))
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        match &self.on {
            ListenOn::Tcp(Ok(addresses)) => addresses.clone(),
            ListenOn::Open(socket) => {
                socket.local_addr().ok().and_then(|ours| ours.as_socket()).into_iter().collect()
            }
            _ => Vec::new(),
        }
    }
}

impl Endpoint {
    /// Binds a server's listeners, in order.
    pub fn bind_all(
        listeners: Vec<ListenerSettings>,
        settings: &Settings,
    ) -> io::Result<(Vec<Socket>, Vec<Self>)> {
        let addresses = listeners.iter().flat_map(ListenerSettings::addresses);
        let ipv4_ports = addresses.filter(SocketAddr::is_ipv4).map(|address| address.port());
        let mut siblings = Siblings {
            ipv4_ports: ipv4_ports.filter(|&port| port != 0).collect(),
            bound: Vec::new(),
        };
        let bind = |listener| {
            let (socket, endpoint) = Self::bind(listener, settings, &siblings)?;
            siblings.bound.extend(endpoint.address);
            Ok((socket, endpoint))
        };
        listeners.into_iter().map(bind).collect()
    }

    /// The bound address, which a Unix socket lacks.
    #[inline]
    pub fn address(&self) -> Option<SocketAddr> {
        self.address
    }

    /// Whether the caller opened the socket, and so may have other descriptors of it.
    pub fn is_shared(&self) -> bool {
        self.shared
    }

    #[inline]
    pub fn framing(&self) -> &dyn Framing {
        &*self.framing
    }

    #[cfg(feature = "tls")]
    pub fn tls(&self) -> Option<&crate::Tls> {
        self.tls.as_ref()
    }

    /// Removes the Unix socket file, if this listener made one.
    pub fn remove_file(&self) {
        #[cfg(unix)]
        self.file.iter().for_each(SocketFile::remove);
    }

    fn bind(
        listener: ListenerSettings,
        settings: &Settings,
        siblings: &Siblings,
    ) -> io::Result<(Socket, Self)> {
        #[cfg(feature = "tls")]
        listener.tls.iter().try_for_each(crate::Tls::check)?;
        let mut endpoint = Self {
            address: None,
            shared: matches!(listener.on, ListenOn::Open(_)),
            framing: listener.framing_or(&settings.framing),
            #[cfg(feature = "tls")]
            tls: listener.tls,
            #[cfg(unix)]
            file: None,
        };
        let socket = match listener.on {
            ListenOn::Tcp(addresses) => bind_tcp(addresses, siblings)?,
            #[cfg(unix)]
            ListenOn::Unix(path) => {
                let bound = once_free(|| SocketFile::bind(&path));
                let (socket, file) = bound.map_err(|error| explain(&path.display(), error))?;
                endpoint.file = Some(file);
                socket
            }
            ListenOn::Open(socket) => socket,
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
