//! Large payloads that a hook passes on are sent from where they arrived.

use millpond::testing;

use crate::{KIB, echo, small};

/// A line whose bytes differ with `seed` and with their place.
fn line(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| b'a' + ((seed + at + at / 251) % 26) as u8).chain([b'\n']).collect()
}

#[test]
fn a_large_echo_takes_no_output_for_its_payload() {
    testing::run(small(), &echo, |server| {
        let client = server.connect();
        server.stop_reading_after(client, 0);
        server.feed(client, &line(0, 30 * KIB));
        assert_eq!(
            server.stats().output.used,
            8 * KIB,
            "those are for the line feed and the segments"
        );
        server.resume_reading(client);
        assert_eq!(server.output(client), line(0, 30 * KIB));
        assert_eq!(server.stats().receive_blocks.used, 0);
    });
}

#[test]
fn later_input_never_overwrites_a_payload_that_is_still_unsent() {
    let wire: Vec<_> = (0..12).flat_map(|nth| line(nth, 3000 + 4500 * nth)).collect();
    for piece in [7 * KIB, 20_001, 32 * KIB, wire.len()] {
        testing::run(small(), &echo, |server| {
            let client = server.connect();
            for piece in wire.chunks(piece) {
                server.stop_reading_after(client, piece.len() / 2);
                server.feed(client, piece);
            }
            server.resume_reading(client);
            assert!(server.output(client) == wire);
        });
    }
}

#[test]
fn peers_that_never_read_pin_only_a_third_of_the_receive_blocks() {
    testing::run(small(), &echo, |server| {
        let clients: Vec<_> = (0..16).map(|_| server.connect()).collect();
        for (nth, &client) in clients.iter().enumerate() {
            server.stop_reading_after(client, 0);
            server.feed(client, &line(nth, 10 * KIB));
        }
        let blocks = server.stats().receive_blocks;
        assert_eq!(blocks.used, blocks.capacity / 3);

        server.reset(clients[0]);
        for (nth, &client) in clients.iter().enumerate().skip(1) {
            server.resume_reading(client);
            assert!(server.output(client) == line(nth, 10 * KIB));
        }
        assert_eq!(server.stats().receive_blocks.used, 0);
    });
}
