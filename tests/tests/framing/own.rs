//! A user's own framing, through the public trait.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use millpond::framing::{DecodeState, Decoded, Encoder, FrameError};
use millpond::{CloseReason, Framing, Raw, Server, handler_fn, testing};
use millpond_tests::properties::stuffed::Stuffed;
use millpond_tests::properties::wire::{self, Layout};

use crate::{ROOMY, assert_carries, assert_malformed, assert_reads};

/// 0x906E is the check value that catalogues of CRCs give for these digits.
const GOOD: &[u8] = b"\x7E123456789\x6E\x90\x7E";
const DIGITS: &[u8] = b"123456789";
const DAMAGED: &[u8] = b"\x7E123456780\x6E\x90\x7E";

#[test]
fn frames_have_flags_stuffing_and_a_checksum() {
    assert_carries(&Stuffed, DIGITS, GOOD);
    assert_carries(&Stuffed, b"", b"\x7E\0\0\x7E");
    assert_carries(&Stuffed, b"a\x7E\x7Db", b"\x7Ea\x7D\x5E\x7D\x5Db\xEA\xE9\x7E");
    // The checksum is stuffed too.
    assert_carries(&Stuffed, b"\x2A", b"\x7E\x2A\x20\x7D\x5E\x7E");
}

#[test]
fn junk_and_idle_flags_are_skipped_however_long_they_run() {
    let bytes = [&[b'?'; 100], GOOD, &[0x7E; 100], GOOD, b"bye"].concat();
    assert_reads(&Stuffed, 9, &bytes, &[DIGITS, DIGITS], CloseReason::Eof);
}

#[test]
fn a_damaged_frame_costs_only_itself() {
    for damaged in [DAMAGED, &GOOD[..5], b"\x7Eab\x7D\x7E", b"\x7Ea\x7E"] {
        assert_reads(&Stuffed, ROOMY, &[damaged, GOOD].concat(), &[DIGITS], CloseReason::Eof);
    }
}

#[test]
fn state_lasts_from_frame_to_frame() {
    assert_malformed(&Stuffed, &DAMAGED.repeat(3), "three damaged frames in a row");
    let forgiven = [DAMAGED, DAMAGED, GOOD].concat().repeat(2);
    assert_reads(&Stuffed, ROOMY, &forgiven, &[DIGITS, DIGITS], CloseReason::Eof);
}

#[test]
fn each_client_of_a_server_has_its_own_state_and_frames_are_unstuffed_once() {
    let frame = wire::encode(&Stuffed, b"\x7D\x5E\x7E\x7D\x5D").unwrap();
    let builder =
        || Server::builder().framing(Stuffed).max_frame(64).max_connections(2).io_threads(1);
    for builder in [builder(), builder().workers(2)] {
        let server = builder.bind("127.0.0.1:0").unwrap();
        let address = server.local_addr().unwrap();
        let _running = server.spawn(|conn, frame| conn.send(frame)).unwrap();
        // From the second round on, they take slots whose last client left with two strikes.
        for _ in 0..3 {
            let mut clients = [(); 2].map(|()| TcpStream::connect(address).unwrap());
            for client in &mut clients {
                let mut reply = vec![0; 2 * frame.len()];
                client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
                client
                    .write_all(&[DAMAGED, DAMAGED, &frame, &frame, DAMAGED, DAMAGED].concat())
                    .unwrap();
                client.read_exact(&mut reply).unwrap();
                assert_eq!(reply, frame.repeat(2));
            }
            clients[0].write_all(&[DAMAGED, &frame].concat()).unwrap();
            assert_eq!(clients[0].read(&mut [0]).unwrap(), 0);
        }
    }
}

#[test]
fn a_change_of_framing_clears_the_state() {
    /// Delivers each byte, replaced by how many it has seen.
    struct Counter;

    impl Framing for Counter {
        fn decode(
            &self,
            state: &mut DecodeState,
            input: &mut [u8],
            _: usize,
        ) -> Result<Decoded, FrameError> {
            state.words[0] += 1;
            input[0] = state.words[0] as u8;
            Ok(Decoded::Frame { payload: 0..1, size: 1 })
        }

        fn encode<'p>(
            &self,
            payload: &'p [u8],
            out: &mut Encoder<'_, 'p>,
        ) -> Result<(), FrameError> {
            Raw.encode(payload, out)
        }

        fn wire_len(&self, payload_len: usize) -> usize {
            payload_len
        }
    }

    let restart = handler_fn(|conn, count| {
        if count == [3] {
            conn.set_framing(&Counter);
        }
        conn.send(count)
    });
    testing::run(Server::builder().framing(Counter).max_connections(8), &restart, |server| {
        for cut in 0..7 {
            let client = server.connect();
            server.feed(client, &[0; 7][..cut]);
            server.feed(client, &[0; 7][cut..]);
            assert_eq!(server.output(client), [1, 2, 3, 1, 2, 3, 1]);
        }
    });
}

#[test]
fn a_faulty_framing_closes_its_connection_and_nothing_else() {
    let outside = CloseReason::Malformed("the framing named bytes outside its frame");
    let faults = [
        (Decoded::Skip(0), outside),
        (Decoded::Skip(5), outside),
        (Decoded::Frame { payload: 0..0, size: 0 }, outside),
        (Decoded::Frame { payload: 0..5, size: 4 }, outside),
        (Decoded::Frame { payload: 0..3, size: 2 }, outside),
        (Decoded::Frame { payload: 0..4, size: 4 }, CloseReason::FrameTooLarge),
        (Decoded::Incomplete { need: usize::MAX }, CloseReason::FrameTooLarge),
        (Decoded::Incomplete { need: 0 }, CloseReason::FrameTooLarge),
    ];
    for (answer, reason) in faults {
        for layout in Layout::ALL {
            let (stream, _) = wire::echo(&Always(answer.clone()), 3, layout, [&b"abcd"[..]]);
            assert_eq!((stream.frames.len(), stream.end), (0, reason), "{answer:?}");
        }
    }
}

/// Gives one answer, whatever the input.
struct Always(Decoded);

impl Framing for Always {
    fn decode(&self, _: &mut DecodeState, _: &mut [u8], _: usize) -> Result<Decoded, FrameError> {
        Ok(self.0.clone())
    }

    fn encode<'p>(&self, _: &'p [u8], _: &mut Encoder<'_, 'p>) -> Result<(), FrameError> {
        Err(FrameError::TooLarge)
    }

    fn wire_len(&self, payload_len: usize) -> usize {
        payload_len + 1
    }
}
