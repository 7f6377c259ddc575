//! Turns settings into the size of each I/O thread's memory, and refuses those that cannot work.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use bytesize::ByteSize;
use millpond_core::engine::Slot;
use millpond_core::framing::{DecodeState, FrameError, Framing};
use millpond_core::pool::{BlockRecord, Entry};
use millpond_core::{Capacity, ConnId};

use super::inbox;
use super::settings::Settings;
use crate::error::invalid;

const MIB: usize = 1024 * 1024;
const MAX_THREADS: usize = 255;
/// Lets a connection change to a framing with a longer header than its listener's.
const HEADER_MARGIN: usize = 128;
/// Jobs beyond one for each worker. They keep the workers busy while results travel back.
const QUEUED_JOBS: usize = 64;
/// One message can wait for a connection that is on a worker, for each this many bytes of memory.
const MEMORY_PER_MESSAGE: usize = 2048;
/// What the driver and the directory keep for each connection, rounded up. On Windows that
/// includes two `OVERLAPPED` records, with their requests.
const SHELL_BYTES_PER_CONNECTION: usize = if cfg!(windows) { 384 } else { 128 };

pub(crate) struct Plan {
    shards: Vec<ShardPlan>,
    max_workers: usize,
}

/// One I/O thread's share.
pub(crate) struct ShardPlan {
    pub capacity: Capacity,
    pub max_accepted: usize,
}

/// The most memory that a server will use, in bytes. All of it is reserved at start, and nearly
/// all becomes resident only once it is used. Sessions and TLS state come on top.
///
/// ```
/// let builder = millpond::Server::builder().io_threads(1).max_connections(100);
/// let budget = builder.memory(64 << 20).bind("127.0.0.1:0")?.memory();
/// assert!(budget.buffers <= 64 << 20);
/// println!("{budget}");
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryBudget {
    /// The pages and the working buffers: what [`Builder::memory`](crate::Builder::memory) sets.
    pub buffers: usize,
    /// Connections, timers, groups, and the commands between threads.
    pub tables: usize,
    /// Jobs, each of which can hold a largest frame and a largest reply.
    pub workers: usize,
}

impl Plan {
    pub fn new(settings: &Settings, framings: &[Arc<dyn Framing>]) -> io::Result<Self> {
        let &Settings { max_connections, max_frame, reserve_outbound, .. } = settings;
        let cores = || std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        let threads = settings.io_threads.unwrap_or_else(cores);
        check(settings, threads)?;
        let threads = threads.min(max_connections - reserve_outbound);
        // With a reserve, each thread needs a slot for a client and one for an outbound connection.
        let (threads, reserve_outbound) = if reserve_outbound > 0 {
            let threads = threads.min(max_connections / 2);
            (threads, reserve_outbound.max(threads))
        } else {
            (threads, 0)
        };
        require(
            max_connections.div_ceil(threads) < ConnId::MAX_SLOTS,
            "an I/O thread holds 16 million connections at most; add I/O threads",
        )?;
        let max_workers =
            settings.workers.map(|size| size.checked()).transpose()?.map_or(0, |size| size.max);

        let wire =
            framings.iter().chain([&settings.framing]).map(|framing| framing.wire_len(max_frame));
        let max_wire = wire.fold(max_frame, usize::max).saturating_add(HEADER_MARGIN);
        require(
            max_wire <= Capacity::MAX_WIRE,
            "a frame must be under 256 MiB on the wire; lower the largest frame",
        )?;
        require(
            framings.iter().all(|framing| can_start_a_frame(&**framing, max_frame)),
            "every frame of this framing is too large; raise the largest frame",
        )?;
        let memory = settings.memory.unwrap_or((64 * MIB).saturating_mul(threads).max(256 * MIB));
        #[cfg(target_pointer_width = "32")]
        check_address_space(memory, max_connections, max_wire, threads, max_workers)?;
        let share =
            |total: usize, shard: usize| total / threads + usize::from(shard < total % threads);
        let fit = |memory: usize, shard| {
            let max_accepted = share(max_connections - reserve_outbound, shard);
            let connections = max_accepted + share(reserve_outbound, shard);
            // No connection can use more than `limit`, so a larger total takes no more memory.
            let per_shard = |total: Option<usize>, each: usize, limit: usize| {
                total
                    .map_or((each * connections).max(1024), |total| total.div_ceil(threads))
                    .min(limit.saturating_mul(connections))
                    .min(1 << 30)
            };
            let capacity = Capacity {
                timers: per_shard(settings.max_timers, 8, Capacity::TIMERS_PER_CONNECTION),
                memberships: per_shard(
                    settings.max_memberships,
                    16,
                    Capacity::GROUPS_PER_CONNECTION,
                ),
                messages: if max_workers > 0 {
                    (memory / threads / MEMORY_PER_MESSAGE).max(2 * connections)
                } else {
                    0
                },
                jobs: if max_workers > 0 {
                    (max_workers + QUEUED_JOBS).min(connections)
                } else {
                    0
                },
                outbox: true,
                ..Capacity::fit(connections, max_frame, max_wire, memory / threads)?
            };
            Some(ShardPlan { capacity, max_accepted })
        };
        let shards = (0..threads).map(|shard| fit(memory, shard)).collect::<Option<_>>().ok_or_else(|| {
            let mut sizes = std::iter::successors(Some(64 * 1024usize), |size| size.checked_mul(2));
            let enough = sizes.find(|&size| size > memory && fit(size, 0).is_some()).unwrap_or(usize::MAX);
            invalid(format!(
                "{} of memory is too little for {max_connections} connections with frames of {} on {threads} I/O \
                 thread(s); raise the memory to {}, or lower one of those",
                size(memory),
                size(max_frame),
                size(enough),
            ))
        })?;
        Ok(Self { shards, max_workers })
    }

