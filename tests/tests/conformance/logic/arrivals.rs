//! Input that a driver has taken before the engine asks for it, or that comes with its own end.

use std::io::Write;

use millpond::{CloseReason, Conn, IoError};

use super::gate::Gate;
use crate::harness::{Client, KIB, MIB, Setup, eventually, framed, millis, noise};
use crate::obedient::Obedient;

every_driver! {
    reset_behind_a_new_clients_only_frame_is_noticed,
    reset_behind_a_frame_that_gets_no_reply_is_noticed,
    pieces_that_arrive_during_a_pause_keep_their_order,
    pieces_that_arrive_during_pauses_leave_receive_blocks_for_others,
    input_behind_an_abort_never_reaches_the_next_client,
    large_frame_after_small_ones_arrives_whole,
}

fn settle_in(client: &mut Client) {
    (0..20).for_each(|round| client.assert_echoes(&[round]));
}

fn reset_behind_a_new_clients_only_frame_is_noticed(setup: Setup) {
    let server = setup.bind(setup.builder());
    let mut client = Client::connect(setup, server.local_addr().unwrap());
    client.send(b"a reading");
    client.reset();
    let server = setup.spawn(server, |_: &mut Conn, _: &[u8]| Ok(()));
    // Some systems drop such a client from the backlog. One that comes later shows that it is past.
    let mut later = server.connect();
    later.half_close();
    later.assert_eof();
    eventually("no connection is left", || server.handle.connection_count() == 0);
}

fn reset_behind_a_frame_that_gets_no_reply_is_noticed(setup: Setup) {
    let gate = Gate::default();
    let hook = gate.clone();
    let server = setup.serve(setup.builder(), move |conn: &mut Conn, frame: &[u8]| {
        if frame == b"hold" {
            hook.pass();
        }
        if frame.len() == 1 { conn.send(frame) } else { Ok(()) }
    });
    let mut client = server.connect();
    settle_in(&mut client);
    client.send(b"hold");
    gate.await_arrivals(1);
    client.send(b"a reading");
    client.reset();
    gate.open();
    assert_eq!(server.closes(1), [CloseReason::Io(IoError::Reset)]);
}

fn pieces_that_arrive_during_a_pause_keep_their_order(setup: Setup) {
    let server = setup.serve(setup.builder(), Obedient);
    let (mut client, id) = server.connect_with_id();
    for round in 1..=20 {
        settle_in(&mut client);
        let wire: Vec<_> = (0..200).flat_map(|nth| framed(&noise(nth, 40))).collect();
        client.send(b"pause");
        wire.chunks(97).for_each(|piece| client.write_all(piece).unwrap());
        eventually("it pauses", || server.handle.metrics().pauses == round);
        client.assert_silent_for(millis(2));
        server.handle.post(id, ()).unwrap();
        client.assert_reads(&wire);
    }
}

fn pieces_that_arrive_during_pauses_leave_receive_blocks_for_others(setup: Setup) {
    let server = setup.serve(setup.builder().memory(32 * MIB).max_frame(KIB), Obedient);
    let mut clients: Vec<_> = (0..200).map(|_| server.connect_with_id()).collect();
    clients.iter_mut().for_each(|(client, _)| client.send(b"pause"));
    eventually("all are paused", || server.handle.metrics().pauses == 200);
    clients.iter_mut().for_each(|(client, _)| client.send(b"a piece"));
    settle_in(&mut server.connect());
    let blocks = server.handle.metrics().receive;
    assert!(blocks.peak < blocks.capacity, "the paused clients took them all: {blocks:?}");
    for (client, id) in &mut clients {
        server.handle.post(*id, ()).unwrap();
        assert_eq!(client.recv(), b"a piece");
    }
}

fn input_behind_an_abort_never_reaches_the_next_client(setup: Setup) {
    let server = setup.serve(setup.builder().max_connections(1), Obedient);
    for _ in 0..200 {
        let mut client = server.connect();
        settle_in(&mut client);
        client.send(b"abort");
        // These fail once the reset has come.
        (0..8).for_each(|_| _ = client.write_all(&framed(b"stale")));
    }
    server.closes(200);
    // Half of them are in stock with the kernel.
    let blocks = server.handle.metrics().receive;
    assert!(blocks.peak < blocks.capacity * 2 / 3, "receive blocks were lost: {blocks:?}");
}

fn large_frame_after_small_ones_arrives_whole(setup: Setup) {
    let server = setup.serve(setup.builder(), Obedient);
    let mut client = server.connect();
    for size in [20 * KIB, 150 * KIB, 700 * KIB] {
        settle_in(&mut client);
        let wire = [framed(&noise(size as u64, size)), framed(b"the next")].concat();
        // Each piece is read before the next comes, so the connection never looks like a flood.
        let before = server.handle.metrics().received_bytes;
        for (nth, piece) in wire.chunks(9 * KIB).enumerate() {
            let sent = before + (nth * 9 * KIB) as u64;
            eventually("a piece is read", || server.handle.metrics().received_bytes >= sent);
            client.write_all(piece).unwrap();
        }
        client.assert_reads(&wire);
    }
}
