//! Encodes a hook's replies, and gathers small ones so that they reach its host in one piece.

use super::command::Command;
use super::host::Host;
use crate::Error;
use crate::features::FAST_PATHS;
use crate::framing::{Encoder, Framing, Lines, PrefixWriter, Raw, Shape, encode, total_len};
use crate::wait::Wait;

/// Staged replies are queued at this size, while they are still in the first-level cache.
const STAGE_BATCH: usize = 16 * 1024;

pub(crate) struct Replies<'a, 'm> {
    host: &'a mut dyn Host<'m>,
    framing: &'m dyn Framing,
    /// The framing's, once frame hooks have been admitted.
    shape: Shape,
    prefix: PrefixWriter,
    /// The framing has changed, and the frame loop's decoder does not know yet.
    reframed: bool,
    max_frame: usize,
    stage: &'a mut [u8],
    /// A payload that comes in parts is put together here.
    draft: &'a mut [u8],
    staged: usize,
    /// How much of the stage the host is sure to take.
    stage_limit: usize,
    /// Frame hooks may run, with no other check, while less than this is staged.
    frames_limit: usize,
}

impl<'a, 'm> Replies<'a, 'm> {
    /// `scratch` has room for a frame on the wire, and then for a payload of `max_frame`.
    #[inline]
    pub fn new(
        host: &'a mut dyn Host<'m>,
        framing: &'m dyn Framing,
        scratch: &'a mut [u8],
        max_frame: usize,
    ) -> Self {
        let (stage, draft) = scratch.split_at_mut(scratch.len() - max_frame);
        Self {
            host,
            framing,
            shape: Shape::Other,
            prefix: PrefixWriter::NONE,
            reframed: false,
            max_frame,
            stage,
            draft,
            staged: 0,
            stage_limit: 0,
            frames_limit: 0,
        }
    }

