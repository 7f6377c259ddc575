//! How much of each thing an engine has.

use super::mail::Mail;
use super::output::{BlockInfo, Segment};
use super::{groups, timers};
use crate::ConnId;
use crate::features::{BUFFER_POOLS, GROUPS, THREADS, TIMERS};
use crate::pool::List;

/// How many sizes of ring there can be.
pub(crate) const RING_CLASSES: usize = 5;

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
    /// Blocks that receives land in. With none, each connection receives into its own ring.
    pub receive: Blocks,
    /// Rings for input that has to wait, from small to large. Sizes that are not used come last,
    /// with a count of 0. Every connection can have one of the first size, so that a client with
    /// small frames never waits for memory. The last size holds a largest frame.
    pub rings: [Blocks; RING_CLASSES],
    /// Blocks for output. Their size is a power of two.
    pub output: Blocks,
    /// Ranges of output blocks. A queue has one for each run of adjacent bytes.
    pub segments: usize,
    /// Timers that can be set at once.
    pub timers: usize,
    /// Pairs of a connection and a group that it is in.
    pub memberships: usize,
    /// Messages that can wait for their connections to come back from workers.
    pub messages: usize,
    /// Jobs that can be out at once. With none, every frame is handled inline. Only the
    /// `millpond` crate can run them, or use an outbox.
    pub jobs: usize,
    /// Bytes of mail for a server's other engines, or 0 if there are none.
    pub outbox: usize,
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

    const fn bytes(self) -> usize {
        self.size * self.count
    }
}

const KIB: usize = 1024;

impl Capacity {
    /// The largest `max_wire`.
    pub const MAX_WIRE: usize = 256 * KIB * KIB;
    /// The most timers of one connection, which are searched one by one.
    pub const TIMERS_PER_CONNECTION: usize = 64;
    /// The most groups of one connection, which are searched one by one.
    pub const GROUPS_PER_CONNECTION: usize = 1024;

    /// The least memory with which every connection can hold a largest frame each way.
    pub const fn minimal(connections: usize, max_frame: usize, max_wire: usize) -> Self {
        let size = max((max_wire / 8).next_power_of_two(), 16);
        let count = (connections + 1) * max_wire.div_ceil(size) + 2;
        let mut rings = [Blocks::NONE; RING_CLASSES];
        rings[0] = Blocks { size: max_wire, count: connections };
        Self {
            connections,
            max_frame,
            max_wire,
            receive: Blocks::NONE,
            rings,
            output: Blocks { size, count },
            segments: count + 2 * connections + 4,
            timers: 0,
            memberships: 0,
            messages: 0,
            jobs: 0,
            outbox: 0,
        }
    }

    /// Divides `memory` bytes among receiving, reassembly and output, or returns `None` if that
    /// is too little. There are no timers, groups, jobs or outbox until you set them.
    pub fn fit(
        connections: usize,
        max_frame: usize,
        max_wire: usize,
        memory: usize,
    ) -> Option<Self> {
        let power_below = |n: usize, least, most| 1usize << n.clamp(least, most).ilog2();
        let mut this = Self::minimal(connections, max_frame, max_wire);

        // A block smaller than a client's batch costs a second send, which doubles its cost.
        let size = power_below(memory / 256, 2 * KIB, 128 * KIB);
        this.receive = Blocks { size, count: 1 };
        this.receive.count = (memory / 8 / this.receive_stride()).clamp(2, 512);
        this.output.size = size / 8;
        this.output.count = 2 * this.frame_blocks();

        let smallest = power_below(memory / 8 / connections.max(1), 64, 2 * KIB);
        let batch = this.receive_stride();
        let between = if max_wire > 16 * batch { max_wire.isqrt() * batch.isqrt() } else { 0 };
        this.rings[0].size = smallest;
        let mut classes = 1;
        for size in [this.headroom() + 64, batch, between, max_wire] {
            if size > this.rings[classes - 1].size {
                this.rings[classes] = Blocks { size, count: 1 };
                classes += 1;
            }
        }

        let spare = memory.checked_sub(this.buffer_bytes())?;
        let most_output = u32::MAX as usize / 2 / this.output.size;
        this.output.count = (this.output.count + spare / 2 / this.output.size).min(most_output);
        this.segments = this.output.bytes() / 256 + 4 * connections + this.frame_blocks() + 8;
        // Small rings first, so that what a class cannot use goes to the larger ones.
        for class in 1..classes {
            let share = (memory - this.buffer_bytes()) / (classes - class);
            let ring = &mut this.rings[class];
            ring.count = (1 + share / ring.size).min(connections.max(1));
        }
        Some(this)
    }

