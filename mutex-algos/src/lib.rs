//! The classic mutual exclusion algorithms.
//!
//! - [`local`] coordinates the threads and tasks of one process.
//! - [`algorithms`] holds those that work across processes, each as the textbook has it.
//! - [`Locks`] is what those share: names, local waiters, timeouts, caching, fencing tokens, and
//!   recovery at a view change. It runs inside views, which deal with faults, or [by itself](Locks::bare).

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

pub mod algorithms;
#[doc(hidden)]
pub mod internal;
pub mod local;
pub mod locks;
mod mode;
mod name;

pub use algorithms::{Algorithm, AnyAlgorithm};
pub use locks::Locks;
pub use mode::Mode;
pub use name::{Name, NameError};

#[cfg(doctest)]
#[doc = include_str!("../../docs/in-process.md")]
struct Manual;
