//! The locks of a whole cluster, and the little of them that each node can see.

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
pub(super) struct Stake {
    pub(super) id: u64,
    pub(super) owner: Owner,
    pub(super) resource: u64,
    pub(super) units: u64,
    pub(super) standing: Standing,
    pub(super) node: NodeId,
    /// Its node has heard of the grant, which may be some time after it could be made.
    pub(super) held: bool,
}

#[derive(Debug)]
pub(super) struct World {
    pub(super) style: Style,
    pub(super) nodes: u64,
    /// In order of asking, which is the order of service.
    pub(super) stakes: Vec<Stake>,
    ids: u64,
}

impl World {
    pub(super) fn new(style: Style, nodes: u64) -> Rc<RefCell<Self>> {
        Rc::new(RefCell::new(Self { style, nodes, stakes: Vec::new(), ids: 0 }))
    }

    pub(super) fn ask(&mut self, owner: Owner, resource: u64, units: u64, standing: Standing) -> Stake {
        self.ids += 1;
        let node =
            if self.style == Style::Transactions { NodeId(resource % self.nodes + 1) } else { owner.0 };
        self.stakes.push(Stake { id: self.ids, owner, resource, units, standing, node, held: false });
        self.stakes[self.stakes.len() - 1].clone()
    }

    /// The waits that would remain if only these owners kept what they have and have asked for.
    pub(super) fn unserved(&self, stays: impl Fn(&Owner) -> bool) -> Vec<&Stake> {
        let staying: Vec<_> = self.stakes.iter().filter(|stake| stays(&stake.owner)).collect();
        let ahead = |of: &Stake| -> u64 {
            staying.iter().filter(|s| s.resource == of.resource && s.id < of.id).map(|s| s.units).sum()
        };
        staying.iter().copied().filter(|stake| !stake.held && ahead(stake) + stake.units > ALL).collect()
    }

    /// The waits that can never be served.
    pub(super) fn deadlocked(&self) -> Vec<&Stake> {
        let mut stuck: BTreeSet<Owner> = self.stakes.iter().map(|stake| stake.owner).collect();
        loop {
            let waits = self.unserved(|owner| stuck.contains(owner));
            let still: BTreeSet<Owner> = waits.iter().map(|stake| stake.owner).collect();
            if still == std::mem::replace(&mut stuck, still.clone()) {
                return waits;
            }
        }
    }
}

/// One node's part of the world.
#[derive(Clone, Debug)]
pub(super) struct Sight(pub(super) NodeId, pub(super) Rc<RefCell<World>>);

impl Host for Sight {
    type Owner = Owner;
    type Resource = Want;

    fn waits(&self, owner: &Owner) -> Vec<Waiter<Owner, Want>> {
        let world = self.1.borrow();
        let waiter = |stake: &Stake| {
            let waiter = Waiter::new(stake.id, *owner, (stake.resource, stake.units), stake.standing);
            let waiter = waiter.units(stake.units, ALL);
            if world.style == Style::Transactions { waiter } else { waiter.anywhere() }
        };
        world.stakes.iter().filter(|s| s.node == self.0 && s.owner == *owner && !s.held).map(waiter).collect()
    }

    fn blockers(&self, waiter: &Waiter<Owner, Want>, _: NodeId) -> Vec<Blocker<Owner>> {
        let (world, (resource, units)) = (self.1.borrow(), waiter.resource);
        let blocker = |stake: &Stake| {
            let blocker = Blocker::new(stake.owner, stake.id).units(stake.units);
            match world.style {
                _ if stake.held => Some(blocker),
                Style::Locks => (units < ALL && stake.id < waiter.id).then_some(blocker),
                Style::Transactions => (stake.id < waiter.id).then_some(blocker),
            }
        };
        let here =
            world.stakes.iter().filter(|s| s.node == self.0 && s.resource == resource && s.id != waiter.id);
        here.filter_map(blocker).collect()
    }

    fn home(&self, owner: &Owner) -> Option<NodeId> {
        (self.1.borrow().style == Style::Transactions).then_some(owner.0)
    }

    fn whereabouts(&self, owner: &Owner) -> Vec<NodeId> {
        assert_eq!(owner.0, self.0, "only its home knows");
        self.1.borrow().stakes.iter().filter(|s| s.owner == *owner && !s.held).map(|s| s.node).collect()
    }
}
