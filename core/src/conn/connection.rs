//! One connection: its phase, its two directions, and the operation that it needs next.

use core::fmt;

use super::pending::{Pending, PendingSet};
use super::phase::{OpState, Phase};
use super::receiver::{Landing, Receiver};
use super::sender::Sender;
use crate::CloseReason;
use crate::features::{OUTBOUND, THREADS};
use crate::framing::{Framing, Raw};
use crate::id::SlotId;
use crate::memory::{BufferId, Buffers, Pages};
use crate::pool::{Block, Reset};

/// The engine's record of one connection. [`Storage`](crate::Storage) has an example.
pub struct Connection<'m> {
    framing: &'m dyn Framing,
    phase: Phase,
    /// Why it is closing, or is about to.
    reason: Option<CloseReason>,
    receiver: Receiver,
    sender: Sender,
    pending: PendingSet,
    relay: Relay,
    job: JobState,
    /// The buffer with an outbound connection's tag and target, until it is connected.
    target: Option<BufferId>,
    connect: OpState,
    probe: OpState,
    cancel: OpState,
    paused: bool,
    /// It may finish a frame although memory is tight.
    has_pass: bool,
    /// Its slot does not count against the limit on accepted clients.
    outbound: bool,
    /// Other threads were told that its output is full.
    full: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Relay {
    None,
    Tied(SlotId),
    /// It was tied to this one, and both are closing.
    Closing(SlotId),
}

#[derive(Clone, Copy)]
pub(crate) enum JobState {
    None,
    Out,
    /// Its commands are in this buffer, and may include a change to this framing.
    Back(BufferId, Option<&'static dyn Framing>),
}

/// What a connection needs next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Connect,
    Probe,
    Send,
    ShutdownWrite,
    Recv(Landing),
    Cancel,
    /// Its close hook, and then the close.
    Close {
        reset: bool,
    },
    /// An operation, but it has had its share of this turn.
    NextTurn,
    /// Nothing, until something happens.
    Rest,
}

impl<'m> Connection<'m> {
    /// A free slot.
    pub const fn new() -> Self {
        Self::with(&Raw, Phase::Closed, 0)
    }

    pub(super) const fn with(framing: &'m dyn Framing, phase: Phase, last_turn: u8) -> Self {
        Self {
            framing,
            phase,
            reason: None,
            receiver: Receiver::new(last_turn),
            sender: Sender::new(last_turn),
            pending: PendingSet::EMPTY,
            relay: Relay::None,
            job: JobState::None,
            target: None,
            connect: OpState::Idle,
            probe: OpState::Idle,
            cancel: OpState::Idle,
            paused: false,
            has_pass: false,
            outbound: false,
            full: false,
        }
    }

