//! The lock table as a wait-for graph: vertex waits at this node, and vertex at this node blocks a wait.
//!
//! Of a queue only the head is shown. Each node serves its own waiters in order, and passes one at a time
//! to the lock algorithm. So once nothing moves any more, a wait is blocked by a holder, by the head of its
//! node's queue, or by the head of another node's queue that is first in line at the coordinator. A probe
//! thus costs the same however long the queues are. Heads matter only to shared locks and semaphores,
//! because whatever blocks the requests ahead of an exclusive wait blocks that wait directly too.

use std::sync::Arc;

use entente_core::NodeId;
use entente_deadlock::chase::{Blocker, Host, Waiter};
use entente_deadlock::{Deadlock, Standing, Wait};
use entente_mutex_algos::algorithms::AnyAlgorithm;
use entente_mutex_algos::internal::request_ahead_of;
use entente_mutex_algos::locks::{Claim, Ticket};
use entente_mutex_algos::{Locks, Mode, Name};
use serde::{Deserialize, Serialize};

use super::waits::Waits;
use crate::locks::space::Space;

/// The standing of a request with no owner. It ranks above every owner, so it is never the victim.
const SPARED: Standing = Standing::new(0).with_aborts(u32::MAX);

/// A vertex of the wait-for graph.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Vertex {
    Owner(NodeId, u64),
    /// A granted request that has no owner, and so waits for nothing else.
    Holder(NodeId, Ticket),
    /// The request that is first in a node's queue for a name, if it asks in this mode. It is named this way
    /// because the coordinator knows no more about it, and because it may have no owner.
    Head(NodeId, Name, Mode),
}

/// What a wait is for, and whose it is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Wanted {
    name: Name,
    mode: Mode,
    /// The id and the label of its owner, if it has one.
    caller: Option<(u64, Option<Arc<str>>)>,
}

/// What edge chasing reads during one step.
pub(super) struct LockHost<'a> {
    pub(super) node: NodeId,
    pub(super) locks: &'a Locks<AnyAlgorithm>,
    pub(super) waits: &'a Waits,
}

impl LockHost<'_> {
    pub(super) fn holds(&self, owner: u64) -> bool {
        self.locks.claims_of(owner).any(|claim| claim.token.is_some())
    }

    /// The first request in this node's queue for `name`, unless that one won't wait.
    fn head(&self, name: &Name) -> Option<Claim<'_>> {
        self.locks.claims_on(name).find(|claim| claim.token.is_none()).filter(|head| !head.unless_busy)
    }

    /// A granted request as a blocker of a wait in the mode `against`, unless both only read.
    fn holder(&self, claim: Claim<'_>, against: Mode) -> Option<Blocker<Vertex>> {
        let vertex =
            claim.owner.map_or(Vertex::Holder(self.node, claim.ticket), |id| Vertex::Owner(self.node, id));
        let units = if Mode::fit([claim.mode, against]) { claim.mode.units().into() } else { u64::MAX };
        let both_read = (claim.mode, against) == (Mode::SHARED, Mode::SHARED);
        (!both_read).then(|| Blocker::new(vertex, claim.ticket.0).units(units))
    }

    /// The heads of queues that this node knows to be ahead of the wait `id` at `node`.
    fn heads(&self, name: &Name, id: u64, node: NodeId) -> impl Iterator<Item = Blocker<Vertex>> {
        let own = self.head(name).filter(|head| node == self.node && head.ticket.0 < id);
        let other = match self.locks.algorithm() {
            AnyAlgorithm::Centralized(coordinator) => request_ahead_of(coordinator, node, name),
            _ => None,
        };
        let own = own.map(|head| (node, head.mode, head.ticket.0));
        let heads = own.into_iter().chain(other.map(|first| (first.node(), first.mode, first.asked.time)));
        // No request overtakes another, so a head blocks those behind it however few units it wants.
        heads.map(|(node, mode, id)| Blocker::new(Vertex::Head(node, name.clone(), mode), id).units(u64::MAX))
    }
}

impl Host for LockHost<'_> {
    type Owner = Vertex;
    type Resource = Wanted;

    fn waits(&self, vertex: &Vertex) -> Vec<Waiter<Vertex, Wanted>> {
        let waiter = |ticket: Ticket, name: &Name, mode: Mode| {
            let wait = self.waits.get(ticket);
            let caller = wait.map(|wait| (wait.owner, wait.profile.label.clone()));
            let wanted = Wanted { name: name.clone(), mode, caller };
            let waiter =
                Waiter::new(ticket.0, vertex.clone(), wanted, wait.map_or(SPARED, |it| it.profile.standing));
            waiter.anywhere().units(mode.units().into(), mode.limit().into())
        };
        match vertex {
            Vertex::Owner(node, owner) if *node == self.node => {
                self.waits.of(*owner).map(|(ticket, wait)| waiter(ticket, &wait.name, wait.mode)).collect()
            }
            Vertex::Head(node, name, mode) if *node == self.node => {
                let head = self.head(name).filter(|head| head.mode == *mode);
                Vec::from_iter(head.map(|head| waiter(head.ticket, name, *mode)))
            }
            _ => Vec::new(),
        }
    }

    fn blockers(&self, waiter: &Waiter<Vertex, Wanted>, node: NodeId) -> Vec<Blocker<Vertex>> {
        let Wanted { name, mode, .. } = &waiter.resource;
        let holders = self.locks.claims_on(name).take_while(|claim| claim.token.is_some());
        let mut blockers: Vec<_> = holders.filter_map(|holder| self.holder(holder, *mode)).collect();
        if !mode.is_exclusive() && matches!(waiter.owner, Vertex::Owner(..)) {
            blockers.extend(self.heads(name, waiter.id, node));
        }
        blockers
    }

    /// A member asks the other members itself. A client asks only the coordinator.
    fn blocking_nodes(&self, waiter: &Waiter<Vertex, Wanted>, node: NodeId) -> Vec<NodeId> {
        let mut ahead = self.locks.ahead(&waiter.resource.name);
        ahead.retain(|other| node.is_client() || other.is_client());
        ahead
    }

    fn home(&self, vertex: &Vertex) -> Option<NodeId> {
        if let Vertex::Head(node, ..) = vertex { Some(*node) } else { None }
    }

    fn holds_anything(&self, vertex: &Vertex) -> bool {
        matches!(vertex, Vertex::Owner(node, owner) if *node == self.node && self.holds(*owner))
    }
}

/// Describes a cycle with the user's names for its owners and locks.
pub(super) fn report(cycle: &Deadlock<Vertex, Wanted>) -> Option<Deadlock> {
    let describe = |wait: &Wait<Vertex, Wanted>| {
        let Wanted { name, caller, .. } = &wait.resource;
        let owner = match caller {
            Some((_, Some(label))) => label.to_string(),
            Some((id, None)) => format!("owner {id}"),
            None => "a request with no owner".into(),
        };
        let is_lock = name.space() == Space::Lock as u8;
        let resource = if is_lock { name.to_string() } else { format!("{} {name}", Space::describe(name)) };
        let mut described = Wait::new(owner, resource);
        described.node = wait.node;
        described
    };
    Deadlock::new(cycle.waits().iter().map(describe).collect())
}
