//! The course of one run: a storm of faults, and then a calm in which everything must finish.
//!
//! Time creeps while anybody has work to do, and leaps only when all is still. So a peer that
//! does not stall on purpose is never late, and must never be closed.

use std::cell::{RefCell, RefMut};
use std::time::Duration;

use millpond::HeapStorage;
use millpond_core::cluster::{Cluster, Command};
use millpond_core::engine::Stats;
use millpond_core::{Config, Engine, Instant};

use super::app::App;
use super::choices::Choices;
use super::cluster::Board;
use super::host::{Host, Parcel};
use super::model::{Audience, Model, Note, Sender};
use super::peer::{Pause, Peer, SLOW_RATE};
use super::plan::{Plan, Role};
use super::trace;

struct World<'m> {
    app: &'m App,
    board: &'m Board,
    hosts: Vec<Host<'m>>,
    catch_ups: u32,
    /// Jobs wait, however long that is.
    workers_busy: bool,
}

pub fn run(mut choices: Choices, traced: bool) -> Vec<Stats> {
    let plan = Plan::draw(&mut choices);
    let Plan { engines, capacity, config, .. } = plan;
    let clustered = engines > 1 || capacity.jobs > 0 || choices.one_in(4);
    let steps = choices.pick(&[30, 100, 300]);
    let model = Model {
        now: Instant::from_millis(choices.pick(&[0, 1 << 40])),
        choices,
        plan,
        peers: Vec::new(),
        notes: Vec::new(),
        calm: false,
        eager: false,
        crawling: false,
        on_worker: false,
        stop_by: None,
        events: 0,
        traced,
    };
    trace!(model, "{engines} of {capacity:?}, watermark {}", config.watermark);
    let (app, board) = (App(RefCell::new(model)), Board::new(engines));
    let mut storages: Vec<_> =
        (0..engines).map(|_| HeapStorage::new(capacity).expect("it is small")).collect();
    let hosts = storages.iter_mut().zip(0..).map(|(storage, number)| {
        let cluster = clustered.then_some((number, &board as &dyn Cluster));
        let config = Config { cluster, tick: config.tick.filter(|_| number == 0), ..config };
        Host::new(&app, Engine::new(&app, config, storage.lend()))
    });
    let mut world = World {
        app: &app,
        board: &board,
        hosts: hosts.collect(),
        catch_ups: 0,
        workers_busy: false,
    };
    for _ in 0..steps {
        if world.model().choices.is_spent() {
            break;
        }
        world.step();
    }
    world.calm();
    world.hosts.iter().map(|host| host.engine.stats()).collect()
}

