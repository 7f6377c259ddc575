//! TLS to PostgreSQL: the client's configuration, and the exchange that starts it.

use std::io;
use std::sync::Arc;

use postgres::Socket;
use postgres::tls::{MakeTlsConnect, TlsConnect};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::link::Transport;
use super::tls_options::Mode;
use crate::error::Error;
use crate::managers::url::{self, Parameter, Url};

/// The message's length, and the code 80877103.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];

#[derive(Clone)]
pub(super) struct Tls {
    connector: MakeRustlsConnect,
    negotiation: Negotiation,
}

#[derive(Clone, Copy, PartialEq)]
enum Negotiation {
    /// Ask, and go on in plain text if the server has no TLS.
    Optional,
    Required,
    /// Start the handshake without asking, which PostgreSQL 17 and later accept.
    Direct,
}

/// Checks as much of a certificate as the `sslmode` says.
#[derive(Debug)]
struct Verifier {
    roots: Option<RootCertStore>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Tls {
    pub fn from_url(url: &Url, mode: Mode) -> Result<Option<Self>, Error> {
        let negotiation = match url.get("sslnegotiation") {
            _ if mode == Mode::Disable => return Ok(None),
            _ if mode == Mode::Prefer => Negotiation::Optional,
            Some(given) if given.value() == "direct" => Negotiation::Direct,
            Some(given) if given.value() != "postgres" => return Err(given.refuse_value()),
            _ => Negotiation::Required,
        };
        let provider = crypto::CryptoProvider::get_default().cloned();
        let provider = provider.unwrap_or_else(|| crypto::aws_lc_rs::default_provider().into());
        let verifier = Verifier {
            roots: (mode >= Mode::VerifyCa).then(|| roots(url.get("sslrootcert"))).transpose()?,
            checks_name: mode == Mode::VerifyFull,
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::Settings(error.to_string()))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match (url.get("sslcert"), url.get("sslkey")) {
            (None, None) => builder.with_no_client_auth(),
            (Some(chain), Some(key)) => {
                let private = PrivateKeyDer::from_pem_file(key.file()?)
                    .map_err(|error| key.refuse(format!("names no private key in PEM: {error}")))?;
                builder
                    .with_client_auth_cert(certificates(chain)?, private)
                    .map_err(|error| key.refuse(format!("cannot be used with sslcert: {error}")))?
            }
            _ => return Err(url::fault("needs both sslcert and sslkey, or neither")),
        };
        config.alpn_protocols = vec![b"postgresql".into()];
        Ok(Some(Self { connector: MakeRustlsConnect::new(config), negotiation }))
    }

    pub async fn negotiate(mut self, mut socket: Socket, host: &str) -> io::Result<Transport> {
        if self.negotiation != Negotiation::Direct {
            socket.write_all(&SSL_REQUEST).await?;
            // Only one byte is read, so nothing that was sent in plain text can pass for encrypted.
            match socket.read_u8().await? {
                b'S' => {}
                b'N' if self.negotiation == Negotiation::Optional => {
                    return Ok(Transport::Plain(socket));
                }
                _ => return Err(io::Error::other("the server does not accept TLS")),
            }
        }
        let Ok(connector) = MakeTlsConnect::<Socket>::make_tls_connect(&mut self.connector, host);
        Ok(Transport::Tls(Box::new(connector.connect(socket).await?)))
    }
}

/// The authorities in `file`, or else the public ones.
fn roots(file: Option<&Parameter>) -> Result<RootCertStore, Error> {
    let Some(file) = file.filter(|file| file.value() != "system") else {
        return Ok(RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.into() });
    };
    let mut roots = RootCertStore::empty();
    for certificate in certificates(file)? {
        roots.add(certificate).map_err(|error| file.refuse(format!("is not usable: {error}")))?;
    }
    Ok(roots)
}

fn certificates(file: &Parameter) -> Result<Vec<CertificateDer<'static>>, Error> {
    match CertificateDer::pem_file_iter(file.file()?).and_then(Result::<Vec<_>, _>::from_iter) {
        Ok(all) if all.is_empty() => Err(file.refuse("names a file with no certificate in PEM")),
        result => result.map_err(|error| file.refuse(format!("is not valid PEM: {error}"))),
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let (parsed, all) = (ParsedCertificate::try_from(certificate)?, self.algorithms.all);
            verify_server_cert_signed_by_trust_anchor(&parsed, roots, intermediates, now, all)?;
            if self.checks_name {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
