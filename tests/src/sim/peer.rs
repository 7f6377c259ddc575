//! One connection as the outside knows it: what its peer sends, and what it must get.

use std::collections::VecDeque;

use millpond_core::{CloseReason, ConnId, Instant};

use super::choices::Choices;
use super::plan::{Format, Plan, Role, text};

pub const GROUPS: usize = 2;
/// The bytes that a slow peer moves in a second.
pub const SLOW_RATE: usize = 64;

pub struct Peer {
    pub id: ConnId,
    pub role: Role,
    pub partner: Option<usize>,
    pub socket: Socket,
    /// The frames that the handler has yet to see.
    pub script: VecDeque<Frame>,
    /// How much of the input the handler has seen, and how much the engine had at the stop.
    pub handled: usize,
    pub taken_before_stop: usize,
    /// The script ends in a frame that is cut short, malformed or too large.
    pub ends_badly: bool,
    /// It sends its end of input only when the run ends.
    pub stays: bool,
    /// It is honest and never stalls, but at times it has a slow link.
    pub slow: bool,
    pub stalls_sending: bool,
    pub stalls_reading: bool,
    /// The labels of the reasons, besides the end of its input, that it may be closed for.
    pub excuses: Vec<&'static str>,

    /// The format that the handler uses now, and the one that the peer reads in.
    pub format: Format,
    pub reads_in: Format,
    /// The bytes that a connection with one sender must get next.
    pub expected: VecDeque<u8>,
    /// How many at the end of those came from the partner's worker, and may meet a close.
    pub in_transit: usize,
    /// What a social connection has got of its next frame.
    pub partial: Vec<u8>,
    /// The notes that it must get, each with whether it was queued at once.
    pub owed: Vec<(usize, bool)>,
    pub received: Vec<usize>,
    pub groups: [Membership; GROUPS],

    pub opened: bool,
    pub reason: Option<CloseReason>,
    /// The handler has closed it, so no more hooks may run but the last.
    pub dismissed: bool,
    pub pause: Option<Pause>,
    pub timers: [Option<Instant>; 3],
    pub posted: u32,
    pub messages_seen: u32,
    /// Written bytes that the sent hook has not been told of.
    pub unreported: usize,
    pub awaits_room: bool,
}

/// The transport between a peer and its engine.
#[derive(Default)]
pub struct Socket {
    /// All that the peer will send, how much of it has arrived, and how much was read.
    pub input: Vec<u8>,
    pub arrived: usize,
    pub read: usize,
    pub input_ended: bool,
    /// Bytes that were written, and that the peer has not read, up to `window`.
    pub unacked: usize,
    pub window: usize,
    pub output_ended: bool,
    pub connecting: bool,
    pub reset: bool,
    pub cancelled: bool,
    pub closed: bool,
    pub sending: bool,
    pub outstanding: usize,
    /// Receives that have been filled, and not yet completed.
    pub filled: usize,
}

pub struct Frame {
    pub payload: &'static [u8],
    /// Where it ends in the input.
    pub end: usize,
    /// The format that both sides change to after this frame and its reply.
    pub then: Option<Format>,
}

/// What will end a pause.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pause {
    Timer,
    Message,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Membership {
    Never,
    /// It has left, or joined from a worker, so a broadcast may or may not find it.
    Unsure,
    Member,
}

