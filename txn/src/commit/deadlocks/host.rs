//! The store's waits and the coordinator's transactions, as edge chasing sees them.

use entente_core::NodeId;
use entente_deadlock::chase::{self, Blocker, Waiter};

use super::callers::Callers;
use super::graph::{LOCKS, SPARED, Vertex, Wanted};
use crate::commit::protocol::{Activity, TwoPhase};
use crate::id::END_OF_TIME;
use crate::{Store, TransactionId};

/// The store numbers its waits from 1. A wait that the coordinator sees has the time of its transaction's id,
/// added to one of these.
const FOR_OWNER: u64 = END_OF_TIME;
pub(super) const FOR_ANSWER: u64 = 2 * END_OF_TIME;
const FOR_COMMIT: u64 = 3 * END_OF_TIME;

pub(super) struct TransactionHost<'a> {
    pub(super) node: NodeId,
    pub(super) two_phase: &'a TwoPhase,
    pub(super) store: &'a Store,
    pub(super) callers: &'a Callers,
}

impl TransactionHost<'_> {
    fn wait_at_store(&self, id: TransactionId) -> Option<Waiter<Vertex, Wanted>> {
        let wait = self.store.with(|engine| engine.wait_of(id))?;
        let (vertex, standing) = (Vertex::Transaction(id), wait.waiter.standing());
        Some(Waiter::new(wait.number, vertex, Wanted::Key(wait.resource), standing).last_resort())
    }

    fn wait_for_owner(&self, id: TransactionId) -> Option<Waiter<Vertex, Wanted>> {
        let (_, Activity::Idle) = self.two_phase.activity(id)? else { return None };
        let owner = Wanted::Owner(self.callers.owner_of(id)?.0.id);
        Some(Waiter::new(FOR_OWNER | id.time, Vertex::Transaction(id), owner, SPARED).last_resort())
    }

    fn wait_for_answer(&self, caller: &Vertex, id: TransactionId) -> Option<Waiter<Vertex, Wanted>> {
        let ((attempt, activity), owner) = (self.two_phase.activity(id)?, self.callers.owner_of(id));
        let standing = owner.as_ref().map_or(attempt.standing(), |(_, profile)| profile.standing);
        let name =
            owner.filter(|_| matches!(caller, Vertex::Owner(..))).map(|(it, profile)| profile.name(it.id));
        let wanted = Wanted::Answer { id, caller: name };
        match activity {
            Activity::Idle => None,
            Activity::Calling => Some(Waiter::new(FOR_ANSWER | id.time, caller.clone(), wanted, standing)),
            Activity::Committing => {
                Some(Waiter::new(FOR_COMMIT | id.time, caller.clone(), wanted, SPARED).last_resort())
            }
        }
    }
}

impl chase::Host for TransactionHost<'_> {
    type Owner = Vertex;
    type Resource = Wanted;

    fn waits(&self, vertex: &Vertex) -> Vec<Waiter<Vertex, Wanted>> {
        let own = match vertex {
            Vertex::Transaction(id) => [self.wait_at_store(*id), self.wait_for_owner(*id)],
            _ => [None, None],
        };
        let calls =
            self.callers.transactions_of(vertex).into_iter().map(|id| self.wait_for_answer(vertex, id));
        own.into_iter().chain(calls).flatten().collect()
    }

    /// Edge chasing tells an owner's successive holds apart by a number. A transaction releases nothing
    /// before it ends, so that number is always 0.
    fn blockers(&self, waiter: &Waiter<Vertex, Wanted>, _: NodeId) -> Vec<Blocker<Vertex>> {
        let blockers = match (&waiter.resource, &waiter.owner) {
            (Wanted::Key(_), Vertex::Transaction(id)) => {
                let wait =
                    self.store.with(|engine| engine.wait_of(*id)).filter(|wait| wait.number == waiter.id);
                wait.into_iter().flat_map(|wait| wait.blockers).map(|it| Vertex::Transaction(it.id)).collect()
            }
            (Wanted::Answer { id, .. }, _) => vec![Vertex::Transaction(*id)],
            (Wanted::Owner(owner), _) => vec![Vertex::Owner(self.node, *owner)],
            _ => Vec::new(),
        };
        blockers.into_iter().map(|blocker| Blocker::new(blocker, 0)).collect()
    }

    fn holds_anything(&self, vertex: &Vertex) -> bool {
        self.callers.has_transaction(vertex)
            || matches!(vertex, Vertex::Transaction(id) if self.store.with(|engine| engine.may_be_on_a_cycle(*id)))
    }

    fn home(&self, vertex: &Vertex) -> Option<NodeId> {
        if let Vertex::Transaction(id) = vertex { Some(id.origin.id) } else { None }
    }

    fn whereabouts(&self, vertex: &Vertex) -> Vec<NodeId> {
        if let Vertex::Transaction(id) = vertex { self.two_phase.whereabouts(*id) } else { Vec::new() }
    }

    fn other_manager(&self, vertex: &Vertex) -> Option<u8> {
        matches!(vertex, Vertex::Owner(..)).then_some(LOCKS)
    }
}
