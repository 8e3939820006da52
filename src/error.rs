//! What can go wrong.

use entente_core::runtime::Failure;
use entente_core::{NodeId, StartError, StorageError, TransportError};
use entente_election::views::Declined;
use entente_mutex_algos::NameError;
use entente_mutex_algos::locks::{MAX_CLIENT_BYTES, MAX_CLIENT_TICKETS, MAX_WAITERS};

/// Why a node could not start, or a call on it failed.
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
    Deadlock(entente_deadlock::Deadlock),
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
    /// The name is empty or too long.
    #[error(transparent)]
    Name(#[from] NameError),
    /// A setting or an argument can't be used, for the reason given.
    #[error("{0}")]
    Invalid(String),
    /// A change of the cluster's members was refused, or wasn't confirmed.
    #[error(transparent)]
    Change(Declined),
    /// The node has been removed from its cluster. To come back it must join under a new id.
    #[error(
        "this node has been removed from the cluster; to come back, join with a new id and data directory"
    )]
    Removed,
    /// A transaction failed.
    #[error(transparent)]
    Transaction(entente_txn::Error),
    /// The node has been shut down.
    #[error("the node has been shut down")]
    ShutDown,
    /// A part of the node has failed, by a panic for one, and so the whole node has stopped.
    #[error("a part of the node has failed: {0}")]
    Failed(String),
    /// The node is running but can't do all of its work, for the reason given. See [`readiness`](crate::Node::readiness).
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
            other => Self::Transaction(other),
        }
    }
}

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
