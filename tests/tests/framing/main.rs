//! Every framing, against literal bytes and through the real engine.

mod formats;
mod limits;
mod own;
mod terminators;

use millpond::{CloseReason, Framing};
use millpond_tests::properties::wire::{self, Layout, Stream};

/// A limit that the tests' ordinary frames are well under.
const ROOMY: usize = 400;

/// Checks that the engine finds `frames` in `bytes`, then `end`, and that it echoes those frames.
/// The bytes arrive in two pieces that are cut at each place in turn, and then one by one.
#[track_caller]
fn assert_reads(
    framing: &dyn Framing,
    max_frame: usize,
    bytes: &[u8],
    frames: &[&[u8]],
    end: CloseReason,
) {
    let stream = Stream { frames: frames.iter().map(|frame| frame.to_vec()).collect(), end };
    let echoed = frames.iter().flat_map(|frame| wire::encode(framing, frame).unwrap()).collect();
    let expected = (stream, echoed);
    for layout in Layout::ALL {
        for cut in 0..bytes.len() {
            let outcome = wire::echo(framing, max_frame, layout, [&bytes[..cut], &bytes[cut..]]);
            assert_eq!(outcome, expected, "cut at {cut} with {layout:?}");
        }
        assert_eq!(wire::echo(framing, max_frame, layout, bytes.chunks(1)), expected);
    }
}

/// Checks both directions, and that a frame that is cut short is reported and not delivered.
#[track_caller]
fn assert_carries(framing: &dyn Framing, payload: &[u8], frame: &[u8]) {
    assert_eq!(wire::encode(framing, payload).as_deref(), Ok(frame));
    let twice = frame.repeat(2);
    assert_reads(framing, ROOMY, &twice, &[payload, payload], CloseReason::Eof);
    for len in frame.len() + 1..twice.len() {
        let (stream, _) = wire::echo(framing, ROOMY, Layout::OwnBuffer, [&twice[..len]]);
        assert_eq!(stream, Stream { frames: vec![payload.to_vec()], end: CloseReason::Truncated });
    }
}

#[track_caller]
fn assert_malformed(framing: &dyn Framing, bytes: &[u8], why: &'static str) {
    assert_reads(framing, ROOMY, bytes, &[], CloseReason::Malformed(why));
}
