//! A log that fails or blocks does not affect the server. The subscriber is global, so this has a
//! process to itself.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use millpond::Server;

static WRITES: AtomicUsize = AtomicUsize::new(0);

/// Panics as `eprintln!` does on a closed pipe, and then blocks as a full one does.
fn broken_writer() -> io::Sink {
    assert!(WRITES.fetch_add(1, SeqCst) >= 3, "the log is broken");
    loop {
        std::thread::park();
    }
}

#[test]
fn server_serves_and_stops_although_its_log_panics_and_then_blocks() {
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::DEBUG)
        .with_writer(broken_writer)
        .init();
    let builder = Server::builder().io_threads(1).max_connections(100).max_frame(16);
    let server = builder.bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap();
    let running = server.spawn(|conn, line| conn.send(line)).unwrap();
    let send = |bytes: &[u8]| {
        let mut client = TcpStream::connect(address).unwrap();
        client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        client.write_all(bytes).unwrap();
        client
    };
    let blocked = (0..6000).any(|_| {
        let was_blocked = WRITES.load(SeqCst) > 3;
        let _ = send(&[b'x'; 100]).read(&mut [0]);
        assert_eq!(BufReader::new(send(b"hello\n")).lines().next().unwrap().unwrap(), "hello");
        std::thread::sleep(Duration::from_millis(10));
        was_blocked
    });
    assert!(blocked);
    running.stop().unwrap();
}
