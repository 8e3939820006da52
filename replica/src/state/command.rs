//! The commands that go into the replicated log, and their verdicts.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use entente_core::{Member, NodeId};
use entente_txn::internal::{Bytes, Key, Span, WriteSet};
use entente_txn::{Attempt, Conflict, TransactionId};
use serde::{Deserialize, Serialize};

use super::counters::Width;
use super::expiry::Reading;

/// One entry of the log: the commands that one node sent to the leader in one batch.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Proposal {
    /// The milliseconds since this leader's last proposal. Their sum is the state's clock, which is
    /// the same on every node and never runs fast.
    pub(crate) elapsed: u64,
    pub(crate) commands: Vec<Arc<Command>>,
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} commands", self.commands.len())
    }
}

/// A change to the replicated state. Applying one a second time, however late, has no further effect, so a
/// node may send it again when it gets no reply.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    /// Commits a transaction, unless what it read has changed.
    Commit(Attempt, Arc<Footprint>),
    /// Prepares a transaction, unless what it read has changed. Others can't use its keys until it is decided.
    Prepare(Attempt, Arc<Footprint>),
    /// Decides a transaction, unless it has been decided. The note of a commit lists its participants, and is
    /// kept until [`Finish`](Self::Finish).
    Decide { id: TransactionId, commit: bool, note: Option<Bytes> },
    /// Asks for a transaction's outcome. If it has none and isn't prepared, it can never write here afterwards.
    Recall(TransactionId),
    /// Says that every participant has been told of a commit.
    Finish(TransactionId),
    /// Says that this incarnation of a coordinator keeps its decisions here.
    Enrol(Member),
    /// Drops the reservation of the transaction that has this age. It won't be tried again.
    Release(TransactionId),
    /// Says who the voters are to be, unless a roster with a later version is known.
    SetVoters(Roster),
    /// Gives revisions of its own to a store that was restored in format 1, drawn with this random number.
    /// They are those of minute 1, and so below those of any later restore.
    Renumber(u64),
    /// Says that a client has sent no commit yet, and enrols it. `turn` is the store's, as the client last knew it.
    Register { client: Member, turn: u64 },
    /// Adds to a counter, as a transaction of its own.
    Add(Add),
    /// Sets the size past which later commands may not make the data grow.
    SetQuota(u64),
    /// Moves the expiry clock on.
    Reading(Reading),
    /// Deletes up to this many keys whose time is up, as one revision.
    Expire(u32),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Add {
    pub(crate) attempt: Attempt,
    pub(crate) key: Key,
    pub(crate) delta: i64,
    pub(crate) width: Width,
    /// The sums of this incarnation's adds whose ids have a lower time are no longer needed.
    pub(crate) oldest_unanswered: u64,
}

impl Command {
    /// The transaction that it may commit or abort.
    pub(crate) fn decides(&self) -> Option<TransactionId> {
        match self {
            Self::Commit(attempt, _) | Self::Add(Add { attempt, .. }) => Some(attempt.id),
            Self::Decide { id, .. } | Self::Recall(id) => Some(*id),
            _ => None,
        }
    }
}

/// The nodes that should be the voters. The leader changes the Raft group until they are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Roster {
    /// A roster replaces one with a lower version.
    pub(crate) version: u64,
    pub(crate) voters: BTreeSet<NodeId>,
}

/// What came of a command, or of the transaction that it is about.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Verdict {
    /// The transaction has committed, or the command is about no transaction.
    Done,
    Prepared,
    /// The transaction has aborted. Only the command that aborts it is given the conflict.
    Aborted(Option<Conflict>),
    /// The transaction has written nothing here, and never will. It may have committed without this store.
    Recalled,
    /// The transaction is so old that its outcome, if it had one, is no longer known. It can't commit now, nor
    /// can any from the same incarnation whose id has a time up to this one.
    Forgotten(u64),
    /// An add has committed, and this is the counter's new value.
    Sum(i128),
    /// An add has aborted, since its row holds no such counter or the sum doesn't fit. The text says which.
    NoSum(String),
    /// The transaction has aborted, since the data would have come to this size.
    OverQuota {
        size: u64,
        quota: u64,
    },
}

/// All that a transaction read and wrote.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Footprint {
    pub(crate) reads: Reads,
    pub(crate) writes: Arc<WriteSet>,
}

/// The keys and ranges that a transaction read. One of them is unchanged if it has as many rows as it had,
/// and none of those is newer than `revision`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Reads {
    /// The revision at which they were read.
    pub(crate) revision: u64,
    /// Each key, with whether it had a row.
    pub(crate) keys: BTreeMap<Key, bool>,
    /// Each range, with its number of rows.
    pub(crate) spans: Vec<(Span, u64)>,
}

/// The first key in `span` that `writes` has.
pub(crate) fn first_in<'a>(writes: &'a WriteSet, span: &Span) -> Option<&'a Key> {
    writes.range(&span.start..).next().map(|(key, _)| key).filter(|key| **key < span.end)
}

impl Reads {
    /// Whether `key` was read, or lies in a range that was.
    pub(crate) fn has(&self, key: &Key) -> bool {
        self.keys.contains_key(key) || self.spans.iter().any(|(span, _)| span.contains(key))
    }

    /// A key of `writes` that was read, or that lies in a range that was.
    pub(crate) fn overwritten_by<'a>(&self, writes: &'a WriteSet) -> Option<&'a Key> {
        let key = writes.keys().find(|key| self.keys.contains_key(key));
        key.or_else(|| self.spans.iter().find_map(|(span, _)| first_in(writes, span)))
    }
}

impl Footprint {
    /// A key that one of the two transactions writes, and the other reads or writes.
    pub(crate) fn overlap<'a>(&'a self, other: &'a Self) -> Option<&'a Key> {
        (self.writes.keys().find(|key| other.writes.contains_key(key)))
            .or_else(|| other.reads.overwritten_by(&self.writes))
            .or_else(|| self.reads.overwritten_by(&other.writes))
    }
}
