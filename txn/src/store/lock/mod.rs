//! A lock manager for two-phase locking, over a database, its tables and their records.
//!
//! **Two phases.** An owner takes locks, and then releases them; once it has released one it may take
//! no more. Conflicting owners are then ordered by the moments at which they held all their locks, so
//! every schedule is serializable (Eswaran, Gray, Lorie and Traiger).
//!
//! **Granularity.** A lock on a table covers its records, those that don't exist yet too. So that a
//! request for a table need not look at every record, an owner first takes an *intention* lock on
//! each level above the one it wants (Gray, Lorie, Putzolu and Traiger). An owner with very many
//! locks *escalates*: it trades them for one on the level above, if that needs no waiting.
//!
//! **Fairness.** A request never passes an earlier one that it conflicts with, except that an upgrade
//! passes those who are waiting for the upgrader anyway.
//!
//! **Deadlock** is left to a [`Policy`](crate::Policy).
//!
//! ```
//! use entente_txn::Policy;
//! use entente_txn::lock::{LockManager, Mode, Resource};
//!
//! let locks = LockManager::new(Policy::NoWait);
//! let (mut writer, mut auditor) = (locks.locker(), locks.locker());
//! writer.lock(&Resource::record("accounts", "ann")?, Mode::Exclusive)?;
//! auditor.lock(&Resource::record("accounts", "bob")?, Mode::Shared)?;
//! assert!(auditor.lock(&Resource::table("accounts")?, Mode::Shared).is_err());
//! # Ok::<(), entente_txn::Error>(())
//! ```

mod manager;
mod mode;
mod queue;
mod table;

pub use manager::{LockManager, Locker};
pub(crate) use mode::Level;
pub use mode::{Mode, Resource};
pub(crate) use table::{DEFAULT_ESCALATION, LockTable};
