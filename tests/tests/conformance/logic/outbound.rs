//! Connections that the handler starts. Every name here is `localhost`, or is refused unasked.

use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use millpond::{Builder, CloseReason, Conn, ConnId, Error, Handler, IoError, Opened, Origin};
use socket2::{Domain, Socket, Type};

use super::{Outcome, pipeline};
use crate::harness::{Client, FOREVER, PATIENCE, Setup, TestServer};

every_setup! {
    outbound_connection_carries_frames_by_address_and_by_name,
    many_connects_share_one_name,
    refused_connect_says_so,
    target_that_resets_at_once_is_not_waited_for,
    malformed_target_fails_clearly,
    #[cfg(target_os = "linux")]
    unanswered_connect_times_out,
    #[cfg(target_os = "linux")]
    stop_does_not_wait_past_its_grace_for_a_connect,
    #[cfg(unix)]
    outbound_connection_reaches_a_unix_socket,
    #[cfg(target_os = "linux")]
    connects_wait_for_room_in_a_unix_backlog,
    #[cfg(target_os = "linux")]
    wait_for_a_unix_backlog_ends_with_the_timeout_or_the_listener,
    reserved_slots_let_a_full_server_connect,
    small_reserve_keeps_every_thread_and_gives_each_a_slot,
    worker_is_told_that_it_cannot_connect,
}

/// Connects to the target in each client's frame, and tells that client what follows.
struct Dial;

impl Handler for Dial {
    /// For an outbound connection, the client that asked for it.
    type Session = Option<ConnId>;

    fn open(&self, _: &mut Conn, client: &mut Self::Session, opened: &Opened) -> Outcome {
        if let Origin::Outbound(tag) = opened.origin {
            *client = Some(ConnId::from_bits(tag));
        }
        Ok(())
    }

    fn connected(&self, conn: &mut Conn, client: &mut Self::Session) -> Outcome {
        conn.send_to(client.unwrap(), b"connected")
    }

    fn frame(&self, conn: &mut Conn, client: &mut Self::Session, frame: &[u8]) -> Outcome {
        if let Some(client) = *client {
            return conn.send_to(client, frame);
        }
        let tag = conn.id().to_bits();
        match conn.connect(String::from_utf8_lossy(frame), tag) {
            Ok(outbound) => conn.send_to(outbound, b"sent early"),
            Err(error) => conn.send_fmt(format_args!("{error:?}")),
        }
    }

    fn close(&self, conn: &mut Conn, client: Self::Session, reason: CloseReason) {
        if let Some(client) = client {
            let _ = conn.send_to(client, format!("{reason:?}").as_bytes());
        }
    }
}

fn dialler(setup: Setup, builder: Builder) -> (TestServer, Client) {
    let server = setup.serve(builder, Dial);
    let client = server.connect();
    (server, client)
}

#[track_caller]
fn assert_told(client: &mut Client, expected: impl std::fmt::Debug) {
    assert_eq!(String::from_utf8_lossy(&client.recv()), format!("{expected:?}"));
}

/// A port that is ours, on which nothing listens yet.
pub fn bound_socket() -> (Socket, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}

pub fn upstream() -> (TcpListener, SocketAddr) {
    let (socket, address) = bound_socket();
    socket.listen(128).unwrap();
    // On Linux this also bounds the wait in `accept`.
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    (socket.into(), address)
}

fn outbound_connection_carries_frames_by_address_and_by_name(setup: Setup) {
    let ((_server, mut client), (listener, address)) =
        (dialler(setup, setup.builder()), upstream());
    for target in [address.to_string(), format!("localhost:{}", address.port())] {
        assert_eq!(client.ask(target.as_bytes()), b"connected");
        let mut far = Client::from(listener.accept().unwrap().0);
        assert_eq!(far.recv(), b"sent early");
        far.send(b"answer");
        assert_eq!(client.recv(), b"answer");
        drop(far);
        assert_told(&mut client, CloseReason::Eof);
    }
}

