//! Peers that stall are closed, and peers that are slow or held up are not.

use std::io::Write;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use millpond::{CloseReason, handler_fn};

use crate::harness::{FOREVER, KIB, MIB, Setup, eventually, framed, millis, scaled};
use crate::obedient::{Obedient, assert_downloads, filler};

every_setup! {
    a_byte_now_and_then_does_not_keep_a_frame_open,
    a_quiet_client_is_closed_only_if_there_is_an_idle_timeout,
    a_slow_but_steady_reader_is_not_closed,
    a_slow_but_steady_sender_is_not_closed,
    a_pause_longer_than_every_deadline_closes_nothing,
    bytes_that_arrive_in_a_slow_turn_are_in_time,
    a_stalled_holder_gives_way_to_a_client_that_needs_its_memory,
}

fn a_byte_now_and_then_does_not_keep_a_frame_open(setup: Setup) {
    let server = setup.serve(setup.builder().frame_timeout(millis(150)), Obedient);
    let (mut client, start) = (server.connect(), Instant::now());
    client.write_all(&framed(filler(0, MIB))[..10]).unwrap();
    eventually("the server resets it", || {
        thread::sleep(millis(20));
        client.write_all(b".").is_err()
    });
    assert!(start.elapsed() >= millis(150));
    assert_eq!(server.closes(1), [CloseReason::StalledFrame]);
}

fn a_quiet_client_is_closed_only_if_there_is_an_idle_timeout(setup: Setup) {
    let others = || setup.builder().frame_timeout(millis(20)).write_timeout(millis(20));
    let patient = setup.serve(others(), Obedient);
    let strict = setup.serve(others().idle_timeout(millis(200)), Obedient);
    let start = Instant::now();
    let (mut kept, mut closed) = (patient.connect(), strict.connect());
    closed.assert_eof();
    assert!(start.elapsed() >= millis(200));
    drop(closed);
    assert_eq!(strict.closes(1), [CloseReason::Idle]);
    kept.assert_echoes(b"still here");
}

/// It reads so slowly that no send finishes within the timeout. Only the kernel sees it progress.
fn a_slow_but_steady_reader_is_not_closed(setup: Setup) {
    // Wine cannot say what was acknowledged, so there progress comes in larger steps.
    let patience = scaled(1, 3);
    let builder = setup.builder().write_timeout(millis(1000 * patience as u64));
    let server = setup.serve(builder, Obedient);
    let mut client = server.connect_narrow();
    client.send(b"download");
    assert_downloads(&mut client, |number| {
        thread::sleep(millis(if number < 8 * patience { 200 } else { 0 }))
    });
    drop(client);
    assert_eq!(server.closes(1), [CloseReason::Closed]);
}

fn a_slow_but_steady_sender_is_not_closed(setup: Setup) {
    let server = setup.serve(setup.builder().frame_timeout(millis(600)), Obedient);
    let (mut client, wire) = (server.connect(), framed(filler(0, 128 * KIB)));
    for part in wire.chunks(4 * KIB) {
        client.write_all(part).unwrap();
        thread::sleep(millis(25));
    }
    client.assert_reads(&wire);
}

fn a_pause_longer_than_every_deadline_closes_nothing(setup: Setup) {
    let short = millis(50);
    let builder = setup.builder().frame_timeout(short).write_timeout(short).linger(short);
    let server = setup.serve(builder.idle_timeout(millis(500)), Obedient);
    let (mut client, wire) = (server.connect(), framed(b"begun before the pause"));
    client.write_all(&[&framed(b"pause"), &wire[..9]].concat()).unwrap();
    client.assert_silent_for(millis(700));
    client.write_all(&wire[9..]).unwrap();
    server.handle.post(server.opens(1)[0], ()).unwrap();
    client.assert_reads(&wire);
}

/// Hooks hold the thread past a deadline. By the verdict a receive may have taken the peer's bytes
/// from its socket: one that was reaped in that turn, or one that ended during the reaping.
fn bytes_that_arrive_in_a_slow_turn_are_in_time(setup: Setup) {
    const TIMEOUT: Duration = Duration::from_secs(1);
    let gate = Arc::new(Barrier::new(2));
    let hooks_gate = Arc::clone(&gate);
    let holding = handler_fn(move |conn, frame| {
        if frame == b"hold" {
            hooks_gate.wait();
            hooks_gate.wait();
        }
        conn.send(frame)
    });
    let server = setup.serve(setup.builder().io_threads(1).frame_timeout(TIMEOUT), holding);
    let [mut early, mut late, mut first, mut second] = [(); 4].map(|()| server.connect());
    let wire = framed(filler(0, 40 * KIB));
    let (start, rest) = wire.split_at(39 * KIB);
    early.write_all(start).unwrap();
    late.write_all(start).unwrap();
    let begun = 2 * start.len() as u64;
    eventually("both frames are begun", || server.handle.metrics().received_bytes == begun);

    first.send(b"hold");
    gate.wait();
    early.write_all(rest).unwrap();
    second.send(b"hold");
    thread::sleep(TIMEOUT + millis(100));
    gate.wait();

    gate.wait();
    let sent = late.write_all(rest);
    thread::sleep(millis(100));
    gate.wait();

    early.assert_reads(&wire);
    sent.unwrap();
    late.assert_reads(&wire);
    assert_eq!(server.closes(0), []);
}

fn a_stalled_holder_gives_way_to_a_client_that_needs_its_memory(setup: Setup) {
    // Each thread has one ring that holds a largest frame, and a client that sits on it.
    let builder = setup.builder().memory(7 * MIB * setup.io_threads).frame_timeout(FOREVER);
    let server = setup.serve(builder, Obedient);
    let holders: Vec<_> = (0..setup.io_threads).map(|_| server.connect_with_id()).collect();
    for (holder, _) in &holders {
        holder.clone().write_all(&framed(filler(0, MIB))[..MIB]).unwrap();
    }
    let held = (holders.len() * MIB) as u64;
    eventually("the rings are taken", || server.handle.metrics().received_bytes == held);

    let mut client = server.connect();
    client.assert_echoes(filler(1, MIB));
    assert_eq!(server.closes(1), [CloseReason::Evicted]);
}
