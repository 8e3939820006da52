//! Transactions and the replicated store, as parts of a node.

#[cfg(feature = "replica")]
pub(crate) mod directory;
#[cfg_attr(not(feature = "replica"), path = "no_replica.rs")]
pub(crate) mod replica;
#[cfg(feature = "replica")]
mod replication;
pub(crate) mod setup;
mod transactions;
