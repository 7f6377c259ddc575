//! Pools of objects and of byte blocks, in memory that is lent once or static.

mod blocks;
mod free_list;
mod list;
mod objects;
mod reset;
mod shared;

pub use blocks::{Block, BlockPool, BlockRecord};
pub use free_list::Usage;
pub(crate) use free_list::{Node, Table};
pub(crate) use list::{Link, List, Ref};
pub use objects::{Entry, Id, Pool, Stale};
pub use reset::Reset;
pub use shared::{Pooled, StaticPool};
