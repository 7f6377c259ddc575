//! The driver that adds TLS to another, and the port that it shows to that one.

use std::collections::BTreeSet;
use std::time::Duration;
use std::{io, mem};

use millpond_core::io::{Backlog, Done, Port};
use millpond_core::pool::Block;
use millpond_core::{Capacity, ConnId, Instant};
use socket2::{SockAddr, Socket};

use super::config::Tls;
use super::link::{Common, Link, Next};
use crate::driver::{BySlot, Driver, DriverPort, Source};

/// No event says when a receive block is free again.
const RETRY_AFTER: Duration = Duration::from_millis(1);

/// Records must be decrypted in order, so it keeps the default of one receive at a time.
pub(crate) struct Secured<'m, D> {
    /// Dropped first, which waits until the kernel has let go of the links' ciphertext.
    inner: D,
    links: Links<'m>,
    /// Each listener's settings.
    listeners: Vec<Option<Tls>>,
    epoch: std::time::Instant,
    deadlines: BTreeSet<(Instant, ConnId)>,
    retries: Vec<ConnId>,
}

struct Links<'m> {
    by_slot: BySlot<Option<Box<Entry<'m>>>>,
    /// The links that may have something to do.
    touched: Vec<ConnId>,
    common: Common,
}

struct Entry<'m> {
    link: Link<'m>,
    /// The link's place in the deadlines.
    listed: Option<Instant>,
    /// The bytes that are charged to the budget for the link.
    charged: usize,
}

/// The engine as the inner driver sees it: with ciphertext, for connections that have a link.
struct Ciphertext<'a, 'm, P> {
    links: &'a mut Links<'m>,
    engine: &'a mut P,
}

impl<'m, D: Driver<'m>> Secured<'m, D> {
    pub fn new(
        inner: D,
        listeners: Vec<Option<Tls>>,
        capacity: &Capacity,
        frame_timeout: Duration,
    ) -> Self {
        let common = Common::new(frame_timeout);
        Self {
            inner,
            links: Links { by_slot: BySlot::new(capacity), touched: Vec::new(), common },
            listeners,
            epoch: std::time::Instant::now(),
            deadlines: BTreeSet::new(),
            retries: Vec::new(),
        }
    }

    fn now(&self) -> Instant {
        Instant::ZERO + self.epoch.elapsed()
    }

    /// Starts whatever the links that were touched need.
    fn settle(&mut self, engine: &mut impl DriverPort<'m>) {
        while let Some(conn) = self.links.touched.pop() {
            let Links { by_slot, common, .. } = &mut self.links;
            let Some(entry) = find(by_slot, conn) else { continue };
            let next = entry.link.next(common, engine);
            let held = if matches!(next, Next::Close { .. }) { 0 } else { entry.link.held() };
            engine.charge(mem::replace(&mut entry.charged, held), held);
            if entry.listed != entry.link.deadline() {
                if let Some(old) = mem::replace(&mut entry.listed, entry.link.deadline()) {
                    self.deadlines.remove(&(old, conn));
                }
                self.deadlines.extend(entry.listed.map(|new| (new, conn)));
            }
            if !matches!(next, Next::Rest | Next::Retry) {
                self.links.touched.push(conn);
            }
            let port = &mut self.links.before(engine);
            match next {
                Next::Recv(into) => self.inner.recv(conn, 0, into, port),
                Next::Send => self.inner.send(conn, port),
                Next::ShutdownWrite => self.inner.shutdown_write(conn, port),
                Next::Cancel => self.inner.cancel(conn, port),
                Next::Close { reset } => {
                    *port.links.by_slot.at(conn.slot()) = None;
                    self.inner.close(conn, reset, port);
                }
                Next::Retry => self.retries.push(conn),
                Next::Rest => {}
            }
        }
    }
}

impl<'m, D: Driver<'m>> Driver<'m> for Secured<'m, D> {
    fn listen(&mut self, listener: Socket, shared: bool) -> io::Result<()> {
        self.inner.listen(listener, shared)
    }

