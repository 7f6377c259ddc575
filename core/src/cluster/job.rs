//! Frames that are handled on a worker.
//!
//! A job is one more outstanding operation. It takes the session and a copy of the input, and
//! brings back the session, how much input it used, and what its hooks asked for, as commands.

use core::fmt;
use core::ops::Range;

use super::facts::{Cluster, accept};
use crate::framing::{Decoder, Framing, measure, total_len};
use crate::guard::{Guard, guarded};
use crate::handler::{Command, Directory, Handled, Host, Replies, Route, Stop, run_frames};
use crate::pool::Block;
use crate::wait::Wait;
use crate::{CloseReason, Conn, ConnId, Error, Handler, Instant};

/// A batch of one connection's frames, from [`Engine::poll_job`](crate::Engine::poll_job).
/// [Run](Self::run) it on any thread, then give it to
/// [`Engine::finish_job`](crate::Engine::finish_job).
#[must_use = "the connection waits until its job comes back"]
pub struct Job<'m, S> {
    session: S,
    spec: JobSpec<'m>,
    /// The input, then the commands.
    block: Block<'m>,
    result: JobResult,
}

/// The engine's state as it was when the job left.
#[derive(Clone, Copy)]
pub(crate) struct JobSpec<'m> {
    pub conn: ConnId,
    pub partner: Option<ConnId>,
    pub framing: &'m dyn Framing,
    pub cluster: &'m dyn Cluster,
    pub guard: Guard,
    pub now: Instant,
    pub limits: JobLimits,
    pub input_len: usize,
    /// The bytes in the connection's output.
    pub queued: usize,
    /// How many bytes of replies frame hooks may start on. It is at least 1.
    pub room: usize,
}

/// What a job did.
pub(crate) struct JobResult {
    pub decoder: Decoder,
    pub handled: Handled,
    /// Where in its block the commands are.
    pub commands: Range<usize>,
    pub new_framing: Option<&'static dyn Framing>,
    pub failure: Option<CloseReason>,
}

/// The sizes of a job's block.
#[derive(Clone, Copy)]
pub(crate) struct JobLimits {
    pub max_frame: usize,
    pub max_wire: usize,
    /// Input that it takes after its first frame, and commands that it gathers before its last.
    pub batch: usize,
}

/// Records what hooks ask for on a worker.
struct Recorder<'a, 'm> {
    spec: &'a JobSpec<'m>,
    commands: &'a mut [u8],
    len: usize,
    /// The bytes sent to its own connection, and to the one that it is paced by.
    replied: usize,
    paced: usize,
    /// The job ends with the hook that sets any of these three.
    new_framing: Option<&'static dyn Framing>,
    paused: bool,
    end: Option<Command<'static>>,
}

/// Room that is kept for the change of framing, the pause and the close, so that they cannot fail.
const LAST_COMMANDS: usize = 3 * Command::HEADER;
const UNSUPPORTED: Error = Error::Unsupported("a worker cannot connect or tie");

impl JobLimits {
    pub const fn block_size(&self) -> usize {
        self.max_input() + self.batch + self.reply_room() + LAST_COMMANDS + Command::HEADER
    }

    const fn max_input(&self) -> usize {
        self.max_wire + self.batch
    }

    /// Room for a largest frame's worth of replies, with the headers of their commands.
    const fn reply_room(&self) -> usize {
        self.max_wire + self.max_wire / 32 + 8 * Command::HEADER
    }
}

impl<'m, S> Job<'m, S> {
    /// The connection whose frames these are.
    pub fn conn(&self) -> ConnId {
        self.spec.conn
    }

    /// Runs the frame hook for each frame, once, until the reply room is full or `should_yield`
    /// says to stop. Frames that are left go into a later job.
    ///
    /// # Panics
    /// If `scratch` is shorter than [`Capacity::scratch_len`](crate::Capacity::scratch_len).
    pub fn run<M, H: Handler<M, Session = S>>(
        &mut self,
        handler: &H,
        scratch: &mut [u8],
        should_yield: impl FnMut() -> bool,
    ) {
        let Self { session, spec, block, result } = self;
        if result.commands.start > 0 {
            return;
        }
        // The commands start on the cache line after the input, so a small job touches one page.
        let start = spec.input_len.next_multiple_of(64).min(spec.limits.max_input());
        let (input, commands) = block.split_at_mut(start);
        let (input, mut recorder) = (&mut input[..spec.input_len], Recorder::new(spec, commands));

        // A staged batch becomes one command, which must not exceed a largest frame: that is all
        // the room that the engine is sure to find for it.
        let JobLimits { max_frame, max_wire, .. } = spec.limits;
        let scratch = &mut scratch[..max_wire + max_frame];
        let mut conn =
            Conn::new(spec.conn, Replies::new(&mut recorder, spec.framing, scratch, max_frame));
        let outcome = guarded(spec.guard, || {
            let decoder = &mut result.decoder;
            run_frames((handler, Route::Worker), &mut conn, session, decoder, input, should_yield)
        });
        conn.replies().flush();

        let (handled, stop) =
            outcome.unwrap_or((Handled::default(), Stop::Failed(CloseReason::Panicked)));
        if let Stop::Failed(reason) = stop {
            result.failure = Some(reason);
        }
        (result.handled, result.new_framing) = (handled, recorder.new_framing);
        result.commands = start..start + recorder.finish();
    }

