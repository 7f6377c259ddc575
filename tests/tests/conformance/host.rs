//! Defaults fit the host's limits. What the user set is honoured, or refused with the fix.

use std::io;

use millpond::{Builder, LengthField, Server};
use rlimit::Resource;

use crate::harness::{MIB, Setup, echo, in_own_process};

fn bind(builder: Builder) -> io::Result<Server> {
    builder.framing(LengthField::U32_BE).bind("127.0.0.1:0")
}

fn assert_serves(server: Server) {
    let setup = Setup::new(server.backend(), server.io_threads());
    setup.spawn(server, echo).connect().assert_echoes(b"hello");
}

/// Lets this process map `bytes` more than it has now, and returns that limit.
fn limit_address_space(bytes: usize) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.split_once("VmSize:").unwrap().1.split_whitespace().next().unwrap();
    let limit = kib.parse::<usize>().unwrap() * 1024 + bytes;
    Resource::AS.set(limit as u64, limit as u64).unwrap();
    limit
}

#[test]
fn default_connection_limit_shrinks_to_the_descriptors() {
    in_own_process(|| {
        Resource::NOFILE.set(256, 1024).unwrap();
        let server = bind(Server::builder().io_threads(2)).unwrap();
        assert!((900..1000).contains(&server.max_connections()), "{}", server.max_connections());
        assert_serves(server);

        assert_serves(bind(Server::builder().reserve_outbound_per_client(1)).unwrap());

        let message = bind(Server::builder().reserve_outbound(5000)).unwrap_err().to_string();
        assert!(message.contains("raise it with `ulimit -n 10"), "{message}");
    });
}

#[test]
fn default_memory_is_at_most_a_quarter_of_the_limit() {
    in_own_process(|| {
        let limit = limit_address_space(500 * MIB);
        let server = bind(Server::builder().max_connections(100)).unwrap();
        assert!((32 * MIB..=limit / 4).contains(&server.memory().buffers), "{}", server.memory());
        assert_serves(server);
    });
}

#[test]
fn memory_that_was_set_is_honoured_or_refused_by_the_build() {
    in_own_process(|| {
        limit_address_space(1000 * MIB);
        let builder = |memory| Server::builder().io_threads(2).max_connections(100).memory(memory);
        let message = bind(builder(1500 * MIB)).unwrap_err().to_string();
        assert!(
            message.contains("ulimit -v") && message.ends_with("lower the memory"),
            "{message}"
        );
        let server = bind(builder(400 * MIB).max_frame(4 * MIB)).unwrap();
        assert!(server.memory().buffers > 350 * MIB, "{}", server.memory());
        assert_serves(server);
    });
}
