//! Who waits for memory, and who is closed to free it.

use std::cell::RefCell;

use millpond::testing::{self, TestServer};
use millpond::{Builder, CloseReason, Conn, ConnId, Error, Handler, Server, handler_fn};

use crate::{KIB, echo, line, ms};

const LARGEST: usize = 64 * KIB;

/// A server with memory for only a few largest frames.
fn tight() -> Builder {
    Server::builder().max_connections(32).max_frame(LARGEST).memory(KIB * KIB)
}

/// Connects clients 10 ms apart, which each `take` memory, until one is left waiting for it.
fn exhaust<H: Handler>(
    server: &mut TestServer<H>,
    take: impl Fn(&mut TestServer<H>, ConnId),
) -> (Vec<ConnId>, ConnId) {
    let mut holders = Vec::new();
    loop {
        let client = server.connect();
        take(server, client);
        let stats = server.stats();
        if stats.waiting_for_memory > 0 {
            assert!(stats.pages.used >= stats.heavy_limit, "it waits below the limit");
            assert!(holders.len() > 2, "too few hold memory to show an order");
            return (holders, client);
        }
        holders.push(client);
        server.advance(ms(10));
    }
}

fn start_frame<H: Handler>(server: &mut TestServer<H>, client: ConnId) {
    server.feed(client, &[b'x'; LARGEST]);
}

fn leave_reply_unread<H: Handler>(server: &mut TestServer<H>, client: ConnId) {
    server.stop_reading_after(client, 0);
    server.feed(client, b"\n");
}

fn closed<H: Handler>(server: &TestServer<H>, clients: &[ConnId]) -> Vec<(ConnId, CloseReason)> {
    clients.iter().filter_map(|&client| Some((client, server.close_reason(client)?))).collect()
}

#[test]
fn three_quarters_of_the_default_budget_are_free_of_waits() {
    for memory in [64, 128, 256].map(|mib| mib * KIB * KIB) {
        let builder = Server::builder().max_connections(2500).memory(memory);
        testing::run(builder, &echo, |server| {
            let mut held = 0;
            while server.stats().counters.memory_waits == 0 {
                let client = server.connect();
                server.feed(client, &vec![b'x'; 256 * KIB]);
                held += 256 * KIB;
            }
            assert!(held > memory / 4 * 3, "one waits at {held} of {memory}");
        });
    }
}

#[test]
fn the_largest_stalled_holder_is_evicted_after_10_seconds_and_only_while_another_waits() {
    testing::run(tight(), &echo, |server| {
        let older = server.connect();
        server.feed(older, &[b'x'; LARGEST / 2]);
        let (holders, waiter) = exhaust(server, start_frame);
        server.feed(waiter, b"\n");
        // The smaller one stalls a little later, or it would be the only one to choose from.
        server.feed(older, b"x");
        server.advance(ms(9999 - 10 * holders.len() as u64));
        assert_eq!((closed(server, &holders), server.output(waiter)), (vec![], vec![]));
        server.advance(ms(1000));
        assert_eq!(server.output(waiter), line(LARGEST));
        let evicted = closed(server, &holders);
        assert_eq!(evicted[0], (holders[0], CloseReason::Evicted));
        server.advance(ms(100_000));
        assert_eq!((closed(server, &holders), server.close_reason(older)), (evicted.clone(), None));
        assert!(evicted.len() <= 3, "more went than the waiter needed: {evicted:?}");
    });
}

#[test]
fn a_holder_that_moves_a_byte_every_few_seconds_is_not_evicted() {
    testing::run(tight(), &echo, |server| {
        let (holders, _) = exhaust(server, |server, client| {
            server.stop_reading_after(client, 0);
            server.feed(client, &line(LARGEST));
        });
        for _ in 0..10 {
            server.advance(ms(9000));
            holders.iter().for_each(|&holder| server.stop_reading_after(holder, 1));
        }
        assert_eq!((closed(server, &holders), server.stats().waiting_for_memory), (vec![], 1));
    });
}

#[test]
fn a_stalled_reader_is_evicted_after_2_seconds_for_a_light_client() {
    testing::run(tight(), &handler_fn(|conn, _| conn.send(&[b'x'; LARGEST])), |server| {
        let (holders, waiter) = exhaust(server, leave_reply_unread);
        server.resume_reading(waiter);
        server.advance(ms(1999 - 10 * holders.len() as u64));
        assert_eq!((closed(server, &holders), server.output(waiter)), (vec![], vec![]));
        server.advance(ms(20_000));
        assert_eq!(server.output(waiter), line(LARGEST));
        assert_eq!(closed(server, &holders), [(holders[0], CloseReason::Evicted)]);
    });
}

