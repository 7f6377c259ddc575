//! Who is in which group.
//!
//! The members of one group that have one framing are an *audience*. A broadcast is encoded and
//! stored once for each audience.

use core::iter::successors;

use bytemuck::{Pod, Zeroable};

use crate::Error;
use crate::cluster::{GroupStats, Lag};
use crate::conn::Connections;
use crate::framing::Framing;
use crate::id::SlotId;
use crate::memory::{Arena, Log, words};
use crate::pool::{Link, List, Node, Ref, Table, Usage};

pub(crate) struct Members<'m> {
    audiences: Table<'m, Audience>,
    memberships: Table<'m, Membership>,
    /// A hash table of audiences, by group.
    buckets: &'m mut [Ref],
    /// Each connection's first membership.
    firsts: &'m mut [Ref],
    /// Counts the times that a group's senders could go on, when there is no cluster to.
    catch_ups: u32,
    seed: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct AudienceId(usize);

/// A place among an audience's members.
pub(crate) struct Cursor(Option<usize>);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Audience {
    group: u64,
    members: List,
    stats: GroupStats,
    /// Its own log, which is used while it has a slow member. That member's backlog is then one
    /// segment, in pages that hold nothing else.
    log: Log,
    has_slow_member: u32,
    /// The next in its bucket.
    next: Ref,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Membership {
    link: Link,
    slot: u32,
    audience: u32,
    /// The same connection's next membership.
    next: Ref,
}

impl<'m> Members<'m> {
    /// The most groups of one connection, which are searched one by one.
    pub const MAX_GROUPS: usize = 1024;

    pub const fn words(memberships: usize, slots: usize) -> usize {
        words::<Audience>(memberships)
            + words::<Membership>(memberships)
            + words::<Ref>(memberships)
            + words::<Ref>(slots)
    }

    pub fn new(memberships: usize, slots: usize, seed: u64, arena: &mut Arena<'m>) -> Self {
        Self {
            audiences: Table::new(arena.table(memberships)),
            memberships: Table::new(arena.table(memberships)),
            buckets: arena.zeroed(memberships),
            firsts: arena.zeroed(slots),
            catch_ups: 0,
            seed,
        }
    }

    #[inline]
    pub fn usage(&self) -> Usage {
        self.memberships.usage()
    }

    /// The group's counts, over all engines.
    pub fn stats(&self, group: u64, conns: &Connections<'_>) -> GroupStats {
        let local = self.audiences_of(group).map(|AudienceId(at)| self.audiences[at].stats);
        match conns.cluster() {
            Some(cluster) => cluster.group_stats(group),
            None => local.fold(GroupStats::default(), GroupStats::merge),
        }
    }

    /// The lag of the group's slowest member, if that is at the limit.
    pub fn blocking_lag(&self, group: u64, conns: &Connections<'_>) -> Option<Lag> {
        let possible = conns.cluster().is_none_or(|cluster| cluster.any_at_limit());
        possible.then(|| self.stats(group, conns).worst()).filter(|&lag| lag >= Lag::AtLimit)
    }

    /// A number that changes whenever a group's senders may go on.
    pub fn catch_ups(&self, conns: &Connections<'_>) -> u32 {
        conns.cluster().map_or(self.catch_ups, |cluster| cluster.catch_ups())
    }

    pub fn groups_of(&self, slot: SlotId) -> impl Iterator<Item = u64> {
        self.memberships_of(slot).map(|membership| self.group(membership))
    }

    /// Adds a connection, whose lag is `lag`, to a group.
    pub fn join(
        &mut self,
        slot: SlotId,
        group: u64,
        lag: Lag,
        conns: &Connections<'_>,
    ) -> Result<(), Error> {
        if self.firsts.is_empty() {
            return Err(Error::Unsupported("the engine has no capacity for groups"));
        } else if self.groups_of(slot).any(|joined| joined == group) {
            return Ok(());
        } else if self.groups_of(slot).count() == Self::MAX_GROUPS {
            return Err(Error::Full);
        }
        let membership =
            Membership { slot: slot.index() as u32, next: self.firsts[slot], ..Zeroable::zeroed() };
        let membership = self.memberships.insert(membership).ok_or(Error::Full)?;
        self.firsts[slot] = Ref::to(membership);
        self.enter_audience(membership, group, lag, conns);
        publish(conns, group, None, Some(lag));
        Ok(())
    }

