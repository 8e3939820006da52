//! Requests that wait for this node's copy to reach some point.

use std::collections::BTreeSet;

use entente_core::{NodeId, Time};
use entente_txn::TransactionId;

use super::{Answer, Cursor, Ticket};
use crate::raft::{Applied, LogId};

pub(super) struct Parked {
    pub(super) ticket: Ticket,
    pub(super) deadline: Time,
    pub(super) until: Until,
}

pub(super) enum Until {
    /// This entry or a later one has been applied. Whole log ids are compared, term first: the entry may
    /// be uncommitted, and a later leader may replace it with a shorter log that never reaches its index.
    Applied(LogId),
    /// This node has a copy, however old.
    Founded,
    Resolved(TransactionId),
    /// The cursor has changes to give. If it was ahead of this copy, the leader has named an entry that the
    /// copy must apply first.
    Changes(Cursor, Option<LogId>),
    /// The voters are those of a roster of this version or a later one.
    Followed(u64),
    Member(NodeId),
    /// An entry of a term later than this one has been applied.
    Succeeded(u64),
}

impl Until {
    pub(super) fn is_abandoned(&self) -> bool {
        matches!(self, Self::Changes(cursor, _) if cursor.is_abandoned())
    }

    pub(super) fn answer(&mut self, applied: &Applied) -> Option<Answer> {
        let (last, data) = (applied.last?, &applied.state.data);
        let is_ready = |entry: Option<LogId>| Some(last) >= entry && !applied.needs_origin();
        match self {
            Self::Applied(entry) => is_ready(Some(*entry)).then(|| Answer::Data(data.clone())),
            Self::Founded => Some(Answer::Data(data.clone())),
            Self::Resolved(id) => (!data.prepared.contains_key(id)).then(|| Answer::Data(data.clone())),
            Self::Succeeded(term) => (last.leader_id.term > *term).then_some(Answer::Done),
            Self::Member(node) => {
                applied.membership.nodes().any(|(it, ())| it.node == *node).then_some(Answer::Done)
            }
            Self::Followed(version) => {
                let roster = data.roster.as_ref().filter(|roster| roster.version >= *version)?;
                let [voters] = &applied.membership.get_joint_config()[..] else { return None };
                let voters: BTreeSet<NodeId> = voters.iter().map(|voter| voter.node).collect();
                (voters == roster.voters).then_some(Answer::Done)
            }
            Self::Changes(cursor, entry) => is_ready(*entry).then(|| cursor.advance(&applied.state))?,
        }
    }
}
