//! Why a lock, a permit or a loan was not given.

use crate::report::Quoted;
use crate::{Deadlock, Reason, Violation};

/// Why a request was not granted. Whatever the owner held before, it still holds.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The wait would never have ended. Release what you hold, then try again.
    #[error(transparent)]
    Deadlock(Deadlock),
    /// Wound-wait, wait-die or no-wait forbade the wait. Release what you hold, then try again.
    #[error(transparent)]
    Prevented(Reason),
    /// The request breaks the order of ranks, or the rule of one lock at a time. Trying again won't help:
    /// change the code.
    #[error(transparent)]
    Violation(Violation),
    /// It can't be granted now, and the caller would not wait.
    #[error("it can't be granted without waiting")]
    Busy,
    /// It was not granted in time.
    #[error("it was not granted in time")]
    TimedOut,
    /// More units were asked for than there are, or than are left of a banker's client's claim.
    #[error("{asked} units of {} can never be granted: the limit is {limit}", Quoted(resource))]
    #[non_exhaustive]
    TooMany {
        /// The name of the resource.
        resource: String,
        /// How many units were asked for.
        asked: u64,
        /// The most that could be granted.
        limit: u64,
    },
    /// Locks that were asked for at once belong to different [`Domain`](crate::sync::Domain)s.
    #[error("locks that are taken at once must belong to one domain")]
    MixedDomains,
}

impl Error {
    /// Whether the owner was aborted, and should release what it holds and try again.
    pub fn is_abort(&self) -> bool {
        matches!(self, Self::Deadlock(_) | Self::Prevented(_))
    }
}

impl From<Reason> for Error {
    fn from(reason: Reason) -> Self {
        match reason {
            Reason::Deadlock(deadlock) => Self::Deadlock(deadlock),
            other => Self::Prevented(other),
        }
    }
}
