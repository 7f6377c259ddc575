//! What a hook's calls go to.

use core::fmt;

use super::command::Command;
use crate::framing::Framing;
use crate::wait::Wait;
use crate::{ConnId, Error, Instant};

/// What a hook can ask about all of a server's connections. An engine that works alone answers
/// from its own tables, and a [`Cluster`](crate::cluster::Cluster) answers for several.
pub trait Directory {
    /// How many connections are open. Those that are closing do not count.
    fn connection_count(&self) -> usize;

    /// The next open connection, by engine and then by slot.
    fn next_connection(&self, after: Option<ConnId>) -> Option<ConnId>;

    /// How many members `group` has.
    fn group_len(&self, group: u64) -> usize;
}

/// Carries out, or records, what one hook asks for. "Its" means of the hook's own connection.
pub(crate) trait Host<'m> {
    fn now(&self) -> Instant;

    fn directory(&self) -> &dyn Directory;

    /// How many bytes of replies frame hooks may start on before this must be asked again.
    fn admit_frames(&mut self) -> Result<usize, Wait>;

    /// How many bytes [`push_replies`](Self::push_replies) is sure to take.
    fn reply_room(&self) -> usize;

    /// Queues encoded frames, for which there was [room](Self::reply_room).
    fn push_replies(&mut self, frames: &[u8]);

    /// Queues one encoded frame, whose second part may be the payload's own bytes.
    fn reply(&mut self, frame: [&[u8]; 3]) -> Result<(), Error>;

    /// The bytes in its output.
    fn queued(&self) -> usize;

    /// `scratch` is for encoding a frame.
    fn submit(&mut self, command: Command<'_>, scratch: &mut [u8]) -> Result<(), Error>;

    fn set_framing(&mut self, framing: &'static dyn Framing);

    fn partner(&self) -> Option<ConnId>;

    fn tie(&mut self, partner: ConnId) -> Result<(), Error>;

    fn connect(&mut self, target: &dyn fmt::Display, tag: u64) -> Result<ConnId, Error>;
}