fn many_connects_share_one_name(setup: Setup) {
    let ((_server, mut client), (listener, address)) =
        (dialler(setup, setup.builder()), upstream());
    pipeline(&mut client, vec![format!("localhost:{}", address.port()); 40]);
    (0..40).for_each(|_| assert_eq!(client.recv(), b"connected"));
    (0..40)
        .for_each(|_| assert_eq!(Client::from(listener.accept().unwrap().0).recv(), b"sent early"));
}

fn refused_connect_says_so(setup: Setup) {
    let ((_server, mut client), (_port, address)) =
        (dialler(setup, setup.builder()), bound_socket());
    for target in [address.to_string(), format!("localhost:{}", address.port())] {
        client.send(target.as_bytes());
        assert_told(&mut client, CloseReason::ConnectFailed(IoError::Refused));
    }
}

fn target_that_resets_at_once_is_not_waited_for(setup: Setup) {
    let ((_server, mut client), (listener, address)) =
        (dialler(setup, setup.builder().connect_timeout(FOREVER)), upstream());
    for _ in 0..100 {
        client.send(address.to_string().as_bytes());
        let far = Socket::from(listener.accept().unwrap().0);
        far.set_linger(Some(Duration::ZERO)).unwrap();
        drop(far);
        match String::from_utf8(client.recv()).unwrap().as_str() {
            "connected" => assert_told(&mut client, CloseReason::Io(IoError::Reset)),
            told => assert_eq!(told, format!("{:?}", CloseReason::ConnectFailed(IoError::Reset))),
        }
    }
}

fn malformed_target_fails_clearly(setup: Setup) {
    let (_server, mut client) = dialler(setup, setup.builder());
    for target in ["", "localhost", "localhost:port", "127.0.0.1:65536", &"x".repeat(300)] {
        client.send(target.as_bytes());
        assert_told(&mut client, CloseReason::ConnectFailed(IoError::Unresolved));
    }
    assert!(client.ask(&[b'x'; 5000]).starts_with(b"Unsupported"));
}

/// Linux ignores a connect to a listener whose backlog is full.
#[cfg(target_os = "linux")]
fn silent_target() -> (impl Sized, String) {
    let (socket, address) = bound_socket();
    socket.listen(0).unwrap();
    let filler = std::net::TcpStream::connect(address).unwrap();
    ((socket, filler), address.to_string())
}

#[cfg(target_os = "linux")]
fn unanswered_connect_times_out(setup: Setup) {
    let timeout = crate::harness::millis(100);
    let (_server, mut client) = dialler(setup, setup.builder().connect_timeout(timeout));
    let (_silent, target) = silent_target();
    for target in [target.replace("127.0.0.1", "localhost"), target] {
        let start = std::time::Instant::now();
        client.send(target.as_bytes());
        assert_told(&mut client, CloseReason::ConnectFailed(IoError::TimedOut));
        assert!(start.elapsed() >= timeout / 2);
    }
}

#[cfg(target_os = "linux")]
fn stop_does_not_wait_past_its_grace_for_a_connect(setup: Setup) {
    let builder = setup.builder().connect_timeout(PATIENCE);
    let (mut server, mut client) =
        dialler(setup, builder.shutdown_grace(crate::harness::millis(50)));
    let (_silent, target) = silent_target();
    client.send(target.as_bytes());
    let outbound = server.opens(2)[1];
    server.stop();
    assert_eq!(server.close_reason(outbound), CloseReason::GraceExpired);
}

#[cfg(unix)]
fn outbound_connection_reaches_a_unix_socket(setup: Setup) {
    use std::io::Read;

    let (_server, mut client) = dialler(setup, setup.builder());
    let path = super::unix::SocketPath::new();
    let listener = std::os::unix::net::UnixListener::bind(&path.0).unwrap();
    assert_eq!(client.ask(format!("unix:{}", path.0.display()).as_bytes()), b"connected");
    let mut greeting = [0; 14];
    listener.accept().unwrap().0.read_exact(&mut greeting).unwrap();
    assert_eq!(greeting[..], crate::harness::framed(b"sent early"));
}

