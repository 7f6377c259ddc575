//! Clients that send slowly, read slowly or are paused, beside one that does not.

use millpond::{Server, testing};
use millpond_tests::overload::{Pausing, line, lines};

use super::paced::{Reader, STEPS_PER_SECOND, Sender, run_until};
use super::{
    LINE_MIB, MIB, assert_echoed_at_once, assert_no_memory_wait_and_peak_under, assert_open,
};
use crate::{KIB, echo};

#[test]
fn uploads_that_pause_briefly_are_not_reset() {
    const PAUSE: usize = STEPS_PER_SECOND * 7 / 10;
    testing::run(Server::builder(), &echo, |server| {
        let mut senders: Vec<_> =
            (0..60).map(|client| Sender::connect(server, line(client, 300 * KIB))).collect();
        run_until(server, 4, |server, step| {
            for (client, sender) in senders.iter_mut().enumerate() {
                if !(client..client + PAUSE).contains(&step) {
                    sender.send(server, 100_000 / STEPS_PER_SECOND);
                }
            }
            senders.iter().all(Sender::is_finished)
        });
        assert_open(server, senders.iter().map(|sender| sender.conn));
        senders.iter().for_each(|sender| sender.assert_echoed(server));
        assert_no_memory_wait_and_peak_under(server, LINE_MIB);
    });
}

#[test]
fn a_large_frame_is_answered_while_slow_uploads_are_unfinished() {
    testing::run(Server::builder(), &echo, |server| {
        let other = server.connect();
        let mut senders: Vec<_> =
            (0..34).map(|client| Sender::connect(server, line(client, MIB))).collect();
        run_until(server, 90, |server, step| {
            senders.iter_mut().for_each(|sender| sender.send(server, 12_000 / STEPS_PER_SECOND));
            if step % (5 * STEPS_PER_SECOND) == 0 {
                assert_echoed_at_once(server, other, &line(step, 200 * KIB));
            }
            senders.iter().all(Sender::is_finished)
        });
        assert_open(server, senders.iter().map(|sender| sender.conn));
        senders.iter().for_each(|sender| sender.assert_echoed(server));
        assert_no_memory_wait_and_peak_under(server, LINE_MIB);
    });
}

/// These echoes add up to more than three quarters of the budget, so a reader may have to wait.
#[test]
fn pings_are_answered_beside_slow_readers_and_none_is_reset() {
    testing::run(Server::builder(), &echo, |server| {
        let (pinger, mut readers) = (server.connect(), Vec::new());
        for client in 0..200 {
            let (conn, line) = (server.connect(), line(client, MIB));
            let window = [Reader::SMOOTH, Reader::STEPPED][client % 2];
            readers.push(Reader::new(server, conn, line.clone(), 20_000, window));
            server.feed(conn, &line);
        }
        // One echo takes 53 s.
        run_until(server, 120, |server, step| {
            assert_echoed_at_once(server, pinger, &line(step, 63));
            readers.iter_mut().for_each(|reader| reader.step(server));
            assert_open(server, readers.iter().map(|reader| reader.conn));
            readers.iter().all(Reader::is_finished)
        });
    });
}

#[test]
fn a_lone_reader_on_a_slow_link_gets_all_of_its_echo() {
    read_alone(Reader::SMOOTH);
}

#[test]
fn a_lone_reader_that_acknowledges_in_large_steps_gets_all_of_its_echo() {
    read_alone(Reader::STEPPED);
}

fn read_alone(window: usize) {
    testing::run(Server::builder(), &echo, |server| {
        let (conn, line) = (server.connect(), line(0, MIB));
        let mut reader = Reader::new(server, conn, line.clone(), 2000, window);
        server.feed(conn, &line);
        run_until(server, 600, |server, step| {
            reader.step(server);
            assert_eq!(server.close_reason(conn), None, "after {} s", step / STEPS_PER_SECOND);
            reader.is_finished()
        });
        assert_no_memory_wait_and_peak_under(server, LINE_MIB);
    });
}

#[test]
fn a_large_frame_is_answered_while_paused_clients_have_input_waiting() {
    testing::run(Server::builder(), &Pausing, |server| {
        let paused: Vec<_> =
            (0..500).map(|client| (server.connect(), lines(client, 30, 1000))).collect();
        for (conn, pipelined) in &paused {
            server.feed(*conn, &[b"pause\n", &pipelined[..]].concat());
        }
        let other = server.connect();
        assert_echoed_at_once(server, other, &line(0, 40_000));
        for (conn, pipelined) in paused {
            assert_eq!(server.output(conn), b"pause\n");
            server.post(conn, ()).unwrap();
            assert!(server.output(conn) == pipelined, "pipelined lines were lost");
        }
        assert_no_memory_wait_and_peak_under(server, LINE_MIB);
    });
}