#[test]
fn a_light_client_is_served_while_heavy_ones_wait() {
    testing::run(tight(), &echo, |server| {
        exhaust(server, start_frame);
        let client = server.connect();
        server.feed(client, b"hel");
        server.feed(client, b"lo\n");
        assert_eq!(server.output(client), b"hello\n");
    });
}

#[test]
fn heavy_clients_are_served_in_order() {
    let served = RefCell::new(Vec::new());
    let record = handler_fn(|conn, _| {
        served.borrow_mut().push(conn.id());
        Ok(())
    });
    testing::run(tight(), &record, |server| {
        let (holders, first) = exhaust(server, start_frame);
        server.feed(first, b"\n");
        let [fourth, second, third] = [(); 3].map(|()| server.connect());
        for client in [second, third, fourth] {
            server.feed(client, &line(LARGEST));
        }
        assert_eq!(served.take(), []);
        // The last has the pass, and is all that the others wait for.
        let last = holders[holders.len() - 1];
        server.feed(last, b"\n");
        assert_eq!(*served.borrow(), [last, first, second, third, fourth]);
    });
}

#[test]
fn frames_that_together_are_many_times_the_memory_all_finish() {
    testing::run(tight().max_connections(100), &echo, |server| {
        let clients = [(); 100].map(|()| server.connect());
        for piece in line(LARGEST).chunks(3000) {
            clients.iter().for_each(|&client| server.feed(client, piece));
        }
        assert!(server.stats().counters.memory_waits > 0);
        assert!(clients.iter().all(|&client| server.output(client) == line(LARGEST)));
    });
}

#[test]
fn light_clients_that_wait_for_the_reserve_are_served_in_order() {
    let served = RefCell::new(Vec::new());
    let record = handler_fn(|conn, _| {
        served.borrow_mut().push(conn.id());
        conn.send(&[b'x'; LARGEST])
    });
    testing::run(tight(), &record, |server| {
        let (holders, first) = exhaust(server, leave_reply_unread);
        let [fourth, second, third] = [(); 3].map(|()| server.connect());
        for client in [second, third, fourth] {
            leave_reply_unread(server, client);
        }
        served.take();
        server.resume_reading(holders[0]);
        for client in [first, second, third, fourth] {
            assert_eq!(served.take(), [client]);
            server.resume_reading(client);
        }
    });
}

#[test]
fn paused_clients_with_long_backlogs_leave_room_for_a_heavy_one() {
    let pause_or_echo = handler_fn(|conn, frame| {
        if frame.is_empty() {
            conn.pause();
        }
        conn.send(frame)
    });
    testing::run(Server::builder().memory(64 * KIB * KIB), &pause_or_echo, |server| {
        let backlog = [&b"\n"[..], &line(128 * KIB)].concat();
        [(); 3000]
            .map(|()| server.connect())
            .iter()
            .for_each(|&client| server.feed(client, &backlog));
        let client = server.connect();
        server.feed(client, &line(KIB * KIB));
        assert!(server.output(client) == line(KIB * KIB));
        assert_eq!(server.stats().counters.memory_waits, 0);
    });
}

#[test]
fn a_client_that_never_reads_holds_one_watermark_and_loses_nothing() {
    testing::run(tight().watermark(8 * KIB), &echo, |server| {
        let (client, lines) = (server.connect(), line(99).repeat(10_000));
        server.stop_reading_after(client, 0);
        server.feed(client, &lines);
        assert_eq!(server.stats().counters.frames as usize, (8 * KIB).div_ceil(100));
        server.resume_reading(client);
        assert!(server.output(client) == lines);
    });
}

#[test]
fn downloads_that_send_until_they_are_refused_leave_the_reserve_to_light_clients() {
    struct Download;

    impl Handler for Download {
        type Session = bool;

        fn frame(&self, conn: &mut Conn, streams: &mut bool, frame: &[u8]) -> Result<(), Error> {
            *streams = frame == b"get";
            conn.send(frame)
        }

        fn sent(&self, conn: &mut Conn, streams: &mut bool, _: usize) -> Result<(), Error> {
            while *streams && conn.send(&[b'x'; KIB - 1]).is_ok() {}
            Ok(())
        }
    }

    testing::run(Server::builder().memory(64 * KIB * KIB), &Download, |server| {
        let phones = [(); 100].map(|()| server.connect());
        for phone in phones {
            server.stop_reading_after(phone, 5 + 100 * KIB);
            server.feed(phone, b"get\n");
            server.output(phone);
        }
        let light = server.connect();
        server.feed(light, b"ping\n");
        assert_eq!(server.output(light), b"ping\n");
        server.advance(ms(5000));
        assert_eq!(closed(server, &phones), []);
    });
}