    pub fn leave(&mut self, slot: SlotId, group: u64, lag: Lag, conns: &Connections<'_>) {
        let Some(membership) = self.memberships_of(slot).find(|&at| self.group(at) == group) else {
            return;
        };
        let before = self.memberships_of(slot).take_while(|&at| at != membership).last();
        let next = self.memberships[membership].next;
        *before.map_or(&mut self.firsts[slot], |before| &mut self.memberships[before].next) = next;
        self.leave_audience(membership, lag);
        self.memberships.remove(membership);
        publish(conns, group, Some(lag), None);
    }

    pub fn leave_all(&mut self, slot: SlotId, lag: Lag, conns: &Connections<'_>) {
        while let Some(first) = self.first_membership(slot) {
            self.leave(slot, self.group(first), lag, conns);
        }
    }

    /// Moves a connection whose framing has changed to the audiences for its new one.
    pub fn on_reframed(&mut self, slot: SlotId, lag: Lag, conns: &Connections<'_>) {
        self.for_each_membership(slot, |this, membership| {
            let group = this.group(membership);
            this.leave_audience(membership, lag);
            this.enter_audience(membership, group, lag, conns);
        });
    }

    pub fn on_lag(&mut self, slot: SlotId, from: Lag, to: Lag, conns: &Connections<'_>) {
        self.for_each_membership(slot, |this, membership| {
            this.count(this.memberships[membership].audience as usize, Some(from), Some(to));
            publish(conns, this.group(membership), Some(from), Some(to));
        });
    }

    /// The group's audience that follows `after`, or its first.
    pub fn next_audience(&self, group: u64, after: Option<AudienceId>) -> Option<AudienceId> {
        let start = match after {
            Some(AudienceId(at)) => self.audiences[at].next,
            None => *self.buckets.get(self.bucket(group))?,
        };
        self.chain(start).find(|&at| self.audiences[at].group == group).map(AudienceId)
    }

    pub fn audiences_of(&self, group: u64) -> impl Iterator<Item = AudienceId> {
        successors(self.next_audience(group, None), move |&last| {
            self.next_audience(group, Some(last))
        })
    }

    /// A place before the audience's first member, which lasts until one joins or leaves.
    #[inline]
    pub fn cursor(&self, AudienceId(at): AudienceId) -> Cursor {
        Cursor(self.audiences[at].members.front())
    }

    #[inline]
    pub fn next_member(&self, cursor: &mut Cursor) -> Option<SlotId> {
        let membership = &self.memberships[cursor.0?];
        cursor.0 = membership.link.next();
        Some(SlotId::new(membership.slot as usize))
    }

    pub fn members_of(&self, audience: AudienceId) -> impl Iterator<Item = SlotId> {
        let mut cursor = self.cursor(audience);
        core::iter::from_fn(move || self.next_member(&mut cursor))
    }

    pub fn len(&self, AudienceId(at): AudienceId) -> usize {
        self.audiences[at].stats.members()
    }