impl<'m> World<'m> {
    fn model(&self) -> RefMut<'m, Model> {
        self.app.0.borrow_mut()
    }

    fn step(&mut self) {
        let mut model = self.model();
        model.now = model.now + Duration::from_micros(model.choices.pick(&[0, 0, 5, 100]));
        let (host, peer) = (model.choices.below(self.hosts.len()), model.any_peer());
        let (choice, now) = (model.choices.below(64), model.now);
        let most = model.choices.pick(&[1, 7, 100, usize::MAX]);
        drop(model);
        match (choice, peer) {
            (0..=4, _) | (_, None) => self.hosts[host].accept(),
            (5..=22, Some(peer)) => drop(self.model().peers[peer].act(most)),
            (23..=26, Some(peer)) => self.misbehave(peer),
            (27, Some(peer)) => self.post(peer),
            (28, Some(peer)) => self.send_from_outside(peer),
            (29, _) => self.let_time_pass(),
            (37, _) if self.model().choices.one_in(2) => self.crawl(),
            (30, _) if self.model().choices.one_in(8) => self.shut_down(),
            (31..=36, _) => self.hosts[host].run_worker(),
            _ => {
                self.hosts[host].run_kernel();
                if self.hosts[host].is_awake(now) {
                    self.hosts[host].turn();
                }
                if !self.model().delay() {
                    self.forward(host);
                }
            }
        }
    }

    fn misbehave(&mut self, index: usize) {
        let model = &mut *self.model();
        let (resets, peer) = (model.fault(), &mut model.peers[index]);
        match model.choices.below(3) {
            _ if resets => {
                peer.socket.reset = true;
                peer.excuse(&["io", "connect_failed"]);
            }
            _ if peer.slow => {}
            0 => peer.stalls_sending ^= true,
            _ => peer.stalls_reading ^= true,
        }
    }

    fn post(&mut self, index: usize) {
        let peer = &mut self.model().peers[index];
        self.hosts[usize::from(peer.id.engine())].send(Parcel::Message(peer.id, peer.posted));
        peer.posted += 1;
    }

    /// Does what a handle would, but does not first check that the id is fresh.
    fn send_from_outside(&mut self, index: usize) {
        let mut model = self.model();
        let (payload, id) = (model.draw_note(), model.peers[index].id);
        if model.fault() {
            model.peers[index].excuse(&["closed", "aborted"]);
            return self.route(model.choices.pick(&[Command::Close(id), Command::Abort(id)]), None);
        }
        let role = model.peers[index].role;
        let (command, to) = match role {
            Role::Social if model.choices.one_in(2) => {
                (Command::Send { to: id, payload: &payload }, Audience::Peer(index))
            }
            _ => {
                let everyone = Audience::Group { group: 0, except: None };
                (Command::broadcast(0, &payload), everyone)
            }
        };
        trace!(model, "note {} from outside to {to:?}", model.notes.len());
        let note = Note { from: Sender::Outside, to, len: payload.len(), then: None };
        model.accept(note, None, |_| true);
        self.route(command, None);
    }

    fn route(&mut self, command: Command<'_>, from: Option<usize>) {
        let ((header, payload), from) =
            (command.to_bytes(), from.map_or(u8::MAX, |from| from as u8));
        for (host, _) in self.hosts.iter_mut().zip(0..).filter(|&(_, to)| command.goes_to(from, to))
        {
            host.send(Parcel::Command([&header, payload].concat()));
        }
    }

    /// Passes on an engine's commands, and wakes every engine if a group has caught up.
    fn forward(&mut self, from: usize) {
        loop {
            let outbox = self.hosts[from].engine.outbox().to_vec();
            let Some((command, size)) = Command::from_bytes(&outbox) else { break };
            self.route(command, Some(from));
            self.hosts[from].engine.consume_outbox(size);
            self.model().events += 1;
            if self.model().delay() {
                break;
            }
        }
        if std::mem::replace(&mut self.catch_ups, self.board.catch_ups()) != self.catch_ups {
            self.hosts.iter_mut().for_each(|host| host.notified = true);
        }
    }

    fn shut_down(&mut self) {
        let mut model = self.model();
        if model.stop_by.is_none() {
            for peer in model.peers.iter_mut().filter(|peer| peer.socket.filled == 0) {
                peer.taken_before_stop = peer.socket.read;
            }
        }
        let grace = Duration::from_millis(model.choices.pick(&[0, 800, 100_000]));
        let (now, end) = (model.now, model.now + grace);
        trace!(model, "shut down, with a grace of {grace:?}");
        model.stop_by = Some(model.stop_by.map_or(end, |earlier| earlier.min(end)));
        for host in &mut self.hosts {
            host.engine.advance(now);
            host.engine.shut_down(grace);
            host.notified = true;
        }
    }

    fn let_time_pass(&mut self) {
        self.workers_busy = self.model().choices.one_in(3);
        let leaps = self.model().choices.pick(&[1, 3, 12]);
        for _ in 0..leaps {
            let oversleep = self.model().choices.pick(&[0, 0, 0, 200, 8000]);
            self.leap(Duration::from_millis(oversleep));
        }
        self.workers_busy = false;
    }

    /// Seconds pass, in each of which the slow peers move a few bytes each way. That is enough for
    /// every deadline, and never to be evicted.
    fn crawl(&mut self) {
        self.model().crawling = true;
        let seconds = self.model().choices.pick(&[3, 15, 15, 150]);
        for _ in 0..seconds {
            self.model()
                .peers
                .iter_mut()
                .filter(|peer| peer.slow)
                .for_each(|peer| _ = peer.act(SLOW_RATE));
            self.settle();
            let mut model = self.model();
            for peer in model.peers.iter_mut().filter(|peer| !peer.socket.closed) {
                if peer.slow { peer.excuse_crawling() } else { peer.excuse_waiting() }
            }
            model.now = model.now + Duration::from_secs(1);
            if !model.peers.iter().any(|peer| peer.slow && peer.is_moving()) {
                break;
            }
        }
        self.model().crawling = false;
    }

    /// Lets all work finish, and then sleeps until `oversleep` after the next deadline.
    fn leap(&mut self, oversleep: Duration) {
        self.settle();
        let next = self.hosts.iter().filter_map(|host| host.engine.next_deadline()).min();
        let mut model = self.model();
        model.peers.iter_mut().filter(|peer| !peer.socket.closed).for_each(Peer::excuse_waiting);
        model.now = next.unwrap_or(model.now) + oversleep;
        trace!(model, "time has leapt");
    }

    /// Runs, with no time passing, until every thread would sleep.
    fn settle(&mut self) {
        let now = self.model().now;
        self.model().eager = true;
        let mut idle_rounds = 0;
        for round in 0.. {
            assert!(round < 100_000 && idle_rounds < 4, "an engine spins");
            let before = self.model().events;
            let crawling = self.model().crawling;
            let act = |peer: &mut Peer| !(crawling && peer.slow) && peer.act(usize::MAX);
            let peers_acted =
                self.model().peers.iter_mut().fold(false, |any, peer| act(peer) | any);
            let mut awake = false;
            for number in 0..self.hosts.len() {
                let host = &mut self.hosts[number];
                host.run_kernel();
                if !self.workers_busy {
                    host.run_worker();
                }
                if host.is_awake(now) {
                    awake = true;
                    host.turn();
                }
                self.forward(number);
            }
            let still = !peers_acted && self.model().events == before;
            idle_rounds = if still { idle_rounds + 1 } else { 0 };
            if still && !awake && !self.hosts.iter().any(|host| host.is_awake(now)) {
                break;
            }
        }
        trace!(self.model(), "all is still{}", self.describe());
        let before = self.model().events;
        self.hosts.iter_mut().for_each(Host::turn);
        assert_eq!(self.model().events, before, "an engine slept while it had work to do");
        self.model().eager = false;
    }

    fn describe(&self) -> String {
        self.hosts.iter().map(|host| format!("\n  {:?}", host.engine)).collect()
    }

    fn calm(&mut self) {
        if self.model().stop_by.is_some() {
            self.shut_down();
        }
        self.model().calm = true;
        if self.model().choices.one_in(5) {
            self.outlast_stalls();
        }
        trace!(self.model(), "the faults stop");
        for peer in &mut self.model().peers {
            (peer.stalls_sending, peer.stalls_reading) = (false, false);
            peer.stays &= !peer.ends_badly;
        }
        self.end_pauses();
        let mut model = self.model();
        for peer in &mut model.peers {
            let served = peer.script.is_empty() && peer.messages_seen == peer.posted;
            let supplied = peer.owed.is_empty() && peer.expected.is_empty() && !peer.awaits_room;
            let over = peer.socket.closed || peer.socket.output_ended;
            assert!(over || served, "{} has frames or messages that do not run", peer.id);
            assert!(over || supplied, "{} has output or a sent hook that does not come", peer.id);
            peer.stays = false;
        }
        drop(model);
        self.settle();
        for peer in &self.model().peers {
            assert!(peer.socket.closed && peer.socket.outstanding == 0, "{} is stuck", peer.id);
        }
        self.hosts.iter_mut().for_each(Host::check_empty);
        assert!(self.board.is_empty(), "the cluster still knows a connection or a group");
    }

    /// Checks that peers that stall for good are closed, and hold nobody else up for good.
    fn outlast_stalls(&mut self) {
        let mut still_leaps = 0;
        while still_leaps < 4 {
            let progress = |model: &Model| -> usize {
                // An evicted peer is closed only once its last job's commands have found room.
                let steps = |Peer { handled, socket, .. }: &Peer| {
                    handled + usize::from(socket.cancelled) + usize::from(socket.closed)
                };
                model.peers.iter().map(steps).sum()
            };
            let (before, count) = {
                let model = self.model();
                (progress(&model), model.peers.len())
            };
            for index in 0..count {
                if self.model().peers[index].pause == Some(Pause::Message) {
                    self.post(index);
                }
            }
            self.leap(Duration::from_secs(60));
            still_leaps = if progress(&self.model()) == before { still_leaps + 1 } else { 0 };
        }
        self.settle();
        for peer in &self.model().peers {
            let (id, socket) = (peer.id, &peer.socket);
            // A tied peer may stop reading for as long as it likes.
            if !socket.closed && peer.partner.is_none() {
                assert!(!socket.sending && !socket.output_ended, "{id} outlasts its deadline");
                assert_eq!(peer.handled, socket.arrived, "{id} is held up, or stalls unpunished");
            }
        }
    }

    fn end_pauses(&mut self) {
        for _ in 0..1000 {
            self.settle();
            let waits = |peer: &Peer| peer.pause.is_some() && peer.reason.is_none();
            let Some(index) = self.model().peers.iter().position(waits) else { return };
            let by_message = self.model().peers[index].pause == Some(Pause::Message);
            self.leap(Duration::from_secs(if by_message { 0 } else { 10 }));
            self.post(index);
        }
        panic!("a pause does not end");
    }
}
