//! Staggered connects to all of a server's addresses, so that a silent one hides no working one.

use std::net::{IpAddr, ToSocketAddrs};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{io, thread};

/// How long an attempt runs alone. An attempt includes the login, so this is twice the 250 ms
/// that RFC 8305 gives a bare TCP connect.
pub(super) const STAGGER: Duration = Duration::from_millis(500);
/// How long the other attempts may take once a server has refused the login. The pool's default
/// timeout must not pass first, or the refusal would never be reported.
const WAIT_AFTER_REFUSAL: Duration = Duration::from_secs(2);

/// The addresses of `host`, in the system's order, but with the two families taking turns.
pub(super) fn resolve(host: &str) -> io::Result<Vec<IpAddr>> {
    let found = (host, 0).to_socket_addrs().map_err(|error| {
        io::Error::new(error.kind(), format!("could not resolve {host}: {error}"))
    })?;
    let mut ranked: Vec<(usize, IpAddr)> = Vec::new();
    for address in found.map(|address| address.ip()) {
        if ranked.iter().all(|&(_, other)| other != address) {
            let kin = ranked.iter().filter(|(_, other)| other.is_ipv4() == address.is_ipv4());
            ranked.push((kin.count(), address));
        }
    }
    ranked.sort_by_key(|&(rank, _)| rank);
    Ok(ranked.into_iter().map(|(_, address)| address).collect())
}

/// Starts each attempt when another fails or [`STAGGER`] has passed, and returns the first
/// connection. Later ones are closed. With none, the error is one for which `is_refusal` holds,
/// since a server's own words say more than "connection refused" does, or else the first.
pub(super) fn first_to_connect<C, E>(
    mut attempts: Vec<impl FnOnce() -> Result<C, E> + Send + 'static>,
    is_refusal: fn(&E) -> bool,
) -> Result<C, E>
where
    C: Send + 'static,
    E: From<io::Error> + Send + 'static,
{
    if attempts.len() == 1 {
        return attempts.remove(0)();
    }
    let (sender, results) = mpsc::channel();
    let mut errors = Vec::new();
    for attempt in attempts {
        let sender = sender.clone();
        let run = move || drop(sender.send(attempt()));
        thread::Builder::new().name("millpond-db-io".into()).spawn(run)?;
        match results.recv_timeout(STAGGER) {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(error)) => errors.push(error),
            Err(_) => {}
        }
    }
    drop(sender);
    loop {
        let refusal = errors.iter().position(is_refusal);
        match results.recv_timeout(refusal.map_or(Duration::MAX, |_| WAIT_AFTER_REFUSAL)) {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(error)) => errors.push(error),
            Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => {
                let error = errors.into_iter().nth(refusal.unwrap_or(0));
                return Err(error.unwrap_or_else(|| io::Error::other("no address answered").into()));
            }
        }
    }
}
