//! Where a transaction runs, how it ended, and why that may not be known.

use std::fmt;

use entente_core::NodeId;
use serde::{Deserialize, Serialize};

use crate::TransactionId;

/// A place that takes part in a transaction.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Site {
    /// The store of the node with this id.
    Store(NodeId),
    /// The [`Participant`](super::Participant) with this name.
    Outside(String),
}

impl Site {
    pub(super) fn node(&self) -> Option<NodeId> {
        if let Self::Store(node) = self { Some(*node) } else { None }
    }
}

impl From<NodeId> for Site {
    fn from(node: NodeId) -> Self {
        Self::Store(node)
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Store(node) => write!(f, "node {node}"),
            Self::Outside(name) => write!(f, "participant {name:?}"),
        }
    }
}

/// How a transaction was decided. The first two never change, and every site follows them unless a
/// [`HeuristicOutcome`](super::HeuristicOutcome) says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Outcome {
    /// It takes effect everywhere.
    Committed,
    /// It takes effect nowhere.
    Aborted,
    /// It is still running, or whoever knows is out of reach or has forgotten.
    Unknown,
}

impl From<Option<bool>> for Outcome {
    fn from(committed: Option<bool>) -> Self {
        committed.map_or(Self::Unknown, |committed| if committed { Self::Committed } else { Self::Aborted })
    }
}

/// A branch that is taking long to learn its transaction's outcome. It holds its locks meanwhile.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InDoubt {
    /// The transaction. Its origin is its coordinator.
    pub id: TransactionId,
    /// Where the branch is.
    pub site: Site,
    /// What it is waiting for.
    pub why: Doubt,
}

/// Why a branch is in doubt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Doubt {
    /// The coordinator is running, and waits for a vote or for its log.
    Undecided,
    /// The coordinator doesn't answer, and no other participant that does knows the outcome.
    CoordinatorSilent,
    /// The coordinator's log has no trace of the transaction: it was wiped or replaced.
    NoRecord,
    /// The branch is at an outside participant, and another node of this cluster is its coordinator and has
    /// to finish it.
    OtherCoordinator,
    /// This node committed it, and the site has yet to confirm that it knows.
    Unconfirmed,
}

impl fmt::Display for InDoubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { id, site, why }, node) = (self, self.id.origin.id);
        write!(f, "transaction {id} is in doubt at {site}: ")?;
        match why {
            Doubt::Undecided => write!(f, "node {node} has yet to decide"),
            Doubt::CoordinatorSilent => write!(f, "its coordinator, node {node}, doesn't answer"),
            Doubt::NoRecord => write!(f, "the log of its coordinator, node {node}, has no trace of it"),
            Doubt::OtherCoordinator => write!(f, "its coordinator, node {node}, has yet to finish it"),
            Doubt::Unconfirmed => write!(f, "it has committed, and the site has yet to confirm that"),
        }
    }
}
