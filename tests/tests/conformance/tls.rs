//! What only TLS has: handshakes, records, alerts and close_notify.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use millpond::rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use millpond::rustls::sign::CertifiedKey;
use millpond::rustls::version::{TLS12, TLS13};
use millpond::rustls::{ClientConfig, ServerConfig};
use millpond::{Builder, CloseReason, Conn, Error, Handler, IoError, Listener, Opened, Tls};

use crate::harness::secure::{self, client_config, server_config};
use crate::harness::{
    Client, KIB, MIB, PATIENCE, Setup, TestServer, echo, eventually, framed, millis, noise,
};

every_tls_setup! {
    both_versions_work_with_the_users_own_configuration,
    plain_and_tls_listeners_share_a_server,
    records_survive_any_split,
    a_hello_in_many_records_is_put_together,
    keys_can_be_updated_in_mid_stream,
    an_unfinished_handshake_is_reset_at_its_deadline,
    a_finished_handshake_has_no_deadline,
    a_greeting_reaches_a_client_that_is_paused_from_the_start,
    an_end_without_close_notify_is_not_clean,
    a_client_that_leaves_after_our_close_needs_no_close_notify,
    a_half_sent_record_is_a_stall,
    a_slow_record_is_progress,
    an_unfinished_record_counts_against_the_budget,
    a_large_frame_is_encrypted_a_piece_at_a_time,
    a_damaged_record_gets_an_alert,
    a_client_without_a_certificate_gets_an_alert,
    a_plaintext_client_gets_an_alert,
    a_panic_in_the_users_resolver_closes_one_connection,
    garbage_after_our_close_notify_harms_nobody,
    a_silent_client_does_not_hold_up_a_stop,
    handshakes_and_records_get_by_on_few_receive_blocks,
}

fn serve(
    setup: Setup,
    builder: Builder,
    tls: Tls,
    handler: impl Handler<Session: Send> + Send + Sync + 'static,
) -> TestServer {
    setup.spawn(builder.listen(Listener::tcp("127.0.0.1:0").tls(tls)).build().unwrap(), handler)
}

fn echo_with(setup: Setup, config: ServerConfig) -> TestServer {
    serve(setup, setup.builder(), Tls::new(config).unwrap(), echo)
}

fn bare(server: &TestServer) -> Client {
    Client::from(TcpStream::connect(server.address()).unwrap())
}

fn connect_as(server: &TestServer, config: ClientConfig) -> Client {
    bare(server).secured(config)
}

#[track_caller]
fn assert_alert(client: &mut Client, name: &str) {
    let error = client.read(&mut [0]).unwrap_err();
    assert!(error.to_string().contains(name), "{error}");
}

fn both_versions_work_with_the_users_own_configuration(setup: Setup) {
    let mut config = server_config();
    config.alpn_protocols = vec![b"game/2".into()];
    let server = echo_with(setup, config);
    for version in [&TLS12, &TLS13] {
        let mut config = client_config(version);
        config.alpn_protocols = vec![b"game/1".into(), b"game/2".into()];
        let mut client = connect_as(&server, config);
        client.assert_echoes(&noise(1, MIB));
        assert_eq!(client.secure().session().protocol_version(), Some(version.version));
        assert_eq!(client.secure().session().alpn_protocol(), Some(&b"game/2"[..]));
        client.half_close();
        client.assert_eof();
    }
    assert_eq!(server.closes(2), [CloseReason::Eof; 2]);
}

fn plain_and_tls_listeners_share_a_server(setup: Setup) {
    let server = setup.bind(setup.builder().listen(Listener::tcp("127.0.0.1:0")));
    let secured = server.local_addrs().nth(1).flatten().unwrap();
    let server = setup.spawn(server, echo);
    // Each kind takes over slots from the other.
    for round in 0..6 {
        let mut clients = [bare(&server), Client::connect(setup, secured)];
        clients.iter_mut().for_each(|client| client.assert_echoes(&noise(round, 300 * KIB)));
        clients.rotate_left(round as usize % 2);
    }
    assert_eq!(server.closes(12), [CloseReason::Eof; 12]);
}

