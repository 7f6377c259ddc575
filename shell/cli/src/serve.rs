//! `millpond serve`.

use std::io::{self, Write};
use std::sync::mpsc;
use std::thread;

use clap::ValueEnum;
use millpond::workers::Size;
use millpond::{Backend, Builder, Listener, Server};

use crate::metrics;
use crate::program::{self, Program};
use crate::signals::on_stop_signal;
use crate::values::{self, Address, FORMATS, Format, Timeout};

const DEFAULT_MAX_FRAME: usize = 1024 * 1024;

#[derive(clap::Args)]
pub struct Args {
    /// What to do with each frame
    #[arg(ignore_case = true)]
    service: Service,
    /// Where a proxy relays to: [HOST:]PORT or unix:PATH
    #[arg(long, value_name = "ADDR", required_if_eq("service", "proxy"))]
    to: Option<Address>,
    /// HOST:PORT, PORT on 127.0.0.1, :PORT on every interface, or unix:PATH
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7878")]
    listen: Address,
    /// auto, uring, mio or iocp
    #[arg(long, default_value = "auto", value_parser = values::backend)]
    backend: Backend,
    /// [default: one for each core]
    #[arg(long, value_name = "N", value_parser = values::count)]
    io_threads: Option<usize>,
    #[arg(long, help = format!("{FORMATS} [default: lines; raw for a proxy]"))]
    framing: Option<Format>,
    /// The most clients at once; more wait in the backlog [default: 10000, or as many as
    /// `ulimit -n` allows; half of that for a proxy]
    #[arg(long, value_name = "N", value_parser = values::count)]
    max_connections: Option<usize>,
    /// The most clients from one IP address; more are reset [default: no limit]
    #[arg(long, value_name = "N", value_parser = values::count)]
    max_connections_per_address: Option<usize>,
    /// The largest payload [default: 1MiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    max_frame: Option<usize>,
    /// The ceiling for buffers [default: 256MiB, or 64MiB for each I/O thread if that is more;
    /// at most a quarter of the host's memory]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    memory: Option<usize>,
    /// Close a connection that carries nothing for this long [default: never]
    #[arg(long, value_name = "DURATION", value_parser = values::timeout)]
    idle_timeout: Option<Timeout>,
    /// Handle frames on a pool of threads, fixed or elastic [default: on the I/O threads]
    #[arg(long, value_name = "N|MIN..MAX", value_parser = values::workers)]
    workers: Option<Size>,
    /// Speak TLS with this certificate chain, the server's own certificate first
    #[cfg(feature = "tls")]
    #[arg(long, value_name = "PEM", requires = "tls_key")]
    tls_cert: Option<std::path::PathBuf>,
    /// The private key of --tls-cert
    #[cfg(feature = "tls")]
    #[arg(long, value_name = "PEM", requires = "tls_cert")]
    tls_key: Option<std::path::PathBuf>,
    /// Serve Prometheus metrics over HTTP here
    #[arg(long, value_name = "ADDR")]
    metrics: Option<Address>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Service {
    /// Send it back
    Echo,
    /// Send it to every client, its sender included
    Broadcast,
    /// Relay bytes both ways between each client and --to
    Proxy,
}

/// What the main thread waits for.
#[derive(PartialEq, Eq)]
enum Event {
    Signal,
    ServerEnded,
}

pub fn run(args: Args) -> io::Result<()> {
    let server = args.builder()?.listen(args.listener()?).build();
    let server = server.map_err(|error| args.explain(error))?;
    let (signals, events) = mpsc::channel();
    let end = signals.clone();
    on_stop_signal(move || _ = signals.send(Event::Signal))?;

    let address =
        server.local_addr().map_or(args.listen.to_string(), |address| address.to_string());
    let mut banner = format!(
        "listening on {address}\nbackend: {}, {} I/O thread(s)\nmemory: at most {}, resident only once used\n",
        server.backend(),
        server.io_threads(),
        server.memory(),
    );
    let service = match (args.service, args.to) {
        (Service::Proxy, Some(to)) => program::Service::Proxy { to: to.target() },
        (Service::Broadcast, _) => program::Service::Broadcast,
        _ => program::Service::Echo,
    };
    let program = Program::new(service).on_end(move || _ = end.send(Event::ServerEnded));
    let running = server.spawn_handler(program)?;
    let metrics =
        args.metrics.map(|address| metrics::serve(&address, running.handle())).transpose()?;
    banner.extend(metrics.as_ref().map(|(address, _)| format!("metrics on {address}\n")));
    // Nothing is announced until the server has all its memory and threads. Standard output may be
    // closed or blocked, which must neither stop the server nor keep it from stopping.
    thread::Builder::new().spawn(move || _ = io::stdout().write_all(banner.as_bytes()))?;

    if events.recv() == Ok(Event::Signal) {
        running.handle().stop();
        if events.recv() == Ok(Event::Signal) {
            return running.stop_now();
        }
    }
    running.join()
}

impl Args {
    /// The library counts connections, but a proxy's flag counts clients.
    fn explain(&self, error: io::Error) -> io::Error {
        if self.service != Service::Proxy || !error.to_string().contains("connection limit") {
            return error;
        }
        io::Error::other(format!("{error} (a proxy's limit is twice --max-connections)"))
    }

    fn listener(&self) -> io::Result<Listener> {
        #[cfg(feature = "tls")]
        if let (Some(chain), Some(key)) = (&self.tls_cert, &self.tls_key) {
            return Ok(self.listen.listener().tls(millpond::Tls::from_pem_files(chain, key)?));
        }
        Ok(self.listen.listener())
    }

    fn builder(&self) -> io::Result<Builder> {
        fn set<T>(
            builder: Builder,
            value: Option<T>,
            setter: fn(Builder, T) -> Builder,
        ) -> Builder {
            value.into_iter().fold(builder, setter)
        }

        let is_proxy = self.service == Service::Proxy;
        let format = self.framing.unwrap_or(if is_proxy { Format::Raw } else { Format::Lines });
        let max_frame = self.max_frame.unwrap_or(DEFAULT_MAX_FRAME);
        if self.to.is_some() && !is_proxy {
            return Err(io::Error::other("--to is only for `serve proxy`; leave it out"));
        }
        if let Format::Fixed(size) = format
            && size > max_frame
        {
            return Err(io::Error::other(format!(
                "fixed:{size} is over the largest frame; add --max-frame {size}"
            )));
        }

        let mut builder =
            format.apply(Server::builder()).backend(self.backend).max_frame(max_frame);
        builder = set(builder, self.io_threads, Builder::io_threads);
        builder = set(builder, self.max_connections, Builder::max_connections);
        builder =
            set(builder, self.max_connections_per_address, Builder::max_connections_per_address);
        builder = set(builder, self.memory, Builder::memory);
        builder = set(builder, self.idle_timeout.flatten(), Builder::idle_timeout);
        builder = set(builder, self.workers, Builder::workers);
        if is_proxy {
            let connections = self.max_connections.map(|clients| clients.saturating_mul(2));
            builder =
                set(builder, connections, Builder::max_connections).reserve_outbound_per_client(1);
        }
        Ok(builder)
    }
}
