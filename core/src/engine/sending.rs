//! Sending: who may queue how much, and what happens as it is written.

use super::config::guarded;
use super::slot::Wait;
use super::{Core, Mail, Status};
use crate::features::THREADS;
use crate::framing::{Encoder, Framing};
use crate::pool::Ref;
use crate::{CloseReason, ConnId, Error, IoError};

/// A frame as consecutive parts, and its size.
pub(crate) type Encoded<'a> = ([&'a [u8]; 3], usize);

/// Encodes a frame, with `scratch` for the bytes that are not borrowed from the payload.
#[inline]
pub(crate) fn encode<'a>(
    framing: &dyn Framing,
    payload: &'a [u8],
    scratch: &'a mut [u8],
) -> Result<Encoded<'a>, Error> {
    let mut out = Encoder::new(scratch);
    framing.encode(payload, &mut out)?;
    let size = out.size();
    Ok((out.finish().ok_or(Error::TooLarge)?, size))
}

impl Core<'_> {
    #[inline]
    pub fn queued(&self, at: usize) -> usize {
        self.slots[at].queue.len()
    }

    /// The connection whose output this one's frames are expected to fill.
    #[inline]
    pub fn sink(&self, at: usize) -> usize {
        self.slots[at].partner.get().unwrap_or(at)
    }

    /// Whether the output pool is down to its last quarter.
    #[inline]
    pub fn is_tight(&self) -> bool {
        let spare = self.capacity.output.count - self.frame_blocks;
        self.output.free_blocks() < self.frame_blocks + spare / 4
    }

    /// The watermark in force. It drops when memory is tight, so that what is left goes to peers
    /// that read their replies, and thousands that do not cannot make those wait.
    #[cfg_attr(feature = "fast-paths", inline)]
    pub fn watermark(&self) -> usize {
        match self.is_tight() {
            true => self.config.watermark.min(self.output.block_size().div_ceil(4)),
            false => self.config.watermark,
        }
    }

    /// A queue this long takes no more frames.
    #[inline]
    pub fn queue_limit(&self) -> usize {
        self.config.watermark + self.capacity.max_wire
    }

    /// Whether a largest frame can be queued, in pieces or to every member of a group.
    #[inline]
    pub fn has_output_room(&self) -> bool {
        self.output.free_blocks() >= self.frame_blocks
            && self.output.free_segments() >= self.frame_segments()
    }

    /// Segments that are enough for that.
    #[inline]
    pub fn frame_segments(&self) -> usize {
        let members = self.groups.present().map_or(0, |groups| groups.memberships());
        self.frame_blocks + members.min(self.capacity.connections) + 4
    }

    #[inline]
    pub fn has_outbox_room(&self) -> bool {
        !THREADS
            || self.capacity.outbox == 0
            || self.outbox.free() >= Mail::HEADER + self.capacity.max_frame
    }

    /// Whether there is room for any one reply, and nobody has waited for it longer.
    #[cfg_attr(feature = "fast-paths", inline)]
    pub fn claim_room(&mut self, at: usize) -> bool {
        let first =
            self.schedule.waiting(Wait::Output).is_empty() || self.schedule.granted == Ref::to(at);
        let room = first && self.has_output_room() && self.has_outbox_room();
        if !room {
            self.schedule.lacks = Some(Wait::Output);
        }
        room
    }

    /// How many bytes of replies frame hooks may produce before this must be asked again. With 0
    /// they may not run.
    #[cfg_attr(feature = "fast-paths", inline)]
    pub fn frames_room(&mut self, at: usize) -> usize {
        let slot = &self.slots[at];
        let under_watermark = self.watermark().saturating_sub(self.queued(self.sink(at)));
        if !slot.phase.is_live() || slot.paused || under_watermark == 0 {
            return 0;
        }
        if (*slot.held && self.is_held(at)) || !self.claim_room(at) {
            return 0;
        }
        let spare_blocks = self.output.free_blocks() - self.frame_blocks;
        under_watermark.min(spare_blocks * self.output.block_size() + 1)
    }

    /// How many bytes [`enqueue`](Self::enqueue) is sure to take.
    #[inline]
    pub fn stage_room(&self, at: usize) -> usize {
        if !self.slots[at].accepts_sends() || self.output.free_segments() == 0 {
            return 0;
        }
        let memory = self.output.free_blocks() * self.output.block_size();
        memory.min(self.queue_limit().saturating_sub(self.queued(at)))
    }

    #[inline]
    pub fn fits(&self, size: usize) -> bool {
        self.output.blocks_for(size) <= self.output.free_blocks() && self.output.free_segments() > 0
    }

    /// Checks that a frame of `size` bytes can be queued. If not, the sent hook is owed.
    #[inline]
    pub fn check_room(&mut self, at: usize, size: usize) -> Result<(), Error> {
        if !self.slots[at].accepts_sends() {
            Err(Error::Closed)
        } else if size > self.capacity.max_wire {
            Err(Error::TooLarge)
        } else if self.slots[at].full || !self.fits(size) {
            self.slots[at].wants_room = true;
            self.touch(at);
            Err(Error::Full)
        } else {
            Ok(())
        }
    }

    /// Queues `parts`, which total `size` bytes. The caller has checked the room.
    #[cfg_attr(feature = "fast-paths", inline)]
    pub fn enqueue(&mut self, at: usize, parts: &[&[u8]], size: usize) {
        if size > 0 {
            let slot = &mut self.slots[at];
            self.output.append(&mut slot.queue, parts, slot.write_clock.is_running());
            self.on_enqueued(at);
        }
    }

    #[inline]
    pub fn on_enqueued(&mut self, at: usize) {
        self.update_full(at);
        self.wake(at);
    }

    /// Sends a frame to a connection of any engine.
    pub fn send_to(&mut self, to: ConnId, payload: &[u8], scratch: &mut [u8]) -> Result<(), Error> {
        if let Some(cluster) = self.cluster().filter(|_| to.engine() != self.number()) {
            cluster.status(to).accepts()?;
            cluster.check(to, payload)?;
            return self.outbox.push(Mail::Send { to, payload });
        }
        let at = self.find(to).ok_or(Error::Closed)?;
        let frame = encode(self.slots[at].framing, payload, scratch)?;
        self.check_room(at, frame.1)?;
        self.enqueue_frame(at, &frame);
        Ok(())
    }

    /// Queues a frame that was accepted on another thread, so only a lack of memory can refuse it.
    pub fn send_accepted(
        &mut self,
        to: ConnId,
        payload: &[u8],
        scratch: &mut [u8],
    ) -> Result<(), Error> {
        let Some(at) = self.find(to).filter(|&at| self.slots[at].accepts_sends()) else {
            return Ok(());
        };
        match self.encode_guarded(self.slots[at].framing, payload, scratch) {
            Ok((_, size)) if !self.fits(size) => return Err(Error::Full),
            Ok((parts, size)) => self.enqueue(at, &parts, size),
            Err(error) => self.abort(at, CloseReason::Failed(error)),
        }
        Ok(())
    }

    /// Encodes where no hook's guard is around the call.
    pub fn encode_guarded<'a>(
        &self,
        framing: &dyn Framing,
        payload: &'a [u8],
        scratch: &'a mut [u8],
    ) -> Result<Encoded<'a>, Error> {
        let encoded = guarded(self.config.guard, || encode(framing, payload, scratch));
        let (parts, size) = encoded.unwrap_or(Err(Error::Unencodable("the framing panicked")))?;
        if size > self.capacity.max_wire { Err(Error::TooLarge) } else { Ok((parts, size)) }
    }

    #[inline]
    pub fn on_sent(&mut self, at: usize, result: Result<usize, IoError>) {
        let slot = &mut self.slots[at];
        assert!(core::mem::take(&mut slot.sending), "no send is outstanding");
        let count = match result {
            Ok(count) => count,
            Err(error) => return self.abort(at, CloseReason::Io(error)),
        };
        assert!(count <= slot.queue.len(), "more bytes were written than were queued");
        self.drop_output(at, count);
        let slot = &mut self.slots[at];
        slot.written = slot.written.wrapping_add(count as u32);
        slot.unreported = slot.unreported.saturating_add(count as u32);
        self.counters.update(|counters| counters.sent_bytes += count as u64);
        self.schedule.retry_mail();
        let partner = slot.partner;
        if *slot.behind {
            self.catch_up(at);
        }
        self.update_full(at);
        self.on_write_progress(at, count);
        if let Some(partner) = partner.get() {
            self.touch(partner);
        }
    }

    #[cfg_attr(feature = "fast-paths", inline)]
    pub fn drop_output(&mut self, at: usize, count: usize) {
        let unpin = |buffer| self.forwarding.unpin(&mut self.buffers, buffer);
        self.output.consume(&mut self.slots[at].queue, count, unpin);
    }

    #[cfg_attr(feature = "fast-paths", inline)]
    fn update_full(&mut self, at: usize) {
        let full = self.queued(at) >= self.queue_limit();
        if core::mem::replace(&mut self.slots[at].full, full) != full
            && self.slots[at].phase.is_live()
        {
            self.publish(at, if full { Status::Full } else { Status::Open });
        }
    }
}
