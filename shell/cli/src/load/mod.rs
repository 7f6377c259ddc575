//! `millpond load`.

mod script;
mod swarm;

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use thousands::Separable;

pub use self::script::Script;
pub use self::swarm::{Pace, Report, Swarm, connect};
use crate::values::{self, Address, FORMATS, Format};

const PERCENTILES: [(&str, f64); 5] =
    [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p99.9", 0.999), ("max", 1.0)];

#[derive(clap::Args)]
pub struct Args {
    /// The echo server: [HOST:]PORT or unix:PATH
    #[arg(value_name = "ADDR")]
    address: Address,
    /// Connections
    #[arg(long, value_name = "N", default_value = "64", value_parser = values::count)]
    clients: usize,
    /// The payload of each frame [default: 64, or the fixed size]
    #[arg(long, value_name = "BYTES", value_parser = values::size)]
    size: Option<usize>,
    /// Frames that a client sends at once, before it waits for all of them to come back
    #[arg(long, value_name = "N", default_value = "1", value_parser = values::count)]
    depth: usize,
    /// How long to send for
    #[arg(long, default_value = "10s", value_parser = values::duration)]
    duration: Duration,
    #[arg(long, default_value = "lines", help = FORMATS)]
    framing: Format,
    /// Frames a second from all clients together; latency then counts from when each was due
    /// [default: as many as come back]
    #[arg(long, value_name = "N", value_parser = values::count)]
    rate: Option<usize>,
    /// Threads that share the clients
    #[arg(long, value_name = "N", default_value = "1", value_parser = values::count)]
    threads: usize,
    /// Clients that wait for a reply are lost once nothing has come for this long
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = values::duration)]
    timeout: Duration,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> io::Result<()> {
    let size = args.size.unwrap_or(if let Format::Fixed(size) = args.framing { size } else { 64 });
    let script = Script::new(&*args.framing.framing(), &[size], args.depth)?;
    let threads = args.threads.min(args.clients);
    reserve_descriptors(args.clients + threads + 16)?;
    let swarms = (0..threads).map(|thread| {
        let clients = args.clients / threads + usize::from(thread < args.clients % threads);
        Swarm::connect(&args.address, clients, &script, args.timeout)
    });
    let swarms = swarms.collect::<io::Result<Vec<_>>>()?;

    let frames = AtomicU64::new(0);
    let report = thread::scope(|scope| {
        let start = |mut swarm: Swarm<'_>| {
            let share = swarm.clients() as f64 / args.clients as f64;
            let pace = args.rate.map_or(Pace::Flat, |rate| Pace::Rate(rate as f64 * share));
            swarm.run(args.duration, pace, &frames)
        };
        let running: Vec<_> =
            swarms.into_iter().map(|swarm| scope.spawn(move || start(swarm))).collect();
        if io::stderr().is_terminal() {
            show_progress(args.duration, &frames, || {
                running.iter().all(|thread| thread.is_finished())
            });
        }
        running.into_iter().try_fold(Report::default(), |total, thread| {
            Ok::<_, io::Error>(total.merge(thread.join().expect("a load thread panicked")?))
        })
    })?;

    let text = if args.json { json(args, size, &report) } else { summary(args, size, &report) };
    writeln!(io::stdout(), "{text}")?;
    report.verdict()
}

fn reserve_descriptors(needed: usize) -> io::Result<()> {
    match rlimit::increase_nofile_limit(needed as u64)? {
        limit if limit >= needed as u64 => Ok(()),
        limit => Err(io::Error::other(format!(
            "that many clients need {needed} file descriptors, but the limit is {limit}; raise it with `ulimit -n {needed}`, or lower --clients"
        ))),
    }
}

/// Keeps one line up to date until the run has finished.
fn show_progress(duration: Duration, frames: &AtomicU64, finished: impl Fn() -> bool) {
    const WIDTH: usize = 60;
    let (start, mut last) = (Instant::now(), (Instant::now(), 0));
    while !finished() {
        thread::sleep(Duration::from_millis(250));
        let now = (Instant::now(), frames.load(Relaxed));
        let rate = (now.1 - last.1) as f64 / (now.0 - last.0).as_secs_f64();
        let rate = (rate as u64).separate_with_commas();
        let seconds = start.elapsed().as_secs();
        let _ = write!(
            io::stderr(),
            "\r{:WIDTH$}",
            format!("{seconds}s of {duration:?}  {rate} frames/s")
        );
        last = now;
    }
    let _ = write!(io::stderr(), "\r{:WIDTH$}\r", "");
}

fn summary(args: &Args, size: usize, report: &Report) -> String {
    let latency =
        PERCENTILES.map(|(name, quantile)| format!("{name} {:.1?}", report.latency_at(quantile)));
    format!(
        "{} clients, {size} B frames, {} at a time, for {:.1?}\n\
         throughput  {} frames/s, {}/s of payload each way\n\
         round trip  {}\n\
         checked     {} frames: {} wrong, {} clients lost",
        args.clients.separate_with_commas(),
        args.depth,
        report.elapsed,
        (report.frames_per_second() as u64).separate_with_commas(),
        ByteSize((report.frames_per_second() * size as f64) as u64),
        latency.join("  "),
        report.frames.separate_with_commas(),
        report.wrong,
        report.lost,
    )
}

fn json(args: &Args, size: usize, report: &Report) -> String {
    let micros = |quantile| report.latency_at(quantile).as_nanos() as f64 / 1e3;
    let latency: serde_json::Map<_, _> = PERCENTILES
        .into_iter()
        .map(|(name, quantile)| (name.into(), micros(quantile).into()))
        .collect();
    let report = serde_json::json!({
        "clients": args.clients,
        "size": size,
        "depth": args.depth,
        "seconds": report.elapsed.as_secs_f64(),
        "frames": report.frames,
        "frames_per_second": report.frames_per_second(),
        "payload_bytes_per_second": report.frames_per_second() * size as f64,
        "latency_us": latency,
        "wrong": report.wrong,
        "lost": report.lost,
    });
    report.to_string()
}
