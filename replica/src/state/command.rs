//! What goes into the replicated log, and what comes of it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use entente_core::{Member, NodeId};
use entente_txn::bytes::Bytes;
use entente_txn::key::{Key, Span};
use entente_txn::writes::WriteSet;
use entente_txn::{Attempt, Conflict, TransactionId};
use serde::{Deserialize, Serialize};

/// One entry of the log: all that one node had ready.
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

/// Each can be repeated, at any later time, to no further effect.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    /// Commits a transaction, unless what it read has changed.
    Commit(Attempt, Arc<Footprint>),
    /// Checks the same, and keeps its keys from others until it is decided.
    Prepare(Attempt, Arc<Footprint>),
    /// Decides a transaction, unless it has been decided. A commit with a note is kept until it is finished.
    Decide { id: TransactionId, commit: bool, note: Option<Bytes> },
    /// Keeps a transaction from writing here, unless it has been decided or is prepared here.
    Recall(TransactionId),
    /// Every participant has been told of a commit.
    Finish(TransactionId),
    /// This life of a coordinator keeps its decisions here.
    Enrol(Member),
    /// The transaction of this age won't be tried again.
    Release(TransactionId),
    /// These are to be the voters, unless a later roster is known.
    Follow(Roster),
    /// Gives revisions of its own to a store that was restored in format 1, drawn with this random number.
    /// They are those of minute 1, and so below those of any later restore.
    Renumber(u64),
}

impl Command {
    /// The transaction that it may commit or abort.
    pub(crate) fn decides(&self) -> Option<TransactionId> {
        match self {
            Self::Commit(attempt, _) => Some(attempt.id),
            Self::Decide { id, .. } | Self::Recall(id) => Some(*id),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Roster {
    pub(crate) version: u64,
    pub(crate) voters: BTreeSet<NodeId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Verdict {
    /// It is committed, or else the command has no verdict of its own.
    Done,
    Prepared,
    /// It is aborted, for this reason if it was this very command that found one.
    Aborted(Option<Conflict>),
    /// It has written nothing here, and never will. It may have committed without this store.
    Recalled,
    /// It is so old that its outcome, if it had one, is no longer known. It can't commit now, nor can
    /// any of the same life up to this time.
    Forgotten(u64),
}

/// All that a transaction read and wrote.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Footprint {
    pub(crate) reads: Reads,
    pub(crate) writes: Arc<WriteSet>,
}

/// What was read is unchanged if it has as many rows as it had, and none is newer than `revision`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Reads {
    pub(crate) revision: u64,
    /// Each key, with whether it was there.
    pub(crate) keys: BTreeMap<Key, bool>,
    /// Each range, with its number of rows.
    pub(crate) spans: Vec<(Span, u64)>,
}

/// The first key in `span` that `writes` has.
pub(crate) fn first_in<'a>(writes: &'a WriteSet, span: &Span) -> Option<&'a Key> {
    writes.range(&span.start..).next().map(|(key, _)| key).filter(|key| **key < span.end)
}

impl Reads {
    /// A key that these depend on and `writes` changes.
    pub(crate) fn spoilt_by<'a>(&self, writes: &'a WriteSet) -> Option<&'a Key> {
        let key = writes.keys().find(|key| self.keys.contains_key(key));
        key.or_else(|| self.spans.iter().find_map(|(span, _)| first_in(writes, span)))
    }
}

impl Footprint {
    /// A key that one of the two writes and the other uses.
    pub(crate) fn clash<'a>(&'a self, other: &'a Self) -> Option<&'a Key> {
        (self.writes.keys().find(|key| other.writes.contains_key(key)))
            .or_else(|| other.reads.spoilt_by(&self.writes))
            .or_else(|| self.reads.spoilt_by(&other.writes))
    }
}