fn records_survive_any_split(setup: Setup) {
    let server = setup.serve(setup.builder(), echo);
    let (mut client, mut random) = (server.connect(), fastrand::Rng::with_seed(7));
    for split in 1..40 {
        let records = [framed(b"one"), framed(b"two")].map(|frame| client.secure().encrypt(&frame));
        for part in records.concat().chunks(split) {
            client.socket().write_all(part).unwrap();
            thread::sleep(millis(1));
        }
        assert_eq!([client.recv(), client.recv()], [b"one", b"two"]);
    }
    let wire: Vec<u8> =
        (0..60).flat_map(|seed| framed(&noise(seed, random.usize(..100 * KIB)))).collect();
    let (records, writer) = (client.secure().encrypt(&wire), client.clone());
    thread::scope(|scope| {
        scope.spawn(|| records.chunks(70_001).try_for_each(|part| writer.socket().write_all(part)));
        client.assert_reads(&wire);
    });
}

fn a_hello_in_many_records_is_put_together(setup: Setup) {
    let server = setup.serve(setup.builder(), echo);
    let mut config = client_config(&TLS13);
    config.max_fragment_size = Some(32);
    let mut session =
        millpond::rustls::ClientConnection::new(config.into(), "localhost".try_into().unwrap())
            .unwrap();
    let (mut hello, mut socket) = (Vec::new(), bare(&server));
    session.write_tls(&mut hello).unwrap();
    for part in hello.chunks(7) {
        socket.write_all(part).unwrap();
        thread::sleep(millis(1));
    }
    let (mut stream, mut reply) =
        (millpond::rustls::Stream::new(&mut session, &mut socket), [0; 6]);
    stream.write_all(&framed(b"hi")).unwrap();
    stream.read_exact(&mut reply).unwrap();
    assert_eq!(reply[..], framed(b"hi"));
}

fn keys_can_be_updated_in_mid_stream(setup: Setup) {
    let server = setup.serve(setup.builder(), echo);
    let mut client = server.connect();
    for round in 0..50 {
        client.assert_echoes(&noise(round, 1 << (round % 17)));
        client.secure().session().refresh_traffic_keys().unwrap();
    }
    client.half_close();
    client.assert_eof();
}

fn an_unfinished_handshake_is_reset_at_its_deadline(setup: Setup) {
    let tls = secure::suite_settings().handshake_timeout(millis(200));
    let (server, start) = (serve(setup, setup.builder(), tls, echo), Instant::now());
    let (mut silent, mut trickling) = (bare(&server), bare(&server));
    // The header of a long handshake record, whose bytes then come one at a time.
    let mut sent = trickling.write_all(&[22, 3, 1, 0x3f, 0]);
    while sent.is_ok() {
        assert!(start.elapsed() < PATIENCE, "the trickle was never cut off");
        thread::sleep(millis(10));
        sent = trickling.write_all(&[0]);
    }
    assert!(start.elapsed() >= millis(200));
    silent.assert_reset();
    assert_eq!(server.closes(2), [CloseReason::Io(IoError::TimedOut); 2]);
}

fn a_finished_handshake_has_no_deadline(setup: Setup) {
    let tls = secure::suite_settings().handshake_timeout(millis(3000));
    let server = serve(setup, setup.builder().frame_timeout(millis(500)), tls, echo);
    let mut client = server.connect();
    client.assert_silent_for(millis(3300));
    client.assert_echoes(b"still here");
}

fn a_greeting_reaches_a_client_that_is_paused_from_the_start(setup: Setup) {
    struct Greeter;
    impl Handler for Greeter {
        type Session = ();

        fn open(&self, conn: &mut Conn, (): &mut (), _: &Opened) -> Result<(), Error> {
            conn.pause();
            conn.send(&noise(1, MIB))
        }

        fn sent(&self, conn: &mut Conn, (): &mut (), _: usize) -> Result<(), Error> {
            conn.resume();
            Ok(())
        }

        fn frame(&self, conn: &mut Conn, (): &mut (), frame: &[u8]) -> Result<(), Error> {
            conn.send(frame)
        }
    }
    let server = serve(setup, setup.builder(), Tls::new(server_config()).unwrap(), Greeter);
    let mut client = server.connect();
    client.send(b"early");
    assert!(client.recv() == noise(1, MIB));
    assert_eq!(client.recv(), b"early");
}

