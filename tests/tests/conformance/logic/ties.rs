//! Two tied connections relay as one pipe would.

use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::thread;

use millpond::{Builder, CloseReason, Conn, Handler, IoError, Opened, Origin, Raw};

use super::outbound::{bound_socket, upstream};
use super::{Outcome, assert_turned_away};
use crate::harness::{
    Client, KIB, MIB, PATIENCE, Setup, TestServer, eventually, millis, noise, scaled,
};

every_setup! {
    one_direction_flows_while_the_other_is_full,
    both_directions_fill_and_drain_without_deadlock,
    relay_through_workers_keeps_every_byte,
    end_of_input_passes_through_each_way_separately,
    reset_is_passed_on_as_a_reset,
    failed_connect_resets_the_client,
    stalled_tied_peer_is_not_closed,
    full_proxy_keeps_clients_waiting_until_both_slots_are_free,
    stop_lets_a_relay_run_until_it_ends,
    relay_cut_off_by_a_stop_is_reset,
}

/// More than the sockets on the way can hold.
const PLENTY: usize = scaled(24, 6) * MIB;

struct Relay(SocketAddr);

impl Handler for Relay {
    type Session = ();

    fn open(&self, conn: &mut Conn, (): &mut (), opened: &Opened) -> Outcome {
        if let Origin::Listener(_) = opened.origin {
            let upstream = conn.connect(self.0, 0)?;
            conn.tie(upstream)?;
        }
        Ok(())
    }

    fn frame(&self, conn: &mut Conn, (): &mut (), bytes: &[u8]) -> Outcome {
        let partner = conn.partner().ok_or("the partner has gone")?;
        conn.send_to(partner, bytes)
    }
}

struct Proxy {
    server: TestServer,
    upstream: TcpListener,
}

impl Proxy {
    fn start(setup: Setup, builder: Builder) -> Self {
        let (upstream, address) = upstream();
        Self { server: setup.serve(builder.framing(Raw), Relay(address)), upstream }
    }

    /// The client's end and the upstream end of a new relay.
    fn ends(&self) -> [Client; 2] {
        let mut near = self.server.connect();
        near.write_all(b"!").unwrap();
        let mut far = Client::from(self.upstream.accept().unwrap().0);
        far.assert_reads(b"!");
        [near, far]
    }

    /// Waits until `directions` have output piled up, and the server reads no more.
    fn await_full(&self, directions: usize) {
        let mut last = 0;
        eventually("the relay fills up", || {
            thread::sleep(millis(50));
            let metrics = self.server.handle.metrics();
            std::mem::replace(&mut last, metrics.received_bytes) == metrics.received_bytes
                && metrics.received_bytes - metrics.sent_bytes >= (directions * 128 * KIB) as u64
        });
    }
}

fn plenty() -> Vec<u8> {
    // An odd period, so that no lost or repeated block goes unseen.
    noise(0, 100_003).repeat(PLENTY / 100_003)
}

fn one_direction_flows_while_the_other_is_full(setup: Setup) {
    let proxy = Proxy::start(setup, setup.builder());
    let ([mut near, mut far], bytes) = (proxy.ends(), plenty());
    let mut source = far.clone();
    thread::scope(|scope| {
        scope.spawn(|| source.write_all(&bytes).unwrap());
        proxy.await_full(1);
        near.write_all(b"from a client that is not reading").unwrap();
        far.assert_reads(b"from a client that is not reading");
        near.assert_reads(&bytes);
    });
    let metrics = proxy.server.handle.metrics();
    assert!(metrics.output.peak + metrics.rings.peak < 4 * MIB);
}

fn fill_and_drain(setup: Setup, builder: Builder) {
    let (proxy, bytes) = (Proxy::start(setup, builder), &plenty());
    let ends = proxy.ends();
    thread::scope(|scope| {
        for mut end in ends.clone() {
            scope.spawn(move || {
                end.write_all(bytes).unwrap();
                end.half_close();
            });
        }
        proxy.await_full(2);
        for mut end in ends {
            end.assert_reads(bytes);
            end.assert_eof();
        }
    });
    assert_eq!(proxy.server.closes(2), [CloseReason::Eof; 2]);
}

fn both_directions_fill_and_drain_without_deadlock(setup: Setup) {
    fill_and_drain(setup, setup.builder());
}