    fn may_accept(&self, listener: usize) -> bool {
        self.inner.may_accept(listener)
    }

    fn accept(&mut self, listener: usize) -> io::Result<Option<(Socket, SockAddr)>> {
        self.inner.accept(listener)
    }

    fn stop_listening(&mut self) {
        self.inner.stop_listening();
        let now = self.now();
        for &(_, conn) in &self.deadlines {
            self.links.touch(conn).into_iter().for_each(|link| link.on_stop(now));
        }
    }

    fn attach(&mut self, conn: ConnId, socket: Socket, source: Source) {
        self.inner.attach(conn, socket, source);
        if let Some(Some(tls)) = source.listener.map(|listener| &self.listeners[listener]) {
            let link = Link::new(conn, tls, self.now());
            *self.links.by_slot.at(conn.slot()) =
                Some(Box::new(Entry { link, listed: None, charged: 0 }));
            self.links.touched.push(conn);
        }
    }

    fn connect(&mut self, conn: ConnId, socket: Socket, to: &SockAddr) -> io::Result<()> {
        self.inner.connect(conn, socket, to)
    }

    fn poll_connect(&mut self) -> Option<(ConnId, io::Result<()>)> {
        self.inner.poll_connect()
    }

    fn recv(
        &mut self,
        conn: ConnId,
        seq: u16,
        into: Option<Block<'m>>,
        port: &mut impl DriverPort<'m>,
    ) {
        match self.links.touch(conn) {
            Some(link) => link.recv(seq, into),
            None => self.inner.recv(conn, seq, into, &mut self.links.before(port)),
        }
        self.settle(port);
    }

    fn send(&mut self, conn: ConnId, port: &mut impl DriverPort<'m>) {
        match self.links.touch(conn) {
            Some(link) => link.send(),
            None => self.inner.send(conn, &mut self.links.before(port)),
        }
        self.settle(port);
    }

    fn shutdown_write(&mut self, conn: ConnId, port: &mut impl DriverPort<'m>) {
        match self.links.touch(conn) {
            Some(link) => link.shutdown_write(),
            None => self.inner.shutdown_write(conn, &mut self.links.before(port)),
        }
        self.settle(port);
    }

    fn probe(&mut self, conn: ConnId) -> Backlog {
        let socket = self.inner.probe(conn);
        find(&mut self.links.by_slot, conn).map_or(socket, |entry| entry.link.backlog(socket))
    }

    fn cancel(&mut self, conn: ConnId, port: &mut impl DriverPort<'m>) {
        match self.links.touch(conn) {
            Some(link) => link.cancel(),
            None => self.inner.cancel(conn, &mut self.links.before(port)),
        }
        self.settle(port);
    }

    fn close_socket(&mut self, conn: ConnId, reset: bool) {
        self.inner.close_socket(conn, reset);
    }

    fn close(&mut self, conn: ConnId, reset: bool, port: &mut impl DriverPort<'m>) {
        match self.links.touch(conn) {
            Some(link) => link.close(reset),
            None => self.inner.close(conn, reset, &mut self.links.before(port)),
        }
        self.settle(port);
    }

    fn set_alarm(&mut self, delay: Duration) -> bool {
        self.inner.set_alarm(delay)
    }

    fn wait(
        &mut self,
        timeout: Option<Duration>,
        port: &mut impl DriverPort<'m>,
    ) -> io::Result<()> {
        let ours = [
            self.deadlines.first().map(|&(deadline, _)| deadline - self.now()),
            (!self.retries.is_empty()).then_some(RETRY_AFTER),
            (!self.links.touched.is_empty()).then_some(Duration::ZERO),
        ];
        let timeout = ours.into_iter().flatten().chain(timeout).min();
        self.inner.wait(timeout, &mut self.links.before(port))
    }

