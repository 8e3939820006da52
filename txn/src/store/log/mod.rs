//! The write-ahead log: what is written, how it becomes durable, and how it is read back.
//!
//! `docs/formats.md` gives the bytes.

mod checkpoint;
mod durable;
mod entry;
mod gathering;
mod print;
mod recovery;
mod wal;

pub(crate) use checkpoint::{Checkpointer, Progress};
pub use durable::Durable;
pub(crate) use entry::{Entry, PreparedBranch};
pub use print::print_log;
pub(crate) use recovery::Recovered;
pub(crate) use wal::{Waiter, Wal};

/// A position in the log, as a count of records. An entry at position n is durable once the first n records
/// are.
pub(crate) type Position = u64;
