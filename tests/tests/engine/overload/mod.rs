//! A slow client costs only itself, at default settings. `tests/overload` has the same cases on
//! real sockets.
//!
//! The test server does all that it can before a call returns. So an answer that is there right
//! after `feed` took no time at all.

mod groups;
mod hooks;
mod paced;
mod relays;
mod slow_peers;

use millpond::testing::TestServer;
use millpond::{ConnId, Handler};

use crate::KIB;

const MIB: usize = KIB * KIB;
/// Three quarters of the default budget. Below it, nobody may wait for memory.
const LINE_MIB: usize = 192;

#[track_caller]
fn assert_open<H: Handler<M>, M>(
    server: &TestServer<H, M>,
    clients: impl IntoIterator<Item = ConnId>,
) {
    let reasons: Vec<_> =
        clients.into_iter().filter_map(|conn| server.close_reason(conn)).collect();
    assert!(reasons.is_empty(), "{} were closed, one as {:?}", reasons.len(), reasons[0]);
}

/// Checks that `bytes` come back with no time passing.
#[track_caller]
fn assert_echoed_at_once<H: Handler>(server: &mut TestServer<H>, client: ConnId, bytes: &[u8]) {
    server.feed(client, bytes);
    assert!(server.output(client) == bytes, "{} bytes were not echoed at once", bytes.len());
}

#[track_caller]
fn assert_no_memory_wait_and_peak_under<H: Handler<M>, M>(server: &TestServer<H, M>, mib: usize) {
    let stats = server.stats();
    // The sizes of the blocks at the defaults.
    let buffers = [
        (stats.own_buffers, KIB),
        (stats.receive_blocks, 144 * KIB),
        (stats.frame_buffers, 1152 * KIB),
    ];
    let peak =
        stats.pages.peak + buffers.iter().map(|(usage, size)| usage.peak * size).sum::<usize>();
    let waits = stats.counters.memory_waits;
    assert!(waits == 0 && peak < mib * MIB, "{waits} waits, at {} MiB", peak / MIB);
}