impl Peer {
    pub fn draw(choices: &mut Choices, role: Role, first: Format, plan: &Plan) -> Self {
        let max_frame = plan.capacity.max_frame;
        let (mut script, mut input, mut format) = (VecDeque::new(), Vec::new(), first);
        for _ in 0..choices.pick(&[0, 1, 3, 8, 20]) {
            if format.raw {
                let payload = text(choices.below(256), choices.size(1, 6 * max_frame));
                input.extend_from_slice(payload);
                script.push_back(Frame { payload, end: input.len(), then: None });
                break;
            }
            let payload = format.draw(choices, max_frame);
            format.write(payload, &mut input);
            let then =
                (role != Role::Relay && choices.one_in(12)).then(|| plan.format(role, choices));
            script.push_back(Frame { payload, end: input.len(), then });
            format = then.unwrap_or(format);
        }
        let ends_badly = !format.raw && choices.one_in(8);
        let mut excuses = Vec::new();
        if ends_badly && !format.malformed.is_empty() && choices.one_in(2) {
            input.extend_from_slice(format.malformed);
            excuses.push("malformed");
        } else if ends_badly && format.longest > max_frame && choices.one_in(2) {
            format.write(text(0, max_frame + 1), &mut input);
            excuses.push("frame_too_large");
        } else if ends_badly {
            let start = input.len();
            format.write(text(0, max_frame.min(format.longest)), &mut input);
            input.truncate(choices.size(start + 1, input.len() - 1));
            excuses.push("truncated");
        }
        let (slow, window) =
            (choices.one_in(3), choices.pick(&[max_frame / 8, max_frame, 4 * max_frame, 1 << 20]));
        // A smaller window would make a trickle of its reading, which is not progress.
        let window = if slow { window.max(SLOW_RATE) } else { window };
        Self {
            id: ConnId::from_bits(u64::MAX),
            role,
            partner: None,
            socket: Socket { input, window, ..Socket::default() },
            script,
            handled: 0,
            taken_before_stop: 0,
            ends_badly,
            stays: choices.one_in(2),
            slow,
            stalls_sending: false,
            stalls_reading: false,
            excuses,
            format: first,
            reads_in: first,
            expected: VecDeque::new(),
            in_transit: 0,
            partial: Vec::new(),
            owed: Vec::new(),
            received: Vec::new(),
            groups: [Membership::Never; GROUPS],
            opened: false,
            reason: None,
            dismissed: false,
            pause: None,
            timers: [None; 3],
            posted: 0,
            messages_seen: 0,
            unreported: 0,
            awaits_room: false,
        }
    }

    /// Sends up to `most` bytes and reads as many, unless it stalls. Says if anything changed.
    pub fn act(&mut self, most: usize) -> bool {
        let socket = &mut self.socket;
        let before = (socket.arrived, socket.input_ended, socket.unacked);
        if socket.closed || socket.connecting {
            return false;
        }
        if !self.stalls_sending {
            socket.input_ended |= socket.arrived == socket.input.len() && !self.stays;
            socket.arrived += most.min(socket.input.len() - socket.arrived);
        }
        if !self.stalls_reading {
            socket.unacked = socket.unacked.saturating_sub(most);
        }
        before != (socket.arrived, socket.input_ended, socket.unacked)
    }

    /// Whether it has bytes to send or to read.
    pub fn is_moving(&self) -> bool {
        !self.socket.closed
            && (self.socket.arrived < self.socket.input.len() || self.socket.unacked > 0)
    }

    pub fn excuse(&mut self, labels: &[&'static str]) {
        for label in labels {
            if !self.excuses.contains(label) {
                self.excuses.push(label);
            }
        }
    }

    /// Notes what it can be blamed for if a long time passes now.
    pub fn excuse_waiting(&mut self) {
        let Socket { arrived, read, input_ended, unacked, connecting, .. } = self.socket;
        if arrived == read && !input_ended {
            self.excuse(&["idle"]);
            if arrived < self.socket.input.len() || self.ends_badly {
                self.excuse(&["stalled_frame", "evicted"]);
            }
        }
        if unacked > 0 && self.partner.is_some() {
            self.excuse(&["idle"]);
        }
        if unacked > 0 {
            self.excuse(&["stalled_write", "evicted", "lagging"]);
        }
        if connecting {
            self.excuse(&["connect_failed"]);
        }
    }

    /// Notes what it can be blamed for while it keeps moving, however slowly.
    pub fn excuse_crawling(&mut self) {
        if self.socket.arrived == self.socket.input.len() && self.ends_badly {
            self.excuse(&["stalled_frame", "evicted"]);
        }
        if self.socket.arrived == self.socket.input.len() {
            self.excuse(&["idle"]);
        }
        if self.role == Role::Social {
            self.excuse(&["lagging"]);
        }
    }

    /// Checks a frame against the script, and returns the format to change to.
    pub fn on_frame(&mut self, frame: &[u8]) -> Option<Format> {
        let next = self.script.front_mut().expect("a frame came that was never sent");
        let rest = next.payload.strip_prefix(frame);
        next.payload = rest.expect("a frame differs from what was sent");
        assert!(self.format.raw || next.payload.is_empty(), "a frame was cut short");
        self.handled = next.end - next.payload.len();
        if next.payload.is_empty() { self.script.pop_front()?.then } else { None }
    }

    /// Notes a frame that was accepted for a connection with one sender.
    pub fn expect(&mut self, payload: &[u8], in_transit: bool) {
        let mut wire = Vec::new();
        self.format.write(payload, &mut wire);
        self.in_transit = if in_transit { self.in_transit + wire.len() } else { 0 };
        self.expected.extend(&wire);
    }
}
