//! Reads a certificate chain and its key, and says which file is wrong.

use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{Error, ServerConfig};

use crate::error::invalid;

pub(super) fn server_config(chain_path: &Path, key_path: &Path) -> io::Result<ServerConfig> {
    let chain = read_all::<CertificateDer<'_>>(chain_path, "certificate", "")?;
    let hint = "; if the key has a passphrase, remove that with `openssl pkey`";
    let mut keys = read_all::<PrivateKeyDer<'_>>(key_path, "private key", hint)?;
    let (chain_path, key_path) = (chain_path.display(), key_path.display());
    if keys.len() > 1 {
        return Err(invalid(format!("{key_path} has {} private keys; keep one", keys.len())));
    }
    // rustls prefers aws-lc for its post-quantum key exchange. `Tls::new` takes any provider.
    #[allow(deprecated)]
    let provider = rustls::crypto::ring::default_provider();
    ServerConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_no_client_auth()
        .with_single_cert(chain, keys.remove(0))
        .map_err(|error| match error {
            Error::InconsistentKeys(_) => invalid(format!(
                "the private key in {key_path} does not belong to the first certificate in \
                 {chain_path}; the server's own certificate must come first"
            )),
            Error::InvalidCertificate(why) => invalid(format!(
                "the first certificate in {chain_path} is not a valid X.509 version 3 one: {why}"
            )),
            _ => invalid(format!(
                "the private key in {key_path} is damaged or of an unsupported kind; use RSA of \
                 2048 to 4096 bits, ECDSA on P-256 or P-384, or Ed25519"
            )),
        })
}

/// Every block of one kind, of which there is at least one.
fn read_all<T: PemObject>(path: &Path, what: &str, hint: &str) -> io::Result<Vec<T>> {
    let failed = |why: String| format!("cannot read a {what} from {}: {why}", path.display());
    let bytes =
        fs::read(path).map_err(|error| io::Error::new(error.kind(), failed(error.to_string())))?;
    let parse = |text: String| match T::pem_slice_iter(text.as_bytes()).collect() {
        Ok::<Vec<T>, _>(blocks) if blocks.is_empty() => Err("it has none as a PEM block"),
        Ok(blocks) => Ok(blocks),
        Err(_) => Err("a PEM block is not plain base64"),
    };
    let blocks = isolate_blocks(&String::from_utf8_lossy(&bytes)).and_then(parse);
    blocks.map_err(|why| invalid(failed(format!("{why}{hint}"))))
}

/// Puts each BEGIN and END marker on a line of its own, and refuses what may be a certificate in
/// another form. rustls's reader would skip either without an error.
fn isolate_blocks(text: &str) -> Result<String, &'static str> {
    const MALFORMED: &str = "a BEGIN line is missing or malformed";
    if text.trim_end_matches('\0').contains('\0') {
        return Err("some of it is DER or UTF-16; convert that to PEM in ASCII or UTF-8");
    }
    let check_between_blocks = |text: &str| {
        let is_marker = |line: &str| {
            let words = line.trim_matches(|letter: char| !letter.is_alphanumeric());
            words.ends_with("END CERTIFICATE") && line.contains(['-', '\u{2013}', '\u{2014}'])
        };
        if text.lines().any(is_marker) { Err(MALFORMED) } else { Ok(()) }
    };
    let (mut pieces, mut isolated) = (text.split("-----BEGIN "), String::new());
    check_between_blocks(pieces.next().unwrap_or_default())?;
    for piece in pieces {
        let label = piece.split_once("-----").filter(|(label, _)| !label.contains('\n'));
        let (label, rest) = label.ok_or(MALFORMED)?;
        let end = format!("-----END {label}-----");
        let (body, after) = rest.split_once(&end).ok_or("a PEM block has no END line")?;
        check_between_blocks(after)?;
        if label.ends_with(" CERTIFICATE") {
            return Err("a certificate has an unusual label; rewrite it with `openssl x509`");
        } else if matches!(label, "PKCS7" | "PKCS #7 SIGNED DATA" | "CMS") {
            return Err("it has a PKCS#7 bundle; unpack that with `openssl pkcs7 -print_certs`");
        }
        isolated += &format!("-----BEGIN {label}-----\n{body}\n{end}\n");
    }
    Ok(isolated)
}
