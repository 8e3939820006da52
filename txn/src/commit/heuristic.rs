//! Heuristic outcomes, as XA calls them: a prepared branch has ended otherwise than its coordinator decided.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Outcome, Site};
use crate::TransactionId;

/// What became of prepared work before the coordinator's decision reached it.
///
/// A [`Participant`](super::Participant) returns it as the error of a `commit` or an `abort`, as in
/// `Err(Heuristic::RolledBack.into())`. The call then counts as done, and a [`HeuristicOutcome`] is recorded
/// unless this agrees with the decision.
// The order of the variants is a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Heuristic {
    /// Someone committed it.
    #[error("has committed its part")]
    Committed,
    /// Someone rolled it back, or it was lost, as in a failover to a standby that never had it.
    #[error("has rolled back or lost its part")]
    RolledBack,
    /// It is no longer prepared, and the participant can't tell which way it ended.
    #[error("no longer has its part, and can't tell whether that committed")]
    Unknown,
}

impl Heuristic {
    /// The way in which a branch ends if it is committed, or else if it is aborted.
    pub(super) fn of(commit: bool) -> Self {
        if commit { Self::Committed } else { Self::RolledBack }
    }
}

/// A transaction that has, or may have, taken effect at only some of its sites. Only a person can repair it.
// The order of the fields is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HeuristicOutcome {
    /// The transaction.
    pub id: TransactionId,
    /// What was decided, and so what its other sites do.
    pub decision: Outcome,
    /// The site that hasn't followed the decision.
    pub site: Site,
    /// What that site has done.
    pub found: Heuristic,
}

impl HeuristicOutcome {
    /// What happened, for a text that has already named the transaction.
    pub(super) fn describe(&self) -> String {
        let decision = if self.decision == Outcome::Committed { "commit" } else { "abort" };
        format!("the decision was to {decision}, but {} {}", self.site, self.found)
    }
}

impl fmt::Display for HeuristicOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "transaction {} needs repair: {}", self.id, self.describe())
    }
}