fn an_end_without_close_notify_is_not_clean(setup: Setup) {
    let server = setup.serve(setup.builder(), echo);
    let mut client = server.connect();
    client.assert_echoes(b"all of it, or is it?");
    client.socket().shutdown(Shutdown::Write).unwrap();
    client.assert_reset();
    assert_eq!(server.closes(1), [CloseReason::Io(IoError::Truncated)]);
}

fn a_client_that_leaves_after_our_close_needs_no_close_notify(setup: Setup) {
    let refuse = |conn: &mut Conn, _: &[u8]| conn.send(&noise(1, MIB)).map(|()| conn.close());
    let server = setup.serve(setup.builder(), refuse);
    let mut client = server.connect();
    client.send(b"request");
    client.socket().shutdown(Shutdown::Write).unwrap();
    assert!(client.recv() == noise(1, MIB));
    client.assert_eof();
    assert_eq!(server.closes(1), [CloseReason::Closed]);
}

fn a_half_sent_record_is_a_stall(setup: Setup) {
    let server = setup.serve(setup.builder().frame_timeout(millis(200)), echo);
    let mut client = server.connect();
    let record = client.secure().encrypt(&framed(&[0; 1000]));
    client.socket().write_all(&record[..500]).unwrap();
    client.assert_reset();
    assert_eq!(server.closes(1), [CloseReason::Io(IoError::TimedOut)]);
}

fn a_slow_record_is_progress(setup: Setup) {
    let server = setup.serve(setup.builder().frame_timeout(millis(3000)), echo);
    let (mut client, wire) = (server.connect(), framed(&noise(1, 16 * KIB)));
    client.write_all(&wire[..4]).unwrap();
    // The record takes longer than the timeout, and each piece of it much less.
    for piece in client.secure().encrypt(&wire[4..]).chunks(4200) {
        thread::sleep(millis(900));
        client.socket().write_all(piece).unwrap();
    }
    client.assert_reads(&wire);
}

fn an_unfinished_record_counts_against_the_budget(setup: Setup) {
    let server = setup.serve(setup.builder(), echo);
    let client = server.connect();
    let record = client.secure().encrypt(&framed(&noise(1, 15 * KIB)));
    client.socket().write_all(&record[..14 * KIB]).unwrap();
    eventually("it is charged", || server.handle.metrics().pages.used == 14 * KIB);
}

fn a_large_frame_is_encrypted_a_piece_at_a_time(setup: Setup) {
    let reply = |conn: &mut Conn, _: &[u8]| conn.send(&vec![0; MIB]);
    let server = setup.serve(setup.builder().max_frame(MIB), reply);
    let mut client = server.connect();
    client.send(b"get");
    eventually("some is sent", || server.handle.metrics().sent_bytes > 0);
    let metrics = server.handle.metrics();
    let ciphertext = metrics.pages.used - metrics.output.used;
    assert!(ciphertext < 140 * KIB, "{ciphertext} bytes were encrypted ahead");
    assert_eq!(client.recv().len(), MIB);
}

fn a_damaged_record_gets_an_alert(setup: Setup) {
    let server = setup.serve(setup.builder(), echo);
    let mut client = server.connect();
    let mut record = client.secure().encrypt(&framed(b"pay 10"));
    record[9] ^= 1;
    client.socket().write_all(&record).unwrap();
    assert_alert(&mut client, "BadRecordMac");
    assert_eq!(server.closes(1), [CloseReason::Io(IoError::Tls)]);
}

