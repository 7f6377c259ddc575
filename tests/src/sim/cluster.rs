//! What the simulated engines share.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::{Mutex, MutexGuard};

use millpond_core::cluster::{Cluster, Directory, GroupStats, Lag, Status};
use millpond_core::framing::Framing;
use millpond_core::{CloseReason, ConnId, Error};

/// A plain [`Cluster`], which checks its counts.
pub struct Board {
    engines: usize,
    facts: Mutex<Facts>,
}

#[derive(Default)]
struct Facts {
    open: BTreeMap<(u8, usize), (ConnId, Status)>,
    groups: BTreeMap<u64, GroupStats>,
    catch_ups: u32,
}

impl Board {
    /// One for that many engines.
    pub fn new(engines: usize) -> Self {
        Self { engines, facts: Mutex::default() }
    }

    /// Whether it knows of no connection and no group.
    pub fn is_empty(&self) -> bool {
        let facts = self.facts();
        facts.open.is_empty() && facts.groups.is_empty()
    }

    fn facts(&self) -> MutexGuard<'_, Facts> {
        self.facts.lock().expect("no check has failed")
    }
}

fn place(conn: ConnId) -> (u8, usize) {
    (conn.engine(), conn.slot())
}

impl Cluster for Board {
    fn engines(&self) -> usize {
        self.engines
    }

    fn publish(&self, conn: ConnId, status: Status) {
        match status {
            Status::Closed => self.facts().open.remove(&place(conn)),
            _ => self.facts().open.insert(place(conn), (conn, status)),
        };
    }

    fn status(&self, conn: ConnId) -> Status {
        let entry = self.facts().open.get(&place(conn)).copied();
        entry.filter(|&(id, _)| id == conn).map_or(Status::Closed, |(_, status)| status)
    }

    fn claim_slot(&self, _: u8) -> bool {
        true
    }

    fn release_slot(&self, conn: ConnId, _: bool, _: CloseReason) {
        assert_eq!(self.status(conn), Status::Closed, "a free slot is published as open");
    }

    fn check_payload(&self, _: Option<ConnId>, _: &[u8]) -> Result<(), Error> {
        Ok(())
    }

    fn note_first_framing(&self, _: ConnId, _: &dyn Framing) {}

    fn note_framing(&self, _: ConnId, _: &'static dyn Framing) {}

    fn update_group(&self, group: u64, from: Option<Lag>, to: Option<Lag>) {
        let facts = &mut *self.facts();
        facts.catch_ups += u32::from(facts.groups.entry(group).or_default().update(from, to));
        facts.groups.retain(|_, stats| stats.members() > 0);
    }

    fn group_stats(&self, group: u64) -> GroupStats {
        self.facts().groups.get(&group).copied().unwrap_or_default()
    }

    fn any_at_limit(&self) -> bool {
        self.facts().groups.values().any(|stats| stats.worst() >= Lag::AtLimit)
    }

    fn catch_ups(&self) -> u32 {
        self.facts().catch_ups
    }
}

impl Directory for Board {
    fn connection_count(&self) -> usize {
        self.facts().open.values().filter(|(_, status)| status.is_open()).count()
    }

    fn next_connection(&self, after: Option<ConnId>) -> Option<ConnId> {
        let (facts, start) = (self.facts(), after.map_or(Unbounded, |conn| Excluded(place(conn))));
        facts
            .open
            .range((start, Unbounded))
            .find_map(|(_, &(conn, status))| status.is_open().then_some(conn))
    }

    fn group_len(&self, group: u64) -> usize {
        self.group_stats(group).members()
    }
}
