//! Who may take pages, and who has to wait.
//!
//! Until the pages in use reach the *heavy limit*, everybody may. Past it memory is *tight*, and
//! the rest is the reserve:
//!
//! - A *light* connection, which holds a page at most, may still take from the reserve.
//! - A *heavy* one waits. A few that have waited longest get a *pass*, with which they may finish
//!   one frame. Input without a pass always leaves room for that, so there is no deadlock.
//! - The last pages go only to output, and a hook is admitted only while a largest reply fits.

use super::pages::Pages;
use super::send_queue::SendQueue;
use crate::wait::Wait;

pub(crate) struct Budget {
    limits: FrameLimits,
    watermark: usize,
    /// The most bytes that a light connection holds.
    light: usize,
    /// These are in pages.
    heavy_limit: usize,
    input_pages: usize,
    delivery_pages: usize,
    hook_pages: usize,
    /// Bytes that are held outside the pages, by jobs and by the driver.
    charged: usize,
    passes: usize,
}

/// The sizes that follow from the largest frame.
#[derive(Clone, Copy)]
pub(crate) struct FrameLimits {
    pub max_frame: usize,
    pub max_wire: usize,
    /// The most that a frame for another engine takes in the outbox, or 0 if there is none.
    pub max_command: usize,
    /// The most members that a broadcast can have on this engine.
    pub max_members: usize,
}

/// What a connection brings to a request for memory.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub has_pass: bool,
    /// Whether no other connection has waited longer, in each of the two queues.
    pub first_of_light: bool,
    pub first_of_heavy: bool,
}

impl FrameLimits {
    /// The fewest pages of `size` bytes with which a frame can be received and answered.
    pub const fn min_pages(&self, size: usize) -> usize {
        self.input_pages(size) + self.hook_pages(size)
    }

    /// A largest frame that starts anywhere in a page, and one page so that the pool is not empty.
    const fn input_pages(&self, size: usize) -> usize {
        self.max_wire.div_ceil(size) + 2
    }

    /// A largest frame, in pieces or with a segment for every member of a group.
    const fn delivery_pages(&self, size: usize) -> usize {
        let segments = (self.max_members + 2) * SendQueue::SEGMENT_SIZE;
        self.max_wire.div_ceil(size) + 1 + segments.div_ceil(size)
    }

    const fn hook_pages(&self, size: usize) -> usize {
        self.delivery_pages(size) + self.max_command.div_ceil(size)
    }
}

impl Budget {
    /// `total` is all the bytes that the user allowed, which includes the working buffers.
    pub fn new(limits: FrameLimits, watermark: usize, total: usize, pages: &Pages<'_>) -> Self {
        let (size, count) = (pages.size(), pages.usage().capacity);
        // The working buffers are part of the last quarter, as far as a tenth of the pages is left.
        let quarter = count.saturating_sub(pages.needed_for(total - total / 4)).max(count / 10);
        let reserve = quarter.max(limits.min_pages(size));
        Self {
            limits,
            watermark,
            light: size,
            heavy_limit: count - reserve,
            input_pages: limits.input_pages(size),
            delivery_pages: limits.delivery_pages(size),
            hook_pages: limits.hook_pages(size),
            charged: 0,
            passes: 0,
        }
    }

    #[inline]
    pub fn limits(&self) -> &FrameLimits {
        &self.limits
    }

    /// The bytes in use at which memory is tight.
    pub fn heavy_limit(&self, pages: &Pages<'_>) -> usize {
        self.heavy_limit * pages.size()
    }

    pub fn charged(&self) -> usize {
        self.charged
    }

    /// Notes that something outside the pages has gone from holding `before` bytes to `after`.
    #[inline]
    pub fn charge(&mut self, before: usize, after: usize) {
        self.charged = self.charged - before + after;
    }

    #[inline]
    pub fn is_tight(&self, pages: &Pages<'_>) -> bool {
        self.used(pages) >= self.heavy_limit
    }

    #[inline]
    pub fn is_heavy(&self, held: usize) -> bool {
        held > self.light
    }

    /// The high-water mark in force. When memory is tight, a peer must read before it is read.
    #[inline]
    pub fn watermark(&self, pages: &Pages<'_>) -> usize {
        if self.is_tight(pages) { self.watermark.min(self.light) } else { self.watermark }
    }

