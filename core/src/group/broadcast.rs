//! Delivers a frame to a group's members on this engine.

use super::lag::{LagLimits, Lags};
use super::members::{AudienceId, Members};
use crate::cluster::Broadcast;
use crate::conn::Connections;
use crate::framing::{encode, measure, total_len};
use crate::guard::{Guard, guarded};
use crate::id::SlotId;
use crate::memory::{Budget, Pages, Placement, Role, SendQueue, Span};
use crate::{CloseReason, Error, Instant};

/// The parts that one broadcast works with.
pub(crate) struct Delivery<'a, 'm> {
    pub members: &'a mut Members<'m>,
    pub lags: &'a mut Lags<'m>,
    pub conns: &'a mut Connections<'m>,
    pub pages: &'a mut Pages<'m>,
    pub budget: &'a Budget,
    pub limits: LagLimits,
    pub guard: Guard,
    pub now: Instant,
}

const PANICKED: Error = Error::Unencodable("the framing panicked");

impl Delivery<'_, '_> {
    /// The pages that the broadcast can take, and the first reason why some member cannot have it.
    pub fn measure(&self, broadcast: &Broadcast<'_>) -> (usize, Result<(), Error>) {
        let (mut pages, mut carried) = (0, Ok(()));
        for audience in self.members.audiences_of(broadcast.group) {
            let framing = self.members.framing(audience, self.conns);
            let size = guarded(self.guard, || Ok(measure(framing, broadcast.payload)?));
            match size.unwrap_or(Err(PANICKED)).and_then(|size| self.check_size(size)) {
                Ok(size) => pages += self.pages_for(audience, size),
                Err(error) => carried = carried.and(Err(error)),
            }
        }
        (pages, carried)
    }

    /// Queues the frame for each member, and resets those that cannot have it. `needed` is what
    /// [`measure`](Self::measure) said. Returns how many members there were.
    pub fn deliver(
        &mut self,
        broadcast: &Broadcast<'_>,
        needed: usize,
        scratch: &mut [u8],
    ) -> usize {
        let (except, mut count) = (self.conns.find(broadcast.except), 0);
        let mut next = self.members.next_audience(broadcast.group, None);
        while let Some(audience) = next {
            next = self.members.next_audience(broadcast.group, Some(audience));
            count += self.members.len(audience);
            let framing = self.members.framing(audience, self.conns);
            let frame = guarded(self.guard, || Ok(encode(framing, broadcast.payload, scratch)?));
            let result = frame
                .unwrap_or(Err(PANICKED))
                .and_then(|frame| self.queue(audience, except, &frame, needed));
            if let Err(error) = result {
                for slot in self.members.members_of(audience).filter(|&slot| Some(slot) != except) {
                    self.conns.abort(slot, CloseReason::Failed(error));
                }
            }
        }
        count
    }

    #[inline]
    fn queue(
        &mut self,
        audience: AudienceId,
        except: Option<SlotId>,
        frame: &[&[u8]],
        needed: usize,
    ) -> Result<(), Error> {
        let size = self.check_size(total_len(frame))?;
        if size == 0 {
            return Ok(());
        } else if self.pages_for(audience, size) > self.pages.free() {
            return Err(Error::Full);
        }
        let (mut log, full_at) = (self.members.log(audience), self.budget.queue_limit(self.pages));
        let (mut span, mut has_slow_member) = (None::<Span>, false);
        let mut cursor = self.members.cursor(audience);
        while let Some(slot) = self.members.next_member(&mut cursor) {
            let conn = &mut self.conns[slot];
            if Some(slot) == except || !conn.accepts_sends() {
                continue;
            }
            let span = span.get_or_insert_with(|| {
                let span = self.pages.append(log.as_mut(), Role::Output, size);
                self.pages.write(span.extent(), frame);
                span
            });
            // A slow member's own page of segments was not counted, so it needs a spare one.
            let is_slow = conn.sender().placement() == Placement::Own;
            let own = is_slow && self.budget.spare_pages(self.pages) > needed;
            let placement = if own { Placement::Own } else { Placement::Shared };
            conn.sender_mut().attach(span, placement, self.pages);
            has_slow_member |= is_slow;
            if conn.queued() >= self.limits.watermark {
                self.lags.update(slot, 0, (self.limits, self.now), self.members, self.conns);
            }
            self.conns.update_full(slot, full_at);
            self.conns.schedule(slot);
        }
        if let Some(span) = span {
            self.members.set_log(audience, has_slow_member.then(|| span.end()));
        }
        Ok(())
    }

    fn pages_for(&self, audience: AudienceId, size: usize) -> usize {
        let segments = self.members.len(audience) * SendQueue::SEGMENT_SIZE;
        self.pages.needed_for(size) + self.pages.needed_for(segments)
    }

    fn check_size(&self, size: usize) -> Result<usize, Error> {
        if size > self.budget.limits().max_wire { Err(Error::TooLarge) } else { Ok(size) }
    }
}
