//! Tied connections whose peers stop reading.

use millpond::testing::{self, TestServer};
use millpond::{Builder, CloseReason, ConnId, IoError, Raw, Server};
use millpond_tests::overload::{End, Proxy, text};

use super::{MIB, assert_no_memory_wait_and_peak_under, assert_open};
use crate::{KIB, ms};

type ProxyServer<'m> = TestServer<'m, Proxy, End>;

/// The default write timeout, then the default linger.
const DEADLINE_MS: u64 = 120_000 + 5000;

fn with_proxy(builder: Builder, test: impl FnOnce(&mut ProxyServer)) {
    let builder = builder.framing(Raw).reserve_outbound(5000).messages();
    testing::run(builder, &Proxy("upstream:80".into()), test);
}

/// A client and its upstream.
fn pair(server: &mut ProxyServer) -> (ConnId, ConnId) {
    let client = server.connect();
    let (upstream, _) = server.dialed()[0];
    server.answer(upstream, Ok(()));
    (client, upstream)
}

/// A client that does not read what its upstream has sent.
fn blocked_client(server: &mut ProxyServer) -> ConnId {
    let (client, upstream) = pair(server);
    server.stop_reading_after(client, 0);
    server.feed(upstream, text(0, MIB));
    client
}

/// Has another connection's hook make the call, which must succeed.
#[track_caller]
fn end(server: &mut ProxyServer, caller: ConnId, end: End) {
    server.post(caller, end).unwrap();
    assert_eq!(server.close_reason(caller), None, "{end:?} failed");
}

#[test]
fn uploads_through_a_proxy_survive_a_pause_of_its_upstream_in_little_memory() {
    const UPLOAD: usize = 256 * KIB;
    with_proxy(Server::builder(), |server| {
        let pairs: Vec<_> = (0..1200).map(|_| pair(server)).collect();
        for (seed, &(client, upstream)) in pairs.iter().enumerate() {
            server.stop_reading_after(upstream, 0);
            server.feed(client, text(seed, UPLOAD));
        }
        server.advance(ms(3000));
        assert_open(server, pairs.iter().map(|&(client, _)| client));
        for (seed, &(_, upstream)) in pairs.iter().enumerate() {
            server.resume_reading(upstream);
            assert!(server.output(upstream) == text(seed, UPLOAD), "upload {seed} is not whole");
        }
        assert_no_memory_wait_and_peak_under(server, 96);
    });
}

#[test]
fn a_disconnected_tied_client_that_does_not_read_ends_by_a_deadline() {
    with_proxy(Server::builder(), |server| {
        let ((caller, _), client) = (pair(server), blocked_client(server));
        end(server, caller, End::Disconnect(client));
        server.advance(ms(DEADLINE_MS));
        assert_eq!(server.ending(client), Some(Err(IoError::Reset)));
        assert_eq!(server.stats().connections.used, 2, "only the caller's pair is left");
    });
}

#[test]
fn an_idle_tied_client_that_does_not_read_ends_by_a_deadline() {
    with_proxy(Server::builder().idle_timeout(ms(10_000)), |server| {
        let client = blocked_client(server);
        server.advance(ms(10_000 + DEADLINE_MS));
        assert_eq!(server.ending(client), Some(Err(IoError::Reset)));
        assert_eq!(server.stats().connections.used, 0);
    });
}

#[test]
fn an_abort_works_in_every_phase() {
    type Prepare = fn(&mut ProxyServer, ConnId) -> ConnId;
    let phases: [(&str, Prepare); 5] = [
        ("connecting", |server, _| {
            server.connect();
            server.dialed()[0].0
        }),
        ("open", |server, _| blocked_client(server)),
        ("with its input ended", |server, _| {
            let client = blocked_client(server);
            server.end_input(client);
            client
        }),
        ("flushing", |server, caller| {
            let client = blocked_client(server);
            end(server, caller, End::Disconnect(client));
            client
        }),
        ("lingering", |server, caller| {
            let (client, _) = pair(server);
            end(server, caller, End::Disconnect(client));
            client
        }),
    ];
    for (phase, prepare) in phases {
        with_proxy(Server::builder(), |server| {
            let (caller, _) = pair(server);
            let conn = prepare(server, caller);
            let slots = server.stats().connections.used;
            server.post(caller, End::Force(conn)).unwrap();
            let reasons = [caller, conn].map(|conn| server.close_reason(conn));
            assert_eq!(reasons, [None, Some(CloseReason::Aborted)], "{phase}");
            assert!(server.stats().connections.used < slots, "{phase}: its slot is still held");
        });
    }
}
