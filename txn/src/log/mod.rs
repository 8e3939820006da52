//! The write-ahead log: what is written, how it becomes durable, and how it is read back.
//!
//! `docs/log-format.md` gives the bytes.

mod checkpoint;
mod durable;
mod entry;
mod print;
mod recovery;
mod wal;

pub(crate) use checkpoint::{Checkpointer, Progress};
pub use durable::Durable;
pub(crate) use entry::{Entry, Promise};
pub use print::print_log;
pub(crate) use recovery::Recovered;
pub(crate) use wal::{Driver, Ticket, Wal};

/// A place in the log: the number of records that must be durable for some entry to be.
pub(crate) type Position = u64;
