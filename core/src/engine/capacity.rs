//! How much of each thing an engine has.

use super::deadlines::Deadlines;
use super::messages;
use super::scheduler::Scheduler;
use super::timers::Timers;
use crate::ConnId;
use crate::cluster::{Command, JobLimits};
use crate::conn::Connections;
use crate::features::{BUFFER_POOLS, GROUPS, THREADS, TIMERS};
use crate::group::{Lags, Members};
use crate::memory::{BufferLayout, Buffers, FrameLimits, Pages, SendQueue, words};

/// The sizes of an engine's pools. Start from [`fit`](Self::fit) or [`minimal`](Self::minimal).
///
/// ```
/// use millpond_core::Capacity;
///
/// const FIRMWARE: Capacity = Capacity { timers: 4, ..Capacity::minimal(4, 256, 258) };
/// assert_eq!(FIRMWARE.check(), Ok(()));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// Connections, accepted and outbound.
    pub connections: usize,
    /// The largest payload.
    pub max_frame: usize,
    /// The most that a frame takes on the wire.
    pub max_wire: usize,
    /// The pool that holds all unfinished input and unsent output. A page's size is a power of
    /// two, from 16 to 4,096.
    pub pages: Blocks,
    /// Blocks that receives land in. With none, each connection receives into its own buffer.
    pub receive: Blocks,
    /// The size of the small buffer that every connection can have. An outbound connection's
    /// target must fit in it, with 8 bytes to spare.
    pub own_buffer: usize,
    /// Buffers that hold a largest frame in one piece. One is needed; more save copies.
    pub frame_buffers: usize,
    /// Timers that can be set at once.
    pub timers: usize,
    /// Pairs of a connection and a group that it is in.
    pub memberships: usize,
    /// Messages that can wait for their connections to come back from workers.
    pub messages: usize,
    /// Jobs that can be out at once. With none, every frame is handled inline.
    pub jobs: usize,
    /// Whether the pages keep room for commands to other engines, which a
    /// [cluster](crate::cluster) needs.
    pub outbox: bool,
}

/// A number of blocks of one size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Blocks {
    /// The bytes in each.
    pub size: usize,
    /// How many there are.
    pub count: usize,
}

impl Blocks {
    /// No blocks.
    pub const NONE: Self = Self { size: 0, count: 0 };

    pub(super) const fn bytes(self) -> usize {
        self.size * self.count
    }
}

const KIB: usize = 1024;
/// Addresses in the pages, and the length of a queue, have 32 bits.
const MAX_PAGE_BYTES: usize = 7 << 29;

impl Capacity {
    /// The largest `max_wire`.
    pub const MAX_WIRE: usize = 256 * KIB * KIB;
    /// The most timers of one connection, which are searched one by one.
    pub const TIMERS_PER_CONNECTION: usize = Timers::MAX_PER_CONNECTION;
    /// The most groups of one connection, which are searched one by one.
    pub const GROUPS_PER_CONNECTION: usize = Members::MAX_GROUPS;

    /// The least memory with which every connection can hold a largest frame, and none waits.
    pub const fn minimal(connections: usize, max_frame: usize, max_wire: usize) -> Self {
        let size = max((max_wire / 8).next_power_of_two(), SendQueue::SEGMENT_SIZE);
        let size = if size > Pages::MAX_SIZE { Pages::MAX_SIZE } else { size };
        let mut this = Self {
            connections,
            max_frame,
            max_wire,
            pages: Blocks { size, count: 0 },
            receive: Blocks::NONE,
            own_buffer: max(max_wire / 4, 64),
            frame_buffers: 1,
            timers: 0,
            memberships: 0,
            messages: 0,
            jobs: 0,
            outbox: false,
        };
        this.pages.count = this.min_pages() + connections * (max_wire.div_ceil(size) + 1);
        this
    }

    /// Divides `memory` bytes between the pages and the working buffers, or returns `None` if that
    /// is too little. There are no timers, groups, jobs or outbox until you set them.
    pub fn fit(
        connections: usize,
        max_frame: usize,
        max_wire: usize,
        memory: usize,
    ) -> Option<Self> {
        let power_below = |n: usize, least, most| 1usize << n.clamp(least, most).ilog2();
        let mut this = Self { outbox: true, ..Self::minimal(connections, max_frame, max_wire) };
        this.pages = Blocks { size: power_below(memory / KIB, 256, Pages::MAX_SIZE), count: 0 };
        // A block smaller than a client's batch costs a second send, which doubles its cost.
        this.receive.size = power_below(memory / 256, 2 * KIB, 128 * KIB);
        this.receive.count = (memory / 16 / this.receive_stride()).clamp(2, 256);
        this.own_buffer = power_below(memory / 16 / connections.max(1), 64, 2 * KIB);
        if max_wire > this.headroom() {
            this.frame_buffers = (memory / 24 / this.frame_buffer_size()).clamp(1, 32);
        }
        this.pages.count =
            memory.checked_sub(this.buffer_bytes())?.min(MAX_PAGE_BYTES) / this.pages.size;
        (this.pages.count >= this.min_pages()).then_some(Self { outbox: false, ..this })
    }

