//! What Entente's other crates need and users don't. It may change in any release.

use std::ops::Bound;

use entente_core::NodeId;

use crate::algorithms::centralized::{Centralized, Waiting};
pub use crate::locks::cache::Caching;
pub use crate::locks::loans::{Lender, Loans, Slots};
use crate::locks::{Config, Ticket};
use crate::{Algorithm, Locks, Name};

/// What releasing a ticket's hold would do with its name.
#[inline]
pub fn caching<A: Algorithm>(locks: &Locks<A>, name: &Name, ticket: Ticket) -> Caching {
    locks.caching(name, ticket)
}

/// Whether a node holds and wants half as much as a client may. Lent holds count too, so they are then recalled.
#[inline]
pub fn is_nearly_full<A: Algorithm>(locks: &Locks<A>) -> bool {
    locks.is_nearly_full()
}

/// A number that spreads names evenly.
#[inline]
pub fn hash_of(name: &Name) -> u64 {
    name.spread()
}

/// At the coordinator, returns the request that is next in turn for `name`, if it is another node's and
/// `node` waits behind it. The deadlock detector of `entente` follows this edge.
pub fn request_ahead_of<'a>(coordinator: &'a Centralized, node: NodeId, name: &Name) -> Option<&'a Waiting> {
    coordinator.ahead_of(node, name)
}

/// At the coordinator: each name from `from` on, with the nodes that hold or cache it (`true`) and that wait for it.
pub fn claimants<'a>(
    coordinator: &'a Centralized,
    from: Bound<&Name>,
) -> impl Iterator<Item = (&'a Name, impl Iterator<Item = (NodeId, bool)>)> {
    coordinator.claimants(from)
}

/// Makes the locks ask for a new epoch once the Lamport time reaches `time`. They usually do so only just
/// before tokens would overflow, which no run of `entente-sim` is long enough to reach.
pub fn with_epoch_length(config: Config, time: u64) -> Config {
    config.epoch_length(time)
}
