//! What several engines and their workers exchange. One engine with no workers needs none of it.
//!
//! A runtime that spreads a server over threads gives each [`Engine`] a number and one shared
//! [`Cluster`], through [`Config::cluster`](crate::Config::cluster). Then, in each turn:
//!
//! | It takes | From | And gives it to |
//! |---|---|---|
//! | each [`Command`] | [`Engine::outbox`] | [`Engine::deliver`] of each engine that it [goes to](Command::goes_to), in order |
//! | each [`Job`] | [`Engine::poll_job`] | a worker to [run](Job::run), and then [`Engine::finish_job`] |
//!
//! Any other thread can send too: it has [`accept`] check a command, and delivers it likewise.
//! The `millpond` crate is such a runtime.

mod facts;
mod job;

pub use facts::{Cluster, GroupStats, Lag, Status, accept};
pub use job::Job;
pub(crate) use job::{JobLimits, JobSpec};

#[cfg(doc)]
use crate::Engine;
pub use crate::handler::{Broadcast, Command, Directory};
