//! Where one connection is in its input.

use core::ops::Range;

use super::format::{DecodeState, Decoded, FrameError, Framing, Shape};
use crate::features::THREADS;

/// A framing's state for one connection, and how much input the next frame needs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Decoder {
    state: DecodeState,
    /// Input shorter than this is not worth decoding.
    need: u32,
    /// The payload of a frame of `need` bytes that waits for a worker. It is not decoded twice,
    /// because decoding may have rewritten it.
    deferred: Option<(u32, u32)>,
}

impl Decoder {
    pub const NEW: Self =
        Self { state: DecodeState { scanned: 0, words: [0; 3] }, need: 1, deferred: None };

    /// How long the input must be before it is worth a look.
    #[inline]
    pub fn need(&self) -> usize {
        self.need as usize
    }

    /// Whether the next frame is decoded already, and waits for a worker.
    #[inline]
    pub fn is_deferred(&self) -> bool {
        THREADS && self.deferred.is_some()
    }

    /// Whether the next frame may be cut with no help from the framing. If it is, call
    /// [`finish_frame`](Self::finish_frame).
    #[inline(always)]
    pub fn is_at_start(&self) -> bool {
        !self.is_deferred() && self.state.scanned == 0
    }

    /// Asks `framing` for the next frame, and checks that its answer lies within the input.
    #[inline(always)]
    pub fn decode(
        &mut self,
        framing: &dyn Framing,
        input: &mut [u8],
        max_frame: usize,
    ) -> Result<Decoded, FrameError> {
        let decoded = match self.deferred.take().filter(|_| THREADS) {
            Some((start, end)) => {
                Decoded::Frame { payload: start as usize..end as usize, size: self.need() }
            }
            None => framing.decode(&mut self.state, input, max_frame)?,
        };
        let (payload, size) = match &decoded {
            Decoded::Frame { payload, size } => (payload.clone(), *size),
            Decoded::Skip(size) => (0..0, *size),
            Decoded::Incomplete { need } => {
                self.need = (*need).max(input.len() + 1).try_into().unwrap_or(u32::MAX);
                return Ok(decoded);
            }
        };
        let frame = input.get(..size).filter(|frame| !frame.is_empty());
        match frame.and_then(|frame| frame.get(payload)) {
            None => return Err(FrameError::Malformed("the framing named bytes outside its frame")),
            Some(payload) if payload.len() > max_frame => return Err(FrameError::TooLarge),
            Some(_) => self.finish_frame(),
        }
        Ok(decoded)
    }

    #[inline(always)]
    pub fn finish_frame(&mut self) {
        (self.state.scanned, self.need) = (0, 1);
    }

    /// Keeps the frame that was just decoded, for the next call of [`decode`](Self::decode).
    pub fn defer(&mut self, payload: Range<usize>, size: usize) {
        (self.deferred, self.need) =
            (Some((payload.start as u32, payload.end as u32)), size as u32);
    }

    /// Forgets what the old framing knew. A frame that it has decoded stays a frame.
    pub fn reset(&mut self) {
        if !self.is_deferred() {
            self.need = 1;
        }
        self.state = DecodeState::default();
    }

    /// Raises the need past `bytes`, which are at `offset` in the input, if `shape` shows that the
    /// frame cannot end in them. It stops short of `max_frame`, which the framing must see.
    pub fn skip_unterminated(
        &mut self,
        shape: Shape,
        offset: usize,
        bytes: &[u8],
        max_frame: usize,
    ) {
        let terminator = match shape {
            Shape::Terminated(byte) => byte,
            Shape::Lines { .. } => b'\n',
            Shape::Other | Shape::Prefixed(_) => return,
        };
        let unseen = (self.need() - 1).checked_sub(offset).and_then(|seen| bytes.get(seen..));
        let end = offset + bytes.len();
        // At the start of a frame, the framing may have junk to skip or to refuse.
        if self.need > 1
            && end < max_frame
            && !self.is_deferred()
            && unseen.is_some_and(|unseen| memchr::memchr(terminator, unseen).is_none())
        {
            self.need = end as u32 + 1;
        }
    }
}
