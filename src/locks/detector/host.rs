//! The lock table as a part of the wait-for graph: who waits at this node, and who at this node blocks a wait.
//!
//! Of a queue only the head is shown. Each node serves its own waiters in order, and passes one at a time
//! to the lock algorithm. So once nothing moves any more, a wait is blocked by a holder, by the head of its
//! node's queue, or by the head of another node's queue that is first in line at the coordinator. A probe
//! thus costs the same however long the queues are. Heads matter only to shared locks and semaphores,
//! because whatever blocks the requests ahead of an exclusive wait blocks that wait directly too.

use entente_core::NodeId;
use entente_deadlock::chase::{Blocker, Host, Waiter};
use entente_mutex_algos::algorithms::AnyAlgorithm;
use entente_mutex_algos::internal::request_ahead_of;
use entente_mutex_algos::locks::{Claim, Ticket};
use entente_mutex_algos::{Locks, Mode, Name};
use entente_txn::internal::{Bytes, Callers, SPARED, TRANSACTIONS, Vertex, Wanted};

use super::waits::Waits;
use crate::locks::kind::LockKind;

/// A request in the form in which the graph carries it, since the transactions know nothing of names and modes.
fn encode(name: &Name, mode: Mode) -> Bytes {
    postcard::to_stdvec(&(name, mode)).expect("a name can be written to memory")[..].into()
}

fn decode(request: &Bytes) -> Option<(Name, Mode)> {
    postcard::from_bytes(request).ok()
}

fn request_of(waiter: &Waiter<Vertex, Wanted>) -> Option<(Name, Mode)> {
    if let Wanted::Lock { request, .. } = &waiter.resource { decode(request) } else { None }
}

/// What edge chasing reads during one step.
pub(super) struct LockHost<'a> {
    pub(super) node: NodeId,
    pub(super) locks: &'a Locks<AnyAlgorithm>,
    pub(super) waits: &'a Waits,
    pub(super) callers: &'a Callers,
}

impl LockHost<'_> {
    /// Whether an owner holds a lock, or has a transaction that may hold a key.
    pub(super) fn holds(&self, owner: u64) -> bool {
        self.locks.claims_of(owner).any(|claim| claim.token.is_some())
            || self.callers.has_transaction(&Vertex::Owner(self.node, owner))
    }

    /// The first request in this node's queue for `name`, unless that one won't wait.
    fn head(&self, name: &Name) -> Option<Claim<'_>> {
        self.locks.claims_on(name).find(|claim| claim.token.is_none()).filter(|head| !head.unless_busy)
    }

    /// A granted request as a blocker of a wait in the mode `against`, unless both only read. One with no owner
    /// waits for nothing else, and so is on no cycle.
    fn holder(&self, claim: Claim<'_>, against: Mode) -> Option<Blocker<Vertex>> {
        let vertex = Vertex::Owner(self.node, claim.owner?);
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
        heads.map(|(node, mode, id)| Blocker::new(Vertex::Head(node, encode(name, mode)), id).units(u64::MAX))
    }
}

impl Host for LockHost<'_> {
    type Owner = Vertex;
    type Resource = Wanted;

    fn waits(&self, vertex: &Vertex) -> Vec<Waiter<Vertex, Wanted>> {
        let waiter = |ticket: Ticket, name: &Name, mode: Mode| {
            let wait = self.waits.get(ticket);
            let caller = wait.map_or("a request with no owner".into(), |wait| wait.profile.name(wait.owner));
            let is_lock = name.space() == LockKind::Lock as u8;
            let text =
                if is_lock { name.to_string() } else { format!("{} {name}", LockKind::describe(name)) };
            let wanted = Wanted::Lock { request: encode(name, mode), text, caller };
            let waiter =
                Waiter::new(ticket.0, vertex.clone(), wanted, wait.map_or(SPARED, |it| it.profile.standing));
            waiter.anywhere().units(mode.units().into(), mode.limit().into())
        };
        match vertex {
            Vertex::Owner(node, owner) if *node == self.node => {
                self.waits.of(*owner).map(|(ticket, wait)| waiter(ticket, &wait.name, wait.mode)).collect()
            }
            Vertex::Head(node, request) if *node == self.node => {
                let Some((name, mode)) = decode(request) else { return Vec::new() };
                let head = self.head(&name).filter(|head| head.mode == mode);
                Vec::from_iter(head.map(|head| waiter(head.ticket, &name, mode)))
            }
            _ => Vec::new(),
        }
    }

    fn blockers(&self, waiter: &Waiter<Vertex, Wanted>, node: NodeId) -> Vec<Blocker<Vertex>> {
        let Some((name, mode)) = &request_of(waiter) else { return Vec::new() };
        let holders = self.locks.claims_on(name).take_while(|claim| claim.token.is_some());
        let mut blockers: Vec<_> = holders.filter_map(|holder| self.holder(holder, *mode)).collect();
        if !mode.is_exclusive() && matches!(waiter.owner, Vertex::Owner(..)) {
            blockers.extend(self.heads(name, waiter.id, node));
        }
        blockers
    }

    /// A member asks the other members itself. A client asks only the coordinator.
    fn blocking_nodes(&self, waiter: &Waiter<Vertex, Wanted>, node: NodeId) -> Vec<NodeId> {
        let mut ahead = request_of(waiter).map_or_else(Vec::new, |(name, _)| self.locks.ahead(&name));
        ahead.retain(|other| node.is_client() || other.is_client());
        ahead
    }

    fn home(&self, vertex: &Vertex) -> Option<NodeId> {
        if let Vertex::Head(node, ..) = vertex { Some(*node) } else { None }
    }

    fn holds_anything(&self, vertex: &Vertex) -> bool {
        matches!(vertex, Vertex::Owner(node, owner) if *node == self.node && self.holds(*owner))
    }

    fn other_manager(&self, vertex: &Vertex) -> Option<u8> {
        self.callers.has_transaction(vertex).then_some(TRANSACTIONS)
    }
}
