//! The loop that turns input into calls of the frame hook, on an I/O thread or a worker.

use super::conn::Conn;
use super::hooks::Handler;
use crate::CloseReason;
use crate::framing::{Decoded, Decoder, Lines, Shape};
use crate::wait::Wait;

/// What a run of the loop did.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Handled {
    pub bytes: usize,
    pub frames: usize,
}

/// Why the loop stopped.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Stop {
    /// No whole frame is left.
    NeedsInput,
    Blocked(Wait),
    Failed(CloseReason),
}

/// Which frames run here.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    All,
    Inline,
    Worker,
}

/// Runs the frame hook for each frame in `input`, until `should_yield` says to stop after one.
#[inline(always)]
pub(crate) fn run_frames<M, H: Handler<M>>(
    (handler, route): (&H, Route),
    conn: &mut Conn<'_, '_>,
    session: &mut H::Session,
    decoder: &mut Decoder,
    input: &mut [u8],
    mut should_yield: impl FnMut() -> bool,
) -> (Handled, Stop) {
    let (total, max_frame) = (input.len(), conn.replies().max_frame());
    let (mut rest, mut frames) = (input, 0);
    // A worker's first frame was routed to it already.
    let runs_here = |session: &H::Session, frame: &[u8], frames| match route {
        Route::All => true,
        Route::Inline => !handler.wants_worker(session, frame),
        Route::Worker => frames == 0 || handler.wants_worker(session, frame),
    };
    let stop = 'frames: loop {
        if rest.is_empty() {
            break Stop::NeedsInput;
        }
        if !conn.replies().is_admitted() {
            if conn.replies().take_reframed() {
                decoder.reset();
            }
            if let Err(wait) = conn.replies().admit_frames() {
                break Stop::Blocked(wait);
            }
        }

        // The fast path: the commonest formats, with no call through a pointer. Whatever is
        // special ends it, and is dealt with below.
        macro_rules! run_while {
            ($split:expr) => {{
                let start = rest.len();
                while let Some((frame, size)) = $split
                    && runs_here(session, frame, frames)
                {
                    frames += 1;
                    if let Err(error) = handler.frame(conn, session, frame) {
                        break 'frames Stop::Failed(CloseReason::Failed(error));
                    }
                    rest = &mut rest[size..];
                    if should_yield() {
                        decoder.finish_frame();
                        break 'frames Stop::Blocked(Wait::Event);
                    } else if !conn.replies().is_admitted() {
                        break;
                    }
                }
                if rest.len() < start {
                    decoder.finish_frame();
                    continue;
                }
            }};
        }
        match conn.replies().shape() {
            _ if !decoder.is_at_start() => {}
            Shape::Prefixed(prefix) => run_while!(prefix.split(rest, max_frame as u32)),
            Shape::Lines { .. } => run_while!(Lines::split(rest, max_frame)),
            Shape::Terminated(_) | Shape::Other => {}
        }

        // A worker decodes a copy, so the engine must find the decoder as it was before a frame
        // that the worker declines.
        let before = (route == Route::Worker).then_some(*decoder);
        let size = match decoder.decode(conn.replies().framing(), rest, max_frame) {
            Ok(Decoded::Frame { payload, size }) => {
                let frame = &rest[payload.clone()];
                if !runs_here(session, frame, frames) {
                    match before {
                        Some(before) => *decoder = before,
                        None => decoder.defer(payload, size),
                    }
                    break Stop::Blocked(Wait::Job);
                }
                frames += 1;
                if let Err(error) = handler.frame(conn, session, frame) {
                    break Stop::Failed(CloseReason::Failed(error));
                }
                size
            }
            Ok(Decoded::Skip(size)) => size,
            Ok(Decoded::Incomplete { .. }) => break Stop::NeedsInput,
            Err(error) => break Stop::Failed(error.into()),
        };
        rest = &mut rest[size..];
        if should_yield() {
            break Stop::Blocked(Wait::Event);
        }
    };
    if conn.replies().take_reframed() {
        decoder.reset();
    }
    (Handled { bytes: total - rest.len(), frames }, stop)
}
