//! Turns a socket that the driver has connected into a [`Link`].
//!
//! The driver lends its socket only to a TLS connector. Told to use TLS directly, it does so before
//! it has sent a byte, so this connector serves plain links too, and negotiates TLS by itself.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::time::Duration;

use postgres::Socket;
use postgres::tls::{MakeTlsConnect, TlsConnect};

use super::link::{Link, Transport, timed_out};
use super::tls::Tls;

#[derive(Clone)]
pub(super) struct Connector {
    tls: Option<Tls>,
    timeout: Duration,
    host: String,
}

impl Connector {
    pub fn new(tls: Option<Tls>, timeout: Duration) -> Self {
        Self { tls, timeout, host: String::new() }
    }
}

impl MakeTlsConnect<Socket> for Connector {
    type Stream = Link;
    type TlsConnect = Self;
    type Error = Infallible;

    fn make_tls_connect(&mut self, host: &str) -> Result<Self, Infallible> {
        Ok(Self { host: host.into(), ..self.clone() })
    }
}

impl TlsConnect<Socket> for Connector {
    type Stream = Link;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Link>> + Send>>;

    fn connect(self, socket: Socket) -> Self::Future {
        Box::pin(async move {
            let transport = match self.tls {
                Some(tls) => tokio::time::timeout(self.timeout, tls.negotiate(socket, &self.host))
                    .await
                    .map_err(|_| timed_out())??,
                None => Transport::Plain(socket),
            };
            Ok(Link::new(transport, self.timeout))
        })
    }
}
