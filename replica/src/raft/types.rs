//! The types that openraft is instantiated with.

use std::fmt;
use std::sync::Arc;

use entente_core::NodeId;
use openraft::type_config::alias;
use serde::{Deserialize, Serialize};

use crate::executor::RaftRuntime;
use crate::garbage::Collected;
use crate::state::{Proposal, State, Verdict};

openraft::declare_raft_types!(
    pub(crate) Types:
        D = Arc<Proposal>,
        R = Vec<Verdict>,
        NodeId = Identity,
        Node = (),
        AsyncRuntime = RaftRuntime,
);

pub(crate) type Vote = alias::VoteOf<Types>;
pub(crate) type LogId = alias::LogIdOf<Types>;
pub(crate) type Entry = alias::EntryOf<Types>;
pub(crate) type Metrics = openraft::RaftMetrics<Types>;
pub(crate) type Membership = openraft::Membership<Identity, ()>;
pub(crate) type StoredMembership = alias::StoredMembershipOf<Types>;
pub(crate) type SnapshotMeta = alias::SnapshotMetaOf<Types>;
/// openraft may be the last to hold a snapshot, so its state is wrapped to be freed on another thread.
pub(crate) type SnapshotData = Arc<Collected<State>>;
pub(crate) type Snapshot = alias::SnapshotOf<Types, SnapshotData>;

/// A member of the Raft group: a node together with its storage.
///
/// Raft is safe only if a voter never forgets a vote or an entry. A node that comes back with empty
/// storage draws a new `disk`, and so is a stranger to the group: it refuses every call that is meant for the
/// voter that it was. It catches up as a learner, and then takes that voter's place in an ordinary change of
/// members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) node: NodeId,
    /// A random number, drawn when the storage was first used. It is never 0 for a running node.
    #[serde(with = "postcard::fixint::le")]
    pub(crate) disk: u64,
}

impl From<u64> for Identity {
    /// A placeholder for a node whose storage is not known yet. No running node has this identity.
    fn from(node: u64) -> Self {
        Self { node: NodeId(node), disk: 0 }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{:x}", self.node, self.disk)
    }
}
