//! Accepts clients, only while there is a slot for them, and gives each to the least loaded thread.

use std::io::{self, ErrorKind};
use std::time::Duration;

use millpond_core::Instant;
use millpond_core::cluster::Directory as _;
use socket2::Socket;
use tracing::Level;

use super::client::{Client, canonical};
use super::endpoint::Endpoint;
use super::shared::Shared;
use crate::driver::Driver;
use crate::log::{self, Throttle};

/// Accepts from each listener in one turn, so that a flood of clients cannot starve the open ones.
const MAX_PER_TURN: usize = 64;
/// The pause after a failed accept, since no event says when a descriptor is free again.
const RETRY_AFTER: Duration = Duration::from_millis(50);

pub(crate) struct Acceptor<'s, M> {
    shared: &'s Shared<M>,
    listeners: usize,
    /// The listener that goes first in the next turn, so that none keeps the last slots.
    first: usize,
    retry_at: Option<Instant>,
    /// For each listener, whether a client has been seen to inherit the socket options.
    options_inherited: Vec<bool>,
    warnings: [Throttle<1>; 3],
}

/// Each kind of warning is throttled apart, so that a flood of one hides no other.
enum Warning {
    Failure,
    ServerFull,
    AddressFull,
}

impl<'s, M> Acceptor<'s, M> {
    pub fn new<'m>(
        shared: &'s Shared<M>,
        sockets: Vec<Socket>,
        driver: &mut impl Driver<'m>,
    ) -> io::Result<Self> {
        let listeners = sockets.len();
        for (socket, endpoint) in sockets.into_iter().zip(shared.endpoints()) {
            driver.listen(socket, endpoint.is_shared())?;
        }
        let (options_inherited, warnings) = (vec![false; listeners], Default::default());
        Ok(Self { shared, listeners, first: 0, retry_at: None, options_inherited, warnings })
    }

    /// When to accept again without waiting for an event.
    pub fn retry_at(&self) -> Option<Instant> {
        self.retry_at
    }

    pub fn stop<'m>(&mut self, driver: &mut impl Driver<'m>) {
        let open = self.shared.directory().connection_count();
        if self.listeners > 0 && open > 0 {
            log::write(
                Level::INFO,
                None,
                format_args!("stopping: {open} connections get their replies first"),
            );
        }
        // While a socket is open, no other file can have its file's inode.
        self.shared.endpoints()[..self.listeners].iter().for_each(Endpoint::remove_file);
        driver.stop_listening();
        (self.listeners, self.retry_at) = (0, None);
    }

    /// Accepts the clients that are waiting. This thread's own share goes into `own`.
    pub fn accept<'m>(
        &mut self,
        now: Instant,
        driver: &mut impl Driver<'m>,
        own: &mut Vec<Client>,
    ) {
        if self.listeners == 0 || self.retry_at.is_some_and(|retry_at| now < retry_at) {
            return;
        }
        self.retry_at = None;
        for listener in (self.first..self.listeners).chain(0..self.first) {
            let mut budget = MAX_PER_TURN;
            while driver.may_accept(listener) {
                if budget == 0 {
                    self.retry_at = Some(now);
                    break;
                }
                budget -= 1;
                let Some(shard) = self.claim() else { return };
                match driver.accept(listener).map(|client| self.admit(client?, listener)) {
                    Ok(Some(client)) if shard == 0 => own.push(client),
                    Ok(Some(client)) => {
                        self.shared.inboxes()[shard].push_client(client);
                        self.shared.directory().notify(shard);
                    }
                    Ok(None) => self.shared.directory().unclaim(shard, false),
                    Err(error) => {
                        self.shared.directory().unclaim(shard, false);
                        if !concerns_one_client(&error) {
                            self.warn(
                                Warning::Failure,
                                format_args!("cannot accept, and will keep trying: {error}"),
                            );
                            self.retry_at = Some(now + RETRY_AFTER);
                            return;
                        }
                    }
                }
                self.first = (listener + 1) % self.listeners;
            }
        }
    }

    fn claim(&mut self) -> Option<usize> {
        let shard = self.shared.directory().claim_for_client();
        if shard.is_none() {
            self.warn(
                Warning::ServerFull,
                format_args!("the connection limit is reached; new clients wait in the backlog"),
            );
        }
        shard
    }

    fn admit(
        &mut self,
        (socket, peer): (Socket, socket2::SockAddr),
        listener: usize,
    ) -> Option<Client> {
        let client = Client { socket, peer: peer.as_socket().map(canonical), listener };
        if let Some((addresses, peer)) = self.shared.directory().addresses().zip(client.peer)
            && !addresses.admit(peer.ip())
        {
            self.warn(
                Warning::AddressFull,
                format_args!("{} is at the limit of connections for one address", peer.ip()),
            );
            client.reset();
            return None;
        }
        if client.peer.is_some() {
            self.set_options(&client);
        }
        Some(client)
    }

    /// Linux copies a listener's options at the handshake, so clients that were queued before we
    /// set them have none, and gVisor copies none at all. Clients are accepted in order, so once one
    /// has inherited the options, all later ones have.
    fn set_options(&mut self, client: &Client) {
        let options = &self.shared.settings().socket;
        let inherited = &mut self.options_inherited[client.listener];
        *inherited = *inherited || options.are_inherited_by(&client.socket);
        if !*inherited {
            // This fails only if the client has gone, which its first receive will report.
            let _ = options.apply(&client.socket);
        }
    }

    fn warn(&mut self, kind: Warning, message: std::fmt::Arguments<'_>) {
        if self.warnings[kind as usize].allow().is_some() {
            log::write(Level::WARN, None, message);
        }
    }
}

fn concerns_one_client(error: &io::Error) -> bool {
    use ErrorKind::{
        ConnectionAborted, ConnectionReset, HostUnreachable, Interrupted, NetworkDown,
        NetworkUnreachable, NotConnected,
    };
    matches!(
        error.kind(),
        ConnectionAborted
            | ConnectionReset
            | HostUnreachable
            | Interrupted
            | NetworkDown
            | NetworkUnreachable
            | NotConnected
    )
}
