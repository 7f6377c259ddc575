//! An I/O thread's outbound connections: from a target's text to a connected socket.
//!
//! The driver connects to an address at once. A name, or a Unix socket whose backlog is full, goes
//! to the [`ConnectThread`], which answers with a connected socket.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use millpond_core::io::Done;
use millpond_core::pool::Block;
use millpond_core::{Capacity, ConnId, IoError};
use socket2::SockAddr;

use super::connect_thread::{Answer, ConnectThread};
use crate::driver::DriverPort;
use crate::driver::socket::{Options, classify};
use crate::driver::{BySlot, Driver, Source};

pub(crate) struct Connector<'m> {
    options: Options,
    connect_thread: &'m ConnectThread,
    shard: usize,
    connects: BySlot<Option<Connect<'m>>>,
    answers: Vec<Answer>,
}

struct Connect<'m> {
    conn: ConnId,
    target: Block<'m>,
    owner: Owner,
}

/// Who will report how a connect ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    Driver,
    ConnectThread,
}

impl<'m> Connector<'m> {
    pub fn new(
        options: Options,
        connect_thread: &'m ConnectThread,
        shard: usize,
        capacity: &Capacity,
    ) -> Self {
        let answers = Vec::with_capacity(capacity.connections);
        Self { options, connect_thread, shard, connects: BySlot::new(capacity), answers }
    }

    pub fn start(
        &mut self,
        conn: ConnId,
        target: Block<'m>,
        driver: &mut impl Driver<'m>,
        port: &mut impl DriverPort<'m>,
    ) {
        let text = std::str::from_utf8(&target).unwrap_or_default();
        let address = match text.strip_prefix("unix:") {
            Some(path) => Some(SockAddr::unix(path)),
            None => text.parse::<SocketAddr>().ok().map(|address| Ok(address.into())),
        };
        let started = match address.map(|address| self.connect(conn, &address?, driver)) {
            Some(Ok(())) => Ok(Owner::Driver),
            Some(Err(error)) if !is_backlog_full(text, &error) => Err(classify(&error)),
            _ => self.connect_thread.request(conn, text).map(|()| Owner::ConnectThread),
        };
        match started {
            Ok(owner) => *self.connects.at(conn.slot()) = Some(Connect { conn, target, owner }),
            Err(error) => port.complete(Done::Connect { conn, target, result: Err(error) }),
        }
    }

    /// Gives up a connect that the connect thread has. The driver cancels its own.
    pub fn cancel(&mut self, conn: ConnId, port: &mut impl DriverPort<'m>) {
        if self.awaits_answer(conn) {
            self.connect_thread.cancel(conn);
            self.finish(conn, Err(IoError::Cancelled), port);
        }
    }

    /// Reports the connects that have ended. The connect thread has answers only if `notified`.
    pub fn poll(
        &mut self,
        notified: bool,
        driver: &mut impl Driver<'m>,
        port: &mut impl DriverPort<'m>,
    ) {
        if notified {
            self.connect_thread.take_answers(self.shard, &mut self.answers);
        }
        while let Some((conn, result)) = self.answers.pop() {
            if self.awaits_answer(conn) {
                let result = result.map(|socket| {
                    let is_unix = socket.local_addr().is_ok_and(|ours| ours.is_unix());
                    driver.attach(conn, socket, Source { listener: None, is_unix });
                });
                self.finish(conn, result, port);
            }
        }
        while let Some((conn, result)) = driver.poll_connect() {
            self.finish(conn, result.map_err(|error| classify(&error)), port);
        }
    }

    fn connect(&self, conn: ConnId, to: &SockAddr, driver: &mut impl Driver<'m>) -> io::Result<()> {
        driver.connect(conn, self.options.socket_for(to)?, to)
    }

    fn awaits_answer(&mut self, conn: ConnId) -> bool {
        matches!(
            self.connects.get(conn.slot()),
            Some(Some(connect)) if connect.conn == conn && connect.owner == Owner::ConnectThread
        )
    }

    fn finish(
        &mut self,
        conn: ConnId,
        result: Result<(), IoError>,
        port: &mut impl DriverPort<'m>,
    ) {
        if let Some(Connect { target, .. }) = self.connects.at(conn.slot()).take() {
            port.complete(Done::Connect { conn, target, result });
        }
    }
}

fn is_backlog_full(target: &str, error: &io::Error) -> bool {
    target.starts_with("unix:") && error.kind() == ErrorKind::WouldBlock
}
