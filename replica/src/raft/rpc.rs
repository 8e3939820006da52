//! The messages that carry openraft's calls between nodes.

use serde::{Deserialize, Serialize};

use super::encoding::{EncodedEntry, EncodedLogId, EncodedSnapshotMeta, EncodedVote};
use super::types::Identity;
use crate::state::Piece;

/// Pairs a call with its reply. Each incarnation counts on from a random number, so a late reply to an earlier
/// incarnation matches no call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct CallId(#[serde(with = "postcard::fixint::le")] pub(super) u64);

impl CallId {
    /// Moves on to the next id, and gives it.
    pub(super) fn advance(&mut self) -> Self {
        self.0 = self.0.wrapping_add(1);
        *self
    }
}

/// How a message travels.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Delivery {
    /// Over the link that delivers once and in order, or else tells both ends that it lost something.
    Ordered,
    /// In one packet that passes whatever is queued, and may be lost.
    Signal,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Rpc {
    /// Its return travels by the same `delivery`.
    Call {
        id: CallId,
        to: Identity,
        delivery: Delivery,
        call: Call,
    },
    Return(CallId, Return),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Call {
    /// Raft's AppendEntries. With no entries it is a heartbeat.
    Append {
        vote: EncodedVote,
        previous: Option<EncodedLogId>,
        entries: Vec<EncodedEntry>,
        committed: Option<EncodedLogId>,
        /// Whether the leader has lately heard from a majority, and takes proposals. Raft doesn't use it: it
        /// tells a follower whether the store is available.
        serving: bool,
    },
    /// Raft's RequestVote.
    Vote {
        /// Whether it only asks if the vote would be granted.
        pre_vote: bool,
        vote: EncodedVote,
        last: Option<EncodedLogId>,
        /// The vote of the leader that asked the candidate to take over, if one did.
        transferred_from: Option<EncodedVote>,
    },
    /// The leader asks `to` to start an election at once.
    TransferLeader { vote: EncodedVote, to: Identity, last: Option<EncodedLogId> },
    /// The chunk of a snapshot that has this `number`, counted from 0.
    Chunk { transfer: CallId, number: u64, pieces: Vec<Piece> },
    /// Installs the snapshot whose `number` chunks have been sent.
    Install { transfer: CallId, number: u64, vote: EncodedVote, meta: EncodedSnapshotMeta },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Return {
    Done,
    /// The call was meant for another identity or made no sense, or the receiver is too far behind to take it.
    Refused,
    /// The receiver's log doesn't have the entry that comes before the appended ones.
    Conflict,
    /// The receiver's vote: after a snapshot was installed, or when it is higher than that of an append.
    Vote(EncodedVote),
    Voted {
        vote: EncodedVote,
        granted: bool,
        last: Option<EncodedLogId>,
    },
}
