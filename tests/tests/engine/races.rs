//! Rare orders of events, played to an engine by hand.

use std::cell::Cell;

use millpond::{Conn, ConnId, Error, Handler, HeapStorage, Instant, Lines, Opened};
use millpond_core::cluster::Command;
use millpond_core::engine::Blocks;
use millpond_core::io::{Done, Op, Port};
use millpond_core::{Capacity, Config, Engine};
use millpond_tests::sim::Board;

use crate::{echo, ms};

/// One job, and the fewest pages that work.
const ONE_JOB: Capacity = {
    let roomy = Capacity { jobs: 1, outbox: true, ..Capacity::minimal(2, 8, 10) };
    Capacity { pages: Blocks { count: roomy.min_pages(), ..roomy.pages }, ..roomy }
};

/// Runs a turn, and returns the operations that it starts.
fn turn<'m, H: Handler>(engine: &mut Engine<'m, H>) -> Vec<Op<'m>> {
    engine.advance(Instant::ZERO);
    std::iter::from_fn(|| engine.poll_op()).collect()
}

fn fill<'m, H: Handler>(engine: &mut Engine<'m, H>, recv: Op<'m>, bytes: &[u8]) {
    let Op::Recv { conn, seq, into } = recv else { panic!("{recv:?} is not a receive") };
    let mut block = into.or_else(|| engine.take_block()).unwrap();
    block[..bytes.len()].copy_from_slice(bytes);
    engine.complete(Done::Recv { conn, seq, block: Some(block), result: Ok(bytes.len()) });
}

/// Opens a connection, whose first bytes are these.
fn open_with<H: Handler>(engine: &mut Engine<H>, bytes: &[u8]) -> ConnId {
    let conn = engine.open(&Opened::default()).unwrap();
    let recv = turn(engine).into_iter().find(|op| op.conn() == conn).unwrap();
    fill(engine, recv, bytes);
    conn
}

#[test]
fn a_message_that_was_refused_calls_for_a_turn_once_it_would_be_taken() {
    let (board, mut storage) = (Board::new(1), HeapStorage::new(ONE_JOB).unwrap());
    let config = Config { cluster: Some((0, &board)), ..Config::new(&Lines::LF) };
    let mut engine = Engine::new(&echo, config, storage.lend());
    let conn = open_with(&mut engine, b"a\n");
    let mut job = engine.poll_job().unwrap();
    turn(&mut engine);
    assert_eq!(engine.post(conn, ()), Err(()));
    turn(&mut engine);
    assert_eq!(engine.next_deadline(), None);

    job.run(&echo, &mut [0; ONE_JOB.scratch_len()], || false);
    engine.finish_job(job);
    while engine.poll_op().is_some() {}
    assert_eq!(engine.next_deadline(), Some(Instant::ZERO));
    assert_eq!(engine.post(conn, ()), Ok(()));
}

#[test]
fn a_stop_closes_a_connection_whose_job_had_to_wait_for_memory() {
    let (board, mut storage) = (Board::new(1), HeapStorage::new(ONE_JOB).unwrap());
    let config = Config { cluster: Some((0, &board)), ..Config::new(&Lines::LF) };
    let mut engine = Engine::new(&echo, config, storage.lend());
    let conn = open_with(&mut engine, b"a\n");
    let mut job = engine.poll_job().unwrap();
    while engine.deliver(Command::Send { to: conn, payload: b"b" }).is_ok() {}
    job.run(&echo, &mut [0; ONE_JOB.scratch_len()], || false);
    engine.finish_job(job);
    assert_eq!(engine.stats().counters.memory_waits, 1);
    engine.shut_down(ms(10_000));
    assert!(matches!(turn(&mut engine)[..], [Op::Send(_), Op::Recv { .. }]));

    let queued = engine.output(conn).map(<[u8]>::len).sum();
    engine.complete(Done::Send { conn, result: Ok(queued) });
    assert!(matches!(turn(&mut engine)[..], [Op::Send(_)]));
    engine.complete(Done::Send { conn, result: Ok(2) });
    assert!(turn(&mut engine).is_empty(), "it closed before the engines had settled");
    assert_eq!(Command::from_bytes(engine.outbox()), Some((Command::Settled, Command::HEADER)));
    engine.deliver(Command::Settled).unwrap();
    assert!(matches!(turn(&mut engine)[..], [Op::ShutdownWrite(_)]));
}

#[test]
fn a_stop_finishes_frames_that_are_in_several_blocks() {
    /// Counts frames, and pauses after the second until a message comes.
    struct Counter(Cell<usize>);

    impl Handler for Counter {
        type Session = ();

        fn frame(&self, conn: &mut Conn, (): &mut (), _: &[u8]) -> Result<(), Error> {
            if self.0.replace(self.0.get() + 1) == 1 {
                conn.pause();
            }
            Ok(())
        }

        fn message(&self, conn: &mut Conn, (): &mut (), (): ()) -> Result<(), Error> {
            conn.resume();
            Ok(())
        }
    }

    let capacity =
        Capacity { receive: Blocks { size: 8, count: 8 }, ..Capacity::minimal(1, 8, 10) };
    let (counter, mut storage) = (Counter(Cell::new(0)), HeapStorage::new(capacity).unwrap());
    let config = Config { receive_depth: 2, ..Config::new(&Lines::LF) };
    let mut engine = Engine::new(&counter, config, storage.lend());
    let conn = open_with(&mut engine, b"1234567\n");
    for recv in turn(&mut engine) {
        fill(&mut engine, recv, b"a\nb\nc\nd\n");
    }
    engine.shut_down(ms(10_000));
    for recv in turn(&mut engine) {
        fill(&mut engine, recv, b"");
    }
    engine.post(conn, ()).unwrap();
    turn(&mut engine);
    assert_eq!(counter.0.get(), 9);
}

#[test]
fn a_command_that_was_refused_calls_for_a_turn_once_its_addressee_closes() {
    let mut storage = HeapStorage::new(Capacity { jobs: 0, ..ONE_JOB }).unwrap();
    let mut engine = Engine::new(&echo, Config::new(&Lines::LF), storage.lend());
    let [hog, leaver] = [(); 2].map(|()| engine.open(&Opened::default()).unwrap());
    while engine.deliver(Command::Send { to: hog, payload: b"1234567" }).is_ok() {}
    let command = Command::Send { to: leaver, payload: b"late" };
    assert_eq!(engine.deliver(command), Err(Error::Full));
    let recv = turn(&mut engine).into_iter().find(|op| op.conn() == leaver).unwrap();
    fill(&mut engine, recv, b"");
    while engine.poll_op().is_some() {}
    assert_eq!(engine.next_deadline(), Some(Instant::ZERO));
    assert_eq!(engine.deliver(command), Ok(()));
}