    /// Says what is wrong, if an engine cannot work with these sizes.
    pub const fn check(&self) -> Result<(), &'static str> {
        let Blocks { size, count } = self.pages;
        Err(if self.connections == 0 || self.connections > ConnId::MAX_SLOTS {
            "an engine has 1 to 16,777,215 connections"
        } else if self.max_frame == 0 || self.max_wire < self.max_frame {
            "the largest frame must be at least 1 byte, and fit in max_wire"
        } else if self.max_wire > Self::MAX_WIRE {
            "a frame can take at most 256 MiB on the wire"
        } else if !size.is_power_of_two()
            || size < SendQueue::SEGMENT_SIZE
            || size > Pages::MAX_SIZE
        {
            "a page's size is a power of two, from 16 to 4,096"
        } else if count < self.min_pages() || count > MAX_PAGE_BYTES / size {
            "the pages must hold a largest frame and its reply, and at most 3.5 GiB"
        } else if self.own_buffer == 0
            || self.frame_buffers == 0
            || (self.receive.count > 0 && self.receive.size == 0)
        {
            "a buffer cannot be empty, and one must hold a largest frame"
        } else if self.frame_buffers + self.receive.count > u16::MAX as usize {
            "there are at most 65,535 receive blocks and frame buffers"
        } else if !BUFFER_POOLS && (self.receive.count > 0 || self.frame_buffers > 1) {
            "receive blocks and a second frame buffer need the `buffer-pools` feature"
        } else if !TIMERS && self.timers > 0 {
            "timers need the `timers` feature"
        } else if !GROUPS && self.memberships > 0 {
            "memberships need the `groups` feature"
        } else if !THREADS && (self.messages > 0 || self.jobs > 0 || self.outbox) {
            "messages, jobs and an outbox need the `threads` feature"
        } else {
            return Ok(());
        })
    }

    /// The fewest pages with which a largest frame can be received and answered.
    pub const fn min_pages(&self) -> usize {
        self.frame_limits().min_pages(self.pages.size)
    }

    /// The bytes that hold traffic: the pages, and the working buffers.
    pub const fn buffer_bytes(&self) -> usize {
        self.pages.bytes() + self.layout_bytes() - self.job_bytes() + self.scratch_len()
    }

    /// The bytes that are set aside for jobs, on top of [`buffer_bytes`](Self::buffer_bytes). What
    /// a job really holds counts against the pages.
    pub const fn job_bytes(&self) -> usize {
        self.jobs * self.job_limits().block_size()
    }

    /// The length of [`Storage::records`](crate::Storage::records).
    pub const fn records(&self) -> usize {
        self.frame_buffers + self.receive.count + self.jobs + self.connections
    }

    /// The length of [`Storage::words`](crate::Storage::words).
    pub const fn words(&self) -> usize {
        let (slots, members, padding) =
            (self.connections, self.slots_for(self.memberships), self.alignment() - 1);
        words::<u8>(self.pages.bytes() + padding)
            + words::<u8>(self.layout_bytes() + padding)
            + words::<u8>(self.scratch_len() + padding)
            + Pages::words(self.pages.count)
            + Buffers::words(self.records())
            + Connections::words(slots)
            + Scheduler::words(slots)
            + Deadlines::words(slots)
            + Timers::words(self.timers, self.slots_for(self.timers))
            + Members::words(self.memberships, members)
            + Lags::words(members)
            + messages::words_for(self.slots_for(self.messages))
    }

    /// The working memory that a hook needs. Each worker has its own.
    pub const fn scratch_len(&self) -> usize {
        max(max(self.max_wire, Command::HEADER), self.receive.size / 4) + self.max_frame
    }

    pub(super) const fn layout(&self) -> BufferLayout {
        [
            (self.frame_buffer_size(), self.frame_buffers),
            (self.receive_stride(), self.receive.count),
            (self.job_limits().block_size(), self.jobs),
            (self.own_buffer, self.connections),
        ]
    }

    pub(super) const fn layout_bytes(&self) -> usize {
        let [frames, receives, jobs, own] = self.layout();
        frames.0 * frames.1 + receives.0 * receives.1 + jobs.0 * jobs.1 + own.0 * own.1
    }

    /// Room in front of a receive block, where the unfinished frame before it is put. The extra
    /// cache line keeps the blocks' starts from all falling in one cache set.
    pub(super) const fn headroom(&self) -> usize {
        self.receive.size / 8 + if self.receive.size >= 4 * KIB { 64 } else { 0 }
    }

    pub(super) const fn frame_limits(&self) -> FrameLimits {
        let Self { max_frame, max_wire, connections, outbox, .. } = *self;
        let max_command = if outbox { Command::HEADER + max_frame } else { 0 };
        let max_members = if GROUPS { connections } else { 0 };
        FrameLimits { max_frame, max_wire, max_command, max_members }
    }

    pub(super) const fn job_limits(&self) -> JobLimits {
        JobLimits {
            max_frame: self.max_frame,
            max_wire: self.max_wire,
            batch: self.receive.size / 2,
        }
    }

    /// Large buffers start on a cache line. Small ones are not worth the padding.
    pub(super) const fn alignment(&self) -> usize {
        if self.pages.size >= KIB { 64 } else { 1 }
    }

    /// The length of a part's table of connections: nothing, if the part has no capacity.
    pub(super) const fn slots_for(&self, part: usize) -> usize {
        if part > 0 { self.connections } else { 0 }
    }

    const fn receive_stride(&self) -> usize {
        self.headroom() + self.receive.size
    }

    /// A largest frame, and the rest of the receive that finishes it.
    const fn frame_buffer_size(&self) -> usize {
        (self.max_wire + self.receive.size).next_multiple_of(self.alignment())
    }
}

const fn max(a: usize, b: usize) -> usize {
    if a > b { a } else { b }
}
