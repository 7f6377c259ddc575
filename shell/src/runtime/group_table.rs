//! Each group's counts over all threads, in a hash table that never allocates after start.
//!
//! A `HashMap` with that capacity would write to a byte of every bucket when it is made. Here an
//! empty bucket is zeros, so a server that has no groups keeps none of it resident.

use std::hash::{BuildHasher, RandomState};

use bytemuck::Zeroable;
use millpond_core::cluster::GroupStats;

pub(crate) struct GroupTable {
    /// At most half full, with linear probing.
    buckets: Vec<Bucket>,
    hasher: RandomState,
}

/// Empty if it has no members.
#[derive(Clone, Copy, Zeroable)]
struct Bucket {
    group: u64,
    stats: GroupStats,
}

impl GroupTable {
    pub fn new(max_groups: usize) -> Self {
        let buckets = bytemuck::zeroed_vec((2 * max_groups + 1).next_power_of_two());
        Self { buckets, hasher: RandomState::new() }
    }

    /// Changes a group's counts. One that is left with no members is forgotten.
    pub fn update<R>(&mut self, group: u64, change: impl FnOnce(&mut GroupStats) -> R) -> R {
        let mut at = self.home(group);
        while self.is_used(at) && self.buckets[at].group != group {
            at = self.wrap(at + 1);
        }
        let mut stats = self.buckets[at].stats;
        let result = change(&mut stats);
        if stats.members() > 0 {
            self.buckets[at] = Bucket { group, stats };
        } else if self.is_used(at) {
            self.vacate(at);
        }
        result
    }

    fn is_used(&self, at: usize) -> bool {
        self.buckets[at].stats.members() > 0
    }

    /// Moves back the later buckets that a search could no longer reach past the gap.
    fn vacate(&mut self, mut gap: usize) {
        let mut at = self.wrap(gap + 1);
        while self.is_used(at) {
            let from_home = self.wrap(at.wrapping_sub(self.home(self.buckets[at].group)));
            if from_home >= self.wrap(at.wrapping_sub(gap)) {
                self.buckets[gap] = self.buckets[at];
                gap = at;
            }
            at = self.wrap(at + 1);
        }
        self.buckets[gap] = Bucket::zeroed();
    }

    fn home(&self, group: u64) -> usize {
        self.wrap(self.hasher.hash_one(group) as usize)
    }

    fn wrap(&self, at: usize) -> usize {
        at & (self.buckets.len() - 1)
    }
}

#[cfg(test)]
mod tests {
    use millpond_core::cluster::Lag;

    use super::*;

    #[test]
    fn counts_survive_the_removal_of_colliding_groups() {
        let (mut table, mut model, random) = (GroupTable::new(15), [0; 15], RandomState::new());
        for step in 0..20_000 {
            let choice = random.hash_one(step) as usize;
            let group = choice % 15;
            let joins = model[group] == 0 || (choice / 15).is_multiple_of(3);
            let (from, to) =
                if joins { (None, Some(Lag::CaughtUp)) } else { (Some(Lag::CaughtUp), None) };
            assert_eq!(table.update(group as u64, |stats| stats.members()), model[group]);
            table.update(group as u64, |stats| stats.update(from, to));
            model[group] = if joins { model[group] + 1 } else { model[group] - 1 };
        }
    }
}
