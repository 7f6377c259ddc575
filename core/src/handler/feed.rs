//! The loop that turns input into calls of the frame hook, on an I/O thread or a worker.

use core::ops::Range;

use super::{Conn, Handler, Side};
use crate::CloseReason;
use crate::features::{IfThreads, Part};
use crate::framing::{DecodeState, Decoded, Encoder, Shortcut, Stamp, cut_line, cut_prefixed};

/// Staged replies are queued at this size, while they are still in the first-level cache.
const STAGE_BATCH: usize = 16 * 1024;

/// Where a connection is in its input.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Decoder {
    state: DecodeState,
    /// Input shorter than this is not worth decoding.
    pub need: u32,
    /// One more than the end of the payload of a frame that waits for a worker, or 0. The frame is
    /// *kept*, because decoding may have rewritten it. Its size is `need`, and its payload starts
    /// at `state.scanned`.
    kept_end: IfThreads<u32>,
}

/// What a run of the loop did.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Fed {
    pub consumed: usize,
    pub frames: usize,
}

/// Why the loop stopped.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Stop {
    /// No whole frame is left.
    Hungry,
    /// The frame hook may not run now.
    Blocked,
    /// The next frame belongs on the other kind of thread.
    Elsewhere,
    Failed(CloseReason),
}

/// Which frames run here.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    All,
    Inline,
    Worker,
}

impl Decoder {
    pub const NEW: Self =
        Self { state: DecodeState { scanned: 0, words: [0; 3] }, need: 0, kept_end: Part::new(0) };

    /// Forgets what the old framing knew. A frame that it has decoded stays a frame.
    pub fn reset(&mut self) {
        if *self.kept_end == 0 {
            *self = Self::NEW;
        }
        self.state.words = [0; 3];
    }

    /// The size of the frame that waits for a worker, or 0.
    pub fn kept_size(&self) -> usize {
        if *self.kept_end == 0 { 0 } else { self.need as usize }
    }

    /// Whether it has yet to look at the next frame.
    #[inline(always)]
    fn is_at_start(&self) -> bool {
        *self.kept_end == 0 && self.state.scanned == 0
    }

    fn keep(&mut self, payload: Range<usize>, size: usize) {
        (self.state.scanned, self.need) = (payload.start as u32, size as u32);
        self.kept_end.set(payload.end as u32 + 1);
    }

    #[inline(always)]
    fn take_kept(&mut self) -> Option<Decoded> {
        let end = self.kept_end.replace(0).checked_sub(1)? as usize;
        let size = core::mem::take(&mut self.need) as usize;
        Some(Decoded::Frame { payload: self.state.scanned as usize..end, size })
    }
}

/// Runs the frame hook for each frame in `input`, until `should_yield` says to stop after one.
#[inline(always)]
#[allow(clippy::too_many_arguments)]
pub(crate) fn feed<M, H: Handler<M>>(
    handler: &H,
    conn: &mut Conn<'_, '_>,
    session: &mut H::Session,
    decoder: &mut Decoder,
    input: &mut [u8],
    route: Route,
    fed: &mut Fed,
    mut should_yield: impl FnMut() -> bool,
) -> Stop {
    let (total, max_frame) = (input.len(), conn.max_frame);
    let (mut rest, mut frames) = (input, 0);

    conn.in_frame = true;
    if *decoder.kept_end == 0 {
        decoder.need = 0;
    }
    // A worker's first frame was routed to it already.
    let stays = |session: &H::Session, frame: &[u8], frames| match route {
        Route::All => true,
        Route::Inline => !handler.wants_worker(session, frame),
        Route::Worker => frames == 0 || handler.wants_worker(session, frame),
    };
    let stop = 'feed: loop {
        if rest.is_empty() {
            break Stop::Hungry;
        }
        if conn.staged >= conn.frames_limit && !admit_frames(conn, decoder) {
            break Stop::Blocked;
        }

        // The commonest formats, with nothing else in the loop. Whatever is special ends it, and
        // is dealt with below.
        macro_rules! run_while {
            ($cut:expr) => {{
                let start = rest.len();
                while let Some((frame, size)) = $cut
                    && stays(session, frame, frames)
                {
                    frames += 1;
                    if let Err(error) = handler.frame(conn, session, frame) {
                        break 'feed Stop::Failed(CloseReason::Failed(error));
                    }
                    rest = &mut rest[size..];
                    if should_yield() {
                        break 'feed Stop::Blocked;
                    } else if conn.staged >= conn.frames_limit {
                        break;
                    }
                }
                if rest.len() < start {
                    continue;
                }
            }};
        }
        match *conn.shortcut {
            _ if !decoder.is_at_start() => {}
            Shortcut::Prefix(field) => run_while!(cut_prefixed(field, rest, max_frame as u32)),
            Shortcut::Lines(_) => run_while!(cut_line(rest, max_frame)),
            Shortcut::None => {}
        }

        // A worker decodes a copy, so the engine must find the state as it was before a frame
        // that the worker declines.
        let before = (route == Route::Worker).then_some(decoder.state);
        let decoded = match decoder.take_kept() {
            Some(frame) => Ok(frame),
            None => conn.framing.decode(&mut decoder.state, rest, max_frame),
        };
        let (payload, size) = match decoded {
            Ok(Decoded::Frame { payload, size }) => (Some(payload), size),
            Ok(Decoded::Skip(size)) => (None, size),
            Ok(Decoded::Incomplete { need }) => {
                decoder.need = need.max(rest.len() + 1).try_into().unwrap_or(u32::MAX);
                break Stop::Hungry;
            }
            Err(error) => break Stop::Failed(error.into()),
        };
        if size == 0 || size > rest.len() {
            break OUT_OF_RANGE;
        }
        decoder.state.scanned = 0;
        if let Some(payload) = payload {
            let Some(frame) = rest.get(payload.clone()) else { break OUT_OF_RANGE };
            if frame.len() > max_frame {
                break Stop::Failed(CloseReason::FrameTooLarge);
            }
            if !stays(session, frame, frames) {
                match before {
                    Some(state) => decoder.state = state,
                    None => decoder.keep(payload, size),
                }
                break Stop::Elsewhere;
            }
            frames += 1;
            if let Err(error) = handler.frame(conn, session, frame) {
                break Stop::Failed(CloseReason::Failed(error));
            }
        }
        rest = &mut rest[size..];
        if should_yield() {
            break Stop::Blocked;
        }
    };
    if conn.reframed {
        decoder.reset();
    }

    *fed = Fed { consumed: total - rest.len(), frames };
    stop
}

const OUT_OF_RANGE: Stop =
    Stop::Failed(CloseReason::Malformed("the framing named bytes outside its input"));

/// Works out how far frame hooks may run before the next check.
#[inline(never)]
fn admit_frames(conn: &mut Conn<'_, '_>, decoder: &mut Decoder) -> bool {
    let this = &mut conn.0;
    this.flush();
    if core::mem::take(&mut this.reframed) {
        decoder.reset();
    }
    let slot = this.id.slot();
    let frames = match &mut this.side {
        Side::Engine(core) => core.frames_room(slot),
        Side::Worker(replies) => replies.frames_room(),
    };
    this.shortcut.update(|shortcut| *shortcut = this.framing.shortcut());
    if let Shortcut::Prefix(prefix) = *this.shortcut {
        this.stamp.set(Stamp::new(prefix, this.max_frame.min(Encoder::BORROW_FROM - 1)));
    }
    this.frames_limit = frames.min(STAGE_BATCH);
    this.open_stage();
    frames > 0
}
