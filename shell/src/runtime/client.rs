//! A client that is accepted, and has no connection yet.

use std::net::SocketAddr;

use socket2::Socket;

use crate::driver::socket;

/// A socket on its way to an engine.
pub(crate) struct Client {
    pub socket: Socket,
    pub peer: Option<SocketAddr>,
    pub listener: usize,
}

impl Client {
    pub fn reset(self) {
        socket::reset_on_close(&self.socket);
    }
}

/// An IPv4 client of an IPv6 listener gets its IPv4 address.
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip if ip.is_ipv4() => SocketAddr::new(ip, address.port()),
        _ => address,
    }
}
