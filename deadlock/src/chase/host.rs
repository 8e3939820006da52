//! What edge chasing asks of the lock manager on its node, and what it tells it.

use std::fmt::Debug;

use entente_core::NodeId;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Deadlock, Standing};

/// The lock manager of one node. It is asked only when a probe arrives, so detection adds nothing to the
/// cost of taking and releasing a lock.
///
/// Each answer must be true at some moment during the call. Answers need not agree with each other.
pub trait Host {
    /// Who holds and waits. No two owners in the cluster are equal.
    type Owner: Clone + Ord + Debug + Serialize + DeserializeOwned;
    /// What a wait is for, with whatever [`blockers`](Self::blockers) must know of it, such as its mode.
    type Resource: Clone + Debug + Serialize + DeserializeOwned;

    /// The waits of `owner` at this node.
    fn waits(&self, owner: &Self::Owner) -> Vec<Waiter<Self::Owner, Self::Resource>>;

    /// The owners at this node that block `waiter`, which waits at `node`: first the holders that it
    /// conflicts with, then the waiters ahead of it that it may not overtake. Those of them that wait for the
    /// same holders may be left out, if the host sends [`Granted`](super::Request::Granted). List the waiter's own
    /// owner only if its hold really blocks the wait, as a semaphore's permits do and a lock being upgraded does not.
    fn blockers(
        &self,
        waiter: &Waiter<Self::Owner, Self::Resource>,
        node: NodeId,
    ) -> Vec<Blocker<Self::Owner>>;

    /// At a [coordinator](super::Request::Coordinated): the nodes at which `waiter` may have blockers, and
    /// which `node`, where it waits, doesn't ask itself.
    fn blocking_nodes(&self, _waiter: &Waiter<Self::Owner, Self::Resource>, _node: NodeId) -> Vec<NodeId> {
        Vec::new()
    }

    /// Whether `owner`, which waits here, may still hold something. One that holds nothing stops probing.
    fn holds_anything(&self, _owner: &Self::Owner) -> bool {
        true
    }

    /// The node that knows the [`whereabouts`](Self::whereabouts) of `owner`. Only an owner that may hold at
    /// one node and wait at another, such as a distributed transaction, needs one.
    fn home(&self, _owner: &Self::Owner) -> Option<NodeId> {
        None
    }

    /// The other nodes at which `owner` may be waiting. Only the owner's home is asked.
    fn whereabouts(&self, _owner: &Self::Owner) -> Vec<NodeId> {
        Vec::new()
    }

    /// The [number](super::Probes::manager) of another lock manager on this node, at which `owner` may be waiting.
    fn other_manager(&self, _owner: &Self::Owner) -> Option<u8> {
        None
    }
}

/// One wait of one owner.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Waiter<O, R> {
    /// A number that no other wait has had in this incarnation of its node. One wait may be shown under two
    /// owners, such as its own and a place in a queue, with the same id and standing.
    pub id: u64,
    /// Who waits.
    pub owner: O,
    /// What it waits for.
    pub resource: R,
    /// What ranks the owner as a victim. It must not change during the wait, or nodes would disagree.
    pub standing: Standing,
    /// Whether its blockers may be on any node.
    pub anywhere: bool,
    /// How many units its blockers could keep for ever and still leave enough for it.
    pub slack: u64,
    /// Whether it is the victim only of a deadlock that has no other kind of wait.
    pub last_resort: bool,
}

impl<O, R> Waiter<O, R> {
    /// A wait that lasts as long as any of its blockers does, and whose blockers are all known at its own node.
    pub fn new(id: u64, owner: O, resource: R, standing: Standing) -> Self {
        Self { id, owner, resource, standing, anywhere: false, slack: 0, last_resort: false }
    }

    /// Says that this node doesn't know who holds the resource, so every member must be asked.
    #[must_use]
    pub fn anywhere(self) -> Self {
        Self { anywhere: true, ..self }
    }

    /// Spares it while its deadlock has a wait that isn't marked so. Among those that are, the youngest is the
    /// victim, whatever the rule.
    #[must_use]
    pub fn last_resort(self) -> Self {
        Self { last_resort: true, ..self }
    }

    /// Says that it wants `count` units of a resource that has `of`.
    #[must_use]
    pub fn units(self, count: u64, of: u64) -> Self {
        Self { slack: of.saturating_sub(count), ..self }
    }
}

/// An owner that blocks a wait.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Blocker<O> {
    pub(super) owner: O,
    id: u64,
    pub(super) units: u64,
}

impl<O> Blocker<O> {
    /// An owner that holds the resource, or is sure to get it first. `id` must stay the same for as long
    /// as it blocks the wait, and differ if it releases and acquires again. A fencing token will do.
    pub fn new(owner: O, id: u64) -> Self {
        Self { owner, id, units: 1 }
    }

    /// Says how many units it has or is queued for, if not one.
    #[must_use]
    pub fn units(self, units: u64) -> Self {
        Self { units, ..self }
    }
}

/// A confirmed deadlock. The lock manager must fail the victim's wait, if that is still there.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Verdict<O, R> {
    /// The [id](Waiter::id) of the victim's wait, which is at this node.
    pub wait: u64,
    /// The cycle, which starts with that wait.
    pub deadlock: Deadlock<O, R>,
}
