//! How openraft's values are written down. The forms are ours, so that no release of openraft changes
//! what is on a disk or on the wire.

use std::collections::BTreeSet;
use std::sync::Arc;

use openraft::EntryPayload;
use openraft::impls::leader_id_adv::LeaderId;
use serde::{Deserialize, Serialize};

use super::{Identity, LogId, Membership, SnapshotMeta, StoredMembership, Vote};
use crate::state::Proposal;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Ballot {
    term: u64,
    candidate: Identity,
    won: bool,
}

impl From<Vote> for Ballot {
    fn from(Vote { leader_id, committed }: Vote) -> Self {
        Self { term: leader_id.term, candidate: leader_id.node_id, won: committed }
    }
}

impl From<Ballot> for Vote {
    fn from(Ballot { term, candidate, won }: Ballot) -> Self {
        Self { leader_id: LeaderId { term, node_id: candidate }, committed: won }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Position {
    term: u64,
    leader: Identity,
    index: u64,
}

impl From<LogId> for Position {
    fn from(LogId { leader_id, index }: LogId) -> Self {
        Self { term: leader_id.term, leader: leader_id.node_id, index }
    }
}

impl From<Position> for LogId {
    fn from(Position { term, leader, index }: Position) -> Self {
        Self::new(LeaderId { term, node_id: leader }, index)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Group {
    /// Two sets during a change.
    voters: Vec<BTreeSet<Identity>>,
    learners: BTreeSet<Identity>,
}

impl From<&Membership> for Group {
    fn from(membership: &Membership) -> Self {
        Self {
            voters: membership.get_joint_config().clone(),
            learners: membership.non_write_voter_ids().collect(),
        }
    }
}

impl From<Group> for Membership {
    fn from(group: Group) -> Self {
        Self::new_with_defaults(group.voters, group.learners)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry(Position, Payload);

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Payload {
    Blank,
    Proposal(Arc<Proposal>),
    Group(Group),
}

impl From<&super::Entry> for Entry {
    fn from(entry: &super::Entry) -> Self {
        let payload = match &entry.payload {
            EntryPayload::Blank => Payload::Blank,
            EntryPayload::Normal(proposal) => Payload::Proposal(proposal.clone()),
            EntryPayload::Membership(membership) => Payload::Group(membership.into()),
        };
        Self(entry.log_id.into(), payload)
    }
}

impl From<Entry> for super::Entry {
    fn from(Entry(position, payload): Entry) -> Self {
        let payload = match payload {
            Payload::Blank => EntryPayload::Blank,
            Payload::Proposal(proposal) => EntryPayload::Normal(proposal),
            Payload::Group(group) => EntryPayload::Membership(group.into()),
        };
        Self { log_id: position.into(), payload }
    }
}

/// Where in the log a snapshot was taken, and who the members were there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Label {
    last: Option<Position>,
    changed: Option<Position>,
    group: Group,
}

impl From<&SnapshotMeta> for Label {
    fn from(SnapshotMeta { last_log_id, last_membership }: &SnapshotMeta) -> Self {
        let changed = last_membership.log_id().map(Into::into);
        Self { last: last_log_id.map(Into::into), changed, group: last_membership.membership().into() }
    }
}

impl From<Label> for SnapshotMeta {
    fn from(Label { last, changed, group }: Label) -> Self {
        let last_membership = StoredMembership::new(changed.map(Into::into), group.into());
        Self { last_log_id: last.map(Into::into), last_membership }
    }
}