    /// The length at which a queue takes no more from a hook that was promised room.
    #[inline]
    pub fn promised_limit(&self) -> usize {
        self.watermark + self.limits.max_wire
    }

    /// The length at which a queue takes no more from anybody else.
    #[inline]
    pub fn queue_limit(&self, pages: &Pages<'_>) -> usize {
        if self.is_tight(pages) { self.watermark.min(self.light) } else { self.promised_limit() }
    }

    /// Whether any one frame can be delivered, to a connection or to a group.
    #[inline]
    pub fn can_deliver(&self, pages: &Pages<'_>) -> bool {
        pages.free() >= self.delivery_pages
    }

    /// Whether the outbox may take `len` bytes. It leaves room to deliver what other engines send,
    /// or two engines could wait for each other.
    pub fn can_forward(&self, pages: &Pages<'_>, len: usize) -> bool {
        let needed = pages.needed_for(len);
        needed <= pages.free() && needed + self.delivery_pages <= pages.reclaimable()
    }

    /// The free pages beyond those that an admitted hook may need.
    #[inline]
    pub fn spare_pages(&self, pages: &Pages<'_>) -> usize {
        pages.free().saturating_sub(self.hook_pages)
    }

    /// Lets a hook run that may send a largest frame. Returns the [spare pages](Self::spare_pages).
    #[inline]
    pub fn admit(&self, pages: &Pages<'_>, heavy: bool, claim: Claim) -> Result<usize, Wait> {
        if heavy && !claim.has_pass && (self.is_tight(pages) || !claim.first_of_heavy) {
            return Err(Wait::HeavyMemory);
        }
        let spare = self.spare_pages(pages);
        if spare > 0 && claim.first_of_light { Ok(spare) } else { Err(Wait::LightMemory) }
    }

    /// How many bytes of input may move to pages, for a connection that holds `held`.
    pub fn admit_input(&self, pages: &Pages<'_>, held: usize, claim: Claim) -> Result<usize, Wait> {
        let mut room = self.admit(pages, self.is_heavy(held), claim)?;
        if !claim.has_pass {
            room = room.min(pages.reclaimable().saturating_sub(self.kept_for_passes(self.passes)));
        }
        if room > 0 { Ok(room * pages.size()) } else { Err(Wait::HeavyMemory) }
    }

    /// The most that one receive should bring. Whatever arrives has to be kept, so once memory is
    /// filling each of the `open` connections gets a share of what is left. A relay starts on that
    /// early, because its partner may stop reading for as long as it likes.
    #[inline]
    pub fn receive_limit(&self, pages: &Pages<'_>, open: usize, is_relay: bool) -> Option<usize> {
        let used = self.used(pages);
        (used >= self.heavy_limit / if is_relay { 8 } else { 2 }).then(|| {
            let left = self.heavy_limit.saturating_sub(used) * pages.size();
            (left / 2 / open.max(1)).max(self.light / 2)
        })
    }

    pub fn can_give_pass(&self, pages: &Pages<'_>) -> bool {
        let reserve = pages.usage().capacity - self.heavy_limit;
        // Half of what the reserve has beyond one pass stays with light connections.
        let for_light = (reserve - self.kept_for_passes(1)) / 2;
        let wanted = for_light + self.kept_for_passes(self.passes + 1);
        let needed = wanted + pages.needed_for(self.charged);
        let fits_in_reserve = wanted <= reserve && pages.free() > needed;
        // No amount of reading by peers would make it fit.
        let avoids_deadlock = self.passes == 0 && pages.reclaimable() <= needed;
        fits_in_reserve || avoids_deadlock
    }

    pub fn give_pass(&mut self) {
        self.passes += 1;
    }

    /// Takes a pass back, unless the next to get one would need pages that its holder has.
    pub fn try_return_pass(&mut self, pages: &Pages<'_>, holds_pages: bool) -> bool {
        let returned = !holds_pages || pages.reclaimable() >= self.kept_for_passes(self.passes - 1);
        self.passes -= usize::from(returned);
        returned
    }

    pub fn passes(&self) -> usize {
        self.passes
    }

    /// The pages that input must leave for this many passes, and at least for one.
    fn kept_for_passes(&self, passes: usize) -> usize {
        passes.max(1) * self.input_pages + self.hook_pages
    }

    #[inline]
    fn used(&self, pages: &Pages<'_>) -> usize {
        pages.usage().used + pages.needed_for(self.charged)
    }
}
