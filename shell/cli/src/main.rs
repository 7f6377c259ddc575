//! The `millpond` command.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Parser, Subcommand};
use millpond_cli::{load, serve, values};

/// Servers on the millpond engine, and a load generator that checks every byte.
#[derive(Parser)]
#[command(name = "millpond", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The least severe log lines to write to standard error: off, error, warn, info or debug
    #[arg(long, global = true, value_name = "LEVEL", default_value = "info", value_parser = values::log_level)]
    log: tracing::level_filters::LevelFilter,
}

#[derive(Subcommand)]
enum Command {
    /// Run a server until SIGINT or SIGTERM
    Serve(Box<serve::Args>),
    /// Send frames to an echo server, and check and time what comes back
    Load(load::Args),
}

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if !error.use_stderr() => error.exit(),
        Err(error) if error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            error.exit()
        }
        Err(error) => {
            report(&one_line(&error));
            return ExitCode::from(2);
        }
    };
    tracing_subscriber::fmt()
        .with_max_level(cli.log)
        .with_target(false)
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .init();
    let result = match cli.command {
        Command::Serve(args) => serve::run(*args),
        Command::Load(args) => load::run(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            report(&format!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}

/// Unlike `eprintln!`, this does not panic if standard error is closed or full.
fn report(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// clap's message and tips, without the usage text that follows them.
fn one_line(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines = text
        .lines()
        .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    let words: Vec<_> = lines.flat_map(str::split_whitespace).collect();
    format!("{} (see --help)", words.join(" "))
}
