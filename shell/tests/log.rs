//! Peers cannot flood the log. This has a process to itself, since the subscriber is global.

use std::fmt::{Debug, Write as _};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Mutex;
use std::time::Instant;

use millpond::{LengthField, Server};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Keeps every event above the debug level.
struct Keeper;

impl Subscriber for Keeper {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= Level::INFO
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |_: &_, value: &dyn Debug| write!(line, "{value:?} ").unwrap());
        LINES.lock().unwrap().push(line);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn flood_of_bad_clients_logs_a_few_lines_of_each_kind() {
    tracing::subscriber::set_global_default(Keeper).unwrap();
    let builder = || Server::builder().framing(LengthField::U32_BE).max_connections(100);
    let start = Instant::now();
    for builder in [builder(), builder().max_connections_per_address(1)] {
        let server = builder.bind("127.0.0.1:0").unwrap();
        let address = server.local_addr().unwrap();
        let _running = server.spawn(|conn, frame| conn.send(frame)).unwrap();
        let _honest = TcpStream::connect(address).unwrap();
        for mut client in (0..300).flat_map(|_| TcpStream::connect(address)) {
            // It is closed for a frame that is too large, or else reset by the limit.
            let _ = client.write_all(&[0xFF; 4]).and_then(|()| client.read(&mut [0]));
        }
    }

    // Lines arrive in order, from another thread.
    while !LINES.lock().unwrap().iter().any(|line| line.contains("is at the limit")) {
        assert!(start.elapsed().as_secs() < 600, "the log is incomplete");
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    let (lines, windows) = (LINES.lock().unwrap(), start.elapsed().as_secs() as usize / 10 + 1);
    let count = |words| lines.iter().filter(|line| line.contains(words)).count();
    assert!((10..=10 * windows).contains(&count("larger than the largest")), "{lines:#?}");
    assert!((1..=windows).contains(&count("127.0.0.1 is at the limit")), "{lines:#?}");
    assert!(lines.len() <= 17 * windows, "{lines:#?}");
}
