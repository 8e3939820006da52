//! One transaction across stores and databases, by two-phase commit.
//!
//! A [`Coordinator`] runs on each node. It serves that node's [`Store`](crate::Store) to the others, and
//! coordinates the [`Transaction`]s that begin there. It needs no leader and no majority: a transaction
//! needs only its own participants. It also works alone, over any number of outside [`Participant`]s.
//!
//! **It guarantees** that a transaction takes effect everywhere or nowhere, through any crashes, and that
//! transactions over stores are serializable together. Across outside participants it is atomic, and
//! no more.
//!
//! **It assumes** that logs survive. A participant that has voted keeps its locks until it reaches the
//! coordinator, another participant that knows the outcome, or the replicated store's log of decisions.
//! If it ends its branch otherwise all the same, that is recorded as a [`HeuristicOutcome`].
//!
//! **It costs**, for n sites that write, 4n messages and 2n + 1 forced writes, of which the caller waits
//! for two in a row. A site that only reads costs 2 messages and no write. A lone site decides by
//! itself, with 2 messages and one write. Each read is a round trip, and writes travel with the next read
//! at their site or with the request for its vote.

mod agent;
mod builder;
mod clerk;
mod coordinator;
mod deadlocks;
mod desk;
mod errands;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod heuristic;
mod message;
mod outcome;
mod participant;
mod place;
mod pool;
#[cfg(feature = "postgres")]
pub mod postgres;
mod protocol;
#[cfg(all(test, not(entente_loom)))]
mod tests;
mod transaction;

pub use builder::Builder;
pub use coordinator::Coordinator;
pub use heuristic::{Heuristic, HeuristicOutcome};
pub use outcome::{Doubt, InDoubt, Outcome, Site};
pub use participant::{DecisionLog, Fault, Nesting, Part, Participant};
pub use place::On;
pub use transaction::Transaction;
