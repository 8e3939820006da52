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

// The files, each of which uses only those above it:
//
// | Files | Job |
// |---|---|
// | outcome, heuristic, participant, message | The vocabulary, and what nodes send each other |
// | protocol/ | Two-phase commit as a state machine that touches nothing |
// | store_participant, store_worker | Carry out the protocol's jobs on this node's store |
// | outside_calls, decision_log | Make its calls to outside participants and to the shared log |
// | alerts, deadlocks/ | Join the protocol with the operator's alerts and with edge chasing |
// | host, service | Run all that, and hand each event to whoever waits for it |
// | waiting_call, on, transaction, coordinator, builder | What a user holds |

mod alerts;
pub(crate) mod builder;
pub(crate) mod control;
mod coordinator;
pub(crate) mod deadlocks;
pub(crate) mod decision_log;
mod heuristic;
mod host;
mod message;
mod on;
mod outcome;
mod outside_calls;
mod participant;
#[cfg(feature = "postgres")]
pub mod postgres;
mod protocol;
mod requester;
mod service;
mod store_participant;
mod store_worker;
mod tasks;
#[cfg(all(test, not(entente_loom)))]
mod tests;
mod thread_limit;
mod transaction;
mod waiting_call;

pub use builder::Builder;
pub use coordinator::Coordinator;
pub use heuristic::{Heuristic, HeuristicOutcome};
pub use on::On;
pub use outcome::{Doubt, InDoubt, Outcome, Site};
pub use participant::{Fault, Nesting, Part, Participant};
pub use transaction::Transaction;
