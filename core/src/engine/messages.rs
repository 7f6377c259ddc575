//! Messages that wait for their connections to come back from workers.

use crate::id::SlotId;
use crate::memory::{Arena, words};
use crate::pool::{Link, List, Node, Ref, Table, Usage};

/// The place of one waiting message. [`Storage`](crate::Storage) has a table of them.
#[derive(Debug)]
pub struct DeferredMessage<M> {
    message: Option<M>,
    link: Link,
}

pub(super) struct Messages<'m, M> {
    table: Table<'m, DeferredMessage<M>>,
    /// Each connection's, oldest first.
    lists: &'m mut [List],
}

/// The words that [`Messages`] takes.
pub(super) const fn words_for(slots: usize) -> usize {
    words::<List>(slots)
}

impl<M> DeferredMessage<M> {
    /// An empty place.
    pub const fn new() -> Self {
        Self { message: None, link: Link::NONE }
    }
}

impl<M> Default for DeferredMessage<M> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'m, M> Messages<'m, M> {
    pub fn new(places: &'m mut [DeferredMessage<M>], slots: usize, arena: &mut Arena<'m>) -> Self {
        Self { table: Table::new(places), lists: arena.zeroed(slots) }
    }

    pub fn push(&mut self, slot: SlotId, message: M) -> Result<(), M> {
        let Some(place) = self.table.take() else { return Err(message) };
        self.table[place].message = Some(message);
        self.lists[slot].push(&mut self.table, |place| &mut place.link, place);
        Ok(())
    }

    pub fn usage(&self) -> Usage {
        self.table.usage()
    }

    pub fn has_any(&self, slot: SlotId) -> bool {
        self.lists.get(slot.index()).is_some_and(|list| !list.is_empty())
    }

    pub fn pop(&mut self, slot: SlotId) -> Option<M> {
        let place = self.lists.get(slot.index())?.front()?;
        self.lists[slot].remove(&mut self.table, |place| &mut place.link, place);
        self.table.remove(place);
        self.table[place].message.take()
    }
}

impl<M> Node for DeferredMessage<M> {
    fn next(&mut self) -> &mut Ref {
        self.link.next_mut()
    }
}
