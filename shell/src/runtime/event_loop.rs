//! The loop of one I/O thread, over any driver.

use std::io;
use std::time::Duration;

use millpond_core::cluster::Job;
use millpond_core::io::{Backlog, Done, Op, Port};
use millpond_core::{ConnId, Engine, Handler, Instant, Opened, Origin};
use socket2::Socket;

use super::acceptor::Acceptor;
use super::client::{Client, canonical};
use super::connect_thread::ConnectThread;
use super::connector::Connector;
use super::exchange::Exchange;
use super::jobs::JobDispatcher;
use super::shared::Shared;
use super::stop::Stop;
use crate::driver::{Driver, Source};
use crate::log;

/// A long run of sends stops to take in input after this many, and each time that has doubled.
/// Broadcasts that came meanwhile then reach the remaining members in the same send.
const SENDS_BEFORE_REAP: i32 = 32;

/// The parts of the server that every I/O thread borrows.
pub(crate) struct ThreadContext<'t, 'm, H: Handler<M>, M> {
    pub shared: &'m Shared<M>,
    pub connect_thread: &'m ConnectThread,
    pub dispatcher: Option<&'t JobDispatcher<'m, H, M>>,
    /// Where every engine's clock starts.
    pub epoch: std::time::Instant,
}

pub(crate) struct EventLoop<'t, 'm, D, H: Handler<M>, M> {
    context: ThreadContext<'t, 'm, H, M>,
    shard: usize,
    driver: D,
    engine: Engine<'m, H, M>,
    /// Only the first thread's acceptor has listeners.
    acceptor: Acceptor<'m, M>,
    connector: Connector<'m>,
    exchange: Exchange<'m, M>,
    clients: Vec<Client>,
    jobs: Vec<Job<'m, H::Session>>,
    /// What probes have seen, until the engine is told.
    probes: Vec<(ConnId, Backlog)>,
    /// When the driver's alarm goes off, or last did.
    alarm: Instant,
}

