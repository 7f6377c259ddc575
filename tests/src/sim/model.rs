//! What should be true, and the checks of each connection's output and close against it.

use millpond_core::framing::{DecodeState, Decoded};
use millpond_core::{CloseReason, ConnId, Error, Instant};

use super::choices::Choices;
use super::peer::{Membership, Peer};
use super::plan::{Format, Plan, Role, text};

/// A note starts with its number, in this many hexadecimal digits.
const DIGITS: usize = 4;

pub struct Model {
    pub choices: Choices,
    pub plan: Plan,
    pub now: Instant,
    pub peers: Vec<Peer>,
    pub notes: Vec<Note>,
    /// The faults have stopped.
    pub calm: bool,
    /// The driver puts nothing off.
    pub eager: bool,
    /// Slow peers move only a little between two leaps of time.
    pub crawling: bool,
    pub on_worker: bool,
    pub stop_by: Option<Instant>,
    /// Counts operations, completions and hooks.
    pub events: u64,
    pub traced: bool,
}

/// A frame for social connections, which they can tell from every other.
pub struct Note {
    pub from: Sender,
    pub to: Audience,
    pub len: usize,
    pub then: Option<Format>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    Peer(usize),
    Tick,
    Outside,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    Peer(usize),
    Group { group: usize, except: Option<usize> },
}

impl Model {
    pub fn fault(&mut self) -> bool {
        !self.calm && self.choices.one_in(self.plan.fault_odds)
    }

    pub fn delay(&mut self) -> bool {
        !self.eager && self.choices.one_in(self.plan.delay_odds)
    }

    pub fn index_of(&self, conn: ConnId) -> usize {
        self.peers.iter().position(|peer| peer.id == conn).expect("no connection has that id")
    }

    pub fn draw_peer(&mut self, role: Role, format: Format) -> Peer {
        let peer = Peer::draw(&mut self.choices, role, format, &self.plan);
        Peer { stays: peer.stays && !self.calm, ..peer }
    }

    /// Any peer that there has been, so often one whose id is stale.
    pub fn any_peer(&mut self) -> Option<usize> {
        let count = self.peers.len();
        (count > 0).then(|| count - 1 - self.choices.below(count.min(12)))
    }

    /// The payload of the next note.
    pub fn draw_note(&mut self) -> Vec<u8> {
        self.draw_note_up_to(self.plan.capacity.max_frame)
    }

    pub fn draw_note_up_to(&mut self, most: usize) -> Vec<u8> {
        let longest = most.min(self.choices.pick(&[8, usize::MAX]));
        note_payload(self.notes.len(), self.choices.size(DIGITS, longest))
    }

    /// Records a note that was accepted. With `direct`, that engine has queued its part already.
    pub fn accept(&mut self, note: Note, direct: Option<u8>, is_open: impl Fn(ConnId) -> bool) {
        for (index, peer) in self.peers.iter_mut().enumerate() {
            let addressed = match note.to {
                Audience::Peer(to) => to == index,
                Audience::Group { group, except } => {
                    peer.groups[group] == Membership::Member && except != Some(index)
                }
            };
            if addressed && is_open(peer.id) {
                peer.owed.push((self.notes.len(), direct == Some(peer.id.engine())));
            }
        }
        self.notes.push(note);
    }

