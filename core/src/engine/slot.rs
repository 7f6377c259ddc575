//! One connection's state.

use super::buffers::Class;
use super::clocks::{Clock, ReadClock, WriteClock};
use super::output::Queue;
use crate::CloseReason;
use crate::features::{IfBufferPools, IfGroups, IfOutbound, IfThreads, IfTimers, Part, absent};
use crate::framing::{Framing, Raw};
use crate::handler::feed::Decoder;
use crate::pool::{Link, Ref};

/// The state machine. A connection only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Frames flow.
    Open,
    /// No more input is taken, because it ended or the server is stopping. The frames that are
    /// here still run, and can reply. → `Flushing` when nothing is left to do or to write.
    Draining,
    /// Closed to the handler. Output is written and input discarded. → `Lingering` once the end
    /// of our output is sent.
    Flushing,
    /// Input is discarded, since closing with any unread would reset the connection and destroy
    /// our reply. → `Releasing` at the peer's end of input, or at a deadline.
    Lingering,
    /// Operations are cancelled and awaited. A failure in any phase above comes straight here,
    /// with `reset`. → `Closed` once nothing is outstanding; the close hook runs then.
    Releasing { reset: bool },
    /// The close is with the driver, or the slot is free.
    Closed,
}

/// A connection that knows why it closes decodes no more, so the two share their memory.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Course {
    /// With `stopped`, it is the server that has ended its input.
    Decoding {
        decoder: Decoder,
        stopped: bool,
    },
    Closing(CloseReason),
}

/// Where an operation is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Idle,
    Wanted,
    Started,
    Done,
}

/// Where the outstanding receives will put their bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Landing {
    /// One receive, into a block that the driver takes when bytes arrive.
    AnyBlock,
    /// One receive, straight into the connection's ring, whose memory is out meanwhile.
    Ring,
    /// Several, each into a block of its own.
    Stream,
}

/// What the last receive says about the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Inflow {
    Ordinary,
    /// It found no block.
    Starved,
    /// It filled its block.
    Streaming,
}

/// What a connection is queueing for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// Room for a largest frame, in the output pool and the outbox.
    Output,
    Job,
    /// A member of a group that it broadcasts to, to catch up.
    Group,
    Ring(Class),
}

/// The engine's record of one connection.
pub struct Slot<'m> {
    pub(crate) framing: &'m dyn Framing,
    pub(crate) phase: Phase,
    pub(crate) course: Course,
    pub(crate) partner: IfOutbound<Ref>,
    /// Its former partner, while both are closing.
    pub(crate) mate: IfOutbound<Ref>,
    /// Its slot does not count against the limit on accepted clients.
    pub(crate) outbound: IfOutbound<bool>,
    /// It is or was tied, so its peer may stop reading.
    pub(crate) patient: IfOutbound<bool>,

    // Scheduling.
    pub(crate) ready_link: Link,
    pub(crate) scheduled: bool,
    /// Something changed that may let a hook run.
    pub(crate) dirty: bool,
    pub(crate) wait: Option<Wait>,
    pub(crate) wait_link: Link,
    /// The turns of its last receive and send. It gets one of each in a turn.
    pub(crate) recv_turn: u8,
    pub(crate) send_turn: u8,

    // Operations.
    pub(crate) recvs: u8,
    pub(crate) landing: IfBufferPools<Landing>,
    pub(crate) sending: bool,
    pub(crate) connect: IfOutbound<Step>,
    pub(crate) shutdown: Step,
    pub(crate) probe: Step,
    pub(crate) cancel: Step,

    // Input.
    pub(crate) ring: Ref,
    /// Received blocks that are not in the ring yet, by sequence number.
    pub(crate) parked: IfBufferPools<Ref>,
    pub(crate) next_seq: u16,
    pub(crate) expected_seq: u16,
    /// The ring holds no whole frame.
    pub(crate) hungry: bool,
    pub(crate) paused: bool,
    pub(crate) eof: bool,
    pub(crate) inflow: IfBufferPools<Inflow>,

    // Output.
    pub(crate) queue: Queue,
    /// Written bytes that the sent hook has not heard of.
    pub(crate) unreported: u32,
    /// A send was refused, so the sent hook is owed.
    pub(crate) wants_room: bool,
    pub(crate) full: bool,

    // Deadlines.
    pub(crate) read_clock: Clock<ReadClock>,
    pub(crate) write_clock: Clock<WriteClock>,
    /// Bytes received since the last progress, which a finished frame also counts as.
    pub(crate) received: u16,
    pub(crate) written: u32,
    pub(crate) acked: u32,

    // Hooks that are owed.
    pub(crate) owes_open: IfOutbound<bool>,
    pub(crate) owes_timer: IfTimers<bool>,
    pub(crate) owes_message: IfThreads<bool>,
    /// Another thread closed it, after posting messages that have yet to run.
    pub(crate) owes_close: IfThreads<bool>,
    /// A job failed, and that is its reason. The error hook runs once its replies are queued.
    pub(crate) owes_error: IfThreads<bool>,

    // Groups.
    /// It has broadcast to a group with a member far behind.
    pub(crate) held: IfGroups<bool>,
    pub(crate) behind: IfGroups<bool>,

    /// The block of its job, from when that leaves until its replies are carried out.
    pub(crate) job: IfThreads<Ref>,
    pub(crate) job_out: IfThreads<bool>,
}

