//! What each engine publishes about its connections and groups.

use crate::framing::Framing;
use crate::handler::{Command, Directory};
use crate::{CloseReason, ConnId, Error};

/// The facts that an engine publishes to, and reads from, the server's other threads. Frames do
/// not pass through it: they travel as [commands](Command).
pub trait Cluster: Directory + Sync {
    /// How many engines there are.
    fn engines(&self) -> usize;

    /// Records a connection's status. Only its own engine calls this.
    fn publish(&self, conn: ConnId, status: Status);

    /// The last status published for `conn`; `Closed` for an id that is stale or made up.
    fn status(&self, conn: ConnId) -> Status;

    /// Reserves a slot of `engine` for an outbound connection, if one is not promised to a client.
    fn claim_slot(&self, engine: u8) -> bool;

    /// Notes that a connection has gone. Its slot is free, unless the generation in its id was the
    /// last. `outbound` says which kind of claim ends, which a tied pair may have swapped.
    fn release_slot(&self, conn: ConnId, outbound: bool, reason: CloseReason);

    /// Notes the framing that a connection starts with, before it is published.
    fn note_first_framing(&self, conn: ConnId, framing: &dyn Framing);

    /// Notes that a connection has changed to `framing`.
    fn note_framing(&self, conn: ConnId, framing: &'static dyn Framing);

    /// Refuses a payload that the framing of `to` cannot carry, or with `None` that none of the
    /// server's framings can.
    fn check_payload(&self, to: Option<ConnId>, payload: &[u8]) -> Result<(), Error>;

    /// Applies [`GroupStats::update`] to a group. If that ends a wait, it must change
    /// [`catch_ups`](Self::catch_ups) and wake every engine.
    fn update_group(&self, group: u64, from: Option<Lag>, to: Option<Lag>);

    /// A group's counts.
    fn group_stats(&self, group: u64) -> GroupStats;

    /// Whether any group may have a member at the lag limit. This is asked for each broadcast.
    fn any_at_limit(&self) -> bool;

    /// A number that changes whenever a group's senders may go on.
    fn catch_ups(&self) -> u32;
}

/// What a connection takes from other threads. [`accept`] applies it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Anything.
    Open,
    /// No frames, until some of its output is written.
    Full,
    /// Only an abort.
    Closing,
    /// Nothing.
    Closed,
}

/// How far a member is behind on its output. [`GroupStats`] has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Lag {
    /// Less than the watermark.
    CaughtUp,
    /// More than that. Nobody else notices.
    Behind,
    /// The lag limit. Senders that can wait do so, until it catches up or is reset.
    AtLimit,
    /// Half as much again. Broadcasts whose senders cannot wait are refused.
    OverLimit,
}

/// How many members a group has, with each [`Lag`].
///
/// ```
/// use millpond_core::cluster::{GroupStats, Lag};
///
/// let mut stats = GroupStats::default();
/// stats.update(None, Some(Lag::AtLimit));
/// assert_eq!((stats.members(), stats.worst()), (1, Lag::AtLimit));
/// assert!(stats.update(Some(Lag::AtLimit), Some(Lag::Behind)));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct GroupStats([u32; 4]);

impl Status {
    /// Whether hooks still run for it.
    pub fn is_open(self) -> bool {
        matches!(self, Self::Open | Self::Full)
    }
}

impl Lag {
    pub(crate) const ALL: [Self; 4] =
        [Self::CaughtUp, Self::Behind, Self::AtLimit, Self::OverLimit];
}

impl GroupStats {
    /// All its members.
    pub fn members(&self) -> usize {
        self.0.iter().sum::<u32>() as usize
    }

    /// The lag of the member that is furthest behind.
    pub fn worst(&self) -> Lag {
        Lag::ALL[self.0.iter().rposition(|&count| count > 0).unwrap_or(0)]
    }

    /// Whether some member keeps up.
    pub fn has_prompt_member(&self) -> bool {
        self.0[Lag::CaughtUp as usize] > 0
    }

    /// Moves one member from one lag to another, where `None` is outside the group. Says whether
    /// that ends its senders' wait.
    pub fn update(&mut self, from: Option<Lag>, to: Option<Lag>) -> bool {
        if let Some(lag) = from {
            self.0[lag as usize] -= 1;
        }
        if let Some(lag) = to {
            self.0[lag as usize] += 1;
        }
        from >= Some(Lag::AtLimit) && self.worst() < Lag::AtLimit
    }

    pub(crate) fn merge(self, other: Self) -> Self {
        Self(core::array::from_fn(|lag| self.0[lag] + other.0[lag]))
    }
}

/// Decides whether a command is accepted for an engine on another thread, which will then carry
/// it out whatever it finds. Hooks, workers and handles all ask this.
///
/// # Errors
/// Those of [`Context::send_to`](crate::Context::send_to) and its siblings.
pub fn accept(cluster: &dyn Cluster, command: &Command<'_>, max_frame: usize) -> Result<(), Error> {
    if command.payload().len() > max_frame {
        return Err(Error::TooLarge);
    }
    let Some(to) = command.addressee() else {
        let Command::Broadcast(broadcast) = command else { return Ok(()) };
        return cluster.check_payload(None, broadcast.payload);
    };
    // Before the status, since a slot that is reused meanwhile has another connection's framing.
    let carried = match command {
        Command::Send { payload, .. } => cluster.check_payload(Some(to), payload),
        _ => Ok(()),
    };
    match (cluster.status(to), command) {
        (Status::Closing, Command::Abort(_)) => Ok(()),
        (Status::Closing | Status::Closed, _) => Err(Error::Closed),
        (Status::Full, Command::Send { .. }) => carried.and(Err(Error::Full)),
        (Status::Open | Status::Full, _) => carried,
    }
}
