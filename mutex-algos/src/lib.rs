//! The classic mutual exclusion algorithms.
//!
//! - [`local`] coordinates the threads and tasks of one process.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

pub mod local;
