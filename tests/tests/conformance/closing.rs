//! A close loses nothing, and a loss never looks like success.

use std::io::Write;
use std::sync::Mutex;
use std::thread;

use millpond::{CloseReason, Conn, ConnId, Error, IoError};

use crate::harness::{FOREVER, KIB, MIB, Setup, framed, millis, scaled};
use crate::obedient::{Obedient, assert_downloads, filler};

every_setup! {
    a_late_reply_never_reaches_the_slots_next_client,
    a_slow_reader_gets_the_last_write_before_a_close,
    a_reply_survives_a_close_with_unread_input,
    a_half_closed_peer_gets_all_its_replies,
    a_close_sends_its_end_while_a_receive_is_pending,
    closing_a_dead_peer_blocks_nobody_and_frees_its_slot,
    a_peer_that_never_closes_is_dropped_after_the_linger,
    an_abort_is_a_reset,
    a_peers_reset_frees_its_slot,
    a_reset_is_noticed_at_any_point_of_a_send,
}

fn a_late_reply_never_reaches_the_slots_next_client(setup: Setup) {
    let first = Mutex::new(None::<ConnId>);
    let reply_to_first = move |conn: &mut Conn, _: &[u8]| {
        let first = *first.lock().unwrap().get_or_insert(conn.id());
        let result = conn.send_to(first, b"for the first client");
        conn.send_fmt(format_args!("{result:?}"))
    };
    let server = setup.serve(setup.builder().max_connections(1), reply_to_first);
    let (mut client, stale) = server.connect_with_id();
    assert_eq!(client.ask(b""), b"for the first client");
    assert_eq!(client.recv(), b"Ok(())");
    drop(client);

    let (mut client, fresh) = server.connect_with_id();
    assert_eq!(fresh.slot(), stale.slot());
    assert_eq!(server.handle.send(stale, b"late"), Err(Error::Closed));
    assert_eq!(server.handle.disconnect(stale), Err(Error::Closed));
    assert_eq!(client.ask(b""), b"Err(Closed)");
    client.half_close();
    client.assert_eof();
}

fn a_slow_reader_gets_the_last_write_before_a_close(setup: Setup) {
    let server = setup.serve(setup.builder(), Obedient);
    let mut client = server.connect_narrow();
    client.send(b"download");
    assert_downloads(&mut client, |number| thread::sleep(millis(u64::from(number % 4 == 0))));
    drop(client);
    assert_eq!(server.closes(1), [CloseReason::Closed]);
}

fn a_reply_survives_a_close_with_unread_input(setup: Setup) {
    let server = setup.serve(setup.builder().linger(FOREVER), Obedient);
    let mut client = server.connect_narrow();
    client.send(b"large, then close");
    // More than the kernel's buffers hold, so the server has to go on reading.
    (0..16).for_each(|_| client.send(filler(0, MIB)));
    let mut uploader = client.clone();
    thread::scope(|scope| {
        scope.spawn(move || (0..256).for_each(|_| uploader.send(filler(0, 16 * KIB))));
        assert!(client.recv() == filler(0, MIB));
        client.assert_eof();
    });
    drop(client);
    assert_eq!(server.closes(1), [CloseReason::Closed]);
}

fn a_half_closed_peer_gets_all_its_replies(setup: Setup) {
    let server = setup.serve(setup.builder(), Obedient);
    let mut client = server.connect_narrow();
    client.write_all(&framed(b"large").repeat(4)).unwrap();
    client.half_close();
    (0..4).for_each(|_| assert!(client.recv() == filler(0, MIB)));
    client.assert_eof();
    assert_eq!(server.closes(1), [CloseReason::Eof]);
}

fn a_close_sends_its_end_while_a_receive_is_pending(setup: Setup) {
    let server = setup.serve(setup.builder().linger(FOREVER), Obedient);
    let (mut client, id) = server.connect_with_id();
    client.assert_echoes(b"a receive follows this");
    server.handle.disconnect(id).unwrap();
    client.assert_eof();
}

fn closing_a_dead_peer_blocks_nobody_and_frees_its_slot(setup: Setup) {
    let builder = setup.builder().max_connections(2).write_timeout(millis(200));
    let server = setup.serve(builder, Obedient);
    let (mut bystander, mut dead) = (server.connect(), server.connect_narrow());
    dead.send(b"large, then close");
    while server.closes(0).is_empty() {
        bystander.assert_echoes(b"still here");
        thread::sleep(millis(5));
    }
    assert_eq!(server.closes(1), [CloseReason::StalledWrite]);
    server.connect().assert_echoes(b"the slot is free");
    dead.assert_reset();
}

fn a_peer_that_never_closes_is_dropped_after_the_linger(setup: Setup) {
    let server = setup.serve(setup.builder().linger(millis(50)), Obedient);
    let mut client = server.connect();
    client.send(b"close");
    assert_eq!(server.closes(1), [CloseReason::Closed]);
    client.assert_eof();
}

fn an_abort_is_a_reset(setup: Setup) {
    let server = setup.serve(setup.builder(), Obedient);
    let mut client = server.connect();
    client.write_all(&[framed(b"chunk"), framed(b"abort")].concat()).unwrap();
    client.assert_reset();
    assert_eq!(server.closes(1), [CloseReason::Aborted]);
}

fn a_peers_reset_frees_its_slot(setup: Setup) {
    let server = setup.serve(setup.builder().max_connections(1).write_timeout(FOREVER), Obedient);
    // With a receive pending, and then with a send that is blocked.
    for (number, request) in [b"hello".as_slice(), b"download"].into_iter().enumerate() {
        let mut client = server.connect_narrow();
        client.ask(request);
        client.reset();
        assert_eq!(server.closes(number + 1)[number], CloseReason::Io(IoError::Reset));
    }
    server.connect().assert_echoes(b"the slot is free");
}

fn a_reset_is_noticed_at_any_point_of_a_send(setup: Setup) {
    let server = setup.serve(setup.builder().write_timeout(FOREVER), Obedient);
    // The point that matters, as a blocked send goes on, is rarely hit. Wine can lose a reset there.
    for round in 0..scaled(24, 400) {
        let mut client = server.connect_narrow();
        client.ask(b"download");
        (0..round % 8).for_each(|_| drop(client.recv()));
        client.reset();
        assert_eq!(server.closes(round + 1)[round], CloseReason::Io(IoError::Reset));
    }
}
