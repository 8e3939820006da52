//! Views: an election made safe, and a steady world for a [`Service`](entente_core::Service) to run in.
//!
//! 1. Two nodes that meet say which cluster they belong to, and admit or refuse each other (`identity.rs`,
//!    `admission.rs`).
//! 2. Heartbeats say who hears whom, and carry leases (`heartbeat.rs`, `lease.rs`).
//! 3. When there is no leader, an [`Election`](crate::Election) picks a candidate among the nodes that are in
//!    a majority whose members all hear each other. When there is one, it is the candidate.
//! 4. The candidate holds a pre-vote on its view, and then proposes it (`candidate.rs`).
//! 5. Each member durably accepts at most one view per epoch, suspends its service, waits out the
//!    leases that it gave to those left out, and answers (`member.rs`).
//! 6. When all have answered the view is installed, and each member's service resumes in it.
//!
//! A coordinated service isn't suspended while its leader stays (`tenure.rs`, `expiry.rs`), and also serves clients,
//! which are in no view (`sessions/`). A member that keeps failing waits longer each time (`backoff.rs`).
//!
//! Voters change one step at a time, each step being a view (`reconfiguration.rs`). So do the cluster's
//! settings (`settings.rs`), and an operator may ask for either (`operators.rs`). Nodes that join find the others by
//! asking (`directory.rs`). All of these work on the one struct in `state.rs`.
//!
//! Any two views share a member, so they are installed in the order of their epochs, and by then
//! every node of the older has been suspended or has lost its lease. `docs/views.md` gives each rule
//! with the schedule that it closes.

// What a node knows, stores and says.
mod change;
mod clique;
mod config;
mod configuration;
mod interface;
mod lease;
mod message;
mod peers;
mod roster;
mod state;
mod stored;

// What it does.
mod admission;
mod backoff;
mod candidate;
mod directory;
mod disk;
mod expiry;
mod heartbeat;
mod identity;
mod member;
mod operators;
mod protocol;
mod reconfiguration;
mod sessions;
mod settings;
mod status;
mod tenure;

pub use self::change::{Change, Declined, MAX_VOTERS};
pub use self::config::{Config, MAX_ADDRESS, MAX_CLIENTS, MAX_DRIFT_PPM, MAX_NODES};
pub use self::configuration::ClusterId;
pub use self::interface::{Event, Leader, Request};
pub use self::message::Message;
pub use self::roster::{ReplicaState, Roster};
pub use self::settings::{ClusterSettings, ELECTION_SETTING, LEASES};
pub use self::state::Views;
pub use self::status::Status;
pub use self::stored::HardState;
