//! What Entente's other crates need from this one. It is no part of the public interface, and may change in
//! any release.
//!
//! | Who | Uses |
//! |---|---|
//! | `entente` | [`start_coordinator`] and [`CoordinatorControl`], to run two-phase commit within a `Node`, and [`Bridge`], to find deadlocks through its locks |
//! | `entente-replica` | Keys, write sets and the retry loop for its own transactions, and [`attach`] to take part in two-phase commit |
//! | Tests and fuzz targets | [`StoreSteps`], [`with_runtime`] and [`with_origin`], to drive a store one step at a time |

use entente_core::Member;
use entente_core::runtime::Handle;
pub use entente_deadlock::Wait as DeadlockWait;

pub use crate::ages::WallAges;
pub use crate::commit::builder::{NodeSetup, attach, start_coordinator};
pub use crate::commit::control::CoordinatorControl;
pub use crate::commit::deadlocks::{
    Bridge, Callers, ChaseMessage, LOCKS, OwnerHandle, Profile, SPARED, TRANSACTIONS, Vertex, Wanted, report,
};
pub use crate::commit::decision_log::DecisionLog;
pub use crate::error::record_commit;
pub use crate::kv::bytes::Bytes;
pub use crate::kv::enclosing::{blocking, enclosing_closures};
pub use crate::kv::fence::{fence_key, pass_fence};
pub use crate::kv::key::{Key, Span};
pub use crate::kv::operations::PollOperations;
pub use crate::kv::retry::{Caller, Retries, Retryable};
pub use crate::kv::table::{Rewrite, bytes_of, decode_row, encode_row};
pub use crate::kv::writes::{WriteSet, Writes};
pub use crate::limits::row_size;
pub use crate::store::branch::Branch;
pub use crate::store::branches::StoreSteps;
pub use crate::store::log::Durable;
use crate::{Builder, Error, KeyRange, Nested, TransactionId};

/// The age that a distributed transaction has in the replicated store. It is the same for every retry.
pub fn wall_age_of(txn: &crate::commit::Transaction) -> TransactionId {
    txn.wall_age
}

/// The keys of `table` that are in `range`.
pub fn span_of(range: &KeyRange, table: &str) -> Result<Span, Error> {
    range.span(table)
}

/// The handle of a child that `parent` has just begun. `end` ends the child, and is told whether it commits.
pub fn nested<T>(parent: &mut T, end: fn(&mut T, bool) -> Result<(), Error>) -> Nested<'_, T> {
    Nested::new(parent, end)
}

/// Makes a store take its timers and its log's task from `runtime`.
pub fn with_runtime(builder: Builder, runtime: Handle) -> Builder {
    builder.runtime(runtime)
}

/// Sets the node and incarnation in a store's transaction ids. Stores that share transactions must differ in it.
pub fn with_origin(builder: Builder, origin: Member) -> Builder {
    builder.origin(origin)
}
