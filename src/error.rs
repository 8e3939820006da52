//! What can go wrong.

use std::sync::Arc;

use entente_core::runtime::Failure;
use entente_core::{NodeId, StartError, StorageError, TransportError};
use entente_election::views::Declined;
use entente_mutex_algos::NameError;
use entente_mutex_algos::local::PushError;
use entente_mutex_algos::locks::{MAX_CLIENT_BYTES, MAX_CLIENT_TICKETS, MAX_WAITERS};

/// Why a node could not start, or a call on it failed. Every other error of the library converts into it.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Another holds the lock or waits for it, and the call was one that doesn't wait.
    #[error("`{}` is busy", .name.escape_debug())]
    #[non_exhaustive]
    Busy {
        /// The lock.
        name: String,
    },
    /// The time ran out, and another is known to hold the lock or to wait for it.
    #[error("timed out in the queue for `{}`", .name.escape_debug())]
    #[non_exhaustive]
    Timeout {
        /// The lock.
        name: String,
    },
    /// The time ran out, and this node is in touch with too few others.
    #[error("{why}")]
    #[non_exhaustive]
    NoMajority {
        /// The voters that it has no contact with.
        missing: Vec<NodeId>,
        /// What the node knows of the cause, in one line.
        why: String,
    },
    /// The time ran out while the cluster was starting, replacing its leader, or waiting for a silent node. That
    /// takes about one lease. The lock may well be free.
    #[error("timed out while the cluster was waiting for a silent node, or choosing its members and leader")]
    NoLeader,
    /// The [`Owner`](crate::Owner) already holds the lock or waits for it.
    #[error("this owner already holds `{}` or waits for it", .name.escape_debug())]
    #[non_exhaustive]
    AlreadyHeld {
        /// The lock.
        name: String,
    },
    /// The wait would never have ended, and its [`Owner`](crate::Owner) was chosen to give way. The owner
    /// keeps what it holds: the others go on once it drops those guards and ends its transaction, and it can
    /// then try again. If the wait was a transaction's, that one has aborted.
    #[error(transparent)]
    Deadlock(#[from] entente_deadlock::Deadlock),
    /// The chosen algorithm has no shared locks or semaphores, and grants nothing to clients.
    #[error(
        "clients, shared locks and semaphores are unsupported by the {algorithm} algorithm; use centralized"
    )]
    #[non_exhaustive]
    Unsupported {
        /// The algorithm.
        algorithm: String,
    },
    /// Too many wait for one lock at this node.
    #[error("{MAX_WAITERS} are waiting for `{}` at this node already, which is the limit", .name.escape_debug())]
    #[non_exhaustive]
    TooManyWaiters {
        /// The lock.
        name: String,
    },
    /// This client holds, waits for and observes as much as one client may.
    #[error(
        "a client may have {MAX_CLIENT_TICKETS} locks, waits and observers with {} MiB of names and values, \
         and `{}` is past that limit",
        MAX_CLIENT_BYTES >> 20,
        .name.escape_debug()
    )]
    #[non_exhaustive]
    SessionFull {
        /// The lock.
        name: String,
    },
    /// This client needs a session, and the cluster has [as many as it may](crate::Builder::max_clients).
    #[error("the cluster has as many clients with sessions as its limit allows; try again later")]
    TooManyClients,
    /// The group or topic has [as many holders as it may](crate::Topic::MAX_HOLDERS).
    #[error("`{}` has {} members already, which is the limit", .name.escape_debug(), crate::Topic::MAX_HOLDERS)]
    #[non_exhaustive]
    TooManyHolders {
        /// The group or topic.
        name: String,
    },
    /// The time ran out before the group had enough members.
    #[error("timed out waiting for {wanted} members of `{}`, which has {found}", .name.escape_debug())]
    #[non_exhaustive]
    TooFewMembers {
        /// The group.
        name: String,
        /// How many it had.
        found: usize,
        /// How many it was to have.
        wanted: usize,
    },
    /// Another process takes part in these shards with another count, so this one holds none.
    #[error(
        "`{}` has {theirs} shards on node {node}, and {ours} here; to change the count, stop all who use the old one",
        .name.escape_debug()
    )]
    #[non_exhaustive]
    ShardCount {
        /// The shards.
        name: String,
        /// The count that this process gave.
        ours: u32,
        /// The count that the other gave.
        theirs: u32,
        /// The other's node.
        node: NodeId,
    },
    /// The call needs a guard that is no longer valid.
    #[error("`{}` is no longer held", .name.escape_debug())]
    #[non_exhaustive]
    Lost {
        /// The lock, or the group with the member's key.
        name: String,
    },
    /// The name is empty or too long.
    #[error(transparent)]
    Name(#[from] NameError),
    /// A setting or an argument can't be used, for the reason given.
    #[error("{0}")]
    Invalid(String),
    /// A change of the cluster's members or settings was refused, or wasn't confirmed.
    #[error(transparent)]
    Change(#[from] Declined),
    /// The node has been removed from its cluster. To come back it needs empty storage, and a new id or to be
    /// [readmitted](crate::Node::readmit).
    #[error(
        "this node has been removed from the cluster; to come back, join with an empty data directory, \
         under a new id or after `readmit`"
    )]
    Removed,
    /// A transaction failed.
    #[error(transparent)]
    Transaction(entente_txn::Error),
    /// A watch on the replicated store can't go on.
    #[cfg(feature = "replica")]
    #[error(transparent)]
    Watch(entente_replica::WatchError),
    /// An error of one of the crates that are re-exported here, or one of your own that
    /// [aborted a transaction](entente_txn::Error::other).
    #[error(transparent)]
    Other(Arc<dyn std::error::Error + Send + Sync>),
    /// The node has been shut down.
    #[error("the node has been shut down")]
    ShutDown,
    /// A part of the node has failed, by a panic for one, and so the whole node has stopped.
    #[error("a part of the node has failed: {0}")]
    Failed(String),
    /// The node is running but can't do all of its work, for the reason given. See
    /// [`readiness`](crate::Node::readiness).
    #[error("{0}")]
    NotReady(String),
    /// The storage could not be opened, or has failed and so stopped the node.
    #[error(transparent)]
    Storage(#[from] StorageError),
    /// The transport could not be started.
    #[error(transparent)]
    Transport(#[from] TransportError),
    /// The node could not start, for a reason other than those above.
    #[error(transparent)]
    Start(StartError),
}

impl Error {
    /// How a wait that ended with it is labelled in metrics.
    pub(crate) fn label(&self) -> &'static str {
        match self {
            Self::Busy { .. } => "busy",
            Self::Timeout { .. } => "timeout",
            Self::NoMajority { .. } | Self::NoLeader => "unavailable",
            Self::Deadlock(_) => "deadlock",
            _ => "refused",
        }
    }
}

