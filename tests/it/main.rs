//! `Node` as its users see it: in one process, over TCP, and as real processes.

#![cfg(not(entente_loom))]

mod algorithms;
mod bad_input;
mod client_transport;
mod clients;
mod deadlocks;
mod elections;
mod futures;
#[cfg(feature = "replica")]
mod layers;
mod locks;
mod membership;
mod operating;
mod processes;
mod prompt;
mod real_faults;
mod recipes;
#[cfg(feature = "replica")]
mod released;
#[cfg(feature = "replica")]
mod replication;
mod support;
#[cfg(feature = "replica")]
mod tapped;
mod timeouts;
mod transactions;