    /// One plan for each I/O thread.
    #[inline]
    pub fn shards(&self) -> &[ShardPlan] {
        &self.shards
    }

    pub fn budget(&self) -> MemoryBudget {
        let scratch = self.shards[0].capacity.scratch_len();
        let mut budget =
            MemoryBudget { workers: self.max_workers * scratch, ..MemoryBudget::default() };
        for ShardPlan { capacity, .. } in &self.shards {
            budget.buffers += capacity.buffer_bytes();
            budget.workers += capacity.job_bytes();
            budget.tables += capacity.words() * size_of::<u64>()
                - capacity.buffer_bytes()
                - capacity.job_bytes()
                + capacity.connections * (size_of::<Entry<Slot>>() + SHELL_BYTES_PER_CONNECTION)
                + capacity.records() * size_of::<BlockRecord>()
                + 2 * inbox::max_bytes(capacity);
        }
        budget
    }
}

/// Refuses a plan that would take over half of the address space, before its sizes can overflow.
/// The estimate is rough, and the other half is its margin.
#[cfg(target_pointer_width = "32")]
fn check_address_space(
    memory: usize,
    connections: usize,
    max_wire: usize,
    threads: usize,
    workers: usize,
) -> io::Result<()> {
    const TABLES_PER_CONNECTION: u128 = 1024;
    let jobs = match workers {
        0 => 0,
        _ => (workers.saturating_add(QUEUED_JOBS).saturating_mul(threads)).min(connections),
    };
    // A job or a worker holds a frame and a reply. An I/O thread also has an inbox.
    let frames = 2 * (jobs as u128 + workers as u128) + 5 * threads as u128;
    let bytes = memory as u128 * 5 / 4
        + frames * max_wire as u128
        + connections as u128 * TABLES_PER_CONNECTION;
    require(
        bytes <= isize::MAX as u128,
        "a 32-bit server can reserve 2 GiB at most; lower the memory, the largest frame, \
         the workers or the connection limit",
    )
}

fn can_start_a_frame(framing: &dyn Framing, max_frame: usize) -> bool {
    let decode = |byte| framing.decode(&mut DecodeState::default(), &mut [byte], max_frame);
    !(0..=u8::MAX).all(|byte| matches!(decode(byte), Err(FrameError::TooLarge)))
}

fn check(settings: &Settings, threads: usize) -> io::Result<()> {
    let engine = &settings.engine;
    let periods = [engine.idle_timeout, engine.tick];
    let periods = periods.into_iter().flatten().chain([
        engine.frame_timeout,
        engine.write_timeout,
        engine.connect_timeout,
    ]);
    require((1..=MAX_THREADS).contains(&threads), "I/O threads must number 1 to 255")?;
    require(settings.max_connections > 0, "the connection limit must be at least 1")?;
    require(
        settings.reserve_outbound < settings.max_connections,
        "reserve fewer outbound connections than the connection limit",
    )?;
    require(settings.max_per_address != Some(0), "the limit for each address must be at least 1")?;
    require(settings.max_frame > 0, "the largest frame must be at least 1 byte")?;
    require(settings.max_frame < Capacity::MAX_WIRE, "the largest frame must be under 256 MiB")?;
    require((1..=1024 * MIB).contains(&engine.watermark), "the watermark must be 1 byte to 1 GiB")?;
    require((1..=1024 * MIB).contains(&engine.lag_limit), "the lag limit must be 1 byte to 1 GiB")?;
    require(
        periods.min() >= Some(Duration::from_millis(1)),
        "a timeout or a tick must be at least 1 ms",
    )
}

fn require(holds: bool, message: &str) -> io::Result<()> {
    if holds { Ok(()) } else { Err(invalid(message)) }
}

fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}

impl fmt::Display for MemoryBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of buffers, {} of tables", size(self.buffers), size(self.tables))?;
        if self.workers > 0 {
            write!(f, ", {} for workers", size(self.workers))?;
        }
        Ok(())
    }
}