    fn reap(&mut self, port: &mut impl DriverPort<'m>) {
        let now = self.now();
        self.links.common.set_now(now);
        for conn in self.retries.drain(..) {
            self.links.touch(conn).into_iter().for_each(Link::on_retry);
        }
        self.inner.reap(&mut self.links.before(port));
        self.settle(port);

        while let Some(&(_, conn)) = self.deadlines.first().filter(|(due, _)| *due <= now) {
            let entry = find(&mut self.links.by_slot, conn).expect("closing unlists a link");
            entry.link.on_deadline(self.inner.probe(conn), &self.links.common);
            self.links.touched.push(conn);
            self.settle(port);
        }
    }
}

impl<'m> Links<'m> {
    /// The connection's link, if it has one, which then gets a look when the driver settles.
    #[inline]
    fn touch(&mut self, conn: ConnId) -> Option<&mut Link<'m>> {
        let entry = find(&mut self.by_slot, conn)?;
        self.touched.push(conn);
        Some(&mut entry.link)
    }

    #[inline]
    fn before<'a, P>(&'a mut self, engine: &'a mut P) -> Ciphertext<'a, 'm, P> {
        Ciphertext { links: self, engine }
    }
}

#[inline]
fn find<'a, 'm>(
    by_slot: &'a mut BySlot<Option<Box<Entry<'m>>>>,
    conn: ConnId,
) -> Option<&'a mut Entry<'m>> {
    by_slot.get(conn.slot())?.as_deref_mut().filter(|entry| entry.link.conn() == conn)
}

// SAFETY: a link's unsent ciphertext is on the heap. The link neither changes nor drops it while
// its send is outstanding, and `Secured` drops the inner driver before the links. For any other
// connection, the output is the engine's.
#[allow(unsafe_code)]
unsafe impl<'m, P: DriverPort<'m>> DriverPort<'m> for Ciphertext<'_, 'm, P> {
    #[inline]
    fn receive_limit(&self, conn: ConnId) -> usize {
        self.engine.receive_limit(conn)
    }

    #[inline]
    fn complete_part(&mut self, conn: ConnId, block: Block<'m>, count: usize) -> bool {
        let (Links { by_slot, touched, common }, engine) = (&mut *self.links, &mut *self.engine);
        let Some(Entry { link, .. }) = find(by_slot, conn) else {
            return engine.complete_part(conn, block, count);
        };
        touched.push(conn);
        link.on_part(block, count, common, engine)
    }

    fn charge(&mut self, before: usize, after: usize) {
        self.engine.charge(before, after);
    }
}

impl<'m, P: Port<'m>> Port<'m> for Ciphertext<'_, 'm, P> {
    #[inline]
    fn take_block(&mut self) -> Option<Block<'m>> {
        self.engine.take_block()
    }

    #[inline]
    fn put_block(&mut self, block: Block<'m>) {
        self.engine.put_block(block);
    }

    #[inline]
    fn output(&self, conn: ConnId) -> impl Iterator<Item = &[u8]> {
        let entry = self.links.by_slot.peek(conn.slot()).and_then(Option::as_deref);
        let plaintext = entry.is_none().then(|| self.engine.output(conn));
        entry.map(|entry| entry.link.unsent()).into_iter().chain(plaintext.into_iter().flatten())
    }

    #[inline]
    fn complete(&mut self, done: Done<'m>) {
        let (Links { by_slot, touched, common }, engine) = (&mut *self.links, &mut *self.engine);
        let Some(Entry { link, .. }) = find(by_slot, done.conn()) else {
            return engine.complete(done);
        };
        touched.push(link.conn());
        match done {
            Done::Recv { block, result, .. } => link.on_recv(block, result, common, engine),
            Done::Send { result, .. } => link.on_sent(result, common, engine),
            Done::ShutdownWrite { result, .. } => link.on_shutdown_write(result, engine),
            other => engine.complete(other),
        }
    }
}
