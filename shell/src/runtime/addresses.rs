//! The limit on connections from one address.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Mutex;

use millpond_core::ConnId;

use super::sizing::Plan;
use crate::sync::lock;

pub(crate) struct AddressLimit {
    limit: usize,
    table: Mutex<Table>,
}

struct Table {
    /// The map is at most half full, so it clears deleted entries in place and never grows.
    counts: HashMap<IpAddr, usize>,
    /// Each connection's address, by I/O thread and slot.
    owners: Vec<Vec<Option<IpAddr>>>,
    refused: u64,
}

impl AddressLimit {
    pub fn new(limit: usize, plan: &Plan) -> Self {
        let owners: Vec<_> =
            plan.shards().iter().map(|shard| vec![None; shard.capacity.connections]).collect();
        let counts = HashMap::with_capacity(2 * (owners.iter().map(Vec::len).sum::<usize>() + 1));
        Self { limit, table: Mutex::new(Table { counts, owners, refused: 0 }) }
    }

    /// Counts one more client from `address`, unless it is at the limit.
    pub fn admit(&self, address: IpAddr) -> bool {
        let mut table = lock(&self.table);
        let count = table.counts.entry(address).or_default();
        let admitted = *count < self.limit;
        *count += usize::from(admitted);
        table.refused += u64::from(!admitted);
        admitted
    }

    /// Notes which connection an admitted client became.
    pub fn assign(&self, conn: ConnId, address: IpAddr) {
        lock(&self.table).owners[usize::from(conn.engine())][conn.slot()] = Some(address);
    }

    /// Stops counting a connection that has closed.
    pub fn remove(&self, conn: ConnId) {
        let table = &mut *lock(&self.table);
        let address = table.owners[usize::from(conn.engine())][conn.slot()].take();
        if let Some(Entry::Occupied(mut count)) = address.map(|address| table.counts.entry(address))
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    pub fn refused(&self) -> u64 {
        lock(&self.table).refused
    }
}
