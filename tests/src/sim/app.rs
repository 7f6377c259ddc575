//! The simulated server's handler. It does what it must, and whatever else comes into its head,
//! and tells the model what was accepted.

use std::cell::{RefCell, RefMut};
use std::panic::resume_unwind;
use std::time::Duration;

use millpond_core::{Capacity, CloseReason, Conn, Context, Error, Handler, Opened, Origin};

use super::model::{Audience, Model, Note, Sender};
use super::peer::{GROUPS, Membership, Pause, Peer};
use super::plan::{Format, OVERHEAD, PlannedPanic, Role};
use super::trace;

/// The timer that ends a pause.
const RESUME: u64 = 0;
const MOST_PEERS: usize = 64;

pub struct App(pub RefCell<Model>);

/// One run of one connection's hook.
struct Hook<'h, 'a, 'm> {
    model: RefMut<'h, Model>,
    conn: &'h mut Conn<'a, 'm>,
    index: usize,
}

impl App {
    fn enter<'h, 'a, 'm>(
        &'h self,
        name: &str,
        conn: &'h mut Conn<'a, 'm>,
        index: usize,
    ) -> Hook<'h, 'a, 'm> {
        let mut model = self.0.borrow_mut();
        trace!(model, "{} hook {name}, on a worker: {}", conn.id(), model.on_worker);
        model.events += 1;
        let peer = &model.peers[index];
        assert_eq!(peer.id, conn.id(), "a hook got another connection's session");
        assert!(peer.opened != (name == "open"), "open is not the first hook, once");
        let last = matches!(name, "error" | "close");
        assert!(peer.reason.is_none() && (last || !peer.dismissed), "{name} ran after a close");
        Hook { model, conn, index }
    }
}

impl Handler<u32> for App {
    /// The peer's index in the model.
    type Session = usize;

    fn open(&self, conn: &mut Conn, index: &mut usize, opened: &Opened) -> Result<(), Error> {
        *index = match opened.origin {
            Origin::Listener(index) => {
                self.0.borrow_mut().peers[index].id = conn.id();
                index
            }
            Origin::Outbound(tag) => tag as usize,
        };
        let mut hook = self.enter("open", conn, *index);
        let peer = &mut hook.model.peers[*index];
        peer.opened = true;
        match (peer.role, peer.partner) {
            (Role::Relay, None) if !hook.model.choices.one_in(3) => hook.start_relay(),
            (Role::Social, _) => hook.join(0),
            _ => {}
        }
        hook.finish()
    }

    fn connected(&self, conn: &mut Conn, index: &mut usize) -> Result<(), Error> {
        self.enter("connected", conn, *index).finish()
    }

    fn frame(&self, conn: &mut Conn, index: &mut usize, frame: &[u8]) -> Result<(), Error> {
        let mut hook = self.enter("frame", conn, *index);
        let peer = &mut hook.model.peers[*index];
        assert!(peer.pause.is_none(), "a frame ran during a pause");
        let then = peer.on_frame(frame);
        match (peer.partner, peer.role) {
            (Some(partner), _) => hook.relay(partner, frame),
            (_, Role::Social) if then.is_none() && hook.model.choices.one_in(2) => {
                let result = hook.broadcast();
                assert!(
                    result.is_ok() || hook.model.plan.mixed,
                    "a frame hook could not broadcast"
                );
            }
            (_, Role::Private) if then.is_none() && hook.model.choices.one_in(3) => {
                assert_eq!(hook.conn.send(frame), Ok(()), "a frame hook had no room for an echo");
                hook.model.peers[*index].expect(frame, false);
            }
            _ if then.is_none() && hook.model.choices.one_in(4) => hook.reply_in_pieces(),
            _ => assert_eq!(hook.reply(then), Ok(()), "a frame hook had no room for its reply"),
        }
        let Model { peers, on_worker, .. } = &*hook.model;
        let Peer { role, partner, awaits_room, .. } = peers[*index];
        if role == Role::Relay && partner.is_none() && !awaits_room && !on_worker {
            hook.start_relay();
        }
        if let Some(format) = then {
            hook.conn.set_framing(format.framing);
            hook.model.peers[*index].format = format;
        }
        hook.finish()
    }