    /// A job whose input is at the start of `block`.
    pub(crate) fn new(session: S, spec: JobSpec<'m>, block: Block<'m>, decoder: Decoder) -> Self {
        let handled = Handled::default();
        let result =
            JobResult { decoder, handled, commands: 0..0, new_framing: None, failure: None };
        Self { session, spec, block, result }
    }

    /// Its session, its block, the length of its input and its result.
    pub(crate) fn into_parts(self) -> (S, Block<'m>, usize, JobResult) {
        (self.session, self.block, self.spec.input_len, self.result)
    }
}

impl<'a, 'm> Recorder<'a, 'm> {
    fn new(spec: &'a JobSpec<'m>, commands: &'a mut [u8]) -> Self {
        let (new_framing, end) = (None, None);
        Self { spec, commands, len: 0, replied: 0, paced: 0, new_framing, paused: false, end }
    }

    /// Adds the commands that come last, and returns the length of all.
    fn finish(mut self) -> usize {
        for command in self.paused.then_some(Command::Pause).into_iter().chain(self.end) {
            self.write(&[&command.to_bytes().0]);
        }
        self.len
    }

    /// The longest payload that one more command can have, plus one.
    fn room(&self) -> usize {
        (self.commands.len() - self.len).saturating_sub(LAST_COMMANDS + Command::HEADER)
    }

    fn record(&mut self, command: Command<'_>) -> Result<(), Error> {
        let (header, payload) = command.to_bytes();
        if payload.len() >= self.room() {
            return Err(Error::Full);
        }
        self.write(&[&header, payload]);
        Ok(())
    }

    fn record_reply(&mut self, parts: &[&[u8]]) {
        let len = total_len(parts);
        self.write(&[&Command::reply_header(len)]);
        self.write(parts);
        self.replied += len;
        self.paced += if self.spec.partner.is_none() { len } else { 0 };
    }

    /// Checks a frame for the job's own connection, whose change of framing the cluster hears of
    /// only when the job is back, and returns its size.
    fn check_own_frame(&self, payload: &[u8]) -> Result<usize, Error> {
        let size = measure(self.new_framing.unwrap_or(self.spec.framing), payload)?;
        let JobLimits { max_frame, max_wire, .. } = self.spec.limits;
        if payload.len() > max_frame || size > max_wire { Err(Error::TooLarge) } else { Ok(size) }
    }

    #[inline]
    fn write(&mut self, parts: &[&[u8]]) {
        for part in parts {
            self.commands[self.len..][..part.len()].copy_from_slice(part);
            self.len += part.len();
        }
    }
}

impl<'m> Host<'m> for Recorder<'_, 'm> {
    fn now(&self) -> Instant {
        self.spec.now
    }

    fn directory(&self) -> &dyn Directory {
        self.spec.cluster
    }

    fn admit_frames(&mut self) -> Result<usize, Wait> {
        let ended = self.paused || self.end.is_some() || self.new_framing.is_some();
        let room = (self.room() + Command::HEADER).saturating_sub(self.spec.limits.reply_room());
        let room = room.min(self.spec.room.saturating_sub(self.paced));
        if ended || room == 0 { Err(Wait::Event) } else { Ok(room) }
    }

    fn reply_room(&self) -> usize {
        if self.end.is_some() { 0 } else { self.room() }
    }

    fn push_replies(&mut self, frames: &[u8]) {
        self.record_reply(&[frames]);
    }

    fn reply(&mut self, frame: [&[u8]; 3]) -> Result<(), Error> {
        match total_len(&frame) {
            _ if self.end.is_some() => return Err(Error::Closed),
            size if size > self.spec.limits.max_wire => return Err(Error::TooLarge),
            size if size >= self.room() => return Err(Error::Full),
            _ => self.record_reply(&frame),
        }
        Ok(())
    }

    fn queued(&self) -> usize {
        self.spec.queued + self.replied
    }

    fn submit(&mut self, command: Command<'_>, _: &mut [u8]) -> Result<(), Error> {
        let JobSpec { conn, partner, cluster, limits, .. } = *self.spec;
        match command {
            Command::Abort(to) if to == conn => self.end = Some(Command::Abort(conn)),
            // A relay is paced by its partner's queue, and so is never refused by it.
            Command::Send { to, payload } if Some(to) == partner => {
                match accept(cluster, &command, limits.max_frame) {
                    Ok(()) | Err(Error::Full) => self.record(command)?,
                    refusal => return refusal,
                }
                self.paced += payload.len();
            }
            _ if matches!(command, Command::Broadcast(_))
                || command.addressee().is_some_and(|to| to != conn) =>
            {
                accept(cluster, &command, limits.max_frame)?;
                self.record(command)?;
            }
            _ if self.end.is_some() => return Err(Error::Closed),
            Command::Send { payload, .. } => {
                let size = self.check_own_frame(payload)?;
                self.record(command)?;
                self.replied += size;
                self.paced += size;
            }
            Command::Close(_) => self.end = Some(Command::Close(conn)),
            Command::Pause | Command::Resume => self.paused = command == Command::Pause,
            _ => self.record(command)?,
        }
        Ok(())
    }

    fn set_framing(&mut self, framing: &'static dyn Framing) {
        if self.new_framing.replace(framing).is_none() {
            self.write(&[&Command::Reframe.to_bytes().0]);
        }
    }

    fn partner(&self) -> Option<ConnId> {
        self.spec.partner
    }

    fn tie(&mut self, _: ConnId) -> Result<(), Error> {
        Err(UNSUPPORTED)
    }

    fn connect(&mut self, _: &dyn fmt::Display, _: u64) -> Result<ConnId, Error> {
        Err(UNSUPPORTED)
    }
}
