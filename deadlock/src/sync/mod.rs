//! Locks for one process that return a deadlock as an error, where others would hang.
//!
//! ```
//! use entente_deadlock::Error;
//! use entente_deadlock::sync::Mutex;
//!
//! let config = Mutex::new("config", 7);
//! let first = config.lock()?;
//! let Err(Error::Deadlock(cycle)) = config.lock() else { unreachable!() };
//! println!("{cycle:#}"); // who waits for whom, with the line of each call
//! # Ok::<(), Error>(())
//! ```
//!
//! The plain methods block, and their owner is the calling thread. Async code, and a guard that moves
//! between threads, need an [`Owner`] of their own: see [`Owner::lock`].
//!
//! Waiters are served in order. Taking a lock that nobody waits for writes to nothing that other locks
//! share. A panic does not poison a lock.

mod label;
mod lockable;
mod mutex;
mod name;
mod owner;
mod raw;
mod request;
mod rwlock;
mod semaphore;

pub use self::label::Label;
pub use self::lockable::Lockable;
pub use self::mutex::{Mutex, MutexGuard};
pub use self::owner::Owner;
pub use self::raw::Domain;
pub use self::request::lock_all;
pub use self::rwlock::{Exclusive, ReadGuard, RwLock, Shared, WriteGuard};
pub use self::semaphore::{Permit, Permits, Semaphore};
