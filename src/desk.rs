//! The users' side of the lock protocol: it turns events into guards and wakes those who wait.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use entente_core::wait::{After, Reply};
use entente_core::{Clock, FencingToken, Host, NodeId, StorageError, measure};
use entente_deadlock::Deadlock;
use entente_election::AnyElection;
use entente_election::views::{self, Views};
use entente_mutex_algos::Name;
use entente_mutex_algos::locks::{self, Announcement, Failure, Ticket};

use crate::courtesy::Courtesy;
use crate::detector::{Detector, Event};
use crate::guard::{Grant, Lease};
use crate::membership::Registry;
use crate::watch::Watch;
use crate::{Error, Leader};

/// The protocol that a node runs for its locks and its leader.
pub(crate) type Stack = Views<AnyElection, Detector>;

pub(crate) type Outcome = Result<Grant, Refusal>;

/// Why a wait ended with no grant.
pub(crate) enum Refusal {
    Failed(Failure),
    Deadlock(Deadlock),
}

/// Who holds a post, or why that will never be known again.
pub(crate) type Post = Result<Option<Leader>, Error>;

/// This node's own term as the cluster's leader, or why it will never have one.
pub(crate) type Office = Result<Option<(FencingToken, Arc<Lease>)>, Error>;

pub(crate) struct Desk {
    id: NodeId,
    clock: Arc<dyn Clock>,
    lease: Option<Arc<Lease>>,
    tickets: u64,
    pub(crate) waiting: BTreeMap<Ticket, Reply<Outcome>>,
    /// The outcome of the request that is being made, if it needs no waiting.
    pub(crate) at_once: Option<Outcome>,
    pub(crate) courtesy: Courtesy,
    pub(crate) leader: Arc<Watch<Post>>,
    pub(crate) office: Arc<Watch<Office>>,
    /// The named elections that are observed.
    posts: BTreeMap<Name, Weak<Watch<Post>>>,
    pub(crate) stopped: Option<Error>,
    pub(crate) registry: Registry,
}

impl Desk {
    pub(crate) fn new(id: NodeId, clock: Arc<dyn Clock>, registry: Registry) -> Self {
        Self {
            id,
            clock,
            lease: None,
            tickets: 0,
            waiting: BTreeMap::new(),
            at_once: None,
            courtesy: Courtesy::default(),
            leader: Arc::new(Watch::new(Ok(None))),
            office: Arc::new(Watch::new(Ok(None))),
            posts: BTreeMap::new(),
            stopped: None,
            registry,
        }
    }

    pub(crate) fn new_ticket(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets)
    }

    /// The watch on a named election, whose holder is now `current`.
    pub(crate) fn post(&mut self, name: &Name, current: Option<Announcement>) -> Arc<Watch<Post>> {
        self.posts.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            if self.posts.len().is_power_of_two() {
                self.posts.retain(|_, post| post.strong_count() > 0);
            }
            let post =
                Arc::new(Watch::new(self.stopped.clone().map_or(Ok(current.map(Leader::of_post)), Err)));
            self.posts.insert(name.clone(), Arc::downgrade(&post));
            post
        })
    }

    #[inline]
    fn answer(&mut self, ticket: Ticket, outcome: Outcome, after: &mut After) {
        match self.waiting.remove(&ticket) {
            // If the waiter has gone, its release is on the way.
            Some(reply) => drop(reply.send(outcome, after)),
            None => self.at_once = Some(outcome),
        }
    }

    /// Ends this node's term as leader, if it has one, and puts `next` in its place.
    fn set_office(&self, next: Office, after: &mut After) {
        if let Ok(Some((_, term))) = self.office.get() {
            term.end(after);
            measure::shift("entente_leading", -1);
        }
        measure::shift("entente_leading", matches!(next, Ok(Some(_))).into());
        self.office.set(next, after);
    }

    fn end_lease(&mut self, after: &mut After) {
        if let Some(lease) = self.lease.take() {
            lease.end(after);
            measure::shift("entente_leased", -1);
        }
    }
}

impl Host<Stack> for Desk {
    #[inline]
    fn on_event(&mut self, event: views::Event<Event>, after: &mut After) {
        match event {
            views::Event::Service(Event::Locks(locks::Event::Granted(ticket, token))) => {
                let lease = self.lease.clone().expect("locks are granted only under a lease");
                self.answer(ticket, Ok(Grant::new(token, lease)), after);
            }
            views::Event::Service(Event::Locks(locks::Event::Failed(ticket, failure))) => {
                self.answer(ticket, Err(Refusal::Failed(failure)), after)
            }
            views::Event::Service(Event::Deadlock(ticket, cycle)) => {
                self.answer(ticket, Err(Refusal::Deadlock(cycle)), after)
            }
            views::Event::Service(Event::Locks(locks::Event::Announced(name, announcement))) => {
                if let Some(post) = self.posts.get(&name).and_then(Weak::upgrade) {
                    post.set(Ok(announcement.map(Leader::of_post)), after);
                }
            }
            views::Event::Started(_) => measure::count("entente_views_total"),
            views::Event::Leased(until) => {
                if self.lease.is_none() {
                    measure::shift("entente_leased", 1);
                }
                self.lease.get_or_insert_with(|| Lease::new(self.clock.clone(), until)).extend(until);
                if let Ok(Some((_, term))) = self.office.get() {
                    term.extend(until);
                }
            }
            views::Event::Lapsed => self.end_lease(after),
            views::Event::Leader(leader) => {
                let ours = leader.filter(|leader| leader.id == self.id).zip(self.lease.as_ref());
                let term =
                    ours.map(|(leader, lease)| (leader.token, Lease::new(self.clock.clone(), lease.until())));
                self.set_office(Ok(term), after);
                self.leader.set(Ok(leader.map(Leader::of_cluster)), after);
            }
            views::Event::Removed => self.close(Error::Removed, after),
            views::Event::NeedsStorage => {
                self.close(
                    Error::Invalid(format!("node {} is a voter, so it needs its storage", self.id)),
                    after,
                );
            }
            other => self.registry.on_event(other, after),
        }
    }

    fn on_stop(&mut self, failure: Option<&StorageError>, after: &mut After) {
        self.close(failure.cloned().map_or(Error::ShutDown, Error::Storage), after);
    }
}

impl Desk {
    /// Ends every guard and every wait, for good.
    fn close(&mut self, error: Error, after: &mut After) {
        self.registry.on_stop(after);
        self.end_lease(after);
        self.set_office(Err(error.clone()), after);
        for post in self.posts.values().filter_map(Weak::upgrade).chain([self.leader.clone()]) {
            post.set(Err(error.clone()), after);
        }
        after.discard(std::mem::take(&mut self.waiting));
        self.stopped = Some(error);
    }
}
