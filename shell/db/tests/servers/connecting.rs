//! Reaching the server: each address of a name, its Unix socket, and TLS.

use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::process::Command;
use std::time::Duration;
use std::{env, fs, iter};

use millpond_db::Error;
use socket2::{Domain, Socket, Type};

use crate::TEST_NAME;
use crate::certificates::Certificates;
use crate::database::{Database, Sql, SqlManager, single};
use crate::mysql_server::PASSWORD;
use crate::watch::ms;

pub fn every_address_is_tried_and_no_silent_one_hides_a_working_one<D: Database>() {
    let hosts = "::1 localhost\n127.0.0.1 localhost\n\
        127.0.0.2 mute.test\n127.0.0.3 mute.test\n127.0.0.4 mute.test\n127.0.0.1 mute.test\n\
        ::1 db.test\n127.0.0.3 db.test\n127.0.0.4 db.test\n127.0.0.1 db.test\n";
    if !is_resolving_from(hosts) {
        return;
    }
    let certificates = Certificates::new();
    let server = D::launch_with_tls(&certificates);
    let port = server.address().port();
    let url = |host: &str| {
        let addresses = Vec::from_iter((host, port).to_socket_addrs().unwrap());
        assert!(
            addresses.len() > 1 && addresses.last() == Some(&server.address()),
            "{addresses:?}"
        );
        D::url(format!("{host}:{port}"))
    };
    let verified = format!("?{}={}", D::Manager::TLS_FILES[0], certificates.path("ca.pem"));
    tls_version::<D>(&url("localhost")).unwrap();
    assert_ne!(tls_version::<D>(&(url("localhost") + &verified)).unwrap(), "");

    // These accept and then say nothing, 127.0.0.3 ignores a connect, and 127.0.0.4 refuses it.
    let _mute = ["127.0.0.2", "::1"].map(|host| TcpListener::bind((host, port)).unwrap());
    let _deaf = listener_with_full_backlog(([127, 0, 0, 3], port).into());
    tls_version::<D>(&url("mute.test")).unwrap();
    assert_ne!(tls_version::<D>(&(url("db.test") + &verified)).unwrap(), "");
    let error = tls_version::<D>(&url("mute.test").replace(PASSWORD, "guess")).unwrap_err();
    assert!(error.to_string().contains(D::Manager::MESSAGES[0]), "{error}");
}

pub fn unix_socket_is_reached_from_the_url<D: Database>() {
    let server = D::launch();
    assert_eq!(tls_version::<D>(&server.socket_url()).unwrap(), "");
}

pub fn tls_works_from_the_url_and_checks_what_it_is_told_to<D: Database>() {
    let certificates = Certificates::new();
    let mut server = D::launch_with_tls(&certificates);
    let [authority, chain, key] = D::Manager::TLS_FILES;
    let file = |name, file| format!("{name}={}", certificates.path(file));
    let (trusted, stranger) = (file(authority, "ca.pem"), file(authority, "stranger.pem"));
    let version = |server: &D, host: &str, query: &str| {
        tls_version::<D>(&format!(
            "{}?{query}",
            D::url(format!("{host}:{}", server.address().port()))
        ))
    };

    assert_eq!(version(&server, "localhost", "sslmode=disable").unwrap(), "");
    for query in ["sslmode=require", &trusted, &format!("sslmode=verify-full&{trusted}")] {
        assert!(version(&server, "localhost", query).unwrap().starts_with("TLSv1."), "{query}");
    }
    for (host, query, fault) in [
        ("localhost", "sslmode=verify-full", "UnknownIssuer"),
        ("localhost", &stranger, "UnknownIssuer"),
        ("localhost", &format!("sslmode=require&{stranger}"), "UnknownIssuer"),
        ("127.0.0.1", &trusted, "not valid for name"),
    ] {
        let error = version(&server, host, query).unwrap_err();
        assert!(error.to_string().contains(fault), "{query}: {error}");
    }

    server.require_client_certificate();
    assert!(matches!(version(&server, "localhost", &trusted), Err(Error::Connect(_))));
    let identity = format!("{trusted}&{}&{}", file(chain, "client.pem"), file(key, "client.key"));
    assert_ne!(version(&server, "localhost", &identity).unwrap(), "");
}

pub fn required_tls_never_falls_back_to_plain_text<D: Database>() {
    let server = D::launch_without_tls();
    let url = D::url(server.address());
    assert_eq!(tls_version::<D>(&url).unwrap(), "");
    let error = tls_version::<D>(&format!("{url}?sslmode=require")).unwrap_err();
    assert!(matches!(error, Error::Connect(_)), "{error}");
}

/// The version of TLS on a pool's second loan. The pool gives up long before one connect would.
pub fn tls_version<D: Database>(url: &str) -> Result<String, Error> {
    let manager = D::Manager::from_url(url)?.with_timeout(Duration::from_secs(3600));
    let pool = single(manager).timeout(ms(20_000)).build()?;
    pool.get()?.ask("COMMIT").unwrap();
    let version = pool.get()?.value(D::Manager::TLS_VERSION);
    assert_eq!(pool.stats().opened, 1);
    Ok(version)
}

/// Whether this process resolves names from `hosts`. If not, this runs the test in one that does.
fn is_resolving_from(hosts: &str) -> bool {
    if env::var_os("NSS_WRAPPER_HOSTS").is_some() {
        return true;
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, hosts).unwrap();
    let mut test = Command::new(env::current_exe().unwrap());
    test.args(["--ignored", "--exact", TEST_NAME.get()]);
    test.env("LD_PRELOAD", "libnss_wrapper.so").env("NSS_WRAPPER_HOSTS", file.path());
    let output = test.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && text.contains(" 1 passed"), "{text}");
    false
}

/// Linux drops the SYN of any further connect, as a firewall would.
fn listener_with_full_backlog(address: SocketAddr) -> (Socket, Vec<TcpStream>) {
    let listener = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    listener.bind(&address.into()).unwrap();
    listener.listen(0).unwrap();
    let queued = iter::from_fn(|| TcpStream::connect_timeout(&address, ms(300)).ok());
    let queued = Vec::from_iter(queued.take(8));
    assert!(queued.len() < 8, "the backlog never filled");
    (listener, queued)
}
