//! Leader election, and the terms, leases and views that make it safe.
//!
//! An [`Election`] picks a candidate as the textbook does. Alone, it gives two leaders under a
//! partition. [`Views`] runs one beneath a term vote and leases, and so gives at most one leader
//! whatever the network does, and a set of members in which a [`Service`](entente_core::Service)
//! can run as if nothing ever failed.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod any;
pub mod bully;
mod election;
pub mod race;
pub mod ring;
pub mod views;

pub use any::{AnyElection, AnyMessage, UnknownElection};
pub use bully::Bully;
pub use election::{Call, Candidate, Elected, Election, Electorate};
pub use race::Race;
pub use ring::Ring;
pub use views::Views;
