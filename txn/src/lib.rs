//! An embedded store with serializable, durable transactions.
//!
//! A [`Store`] holds ordered byte keys in named tables. All of its data is in memory; a write-ahead
//! log with checkpoints makes it durable. Transactions are serializable, scans and absent keys
//! included, under any of three [schedulers](Concurrency).
//!
//! ```
//! use entente_txn::{Error, Store, Table};
//!
//! const ACCOUNTS: Table<String, i64> = Table::new("accounts");
//!
//! let store = Store::builder().open(entente_io::MemoryStorage::new())?;
//! store.transact(|txn| {
//!     let (from, to) = (ACCOUNTS.get(txn, "ann")?, ACCOUNTS.get(txn, "bob")?);
//!     ACCOUNTS.put(txn, "ann", &(from.unwrap_or(0) - 10))?;
//!     ACCOUNTS.put(txn, "bob", &(to.unwrap_or(0) + 10))
//! })?;
//! assert_eq!(store.read(|txn| ACCOUNTS.get(txn, "bob"))?, Some(10));
//! # Ok::<(), Error>(())
//! ```
//!
//! - [`Operations`] are the reads and writes, on bytes. A [`Table`] is a typed view over them.
//! - [`commit`] makes one transaction of work on several stores and databases.
//! - [`lock`] is the lock manager, which works alone too.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod ages;
pub mod commit;
mod error;
mod id;
#[doc(hidden)]
pub mod internal;
mod kv;
pub mod limits;
mod recent_ids;
mod store;

pub use entente_deadlock::{Deadlock, Policy, Reason, Victim};
pub use error::{Conflict, Error};
pub use id::{Attempt, TransactionId};
pub use kv::fence::{FENCES, Fence};
pub use kv::nested::Nested;
pub use kv::operations::{Operations, Rows};
pub use kv::range::KeyRange;
pub use kv::table::{AsKey, KeyBounds, OrderedKey, Table};
pub use store::branch::Vote;
pub use store::branches::Prepared;
pub use store::builder::{Builder, Durability};
pub use store::constraint::{Check, Violation};
pub use store::log::print_log;
pub use store::scheduler::Concurrency;
pub use store::transaction::Transaction;
pub use store::waits::Wait;
pub use store::{Store, lock};

#[cfg(doctest)]
#[doc = include_str!("../../docs/transactions.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../../docs/tables.md")]
struct TablesManual;
