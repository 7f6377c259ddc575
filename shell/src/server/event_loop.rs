//! The loop of one I/O thread, over any driver.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use millpond_core::cluster::Job;
use millpond_core::io::{Backlog, Done, Op, Port};
use millpond_core::{ConnId, Engine, Handler, Instant, Opened, Origin};
use socket2::Socket;

use super::Shared;
use super::acceptor::{Acceptor, Client, canonical};
use super::connect_thread::ConnectThread;
use super::connector::Connector;
use super::inbox::Exchange;
use super::jobs::Workshop;
use crate::driver::{Driver, Source};
use crate::sync::lock;

/// A long run of sends stops to take in input after this many, and each time that has doubled.
/// Broadcasts that came meanwhile then reach the remaining members in the same send.
const FIRST_LOOK: i32 = 32;

/// What an I/O thread works with.
pub(super) struct Team<'t, 'm, H: Handler<M>, M> {
    pub shared: &'m Shared<M>,
    pub connect_thread: &'m ConnectThread,
    pub workshop: Option<&'t Workshop<'m, H, M>>,
    /// Where every engine's clock starts.
    pub epoch: std::time::Instant,
}

pub(super) struct EventLoop<'t, 'm, D, H: Handler<M>, M> {
    team: Team<'t, 'm, H, M>,
    lane: usize,
    driver: D,
    engine: Engine<'m, H, M>,
    /// Only the first thread's has listeners.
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
        team: Team<'t, 'm, H, M>,
        lane: usize,
        engine: Engine<'m, H, M>,
        mut driver: D,
        listeners: Vec<Socket>,
    ) -> io::Result<Self> {
        let (shared, capacity) = (team.shared, &team.shared.plan.lanes[lane].capacity);
        Ok(Self {
            acceptor: Acceptor::new(shared, listeners, &mut driver)?,
            connector: Connector::new(shared.settings.socket, team.connect_thread, lane, capacity),
            exchange: Exchange::new(shared, lane),
            clients: Vec::with_capacity(capacity.connections),
            jobs: Vec::with_capacity(capacity.jobs),
            probes: Vec::with_capacity(capacity.connections),
            alarm: Instant::ZERO,
            team,
            lane,
            driver,
            engine,
        })
    }

    pub fn run(mut self) -> io::Result<()> {
        let lane = &self.team.shared.directory.lanes[self.lane];
        loop {
            let (rung, now) = (lane.bell.get_up(), self.now());
            self.engine.advance(now);
            self.driver.reap(&mut self.engine);
            self.take_in(rung, now);
            self.submit()?;
            if let Some(workshop) = self.team.workshop {
                workshop.dispatch(&mut self.engine, &mut self.jobs);
            }
            self.exchange.pass_on(&mut self.engine);
            let stats = self.engine.stats();
            *lock(&lane.stats) = stats;
            self.exchange.account(stats.messages.used);
            if self.engine.is_finished() {
                return Ok(());
            }
            let timeout = self.next_deadline().and_then(|deadline| self.timeout(now, deadline));
            let timeout = if lane.bell.lie_down() { timeout } else { Some(Duration::ZERO) };
            self.driver.wait(timeout, &mut self.engine)?;
        }
    }

    /// Takes in what does not come from a connection's own socket.
    fn take_in(&mut self, rung: bool, now: Instant) {
        let shared = self.team.shared;
        if rung && shared.directory.is_stopping() {
            self.acceptor.stop(&mut self.driver);
            let is_urgent = shared.grace_ended.load(SeqCst);
            self.engine.shut_down(if is_urgent { Duration::ZERO } else { shared.settings.grace });
        }
        if rung {
            shared.inboxes[self.lane].take_clients(&mut self.clients);
        }
        self.acceptor.accept(now, &mut self.driver, &mut self.clients);
        if !self.clients.is_empty() {
            let mut clients = std::mem::take(&mut self.clients);
            clients.drain(..).for_each(|client| self.open(client));
            self.clients = clients;
        }
        self.connector.poll(rung, &mut self.driver, &mut self.engine);
        if let Some(workshop) = self.team.workshop {
            workshop.collect(self.lane, &mut self.engine, &mut self.jobs);
        }
        if rung || self.exchange.is_blocked() {
            self.exchange.receive(&mut self.engine);
        }
    }

    fn open(&mut self, client: Client) {
        let shared = self.team.shared;
        let endpoint = &shared.endpoints[client.listener];
        let local = match endpoint.address {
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
        // Its slot was claimed, so only a server that is stopping refuses it.
        let Ok(conn) = self.engine.open_with(&opened, &*endpoint.framing) else {
            return client.reset();
        };
        super::log::opened(conn, client.peer);
        if let Some((addresses, peer)) = shared.directory.addresses.as_ref().zip(client.peer) {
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
            // engine must hear of those before it judges a peer by what a probe saw.
            self.look_around()?;
            for (conn, backlog) in self.probes.drain(..) {
                self.engine.complete(Done::Probe { conn, backlog });
            }
        }
    }

    fn start_operations(&mut self) -> io::Result<()> {
        // Sends that answer no receive, as in a broadcast, and how many call for a look at the input.
        let (mut fan_out, mut look_at) = (0, FIRST_LOOK);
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
                Op::Close { conn, reset } => driver.release(conn, reset, engine),
            }
            if fan_out == look_at {
                look_at = look_at.saturating_mul(2);
                self.look_around()?;
            }
        }
        Ok(())
    }

    /// Completes what has finished, in the middle of a turn.
    fn look_around(&mut self) -> io::Result<()> {
        self.driver.wait(Some(Duration::ZERO), &mut self.engine)?;
        self.driver.reap(&mut self.engine);
        // That may also have found a client or a connect, which the next turn takes in.
        self.team.shared.directory.lanes[self.lane].bell.ring();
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
        Instant::ZERO + self.team.epoch.elapsed()
    }
}

impl<H: Handler<M>, M> Clone for Team<'_, '_, H, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<H: Handler<M>, M> Copy for Team<'_, '_, H, M> {}