fn a_client_without_a_certificate_gets_an_alert(setup: Setup) {
    let verifier = WebPkiClientVerifier::builder_with_provider(secure::roots(), secure::provider());
    let builder = secure::server_builder().with_client_cert_verifier(verifier.build().unwrap());
    let server = echo_with(setup, secure::certify(builder));
    assert_alert(&mut server.connect(), "CertificateRequired");
    assert_eq!(server.closes(1), [CloseReason::Io(IoError::Tls)]);
}

fn a_plaintext_client_gets_an_alert(setup: Setup) {
    let server = setup.serve(setup.builder(), echo);
    let mut client = bare(&server);
    client.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    // A record of two bytes: fatal, decode_error.
    client.assert_reads(&[21, 3, 3, 0, 2, 2, 50]);
    client.assert_eof();
    assert_eq!(server.closes(1), [CloseReason::Io(IoError::Tls)]);
}

fn a_panic_in_the_users_resolver_closes_one_connection(setup: Setup) {
    #[derive(Debug)]
    struct NeedsName(Arc<dyn ResolvesServerCert>);
    impl ResolvesServerCert for NeedsName {
        fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
            assert!(hello.server_name().is_some(), "this panic is part of the test");
            self.0.resolve(hello)
        }
    }
    let (mut config, mut nameless) = (server_config(), client_config(&TLS13));
    config.cert_resolver = Arc::new(NeedsName(config.cert_resolver));
    nameless.enable_sni = false;
    let server = echo_with(setup, config);
    connect_as(&server, nameless).assert_reset();
    assert_eq!(server.closes(1), [CloseReason::Io(IoError::Tls)]);
    server.connect().assert_echoes(b"next");
}

fn garbage_after_our_close_notify_harms_nobody(setup: Setup) {
    let once = |conn: &mut Conn, frame: &[u8]| conn.send(frame).map(|()| conn.close());
    let server = setup.serve(setup.builder().linger(PATIENCE), once);
    let mut client = server.connect();
    client.assert_echoes(b"bye");
    client.assert_eof();
    client.socket().write_all(&[0xff; 64]).unwrap();
    assert_eq!(server.closes(1), [CloseReason::Io(IoError::Tls)]);
    server.connect().assert_echoes(b"next");
}

fn a_silent_client_does_not_hold_up_a_stop(setup: Setup) {
    let mut server = setup.serve(setup.builder().shutdown_grace(PATIENCE), echo);
    let (_silent, start) = (bare(&server), Instant::now());
    server.opens(1);
    server.stop();
    assert!(start.elapsed() < PATIENCE / 2);
}

fn handshakes_and_records_get_by_on_few_receive_blocks(setup: Setup) {
    let builder = setup.builder().max_frame(4 * KIB).memory(setup.io_threads * 128 * KIB);
    let server = setup.bind(builder.max_connections(60));
    let address = server.local_addr().unwrap();
    let server = setup.spawn(server, echo);
    let talk = |seed| {
        let wire: Vec<u8> = (0..8).flat_map(|_| framed(&noise(seed, 3 * KIB))).collect();
        let mut client = Client::connect(setup, address);
        client.write_all(&wire).unwrap();
        client.assert_reads(&wire);
    };
    thread::scope(|scope| (0..60).for_each(|seed| _ = scope.spawn(move || talk(seed))));
    assert_eq!(server.closes(60), [CloseReason::Eof; 60]);
    eventually("every slot is free", || server.handle.connection_count() == 0);
}

#[test]
fn tls_settings_that_cannot_work_are_refused_at_start() {
    let refusal = |change: fn(&mut ServerConfig)| {
        let mut config = server_config();
        change(&mut config);
        Tls::new(config).unwrap_err().to_string()
    };
    assert!(refusal(|config| config.max_early_data_size = 1).contains("max_early_data_size"));
    assert!(refusal(|config| config.max_fragment_size = Some(1)).contains("max_fragment_size"));

    let listener =
        Listener::tcp("127.0.0.1:0").tls(secure::suite_settings().handshake_timeout(millis(0)));
    let error =
        millpond::Server::builder().max_connections(1).listen(listener).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains("handshake timeout"));
}
