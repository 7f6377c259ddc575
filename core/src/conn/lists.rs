//! Queues of connections, where a connection is in one at most.

use bytemuck::{Pod, Zeroable};

use crate::id::SlotId;
use crate::memory::{Arena, words};
use crate::pool::{Link, List, Ref};

/// `N` first-in, first-out lists, known by their numbers.
pub(crate) struct SlotLists<'m, const N: usize> {
    nodes: &'m mut [Node],
    lists: [List; N],
    lens: [u32; N],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Node {
    link: Link,
    list: Ref,
}

impl<'m, const N: usize> SlotLists<'m, N> {
    pub const fn words(slots: usize) -> usize {
        words::<Node>(slots)
    }

    pub fn new(slots: usize, arena: &mut Arena<'m>) -> Self {
        Self { nodes: arena.zeroed(slots), lists: [List::zeroed(); N], lens: [0; N] }
    }

    #[inline]
    pub fn list_of(&self, slot: SlotId) -> Option<usize> {
        self.nodes[slot].list.get()
    }

    #[inline]
    pub fn front(&self, list: usize) -> Option<SlotId> {
        self.lists[list].front().map(SlotId::new)
    }

    #[inline]
    pub fn len(&self, list: usize) -> usize {
        self.lens[list] as usize
    }

    /// Takes a connection out of its list, and puts it at the back of `list`.
    pub fn move_to(&mut self, slot: SlotId, list: Option<usize>) {
        let new = list.map_or(Ref::NONE, Ref::to);
        if let Some(old) = core::mem::replace(&mut self.nodes[slot].list, new).get() {
            self.lists[old].remove(self.nodes, |node| &mut node.link, slot.index());
            self.lens[old] -= 1;
        }
        if let Some(list) = list {
            self.lists[list].push(self.nodes, |node| &mut node.link, slot.index());
            self.lens[list] += 1;
        }
    }
}