absent!(Step = Step::Idle, Landing = Landing::Ring, Inflow = Inflow::Ordinary, Option<&'static dyn Framing> = None);

impl Phase {
    /// Whether hooks run and sends are taken.
    #[inline]
    pub fn is_live(self) -> bool {
        matches!(self, Self::Open | Self::Draining)
    }

    /// Whether nothing more will be written or read.
    #[inline]
    pub fn is_over(self) -> bool {
        matches!(self, Self::Releasing { .. } | Self::Closed)
    }
}

impl Slot<'_> {
    /// A free slot.
    pub const fn new() -> Self {
        Self {
            framing: &Raw,
            phase: Phase::Closed,
            course: Course::Decoding { decoder: Decoder::NEW, stopped: false },
            partner: Part::new(Ref::NONE),
            mate: Part::new(Ref::NONE),
            outbound: Part::new(false),
            patient: Part::new(false),
            ready_link: Link::NONE,
            scheduled: false,
            dirty: false,
            wait: None,
            wait_link: Link::NONE,
            recv_turn: 0,
            send_turn: 0,
            recvs: 0,
            landing: Part::new(Landing::AnyBlock),
            sending: false,
            connect: Part::new(Step::Idle),
            shutdown: Step::Idle,
            probe: Step::Idle,
            cancel: Step::Idle,

            ring: Ref::NONE,
            parked: Part::new(Ref::NONE),
            next_seq: 0,
            expected_seq: 0,
            hungry: true,
            paused: false,
            eof: false,
            inflow: Part::new(Inflow::Ordinary),
            queue: Queue::EMPTY,
            unreported: 0,
            wants_room: false,
            full: false,
            read_clock: Clock::STOPPED,
            write_clock: Clock::STOPPED,
            received: 0,
            written: 0,
            acked: 0,
            owes_open: Part::new(false),
            owes_timer: Part::new(false),
            owes_message: Part::new(false),
            owes_close: Part::new(false),
            owes_error: Part::new(false),
            held: Part::new(false),
            behind: Part::new(false),
            job: Part::new(Ref::NONE),
            job_out: Part::new(false),
        }
    }

    /// Why it is closing, or will once it has drained.
    #[inline]
    pub(crate) fn reason(&self) -> CloseReason {
        match self.course {
            Course::Decoding { stopped: false, .. } => CloseReason::Eof,
            Course::Decoding { stopped: true, .. } => CloseReason::Shutdown,
            Course::Closing(reason) => reason,
        }
    }

    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        matches!(&self.course, Course::Closing(reason) if !reason.is_clean())
    }

    #[inline]
    pub(crate) fn decoder(&mut self) -> Option<&mut Decoder> {
        match &mut self.course {
            Course::Decoding { decoder, .. } => Some(decoder),
            Course::Closing(_) => None,
        }
    }

    #[inline]
    pub(crate) fn accepts_sends(&self) -> bool {
        self.phase.is_live() && self.shutdown == Step::Idle
    }

    /// Whether a new message must wait behind a job or an earlier message.
    pub(crate) fn defers_messages(&self) -> bool {
        !self.job.is_none() || *self.owes_message
    }

    #[inline]
    pub(crate) fn ring_is_out(&self) -> bool {
        self.recvs > 0 && *self.landing == Landing::Ring
    }

    #[inline]
    pub(crate) fn is_connecting(&self) -> bool {
        matches!(*self.connect, Step::Wanted | Step::Started)
    }

    /// Whether everything that was sent to it has been written.
    #[inline]
    pub(crate) fn is_flushed(&self) -> bool {
        self.queue.is_empty() && self.job.is_none() && !self.is_connecting()
    }
}

impl Default for Slot<'_> {
    fn default() -> Self {
        Self::new()
    }
}
