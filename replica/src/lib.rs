//! A store that is copied to every node, and goes on while a majority does.
//!
//! A [`Replica`] holds ordered byte keys in named tables, with the transactions of
//! [`entente_txn`]: serializable, blocking or async, nested, typed. Reads are linearizable, or stale on
//! request. Keys can [expire](Transaction::expire). A [`Watch`] follows a range of keys, and a [`Backup`] is the whole
//! store in one file.
//!
//! ```
//! use entente_io::{LocalNetwork, MemoryStorage, SystemClock};
//! use entente_replica::Replica;
//! use entente_txn::Table;
//!
//! const CONFIG: Table<String, u32> = Table::new("config");
//!
//! let network = LocalNetwork::new(1..=3);
//! let start = |id: u64| Replica::builder().start(id, network.transport(id), SystemClock, MemoryStorage::new());
//! let (one, two, three) = (start(1)?, start(2)?, start(3)?);
//!
//! one.transact(|txn| CONFIG.put(txn, "workers", &4))?;
//! one.close();
//! assert_eq!(two.read(|txn| CONFIG.get(txn, "workers"))?, Some(4));
//! assert!(three.table(CONFIG).compare_and_set("workers", Some(&4), Some(&8))?);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The consensus is openraft's. It runs on the [`Transport`](entente_core::Transport),
//! [`Clock`](entente_core::Clock) and [`Storage`](entente_core::Storage) that you give, and needs no
//! async runtime.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod backup;
mod builder;
mod counter;
mod executor;
mod expiring;
mod garbage;
mod host;
mod instance;
#[doc(hidden)]
pub mod internal;
mod limits;
mod participant;
mod protocol;
mod queue;
mod raft;
mod remote;
mod replica;
mod restore;
mod state;
mod status;
mod table;
#[cfg(test)]
mod tests;
mod transaction;
mod watch;

pub use backup::Backup;
pub use builder::Builder;
pub use limits::{DEFAULT_QUOTA, MAX_TIME_TO_LIVE, MAX_TRANSACTION};
pub use raft::StoredCopySummary;
pub use replica::Replica;
pub use state::Counter;
pub use status::Status;
pub use table::{ReplicatedTable, TableWatch};
pub use transaction::Transaction;
pub use watch::{Change, Watch, WatchError};
