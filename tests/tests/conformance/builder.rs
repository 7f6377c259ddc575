//! Addresses, and settings that are refused at start.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use millpond::{Backend, Builder, Conn, Error, Fixed, Handler, Opened, Server};

use crate::harness::{Client, KIB, MIB, Setup, echo};

every_setup! {
    port_0_gets_a_port_and_ipv4_hooks_know_both_addresses,
    #[cfg_attr(ipv6_missing, ignore = "needs IPv6")]
    ipv6_hooks_know_both_addresses,
    #[cfg(unix)]
    #[cfg_attr(ipv6_missing, ignore = "needs IPv6")]
    an_ipv4_client_of_an_ipv6_listener_has_an_ipv4_address,
    a_second_server_on_a_port_is_an_error,
    clients_are_dealt_evenly_to_the_io_threads,
    the_largest_settings_mean_no_limit,
}

struct Addresses;

impl Handler for Addresses {
    type Session = Opened;

    fn open(&self, _: &mut Conn, session: &mut Opened, opened: &Opened) -> Result<(), Error> {
        *session = *opened;
        Ok(())
    }

    fn frame(&self, conn: &mut Conn, opened: &mut Opened, _: &[u8]) -> Result<(), Error> {
        conn.send_fmt(format_args!("{} to {}", opened.peer.unwrap(), opened.local.unwrap()))
    }
}

fn assert_knows_addresses(setup: Setup, listen_on: &str, connect_to: &str) {
    let server = setup.builder().listen(setup.listener(listen_on)).build().unwrap();
    let server = setup.spawn(server, Addresses);
    let address = SocketAddr::new(connect_to.parse().unwrap(), server.address().port());
    let mut client = Client::connect(setup, address);
    let expected = format!("{} to {address}", client.socket().local_addr().unwrap());
    assert_eq!(String::from_utf8(client.ask(b"")).unwrap(), expected);
}

fn port_0_gets_a_port_and_ipv4_hooks_know_both_addresses(setup: Setup) {
    assert_knows_addresses(setup, "127.0.0.1:0", "127.0.0.1");
}

fn ipv6_hooks_know_both_addresses(setup: Setup) {
    assert_knows_addresses(setup, "[::1]:0", "::1");
}

#[cfg(unix)]
fn an_ipv4_client_of_an_ipv6_listener_has_an_ipv4_address(setup: Setup) {
    assert_knows_addresses(setup, "[::ffff:127.0.0.1]:0", "127.0.0.1");
}

fn a_second_server_on_a_port_is_an_error(setup: Setup) {
    let first = setup.bind(setup.builder());
    let address = first.local_addr().unwrap();
    let assert_refused = || {
        let error = setup.builder().listen(setup.listener(address)).build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::AddrInUse);
        let fix = "it is in use; stop what is using it, or choose another";
        assert_eq!(error.to_string(), format!("cannot listen on {address}: {fix}"));
    };
    assert_refused();
    let first = setup.spawn(first, echo);
    assert_refused();
    first.connect().assert_echoes(b"still the first");
}

fn clients_are_dealt_evenly_to_the_io_threads(setup: Setup) {
    let name =
        |conn: &mut Conn, _: &[u8]| conn.send(std::thread::current().name().unwrap().as_ref());
    let server = setup.serve(setup.builder(), name);
    let mut clients: Vec<_> = (0..4 * setup.io_threads).map(|_| server.connect()).collect();
    let names: Vec<_> = clients.iter_mut().map(|client| client.ask(b"")).collect();
    for thread in 0..setup.io_threads {
        let name = format!("millpond-io-{thread}").into_bytes();
        assert_eq!(names.iter().filter(|&other| *other == name).count(), 4);
    }
}

fn the_largest_settings_mean_no_limit(setup: Setup) {
    let builder = (setup.builder().max_connections(10).max_frame(KIB))
        .max_connections_per_address(usize::MAX)
        .max_timers(usize::MAX)
        .max_memberships(usize::MAX)
        .tick(Duration::MAX)
        .idle_timeout(Duration::MAX)
        .frame_timeout(Duration::MAX)
        .write_timeout(Duration::MAX)
        .connect_timeout(Duration::MAX)
        .linger(Duration::MAX)
        .shutdown_grace(Duration::MAX)
        .keepalive(Some(Duration::MAX));
    let mut server = setup.serve(builder, echo);
    let mut client = server.connect();
    client.assert_echoes(b"hello");
    server.stop();
    client.assert_eof();
}

