//! Locks, a semaphore and a bounded buffer for the threads and tasks of one process.
//!
//! | Primitive | A waiter | Order | For |
//! |---|---|---|---|
//! | [`TasMutex`] | spins | none | the simplest lock that is correct |
//! | [`TtasMutex`] | spins, backing off | none | very short critical sections |
//! | [`TicketMutex`] | spins | arrival | the same, where nobody may starve |
//! | [`Semaphore`] | sleeps, or is a future | arrival | counting a resource; with one permit, a fair lock |
//! | [`BoundedBuffer`] | sleeps, or is a future | items leave in order | producers and consumers |
//!
//! The futures work on any executor. One that was never polled holds nothing, and one that is
//! dropped hands whatever it was given to the next waiter. No waker is cloned, woken or dropped,
//! and no item is dropped, under an internal lock.

#![expect(unsafe_code, reason = "lock_api's trait is unsafe, and the ring hands its slots between threads")]

mod blocking;
mod buffer;
mod error;
mod ring;
mod semaphore;
mod sync;
mod tas;
mod ticket;
mod ttas;
mod wait_queue;

pub use buffer::{BoundedBuffer, PushFuture};
pub use error::{Overflow, PopError, PushError};
pub use lock_api;
pub use semaphore::{Permit, Semaphore};
pub use tas::{RawTasLock, TasMutex};
pub use ticket::{RawTicketLock, TicketMutex};
pub use ttas::{RawTtasLock, TtasMutex};
