//! Turns the events of locks, leases and leaders into guards, and wakes those who wait for them.

use std::sync::Arc;

use entente_core::internal::measure;
use entente_core::runtime::{Handle, Pending};
use entente_core::wait::{After, Watch};
use entente_core::{FencingToken, NodeId, Time};
use entente_deadlock::Deadlock;
use entente_election::views;
use entente_mutex_algos::locks::{self, Failure, Ticket};

use super::detector::Event;
use super::doorkeeper::Doorkeeper;
use super::grant::{Grant, Lease};
use super::leader::Leader;
use super::watches::Watches;
use crate::error::Error;

pub(crate) type Outcome = Result<Grant, Refusal>;

/// Why a wait ended with no grant.
pub(crate) enum Refusal {
    Failed(Failure),
    Deadlock(Deadlock),
}

/// Who leads the cluster or a named election, or why this node has stopped.
pub(crate) type KnownLeader = Result<Option<Leader>, Error>;

/// This node's token and lease as the cluster's leader, if it is that, or why it has stopped.
pub(crate) type OwnLeadership = Result<Option<(FencingToken, Arc<Lease>)>, Error>;

pub(crate) struct LockHost {
    id: NodeId,
    clock: Handle,
    lease: Option<Arc<Lease>>,
    tickets: u64,
    pub(super) waiting: Pending<Ticket, Outcome>,
    /// The observations and round trips that are yet to be answered.
    pub(super) observing: Pending<Ticket, Result<usize, Failure>>,
    /// The outcome of the request that is being made, if it needs no waiting.
    pub(super) at_once: Option<Outcome>,
    pub(super) doorkeeper: Doorkeeper,
    pub(crate) leader: Arc<Watch<KnownLeader>>,
    pub(super) leadership: Arc<Watch<OwnLeadership>>,
    /// The named elections that are observed.
    pub(super) elections: Watches<KnownLeader>,
    /// For each topic that is observed, a count of its changes. The node's stopping is one.
    pub(super) topics: Watches<u64>,
    /// Whether anybody waits, for each name whose holder has asked.
    pub(super) wanted: Watches<bool>,
}

impl LockHost {
    /// For a node that caches up to `cache` names.
    pub(crate) fn new(id: NodeId, clock: Handle, cache: usize) -> Self {
        Self {
            id,
            clock,
            lease: None,
            tickets: 0,
            waiting: Pending::default(),
            observing: Pending::default(),
            at_once: None,
            doorkeeper: Doorkeeper::new(cache),
            leader: Arc::new(Watch::new(Ok(None))),
            leadership: Arc::new(Watch::new(Ok(None))),
            elections: Watches::new(),
            topics: Watches::new(),
            wanted: Watches::new(),
        }
    }

    pub(super) fn new_ticket(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets)
    }

    /// The cluster's leader, as far as this node knows.
    pub(crate) fn leader(&self) -> Option<NodeId> {
        Some(self.leader.get().ok()??.node())
    }

    /// Forgets that a hold was revoked, if it was, once its caller is done with it.
    #[inline]
    pub(super) fn forget_revocation(&mut self, ticket: Ticket, after: &mut After) {
        self.lease.iter().for_each(|lease| lease.forget(ticket, after));
    }

    pub(super) fn lease(&self) -> Option<Arc<Lease>> {
        self.lease.clone()
    }

    pub(crate) fn has_lease(&self) -> bool {
        self.lease.is_some()
    }

    #[inline]
    pub(crate) fn on_event(&mut self, event: Event, after: &mut After) {
        let (ticket, outcome) = match event {
            Event::Locks(locks::Event::Granted(ticket, token)) => {
                let lease = self.lease.clone().expect("locks are granted only under a lease");
                (ticket, Ok(Grant::new(token, lease, ticket)))
            }
            Event::Locks(locks::Event::Revoked(ticket)) => {
                measure::count("entente_revocations_total");
                return self.lease.iter().for_each(|lease| lease.revoke(ticket, after));
            }
            Event::Locks(locks::Event::Observed(ticket)) => {
                self.observing.answer(&ticket, Ok(0), after);
                return;
            }
            Event::Locks(locks::Event::Synced(ticket, place)) => {
                self.observing.answer(&ticket, Ok(place), after);
                return;
            }
            Event::Locks(locks::Event::Wanted(name, is_wanted)) => {
                return self.wanted.get(&name).iter().for_each(|watch| watch.set(is_wanted, after));
            }
            Event::Locks(locks::Event::Failed(ticket, failure)) if self.observing.contains(&ticket) => {
                self.observing.answer(&ticket, Err(failure), after);
                return;
            }
            Event::Locks(locks::Event::Failed(ticket, failure)) => (ticket, Err(Refusal::Failed(failure))),
            Event::Deadlock(ticket, cycle) => (ticket, Err(Refusal::Deadlock(cycle))),
            Event::Locks(locks::Event::Announced(name, announcement)) => {
                if let Some(watch) = self.elections.get(&name) {
                    watch.set(Ok(announcement.map(Leader::of_election)), after);
                } else if let Some(changes) = self.topics.get(&name.observed_as()) {
                    changes.update(after, |changes| *changes += 1);
                }
                return;
            }
            Event::Locks(_) | Event::ForTransactions(..) => return,
        };
        // A grant to a waiter that has gone is dropped: its release is on the way.
        if let Some(outcome) = self.waiting.answer_in_batch(&ticket, outcome, after) {
            self.at_once = Some(outcome);
        }
    }

    pub(crate) fn extend_lease(&mut self, until: Time) {
        if self.lease.is_none() {
            measure::shift("entente_leased", 1);
        }
        self.lease.get_or_insert_with(|| Lease::new(self.clock.clone(), until)).extend(until);
        if let Ok(Some((_, lease))) = self.leadership.get() {
            lease.extend(until);
        }
    }

    pub(crate) fn end_lease(&mut self, after: &mut After) {
        if let Some(lease) = self.lease.take() {
            lease.end(after);
            measure::shift("entente_leased", -1);
        }
    }

    pub(crate) fn on_leader(&mut self, leader: Option<views::Leader>, after: &mut After) {
        let ours = leader.filter(|leader| leader.id == self.id).zip(self.lease.as_ref());
        let ours = ours.map(|(leader, lease)| (leader.token, Lease::new(self.clock.clone(), lease.until())));
        self.set_leadership(Ok(ours), after);
        self.leader.set(Ok(leader.map(Leader::of_cluster)), after);
    }

    /// Ends this node's leadership, if it has one, and puts `next` in its place.
    fn set_leadership(&self, next: OwnLeadership, after: &mut After) {
        if let Ok(Some((_, lease))) = self.leadership.get() {
            lease.end(after);
            measure::shift("entente_leading", -1);
        }
        measure::shift("entente_leading", matches!(next, Ok(Some(_))).into());
        self.leadership.set(next, after);
    }

    /// Ends every guard and every wait, for good.
    pub(crate) fn close(&mut self, why: &Error, after: &mut After) {
        self.end_lease(after);
        self.set_leadership(Err(why.clone()), after);
        for watch in self.elections.all().chain([self.leader.clone()]) {
            watch.set(Err(why.clone()), after);
        }
        self.topics.all().for_each(|changes| changes.update(after, |changes| *changes += 1));
        self.waiting.cancel_all(after);
        self.observing.cancel_all(after);
    }
}