fn refusal(builder: Builder) -> String {
    let error = builder.bind((Ipv4Addr::LOCALHOST, 0)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    error.to_string()
}

#[test]
fn settings_that_cannot_work_are_refused_in_one_line_that_names_the_fix() {
    let small = || Server::builder().max_connections(10);
    for (builder, fix) in [
        (small().io_threads(0), "I/O threads must number 1 to 255"),
        (small().io_threads(256), "I/O threads must number 1 to 255"),
        (small().max_connections(0), "the connection limit must be at least 1"),
        (small().max_connections(usize::MAX), "add I/O threads"),
        (small().reserve_outbound(10), "reserve fewer outbound connections"),
        (small().max_connections_per_address(0), "each address must be at least 1"),
        (small().max_frame(0), "the largest frame must be at least 1 byte"),
        (small().max_frame(usize::MAX), "the largest frame must be under 256 MiB"),
        (small().max_frame(256 * MIB - 1), "lower the largest frame"),
        (small().max_frame(8).framing(Fixed::new(9)), "raise the largest frame"),
        (small().memory(0), "raise the memory to"),
        (small().watermark(0), "the watermark must be 1 byte to 1 GiB"),
        (small().watermark(usize::MAX), "the watermark must be 1 byte to 1 GiB"),
        (small().idle_timeout(Duration::ZERO), "at least 1 ms"),
        (small().frame_timeout(Duration::ZERO), "at least 1 ms"),
        (small().write_timeout(Duration::ZERO), "at least 1 ms"),
        (small().connect_timeout(Duration::ZERO), "at least 1 ms"),
        (small().tick(Duration::ZERO), "at least 1 ms"),
    ] {
        let message = refusal(builder);
        assert!(message.contains(fix) && !message.contains('\n'), "{message:?} lacks {fix:?}");
    }
}

#[test]
fn the_memory_that_a_refusal_suggests_is_enough() {
    for (threads, max_frame) in [(1, KIB), (1, MIB), (3, MIB), (4, 20 * MIB)] {
        let builder =
            || Server::builder().max_connections(100).io_threads(threads).max_frame(max_frame);
        let message = refusal(builder().memory(KIB));
        let (_, rest) = message.split_once("raise the memory to ").unwrap();
        let size: bytesize::ByteSize = rest.split_once(',').unwrap().0.parse().unwrap();
        let server = builder().memory(size.0 as usize).bind("127.0.0.1:0").unwrap();
        assert!(server.memory().buffers <= size.0 as usize);
    }
}

#[test]
#[cfg(all(target_os = "linux", target_pointer_width = "32"))]
fn on_32_bit_linux_the_default_is_mio_and_io_uring_is_refused() {
    let bind = |backend| Server::builder().max_connections(10).backend(backend).bind("127.0.0.1:0");
    assert_eq!(bind(Backend::Auto).unwrap().backend(), Backend::Mio);
    let message = bind(Backend::Uring).unwrap_err().to_string();
    assert!(message.starts_with("the uring backend is not available"), "{message}");
}

#[test]
#[cfg(target_pointer_width = "32")]
fn sizes_beyond_a_32_bit_address_space_are_refused() {
    let small = || Server::builder().io_threads(1).max_connections(100);
    for builder in [
        small().max_frame(32 * MIB).memory(4000 * MIB),
        small().memory(usize::MAX),
        small().max_frame(40 * MIB).memory(1500 * MIB).workers(4),
        small().max_connections(15_000_000),
    ] {
        let message = builder.bind("127.0.0.1:0").unwrap_err().to_string();
        assert!(message.starts_with("a 32-bit server can reserve 2 GiB"), "{message}");
    }
}

#[test]
fn a_backend_of_another_system_is_an_error_and_no_fallback() {
    let foreign = if cfg!(windows) { Backend::Uring } else { Backend::Iocp };
    let builder = Server::builder().max_connections(10).backend(foreign);
    let message = builder.bind("127.0.0.1:0").unwrap_err().to_string();
    assert!(message.starts_with(&format!("the {foreign} backend is not available")), "{message}");
}

#[test]
#[cfg(target_os = "linux")]
#[cfg_attr(uring_denied, ignore = "needs io_uring")]
fn the_defaults_are_io_uring_a_thread_for_each_core_and_lines() {
    use std::io::Write;

    let server = Server::builder().max_connections(300).bind("127.0.0.1:0").unwrap();
    let cores = std::thread::available_parallelism().unwrap().get().min(255);
    assert_eq!(server.io_threads(), cores);
    let ceiling = (64 * MIB * cores).max(256 * MIB);
    assert!((ceiling / 2..=ceiling).contains(&server.memory().buffers));
    let server = Setup::new(Backend::Uring, cores).spawn(server, echo);
    let mut client = server.connect();
    client.write_all(b"one\r\ntwo\n").unwrap();
    client.assert_reads(b"one\ntwo\n");
}
