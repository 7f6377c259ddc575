//! Races `millpond` against its peers on loopback, and prints each peer's cost over ours.

mod chart;
mod rows;
mod server;
mod traffic;

use std::time::Duration;

use clap::Parser;
use millpond_bench::{interleave, median, ratio};

use crate::rows::Row;
use crate::server::{Bench, Server};

#[derive(Parser)]
struct Args {
    /// Sets (main, shapes, interfaces, framings, programs), rows, or `all`
    #[arg(default_value = "main")]
    names: Vec<String>,
    #[arg(long, default_value_t = 9)]
    rounds: usize,
    /// Milliseconds of traffic in each turn
    #[arg(long, default_value_t = 200)]
    turn: u64,
    /// Race only these contestants, separated by commas
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// Draw the ratios of the rows that count CPU, as SVG
    #[arg(long, value_name = "PATH")]
    chart: Option<std::path::PathBuf>,
    /// Also race another build of each row's first contestant: a copy of `target/release`, with
    /// that build's `peer` added for the library's interfaces
    #[arg(long, value_name = "FOLDER")]
    against: Option<String>,
    /// Use the programs as they are already built
    #[arg(long)]
    no_build: bool,
}

fn main() {
    let args = Args::parse();
    let wanted = |row: &Row| {
        args.names.iter().any(|name| ["all", row.set, row.name].contains(&name.as_str()))
    };
    let rows: Vec<_> = rows::all().into_iter().filter(wanted).collect();
    assert!(!rows.is_empty(), "no set or row has that name");
    let bench = Bench::prepare(!args.no_build);
    println!(
        "Each cell is a median, then its ratio to the first cell. Above 1.00, millpond is ahead.\n"
    );
    let mut bars = Vec::new();
    for mut row in rows {
        row.contestants
            .retain(|(name, _)| args.only.is_empty() || args.only.iter().any(|only| only == name));
        if let Some(folder) = &args.against {
            let command = ["millpond", "examples", "peer"].iter().fold(
                row.contestants[0].1.clone(),
                |command, program| {
                    command.replace(&format!("{{{program}}}"), &format!("{folder}/{program}"))
                },
            );
            row.contestants.push(("millpond-other", command));
        }
        let _upstream = row.upstream.map(|command| bench.start_upstream(command));
        let start = |(name, command): &(&str, String)| {
            let server = bench.start(command, row.pinned);
            server.map_err(|error| println!("{}: {name} did not run: {error}", row.name)).ok()
        };
        let (names, mut servers): (Vec<_>, Vec<Server>) = row
            .contestants
            .iter()
            .filter_map(|contestant| Some((contestant.0, start(contestant)?)))
            .unzip();
        let rounds = if row.traffic.repeats() { args.rounds } else { 1 };
        let samples = interleave(servers.len(), rounds, |at| {
            // One failure is enough: each further one would take a timeout.
            if servers[at].failed {
                return f64::NAN;
            }
            row.traffic
                .measure(&bench, &servers[at], Duration::from_millis(args.turn))
                .unwrap_or_else(|error| {
                    println!("{}: {} failed: {error}", row.name, names[at]);
                    servers[at].failed = true;
                    f64::NAN
                })
        });
        let cells = names.iter().zip(&samples).zip(&servers).map(|((name, own), server)| {
            match server.failed {
                true => format!("{name} failed"),
                false => format!("{name} {:.1} ({:.2})", median(own), ratio(own, &samples[0])),
            }
        });
        println!("{} [{}]: {}", row.name, row.traffic, cells.collect::<Vec<_>>().join(" | "));

        let least = |counts: fn(&str) -> bool| {
            let peers = names.iter().zip(&samples).filter(|(name, _)| counts(name));
            peers.map(|(_, own)| ratio(own, &samples[0])).fold(f64::NAN, f64::min)
        };
        let best = least(|name| !name.starts_with("tokio") && !name.starts_with("millpond"));
        let by_hand = least(|name| name == "tokio-by-hand");
        let tokio = least(|name| name == "tokio");
        bars.extend(row.traffic.repeats().then_some(chart::Bars {
            row: row.name,
            best,
            by_hand,
            tokio,
        }));
    }
    if let Some(path) = args.chart {
        chart::draw(&path, &bars).expect("cannot draw the chart");
    }
}
