//! What runs behind a [`Server`](crate::Server): its threads, and how they reach each other.
//!
//! `threads` starts an `event_loop` on each I/O thread. That thread's part of the server is a shard.

mod acceptor;
mod addresses;
mod client;
mod connect_thread;
mod connector;
mod descriptors;
mod directory;
mod endpoint;
mod event_loop;
mod exchange;
mod fit;
mod framings;
mod group_table;
mod happy_eyeballs;
mod host;
mod inbox;
mod jobs;
mod notifier;
mod resolver;
pub(crate) mod role;
mod settings;
mod shard;
mod shared;
mod sizing;
#[cfg(unix)]
mod socket_file;
mod stop;
mod threads;
mod unix_backlog;

pub(crate) use self::endpoint::{Endpoint, ListenOn, ListenerSettings};
pub(crate) use self::inbox::Sender;
pub(crate) use self::settings::{ConnectionLimits, DEFAULT_MAX_CONNECTIONS, Reserve, Settings};
pub(crate) use self::shared::Shared;
pub use self::sizing::MemoryBudget;
pub(crate) use self::sizing::Plan;
pub(crate) use self::stop::Stop;
pub(crate) use self::threads::Runtime;
