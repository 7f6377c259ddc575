//! A connection's input: where receives land, and where bytes wait until they are handled.
//!
//! The input is the bytes *stored* in pages, followed by those that have *arrived* in buffers.
//! Frames are normally parsed in the buffer where they landed, and nothing is left. A short
//! leftover moves to the connection's own buffer, and a longer one to pages. It comes back in front
//! of the next bytes if it fits there. Otherwise the frame is gathered once it is whole.

use crate::features::{BUFFER_POOLS, FAST_PATHS};
use crate::framing::{Decoder, Framing};
use crate::memory::{Budget, BufferId, BufferKind, Buffers, Chain, Claim, Pages};
use crate::pool::Block;
use crate::wait::Wait;

/// A gather takes at least this much, if it is there. Taking all of a long backlog for each frame
/// would be quadratic for a handler that pauses after every one.
const MIN_GATHER: usize = 8 * 1024;

#[derive(Debug)]
pub(crate) struct Receiver {
    decoder: Decoder,
    stored: Chain,
    /// A list of buffers, in order.
    arrived: Option<BufferId>,
    /// Buffers that wait for earlier receives, by sequence number. An empty one is the end.
    early: Option<BufferId>,
    /// The bytes that are stored or have arrived.
    len: u32,
    next_seq: u16,
    expected_seq: u16,
    outstanding: u8,
    /// The turn of its last receive. It gets one in each turn.
    turn: u8,
    landing: Landing,
    inflow: Inflow,
    demand: Demand,
    ended: bool,
}

/// Where the outstanding receives put their bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Landing {
    /// One receive, in a block that the driver takes when bytes arrive.
    AnyBlock,
    /// One receive, in the connection's own buffer, which is empty.
    Own,
    /// One receive, behind the part of a large frame that is in a retained buffer.
    InPlace,
    /// Several, each in a block of its own.
    Stream,
}

/// How many receives the engine wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Demand {
    None,
    /// At most this many at once.
    UpTo(u8),
}

/// What the last receive says about the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Inflow {
    /// It found no block.
    Starved,
    Trickling,
    /// It brought more than a block's headroom.
    Flowing,
    /// It filled its block.
    Streaming,
}

/// The memory that input is kept in, and one connection's right to it.
pub(crate) struct InputMemory<'a, 'm> {
    pub pages: &'a mut Pages<'m>,
    pub buffers: &'a mut Buffers<'m>,
    pub budget: &'a Budget,
    pub claim: Claim,
}

impl Landing {
    /// Whether the engine gives the receive its block.
    #[inline]
    pub fn has_block(self) -> bool {
        self != Self::AnyBlock
    }
}