    /// Checks bytes that the engine writes to a peer.
    pub fn on_written(&mut self, index: usize, bytes: &[u8]) {
        let peer = &mut self.peers[index];
        if peer.role != Role::Social {
            let expected = peer.expected.make_contiguous();
            assert!(expected.starts_with(bytes), "{} got bytes that are not its next", peer.id);
            peer.expected.drain(..bytes.len());
            return;
        }
        peer.partial.extend_from_slice(bytes);
        while !peer.partial.is_empty() {
            let (state, most) = (&mut DecodeState::default(), self.plan.capacity.max_frame);
            let decoded = peer.reads_in.framing.decode(state, &mut peer.partial, most);
            let Decoded::Frame { payload, size } = decoded.expect("the output is framed") else {
                return;
            };
            let payload = &peer.partial[payload];
            let digits = str::from_utf8(&payload[..DIGITS]).expect("a note starts with digits");
            let number = usize::from_str_radix(digits, 16).expect("a note starts with digits");
            let note = &self.notes[number];
            assert!(payload == note_payload(number, note.len), "note {number} was garbled");
            let addressed = match note.to {
                Audience::Peer(to) => to == index,
                Audience::Group { group, except } => {
                    peer.groups[group] != Membership::Never && except != Some(index)
                }
            };
            assert!(addressed, "{} got note {number}, which was not for it", peer.id);
            let same_sender = |other: usize| self.notes[other].from == note.from;
            let late = peer.received.iter().any(|&other| other >= number && same_sender(other));
            assert!(!late, "{} got note {number} twice or out of order", peer.id);
            // A note in transit may meet a close that its sender's worker still replies ahead of.
            let skipped = peer.owed.iter().find(|&&(other, queued)| {
                other < number && same_sender(other) && (queued || note.from != Sender::Peer(index))
            });
            assert!(skipped.is_none(), "{} got note {number} but not {skipped:?}", peer.id);
            peer.owed.retain(|&(other, _)| other != number);
            peer.received.push(number);
            peer.reads_in = note.then.unwrap_or(peer.reads_in);
            peer.partial.drain(..size);
        }
    }

    /// Checks that an end of output, which looks like success, comes after all the output.
    pub fn on_output_ended(&self, index: usize) {
        let peer = &self.peers[index];
        let complete = peer.expected.len() <= peer.in_transit
            && peer.partial.is_empty()
            && peer.owed.iter().all(|&(_, queued)| !queued);
        assert!(complete, "{} got an end of input before all its output", peer.id);
    }

    /// Checks that a connection is closed only for something that happened.
    pub fn on_close_hook(&mut self, index: usize, reason: CloseReason) {
        let peer = &self.peers[index];
        let partner = peer.partner.map(|partner| &self.peers[partner]);
        let excused = |peer: &Peer| peer.excuses.contains(&reason.label());
        let justified = match reason {
            CloseReason::Eof => {
                let served = peer.script.is_empty() && peer.expected.is_empty();
                peer.socket.input_ended && served && !peer.ends_badly && !peer.awaits_room
            }
            CloseReason::Closed => excused(peer) || partner.is_some_and(excused),
            CloseReason::Shutdown => {
                let finished =
                    peer.script.front().is_none_or(|frame| frame.end > peer.taken_before_stop);
                self.stop_by.is_some() && partner.is_none() && finished
            }
            // It was tied after its input was cut off.
            CloseReason::GraceExpired if self.stop_by.is_some() && partner.is_some() => true,
            CloseReason::GraceExpired => self.stop_by.is_some_and(|end| end <= self.now),
            CloseReason::PartnerFailed => partner.is_some_and(|partner| {
                partner.reason.is_none_or(|reason| !reason.is_clean())
                    && (self.stop_by.is_some() || !partner.excuses.is_empty())
            }),
            // A broadcast that was accepted elsewhere, in more framings than the memory holds.
            CloseReason::Failed(Error::Full) if peer.role == Role::Social && self.plan.mixed => {
                true
            }
            CloseReason::Truncated | CloseReason::Malformed(_) | CloseReason::FrameTooLarge => {
                excused(peer) && peer.script.is_empty()
            }
            _ => excused(peer),
        };
        assert!(justified, "{} did nothing to be closed with {reason:?}", peer.id);
        assert!(peer.reason.is_none(), "{} had two close hooks", peer.id);
        self.peers[index].reason = Some(reason);
    }

    pub fn on_close(&mut self, index: usize, reset: bool) {
        let Peer { id, socket, reason, .. } = &mut self.peers[index];
        let reason = reason.expect("the close hook comes before the close");
        assert!(socket.outstanding == 1, "{id} was closed with operations outstanding");
        if reset {
            assert!(!reason.is_clean(), "{id} was reset, but closed with {reason:?}");
        } else {
            assert!(socket.output_ended, "{id} was closed with neither a flush nor a reset");
            let destroys_output = socket.read < socket.arrived && socket.unacked > 0;
            let out_of_time = self.stop_by.is_some_and(|end| end <= self.now);
            assert!(!destroys_output || out_of_time, "{id} was closed with unread input");
        }
        socket.closed = true;
    }
}

fn note_payload(number: usize, len: usize) -> Vec<u8> {
    [format!("{number:0DIGITS$x}").as_bytes(), text(number % 256, len - DIGITS)].concat()
}
