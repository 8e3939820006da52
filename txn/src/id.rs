//! Names and ages of transactions.

use std::fmt;
use std::str::FromStr;

use entente_core::{Incarnation, Member, NodeId};
use entente_deadlock::Standing;
use serde::{Deserialize, Serialize};

use crate::Error;

/// No logical clock gets this far by counting. A later time from a peer is refused, since it could overflow.
pub(crate) const END_OF_TIME: u64 = 1 << 62;

/// The name of one attempt at a transaction, the same on every store, and also its Lamport timestamp.
///
/// It prints as one word, such as `17.2.9f3a`, which [`str::parse`] reads back.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TransactionId {
    /// The logical time at which it began, which is compared first.
    pub time: u64,
    /// The node that began it, with its incarnation: a random number that the node draws at each start. That
    /// keeps ids unique even if a crash sets the logical clock back.
    pub origin: Member,
}

impl TransactionId {
    /// Lower than any that a clock gives.
    pub(crate) const ZERO: Self =
        Self { time: 0, origin: Member { id: NodeId(0), incarnation: Incarnation(0) } };
}

impl fmt::Display for TransactionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{:x}", self.time, self.origin.id, self.origin.incarnation.0)
    }
}

impl fmt::Debug for TransactionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for TransactionId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (time, rest) = text.split_once('.')?;
            let (node, incarnation) = rest.split_once('.')?;
            let incarnation = Incarnation(u64::from_str_radix(incarnation, 16).ok()?);
            Some(Self { time: time.parse().ok()?, origin: Member { id: node.parse().ok()?, incarnation } })
        };
        parse().ok_or_else(|| Error::Invalid(format!("{text:?} is not a transaction id such as 17.2.9f3a")))
    }
}

/// One try at a transaction, with the age that it keeps from try to try. Attempts order by age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Attempt {
    /// What gives it its age in every try. It is the id of the first, unless it was [set](Self::with_age).
    pub age: TransactionId,
    /// The id and timestamp of this one.
    pub id: TransactionId,
    /// How many tries came before.
    pub retries: u32,
}

impl Attempt {
    /// After this many retries a transaction counts as starving. Optimistic control and timestamp ordering
    /// then make younger transactions give way to it.
    pub const STARVATION_LIMIT: u32 = 4;

    /// A first try.
    pub const fn new(id: TransactionId) -> Self {
        Self { age: id, id, retries: 0 }
    }

    /// The same, with another age. No two transactions may have the same.
    #[must_use]
    pub const fn with_age(self, age: TransactionId) -> Self {
        Self { age, ..self }
    }

    /// The next try, under a new id.
    #[must_use]
    pub const fn again(self, id: TransactionId) -> Self {
        Self { age: self.age, id, retries: self.retries.saturating_add(1) }
    }

    /// What a deadlock policy needs to know of it.
    pub const fn standing(&self) -> Standing {
        Standing::new(self.age.time).with_aborts(self.retries)
    }

    pub(crate) fn is_starving(&self) -> bool {
        self.retries >= Self::STARVATION_LIMIT
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)
    }
}
