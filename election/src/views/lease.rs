//! Leases: those that this node gives, and the one that it holds.
//!
//! A node holds a lease until shortly before one lease after it *sent* the newest heartbeat that a
//! majority acknowledged. A node that acknowledges a heartbeat counts a full lease from when it
//! *received* it, which is later. Every view contains a majority, and so one of those who
//! acknowledged; and that one doesn't answer a proposal without the holder until its count is over.
//!
//! The lease's length can change, so each acknowledgement says on which [`Terms`] it is given.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use entente_core::{Member, NodeId, Time, View};
use serde::{Deserialize, Serialize};

use super::config::less_drift;
use super::roster::Roster;

/// How long a lease is, and since when.
///
/// Only acknowledgements on the same terms add up to a lease. One voter's long one, with the short ones of another,
/// would otherwise keep a lease alive that only the first voter knows to wait for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct Terms {
    pub(super) lease: Duration,
    /// The epoch of the view that set the length, or 0 if it is the one that the cluster was founded with.
    pub(super) since: u64,
}

impl Terms {
    /// How far an acknowledgement of what was `sent` then carries a lease, as its holder counts: on a slow clock that
    /// still ends before it does on a fast one.
    pub(super) fn carry(self, sent: Time) -> Time {
        sent + less_drift(self.lease)
    }
}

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
    /// The terms of the last view that this incarnation accepted and knows to be installed. So their length is durable.
    pub(super) terms: Terms,
    /// When the last lease ends that it gave on earlier terms, to a member or to a client.
    pub(super) promised_before: Time,
}

impl Given {
    pub(super) fn trusts(&self, member: Member) -> bool {
        self.trusted.contains(&member)
    }

    pub(super) fn trusted(&self) -> impl Iterator<Item = Member> {
        self.trusted.iter().copied()
    }

    /// Gives `member` a lease for a heartbeat that `came` then, if it may have one. A longer one that it was given
    /// before still stands.
    pub(super) fn give(&mut self, member: Member, came: Time) -> Option<Terms> {
        self.trusts(member).then(|| {
            let until = self.until.entry(member).or_default();
            *until = (came + self.terms.lease).max(*until);
            self.terms
        })
    }

    /// Gives leases on these terms from now on. `to_clients` is when the last lease ends that any client was given.
    pub(super) fn set_terms(&mut self, terms: Terms, to_clients: Time) {
        if std::mem::replace(&mut self.terms, terms) != terms {
            self.promised_before = self.until.values().copied().fold(to_clients, Time::max);
        }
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
    /// The newest heartbeat that each voter has acknowledged, and on which terms.
    backing: BTreeMap<NodeId, (Time, Terms)>,
    /// The end of the lease, while there is one.
    pub(super) until: Option<Time>,
}

impl Held {
    pub(super) fn install(&mut self, roster: &Roster) {
        self.roster = Some(roster.clone());
        self.backing.retain(|id, _| roster.is_voter(*id));
    }

    pub(super) fn has_installed(&self) -> bool {
        self.roster.is_some()
    }

    /// Notes an acknowledgement, and says whether it could lengthen the lease.
    pub(super) fn back(&mut self, by: NodeId, sent: Time, terms: Terms) -> bool {
        if !self.roster.as_ref().is_some_and(|roster| roster.is_voter(by)) {
            return false;
        }
        let backing = self.backing.entry(by).or_default();
        if sent >= backing.0 {
            *backing = (sent, terms);
        }
        Some(terms.carry(sent)) > self.until
    }

    /// Whether the lease would be as long without what was acknowledged under an earlier roster, or on earlier terms.
    pub(super) fn is_fully_backed(&self) -> bool {
        self.until.is_some_and(|until| until <= self.backed())
    }

    /// How far a majority carries the lease.
    pub(super) fn backed(&self) -> Time {
        let Some(roster) = &self.roster else { return Time::ZERO };
        let on = |terms: Terms| {
            let backing = |id| self.backing.get(&id).filter(|(_, its)| *its == terms);
            roster.reached_by_majority(|id| backing(id).map_or(Time::ZERO, |(sent, its)| its.carry(*sent)))
        };
        let all_terms: BTreeSet<_> = self.backing.values().map(|(_, terms)| *terms).collect();
        all_terms.into_iter().map(on).max().unwrap_or_default()
    }
}
