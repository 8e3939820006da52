//! What coordinators and participants say to each other. The order of variants and fields is the wire format.

use entente_core::NodeId;
use serde::{Deserialize, Serialize};

use super::{Nesting, Outcome, Site};
use crate::kv::bytes::Bytes;
use crate::kv::key::Key;
use crate::limits::{self, MAX_REMOTE_VALUE};
use crate::{Attempt, Concurrency, Conflict, Error, KeyRange, TransactionId};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Message {
    Work(Work),
    /// To the [`Work`] with this call number, from a store with this Lamport time.
    Reply {
        id: TransactionId,
        call: u32,
        time: u64,
        reply: Reply,
    },
    Commit(TransactionId),
    Abort(TransactionId),
    /// The commit is durable here.
    Ack(TransactionId),
    /// From a participant in doubt. Whoever knows answers with the decision.
    Inquire(TransactionId),
    /// The coordinator's log has nothing of the life that began it.
    NoRecord(TransactionId),
    /// To a coordinator, for a user.
    Ask(TransactionId),
    Tell(TransactionId, Finding),
    /// From a coordinator: did you commit this in one phase? If not, never do.
    Recall(TransactionId),
    Recalled(TransactionId, Outcome),
    Ping,
    Pong,
    /// To one that inquired: the coordinator is at work on it, so don't have the shared log abort it.
    Deciding(TransactionId),
    /// To one that inquired: the coordinator can't reach the shared log, so ask that.
    Stalled(TransactionId),
}

/// Steps for a store's branch to take in order. Only the last may be a read.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Work {
    pub(super) attempt: Attempt,
    /// Counts from 0, which begins the branch. A later call cancels the read of an earlier one.
    pub(super) call: u32,
    pub(super) concurrency: Concurrency,
    pub(super) steps: Vec<Step>,
    pub(super) then: Then,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Step {
    Get { key: Key, claim: bool },
    Write(Key, Option<Bytes>),
    Scan(String, Box<KeyRange>),
    Nest(Nesting),
}

/// What a branch does after its steps.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Then {
    Reply,
    /// Vote. These nodes' stores take part.
    Prepare(Vec<NodeId>),
    /// It only read: validate, let go, and vote read-only.
    Release,
    /// It is the only participant, so it decides.
    Commit,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Reply {
    Value(Option<Bytes>),
    /// The start of a range, and whether rows were left out for their size.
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

/// An [`Error`] that can travel.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Failure {
    Conflict(Box<Conflict>),
    TimedOut,
    Violated { constraint: String, reason: String },
    Invalid(String),
    Unavailable(String),
    Closed,
}

impl Failure {
    /// The node is there, so another try may well succeed.
    pub(super) fn interrupted(node: NodeId, reason: &str) -> Self {
        Self::Conflict(Conflict::Interrupted(format!("node {node} has lost its part: {reason}")).into())
    }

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
            Error::TimedOut => Failure::TimedOut,
            Error::Violated { constraint, reason } => Failure::Violated { constraint, reason },
            Error::TooLarge { .. } | Error::Invalid(_) | Error::Encoding { .. } => {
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
