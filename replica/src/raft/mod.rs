//! openraft, fitted with our types, storage and network.

mod forms;
mod journal;
mod log;
mod machine;
mod network;
mod serve;
mod upgrade;

use std::fmt;
use std::sync::Arc;

use entente_core::NodeId;
use openraft::type_config::alias;
use openraft::{Config, SnapshotPolicy};
use serde::{Deserialize, Serialize};

pub(crate) use self::forms::Position;
pub(crate) use self::journal::{Journal, Record, Recovery};
pub(crate) use self::log::Log;
pub(crate) use self::machine::{Applied, Machine};
pub(crate) use self::network::{Call, Network, Post, Return};
pub(crate) use self::serve::Server;
use crate::limits::Tuning;
use crate::runtime::Runtime;
use crate::state::{Proposal, Verdict};

openraft::declare_raft_types!(
    pub(crate) Types:
        D = Arc<Proposal>,
        R = Vec<Verdict>,
        NodeId = Identity,
        Node = (),
        AsyncRuntime = Runtime,
);

pub(crate) type Raft = openraft::Raft<Types, Machine>;
pub(crate) type Vote = alias::VoteOf<Types>;
pub(crate) type LogId = alias::LogIdOf<Types>;
pub(crate) type Entry = alias::EntryOf<Types>;
pub(crate) type Membership = openraft::Membership<Identity, ()>;
pub(crate) type StoredMembership = alias::StoredMembershipOf<Types>;
pub(crate) type SnapshotMeta = alias::SnapshotMetaOf<Types>;
pub(crate) type Snapshot = alias::SnapshotOf<Types, Arc<crate::state::State>>;

/// A member of the Raft group: a node together with its storage.
///
/// Raft is safe only if a voter never forgets a vote or an entry. A node that comes back with empty
/// storage draws a new `disk`, and so is a stranger to the group: nothing that is meant for the voter
/// that it was reaches it. It catches up as a learner, and then takes that voter's place in an
/// ordinary change of members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) node: NodeId,
    #[serde(with = "postcard::fixint::le")]
    pub(crate) disk: u64,
}

impl From<u64> for Identity {
    /// A stand-in for a node whose storage is yet to be seen.
    fn from(node: u64) -> Self {
        Self { node: NodeId(node), disk: 0 }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{:x}", self.node, self.disk)
    }
}

/// A follower stands once the leader's lease, which is the longest election timeout, and then its own
/// timeout have passed. So the longest is half of the failover time.
pub(crate) fn config(tuning: &Tuning) -> Config {
    let failover = tuning.failover.as_millis() as u64;
    Config {
        cluster_name: "entente".into(),
        heartbeat_interval: failover / 10,
        election_timeout_min: failover / 4,
        election_timeout_max: failover / 2,
        enable_pre_vote: Some(true),
        // A leader that can send but not receive would otherwise keep the others from replacing it.
        quorum_loss_probe_interval: Some(failover),
        // A leader that restarts would otherwise stand at once, with no pre-vote, and could depose its successor.
        enable_leader_restore: Some(false),
        // Entries vary too much in size for a count of them to say when to compact.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: tuning.spare_entries,
        ..Config::default()
    }
}
