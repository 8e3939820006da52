//! The locks of a whole cluster, and the part of them that each node can see.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use entente_core::NodeId;

use crate::Standing;
use crate::chase::{Blocker, Host, Waiter};

/// A node, and a number on it.
pub(super) type Owner = (NodeId, u64);

/// A resource and some units of it.
pub(super) type Want = (u64, u64);

/// Every resource has this many units. A writer takes them all, and a reader one.
pub(super) const ALL: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Style {
    /// An owner holds and waits at its own node, which knows nothing of other nodes' owners.
    Locks,
    /// An owner holds and waits at the resource's node.
    Transactions,
}

/// One request, from when it is made until it is released.
#[derive(Clone, Debug)]
pub(super) struct LockRequest {
    pub(super) id: u64,
    pub(super) owner: Owner,
    pub(super) resource: u64,
    pub(super) units: u64,
    pub(super) standing: Standing,
    pub(super) node: NodeId,
    /// Whether its node has heard of the grant, which may be some time after it could be made.
    pub(super) held: bool,
}

#[derive(Debug)]
pub(super) struct World {
    pub(super) style: Style,
    pub(super) nodes: u64,
    /// In order of asking, which is the order of service.
    pub(super) requests: Vec<LockRequest>,
    ids: u64,
}

impl World {
    pub(super) fn new(style: Style, nodes: u64) -> Rc<RefCell<Self>> {
        Rc::new(RefCell::new(Self { style, nodes, requests: Vec::new(), ids: 0 }))
    }

    pub(super) fn ask(&mut self, owner: Owner, resource: u64, units: u64, standing: Standing) -> LockRequest {
        self.ids += 1;
        let node =
            if self.style == Style::Transactions { NodeId(resource % self.nodes + 1) } else { owner.0 };
        self.requests.push(LockRequest { id: self.ids, owner, resource, units, standing, node, held: false });
        self.requests[self.requests.len() - 1].clone()
    }

    /// The waits that would remain if only these owners kept what they have and have asked for.
    pub(super) fn unserved(&self, stays: impl Fn(&Owner) -> bool) -> Vec<&LockRequest> {
        let staying: Vec<_> = self.requests.iter().filter(|request| stays(&request.owner)).collect();
        let ahead = |of: &LockRequest| -> u64 {
            staying.iter().filter(|s| s.resource == of.resource && s.id < of.id).map(|s| s.units).sum()
        };
        staying
            .iter()
            .copied()
            .filter(|request| !request.held && ahead(request) + request.units > ALL)
            .collect()
    }

    /// The waits that can never be served.
    pub(super) fn deadlocked(&self) -> Vec<&LockRequest> {
        let mut stuck: BTreeSet<Owner> = self.requests.iter().map(|request| request.owner).collect();
        loop {
            let waits = self.unserved(|owner| stuck.contains(owner));
            let still: BTreeSet<Owner> = waits.iter().map(|request| request.owner).collect();
            if still == std::mem::replace(&mut stuck, still.clone()) {
                return waits;
            }
        }
    }
}

/// One node's part of the world.
#[derive(Clone, Debug)]
pub(super) struct NodeHost(pub(super) NodeId, pub(super) Rc<RefCell<World>>);

impl Host for NodeHost {
    type Owner = Owner;
    type Resource = Want;

    fn waits(&self, owner: &Owner) -> Vec<Waiter<Owner, Want>> {
        let world = self.1.borrow();
        let waiter = |request: &LockRequest| {
            let waiter = Waiter::new(request.id, *owner, (request.resource, request.units), request.standing);
            let waiter = waiter.units(request.units, ALL);
            if world.style == Style::Transactions { waiter } else { waiter.anywhere() }
        };
        world
            .requests
            .iter()
            .filter(|s| s.node == self.0 && s.owner == *owner && !s.held)
            .map(waiter)
            .collect()
    }

    fn blockers(&self, waiter: &Waiter<Owner, Want>, _: NodeId) -> Vec<Blocker<Owner>> {
        let (world, (resource, units)) = (self.1.borrow(), waiter.resource);
        let blocker = |request: &LockRequest| {
            let blocker = Blocker::new(request.owner, request.id).units(request.units);
            match world.style {
                _ if request.held => Some(blocker),
                Style::Locks => (units < ALL && request.id < waiter.id).then_some(blocker),
                Style::Transactions => (request.id < waiter.id).then_some(blocker),
            }
        };
        let here =
            world.requests.iter().filter(|s| s.node == self.0 && s.resource == resource && s.id != waiter.id);
        here.filter_map(blocker).collect()
    }

    fn home(&self, owner: &Owner) -> Option<NodeId> {
        (self.1.borrow().style == Style::Transactions).then_some(owner.0)
    }

    fn whereabouts(&self, owner: &Owner) -> Vec<NodeId> {
        assert_eq!(owner.0, self.0, "only its home knows");
        self.1.borrow().requests.iter().filter(|s| s.owner == *owner && !s.held).map(|s| s.node).collect()
    }
}
