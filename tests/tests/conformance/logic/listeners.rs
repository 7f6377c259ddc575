//! Several listeners on one server, and the limit for each client address.

use std::io::Write;
use std::net::TcpListener;

use millpond::{Conn, Handler, Lines, Listener, Opened};

use super::{Outcome, assert_turned_away};
use crate::harness::{Client, Setup, echo, eventually};

every_setup! {
    each_listener_has_its_own_framing_and_number,
}

every_driver! {
    listener_that_is_already_open_serves_its_waiting_clients,
    #[cfg(unix)]
    full_server_leaves_the_backlog_of_an_open_listener_to_its_successor,
    #[cfg(target_os = "linux")]
    #[cfg_attr(ipv6_missing, ignore = "needs IPv6")]
    ipv4_and_ipv6_wildcards_share_a_port_in_either_order,
    #[cfg(target_os = "linux")]
    listeners_that_overlap_name_each_other,
    address_at_its_limit_is_reset_until_one_of_its_connections_closes,
    #[cfg(target_os = "linux")]
    address_at_its_limit_does_not_affect_another,
}

fn each_listener_has_its_own_framing_and_number(setup: Setup) {
    struct Greeter;

    impl Handler for Greeter {
        type Session = String;

        fn open(&self, _: &mut Conn, greeting: &mut String, opened: &Opened) -> Outcome {
            *greeting = format!("{:?} {}", opened.origin, opened.local.unwrap());
            Ok(())
        }

        fn frame(&self, conn: &mut Conn, greeting: &mut String, _: &[u8]) -> Outcome {
            conn.send(greeting.as_bytes())
        }
    }

    let server =
        setup.bind(setup.builder().listen(setup.listener("127.0.0.1:0").framing(Lines::CRLF)));
    let addresses: Vec<_> = server.local_addrs().flatten().collect();
    let _server = setup.spawn(server, Greeter);
    for _ in 0..3 {
        let [mut text, mut binary] = [0, 1].map(|number| Client::connect(setup, addresses[number]));
        text.write_all(b"hello\r\n").unwrap();
        text.assert_reads(format!("Listener(0) {}\r\n", addresses[0]).as_bytes());
        assert_eq!(binary.ask(b"hello"), format!("Listener(1) {}", addresses[1]).as_bytes());
    }
}

fn listener_that_is_already_open_serves_its_waiting_clients(setup: Setup) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut early = Client::connect(setup, listener.local_addr().unwrap());
    let server =
        setup.spawn(setup.builder().listen(Listener::from(listener)).build().unwrap(), echo);
    early.assert_echoes(b"from before");
    server.connect().assert_echoes(b"from after");
}

#[cfg(unix)]
fn full_server_leaves_the_backlog_of_an_open_listener_to_its_successor(setup: Setup) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let start = || {
        let builder = setup.builder().max_connections(1);
        setup.spawn(
            builder.listen(Listener::from(listener.try_clone().unwrap())).build().unwrap(),
            echo,
        )
    };
    let mut old = start();
    let mut served = old.connect();
    served.assert_echoes(b"takes the only slot");
    let mut waiting = old.connect();
    served.assert_echoes(b"lets a turn pass");
    old.stop();
    let _new = start();
    waiting.assert_echoes(b"for the successor");
}

/// Linux gives the port to nobody who asks for a free one, but lets a listener name it.
#[cfg(target_os = "linux")]
fn reserved_port(any: &str) -> (socket2::Socket, u16) {
    let any: std::net::SocketAddr = any.parse().unwrap();
    let socket =
        socket2::Socket::new(socket2::Domain::for_address(any), socket2::Type::STREAM, None)
            .unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&any.into()).unwrap();
    let port = socket.local_addr().unwrap().as_socket().unwrap().port();
    (socket, port)
}

#[cfg(target_os = "linux")]
fn ipv4_and_ipv6_wildcards_share_a_port_in_either_order(setup: Setup) {
    for [first, second] in [["0.0.0.0", "::"], ["::", "0.0.0.0"]] {
        let (_reserved, port) = reserved_port("[::]:0");
        let builder = setup.builder().listen(Listener::tcp((first, port)));
        let _server =
            setup.spawn(builder.listen(Listener::tcp((second, port))).build().unwrap(), echo);
        for ip in ["127.0.0.1", "::1"] {
            let address = std::net::SocketAddr::new(ip.parse().unwrap(), port);
            Client::connect(setup, address).assert_echoes(b"hello");
        }
    }
}

#[cfg(target_os = "linux")]
fn listeners_that_overlap_name_each_other(setup: Setup) {
    for [first, second] in [["127.0.0.1"; 2], ["0.0.0.0", "127.0.0.1"], ["127.0.0.1", "0.0.0.0"]] {
        let (_reserved, port) = reserved_port("0.0.0.0:0");
        let builder = setup.builder().listen(Listener::tcp((first, port)));
        let error = builder.listen(Listener::tcp((second, port))).build().unwrap_err();
        let why = format!("it overlaps this server's listener on {first}:{port}; keep one of them");
        assert_eq!(error.to_string(), format!("cannot listen on {second}:{port}: {why}"));
    }
}

fn address_at_its_limit_is_reset_until_one_of_its_connections_closes(setup: Setup) {
    let server = setup.serve(setup.builder().max_connections_per_address(3), echo);
    let mut clients: Vec<_> = (0..3).map(|_| server.connect_with_id().0).collect();
    for round in 1..=5 {
        assert_turned_away(server.address());
        assert_eq!(
            (server.handle.metrics().refused, server.opens(0).len()),
            (round, 2 + round as usize)
        );
        clients.iter_mut().for_each(|client| client.assert_echoes(b"unharmed"));
        eventually("all are counted", || server.handle.metrics().slots.used == 3);
        clients.remove(0);
        eventually("a slot is free", || server.handle.metrics().slots.used == 2);
        clients.push(server.connect_with_id().0);
    }
}

/// Linux has the whole of 127.0.0.0/8.
#[cfg(target_os = "linux")]
fn address_at_its_limit_does_not_affect_another(setup: Setup) {
    let server = setup.serve(setup.builder().max_connections_per_address(1), echo);
    let _first = server.connect_with_id();
    assert_turned_away(server.address());
    let source = std::net::SocketAddr::from(([127, 0, 0, 2], 0)).into();
    Client::connect_with(setup, server.address(), |socket| socket.bind(&source))
        .assert_echoes(b"hi");
}