impl<'t, 'm, D: Driver<'m>, H: Handler<M, Session: Send> + Sync, M: Send>
    EventLoop<'t, 'm, D, H, M>
{
    pub fn new(
        context: ThreadContext<'t, 'm, H, M>,
        shard: usize,
        engine: Engine<'m, H, M>,
        mut driver: D,
        listeners: Vec<Socket>,
    ) -> io::Result<Self> {
        let (shared, capacity) = (context.shared, &context.shared.plan().shards()[shard].capacity);
        Ok(Self {
            acceptor: Acceptor::new(shared, listeners, &mut driver)?,
            connector: Connector::new(
                shared.settings().socket,
                context.connect_thread,
                shard,
                capacity,
            ),
            exchange: Exchange::new(shared, shard),
            clients: Vec::with_capacity(capacity.connections),
            jobs: Vec::with_capacity(capacity.jobs),
            probes: Vec::with_capacity(capacity.connections),
            alarm: Instant::ZERO,
            context,
            shard,
            driver,
            engine,
        })
    }

    pub fn run(mut self) -> io::Result<()> {
        let shard = &self.context.shared.directory().shards()[self.shard];
        loop {
            let (notified, now) = (shard.notifier().unpark(), self.now());
            self.engine.advance(now);
            self.driver.reap(&mut self.engine);
            self.take_in(notified, now);
            self.submit()?;
            if let Some(dispatcher) = self.context.dispatcher {
                dispatcher.dispatch(&mut self.engine, &mut self.jobs);
            }
            self.exchange.pass_on(&mut self.engine);
            let stats = self.engine.stats();
            shard.set_stats(stats);
            self.exchange.account(stats.messages.used);
            if self.engine.is_finished() {
                return Ok(());
            }
            let timeout = self.next_deadline().and_then(|deadline| self.timeout(now, deadline));
            let timeout = if shard.notifier().try_park() { timeout } else { Some(Duration::ZERO) };
            self.driver.wait(timeout, &mut self.engine)?;
        }
    }

    /// Takes in what does not come from a connection's own socket.
    fn take_in(&mut self, notified: bool, now: Instant) {
        let shared = self.context.shared;
        if notified && let Some(stop) = shared.directory().requested_stop() {
            self.acceptor.stop(&mut self.driver);
            let is_urgent = stop == Stop::Now;
            self.engine.shut_down(if is_urgent { Duration::ZERO } else { shared.settings().grace });
        }
        if notified {
            shared.inboxes()[self.shard].take_clients(&mut self.clients);
        }
        self.acceptor.accept(now, &mut self.driver, &mut self.clients);
        if !self.clients.is_empty() {
            let mut clients = std::mem::take(&mut self.clients);
            clients.drain(..).for_each(|client| self.open(client));
            self.clients = clients;
        }
        self.connector.poll(notified, &mut self.driver, &mut self.engine);
        if let Some(dispatcher) = self.context.dispatcher {
            dispatcher.collect(self.shard, &mut self.engine, &mut self.jobs);
        }
        if notified || self.exchange.is_blocked() {
            self.exchange.receive(&mut self.engine);
        }
    }

    fn open(&mut self, client: Client) {
        let shared = self.context.shared;
        let endpoint = &shared.endpoints()[client.listener];
        let local = match endpoint.address() {
            Some(any) if any.ip().is_unspecified() => {
                client.socket.local_addr().ok().and_then(|ours| ours.as_socket())
            }
            address => address,
        };
        let opened = Opened {
            peer: client.peer,
            local: local.map(canonical),
            origin: Origin::Listener(client.listener),
        };
        // The client's slot was claimed, so only a server that is stopping refuses it.
        let Ok(conn) = self.engine.open_with(&opened, endpoint.framing()) else {
            return client.reset();
        };
        log::opened(conn, client.peer);
        if let Some((addresses, peer)) = shared.directory().addresses().zip(client.peer) {
            addresses.assign(conn, peer.ip());
        }
        let source = Source { listener: Some(client.listener), is_unix: client.peer.is_none() };
        self.driver.attach(conn, client.socket, source);
    }

    fn submit(&mut self) -> io::Result<()> {
        loop {
            self.start_operations()?;
            if self.probes.is_empty() {
                return Ok(());
            }
            // A socket no longer shows the bytes that a finished operation has moved, so the
            // engine must hear of those before it checks a timeout against a probe.
            self.reap_mid_turn()?;
            for (conn, backlog) in self.probes.drain(..) {
                self.engine.complete(Done::Probe { conn, backlog });
            }
        }
    }

    fn start_operations(&mut self) -> io::Result<()> {
        // Sends that answer no receive, as in a broadcast, and how many call for a reap.
        let (mut fan_out, mut reap_at) = (0, SENDS_BEFORE_REAP);
        while let Some(op) = self.engine.poll_op() {
            let Self { engine, driver, connector, probes, .. } = self;
            fan_out +=
                i32::from(matches!(op, Op::Send(_))) - i32::from(matches!(op, Op::Recv { .. }));
            match op {
                Op::Recv { conn, seq, into } => driver.recv(conn, seq, into, engine),
                Op::Send(conn) => driver.send(conn, engine),
                Op::Connect { conn, target } => connector.start(conn, target, driver, engine),
                Op::ShutdownWrite(conn) => driver.shutdown_write(conn, engine),
                Op::Probe(conn) => probes.push((conn, driver.probe(conn))),
                Op::Cancel(conn) => {
                    connector.cancel(conn, engine);
                    driver.cancel(conn, engine);
                    engine.complete(Done::Cancel(conn));
                }
                Op::Close { conn, reset } => driver.close(conn, reset, engine),
            }
            if fan_out == reap_at {
                reap_at = reap_at.saturating_mul(2);
                self.reap_mid_turn()?;
            }
        }
        Ok(())
    }

    /// Completes what has finished, in the middle of a turn.
    fn reap_mid_turn(&mut self) -> io::Result<()> {
        self.driver.wait(Some(Duration::ZERO), &mut self.engine)?;
        self.driver.reap(&mut self.engine);
        // The reap may also have found a client or a connect, which the next turn takes in.
        self.context.shared.directory().notify(self.shard);
        Ok(())
    }

    fn next_deadline(&self) -> Option<Instant> {
        [self.engine.next_deadline(), self.acceptor.retry_at()].into_iter().flatten().min()
    }

    /// What the wait needs in order to end by `deadline`. A timeout starts and cancels a kernel
    /// timer in each sleep, which is a tenth of a short turn. So the alarm is used if there is one.
    /// Deadlines mostly move later, and it is left to go off early then, for one idle turn.
    fn timeout(&mut self, turn_start: Instant, deadline: Instant) -> Option<Duration> {
        if deadline <= turn_start {
            return Some(Duration::ZERO);
        }
        if self.alarm <= turn_start || deadline < self.alarm {
            let delay = deadline - self.now();
            if !self.driver.set_alarm(delay) {
                return Some(delay);
            }
            self.alarm = deadline;
        }
        None
    }

    fn now(&self) -> Instant {
        Instant::ZERO + self.context.epoch.elapsed()
    }
}

impl<H: Handler<M>, M> Clone for ThreadContext<'_, '_, H, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<H: Handler<M>, M> Copy for ThreadContext<'_, '_, H, M> {}
