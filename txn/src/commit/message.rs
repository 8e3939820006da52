//! What coordinators and participants say to each other. The order of variants and fields is the wire format.

use entente_core::{FencingToken, NodeId};
use serde::{Deserialize, Serialize};

use super::{Nesting, Outcome, Site};
use crate::kv::bytes::Bytes;
use crate::kv::key::Key;
use crate::limits::{self, MAX_REMOTE_VALUE};
use crate::{Attempt, Concurrency, Conflict, Deadlock, Error, KeyRange, TransactionId};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Message {
    /// From a coordinator: steps for this node's store.
    Work(Work),
    /// The answer to the [`Work`] with this call number. `time` is the answering store's Lamport time.
    Reply {
        id: TransactionId,
        call: u32,
        time: u64,
        reply: Reply,
    },
    /// The decision is to commit.
    Commit(TransactionId),
    /// The decision is to abort.
    Abort(TransactionId),
    /// From a participant: it has made the commit durable.
    Ack(TransactionId),
    /// From a participant in doubt: how did this end? Any node that knows answers with the decision.
    Inquire(TransactionId),
    /// From a coordinator: its log has no record of the incarnation that began this, so it can't tell.
    NoRecord(TransactionId),
    /// To a coordinator: a user wants to know how this ended.
    Ask(TransactionId),
    /// The answer to `Ask`.
    Tell(TransactionId, Finding),
    /// From a coordinator: say whether you have committed this in one phase, and if you haven't, never do.
    Recall(TransactionId),
    /// The answer to `Recall`.
    Recalled(TransactionId, Outcome),
    /// Asks whether the other node is still there. It answers with `Pong`.
    Ping,
    Pong,
    /// An answer to `Inquire`: the coordinator is still deciding, so don't ask the shared log to abort this.
    Deciding(TransactionId),
    /// An answer to `Inquire`: the coordinator can't reach the shared log, so ask that log yourself.
    Stalled(TransactionId),
    /// To a client, before any reply: this node's store has this concurrency control.
    Scheduler(Concurrency),
}

/// Steps for a store's branch to take in order. Only the last may be a read.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Work {
    pub(super) attempt: Attempt,
    /// The number of this call within the branch. Call 0 begins the branch. A later call cancels a read of an
    /// earlier one that is still waiting.
    pub(super) call: u32,
    pub(super) concurrency: Concurrency,
    /// Whether the transaction has used another site, where others may be waiting for it.
    pub(super) has_other_sites: bool,
    /// Whether others may be waiting for its caller: an owner of cluster locks, or an enclosing transaction.
    pub(super) holds_up_caller: bool,
    pub(super) steps: Vec<Operation>,
    pub(super) then: Then,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Operation {
    Get { key: Key, claim: bool },
    Write(Key, Option<Bytes>),
    Scan(String, Box<KeyRange>),
    Nest(Nesting),
    Fence(String, FencingToken),
}

/// What a branch does after its steps.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Then {
    Reply,
    /// It prepares and votes. The stores of these nodes take part too.
    Prepare(Vec<NodeId>),
    /// It has only read, so it validates its reads, releases its locks and votes read-only.
    Release,
    /// It is the only participant, so it commits in one phase.
    Commit,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Reply {
    Value(Option<Bytes>),
    /// The first rows of a range, and whether more were left out to keep the message small.
    Rows(Vec<(Bytes, Bytes)>, bool),
    Done,
    Prepared,
    ReadOnly,
    Committed,
    /// The branch has aborted.
    Failed(Failure),
    /// A commit may or may not have happened.
    Unknown(String),
}

/// An [`Error`] in a form that can be sent to another node.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Failure {
    Conflict(Box<Conflict>),
    TimedOut,
    Violated { constraint: String, reason: String },
    Invalid(String),
    Unavailable(String),
    Closed,
    Deadlock(Deadlock),
    QuotaExceeded { size: u64, quota: u64 },
    Fenced { name: String, token: FencingToken },
}

impl Failure {
    /// The failure of a node that is reachable but has lost its branch. It is a conflict, since a retry may
    /// well succeed.
    pub(super) fn interrupted(node: NodeId, reason: &str) -> Self {
        Self::Conflict(Conflict::Interrupted(format!("node {node} has lost its part: {reason}")).into())
    }

    /// The failure of a site that can't take part, for this reason.
    pub(super) fn at(site: impl Into<Site>, reason: &str) -> Self {
        Self::Unavailable(format!("{} can't take part in the transaction: {reason}", site.into()))
    }
}

impl Reply {
    /// The reply of a site that met `error`.
    pub(super) fn of(site: impl Into<Site>, error: Error) -> Self {
        Self::Failed(match error {
            Error::Unknown { cause, .. } => return Self::Unknown(cause),
            Error::Conflict(conflict) => Failure::Conflict(conflict),
            Error::Deadlock(cycle) => Failure::Deadlock(cycle),
            Error::QuotaExceeded { size, quota } => Failure::QuotaExceeded { size, quota },
            Error::Fenced { name, token } => Failure::Fenced { name, token },
            Error::TimedOut => Failure::TimedOut,
            Error::Violated { constraint, reason } => Failure::Violated { constraint, reason },
            Error::TooLarge { .. } | Error::Invalid(_) | Error::Encoding { .. } | Error::Other(_) => {
                Failure::Invalid(error.to_string())
            }
            Error::Unavailable(_) | Error::Storage(_) | Error::Closed => {
                Failure::at(site, &error.to_string())
            }
        })
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Conflict(conflict) => Self::Conflict(conflict),
            Failure::TimedOut => Self::TimedOut,
            Failure::Violated { constraint, reason } => Self::Violated { constraint, reason },
            Failure::Invalid(rule) => Self::Invalid(rule),
            Failure::Unavailable(why) => Self::Unavailable(why),
            Failure::Closed => Self::Closed,
            Failure::Deadlock(cycle) => Self::Deadlock(cycle),
            Failure::QuotaExceeded { size, quota } => Self::QuotaExceeded { size, quota },
            Failure::Fenced { name, token } => Self::Fenced { name, token },
        }
    }
}

impl From<Failure> for Reply {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// A value for a message, unless it is too long for one.
pub(super) fn sendable(value: &[u8]) -> Result<Bytes, Error> {
    limits::check("the value's length", value.len(), MAX_REMOTE_VALUE).map(|()| value.into())
}

/// What a coordinator can say of a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Finding {
    Is(Outcome),
    /// It has aborted, unless the shared decision log says that it committed.
    UpToTheLog,
}
