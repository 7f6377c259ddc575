//! Outbound connections that are tied to a client.

use millpond::testing::{self, TestServer};
use millpond::{CloseReason, Conn, ConnId, Error, Handler, IoError, Opened, Origin, Raw};

use crate::{KIB, line, ms, small};

struct Proxy;

impl Handler for Proxy {
    type Session = ();

    fn open(&self, conn: &mut Conn, (): &mut (), opened: &Opened) -> Result<(), Error> {
        if let Origin::Listener(_) = opened.origin {
            let upstream = conn.connect("upstream:80", 0)?;
            conn.tie(upstream)?;
        }
        Ok(())
    }

    fn frame(&self, conn: &mut Conn, (): &mut (), bytes: &[u8]) -> Result<(), Error> {
        if bytes == b"forbidden" {
            return Err("that may not pass".into());
        }
        let partner = conn.partner().ok_or(Error::Closed)?;
        conn.send_to(partner, bytes)
    }
}

/// Runs `test` with a client, and its upstream once that has got this answer.
fn relay(answer: Result<(), IoError>, test: impl FnOnce(&mut TestServer<Proxy>, ConnId, ConnId)) {
    testing::run(small().framing(Raw), &Proxy, |server| {
        let client = server.connect();
        let (upstream, _) = server.dialed()[0];
        server.answer(upstream, answer);
        test(server, client, upstream);
    });
}

#[test]
fn the_end_of_input_passes_through_in_each_direction_separately() {
    relay(Ok(()), |server, client, upstream| {
        server.feed(client, b"request");
        server.end_input(client);
        assert_eq!(server.output(upstream), b"request");
        assert_eq!([server.ending(upstream), server.ending(client)], [Some(Ok(())), None]);
        server.advance(ms(1_000_000));
        server.feed(upstream, b"response");
        server.end_input(upstream);
        assert_eq!(server.output(client), b"response");
        assert_eq!((server.ending(client), server.stats().connections.used), (Some(Ok(())), 0));
    });
}

#[test]
fn a_direction_that_is_blocked_for_long_neither_closes_nor_blocks_the_other() {
    relay(Ok(()), |server, client, upstream| {
        let bulk = line(4 * KIB * KIB);
        server.stop_reading_after(client, 0);
        server.feed(upstream, &bulk);
        server.advance(ms(1_000_000));
        server.feed(client, &bulk);
        assert!(server.output(upstream) == bulk);
        server.resume_reading(client);
        assert!(server.output(client) == bulk);
    });
}

#[test]
fn the_end_of_input_is_passed_on_once_the_send_before_it_ends() {
    relay(Ok(()), |server, client, upstream| {
        server.stop_reading_after(upstream, 0);
        server.feed(client, b"request");
        server.end_input(client);
        assert_eq!(server.ending(upstream), None);
        server.resume_reading(upstream);
        assert_eq!(server.ending(upstream), Some(Ok(())));
    });
}

#[test]
fn a_reset_is_passed_on_as_a_reset() {
    relay(Ok(()), |server, client, upstream| {
        server.reset(upstream);
        assert_eq!(server.ending(client), Some(Err(IoError::Reset)));
        assert_eq!(server.close_reason(client), Some(CloseReason::PartnerFailed));
    });
}

#[test]
fn a_failed_hook_resets_both_ends() {
    relay(Ok(()), |server, client, upstream| {
        server.feed(client, b"forbidden");
        assert_eq!(
            [server.ending(client), server.ending(upstream)],
            [Some(Err(IoError::Reset)); 2]
        );
    });
}

#[test]
fn a_refused_upstream_resets_its_client() {
    relay(Err(IoError::Refused), |server, client, upstream| {
        let refused = CloseReason::ConnectFailed(IoError::Refused);
        assert_eq!(server.close_reason(upstream), Some(refused));
        assert_eq!(server.ending(client), Some(Err(IoError::Reset)));
    });
}

#[test]
fn a_tied_peer_that_does_not_read_is_evicted_when_memory_runs_out() {
    // The write timeout, which does not apply to it, comes round more often than an eviction.
    let builder = small().framing(Raw).max_connections(2048).write_timeout(ms(200));
    testing::run(builder.memory(KIB * KIB), &Proxy, |server| {
        let mut clients = Vec::new();
        while server.stats().waiting_for_memory == 0 {
            let client = server.connect();
            let (upstream, _) = server.dialed()[0];
            server.answer(upstream, Ok(()));
            server.stop_reading_after(client, 0);
            server.feed(upstream, &line(256 * KIB));
            clients.push(client);
        }
        let reasons = |server: &TestServer<Proxy>| -> Vec<_> {
            clients.iter().filter_map(|&client| server.close_reason(client)).collect()
        };
        server.advance(ms(1900));
        assert_eq!(reasons(server), []);
        server.advance(ms(600));
        assert_eq!(reasons(server), [CloseReason::Evicted]);
    });
}

#[test]
fn a_peer_may_pause_over_the_tail_of_a_relay_whose_inputs_have_both_ended() {
    testing::run(small().framing(Raw), &Proxy, |server| {
        let client = server.connect();
        let (upstream, _) = server.dialed()[0];
        server.answer(upstream, Ok(()));
        server.stop_reading_after(client, 0);
        server.end_input(client);
        server.feed(upstream, b"the tail");
        server.end_input(upstream);
        server.advance(ms(1_000_000));
        server.resume_reading(client);
        assert_eq!(server.output(client), b"the tail");
        assert_eq!(server.ending(client), Some(Ok(())));
    });
}