    #[inline]
    pub fn host(&self) -> &dyn Host<'m> {
        self.host
    }

    /// The host, once it has all that is staged. The limits are worked out again after any change.
    #[inline]
    pub fn flush(&mut self) -> &mut dyn Host<'m> {
        (self.stage_limit, self.frames_limit) = (0, 0);
        if FAST_PATHS && self.staged > 0 {
            self.host.push_replies(&self.stage[..core::mem::take(&mut self.staged)]);
        }
        self.host
    }

    #[inline]
    pub fn framing(&self) -> &'m dyn Framing {
        self.framing
    }

    #[inline]
    pub fn shape(&self) -> Shape {
        if FAST_PATHS { self.shape } else { Shape::Other }
    }

    #[inline]
    pub fn max_frame(&self) -> usize {
        self.max_frame
    }

    pub fn queued(&self) -> usize {
        self.host.queued() + self.staged
    }

    pub fn set_framing(&mut self, framing: &'static dyn Framing) {
        self.flush().set_framing(framing);
        (self.framing, self.reframed) = (framing, true);
        (self.shape, self.prefix) = (Shape::Other, PrefixWriter::NONE);
    }

    /// Whether the framing has changed since the last call.
    #[inline]
    pub fn take_reframed(&mut self) -> bool {
        core::mem::take(&mut self.reframed)
    }

    /// Whether another frame hook may run without asking the host.
    #[inline(always)]
    pub fn is_admitted(&self) -> bool {
        self.staged < self.frames_limit
    }

    /// Asks the host how far frame hooks may run.
    #[inline(never)]
    pub fn admit_frames(&mut self) -> Result<(), Wait> {
        self.frames_limit = self.flush().admit_frames()?.min(STAGE_BATCH);
        if FAST_PATHS {
            self.shape = self.framing.shape();
            if let Shape::Prefixed(prefix) = self.shape {
                self.prefix =
                    PrefixWriter::new(prefix, self.max_frame.min(Encoder::BORROW_FROM - 1));
            }
        }
        self.open_stage();
        Ok(())
    }

    pub fn submit(&mut self, command: Command<'_>) -> Result<(), Error> {
        self.flush();
        self.host.submit(command, self.stage)
    }

    #[inline(always)]
    pub fn send(&mut self, payload: &[u8]) -> Result<(), Error> {
        match self.stage_prefixed(payload.len()) {
            Some(room) => room.copy_from_slice(&payload[..room.len()]),
            None => {
                cold_path();
                return self.send_framed(payload);
            }
        }
        Ok(())
    }

    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub fn send_parts(&mut self, parts: &[&[u8]]) -> Result<(), Error> {
        let len = total_len(parts);
        match self.stage_prefixed(len) {
            Some(room) => _ = join(parts, room),
            None => return self.send_draft(len, |room| join(parts, room), Self::send),
        }
        Ok(())
    }

    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub fn send_raw(&mut self, bytes: &[u8]) -> Result<(), Error> {
        match self.stage_raw(bytes.len()) {
            Some(room) => room.copy_from_slice(bytes),
            None => return self.send_unstaged(bytes, &Raw),
        }
        Ok(())
    }

    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub fn send_raw_parts(&mut self, parts: &[&[u8]]) -> Result<(), Error> {
        let len = total_len(parts);
        match self.stage_raw(len) {
            Some(room) => _ = join(parts, room),
            None => return self.send_draft(len, |room| join(parts, room), Self::send_raw),
        }
        Ok(())
    }

    /// The draft holds other connections' bytes, so `write` must set every one that it counts.
    #[cfg_attr(feature = "fast-paths", inline(always))]
    pub fn send_draft(
        &mut self,
        max_len: usize,
        write: impl FnOnce(&mut [u8]) -> usize,
        send: impl FnOnce(&mut Self, &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let len = write(self.draft.get_mut(..max_len).ok_or(Error::TooLarge)?);
        if len > max_len {
            return Err(Error::TooLarge);
        }
        let draft = core::mem::take(&mut self.draft);
        let result = send(self, &draft[..len]);
        self.draft = draft;
        result
    }

    #[inline(always)]
    fn open_stage(&mut self) {
        if FAST_PATHS {
            self.stage_limit = self.host.reply_room().min(self.stage.len());
        }
    }

    #[inline(never)]
    fn send_framed(&mut self, payload: &[u8]) -> Result<(), Error> {
        let framing = self.framing;
        let staged = match self.shape() {
            Shape::Lines { crlf } => {
                self.stage(payload, if crlf { &Lines::CRLF } else { &Lines::LF })
            }
            _ => self.stage(payload, framing),
        };
        if staged { Ok(()) } else { self.send_unstaged(payload, framing) }
    }

    /// Stages a length prefix and returns the room for its payload, if that is the framing and the
    /// frame is small and sure to be taken from there.
    #[inline(always)]
    fn stage_prefixed(&mut self, len: usize) -> Option<&mut [u8]> {
        let width = self.prefix.width_for(len).filter(|_| FAST_PATHS)?;
        // With these bounds, which change nothing, the optimiser drops every check but two.
        let (start, len) = (self.staged as u32 as usize, len % Encoder::BORROW_FROM);
        let end = start + width + len;
        if end > self.stage_limit {
            return None;
        }
        let room = self.stage.get_mut(start..start + Encoder::BORROW_FROM + 16)?;
        *room.first_chunk_mut()? = self.prefix.word(len as u16);
        self.staged = end;
        Some(&mut room[width..][..len])
    }

    /// Stages room for a few bytes, if they are sure to be taken from there.
    #[inline(always)]
    fn stage_raw(&mut self, len: usize) -> Option<&mut [u8]> {
        if !FAST_PATHS || len >= Encoder::BORROW_FROM || len > self.max_frame {
            return None;
        }
        // An empty send to a connection that is closing must fail too.
        let end = Some(self.staged + len).filter(|&end| end < self.stage_limit)?;
        let room = self.stage.get_mut(self.staged..end)?;
        self.staged = end;
        Some(room)
    }

    /// Adds a small frame to the stage, if it is sure to be taken from there.
    #[inline(always)]
    fn stage<F: Framing + ?Sized>(&mut self, payload: &[u8], framing: &F) -> bool {
        if FAST_PATHS
            && payload.len() < Encoder::BORROW_FROM
            && payload.len() <= self.max_frame
            && self.staged < self.stage_limit
            && let Some(room) = self.stage.get_mut(self.staged..self.stage_limit)
        {
            let mut out = Encoder::new(room);
            if let Some(size) = framing.encode(payload, &mut out).ok().and_then(|()| out.copied()) {
                self.staged += size;
                return true;
            }
        }
        false
    }

    #[inline(never)]
    fn send_unstaged(&mut self, payload: &[u8], framing: &dyn Framing) -> Result<(), Error> {
        self.flush();
        if payload.len() > self.max_frame {
            return Err(Error::TooLarge);
        }
        self.host.reply(encode(framing, payload, self.stage)?)?;
        self.open_stage();
        Ok(())
    }
}

/// Lays a branch out away from the one that should need no jump.
#[cold]
#[inline]
fn cold_path() {}

/// Copies the parts into `room`, which they fill, and returns its length.
#[inline(always)]
fn join(parts: &[&[u8]], mut room: &mut [u8]) -> usize {
    let len = room.len();
    for part in parts {
        let here;
        (here, room) = room.split_at_mut(part.len());
        here.copy_from_slice(part);
    }
    len
}
