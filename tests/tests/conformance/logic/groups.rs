//! A broadcast reaches every member in order, or the member is closed with a reason.

use std::io::Write;
use std::thread;

use millpond::{Builder, CloseReason, Conn, Error, Lines};

use super::{InGroup, Outcome, assert_sequence, number_of, numbered, pipeline};
use crate::harness::{Client, KIB, PATIENCE, Setup, TestServer, eventually, millis, scaled};

every_setup! {
    members_get_each_senders_broadcasts_in_order,
    members_get_each_workers_broadcasts_in_order,
    broadcast_can_leave_one_member_out,
    group_of_one_finds_a_device_by_its_id,
    each_member_gets_a_broadcast_in_its_own_framing,
    member_whose_framing_cannot_carry_it_is_never_skipped_silently,
    fast_sender_drops_nobody,
    fast_sender_on_a_worker_drops_nobody,
    lagging_member_is_closed_and_the_rest_get_everything,
    refused_broadcast_reaches_nobody,
    broadcast_just_before_a_stop_reaches_every_thread,
    handler_sees_how_many_bytes_are_queued,
}

every_driver! {
    nobody_lags_while_all_are_behind,
}

const LARGE: usize = 32 * KIB;
/// Of [`LARGE`] frames, which is more than the sockets and the mail between threads can hold.
const FLOOD: u64 = scaled(500, 160) as u64;

fn to_all(conn: &mut Conn, frame: &[u8]) -> Outcome {
    conn.broadcast(1, frame)
}

fn to_others(conn: &mut Conn, frame: &[u8]) -> Outcome {
    let sender = conn.id();
    conn.broadcast_except(1, sender, frame)
}

fn members<const N: usize>(server: &TestServer) -> [Client; N] {
    let clients = std::array::from_fn(|_| server.connect_with_id().0);
    eventually("all join", || server.handle.group_len(1) == N);
    clients
}

fn flood(mut sender: Client) {
    (0..FLOOD).for_each(|number| sender.send(&numbered(number, LARGE)));
}

fn all_talk_at_once(setup: Setup, builder: Builder) {
    const EACH: u64 = scaled(400, 40) as u64;
    // A frame's length names its sender.
    const LENS: [usize; 5] = [8, 9, 100, 700, 3000];
    let server = setup.serve(builder, InGroup(to_all));
    thread::scope(|scope| {
        for (mut client, len) in members::<5>(&server).into_iter().zip(LENS) {
            let mut writer = client.clone();
            scope.spawn(move || pipeline(&mut writer, (0..EACH).map(|n| numbered(n, len))));
            scope.spawn(move || {
                let mut next = [0; 5];
                while next != [EACH; 5] {
                    let frame = client.recv();
                    let next = &mut next[LENS.binary_search(&frame.len()).unwrap()];
                    assert!(frame == numbered(*next, frame.len()), "frame {next} differs");
                    *next += 1;
                }
            });
        }
    });
}

fn members_get_each_senders_broadcasts_in_order(setup: Setup) {
    all_talk_at_once(setup, setup.builder());
}

fn members_get_each_workers_broadcasts_in_order(setup: Setup) {
    all_talk_at_once(setup, setup.builder().workers(3));
}

fn broadcast_can_leave_one_member_out(setup: Setup) {
    let server = setup.serve(setup.builder(), InGroup(to_others));
    let mut clients = members::<4>(&server);
    for sender in 0..4 {
        clients[sender].send(&[sender as u8]);
        for other in (0..4).filter(|&other| other != sender) {
            assert_eq!(clients[other].recv(), [sender as u8]);
        }
    }
    clients[3].assert_silent_for(millis(20));
}

fn group_of_one_finds_a_device_by_its_id(setup: Setup) {
    let server = setup.serve(setup.builder(), |conn: &mut Conn, frame: &[u8]| {
        match frame[8..] {
            [b'+'] => conn.join(number_of(frame))?,
            _ => conn.leave(number_of(frame))?,
        }
        conn.send(frame)
    });
    let order = |id: u64, sign| [&id.to_be_bytes()[..], &[sign]].concat();
    let mut devices = [0, 1, 1 << 40, u64::MAX].map(|id| (id, server.connect()));
    for (id, device) in &mut devices {
        (0..2).for_each(|_| device.assert_echoes(&order(*id, b'+')));
    }
    for (id, device) in &mut devices {
        assert_eq!(server.handle.group_len(*id), 1);
        server.handle.broadcast(*id, &numbered(*id, 8)).unwrap();
        assert_eq!(number_of(&device.recv()), *id);
    }
    let [(left, mut device), (closed, gone), ..] = devices;
    device.assert_echoes(&order(left, b'-'));
    server.handle.broadcast(left, b"for nobody").unwrap();
    device.assert_silent_for(millis(20));
    drop(gone);
    eventually("closing leaves the group", || server.handle.group_len(closed) == 0);
}

/// A server with a member that speaks `U32_BE`, and then one that speaks lines.
fn two_framings(setup: Setup) -> (TestServer, Client, Client) {
    let lines = setup.listener("127.0.0.1:0").framing(Lines::LF);
    let builder = setup.builder().listen(setup.listener("127.0.0.1:0")).listen(lines);
    let server = builder.build().unwrap();
    let address = server.local_addrs().last().flatten().unwrap();
    let server = setup.spawn(server, InGroup(to_all));
    let (binary, text) = (server.connect_with_id().0, Client::connect(setup, address));
    eventually("both join", || server.handle.group_len(1) == 2);
    (server, binary, text)
}

