//! One connection's state, in parts, and the table of all of them.

mod connection;
mod lists;
mod pending;
mod phase;
mod receiver;
mod sender;
mod table;

pub use connection::Connection;
pub(crate) use connection::{JobState, Step};
pub(crate) use lists::SlotLists;
pub(crate) use pending::Pending;
pub(crate) use phase::Phase;
pub(crate) use receiver::{Demand, InputMemory};
pub(crate) use table::Connections;
