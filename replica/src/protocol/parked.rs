//! Requests that wait for this node's copy to reach some point.

use std::collections::BTreeSet;
use std::sync::Weak;

use entente_core::{NodeId, Time};
use entente_txn::TransactionId;
use entente_txn::key::Span;

use super::{Answer, Ticket};
use crate::raft::{Applied, LogId};
use crate::state::first_in;

/// The most revisions that a watch is handed at once.
const STRIDE: usize = 256;

pub(super) struct Parked {
    pub(super) ticket: Ticket,
    pub(super) deadline: Time,
    pub(super) until: Until,
}

pub(super) enum Until {
    /// This entry or a later one has been applied. Whole log ids are compared, term first: the entry may
    /// be uncommitted, and a later leader may replace it with a shorter log that never reaches its index.
    Applied(Option<LogId>),
    Resolved(TransactionId),
    Changes {
        after: u64,
        span: Span,
        watcher: Weak<()>,
    },
    /// The voters are those of a roster of this version or a later one.
    Followed(u64),
    Member(NodeId),
    /// An entry of a term later than this one has been applied.
    Succeeded(u64),
}

impl Until {
    pub(super) fn is_abandoned(&self) -> bool {
        matches!(self, Self::Changes { watcher, .. } if watcher.strong_count() == 0)
    }

    pub(super) fn answer(&mut self, applied: &Applied) -> Option<Answer> {
        let (last, data) = (applied.last?, &applied.state.data);
        match self {
            Self::Applied(entry) => (Some(last) >= *entry).then(|| Answer::Data(data.clone())),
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
            Self::Changes { after, span, .. } => {
                let revisions = &applied.state.history.revisions;
                let oldest = data.revision.saturating_sub(revisions.len() as u64);
                let Some(skip) = after.checked_sub(oldest) else { return Some(Answer::Compacted(oldest)) };
                let unseen = revisions.range(revisions.len().min(skip.try_into().unwrap_or(usize::MAX))..);
                let touching = unseen.zip(1..).filter(|(writes, _)| first_in(writes, span).is_some());
                let changes: Vec<_> =
                    touching.take(STRIDE).map(|(writes, nth)| (*after + nth, writes.clone())).collect();
                *after = changes.get(STRIDE - 1).map_or(data.revision.max(*after), |last| last.0);
                (!changes.is_empty()).then_some(Answer::Changes(changes, *after))
            }
        }
    }
}
