//! Deadlock detection, prevention and avoidance, in one process and across many.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod graph;
mod policy;
mod report;

pub use graph::WaitForGraph;
pub use policy::{Abort, Policy, Reason, Standing, Victim};
pub use report::{Deadlock, Wait};
