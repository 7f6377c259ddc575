//! A server's counters and gauges.

use std::fmt;

use millpond_core::CloseReason;
use millpond_core::cluster::Directory;
use millpond_core::pool::Usage;

use crate::runtime::Shared;
use crate::workers;

/// A snapshot from [`Handle::metrics`](crate::Handle::metrics). It displays in Prometheus's text
/// format.
///
/// ```
/// let server = millpond::Server::builder().max_connections(100).bind("127.0.0.1:0")?;
/// let metrics = server.handle().metrics();
/// assert!(metrics.to_string().contains("\nmillpond_frames_total 0\n"));
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metrics {
    /// Connections that are open now.
    pub connections: usize,
    /// Connections opened.
    pub opened: u64,
    /// Clients that were reset by the limit for each address.
    pub refused: u64,
    /// Frames handled.
    pub frames: u64,
    /// Bytes received.
    pub received_bytes: u64,
    /// Bytes written.
    pub sent_bytes: u64,
    /// Times that the handler paused a connection.
    pub pauses: u64,
    /// Hooks that panicked on an I/O thread, the tick and the close hook included.
    pub panics: u64,
    /// Times that a connection had to queue for memory.
    pub memory_waits: u64,
    /// Slots of the connection table, which closing connections also take. Each `peak` here is
    /// the sum of the I/O threads' own peaks.
    pub slots: Usage,
    /// Bytes of receive blocks. Those that wait in the kernel count as used.
    pub receive: Usage,
    /// Bytes of the pages that hold waiting input and output. What jobs and TLS hold counts as
    /// used, but not towards the peak.
    pub pages: Usage,
    /// Bytes of the pages that hold input. Their capacity is that of all the pages.
    pub rings: Usage,
    /// Bytes of the pages that hold output. Their capacity is that of all the pages.
    pub output: Usage,
    /// Timers.
    pub timers: Usage,
    /// Memberships of groups.
    pub memberships: Usage,
    /// Jobs for workers.
    pub jobs: Usage,
    /// The worker pool. Every connection that waits for a worker counts as queued.
    pub workers: workers::Stats,
    closed: [u64; CloseReason::LABELS.len()],
}

impl Metrics {
    /// Connections closed, for each [label](CloseReason::label) of a reason.
    pub fn closed(&self) -> impl Iterator<Item = (&'static str, u64)> {
        CloseReason::LABELS.into_iter().zip(self.closed)
    }

    pub(super) fn read<M>(shared: &Shared<M>) -> Self {
        fn add(total: &mut Usage, usage: Usage, unit: usize) {
            total.used += usage.used * unit;
            total.peak += usage.peak * unit;
            total.capacity += usage.capacity * unit;
        }

        let directory = shared.directory();
        let mut all = Self {
            connections: directory.connection_count(),
            refused: directory.addresses().map_or(0, |addresses| addresses.refused()),
            workers: directory.worker_gauges().read(),
            ..Self::default()
        };
        for (shard, plan) in directory.shards().iter().zip(shared.plan().shards()) {
            let (stats, capacity) = (shard.stats(), &plan.capacity);
            all.opened += stats.counters.opened;
            all.frames += stats.counters.frames;
            all.received_bytes += stats.counters.received_bytes;
            all.sent_bytes += stats.counters.sent_bytes;
            all.pauses += stats.counters.pauses;
            all.panics += stats.counters.panics;
            all.memory_waits += stats.counters.memory_waits;
            all.closed
                .iter_mut()
                .zip(stats.counters.closed)
                .for_each(|(total, count)| *total += count);
            add(&mut all.slots, stats.connections, 1);
            add(&mut all.receive, stats.receive_blocks, capacity.receive.size);
            add(&mut all.pages, stats.pages, 1);
            add(&mut all.rings, stats.input, 1);
            add(&mut all.output, stats.output, 1);
            all.pages.used += stats.charged;
            add(&mut all.timers, stats.timers, 1);
            add(&mut all.memberships, stats.memberships, 1);
            add(&mut all.jobs, stats.jobs, 1);
            all.workers.queued += stats.waiting_for_job;
        }
        all
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn head(f: &mut fmt::Formatter<'_>, name: &str, help: &str) -> fmt::Result {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            writeln!(f, "# HELP millpond_{name} {help}\n# TYPE millpond_{name} {kind}")
        }

        for (name, help, value) in [
            ("connections", "Open connections.", self.connections as u64),
            ("opened_total", "Connections opened.", self.opened),
            ("refused_total", "Clients reset by the limit for each address.", self.refused),
            ("frames_total", "Frames handled.", self.frames),
            ("received_bytes_total", "Bytes received.", self.received_bytes),
            ("sent_bytes_total", "Bytes written.", self.sent_bytes),
            ("pauses_total", "Pauses by the handler.", self.pauses),
            ("panics_total", "Hooks that panicked on an I/O thread.", self.panics),
            ("memory_waits_total", "Times that a connection queued for memory.", self.memory_waits),
            ("workers", "Worker threads.", self.workers.threads as u64),
            ("workers_busy", "Workers that are running a job.", self.workers.busy as u64),
            (
                "worker_queue_depth",
                "Connections that wait for a worker.",
                self.workers.queued as u64,
            ),
        ] {
            head(f, name, help)?;
            writeln!(f, "millpond_{name} {value}")?;
        }
        head(f, "closed_total", "Connections closed.")?;
        for (reason, count) in self.closed() {
            writeln!(f, "millpond_closed_total{{reason=\"{reason}\"}} {count}")?;
        }
        let counts = [
            ("slots", self.slots),
            ("timers", self.timers),
            ("memberships", self.memberships),
            ("jobs", self.jobs),
        ];
        let bytes = [
            ("pages", self.pages),
            ("input", self.rings),
            ("output", self.output),
            ("receive", self.receive),
        ];
        let gauges = [("used", "in use"), ("peak", "ever in use at once"), ("capacity", "in all")];
        for (pools, suffix, unit) in [(&counts[..], "", "Items"), (&bytes, "_bytes", "Bytes")] {
            for (column, (gauge, help)) in gauges.into_iter().enumerate() {
                head(f, &format!("pool_{gauge}{suffix}"), &format!("{unit} {help}."))?;
                for &(pool, Usage { used, peak, capacity }) in pools {
                    let value = [used, peak, capacity][column];
                    writeln!(f, "millpond_pool_{gauge}{suffix}{{pool=\"{pool}\"}} {value}")?;
                }
            }
        }
        Ok(())
    }
}
