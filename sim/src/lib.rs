//! Testing distributed code under faults, repeatably.
//!
//! - [`cluster`] runs your async code on real `entente` nodes, in simulated time and under scripted or
//!   random faults. Start here.
//! - [`Sim`] runs any [`Protocol`](entente_core::Protocol) in the driver and on the file storage
//!   that ship, over a network, disks and clocks that do as a script or a seed says.
//! - [`torture`] puts a [`Workload`] through the whole fault model, then heals everything and
//!   demands progress.
//! - [`seeds`] runs a test for many seeds, and names the one that fails.
//! - [`locks`] is the conformance suite for mutual exclusion algorithms and elections.
//! - [`conformance`] checks a transport, clock, storage or participant of your own.
//! - [`history`] checks that transactions were serializable.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod agenda;
mod clock;
#[cfg(feature = "cluster")]
mod cluster;
pub mod conformance;
pub mod history;
pub mod locks;
mod nemesis;
mod network;
mod rng;
mod seeds;
mod sim;
mod torture;

use std::ops::RangeInclusive;
use std::time::Duration;

#[cfg(feature = "cluster")]
pub use cluster::{Cluster, Elapsed, Machine, Packets, Simulation, Task, cluster, now, rng, sleep, timeout};
pub use nemesis::Faults;
pub use network::Weather;
pub use rng::Rng;
pub use seeds::{Violation, seeds};
pub use sim::{Happening, Sim, Traffic};
pub use torture::{Workload, torture};

/// How long a write and its sync take on a disk that is healthy.
const USUAL_DISK_DELAY: RangeInclusive<Duration> = Duration::from_micros(100)..=Duration::from_millis(3);

#[cfg(all(doctest, feature = "replica"))]
#[doc = include_str!("../../docs/simulation.md")]
struct SimulationPage;