fn relay_through_workers_keeps_every_byte(setup: Setup) {
    fill_and_drain(setup, setup.builder().workers(2));
}

fn end_of_input_passes_through_each_way_separately(setup: Setup) {
    let proxy = Proxy::start(setup, setup.builder().linger(millis(10)));
    let ([near, far], [other_near, other_far]) = (proxy.ends(), proxy.ends());
    for (mut first, mut second) in [(near, far), (other_far, other_near)] {
        first.write_all(b"question").unwrap();
        first.half_close();
        second.assert_reads(b"question");
        second.assert_eof();
        first.assert_silent_for(millis(50));
        second.write_all(b"answer").unwrap();
        second.half_close();
        first.assert_reads(b"answer");
        first.assert_eof();
    }
    assert_eq!(proxy.server.closes(4), [CloseReason::Eof; 4]);
}

fn reset_is_passed_on_as_a_reset(setup: Setup) {
    let proxy = Proxy::start(setup, setup.builder());
    let ([near, far], [other_near, other_far]) = (proxy.ends(), proxy.ends());
    for (failing, mut other) in [(near, far), (other_far, other_near)] {
        failing.reset();
        other.assert_reset();
    }
    let closes = proxy.server.closes(4);
    assert_eq!(closes.iter().filter(|&&reason| reason == CloseReason::PartnerFailed).count(), 2);
}

fn failed_connect_resets_the_client(setup: Setup) {
    let (_port, address) = bound_socket();
    let server = setup.serve(setup.builder().framing(Raw), Relay(address));
    assert_turned_away(server.address());
    let closes = server.closes(2);
    assert!(closes.contains(&CloseReason::ConnectFailed(IoError::Refused)), "{closes:?}");
    assert!(closes.contains(&CloseReason::PartnerFailed), "{closes:?}");
}

fn stalled_tied_peer_is_not_closed(setup: Setup) {
    let builder = setup.builder().write_timeout(millis(50)).linger(millis(10));
    let proxy = Proxy::start(setup, builder);
    let ([mut near, mut far], bytes) = (proxy.ends(), plenty());
    near.half_close();
    far.assert_eof();
    thread::scope(|scope| {
        scope.spawn(|| {
            far.write_all(&bytes).unwrap();
            far.half_close();
        });
        proxy.await_full(1);
        // Once while the relay is open, and once when only the end is left to read.
        for part in bytes.chunks(PLENTY - MIB) {
            thread::sleep(millis(300));
            near.assert_reads(part);
        }
        near.assert_eof();
    });
    assert_eq!(proxy.server.closes(2), [CloseReason::Eof; 2]);
}

fn full_proxy_keeps_clients_waiting_until_both_slots_are_free(setup: Setup) {
    let builder = setup.builder().max_connections(2).reserve_outbound(1).watermark(PLENTY);
    let (proxy, bytes) = (Proxy::start(setup, builder), plenty());
    let [mut near, mut far] = proxy.ends();
    far.half_close();
    near.write_all(&bytes).unwrap();
    near.half_close();
    // The client is done, while its upstream connection still has output to write.
    proxy.server.closes(1);
    thread::scope(|scope| {
        let next = scope.spawn(|| proxy.ends());
        thread::sleep(millis(100));
        assert_eq!(proxy.server.opens(0).len(), 2);
        far.assert_reads(&bytes);
        far.assert_eof();
        next.join().unwrap();
    });
}

fn stop_lets_a_relay_run_until_it_ends(setup: Setup) {
    let mut proxy = Proxy::start(setup, setup.builder().shutdown_grace(PATIENCE));
    let [mut near, mut far] = proxy.ends();
    proxy.server.handle.stop();
    near.assert_silent_for(millis(50));
    far.write_all(b"still relayed").unwrap();
    near.assert_reads(b"still relayed");
    drop((near, far));
    proxy.server.join();
    assert!(proxy.server.closes(2).iter().all(|reason| reason.is_clean()));
}

fn relay_cut_off_by_a_stop_is_reset(setup: Setup) {
    let mut proxy = Proxy::start(setup, setup.builder().shutdown_grace(millis(20)));
    let ends = proxy.ends();
    proxy.server.stop();
    ends.into_iter().for_each(|mut end| end.assert_reset());
}
