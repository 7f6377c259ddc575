//! A connection's output, and the operations that write it.

use super::phase::OpState;
use crate::framing::total_len;
use crate::memory::{Budget, Buffers, Pages, Placement, SendQueue, Source, Span};

#[derive(Debug)]
pub(crate) struct Sender {
    queue: SendQueue,
    write: Write,
    shutdown: OpState,
    /// The turn of its last send. It gets one in each turn.
    turn: u8,
    /// Its replies took from the reserve, so it counts as heavy even once they are written.
    overdrew: bool,
    /// Written bytes that the sent hook has not heard of.
    unreported: u32,
    /// The most that the transport can be holding: what the last probe found, and all since.
    unacked: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Write {
    /// The last send took all that there was.
    CaughtUp,
    Sending,
    /// The last send left some.
    Short,
}

impl Sender {
    pub const fn new(last_turn: u8) -> Self {
        Self {
            queue: SendQueue::EMPTY,
            write: Write::CaughtUp,
            shutdown: OpState::Idle,
            turn: last_turn,
            overdrew: false,
            unreported: 0,
            unacked: 0,
        }
    }

    #[inline]
    pub fn queue(&self) -> &SendQueue {
        &self.queue
    }

    /// Queues a frame for which there are pages. A large payload that is still in the buffer where
    /// it arrived is *forwarded* from there, with no copy.
    #[inline]
    pub fn push(
        &mut self,
        frame: [&[u8]; 3],
        source: Source,
        has_pass: bool,
        pages: &mut Pages<'_>,
        buffers: &mut Buffers<'_>,
        budget: &Budget,
    ) {
        let ([header, payload, trailer], placement) = (frame, self.placement());
        let from_reserve = budget.is_tight(pages) && (self.overdrew || !has_pass);
        // Forwarding may take four pages more than a copy, for the header, trailer and segments.
        let may_pin =
            !payload.is_empty() && placement == Placement::Shared && budget.spare_pages(pages) > 4;
        match may_pin.then(|| buffers.pin(payload)).flatten() {
            Some(pinned) => {
                self.queue.push(pages, (&[header], header.len()), source, placement);
                self.queue.attach_pinned(pages, pinned, source);
                self.queue.push(pages, (&[trailer], trailer.len()), source, placement);
            }
            None => self.queue.push(pages, (&frame, total_len(&frame)), source, placement),
        }
        if source == Source::Reply {
            self.overdrew = from_reserve && budget.is_heavy(self.queue.replies());
        }
    }

    /// Queues a broadcast, whose bytes it shares with the other members.
    #[inline]
    pub fn attach(&mut self, span: &Span, placement: Placement, pages: &mut Pages<'_>) {
        self.queue.attach(pages, span, Source::Other, placement);
    }

    /// Where more output belongs.
    #[inline]
    pub fn placement(&self) -> Placement {
        if self.write == Write::CaughtUp { Placement::Shared } else { Placement::Own }
    }

    #[inline]
    pub fn is_sending(&self) -> bool {
        self.write == Write::Sending
    }

    /// Whether we wait for the peer to read.
    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.queue.is_empty() || self.shutdown == OpState::Started
    }

    #[inline]
    pub fn sent_in(&self, turn: u8) -> bool {
        self.turn == turn
    }

    #[inline]
    pub fn start_send(&mut self, turn: u8) {
        (self.write, self.turn) = (Write::Sending, turn);
    }

    /// Records a send's completion, which wrote `count` bytes.
    #[inline]
    pub fn on_sent(&mut self, count: usize, pages: &mut Pages<'_>, buffers: &mut Buffers<'_>) {
        assert!(self.is_sending(), "no send is outstanding");
        assert!(count <= self.queue.len(), "more bytes were written than were queued");
        self.queue.consume(pages, buffers, count);
        self.write = if self.queue.is_empty() { Write::CaughtUp } else { Write::Short };
        self.unreported = self.unreported.saturating_add(count as u32);
        self.unacked = self.unacked.saturating_add(count as u32);
    }

    /// Records what a probe found, and returns how much the peer has acknowledged since the last.
    pub fn on_probe(&mut self, unacked: usize) -> usize {
        let unacked = unacked.try_into().unwrap_or(u32::MAX);
        core::mem::replace(&mut self.unacked, unacked).saturating_sub(unacked) as usize
    }

    pub fn discard(&mut self, pages: &mut Pages<'_>, buffers: &mut Buffers<'_>) {
        self.queue.consume(pages, buffers, self.queue.len());
    }

    #[inline]
    pub fn shutdown(&self) -> OpState {
        self.shutdown
    }

    /// Asks for the output to end once it is written. Says whether that is news.
    pub fn request_shutdown(&mut self) -> bool {
        self.shutdown.want()
    }

    pub fn start_shutdown(&mut self) {
        self.shutdown = OpState::Started;
    }

    pub fn on_shutdown(&mut self) {
        self.shutdown.finish(OpState::Done);
    }

    #[inline]
    pub fn has_unreported(&self) -> bool {
        self.unreported > 0
    }

    #[inline]
    pub fn take_unreported(&mut self) -> usize {
        core::mem::take(&mut self.unreported) as usize
    }

    #[inline]
    pub fn overdrew(&self) -> bool {
        self.overdrew
    }
}