    pub fn framing<'f>(&self, audience: AudienceId, conns: &Connections<'f>) -> &'f dyn Framing {
        conns[self.members_of(audience).next().expect("an audience is never empty")].framing()
    }

    /// The audience's own log, if it should be used.
    pub fn log(&self, AudienceId(at): AudienceId) -> Option<Log> {
        (self.audiences[at].has_slow_member != 0).then_some(self.audiences[at].log)
    }

    pub fn set_log(&mut self, AudienceId(at): AudienceId, log: Option<Log>) {
        let audience = &mut self.audiences[at];
        (audience.log, audience.has_slow_member) = (log.unwrap_or(Log::NEW), log.is_some().into());
    }

    /// Panics unless each audience's counts are those of its members.
    pub fn audit(&self, conns: &Connections<'_>, lag_of: impl Fn(SlotId) -> Lag) {
        let mut memberships = 0;
        for membership in conns.slots().flat_map(|slot| self.memberships_of(slot)) {
            let (audience, mut stats) =
                (self.memberships[membership].audience as usize, GroupStats::default());
            self.members_of(AudienceId(audience))
                .for_each(|slot| _ = stats.update(None, Some(lag_of(slot))));
            assert_eq!(stats, self.audiences[audience].stats, "an audience's counts are wrong");
            memberships += 1;
        }
        assert_eq!(memberships, self.usage().used, "a membership is lost");
    }

    fn group(&self, membership: usize) -> u64 {
        self.audiences[self.memberships[membership].audience as usize].group
    }

    fn first_membership(&self, slot: SlotId) -> Option<usize> {
        self.firsts.get(slot.index())?.get()
    }

    fn memberships_of(&self, slot: SlotId) -> impl Iterator<Item = usize> {
        successors(self.first_membership(slot), |&last| self.memberships[last].next.get())
    }

    fn for_each_membership(&mut self, slot: SlotId, mut visit: impl FnMut(&mut Self, usize)) {
        let mut next = self.first_membership(slot);
        while let Some(membership) = next {
            visit(self, membership);
            next = self.memberships[membership].next.get();
        }
    }

    fn enter_audience(&mut self, membership: usize, group: u64, lag: Lag, conns: &Connections<'_>) {
        let framing = conns[SlotId::new(self.memberships[membership].slot as usize)].framing();
        let found =
            self.audiences_of(group).find(|&at| core::ptr::eq(self.framing(at, conns), framing));
        let AudienceId(audience) = found.unwrap_or_else(|| {
            let bucket = self.bucket(group);
            let audience = Audience { group, next: self.buckets[bucket], ..Zeroable::zeroed() };
            let audience =
                self.audiences.insert(audience).expect("there is one for each membership");
            self.buckets[bucket] = Ref::to(audience);
            AudienceId(audience)
        });
        self.memberships[membership].audience = audience as u32;
        self.audiences[audience].members.push(&mut self.memberships, |at| &mut at.link, membership);
        self.count(audience, None, Some(lag));
    }

    fn leave_audience(&mut self, membership: usize, lag: Lag) {
        let audience = self.memberships[membership].audience as usize;
        self.count(audience, Some(lag), None);
        self.audiences[audience].members.remove(
            &mut self.memberships,
            |at| &mut at.link,
            membership,
        );
        let Audience { group, members, next, .. } = self.audiences[audience];
        if members.is_empty() {
            let bucket = self.bucket(group);
            let before = self.chain(self.buckets[bucket]).take_while(|&at| at != audience).last();
            *before.map_or(&mut self.buckets[bucket], |before| &mut self.audiences[before].next) =
                next;
            self.audiences.remove(audience);
        }
    }

    fn count(&mut self, audience: usize, from: Option<Lag>, to: Option<Lag>) {
        let caught_up = self.audiences[audience].stats.update(from, to);
        self.catch_ups = self.catch_ups.wrapping_add(caught_up.into());
    }

    fn chain(&self, start: Ref) -> impl Iterator<Item = usize> {
        successors(start.get(), |&audience| self.audiences[audience].next.get())
    }

    fn bucket(&self, group: u64) -> usize {
        const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;
        let mixed = (group ^ self.seed).wrapping_mul(GOLDEN_RATIO);
        let hash = (mixed ^ mixed >> 32).wrapping_mul(GOLDEN_RATIO) >> 32;
        ((hash * self.buckets.len() as u64) >> 32) as usize
    }
}

fn publish(conns: &Connections<'_>, group: u64, from: Option<Lag>, to: Option<Lag>) {
    if let Some(cluster) = conns.cluster() {
        cluster.update_group(group, from, to);
    }
}

impl Node for Audience {
    fn next(&mut self) -> &mut Ref {
        &mut self.next
    }
}

impl Node for Membership {
    fn next(&mut self) -> &mut Ref {
        &mut self.next
    }
}