    /// Says what is wrong, if an engine cannot work with these sizes.
    pub const fn check(&self) -> Result<(), &'static str> {
        let mut last = 0;
        while last + 1 < RING_CLASSES && self.rings[last + 1].count > 0 {
            if self.rings[last + 1].size <= self.rings[last].size {
                return Err("each size of ring must be larger than the one before");
            }
            last += 1;
        }
        Err(if self.connections == 0 || self.connections > ConnId::MAX_SLOTS {
            "an engine has 1 to 16,777,215 connections"
        } else if self.max_frame == 0 || self.max_wire < self.max_frame {
            "the largest frame must be at least 1 byte, and fit in max_wire"
        } else if self.max_wire > Self::MAX_WIRE {
            "a frame can take at most 256 MiB on the wire"
        } else if self.rings[0].count < self.connections || self.rings[0].size == 0 {
            "every connection needs a ring of the smallest size"
        } else if self.rings[last].size < self.max_wire {
            "the largest ring must hold a largest frame"
        } else if self.receive.count > 0 && self.receive.size == 0 {
            "a receive block cannot be empty"
        } else if !self.output.size.is_power_of_two() || self.output.bytes() > i32::MAX as usize {
            "output blocks must have a power of two as their size, and total under 2 GiB"
        } else if self.output.count < self.frame_blocks() {
            "the output blocks must hold a largest frame, with one block to spare"
        } else if self.segments < self.frame_blocks() + self.connections + 4 {
            "there must be a segment for each connection and each block of a frame, and 4 more"
        } else if self.outbox > 0 && self.outbox < Mail::HEADER + self.max_frame {
            "the outbox must hold a largest frame"
        } else if !BUFFER_POOLS && (self.receive.count > 0 || last > 0) {
            "receive blocks and a second size of ring need the `buffer-pools` feature"
        } else if !TIMERS && self.timers > 0 {
            "timers need the `timers` feature"
        } else if !GROUPS && self.memberships > 0 {
            "memberships need the `groups` feature"
        } else if !THREADS && (self.messages > 0 || self.jobs > 0 || self.outbox > 0) {
            "messages, jobs and an outbox need the `threads` feature"
        } else {
            return Ok(());
        })
    }

    /// The bytes that hold traffic: receive blocks, rings, output and working memory.
    pub const fn buffer_bytes(&self) -> usize {
        let mut bytes = self.receive.count * self.receive_stride();
        let mut class = 0;
        while class < RING_CLASSES {
            bytes += self.rings[class].bytes();
            class += 1;
        }
        bytes + self.output.bytes() + self.scratch_len()
    }

    /// The bytes that jobs take, on top of [`buffer_bytes`](Self::buffer_bytes).
    pub const fn job_bytes(&self) -> usize {
        self.jobs * (self.job_input() + self.job_replies())
    }

    /// The length of [`Storage::records`](super::Storage::records).
    pub const fn records(&self) -> usize {
        let mut records = self.receive.count + self.jobs;
        let mut class = 0;
        while class < RING_CLASSES {
            records += self.rings[class].count;
            class += 1;
        }
        records
    }

    /// The length of [`Storage::words`](super::Storage::words).
    pub const fn words(&self) -> usize {
        let tables = words::<BlockInfo>(self.output.count)
            + words::<Segment>(self.segments)
            + words::<List>(self.per_connection(self.messages))
            + timers::words_for(self)
            + groups::words_for(self);
        tables
            + words::<u8>(self.buffer_bytes() + self.job_bytes() + self.outbox + self.alignment())
    }

    /// The working memory that a hook needs. Each worker has its own.
    pub const fn scratch_len(&self) -> usize {
        max(self.max_wire, self.receive.size / 4) + self.max_frame
    }

    /// Room in front of a receive block, where the unfinished frame before it is put. The extra
    /// cache line keeps the blocks' starts from all falling in one cache set.
    pub(crate) const fn headroom(&self) -> usize {
        self.receive.size / 8 + if self.receive.size >= 4 * KIB { 64 } else { 0 }
    }

    pub(crate) const fn receive_stride(&self) -> usize {
        self.headroom() + self.receive.size
    }

    /// Output blocks that are enough for a largest frame, wherever it starts.
    #[inline(always)]
    pub(crate) const fn frame_blocks(&self) -> usize {
        self.max_wire.div_ceil(self.output.size) + 1
    }

    /// Input that a job takes after its first frame, and replies that it gathers before its last.
    pub(crate) const fn job_batch(&self) -> usize {
        self.receive.size / 2
    }

    pub(crate) const fn job_input(&self) -> usize {
        self.max_wire + self.job_batch()
    }

    /// Room for a largest frame's worth of replies, with the headers of their mail.
    pub(crate) const fn job_reserve(&self) -> usize {
        self.max_wire + self.max_wire / 32 + 8 * Mail::HEADER
    }

    pub(crate) const fn job_replies(&self) -> usize {
        self.job_reserve() + self.job_batch() + 4 * Mail::HEADER
    }

    /// Large blocks start on a cache line. Small ones are not worth the padding.
    pub(crate) const fn alignment(&self) -> usize {
        if self.output.size >= KIB { 64 } else { 1 }
    }

    /// The length of a feature's table of connections: nothing, if the feature has no capacity.
    pub(crate) const fn per_connection(&self, feature: usize) -> usize {
        if feature > 0 { self.connections } else { 0 }
    }
}

/// The words that `count` items take.
pub(crate) const fn words<T>(count: usize) -> usize {
    (size_of::<T>() * count).div_ceil(size_of::<u64>())
}

const fn max(a: usize, b: usize) -> usize {
    if a > b { a } else { b }
}
