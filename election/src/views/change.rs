//! A change of the roster, and why one may be refused.

use std::collections::BTreeSet;
use std::sync::Arc;

use entente_core::NodeId;
use serde::{Deserialize, Serialize};

use super::config::MAX_ADDRESS;
use super::roster::Roster;

/// The most voters that a change may leave a cluster with.
pub const MAX_VOTERS: usize = 64;

/// A change to the roster. What holds already is no mistake, so a change can be repeated.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[must_use]
pub struct Change {
    pub(super) add: BTreeSet<NodeId>,
    pub(super) remove: BTreeSet<NodeId>,
    pub(super) address: Option<(NodeId, Arc<str>)>,
}

impl Change {
    /// One that changes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives a vote to a node that has joined.
    pub fn promote(mut self, id: impl Into<NodeId>) -> Self {
        self.add.insert(id.into());
        self
    }

    /// Removes a node for good, whether it is running or not.
    pub fn remove(mut self, id: impl Into<NodeId>) -> Self {
        self.remove.insert(id.into());
        self
    }

    /// Has every node look for a voter at `address`, whatever it was set up with.
    pub fn address(self, id: impl Into<NodeId>, address: &str) -> Self {
        Self { address: Some((id.into(), address.into())), ..self }
    }

    /// Whether the change is made in `roster`, except that former voters may still be retiring.
    pub(super) fn is_decided_in(&self, roster: &Roster) -> bool {
        let is_pinned = |(id, text): &(NodeId, Arc<str>)| {
            roster.addresses.get(id).is_some_and(|it| it.pinned && it.text == *text)
        };
        roster.settled_voters().is_some_and(|voters| self.add.is_subset(voters))
            && self.remove.iter().all(|id| roster.removed.contains(id) || roster.is_retiring(*id))
            && self.address.iter().all(is_pinned)
    }

    /// Whether the change is made in `roster` and in the replicated store.
    pub(super) fn is_done_in(&self, roster: &Roster) -> bool {
        self.is_decided_in(roster)
            && self.remove.is_subset(&roster.removed)
            && (self.add.is_empty() || roster.retiring.is_none())
    }
}

/// Why a change was not seen to be made. After all but [`Unconfirmed`](Self::Unconfirmed), nothing
/// has changed.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Declined {
    /// Another change is under way.
    #[error("another change of members is under way; try again when it is over")]
    InProgress,
    /// The new voters would have no majority without these, which are absent.
    #[error("the change would lose the majority, since these voters are absent: {}", list(.0))]
    WouldLoseMajority(Vec<NodeId>),
    /// There would be no voter, or too many.
    #[error("the change would leave {0} voters; a cluster has from 1 to {MAX_VOTERS}")]
    Size(usize),
    /// The node is neither a voter nor a member of the present view.
    #[error("node {0} is not a member; a new node must be running and have joined first")]
    NotMember(NodeId),
    /// The address is that of a node with no vote, which says for itself where it is.
    #[error("node {0} is not a voter")]
    NotVoter(NodeId),
    /// The address is empty or too long.
    #[error("an address has from 1 to {MAX_ADDRESS} bytes")]
    Address,
    /// The node would forget its votes at a restart.
    #[error("node {0} has no storage, so it can't be a voter")]
    Diskless(NodeId),
    /// The cluster has a replicated store, and the node keeps no copy of it.
    #[error(
        "node {0} has no copy of the replicated store, so it can't be a voter; start it with `replicated()`"
    )]
    NoReplica(NodeId),
    /// The node's copy of the replicated store didn't catch up in time.
    #[error(
        "node {0} is yet to catch up with the replicated store; check that the store has a leader, and try again"
    )]
    NotCaughtUp(NodeId),
    /// The node has been removed, or would be by this very change.
    #[error("node {0} is removed, and an id can't be used again")]
    Removed(NodeId),
    /// There was never a working view in which to ask.
    #[error("the cluster has no leader to make the change")]
    NoLeader,
    /// The leader was asked, but the time ran out or another change came in between.
    #[error("the change was not confirmed, and may or may not be made; it is safe to repeat")]
    Unconfirmed,
    /// A client asked.
    #[error("a client can't change the cluster's members; ask a member")]
    Client,
}

/// The ids, with commas between them.
pub(super) fn list<'a>(ids: impl IntoIterator<Item = &'a NodeId>) -> String {
    ids.into_iter().map(NodeId::to_string).collect::<Vec<_>>().join(", ")
}
