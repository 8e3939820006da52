//! How a user describes a new lock.

use std::sync::{Arc, LazyLock};

use super::raw::{Domain, RawLock};
use crate::Policy;

/// A lock's name in reports, and optionally its rank and domain. A string converts into one.
///
/// ```
/// use entente_deadlock::Error;
/// use entente_deadlock::sync::{Label, Mutex};
///
/// let users = Mutex::new(Label::new("users").rank(1), ());
/// let orders = Mutex::new(Label::new("orders").rank(2), ());
/// let _orders = orders.lock()?;
/// assert!(matches!(users.lock(), Err(Error::Violation(_))));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Label {
    name: String,
    rank: Option<u64>,
    domain: Option<Domain>,
}

impl Label {
    /// A name, which need not be unique.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), rank: None, domain: None }
    }

    /// Refuses this lock to any owner that holds one of the same or a higher rank.
    #[must_use]
    pub fn rank(self, rank: u64) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// Puts the lock in `domain`.
    #[must_use]
    pub fn domain(self, domain: &Domain) -> Self {
        Self { domain: Some(domain.clone()), ..self }
    }

    /// Makes the lock that this describes, with `capacity` units.
    pub(super) fn into_lock(self, capacity: u64) -> Arc<RawLock> {
        static PROCESS: LazyLock<Domain> = LazyLock::new(|| Domain::new(Policy::default()));
        RawLock::new(self.name, self.rank, self.domain.unwrap_or_else(|| PROCESS.clone()), capacity)
    }
}

impl From<&str> for Label {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

impl From<String> for Label {
    fn from(name: String) -> Self {
        Self::new(name)
    }
}
