//! Staggered connects to a name's addresses, as in RFC 8305: each address gets a head start on the
//! next, and the first to answer wins.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use millpond_core::{ConnId, IoError};
use mio::net::TcpStream;
use mio::{Events, Interest, Registry, Token};
use slab::Slab;
use socket2::{SockRef, Socket};

use crate::driver::socket::{Options, classify, connect_result, start_connect};

/// How long an address may be silent before the next is tried too.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// The most sockets beyond one for each connect, so that an outage cannot use up the descriptors.
/// At this limit, a new attempt replaces its connect's oldest.
const MAX_EXTRA_SOCKETS: usize = 256;

/// The connects whose addresses are known.
pub(crate) struct Races {
    options: Options,
    races: HashMap<ConnId, Race>,
    /// The sockets that are connecting, by their tokens.
    attempts: Slab<(ConnId, TcpStream)>,
    /// How many attempts are not their connect's only one.
    extra_sockets: usize,
    /// When each connect tries its next address.
    timers: BTreeSet<(Instant, ConnId)>,
}

struct Race {
    untried: VecDeque<SocketAddr>,
    /// The keys of this connect's attempts, oldest first.
    attempts: Vec<usize>,
    next_attempt: Instant,
    last_error: IoError,
}

impl Races {
    pub fn new(options: Options) -> Self {
        let (races, attempts, timers) = Default::default();
        Self { options, races, attempts, extra_sockets: 0, timers }
    }

    /// Adds a connect, which the next [`poll`](Self::poll) starts.
    pub fn add(&mut self, conn: ConnId, addresses: &[SocketAddr]) {
        let (untried, next_attempt) = (alternate_families(addresses), Instant::now());
        let last_error = IoError::Unresolved;
        self.races.insert(conn, Race { untried, attempts: Vec::new(), next_attempt, last_error });
        self.timers.insert((next_attempt, conn));
    }

    pub fn forget(&mut self, cancelled: &HashSet<ConnId>) {
        cancelled.iter().for_each(|&conn| self.remove(conn));
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.first().map(|&(at, _)| at)
    }

    /// Takes in `events`, starts the attempts that are due, and reports the connects that ended.
    pub fn poll(
        &mut self,
        registry: &Registry,
        events: &Events,
        ended: &mut impl FnMut((ConnId, Result<Socket, IoError>)),
    ) {
        for event in events {
            if let Some((conn, socket)) = self.check_attempt(event.token(), registry) {
                self.remove(conn);
                ended((conn, Ok(socket)));
            }
        }
        let now = Instant::now();
        while self.next_deadline().is_some_and(|at| at <= now)
            && let Some((_, conn)) = self.timers.pop_first()
        {
            if let Err(error) = self.start_attempt(conn, registry) {
                self.remove(conn);
                ended((conn, Err(error)));
            }
        }
    }

    /// The socket of an attempt that has succeeded. One that has failed makes the next one due.
    fn check_attempt(&mut self, token: Token, registry: &Registry) -> Option<(ConnId, Socket)> {
        let (_, stream) = self.attempts.get_mut(token.0)?;
        let Some(result) = connect_result(&SockRef::from(&*stream)) else {
            // Windows reports an event once, even a spurious one.
            let _ = registry.reregister(stream, token, Interest::WRITABLE);
            return None;
        };
        let (conn, mut stream) = self.take_attempt(token.0);
        match result.and_then(|()| registry.deregister(&mut stream)) {
            Ok(()) => Some((conn, std::net::TcpStream::from(stream).into())),
            Err(error) => {
                self.race(conn).last_error = classify(&error);
                self.schedule(conn, Duration::ZERO);
                None
            }
        }
    }

    /// Tries the next address, if there is one. Fails once nothing is left that could succeed.
    fn start_attempt(&mut self, conn: ConnId, registry: &Registry) -> Result<(), IoError> {
        while let Some(address) = self.race(conn).untried.pop_front() {
            match self.connect(address, registry) {
                Ok(stream) => {
                    let key = self.attempts.insert((conn, stream));
                    self.race(conn).attempts.push(key);
                    let oldest = self.race(conn).attempts[0];
                    self.extra_sockets += usize::from(oldest != key);
                    if self.extra_sockets > MAX_EXTRA_SOCKETS {
                        self.take_attempt(oldest);
                    }
                    self.schedule(conn, ATTEMPT_DELAY);
                    break;
                }
                Err(error) => self.race(conn).last_error = classify(&error),
            }
        }
        let race = self.race(conn);
        if race.attempts.is_empty() { Err(race.last_error) } else { Ok(()) }
    }

    /// Starts a connect, with the token of the next attempt.
    fn connect(&self, address: SocketAddr, registry: &Registry) -> io::Result<TcpStream> {
        let socket = self.options.socket_for(&address.into())?;
        start_connect(&socket, &address.into())?;
        let mut stream = TcpStream::from_std(socket.into());
        registry.register(&mut stream, Token(self.attempts.vacant_key()), Interest::WRITABLE)?;
        Ok(stream)
    }

    fn take_attempt(&mut self, key: usize) -> (ConnId, TcpStream) {
        let (conn, stream) = self.attempts.remove(key);
        self.race(conn).attempts.retain(|&other| other != key);
        self.extra_sockets -= usize::from(!self.race(conn).attempts.is_empty());
        (conn, stream)
    }

    fn schedule(&mut self, conn: ConnId, delay: Duration) {
        let at = Instant::now() + delay;
        let before = std::mem::replace(&mut self.race(conn).next_attempt, at);
        self.timers.remove(&(before, conn));
        self.timers.insert((at, conn));
    }

    fn remove(&mut self, conn: ConnId) {
        let Some(race) = self.races.remove(&conn) else { return };
        self.timers.remove(&(race.next_attempt, conn));
        self.extra_sockets -= race.attempts.len().saturating_sub(1);
        race.attempts.into_iter().for_each(|key| _ = self.attempts.remove(key));
    }

    fn race(&mut self, conn: ConnId) -> &mut Race {
        self.races.get_mut(&conn).expect("timers and attempts are removed with their connect")
    }
}

/// Keeps the resolver's order within IPv4 and IPv6, but takes them in turn, so that a broken route
/// for one costs a single delay.
fn alternate_families(addresses: &[SocketAddr]) -> VecDeque<SocketAddr> {
    let (preferred, mut others): (VecDeque<_>, VecDeque<_>) =
        addresses.iter().partition(|address| address.is_ipv4() == addresses[0].is_ipv4());
    let pairs = preferred.into_iter().flat_map(|address| [Some(address), others.pop_front()]);
    let mut ordered: VecDeque<_> = pairs.flatten().collect();
    ordered.append(&mut others);
    ordered
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn families_take_turns_from_the_resolvers_first() {
        let parse = |text: &str| text.split(' ').flat_map(str::parse).collect::<Vec<SocketAddr>>();
        let ordered =
            alternate_families(&parse("[::1]:1 [::1]:2 127.0.0.1:3 127.0.0.1:4 127.0.0.1:5"));
        assert_eq!(ordered.iter().map(SocketAddr::port).collect::<Vec<_>>(), [1, 3, 2, 4, 5]);
        assert!(alternate_families(&[]).is_empty());
    }
}
