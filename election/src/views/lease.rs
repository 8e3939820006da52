//! Leases: those that this node gives, and the one that it holds.
//!
//! A node holds a lease until shortly before one lease after it *sent* the newest heartbeat that a
//! majority acknowledged. A node that acknowledges a heartbeat counts a full lease from when it
//! *received* it, which is later. Every view contains a majority, and so one of those who
//! acknowledged; and that one doesn't answer a proposal without the holder until its count is over.

use std::collections::{BTreeMap, BTreeSet};

use entente_core::{Member, NodeId, Time, View};

use super::roster::Roster;

/// The leases that this node gives.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Given {
    /// The members of the installed view that are also in every view accepted since.
    ///
    /// A node that was left out gets back in only when a view with it is *installed*. Accepting one
    /// is not enough: the view that left it out may yet be installed, counting on our silence. For
    /// the same reason an incarnation starts with nobody here.
    trusted: BTreeSet<Member>,
    until: BTreeMap<Member, Time>,
    /// The members whose leases have run out since the last view was accepted. Installing that view doesn't
    /// make them trusted, so that this node can tell the leader at once that they are gone.
    expired: BTreeSet<Member>,
}

impl Given {
    pub(super) fn trusts(&self, member: Member) -> bool {
        self.trusted.contains(&member)
    }

    pub(super) fn trusted(&self) -> impl Iterator<Item = Member> {
        self.trusted.iter().copied()
    }

    /// Gives `member` a lease that ends at `until`, if it may have one.
    pub(super) fn give(&mut self, member: Member, until: Time) -> bool {
        let trusted = self.trusts(member);
        if trusted {
            self.until.insert(member, until);
        }
        trusted
    }

    pub(super) fn accept(&mut self, view: &View) {
        self.trusted.retain(|member| view.contains(*member));
        self.expired.clear();
    }

    pub(super) fn install(&mut self, view: &View, now: Time) {
        self.trusted = view.members().iter().copied().filter(|it| !self.expired.contains(it)).collect();
        // A member that is taken back starts afresh, or it would be found expired before its next heartbeat.
        self.until.retain(|member, until| view.contains(*member) && now < *until);
    }

    /// Takes back the lease of a node that has ended its guards.
    pub(super) fn take_back(&mut self, member: Member) {
        self.trusted.remove(&member);
        self.until.remove(&member);
    }

    /// Stops trusting each member whose lease has run out, and says whether there was any.
    pub(super) fn distrust_expired(&mut self, now: Time) -> bool {
        let before = self.expired.len();
        let has_run_out = |member: &Member| self.until.get(member).is_some_and(|until| *until <= now);
        self.expired.extend(self.trusted.extract_if(.., has_run_out));
        self.expired.len() > before
    }

    /// Whether `member` has no lease from this node, and gets none even if the `pending` view is installed.
    pub(super) fn is_over(&self, member: Member, pending: Option<&View>, now: Time) -> bool {
        !self.trusts(member)
            && self.until.get(&member).is_none_or(|until| *until <= now)
            && (self.expired.contains(&member) || pending.is_none_or(|view| !view.contains(member)))
    }

    /// When the last lease of anyone outside `view` ends. An earlier incarnation of a member is outside.
    pub(super) fn outside(&self, view: &View) -> Time {
        let outside = self.until.iter().filter(|(member, _)| !view.contains(**member));
        outside.map(|(_, until)| *until).max().unwrap_or(Time::ZERO)
    }
}

/// The lease that this node holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Held {
    /// The voters of the view that this incarnation installed last.
    roster: Option<Roster>,
    /// How far each node's acknowledgements would carry the lease.
    backing: BTreeMap<NodeId, Time>,
    /// The end of the lease, while there is one.
    pub(super) until: Option<Time>,
}

impl Held {
    pub(super) fn install(&mut self, roster: &Roster) {
        self.roster = Some(roster.clone());
        self.backing.retain(|id, _| roster.is_voter(*id));
    }

    /// Notes an acknowledgement, and says whether it could lengthen the lease.
    pub(super) fn back(&mut self, by: NodeId, until: Time) -> bool {
        if !self.roster.as_ref().is_some_and(|roster| roster.is_voter(by)) {
            return false;
        }
        let backing = self.backing.entry(by).or_default();
        *backing = until.max(*backing);
        Some(until) > self.until
    }

    /// Whether the lease would be as long without what was acknowledged under an earlier roster.
    pub(super) fn is_fully_backed(&self) -> bool {
        self.until.is_some_and(|until| until <= self.backed())
    }

    /// How far a majority carries the lease.
    pub(super) fn backed(&self) -> Time {
        let backing = |id| self.backing.get(&id).copied().unwrap_or_default();
        self.roster.as_ref().map_or(Time::ZERO, |roster| roster.reached_by_majority(backing))
    }
}
