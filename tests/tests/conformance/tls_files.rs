//! Certificate and key files as people have them.

use std::io;

use millpond::{Backend, Listener, Tls};

use crate::harness::secure::IDENTITY;
use crate::harness::{Setup, echo};

fn load(chain: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> io::Result<Tls> {
    let folder = tempfile::tempdir()?;
    let [chain_path, key_path] = ["chain.pem", "key.pem"].map(|name| folder.path().join(name));
    std::fs::write(&chain_path, chain)?;
    std::fs::write(&key_path, key)?;
    Tls::from_pem_files(chain_path, key_path)
}

/// A certificate and its key, and another pair.
fn samples() -> [String; 4] {
    let other = rcgen::generate_simple_self_signed(["other".into()]).unwrap();
    let (ours, theirs) = (&IDENTITY.signing_key, other.signing_key);
    [IDENTITY.cert.pem(), ours.serialize_pem(), other.cert.pem(), theirs.serialize_pem()]
        .map(|pem| pem.replace('\r', ""))
}

fn certificates_sent(chain: &str, key: &str) -> usize {
    let setup = Setup { tls: true, ..Setup::new(Backend::Mio, 1) };
    let listener = Listener::tcp("127.0.0.1:0").tls(load(chain, key).unwrap());
    let server = setup.spawn(setup.builder().listen(listener).build().unwrap(), echo);
    let mut client = server.connect();
    client.assert_echoes(b"hello");
    client.secure().session().peer_certificates().unwrap().len()
}

#[test]
fn ordinary_files_are_served() {
    let [cert, key, issuer, _] = samples();
    let (chain, both) = (format!("{cert}{issuer}"), format!("{key}\n{cert}{issuer}"));
    let forms: [fn(&str) -> String; 5] = [
        str::to_owned,
        |pem| pem.replace('\n', "\r\n"),
        |pem| pem.trim_end().into(),
        |pem| format!("\u{feff}{pem}"),
        |pem| pem.replace("-----BEGIN", "Bag Attributes\n  subject=Zürich\n\n-----BEGIN") + "notes",
    ];
    for form in forms {
        for (chain, key) in [(&chain, &key), (&both, &both)] {
            assert_eq!(certificates_sent(&form(chain), &form(key)), 2);
        }
    }
}

#[test]
fn every_certificate_of_concatenated_files_is_sent() {
    let [cert, key, issuer, _] = samples();
    let indented: String = issuer.lines().map(|line| format!("    {line}\n")).collect();
    for first in [&cert, cert.trim_end()] {
        for second in [
            issuer.clone(),
            format!("\u{feff}{issuer}"),
            format!(" {issuer}"),
            format!("subject=other{issuer}\0"),
            indented.clone(),
            issuer.replace('\n', " "),
            issuer.replace('\n', "\r"),
        ] {
            let chain = format!("{first}{second}");
            assert_eq!(certificates_sent(&chain, &key), 2, "{chain}");
            let all = format!("{}{key}", chain.trim_end_matches(['\n', '\0']));
            assert_eq!(certificates_sent(&all, &all), 2, "{chain}");
        }
    }
}

#[test]
fn a_certificate_that_cannot_be_sent_fails_the_start() {
    let [cert, key, issuer, _] = samples();
    let utf16 = issuer.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let relabelled = |label| issuer.replace("CERTIFICATE", label).into_bytes();
    for (middle, why) in [
        (issuer.replacen("-----", "----", 1).into_bytes(), "BEGIN line"),
        (issuer.replace("-----", "\u{2014}\u{2013}").into_bytes(), "BEGIN line"),
        (issuer.split_once('\n').unwrap().1.into(), "BEGIN line"),
        (issuer.split_once("-----END").unwrap().0.into(), "no END line"),
        (issuer.replace('\n', "\n> ").into_bytes(), "base64"),
        (relabelled("TRUSTED CERTIFICATE"), "openssl x509"),
        (relabelled("X509 CERTIFICATE"), "openssl x509"),
        (relabelled("PKCS7"), "openssl pkcs7"),
        (IDENTITY.cert.der().to_vec(), "DER"),
        (utf16, "UTF-16"),
    ] {
        let chain = [cert.as_bytes(), &middle, issuer.as_bytes()].concat();
        let message = load(chain, &key).expect_err(why).to_string();
        assert!(message.contains("chain.pem") && message.contains(why), "{why}: {message}");
    }
}

#[test]
fn a_wrong_file_is_refused_and_named() {
    let [cert, key, other_cert, other_key] = samples();
    let junk = |label| format!("-----BEGIN {label}-----\nAAAA\n-----END {label}-----\n");
    for (chain, key, file, why) in [
        (&key, &cert, "chain.pem", "cannot read a certificate"),
        (&String::new(), &key, "chain.pem", "has none"),
        (&cert[..100].into(), &key, "chain.pem", "no END line"),
        (&junk("CERTIFICATE"), &key, "chain.pem", "not a valid X.509"),
        (&format!("{other_cert}{cert}"), &key, "chain.pem", "must come first"),
        (&cert, &cert, "key.pem", "cannot read a private key"),
        (&cert, &other_key, "key.pem", "does not belong"),
        (&cert, &format!("{key}{other_key}"), "key.pem", "keep one"),
        (&cert, &junk("ENCRYPTED PRIVATE KEY"), "key.pem", "passphrase"),
        (&cert, &junk("PRIVATE KEY"), "key.pem", "damaged"),
    ] {
        let message = load(chain, key).unwrap_err().to_string();
        assert!(message.contains(file) && message.contains(why), "{why}: {message}");
    }
    let missing = Tls::from_pem_files("no-such.pem", "key.pem").unwrap_err();
    assert_eq!(missing.kind(), io::ErrorKind::NotFound);
    assert!(missing.to_string().contains("no-such.pem"));
}
