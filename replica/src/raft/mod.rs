//! openraft, fitted with this crate's types, storage and network.
//!
//! [`Consensus`] holds the parts together. openraft calls the [`network`] to reach its peers, whose [`server`]
//! calls it in turn. It keeps its entries in the [`log`], which the [`journal`] makes durable, and applies them
//! to the [`machine`]. [`compaction`] says when a snapshot replaces them.

mod compaction;
mod consensus;
mod encoding;
mod journal;
mod log;
mod machine;
mod network;
mod offline;
mod recovery;
mod rpc;
mod server;
#[cfg(test)]
mod tests;
mod types;
mod upgrade;

pub(crate) use self::consensus::{Consensus, Leadership};
pub(crate) use self::encoding::EncodedLogId;
pub(crate) use self::journal::Record;
pub(crate) use self::machine::Applied;
pub use self::offline::{StoredCopy, StoredCopySummary};
pub(crate) use self::recovery::Recovery;
#[cfg(test)]
pub(crate) use self::rpc::{Call, Return};
pub(crate) use self::rpc::{CallId, Delivery, Rpc};
pub(crate) use self::types::{Identity, LogId, Metrics, Types};
