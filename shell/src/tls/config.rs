//! A listener's TLS settings.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use millpond_core::Instant;
use rustls::ServerConfig;

use super::cipher::Cipher;
use super::pem;
use crate::error::invalid;

/// A listener's TLS settings. The handler sees plaintext, and needs no change.
///
/// ```no_run
/// use millpond::{Listener, Server, Tls};
///
/// let tls = Tls::from_pem_files("chain.pem", "key.pem")?;
/// let server = Server::builder().listen(Listener::tcp("[::]:7879").tls(tls)).build()?;
/// server.run(|conn, line| conn.send(line))?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Tls {
    config: Arc<ServerConfig>,
    handshake_timeout: Duration,
}

impl Tls {
    /// Serves TLS 1.3 and 1.2 with a certificate chain, the server's own certificate first, and
    /// its private key. One file may hold both.
    ///
    /// # Errors
    /// If a file cannot be read or used, or the two do not match. The message names the file.
    pub fn from_pem_files(chain: impl AsRef<Path>, key: impl AsRef<Path>) -> io::Result<Self> {
        Self::new(pem::server_config(chain.as_ref(), key.as_ref())?)
    }

    /// Serves with your own configuration: for client certificates, ALPN, or certificates that are
    /// chosen by name or renewed while the server runs.
    ///
    /// # Errors
    /// If rustls refuses it, or it allows early data.
    pub fn new(config: impl Into<Arc<ServerConfig>>) -> io::Result<Self> {
        let config = config.into();
        if config.max_early_data_size > 0 {
            return Err(invalid(
                "TLS early data can be replayed, and a handler could not tell; set max_early_data_size to 0",
            ));
        }
        Cipher::new(&config).map_err(|error| invalid(format!("bad TLS settings: {error}")))?;
        Ok(Self { config, handshake_timeout: Duration::from_secs(10) })
    }

    /// Resets a client that has not finished its handshake after this long. 10 s by default.
    pub fn handshake_timeout(self, timeout: Duration) -> Self {
        Self { handshake_timeout: timeout, ..self }
    }

    /// The cipher for one new connection.
    pub(super) fn new_cipher(&self) -> Cipher {
        Cipher::new(&self.config).expect("the settings were checked")
    }

    pub(super) fn handshake_deadline(&self, start: Instant) -> Instant {
        start + self.handshake_timeout
    }

    pub(crate) fn check(&self) -> io::Result<()> {
        match self.handshake_timeout >= Duration::from_millis(1) {
            true => Ok(()),
            false => Err(invalid("the handshake timeout must be at least 1 ms")),
        }
    }
}
