//! Deadlock detection, prevention and avoidance, in one process and across many.
//!
//! | You have | Use |
//! |---|---|
//! | Threads or tasks that take locks | [`sync`]: a mutex, a readers-writer lock and a semaphore that return the cycle as an error |
//! | Jobs that know the most they will need | [`banker`]: an allocator that never lets a deadlock form |
//! | Your own owners and resources | [`ResourceTable`]: modes, upgrades, units and queues, as a plain data structure |
//! | Your own lock manager | [`WaitForGraph`], with a [`Policy`] and a [`Discipline`] |
//! | Lock managers on several nodes | [`chase`]: Chandy-Misra-Haas edge chasing |
//!
//! Whatever finds a deadlock describes it as a [`Deadlock`]: text, DOT or Mermaid.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod acquire;
pub mod banker;
pub mod chase;
mod discipline;
mod error;
mod graph;
mod policy;
mod report;
pub mod sync;
mod table;

pub use acquire::Acquire;
pub use discipline::{Discipline, Violation};
pub use error::Error;
pub use graph::WaitForGraph;
pub use policy::{Abort, Policy, Reason, Standing, Victim};
pub use report::{Deadlock, Wait};
pub use table::{BadRequest, Need, ResourceTable, Ticket};