    fn wants_worker(&self, index: &usize, frame: &[u8]) -> bool {
        index.is_multiple_of(2) || frame.len().is_multiple_of(2)
    }

    fn sent(&self, conn: &mut Conn, index: &mut usize, bytes: usize) -> Result<(), Error> {
        let mut hook = self.enter("sent", conn, *index);
        let peer = &mut hook.model.peers[*index];
        peer.unreported = peer.unreported.checked_sub(bytes).expect("those were not written");
        if std::mem::take(&mut peer.awaits_room) {
            assert_eq!(hook.reply(None), Ok(()), "the sent hook promised room");
        }
        // Whims that send would lead to more of this hook without end.
        if hook.model.choices.one_in(16) { hook.finish() } else { Ok(()) }
    }

    fn timer(&self, conn: &mut Conn, index: &mut usize, token: u64) -> Result<(), Error> {
        let mut hook = self.enter("timer", conn, *index);
        let due = hook.model.peers[*index].timers[token as usize].take();
        assert!(due.expect("that timer is not set") <= hook.conn.now(), "a timer fired early");
        if token == RESUME {
            hook.resume(Pause::Timer);
        }
        hook.finish()
    }

    fn message(&self, conn: &mut Conn, index: &mut usize, number: u32) -> Result<(), Error> {
        let mut hook = self.enter("message", conn, *index);
        let peer = &mut hook.model.peers[*index];
        assert_eq!(number, peer.messages_seen, "a message was lost or reordered");
        peer.messages_seen += 1;
        hook.resume(Pause::Message);
        hook.finish()
    }

    fn tick(&self, server: &mut Context) {
        let model = &mut *self.0.borrow_mut();
        if !model.calm {
            let _ = broadcast(model, server, Sender::Tick, 0);
        }
    }

    fn error(&self, conn: &mut Conn, index: &mut usize, _: CloseReason) {
        let mut hook = self.enter("error", conn, *index);
        if hook.model.peers[*index].partner.is_none() {
            let _ = hook.reply(None);
        }
    }

    fn close(&self, conn: &mut Conn, index: usize, reason: CloseReason) {
        let mut hook = self.enter("close", conn, index);
        trace!(hook.model, "  {reason:?}");
        hook.model.on_close_hook(index, reason);
        assert_eq!(hook.reply(None), Err(Error::Closed));
        if hook.model.peers[index].role == Role::Social && !hook.model.calm {
            let _ = hook.broadcast();
        }
        if hook.model.fault() {
            resume_unwind(Box::new(PlannedPanic));
        }
    }
}