impl Receiver {
    pub const fn new(last_turn: u8) -> Self {
        Self {
            decoder: Decoder::NEW,
            stored: Chain::EMPTY,
            arrived: None,
            early: None,
            len: 0,
            next_seq: 0,
            expected_seq: 0,
            outstanding: 0,
            turn: last_turn,
            landing: Landing::AnyBlock,
            inflow: Inflow::Trickling,
            demand: Demand::None,
            ended: false,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// The bytes of it that are in pages.
    pub fn stored(&self) -> usize {
        self.stored.len()
    }

    #[inline]
    pub fn decoder(&mut self) -> &mut Decoder {
        &mut self.decoder
    }

    /// Whether there is enough input for a look by the decoder.
    #[inline]
    pub fn may_have_frame(&self) -> bool {
        self.len() >= self.decoder.need() && !self.is_lent()
    }

    /// How much more the unfinished frame needs. If that is not known, it is as much as it has.
    pub fn missing(&self) -> usize {
        if self.knows_size() { self.decoder.need() - self.len() } else { self.len() }
    }

    /// Whether the peer's end of input has come, after all its bytes.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.ended
    }

    #[inline]
    pub fn is_receiving(&self) -> bool {
        self.outstanding > 0
    }

    /// Whether its last receive brought much.
    #[inline]
    pub fn is_fast(&self) -> bool {
        matches!(self.inflow, Inflow::Flowing | Inflow::Streaming)
    }

    /// Whether it is the peer that we wait for.
    #[inline]
    pub fn is_reading(&self) -> bool {
        self.demand != Demand::None
    }

    #[inline]
    pub fn set_demand(&mut self, demand: Demand) {
        self.demand = demand;
    }

    /// Whether a new receive has to wait for the turn after this one.
    #[inline]
    pub fn received_in(&self, turn: u8) -> bool {
        self.turn == turn && self.outstanding == 0
    }

    /// Where the next receive would land, if one can be started. Input that is `discarded` is read
    /// whatever the demand.
    #[inline]
    pub fn next_landing(&self, buffers: &Buffers<'_>, discarded: bool) -> Option<Landing> {
        let depth = match self.demand {
            _ if discarded => u8::from(!self.ended),
            Demand::UpTo(depth) => depth,
            Demand::None => 0,
        };
        if self.outstanding >= depth {
            return None;
        }
        // A stream that goes quiet keeps its blocks, so streams get only half of them.
        let blocks = buffers.usage(BufferKind::Receive);
        let streams = BUFFER_POOLS
            && depth > 1
            && self.inflow == Inflow::Streaming
            && blocks.used < blocks.capacity / 2;
        if self.is_receiving() {
            (streams && self.landing == Landing::Stream).then_some(Landing::Stream)
        } else if !discarded && self.can_land_in_place(buffers) {
            Some(Landing::InPlace)
        } else if streams {
            Some(Landing::Stream)
        } else if self.is_starved(buffers) {
            (!self.holds_own_buffer(buffers)).then_some(Landing::Own)
        } else {
            Some(Landing::AnyBlock)
        }
    }

    /// Starts a receive of about `limit` bytes at most. Returns its number and its block.
    #[inline]
    pub fn start<'m>(
        &mut self,
        landing: Landing,
        limit: usize,
        turn: u8,
        buffers: &mut Buffers<'m>,
    ) -> (u16, Option<Block<'m>>) {
        let block = match landing {
            Landing::AnyBlock => None,
            Landing::Stream => buffers.take_receive_block(limit),
            Landing::InPlace => self.arrived.map(|buffer| buffers.lend_spare(buffer, limit)),
            Landing::Own => {
                buffers.take(BufferKind::Own, 0).map(|own| buffers.lend_spare(own, limit))
            }
        };
        let seq = self.next_seq;
        (self.next_seq, self.landing, self.turn) = (seq.wrapping_add(1), landing, turn);
        self.outstanding += 1;
        (seq, block)
    }

