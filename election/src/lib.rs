//! Leader election, and the epochs, leases and views that make it safe.
//!
//! An [`Election`] picks a candidate as the textbook does. Alone, it gives two leaders under a
//! partition. [`Views`] runs one beneath a vote for each epoch and leases, and so gives at most one leader
//! whatever the network does, and a set of members in which a [`Service`](entente_core::Service)
//! can run as if nothing ever failed.
//!
//! Here node 3 is dead, and the other two elect a leader by themselves:
//!
//! ```
//! use std::sync::mpsc;
//! use std::time::Duration;
//!
//! use entente_core::{Environment, NodeId, Runner};
//! use entente_election::{Bully, Call, Candidate, Elected, Electorate};
//! use entente_io::{LocalNetwork, MemoryStorage, SystemClock};
//!
//! let (network, (events, inbox)) = (LocalNetwork::new(1..=3), mpsc::channel());
//! let electorate = Electorate::new((1..=3).map(Candidate::new), Duration::from_millis(100));
//! let mut nodes = Vec::new();
//! for id in [NodeId(1), NodeId(2)] {
//!     let storage = MemoryStorage::new();
//!     let environment = Environment::new(id, network.transport(id), SystemClock, &storage);
//!     let node = Runner::start(Bully::new(), events.clone(), environment)?;
//!     node.request(Call::Electorate(electorate.clone()));
//!     nodes.push(node);
//! }
//! nodes[1].request(Call::Start);
//! assert_eq!(inbox.recv()?, Elected(NodeId(2)));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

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
