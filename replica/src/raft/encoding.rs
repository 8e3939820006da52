//! How openraft's values are serialized. These types mirror openraft's own, so that no release of openraft
//! can change what is on a disk or on the wire.

use std::collections::BTreeSet;
use std::sync::Arc;

use openraft::EntryPayload;
use openraft::impls::leader_id_adv::LeaderId;
use serde::{Deserialize, Serialize};

use super::types::{Entry, Identity, LogId, Membership, SnapshotMeta, StoredMembership, Vote};
use crate::state::Proposal;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct EncodedVote {
    term: u64,
    candidate: Identity,
    won: bool,
}

impl From<Vote> for EncodedVote {
    fn from(Vote { leader_id, committed }: Vote) -> Self {
        Self { term: leader_id.term, candidate: leader_id.node_id, won: committed }
    }
}

impl From<EncodedVote> for Vote {
    fn from(EncodedVote { term, candidate, won }: EncodedVote) -> Self {
        Self { leader_id: LeaderId { term, node_id: candidate }, committed: won }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct EncodedLogId {
    term: u64,
    leader: Identity,
    index: u64,
}

impl From<LogId> for EncodedLogId {
    fn from(LogId { leader_id, index }: LogId) -> Self {
        Self { term: leader_id.term, leader: leader_id.node_id, index }
    }
}

impl From<EncodedLogId> for LogId {
    fn from(EncodedLogId { term, leader, index }: EncodedLogId) -> Self {
        Self::new(LeaderId { term, node_id: leader }, index)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct EncodedMembership {
    /// One set, or the old and the new one during a change.
    voters: Vec<BTreeSet<Identity>>,
    learners: BTreeSet<Identity>,
}

impl From<&Membership> for EncodedMembership {
    fn from(membership: &Membership) -> Self {
        Self {
            voters: membership.get_joint_config().clone(),
            learners: membership.non_write_voter_ids().collect(),
        }
    }
}

impl From<EncodedMembership> for Membership {
    fn from(group: EncodedMembership) -> Self {
        Self::new_with_defaults(group.voters, group.learners)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct EncodedEntry(EncodedLogId, Payload);

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Payload {
    Blank,
    Proposal(Arc<Proposal>),
    Members(EncodedMembership),
}

impl From<&Entry> for EncodedEntry {
    fn from(entry: &Entry) -> Self {
        let payload = match &entry.payload {
            EntryPayload::Blank => Payload::Blank,
            EntryPayload::Normal(proposal) => Payload::Proposal(proposal.clone()),
            EntryPayload::Membership(membership) => Payload::Members(membership.into()),
        };
        Self(entry.log_id.into(), payload)
    }
}

impl From<EncodedEntry> for Entry {
    fn from(EncodedEntry(id, payload): EncodedEntry) -> Self {
        let payload = match payload {
            Payload::Blank => EntryPayload::Blank,
            Payload::Proposal(proposal) => EntryPayload::Normal(proposal),
            Payload::Members(group) => EntryPayload::Membership(group.into()),
        };
        Self { log_id: id.into(), payload }
    }
}

/// Where in the log a snapshot was taken, and who the members were there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct EncodedSnapshotMeta {
    last: Option<EncodedLogId>,
    /// The entry that last changed the members.
    changed: Option<EncodedLogId>,
    group: EncodedMembership,
}

impl From<&SnapshotMeta> for EncodedSnapshotMeta {
    fn from(SnapshotMeta { last_log_id, last_membership }: &SnapshotMeta) -> Self {
        let changed = last_membership.log_id().map(Into::into);
        Self { last: last_log_id.map(Into::into), changed, group: last_membership.membership().into() }
    }
}

impl From<EncodedSnapshotMeta> for SnapshotMeta {
    fn from(EncodedSnapshotMeta { last, changed, group }: EncodedSnapshotMeta) -> Self {
        let last_membership = StoredMembership::new(changed.map(Into::into), group.into());
        Self { last_log_id: last.map(Into::into), last_membership }
    }
}
