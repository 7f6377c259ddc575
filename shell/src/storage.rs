//! An engine's memory, from the heap.

use std::io;

use millpond_core::engine::{DeferredMessage, Slot};
use millpond_core::pool::{BlockRecord, Entry};
use millpond_core::{Capacity, Storage};

/// Memory for a [`millpond_core::Engine`] that you drive yourself, sized at run time. Buffers
/// become resident only once they are used.
///
/// ```
/// use millpond::{HeapStorage, Lines};
/// use millpond_core::{Capacity, Config, Engine, handler_fn};
///
/// let echo = handler_fn(|conn, line| conn.send(line));
/// let mut storage = HeapStorage::new(Capacity::fit(100, 1024, 1026, 1 << 20).unwrap())?;
/// let engine = Engine::new(&echo, Config::new(&Lines::LF), storage.lend());
/// assert!(engine.is_empty());
/// # std::io::Result::Ok(())
/// ```
pub struct HeapStorage<'m, S, M = ()> {
    capacity: Capacity,
    slots: Vec<Entry<Slot<'m>>>,
    sessions: Vec<Option<S>>,
    records: Vec<BlockRecord<'m>>,
    messages: Vec<DeferredMessage<M>>,
    words: Box<[u64]>,
}

impl<'m, S, M> HeapStorage<'m, S, M> {
    /// Reserves the memory.
    pub fn new(capacity: Capacity) -> io::Result<Self> {
        fn table<T: Default>(len: usize) -> Vec<T> {
            std::iter::repeat_with(T::default).take(len).collect()
        }

        let words = bytemuck::allocation::try_zeroed_slice_box(capacity.words()).map_err(|()| {
            io::Error::new(io::ErrorKind::OutOfMemory, "cannot reserve that much; lower the memory")
        })?;
        Ok(Self {
            capacity,
            slots: table(capacity.connections),
            sessions: table(capacity.connections),
            records: bytemuck::zeroed_vec(capacity.records()),
            messages: table(capacity.messages),
            words,
        })
    }

    /// Lends it all to one engine, for good.
    pub fn lend(&'m mut self) -> Storage<'m, S, M> {
        let Self { capacity, slots, sessions, records, messages, words } = self;
        Storage { capacity: *capacity, slots, sessions, records, messages, words }
    }
}
