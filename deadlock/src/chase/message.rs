//! The messages of edge chasing.

use entente_core::{Incarnation, NodeId};
use serde::{Deserialize, Serialize};

use super::{Blocker, Waiter};

/// What nodes send each other.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Message<O, R> {
    /// The numbers of the lock managers that it is from and for.
    pub(super) from: u8,
    pub(super) to: u8,
    pub(super) kind: Kind<O, R>,
}

impl<O, R> Message<O, R> {
    /// The [number](super::Probes::manager) of the lock manager that it is for.
    pub fn manager(&self) -> u8 {
        self.to
    }
}

/// One lock manager of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct Address {
    pub(super) node: NodeId,
    pub(super) manager: u8,
}

/// A lock manager, from one start of its node until the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct Site {
    pub(super) address: Address,
    pub(super) incarnation: Incarnation,
}

impl Site {
    pub(super) const LOWEST: Self =
        Self { address: Address { node: NodeId(0), manager: 0 }, incarnation: Incarnation(0) };

    pub(super) fn node(self) -> NodeId {
        self.address.node
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Kind<O, R> {
    Probe(Probe<O>, Target<O, R>),
    /// Tells the node of a probe's initiator which edges the probe met at the sending node.
    Report(O, Vec<Observation<O, R>>),
    /// Tells the victim's node that the probe of this initiator found a candidate deadlock.
    Found(O, Candidate<O, R>),
    /// Asks whether the observations that concern the receiver are still true.
    Confirm {
        round: Serial,
        victim: u64,
        observations: Vec<Observation<O, R>>,
    },
    /// Answers `Confirm`.
    Confirmed {
        round: Serial,
        victim: u64,
        still_true: bool,
    },
    /// Says that a round of confirmation is over, so it no longer pins these waits.
    Unpin {
        round: Serial,
        waits: Vec<u64>,
    },
    /// Tells an initiator to probe again: its candidate has been dealt with, but it may be in another
    /// deadlock.
    Retry {
        initiator: O,
        aborted: bool,
    },
}

/// The id of a probe or a round of confirmation. It is unique among all incarnations of all nodes.
pub(super) type Serial = (Site, u64);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Probe<O> {
    pub(super) serial: Serial,
    /// The blocked owner for which the probe was first sent.
    pub(super) initiator: O,
    /// Nodes pass a probe on only once, but remember that for a limited time. This count stops a probe
    /// that travels so slowly that they forget it.
    pub(super) hops: usize,
}

/// What a probe looks for at the node that receives it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Target<O, R> {
    /// The owners that block this wait, which is at the given node.
    Blockers(Waiter<O, R>, Site),
    /// The waits of this owner. The owner's home also forwards the probe to the other nodes where it waits.
    Owner(O),
}

/// Some edges of the wait-for graph: a wait, and the owners that blocked it at one node.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Observation<O, R> {
    pub(super) waiter: Waiter<O, R>,
    pub(super) waits_at: Site,
    pub(super) seen_at: Site,
    pub(super) blockers: Vec<Blocker<O>>,
}

impl<O, R> Observation<O, R> {
    /// Identifies the wait in the whole cluster.
    pub(super) fn wait(&self) -> (Site, u64, &O) {
        (self.waits_at, self.waiter.id, &self.waiter.owner)
    }
}

/// A deadlock that is not confirmed yet: a minimal set of waits that block each other, with the victim's
/// first. Among plain locks that is a cycle. With semaphores it includes enough holders to leave each
/// waiter short of units.
pub(super) type Candidate<O, R> = Vec<Observation<O, R>>;