impl From<entente_txn::Error> for Error {
    fn from(error: entente_txn::Error) -> Self {
        match error {
            entente_txn::Error::Storage(error) => Self::Storage(*error),
            entente_txn::Error::Closed => Self::ShutDown,
            entente_txn::Error::Deadlock(cycle) => Self::Deadlock(cycle),
            entente_txn::Error::Other(error) => error.downcast_ref().cloned().unwrap_or(Self::Other(error)),
            other => Self::Transaction(other),
        }
    }
}

/// Lets the body of a transaction use `?` on any call of the node. The error converts back as it was.
impl From<Error> for entente_txn::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Transaction(error) => error,
            Error::Deadlock(cycle) => Self::Deadlock(cycle),
            Error::Other(error) => Self::Other(error),
            other => Self::other(other),
        }
    }
}

#[cfg(feature = "replica")]
impl From<entente_replica::WatchError> for Error {
    fn from(error: entente_replica::WatchError) -> Self {
        match error {
            entente_replica::WatchError::Stopped(error) => error.into(),
            other => Self::Watch(other),
        }
    }
}

impl From<entente_txn::commit::Fault> for Error {
    fn from(fault: entente_txn::commit::Fault) -> Self {
        entente_txn::Error::from(fault).into()
    }
}

impl From<entente_txn::Conflict> for Error {
    fn from(conflict: entente_txn::Conflict) -> Self {
        Self::Transaction(conflict.into())
    }
}

impl From<entente_deadlock::Error> for Error {
    fn from(error: entente_deadlock::Error) -> Self {
        match error {
            entente_deadlock::Error::Deadlock(cycle) => Self::Deadlock(cycle),
            other => Self::Other(Arc::new(other)),
        }
    }
}

/// The item that the buffer handed back is dropped.
impl<T> From<PushError<T>> for Error {
    fn from(error: PushError<T>) -> Self {
        Self::Other(Arc::new(match error {
            PushError::Full(_) => PushError::Full(()),
            PushError::TimedOut(_) => PushError::TimedOut(()),
            _ => PushError::Closed(()),
        }))
    }
}

macro_rules! from_others {
    ($($error:ty),* $(,)?) => {$(
        impl From<$error> for Error {
            fn from(error: $error) -> Self {
                Self::Other(Arc::new(error))
            }
        }
    )*};
}

from_others!(
    entente_core::InvalidToken,
    entente_deadlock::BadRequest,
    entente_deadlock::Reason,
    entente_deadlock::Violation,
    entente_election::UnknownElection,
    entente_mutex_algos::algorithms::UnknownAlgorithm,
    entente_mutex_algos::local::Overflow,
    entente_mutex_algos::local::PopError,
    entente_txn::commit::Heuristic,
);

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Storage(error) => Self::Storage(error),
            other => Self::Failed(other.to_string()),
        }
    }
}

impl From<StartError> for Error {
    fn from(error: StartError) -> Self {
        match error {
            StartError::Storage(error) => Self::Storage(error),
            StartError::Transport(error) => Self::Transport(error),
            other => Self::Start(other),
        }
    }
}
