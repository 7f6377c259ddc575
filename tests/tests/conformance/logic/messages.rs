//! Typed messages reach a connection's handler, in order, wherever its session is.

use std::sync::mpsc;

use millpond::{Builder, CloseReason, Conn, ConnId, Error, Handle, Handler};

use super::gate::Gate;
use super::{Outcome, assert_sequence, number_of, numbered, pipeline};
use crate::harness::{Client, PATIENCE, Setup, TestServer, millis};

every_setup! {
    paused_handler_answers_from_messages_after_the_peers_eof,
    paused_worker_answers_from_messages_after_the_peers_eof,
    close_waits_for_the_messages_posted_before_it,
    messages_for_a_blocked_connection_hold_up_no_frames,
    worker_that_posts_to_itself_is_refused_and_not_deadlocked,
    posts_beyond_the_limit_wait_and_keep_their_order,
}

/// Sends each message to the client as a frame, and resumes it.
struct Courier<F>(F);

impl<F: Fn(&mut Conn, &[u8]) -> Outcome> Handler<u64> for Courier<F> {
    type Session = ();

    fn frame(&self, conn: &mut Conn, (): &mut (), frame: &[u8]) -> Outcome {
        self.0(conn, frame)
    }

    fn message(&self, conn: &mut Conn, (): &mut (), number: u64) -> Outcome {
        conn.resume();
        conn.send(&numbered(number, 8))
    }
}

fn answer_later(setup: Setup, builder: millpond::Builder) {
    let (requests, runtime) = mpsc::channel();
    let hand_over = move |conn: &mut Conn, frame: &[u8]| {
        conn.pause();
        requests.send((conn.id(), number_of(frame))).or(Err("the runtime is gone".into()))
    };
    let server = setup.serve(builder.messages(), Courier(hand_over));
    let mut client = server.connect();
    pipeline(&mut client, (0..50).map(|number| numbered(number, 8)));
    client.half_close();
    for expected in 0..50 {
        let (conn, number) = runtime.recv_timeout(PATIENCE).unwrap();
        assert_eq!(number, expected);
        if number % 49 == 0 {
            assert!(runtime.recv_timeout(millis(50)).is_err(), "a frame ran during the pause");
        }
        server.handle.post(conn, number).unwrap();
    }
    assert_sequence(&mut client, 50, 8);
    client.assert_eof();
    assert_eq!(server.closes(1), [CloseReason::Eof]);
}

fn paused_handler_answers_from_messages_after_the_peers_eof(setup: Setup) {
    answer_later(setup, setup.builder());
}

fn paused_worker_answers_from_messages_after_the_peers_eof(setup: Setup) {
    answer_later(setup, setup.builder().workers(2));
}

/// With this memory, each I/O thread can hold 4,096 messages.
fn few_messages(setup: Setup) -> Builder<u64> {
    setup.builder().max_frame(1024).memory(setup.io_threads * (8 << 20)).workers(1).messages()
}

/// A server, and a client whose job waits at the gate.
fn blocked_on_a_worker(setup: Setup, gate: &Gate) -> (TestServer<u64>, Client, ConnId) {
    let server = setup.serve(few_messages(setup), Courier(gate.echo()));
    let (mut client, conn) = server.connect_with_id();
    client.send(b"job");
    gate.await_arrivals(1);
    (server, client, conn)
}

/// Posts until there is no room, and says how many were taken.
fn fill(handle: &Handle<u64>, conn: ConnId) -> u64 {
    let (error, back) =
        (0..100_000).find_map(|number| handle.try_post(conn, number).err()).unwrap();
    assert_eq!(error, Error::Full);
    back
}

fn close_waits_for_the_messages_posted_before_it(setup: Setup) {
    let gate = Gate::default();
    let (server, mut client, conn) = blocked_on_a_worker(setup, &gate);
    (0..3).for_each(|number| server.handle.post(conn, number).unwrap());
    server.handle.disconnect(conn).unwrap();
    client.assert_silent_for(millis(50));
    gate.open();
    assert_eq!(client.recv(), b"job");
    assert_sequence(&mut client, 3, 8);
    client.assert_eof();
}

fn messages_for_a_blocked_connection_hold_up_no_frames(setup: Setup) {
    let gate = Gate::default();
    let (server, mut client, conn) = blocked_on_a_worker(setup, &gate);
    let posted = fill(&server.handle, conn);
    for (mut other, id) in (0..3).map(|_| server.connect_with_id()).collect::<Vec<_>>() {
        assert_eq!(server.handle.try_post(conn, posted), Err((Error::Full, posted)));
        server.handle.send(id, b"through").unwrap();
        assert_eq!(other.recv(), b"through");
    }
    gate.open();
    server.handle.post(conn, posted).unwrap();
    assert_eq!(client.recv(), b"job");
    assert_sequence(&mut client, posted + 1, 8);
}

fn worker_that_posts_to_itself_is_refused_and_not_deadlocked(setup: Setup) {
    let server = setup.bind(few_messages(setup));
    let handle = server.handle();
    let flood = move |conn: &mut Conn, _: &[u8]| {
        let posted = (0..).find(|&number| handle.post(conn.id(), number) == Err(Error::Full));
        conn.send(&numbered(posted.unwrap(), 8))
    };
    let server = setup.spawn(server, Courier(flood));
    let mut client = server.connect();
    assert_eq!(number_of(&client.ask(b"go")), 4096);
    assert_sequence(&mut client, 4096, 8);
}

fn posts_beyond_the_limit_wait_and_keep_their_order(setup: Setup) {
    let ignore = |_: &mut Conn, _: &[u8]| Ok(());
    let server = setup.serve(setup.builder().workers(2).messages(), Courier(ignore));
    let clients: Vec<_> = (0..4).map(|_| server.connect_with_id()).collect();
    std::thread::scope(|scope| {
        for (mut client, conn) in clients {
            let (handle, mut writer) = (&server.handle, client.clone());
            scope.spawn(move || assert_sequence(&mut client, 3000, 8));
            scope.spawn(move || {
                for number in 0..3000 {
                    handle.post(conn, number).unwrap();
                    if number % 50 == 0 {
                        writer.send(b"takes the session to a worker");
                    }
                }
            });
        }
    });
}