/// A Unix listener whose backlog is full with one client, and its target.
#[cfg(target_os = "linux")]
fn full_unix_listener(path: &super::unix::SocketPath) -> (Socket, String) {
    let listener = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
    listener.bind(&socket2::SockAddr::unix(&path.0).unwrap()).unwrap();
    listener.listen(0).unwrap();
    listener.set_read_timeout(Some(PATIENCE)).unwrap();
    std::os::unix::net::UnixStream::connect(&path.0).unwrap();
    (listener, format!("unix:{}", path.0.display()))
}

#[cfg(target_os = "linux")]
fn connects_wait_for_room_in_a_unix_backlog(setup: Setup) {
    use std::io::Read;

    let (_server, mut client) = dialler(setup, setup.builder().connect_timeout(FOREVER));
    let path = super::unix::SocketPath::new();
    let (listener, target) = full_unix_listener(&path);
    pipeline(&mut client, vec![target; 5]);
    client.assert_silent_for(crate::harness::millis(50));
    let mut accepted = vec![listener.accept().unwrap().0];
    for _ in 0..5 {
        assert_eq!(client.recv(), b"connected");
        let (mut far, mut greeting) = (listener.accept().unwrap().0, [0; 14]);
        far.read_exact(&mut greeting).unwrap();
        assert_eq!(greeting[..], crate::harness::framed(b"sent early"));
        accepted.push(far);
    }
}

#[cfg(target_os = "linux")]
fn wait_for_a_unix_backlog_ends_with_the_timeout_or_the_listener(setup: Setup) {
    let path = super::unix::SocketPath::new();
    let (listener, target) = full_unix_listener(&path);
    let timeout = crate::harness::millis(50);
    let (_server, mut client) = dialler(setup, setup.builder().connect_timeout(timeout));
    client.send(target.as_bytes());
    assert_told(&mut client, CloseReason::ConnectFailed(IoError::TimedOut));

    let (_server, mut client) = dialler(setup, setup.builder().connect_timeout(FOREVER));
    client.send(target.as_bytes());
    client.assert_silent_for(timeout);
    drop(listener);
    assert_told(&mut client, CloseReason::ConnectFailed(IoError::Refused));
}

fn reserved_slots_let_a_full_server_connect(setup: Setup) {
    let server = setup.serve(setup.builder().max_connections(6).reserve_outbound(3), Dial);
    let mut clients: Vec<_> = (0..3).map(|_| server.connect_with_id().0).collect();
    // It stays in the backlog, so it needs no handshake.
    let _waiting = std::net::TcpStream::connect(server.address()).unwrap();
    let (_listener, address) = upstream();
    for client in &mut clients {
        assert_eq!(client.ask(address.to_string().as_bytes()), b"connected");
    }
    clients[0].send(address.to_string().as_bytes());
    assert_told(&mut clients[0], Error::Full);
}

fn small_reserve_keeps_every_thread_and_gives_each_a_slot(setup: Setup) {
    let server = setup.bind(setup.builder().max_connections(6).reserve_outbound(1));
    assert_eq!(server.io_threads(), setup.io_threads);
    let server = setup.spawn(server, Dial);
    let mut clients: Vec<_> = (setup.io_threads..6).map(|_| server.connect_with_id().0).collect();
    let (_listener, address) = upstream();
    for client in &mut clients[..setup.io_threads] {
        assert_eq!(client.ask(address.to_string().as_bytes()), b"connected");
    }
}

fn worker_is_told_that_it_cannot_connect(setup: Setup) {
    let (_server, mut client) = dialler(setup, setup.builder().workers(1));
    assert!(client.ask(bound_socket().1.to_string().as_bytes()).starts_with(b"Unsupported"));
}