    /// Takes bytes from a receive that goes on.
    #[inline]
    pub fn on_part<'m>(
        &mut self,
        block: Block<'m>,
        count: usize,
        keep: bool,
        buffers: &mut Buffers<'m>,
    ) {
        assert!(self.is_receiving(), "no receive is outstanding");
        self.note_inflow(count, block.len(), buffers);
        let buffer = buffers.restore(block, if keep { count } else { 0 });
        match self.landing {
            Landing::InPlace if BUFFER_POOLS => self.len += if keep { count as u32 } else { 0 },
            _ if keep && count > 0 => self.push_arrived(buffer, buffers),
            _ => buffers.release(buffer),
        }
    }

    /// Records a receive's completion. `count` is `None` if it failed, and 0 at the end of the
    /// input. Unless they are to be kept, its bytes are dropped, and so are all later ones.
    #[inline]
    pub fn on_recv<'m>(
        &mut self,
        seq: u16,
        block: Option<Block<'m>>,
        count: Option<usize>,
        keep: bool,
        buffers: &mut Buffers<'m>,
    ) {
        assert!(self.is_receiving(), "no receive is outstanding");
        match (block, count) {
            (Some(block), Some(count)) if BUFFER_POOLS && keep && seq != self.expected_seq => {
                self.note_inflow(count, block.len(), buffers);
                let buffer = buffers.restore(block, count);
                self.push_early(buffer, seq, buffers);
            }
            (block, _) => {
                match block {
                    Some(block) => self.on_part(block, count.unwrap_or(0), keep, buffers),
                    None => assert!(count.unwrap_or(0) == 0, "bytes were received without a block"),
                }
                self.ended |= count == Some(0);
                if keep {
                    self.expected_seq = seq.wrapping_add(1);
                    self.take_early(buffers);
                }
            }
        }
        self.outstanding -= 1;
    }

    /// Notes that the driver had no block for a receive. Says whether it was meant to find one.
    pub fn on_starved(&mut self) -> bool {
        self.inflow = Inflow::Starved;
        self.landing == Landing::AnyBlock
    }

    /// A buffer whose content is the start of the input, and long enough for the decoder. It goes
    /// to [`finish_input`](Self::finish_input) afterwards.
    #[inline]
    pub fn next_input(
        &mut self,
        framing: &dyn Framing,
        memory: &mut InputMemory<'_, '_>,
    ) -> Result<Option<BufferId>, Wait> {
        while self.may_have_frame() {
            let (need, stored, buffers) =
                (self.decoder.need(), self.stored.len(), &mut *memory.buffers);
            match self.arrived {
                Some(first) if stored == 0 && buffers.len(first) >= need => return Ok(Some(first)),
                Some(first)
                    if BUFFER_POOLS
                        && stored <= buffers.room_in_front(first)
                        && stored + buffers.len(first) >= need =>
                {
                    buffers
                        .prepend(first, stored, |_, room| _ = self.stored.peek(memory.pages, room));
                    self.stored.consume(memory.pages, stored);
                }
                _ if stored >= need => {
                    let buffer = buffers.take(BufferKind::Frame, 0).expect("one is always free");
                    let len = stored.min(MIN_GATHER.max(2 * need)).min(buffers.spare(buffer));
                    buffers.append(buffer, len, |_, room| _ = self.stored.peek(memory.pages, room));
                    return Ok(Some(buffer));
                }
                _ => {
                    let max_wire = memory.budget.limits().max_wire;
                    let wanted =
                        if need > stored + 1 && need > MIN_GATHER { need } else { max_wire };
                    self.store(wanted - stored, framing, memory)?;
                }
            }
        }
        Ok(None)
    }

    /// Drops the `handled` bytes at the start of a buffer from [`next_input`](Self::next_input).
    #[inline]
    pub fn finish_input(
        &mut self,
        buffer: BufferId,
        handled: usize,
        pages: &mut Pages<'_>,
        buffers: &mut Buffers<'_>,
    ) {
        let gathered = self.arrived != Some(buffer);
        self.consume(handled, pages, buffers);
        if gathered {
            // Decoding may have rewritten the copy of a frame that now waits for a worker.
            if self.decoder.is_deferred() {
                self.stored
                    .overwrite(pages, &buffers.content(buffer)[handled..][..self.decoder.need()]);
            }
            buffers.release(buffer);
        }
    }

    /// Moves what is left out of the buffers that other connections need, as far as memory allows.
    #[inline]
    pub fn store_leftover(
        &mut self,
        framing: &dyn Framing,
        memory: &mut InputMemory<'_, '_>,
    ) -> Result<(), Wait> {
        let Some(first) = self.arrived.filter(|_| !self.is_lent()) else { return Ok(()) };
        let alone = self.stored.is_empty() && memory.buffers.next(first).is_none();
        if alone
            && (self.keep_in_own_buffer(first, memory.buffers)
                || self.keep_contiguous(first, memory.buffers))
        {
            return Ok(());
        }
        while self.arrived.is_some() {
            self.store(usize::MAX, framing, memory)?;
        }
        Ok(())
    }

    /// Fills `into` from the start of the input.
    pub fn peek(&self, into: &mut [u8], pages: &Pages<'_>, buffers: &Buffers<'_>) {
        let mut filled = self.stored.peek(pages, into);
        for content in buffers.list(self.arrived).map(|buffer| buffers.content(buffer)) {
            let count = content.len().min(into.len() - filled);
            into[filled..][..count].copy_from_slice(&content[..count]);
            filled += count;
        }
    }

    /// Drops the first `count` bytes.
    #[inline]
    pub fn consume(&mut self, mut count: usize, pages: &mut Pages<'_>, buffers: &mut Buffers<'_>) {
        self.len -= count as u32;
        if !self.stored.is_empty() {
            let step = count.min(self.stored.len());
            self.stored.consume(pages, step);
            count -= step;
        }
        while let Some(first) = self.arrived.filter(|_| count > 0) {
            count -= self.consume_first(first, count, buffers);
        }
    }

    /// Drops all input that is not with the driver.
    pub fn discard(&mut self, pages: &mut Pages<'_>, buffers: &mut Buffers<'_>) {
        if !self.is_lent() {
            self.consume(self.len(), pages, buffers);
        }
        while let Some(buffer) = self.early.filter(|_| BUFFER_POOLS) {
            self.early = buffers.next(buffer);
            self.ended |= buffers.len(buffer) == 0;
            buffers.release(buffer);
        }
    }

    /// Adds its references to the counts for `pages`, and for `buffers`.
    pub fn tally(
        &self,
        pages: &Pages<'_>,
        buffers: &Buffers<'_>,
        page_refs: &mut [u32],
        buffer_refs: &mut [u32],
    ) {
        self.stored.tally(pages, page_refs);
        let held = buffers.list(self.arrived).chain(buffers.list(self.early));
        held.for_each(|buffer| buffer_refs[buffer.index()] += 1);
        let arrived: usize = buffers.list(self.arrived).map(|buffer| buffers.len(buffer)).sum();
        assert_eq!(self.stored.len() + arrived, self.len(), "the length of an input is wrong");
    }

    /// Moves up to `limit` bytes from the first buffer to pages.
    fn store(
        &mut self,
        limit: usize,
        framing: &dyn Framing,
        memory: &mut InputMemory<'_, '_>,
    ) -> Result<(), Wait> {
        let first = self.arrived.expect("some input is not stored");
        let room = memory.budget.admit_input(memory.pages, self.len(), memory.claim)?;
        let content = memory.buffers.content(first);
        let bytes = &content[..content.len().min(limit).min(room)];
        let max_frame = memory.budget.limits().max_frame;
        if FAST_PATHS {
            self.decoder.skip_unterminated(framing.shape(), self.stored.len(), bytes, max_frame);
        }
        self.stored.push(memory.pages, &[bytes]);
        self.consume_first(first, bytes.len(), memory.buffers);
        Ok(())
    }

    /// Keeps a short leftover in the connection's own buffer, unless a receive needs that.
    fn keep_in_own_buffer(&mut self, first: BufferId, buffers: &mut Buffers<'_>) -> bool {
        let own_is_needed = match self.is_receiving() {
            true => self.landing == Landing::Own,
            false => self.is_reading() && self.is_starved(buffers),
        };
        if own_is_needed || self.len() > buffers.size(BufferKind::Own) {
            return false;
        }
        if BUFFER_POOLS && !buffers.is(first, BufferKind::Own) {
            let own = buffers.take(BufferKind::Own, 0).expect("every connection can have one");
            buffers.move_to_end(first, own);
            self.arrived = Some(own);
        }
        true
    }

    /// Keeps a large frame in one piece, if it is coming quickly or buffers are plentiful.
    fn keep_contiguous(&mut self, first: BufferId, buffers: &mut Buffers<'_>) -> bool {
        if !BUFFER_POOLS || buffers.is(first, BufferKind::Own) {
            return false;
        } else if !self.is_reading() {
            return buffers.is_retained(first);
        }
        let fits_block =
            self.knows_size() && self.decoder.need() <= buffers.size(BufferKind::Receive);
        let kind = if fits_block { BufferKind::Receive } else { BufferKind::Frame };
        if self.len() <= buffers.headroom() || !(self.is_fast() || buffers.is_plentiful(kind)) {
            return false;
        }
        let has_room = match self.knows_size() {
            true => buffers.spare(first) >= self.missing(),
            false => buffers.is(first, BufferKind::Frame) && buffers.room_in_front(first) == 0,
        };
        if has_room && !buffers.is_pinned(first) && buffers.try_retain(first) {
            return true;
        }
        let Some(larger) = buffers.take(kind, 0) else { return false };
        if buffers.try_retain(larger) {
            buffers.move_to_end(first, larger);
            self.arrived = Some(larger);
        } else {
            buffers.release(larger);
        }
        self.arrived == Some(larger)
    }

    /// Adds a buffer after the last, or joins the two in one, by copying the shorter if it can.
    #[inline]
    fn push_arrived(&mut self, new: BufferId, buffers: &mut Buffers<'_>) {
        let len = buffers.len(new);
        self.len += len as u32;
        // With only its own buffer, a connection receives only when nothing has arrived.
        let Some(mut last) = self.arrived.filter(|_| BUFFER_POOLS) else {
            return self.arrived = Some(new);
        };
        let mut before = None;
        while let Some(next) = buffers.next(last) {
            (before, last) = (Some(last), next);
        }
        let last_len = buffers.len(last);
        let (can_append, can_prepend) =
            (len <= buffers.spare(last), last_len <= buffers.room_in_front(new));
        if can_prepend && (last_len <= len || !can_append) {
            buffers.prepend(new, last_len, |all, room| room.copy_from_slice(all.content(last)));
            buffers.release(last);
            match before {
                Some(before) => buffers.set_next(before, Some(new)),
                None => self.arrived = Some(new),
            }
        } else if can_append {
            buffers.move_to_end(new, last);
        } else {
            buffers.set_next(last, Some(new));
        }
    }

    fn push_early(&mut self, new: BufferId, seq: u16, buffers: &mut Buffers<'_>) {
        let distance = |seq: u16| seq.wrapping_sub(self.expected_seq);
        let earlier = |&other: &BufferId| distance(buffers.seq(other)) < distance(seq);
        let before = buffers.list(self.early).take_while(earlier).last();
        buffers.set_seq(new, seq);
        buffers.set_next(new, before.map_or(self.early, |before| buffers.next(before)));
        match before {
            Some(before) => buffers.set_next(before, Some(new)),
            None => self.early = Some(new),
        }
    }

    /// Moves on the buffers whose turn has come.
    #[inline]
    fn take_early(&mut self, buffers: &mut Buffers<'_>) {
        while BUFFER_POOLS
            && let Some(next) = self.early.filter(|&next| buffers.seq(next) == self.expected_seq)
        {
            self.early = buffers.next(next);
            self.expected_seq = self.expected_seq.wrapping_add(1);
            buffers.set_next(next, None);
            if buffers.len(next) > 0 {
                self.push_arrived(next, buffers);
            } else {
                self.ended = true;
                buffers.release(next);
            }
        }
    }

    /// Drops up to `count` bytes of the first buffer, and says how many.
    #[inline]
    fn consume_first(&mut self, first: BufferId, count: usize, buffers: &mut Buffers<'_>) -> usize {
        let len = buffers.len(first);
        if count < len {
            buffers.consume(first, count);
        } else {
            self.arrived = buffers.next(first);
            buffers.release(first);
        }
        count.min(len)
    }

    #[inline]
    fn note_inflow(&mut self, count: usize, room: usize, buffers: &Buffers<'_>) {
        self.inflow = match count {
            _ if count == room => Inflow::Streaming,
            _ if count > buffers.headroom() => Inflow::Flowing,
            _ => Inflow::Trickling,
        };
    }

    /// The buffer cannot be decoded while it is out, so this is only for a frame whose size is known.
    #[inline]
    fn can_land_in_place(&self, buffers: &Buffers<'_>) -> bool {
        self.arrived.is_some_and(|first| {
            buffers.is_retained(first)
                && !buffers.is_pinned(first)
                && buffers.len(first) == self.len()
                && self.knows_size()
                && buffers.spare(first) >= self.missing()
        })
    }

    #[inline]
    fn is_lent(&self) -> bool {
        BUFFER_POOLS && self.is_receiving() && self.landing == Landing::InPlace
    }

    #[inline]
    fn is_starved(&self, buffers: &Buffers<'_>) -> bool {
        !BUFFER_POOLS
            || self.inflow == Inflow::Starved
            || buffers.usage(BufferKind::Receive).capacity == 0
    }

    fn holds_own_buffer(&self, buffers: &Buffers<'_>) -> bool {
        buffers.list(self.arrived).any(|buffer| buffers.is(buffer, BufferKind::Own))
    }

    /// A framing that cannot tell a frame's size asks for one more byte, so a larger need is the size.
    #[inline]
    fn knows_size(&self) -> bool {
        self.decoder.need() > self.len() + 1
    }
}
