//! Who waits for whom, so that deadlocks across stores can be found and broken.

use crate::{Attempt, Store};

/// A transaction that can't go on until others do. It has at most one wait on a store.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Wait {
    /// No other wait has this number while the store is open.
    pub number: u64,
    /// Who waits.
    pub waiter: Attempt,
    /// How much it has done on this store, for choosing a victim.
    pub work: u64,
    /// What for, as text for people.
    pub resource: String,
    /// Who is in its way. Some that it waits for only through one of these are left out.
    pub blockers: Vec<Attempt>,
}

/// Seeing waits. Deadlocks within the store are broken by the store itself.
impl Store {
    /// The waits that are going on, oldest first.
    pub fn waits(&self) -> Vec<Wait> {
        self.with(|engine| engine.waits())
    }
}