impl Hook<'_, '_, '_> {
    /// Ends a hook with some whims, and perhaps with the end of its connection.
    fn finish(mut self) -> Result<(), Error> {
        let odds = self.model.plan.whim_odds;
        while !self.model.calm && self.model.choices.one_in(odds) {
            self.whim();
        }
        if !self.model.fault() {
            return Ok(());
        }
        let label = self.model.choices.pick(&["closed", "aborted", "failed", "panicked"]);
        trace!(self.model, "  ends it: {label}");
        let peer = &mut self.model.peers[self.index];
        peer.excuse(&[label]);
        peer.dismissed = true;
        match label {
            "closed" => self.conn.close(),
            "aborted" => self.conn.abort(),
            "failed" => return Err("a whim".into()),
            _ => resume_unwind(Box::new(PlannedPanic)),
        }
        Ok(())
    }

    fn whim(&mut self) {
        let peer = &self.model.peers[self.index];
        let (role, tied, paused) = (peer.role, peer.partner.is_some(), peer.pause.is_some());
        let group = self.model.choices.below(GROUPS);
        match (self.model.choices.below(16), role) {
            (0..=3, _) if !tied => drop(self.reply(None)),
            (4, _) if !paused => self.pause(),
            (5, _) => drop(self.set_timer(1 + group as u64)),
            (6, _) if self.conn.cancel_timer(1 + group as u64).is_ok() => {
                self.model.peers[self.index].timers[1 + group] = None;
            }
            (7, _) if self.model.choices.one_in(4) => drop(self.connect(Role::Private)),
            (8, _) if self.model.fault() => self.disconnect(),
            (9 | 10, Role::Social) => drop(self.broadcast()),
            (11 | 12, Role::Social) => self.send_to(),
            (13 | 14, Role::Social) => self.join(group),
            (15, Role::Social) => self.leave(group),
            _ => {}
        }
    }

    /// Sends a largest frame's worth of bytes in smaller frames, all of which must be taken.
    fn reply_in_pieces(&mut self) {
        let Capacity { max_frame, max_wire, .. } = self.model.plan.capacity;
        let most = (max_frame / self.model.choices.pick(&[2, 3, 7])).max(8);
        for _ in 0..max_wire / (most + OVERHEAD) {
            assert_eq!(self.reply_up_to(most, None), Ok(()), "a frame hook ran out of room");
        }
    }

    fn reply(&mut self, then: Option<Format>) -> Result<(), Error> {
        self.reply_up_to(self.model.plan.capacity.max_frame, then)
    }

    fn reply_up_to(&mut self, most: usize, then: Option<Format>) -> Result<(), Error> {
        let (model, index) = (&mut *self.model, self.index);
        let payload = match model.peers[index].role {
            Role::Social => model.draw_note_up_to(most),
            _ => model.peers[index].format.draw(&mut model.choices, most).to_vec(),
        };
        let (front, back) = payload.split_at(payload.len() / 2);
        let result = match model.choices.one_in(4) {
            true => self.conn.send_parts(&[front, back]),
            false => self.conn.send(&payload),
        };
        trace!(model, "  send {} bytes: {result:?}", payload.len());
        let peer = &mut model.peers[index];
        match (result, peer.role) {
            (Ok(()), Role::Social) => {
                let (from, to) = (Sender::Peer(index), Audience::Peer(index));
                let note = Note { from, to, len: payload.len(), then };
                model.accept(note, Some(self.conn.id().engine()), |_| true);
            }
            (Ok(()), _) => peer.expect(&payload, false),
            (Err(Error::Full), _) => peer.awaits_room |= !model.on_worker,
            (Err(error), _) => assert_eq!(error, Error::Closed),
        }
        result
    }

    fn relay(&mut self, partner: usize, frame: &[u8]) {
        let model = &mut *self.model;
        match self.conn.send_to(model.peers[partner].id, frame) {
            Ok(()) => model.peers[partner].expect(frame, model.on_worker),
            // Both were closed while the job was out.
            Err(Error::Closed) if model.on_worker => {}
            Err(error) => panic!("a relay could not forward a frame: {error}"),
        }
    }

    fn start_relay(&mut self) {
        let Some(partner) = self.connect(Role::Relay) else { return };
        self.conn.tie(self.model.peers[partner].id).expect("both are open and untied");
        self.model.peers[partner].partner = Some(self.index);
        self.model.peers[self.index].partner = Some(partner);
    }

    fn connect(&mut self, role: Role) -> Option<usize> {
        let index = Some(self.model.peers.len()).filter(|&count| count < MOST_PEERS)?;
        let id = self.conn.connect("far", index as u64).ok()?;
        trace!(self.model, "  connect: {id}");
        let format = self.model.peers[self.index].format;
        let mut peer = self.model.draw_peer(role, format);
        (peer.id, peer.socket.connecting) = (id, true);
        self.model.peers.push(peer);
        Some(index)
    }

    fn disconnect(&mut self) {
        let other = self.model.any_peer().expect("there is this one");
        let partner = self.model.peers[self.index].partner;
        if other != self.index && Some(other) != partner {
            let peer = &mut self.model.peers[other];
            if self.conn.disconnect(peer.id).is_ok() {
                assert!(peer.reason.is_none(), "a stale id was taken");
                peer.excuse(&["closed"]);
            }
        }
    }

    fn send_to(&mut self) {
        let model = &mut *self.model;
        let other = model.any_peer().expect("there is this one");
        let (payload, peer) = (model.draw_note(), &model.peers[other]);
        if peer.role == Role::Social && self.conn.send_to(peer.id, &payload).is_ok() {
            trace!(model, "  note {} to {}", model.notes.len(), peer.id);
            assert!(peer.reason.is_none(), "a stale id was taken");
            let (from, to) = (Sender::Peer(self.index), Audience::Peer(other));
            let direct = (!model.on_worker).then_some(self.conn.id().engine());
            model.accept(Note { from, to, len: payload.len(), then: None }, direct, |_| true);
        }
    }

    fn broadcast(&mut self) -> Result<(), Error> {
        let engine = self.conn.id().engine();
        broadcast(&mut self.model, self.conn, Sender::Peer(self.index), engine)
    }

    fn join(&mut self, group: usize) {
        if self.order(|conn| conn.join(group as u64)) {
            let settled =
                if self.model.on_worker { Membership::Unsure } else { Membership::Member };
            self.model.peers[self.index].groups[group] = settled;
        }
    }

    fn leave(&mut self, group: usize) {
        let Model { peers, notes, .. } = &mut *self.model;
        let peer = &mut peers[self.index];
        if self.conn.leave(group as u64).is_ok() && peer.groups[group] != Membership::Never {
            peer.groups[group] = Membership::Unsure;
            let direct = Audience::Peer(self.index);
            peer.owed.retain(|&(note, queued)| queued || notes[note].to == direct);
        }
    }

    fn pause(&mut self) {
        let by_timer = self.model.choices.one_in(2) && self.set_timer(RESUME);
        trace!(self.model, "  pause, until a timer: {by_timer}");
        self.model.peers[self.index].pause =
            Some(if by_timer { Pause::Timer } else { Pause::Message });
        self.conn.pause();
    }

    fn resume(&mut self, cause: Pause) {
        if self.model.peers[self.index].pause.take_if(|pause| *pause == cause).is_some() {
            self.conn.resume();
        }
    }

    fn set_timer(&mut self, token: u64) -> bool {
        let delay = Duration::from_millis(self.model.choices.pick(&[0, 0, 1, 700, 45_000]));
        let set = self.order(|conn| conn.set_timer(token, delay));
        if set {
            self.model.peers[self.index].timers[token as usize] = Some(self.conn.now() + delay);
        }
        set
    }

    /// Asks for something that takes room in a table. A worker finds out too late that there is
    /// none, and its connection fails.
    fn order(&mut self, order: impl FnOnce(&mut Conn) -> Result<(), Error>) -> bool {
        let capacity = &self.model.plan.capacity;
        if self.model.on_worker && capacity.timers.min(capacity.memberships) < 16 {
            self.model.peers[self.index].excuse(&["failed"]);
        }
        order(self.conn).is_ok()
    }
}

fn broadcast(
    model: &mut Model,
    server: &mut Context,
    from: Sender,
    engine: u8,
) -> Result<(), Error> {
    let (group, payload) = (model.choices.pick(&[0, 0, 1]), model.draw_note());
    let except = if model.choices.one_in(3) { model.any_peer() } else { None };
    let result = match except {
        Some(except) => server.broadcast_except(group as u64, model.peers[except].id, &payload),
        None => server.broadcast(group as u64, &payload),
    };
    trace!(model, "  note {} of {} bytes to {group}: {result:?}", model.notes.len(), payload.len());
    if result.is_ok() {
        let mut open = Vec::new();
        server.for_each_connection(|_, conn| open.push(conn));
        assert_eq!(open.len(), server.connection_count());
        let to = Audience::Group { group, except };
        let note = Note { from, to, len: payload.len(), then: None };
        model.accept(note, (!model.on_worker).then_some(engine), |conn| open.contains(&conn));
    }
    result
}
