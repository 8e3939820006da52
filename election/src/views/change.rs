//! A change of the roster or the settings, and why one may be refused.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use entente_core::NodeId;
use serde::{Deserialize, Serialize};

use super::config::MAX_ADDRESS;
use super::configuration::Configuration;

/// The most voters that a change may leave a cluster with.
pub const MAX_VOTERS: usize = 64;

/// A change to the roster or the settings. What holds already is no mistake, so a change can be repeated.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[must_use]
pub struct Change {
    pub(super) add: BTreeSet<NodeId>,
    pub(super) remove: BTreeSet<NodeId>,
    pub(super) readmit: BTreeSet<NodeId>,
    pub(super) address: Option<(NodeId, Arc<str>)>,
    pub(super) lease: Option<Duration>,
    pub(super) preempt: Option<bool>,
    pub(super) named: BTreeMap<String, String>,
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

    /// Removes a node, whether it is running or not.
    pub fn remove(mut self, id: impl Into<NodeId>) -> Self {
        self.remove.insert(id.into());
        self
    }

    /// Lets a node with an id that was removed join again, with empty storage.
    pub fn readmit(mut self, id: impl Into<NodeId>) -> Self {
        self.readmit.insert(id.into());
        self
    }

    /// Sets the cluster's lease, to one of [`LEASES`](super::LEASES).
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease: Some(lease), ..self }
    }

    /// Sets whether a node takes over from a working leader that it outranks.
    pub fn preempt(self, preempt: bool) -> Self {
        Self { preempt: Some(preempt), ..self }
    }

    /// Sets one of the [named](super::ClusterSettings::named) settings.
    pub fn set(mut self, name: &str, value: &str) -> Self {
        self.named.insert(name.into(), value.into());
        self
    }

    /// Has every node look for a voter at `address`, beside the one that it was set up with.
    pub fn address(self, id: impl Into<NodeId>, address: &str) -> Self {
        Self { address: Some((id.into(), address.into())), ..self }
    }

    /// Whether the change is made, except that former voters may still be retiring and former leases running.
    pub(super) fn is_decided_in(&self, Configuration { roster, settings, .. }: &Configuration) -> bool {
        roster.settled_voters().is_some_and(|voters| self.add.is_subset(voters))
            && self.remove.iter().all(|id| roster.removed.contains(id) || roster.is_retiring(*id))
            && self.readmit.iter().all(|id| !roster.removed.contains(id) && !roster.is_retiring(*id))
            && self.address.iter().all(|(id, text)| roster.pinned(*id) == Some(text))
            && self.lease.is_none_or(|lease| lease == settings.lease())
            && self.preempt.is_none_or(|preempt| preempt == settings.preempt)
            && self.named.iter().all(|(name, value)| settings.named.get(name) == Some(value))
    }

    /// Whether the change is made, in the replicated store too.
    pub(super) fn is_done_in(&self, configuration: &Configuration) -> bool {
        let Configuration { roster, settings, .. } = configuration;
        self.is_decided_in(configuration)
            && (self.lease.is_none() || !settings.is_changing())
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
    #[error("another change of members or settings is under way; try again when it is over")]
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
    #[error("node {0} is removed; to use its id again, readmit it and start it with empty storage")]
    Removed(NodeId),
    /// There was never a working view in which to ask.
    #[error("the cluster has no leader to make the change")]
    NoLeader,
    /// The leader was asked, but the time ran out or another change came in between.
    #[error("the change was not confirmed, and may or may not be made; it is safe to repeat")]
    Unconfirmed,
    /// A client asked that is no operator.
    #[error("only a member or an operator may change the cluster's members or settings")]
    Client,
    /// The lease is too short or too long.
    #[error("a lease of {0:?} is out of range: it may be from 20 ms to an hour")]
    Lease(Duration),
    /// The cluster has no setting of this name.
    #[error("the cluster has no setting called `{}`", .0.escape_debug())]
    UnknownSetting(String),
    /// This member couldn't run under the new settings, for this reason.
    #[error("node {0} couldn't run with those settings: {1}")]
    Unfit(NodeId, String),
    /// This many clients have sessions, and under the new settings the cluster would serve none.
    #[error("clients have sessions ({0} of them), and that algorithm serves no clients; stop them first")]
    Sessions(usize),
    /// This name is held or waited for beside others, and the new algorithm grants only exclusive holds.
    #[error("`{}` is in use as a shared lock or a semaphore, and that algorithm has neither", .0.escape_debug())]
    Shared(String),
}

/// The ids, with commas between them.
pub(super) fn list<'a>(ids: impl IntoIterator<Item = &'a NodeId>) -> String {
    ids.into_iter().map(NodeId::to_string).collect::<Vec<_>>().join(", ")
}
