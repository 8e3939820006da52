//! Rules that one owner keeps by itself, and that make deadlock impossible if all owners do.
//!
//! *One at a time:* an owner that waits only while it holds nothing blocks no holder, so it is on no cycle.
//! *Ranks:* if each owner asks only for ranks above all that it holds, ranks rise along every path of
//! waits, so no path is a cycle. A request that breaks a rule is refused the first time that the code runs,
//! even if no other owner is there to deadlock with.

use std::fmt::Display;

use crate::report::Quoted;

/// What one owner holds or has asked for, and the rules for what it may ask for next.
///
/// ```
/// use entente_deadlock::Discipline;
///
/// let mut owner = Discipline::new();
/// owner.admit(&[("accounts", Some(2))])?;
/// assert!(owner.admit(&[("users", Some(1))]).is_err());
/// owner.release(&"accounts");
/// owner.admit(&[("users", Some(1))])?;
/// # Ok::<(), entente_deadlock::Violation<&str>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Discipline<R> {
    one_at_a_time: bool,
    held: Vec<(R, Option<u64>)>,
}

impl<R> Default for Discipline<R> {
    fn default() -> Self {
        Self { one_at_a_time: false, held: Vec::new() }
    }
}

impl<R: Clone + Eq> Discipline<R> {
    /// Ranked resources must be asked for in rising order. Unranked ones may be asked for at any time.
    pub fn new() -> Self {
        Self::default()
    }

    /// Nothing may be asked for while anything is held.
    pub fn one_at_a_time() -> Self {
        Self { one_at_a_time: true, held: Vec::new() }
    }

    /// Checks one request for all of `wanted`, each with its rank if it has one. If it is allowed,
    /// they count as held from now on. Call [`release`](Self::release) for each, even if the wait fails.
    pub fn admit(&mut self, wanted: &[(R, Option<u64>)]) -> Result<(), Violation<R>> {
        if let (true, Some((held, _)), Some((wanted, _))) =
            (self.one_at_a_time, self.held.first(), wanted.first())
        {
            return Err(Violation::HoldAndWait { held: held.clone(), wanted: wanted.clone() });
        }
        if let Some((wanted, wanted_rank)) = ranked(wanted).min_by_key(|(_, rank)| *rank)
            && let Some((held, held_rank)) = ranked(&self.held).find(|(_, rank)| *rank >= wanted_rank)
        {
            return Err(Violation::OutOfOrder {
                held: held.clone(),
                held_rank,
                wanted: wanted.clone(),
                wanted_rank,
            });
        }
        self.held.extend_from_slice(wanted);
        Ok(())
    }

    /// Notes that `resource` is no longer held or asked for.
    pub fn release(&mut self, resource: &R) {
        if let Some(at) = self.held.iter().rposition(|(held, _)| held == resource) {
            self.held.remove(at);
        }
    }
}

fn ranked<R>(resources: &[(R, Option<u64>)]) -> impl Iterator<Item = (&R, u64)> {
    resources.iter().filter_map(|(resource, rank)| Some((resource, (*rank)?)))
}

/// A request that a [`Discipline`] refuses.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Violation<R = String> {
    /// An owner that takes one thing at a time asked for a second.
    HoldAndWait {
        /// What it holds.
        held: R,
        /// What it asked for.
        wanted: R,
    },
    /// An owner asked for a rank that is not above all that it holds.
    OutOfOrder {
        /// What it holds.
        held: R,
        /// The rank of `held`.
        held_rank: u64,
        /// What it asked for.
        wanted: R,
        /// The rank of `wanted`.
        wanted_rank: u64,
    },
}

impl<R> Violation<R> {
    /// The same violation, with other names for the resources.
    pub fn map<S>(self, mut name: impl FnMut(R) -> S) -> Violation<S> {
        match self {
            Self::HoldAndWait { held, wanted } => {
                Violation::HoldAndWait { held: name(held), wanted: name(wanted) }
            }
            Self::OutOfOrder { held, held_rank, wanted, wanted_rank } => {
                Violation::OutOfOrder { held: name(held), held_rank, wanted: name(wanted), wanted_rank }
            }
        }
    }
}

impl<R: Display> Display for Violation<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::HoldAndWait { held, wanted } => write!(
                f,
                "{} was asked for while {} is held: release that first, or take both at once",
                Quoted(wanted),
                Quoted(held)
            ),
            Self::OutOfOrder { held, held_rank, wanted, wanted_rank } => write!(
                f,
                "{} (rank {wanted_rank}) was asked for while {} (rank {held_rank}) is held: take them in rising order",
                Quoted(wanted),
                Quoted(held)
            ),
        }
    }
}

impl<R: Display + std::fmt::Debug> std::error::Error for Violation<R> {}
