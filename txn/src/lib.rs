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

mod branch;
mod builder;
#[doc(hidden)]
pub mod bytes;
pub mod commit;
mod constraint;
mod engine;
mod error;
mod id;
#[doc(hidden)]
pub mod key;
mod ledger;
pub mod limits;
pub mod lock;
mod log;
mod nested;
mod operations;
mod participant;
mod range;
mod scheduler;
mod store;
mod tables;
mod timer;
mod transaction;
mod typed;
mod waits;
#[doc(hidden)]
pub mod writes;

pub use branch::Vote;
pub use builder::{Builder, Durability};
pub use constraint::{Check, Violation};
pub use entente_deadlock::{Policy, Reason, Victim};
pub use error::{Conflict, Error};
pub use id::{Attempt, TransactionId};
pub use log::print_log;
pub use nested::Nested;
pub use operations::{Operations, Rows};
pub use range::KeyRange;
pub use scheduler::Concurrency;
pub use store::Store;
pub use transaction::Transaction;
#[doc(hidden)]
pub use typed::Rewrite;
pub use typed::{AsKey, KeyBounds, OrderedKey, Table};
pub use waits::Wait;

// A store's side of two-phase commit, which users reach through `commit`. These may change in any release.
#[doc(hidden)]
pub use {branch::Branch, log::Durable, participant::Prepared};

#[cfg(doctest)]
#[doc = include_str!("../../docs/transactions.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../../docs/tables.md")]
struct Tables;
