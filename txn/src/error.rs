//! Why a call failed.

use std::sync::Arc;
use std::task::Poll;

use entente_core::internal::measure::Stopwatch;
use entente_core::{FencingToken, StorageError};
use entente_deadlock::{Deadlock, Reason};
use serde::{Deserialize, Serialize};

use crate::TransactionId;
use crate::commit::Fault;

/// The result of polling an operation that may have to wait.
pub(crate) type Polled<T> = Poll<Result<T, Error>>;

/// Why a call on a store or a transaction failed.
///
/// [`TooLarge`](Self::TooLarge), [`Invalid`](Self::Invalid) and [`Encoding`](Self::Encoding) from a read
/// or a write refuse that call alone. Every other error ends the transaction. A commit that fails has
/// aborted, unless the error is [`Unknown`](Self::Unknown).
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// It gave way to another transaction, and a retry may succeed.
    #[error("the transaction was aborted and may be retried: {0}")]
    Conflict(Box<Conflict>),
    /// It was aborted to end a deadlock that a retry would meet again. The cycle runs through something that its
    /// caller holds: a lock of its owner's, or a transaction that it was begun inside of. Let go of that first.
    #[error(transparent)]
    Deadlock(Deadlock),
    /// One call took longer than the timeout. On a lone store it was waiting for another transaction. In a
    /// distributed one it may have been waiting for a node or a database instead.
    #[error("the transaction timed out")]
    TimedOut,
    /// A constraint refused the commit.
    #[error("the transaction breaks the constraint {constraint:?}: {reason}")]
    Violated {
        /// The constraint's name.
        constraint: String,
        /// What the constraint said.
        reason: String,
    },
    /// It was made [conditional on a guard](crate::Operations::fence) whose holder has been deposed. A retry with that
    /// guard fails too.
    #[error("the transaction is refused: token {token} no longer holds `{}`", .name.escape_debug())]
    Fenced {
        /// The guard's kind and name, such as `lock/report`.
        name: String,
        /// The guard's token.
        token: FencingToken,
    },
    /// Something is past its [limit](crate::limits).
    #[error("{what} is {size}, and the limit is {limit}")]
    TooLarge {
        /// What was measured.
        what: &'static str,
        /// What it came to.
        size: usize,
        /// The most that is allowed.
        limit: usize,
    },
    /// The commit would make the data grow past the store's quota, and has aborted. Reads go on, and so do
    /// commits that delete or that add nothing.
    #[error(
        "the store would hold {size} bytes, and its quota is {quota}: delete some rows, or raise `quota`"
    )]
    QuotaExceeded {
        /// What the data would have come to.
        size: u64,
        /// The most that is allowed.
        quota: u64,
    },
    /// The call breaks a rule, which the text names.
    #[error("{0}")]
    Invalid(String),
    /// A key or a value doesn't fit the types of a [`Table`](crate::Table).
    #[error("table {table:?}: {reason}")]
    Encoding {
        /// The table.
        table: String,
        /// The key, and what doesn't fit.
        reason: String,
    },
    /// The log could not be opened, or has failed. A store whose log has failed must be opened again.
    #[error(transparent)]
    Storage(Box<StorageError>),
    /// A log or a link failed during the commit, which takes effect whole or not at all. A coordinator
    /// can be [asked](crate::commit::Coordinator::outcome) which. A lone store shows it once it is opened again.
    #[error("transaction {id} may or may not have committed: {cause}")]
    Unknown {
        /// The transaction.
        id: TransactionId,
        /// What failed.
        cause: String,
    },
    /// A node or a database that it needs is out of reach, has restarted or has stopped. The text says which.
    #[error("{0}")]
    Unavailable(String),
    /// The store was closed.
    #[error("the store is closed")]
    Closed,
    /// The body of a transaction has returned an error of another kind: see [`other`](Self::other).
    #[error(transparent)]
    Other(Arc<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Whether running the transaction again may succeed.
    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Conflict(_))
    }

    /// Wraps any error or text, for the body of a transaction to abort with.
    pub fn other(error: impl Into<Fault>) -> Self {
        Self::Other(error.into().into())
    }

    pub(crate) fn invalid(rule: &str) -> Self {
        Self::Invalid(rule.to_owned())
    }
}

/// Records in `metric` how long a commit took, under its outcome, and passes the result on.
#[inline]
pub fn record_commit<T>(
    metric: &'static str,
    since: Stopwatch,
    result: Result<T, Error>,
) -> Result<T, Error> {
    let outcome = match &result {
        Ok(_) => "committed",
        Err(Error::Conflict(_)) => "conflict",
        Err(Error::Unknown { .. }) => "unknown",
        Err(_) => "aborted",
    };
    since.record_as(metric, outcome);
    result
}

impl From<Conflict> for Error {
    fn from(conflict: Conflict) -> Self {
        Self::Conflict(Box::new(conflict))
    }
}

/// Lets the body of a transaction use `?` on a boxed error.
impl From<Fault> for Error {
    fn from(error: Fault) -> Self {
        error.downcast().map_or_else(Self::other, |ours| *ours)
    }
}

/// Lets the body of a transaction use `?` on its statements.
#[cfg(feature = "postgres")]
impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::other(error)
    }
}

impl From<StorageError> for Error {
    fn from(error: StorageError) -> Self {
        Self::Storage(Box::new(error))
    }
}

/// Why a scheduler aborted a transaction. Keys are given as text, for people.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Conflict {
    /// It was chosen to break a deadlock, or to prevent one.
    #[error(transparent)]
    Deadlock(Reason),
    /// Optimistic control: what it read has changed.
    #[error("{key} was changed after this transaction read it")]
    Stale {
        /// What changed.
        key: String,
    },
    /// Optimistic control: an older transaction needs the key to stay as it is. That transaction is prepared,
    /// or has been aborted so often that it now has priority.
    #[error("{key} is reserved by the older {by}")]
    Reserved {
        /// What both need.
        key: String,
        /// The older transaction.
        by: TransactionId,
    },
    /// Timestamp ordering: a transaction with a later timestamp has read or written the key.
    #[error("{key} has been read or written at a later timestamp")]
    Late {
        /// What it came too late to write.
        key: String,
    },
    /// Timestamp ordering: the store no longer knows what was read and written at a branch's timestamp.
    #[error("the timestamp is older than this store remembers; retry after time {time}")]
    TooOld {
        /// The store's logical time, which the coordinator's next try is later than.
        time: u64,
    },
    /// A node that it used has restarted, or lost touch with the coordinator and is back.
    #[error("{0}")]
    Interrupted(String),
    /// An outside [participant](crate::commit::Participant) met a conflict of its own.
    #[error("{0}")]
    Outside(String),
}