fn each_member_gets_a_broadcast_in_its_own_framing(setup: Setup) {
    let (_server, mut binary, mut text) = two_framings(setup);
    binary.assert_echoes(b"first");
    text.assert_reads(b"first\n");
    text.write_all(b"second\n").unwrap();
    text.assert_reads(b"second\n");
    assert_eq!(binary.recv(), b"second");
}

fn member_whose_framing_cannot_carry_it_is_never_skipped_silently(setup: Setup) {
    let (server, mut binary, mut text) = two_framings(setup);
    server.handle.broadcast(1, b"two\nlines").unwrap();
    assert_eq!(binary.recv(), b"two\nlines");
    text.assert_reset();
    assert!(matches!(server.closes(1)[..], [CloseReason::Failed(Error::Unencodable(_))]));
}

fn outpace_the_readers(setup: Setup, builder: Builder) {
    let server = setup.serve(builder, InGroup(to_others));
    let [sender, quick, slow] = members(&server);
    thread::scope(|scope| {
        scope.spawn(|| flood(sender.clone()));
        scope.spawn(|| assert_sequence(&mut quick.clone(), FLOOD, LARGE));
        for number in 0..FLOOD {
            assert_eq!(number_of(&slow.clone().recv()), number);
            thread::sleep(millis(u64::from(number % 2 == 0)));
        }
    });
    assert_eq!(server.closes(0), []);
}

fn fast_sender_drops_nobody(setup: Setup) {
    outpace_the_readers(setup, setup.builder());
}

fn fast_sender_on_a_worker_drops_nobody(setup: Setup) {
    outpace_the_readers(setup, setup.builder().workers(2));
}

fn lagging_member_is_closed_and_the_rest_get_everything(setup: Setup) {
    let builder = setup.builder().lag_limit(FLOOD as usize * LARGE / 4);
    let server = setup.serve(builder.write_timeout(2 * PATIENCE), InGroup(to_others));
    let [sender, mut reader, mut deaf] = members(&server);
    thread::scope(|scope| {
        scope.spawn(|| flood(sender.clone()));
        assert_sequence(&mut reader, FLOOD, LARGE);
    });
    assert_eq!(server.closes(1), [CloseReason::Lagging]);
    deaf.assert_reset();
}

fn nobody_lags_while_all_are_behind(setup: Setup) {
    // One frame is more than the kernel holds, so that neither member can seem to have caught up.
    const HUGE: usize = 8 << 20;
    let server = setup.serve(setup.builder().max_frame(HUGE).memory(256 << 20), InGroup(to_all));
    let readers = members::<2>(&server);
    let handle = server.handle.clone();
    let sender = thread::spawn(move || {
        (0..4).try_for_each(|number| handle.broadcast(1, &numbered(number, HUGE)))
    });
    thread::sleep(millis(1600));
    assert!(!sender.is_finished());
    thread::scope(|scope| {
        for mut reader in readers {
            scope.spawn(move || assert_sequence(&mut reader, 4, HUGE));
        }
    });
    assert_eq!(sender.join().unwrap(), Ok(()));
}

fn refused_broadcast_reaches_nobody(setup: Setup) {
    let server = setup.serve(setup.builder(), InGroup(to_all));
    let readers = members::<3>(&server);
    let refused = |&number: &u64| server.handle.try_broadcast(1, &numbered(number, LARGE)).is_err();
    let accepted = (0..10 * FLOOD).find(refused).expect("there is no bound");
    thread::scope(|scope| {
        for mut reader in readers {
            scope.spawn(move || {
                assert_sequence(&mut reader, accepted, LARGE);
                assert_eq!(reader.recv(), b"end");
            });
        }
        server.handle.broadcast(1, b"end").unwrap();
    });
}

fn broadcast_just_before_a_stop_reaches_every_thread(setup: Setup) {
    let server = setup.bind(setup.builder().shutdown_grace(PATIENCE));
    let handle = server.handle();
    let last_word = move |conn: &mut Conn, frame: &[u8]| {
        conn.broadcast(1, frame)?;
        handle.stop();
        // The other threads hear of the stop well before this turn's mail.
        thread::sleep(millis(30));
        Ok(())
    };
    let server = setup.spawn(server, InGroup(last_word));
    let mut clients = members::<4>(&server);
    clients[0].send(b"bye");
    for mut client in clients {
        assert_eq!(client.recv(), b"bye");
        client.assert_eof();
    }
}

fn handler_sees_how_many_bytes_are_queued(setup: Setup) {
    let report = |conn: &mut Conn, frame: &[u8]| {
        conn.send(frame)?;
        conn.broadcast(1, frame)?;
        let queued = conn.queued() as u64;
        conn.send(&numbered(queued, 8))
    };
    let server = setup.serve(setup.builder(), InGroup(report));
    let mut client = server.connect();
    client.assert_echoes(&[0; 96]);
    assert_eq!(client.recv(), [0; 96]);
    assert_eq!(number_of(&client.recv()), 200);
}