    #[inline]
    pub(crate) fn framing(&self) -> &'m dyn Framing {
        self.framing
    }

    pub(crate) fn set_framing(&mut self, framing: &'m dyn Framing) {
        self.framing = framing;
        self.receiver.decoder().reset();
    }

    #[inline]
    pub(crate) fn phase(&self) -> Phase {
        self.phase
    }

    #[inline]
    pub(crate) fn is_live(&self) -> bool {
        self.phase.is_live()
    }

    #[inline]
    pub(crate) fn receiver(&self) -> &Receiver {
        &self.receiver
    }

    #[inline]
    pub(crate) fn receiver_mut(&mut self) -> &mut Receiver {
        &mut self.receiver
    }

    #[inline]
    pub(crate) fn sender(&self) -> &Sender {
        &self.sender
    }

    #[inline]
    pub(crate) fn sender_mut(&mut self) -> &mut Sender {
        &mut self.sender
    }

    #[inline]
    pub(crate) fn pending(&self) -> PendingSet {
        self.pending
    }

    #[inline]
    pub(crate) fn pending_mut(&mut self) -> &mut PendingSet {
        &mut self.pending
    }

    /// The bytes in its output.
    #[inline]
    pub(crate) fn queued(&self) -> usize {
        self.sender.queue().len()
    }

    #[inline]
    pub(crate) fn accepts_sends(&self) -> bool {
        self.is_live() && self.sender.shutdown() == OpState::Idle
    }

    /// Whether a job's replies can still go out. A close waits for them.
    pub(crate) fn accepts_late_replies(&self) -> bool {
        !self.phase.is_over() && matches!(self.sender.shutdown(), OpState::Idle | OpState::Wanted)
    }

    /// Whether everything that was sent to it has been written.
    #[inline]
    pub(crate) fn is_flushed(&self) -> bool {
        self.sender.queue().is_empty() && !self.has_job() && !self.is_connecting()
    }

    pub(crate) fn has_ended_output(&self) -> bool {
        self.sender.shutdown() == OpState::Done
    }

    #[inline]
    pub(crate) fn is_paused(&self) -> bool {
        self.paused
    }

    pub(crate) fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
    }

    #[inline]
    pub(crate) fn has_pass(&self) -> bool {
        self.has_pass
    }

    pub(crate) fn set_pass(&mut self, has_pass: bool) {
        self.has_pass = has_pass;
    }

    /// Records whether it is published as full, and says whether that is a change.
    #[inline]
    pub(super) fn set_full(&mut self, full: bool) -> bool {
        core::mem::replace(&mut self.full, full) != full
    }

    #[inline]
    pub(crate) fn job(&self) -> JobState {
        if THREADS { self.job } else { JobState::None }
    }

    #[inline]
    pub(crate) fn has_job(&self) -> bool {
        !matches!(self.job(), JobState::None)
    }

    pub(crate) fn set_job(&mut self, job: JobState) {
        self.job = job;
    }

    /// Whether a new message must wait behind a job or an earlier message.
    pub(crate) fn defers_messages(&self) -> bool {
        self.has_job() || self.pending.has(Pending::Message)
    }

    #[inline]
    pub(crate) fn partner(&self) -> Option<SlotId> {
        match self.relay {
            Relay::Tied(partner) if OUTBOUND => Some(partner),
            _ => None,
        }
    }

    pub(super) fn replace_relay(&mut self, relay: Relay) -> Relay {
        core::mem::replace(&mut self.relay, relay)
    }

    pub(super) fn take_outbound(&mut self) -> bool {
        core::mem::take(&mut self.outbound)
    }

    /// Makes it an outbound connection, whose tag and target are in `buffer`.
    pub(super) fn dial(&mut self, buffer: BufferId) {
        (self.target, self.connect, self.outbound) = (Some(buffer), OpState::Wanted, true);
        self.pending.insert(Pending::Open);
    }

    #[inline]
    pub(crate) fn target(&self) -> Option<BufferId> {
        self.target.filter(|_| OUTBOUND)
    }

    #[inline]
    pub(crate) fn is_connecting(&self) -> bool {
        self.target().is_some()
    }

    pub(crate) fn start_connect(&mut self, buffers: &mut Buffers<'m>) -> Block<'m> {
        self.connect = OpState::Started;
        buffers.lend_content(self.target.expect("it is connecting"))
    }

    pub(crate) fn on_connect(&mut self, target: Block<'m>, buffers: &mut Buffers<'m>) {
        self.connect.finish(OpState::Done);
        let buffer = buffers.restore(target, 0);
        buffers.release(buffer);
        self.target = None;
        self.pending.insert(Pending::Connected);
    }

    /// Asks for a probe, and says whether that is news.
    pub(super) fn want_probe(&mut self) -> bool {
        self.probe.want()
    }

    pub(crate) fn start_probe(&mut self) {
        self.probe = OpState::Started;
    }

    pub(crate) fn on_probe(&mut self) {
        self.probe.finish(OpState::Idle);
    }

    pub(crate) fn start_cancel(&mut self) {
        self.cancel = OpState::Started;
    }

    pub(crate) fn on_cancel(&mut self) {
        self.cancel.finish(OpState::Done);
    }

    /// Why it is closing, or will once it has drained.
    pub(crate) fn reason(&self) -> CloseReason {
        self.reason.unwrap_or(match self.phase {
            Phase::Draining { stopped: true } => CloseReason::Shutdown,
            _ => CloseReason::Eof,
        })
    }

    /// The first fault is the cause. Whatever goes wrong after it follows from it.
    pub(crate) fn set_reason(&mut self, reason: CloseReason) {
        if self.reason.is_none_or(CloseReason::is_clean) {
            self.reason = Some(reason);
        }
    }

    /// Only [`Connections`](super::Connections) ends a connection's life, since others must know.
    pub(super) fn set_phase(&mut self, phase: Phase) {
        self.phase = phase;
    }

    /// For one that is closed to the handler: frees what it no longer needs, and moves on as far
    /// as its operations have come.
    pub(crate) fn wind_down(&mut self, pages: &mut Pages<'_>, buffers: &mut Buffers<'_>) {
        self.receiver.discard(pages, buffers);
        if !self.phase.is_over() {
            self.sender.request_shutdown();
        }
        if !self.phase.is_over() && self.has_ended_output() {
            let ended = self.receiver.has_ended();
            self.phase = if ended { Phase::Releasing { reset: false } } else { Phase::Lingering };
        }
        if self.phase.is_over() && !self.sender.is_sending() {
            self.sender.discard(pages, buffers);
            if let Some(target) =
                self.target.take_if(|_| OUTBOUND && self.connect == OpState::Wanted)
            {
                buffers.release(target);
            }
        }
    }

    #[inline]
    pub(crate) fn next_step(&self, turn: u8, buffers: &Buffers<'_>) -> Step {
        match self.phase {
            Phase::Closed => return Step::Rest,
            Phase::Releasing { reset } => return self.next_step_to_close(reset),
            _ if !self.is_connecting() => {}
            _ => return if self.connect == OpState::Wanted { Step::Connect } else { Step::Rest },
        }
        let (sender, mut otherwise) = (&self.sender, Step::Rest);
        if self.probe == OpState::Wanted {
            return Step::Probe;
        } else if sender.is_sending() {
            // One send is outstanding at a time.
        } else if !sender.queue().is_empty() {
            if !sender.sent_in(turn) {
                return Step::Send;
            }
            otherwise = Step::NextTurn;
        } else if sender.shutdown() == OpState::Wanted && !self.has_job() {
            return Step::ShutdownWrite;
        }
        match self.receiver.next_landing(buffers, self.phase != Phase::Open) {
            Some(_) if self.receiver.received_in(turn) => Step::NextTurn,
            Some(landing) => Step::Recv(landing),
            None => otherwise,
        }
    }

    fn next_step_to_close(&self, reset: bool) -> Step {
        let started = |ops: [OpState; 2]| ops.contains(&OpState::Started);
        let in_transport = self.receiver.is_receiving()
            || self.sender.is_sending()
            || started([self.connect, self.sender.shutdown()]);
        if in_transport && self.cancel == OpState::Idle {
            Step::Cancel
        } else if in_transport || started([self.cancel, self.probe]) || self.has_job() {
            Step::Rest
        } else {
            Step::Close { reset }
        }
    }
}

impl Default for Connection<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl Reset for Connection<'_> {
    /// Nothing: the next connection overwrites all of it.
    fn reset(&mut self) {}
}

impl fmt::Debug for Connection<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { phase, paused, has_pass, pending, relay, receiver, sender, .. } = self;
        write!(f, "{phase:?}, paused {paused}, pass {has_pass}, job {}, ", self.has_job())?;
        write!(f, "{pending:?}, {relay:?}, {receiver:?}, {sender:?}")
    }
}
