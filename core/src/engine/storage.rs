//! The memory that an engine borrows.

use super::capacity::Capacity;
use super::messages::DeferredMessage;
use crate::conn::Connection;
use crate::pool::{BlockRecord, Entry};

/// All the memory of an [`Engine`](crate::Engine) whose sessions are `S` and messages are `M`.
///
/// ```
/// use millpond_core::engine::Slot;
/// use millpond_core::pool::{BlockRecord, Entry};
/// use millpond_core::{Capacity, Storage};
///
/// const CAPACITY: Capacity = Capacity::minimal(2, 64, 66);
/// let storage: Storage<()> = Storage {
///     capacity: CAPACITY,
///     slots: &mut [const { Entry::new(Slot::new()) }; CAPACITY.connections],
///     sessions: &mut [None; CAPACITY.connections],
///     records: &mut [const { BlockRecord::new() }; CAPACITY.records()],
///     messages: &mut [],
///     words: &mut [0; CAPACITY.words()],
/// };
/// ```
pub struct Storage<'m, S, M = ()> {
    /// The sizes that the other fields must match.
    pub capacity: Capacity,
    /// One for each connection.
    pub slots: &'m mut [Entry<Connection<'m>>],
    /// One for each connection.
    pub sessions: &'m mut [Option<S>],
    /// [`Capacity::records`] of them.
    pub records: &'m mut [BlockRecord<'m>],
    /// [`Capacity::messages`] of them.
    pub messages: &'m mut [DeferredMessage<M>],
    /// [`Capacity::words`] of them, for buffers and tables. If they start as zeros, a part is
    /// written only once it is needed.
    pub words: &'m mut [u64],
}
