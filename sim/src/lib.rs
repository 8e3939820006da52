//! Testing distributed code under faults, repeatably.
//!
//! - [`Sim`] runs any [`Protocol`](entente_core::Protocol) in the driver and on the file storage
//!   that ship, over a network, disks and clocks that do as a script or a seed says.
//! - [`torture`] puts a [`Workload`] through the whole fault model, then heals everything and
//!   demands progress.
//! - [`seeds`] runs a test for many seeds, and names the one that fails.
//! - [`locks`] is the conformance suite for mutual exclusion algorithms and elections.
//! - [`conformance`] checks a transport, clock, storage or participant of your own.
//! - [`history`] checks that transactions were serializable.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

pub mod conformance;
pub mod history;
pub mod locks;
mod nemesis;
mod network;
mod node;
mod rng;
mod seeds;
mod sim;
mod torture;

pub use nemesis::Faults;
pub use network::Weather;
pub use rng::Rng;
pub use seeds::{Violation, seeds};
pub use sim::{Happening, Sim, Traffic};
pub use torture::{Workload, torture};
