//! A transaction on one store, as polls that never block.

mod access;
mod ending;

use std::fmt;
use std::task::{Context, Poll};

use entente_core::FencingToken;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::error::Polled;
use crate::kv::key::{Key, Span};
use crate::kv::writes::Writes;
use crate::store::engine::Engine;
use crate::store::lock::Resource;
use crate::store::log::{Position, Waiter};
use crate::store::scheduler::Slot;
use crate::{Attempt, Error, Store, TransactionId};

/// One store's part of a transaction that may have others. [`StoreSteps::branch`](super::branches::StoreSteps::branch) begins one.
///
/// Its polls never block, touch the disk or read a clock, and its waits have no timeout. Reads and
/// writes come from [`Operations`](crate::Operations). Dropping it aborts it, unless it has committed or returned a vote.
///
/// # Serializability across stores
///
/// Transactions over several stores are serializable together if all the stores have the same
/// [`Concurrency`](crate::Concurrency), and no branch prepares before every branch has done its reads and writes.
///
/// Under optimistic control even a branch that only read has to prepare, since it must keep its reads
/// from changing until the writers have prepared. To save its log write, wait for the writers' votes
/// and then [commit](Self::poll_commit) it in one phase, as its vote. That order is safe under every
/// scheduler, and also where some stores lock and others are optimistic.
///
/// ```
/// use std::future::poll_fn;
///
/// use entente_core::wait::block_on;
/// use entente_txn::internal::StoreSteps;
/// use entente_txn::{Operations, Store, Vote};
///
/// let stores = [Store::builder().in_memory(), Store::builder().in_memory()];
/// let attempt = stores[0].attempt(None);
/// let mut branches = stores.each_ref().map(|store| store.branch(attempt));
/// branches[0].put("accounts", "ann", "90")?;
/// branches[1].put("accounts", "bob", "110")?;
/// for branch in &mut branches {
///     assert_eq!(block_on(poll_fn(|cx| branch.poll_prepare(cx, b"ask node 1")))?, Vote::Prepared);
/// }
/// // The coordinator logs its decision here.
/// for store in &stores {
///     store.commit_prepared(attempt.id).wait()?;
/// }
/// # Ok::<(), entente_txn::Error>(())
/// ```
pub struct Branch {
    pub(crate) store: Store,
    attempt: Attempt,
    state: BranchState,
    pub(crate) writes: Writes,
    /// The names and tokens that are yet to be checked. That is left until it commits or prepares, so that a holder
    /// that pauses meanwhile has no lock on their rows.
    fences: Vec<(String, FencingToken)>,
    /// Under locking, the first few keys that it has read for update. Writing one needs no step of the engine.
    claimed: SmallVec<[Key; 4]>,
    pub(crate) read_only: bool,
    /// Whether a commit in one phase leaves a receipt: its id is logged, so that its coordinator can ask
    /// later.
    pub(crate) receipt: bool,
    /// Whether the last poll ended in a wait for another transaction.
    waiting: bool,
    /// The range and the limit of the scan that it was in then, if any.
    waiting_scan: Option<Box<(Span, usize)>>,
    /// Whether it has ever had to wait for another transaction.
    pub(crate) has_waited: bool,
}

enum BranchState {
    Open(Slot),
    /// Its entry is queued for the log. It ends as `ending` says once that entry is durable.
    Logged {
        waiter: Waiter,
        ending: Ending,
    },
    Done(Ending),
    /// It has aborted. What it read is durable once the log is, up to this position.
    Failed(Error, Position),
}

/// How a branch ends if its log entry becomes durable.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Read,
    Written,
    Prepared,
}

/// A participant's consent to a commit. An error in its place is a vote against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Vote {
    /// It holds what it needs, across restarts too, until it is told to commit or to abort.
    Prepared,
    /// It is over, and needs no decision.
    ReadOnly,
}

impl Branch {
    pub(crate) fn new(store: &Store, attempt: Attempt, begun: Result<Slot, Error>) -> Self {
        let state =
            begun.map_or_else(|error| BranchState::Failed(store.explain(error), 0), BranchState::Open);
        Self {
            store: store.clone(),
            attempt,
            state,
            writes: Writes::default(),
            fences: Vec::new(),
            claimed: SmallVec::new(),
            read_only: false,
            receipt: false,
            waiting: false,
            waiting_scan: None,
            has_waited: false,
        }
    }

    /// Its id and age.
    pub fn attempt(&self) -> Attempt {
        self.attempt
    }

    /// Whether a commit would change anything.
    pub fn has_writes(&self) -> bool {
        !self.writes.set.is_empty()
    }

    /// The error that ended it, if a call has met one.
    pub fn failure(&self) -> Option<&Error> {
        if let BranchState::Failed(error, _) = &self.state { Some(error) } else { None }
    }

    fn slot(&self) -> Result<Slot, Error> {
        match &self.state {
            BranchState::Open(slot) => Ok(*slot),
            BranchState::Failed(error, _) => Err(error.clone()),
            BranchState::Logged { .. } | BranchState::Done(_) => {
                Err(Error::invalid("it has already prepared or committed"))
            }
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        matches!(self.state, BranchState::Open(_))
    }

    /// Aborts it, if it is open. Returns the position in the log up to which it has read other transactions'
    /// writes.
    pub(crate) fn fail(&mut self, error: Error) -> Position {
        if let BranchState::Open(slot) = self.state {
            self.state = BranchState::Failed(error, self.store.with(|engine| engine.finish(slot, &[])));
        }
        if let BranchState::Failed(_, seen) = self.state { seen } else { 0 }
    }

    /// Runs `step` under the engine's mutex, and registers the waker if it has to wait. Cloning a waker runs
    /// the user's code, so that is done only for a wait, and outside the mutex.
    #[inline]
    fn step<T>(
        &mut self,
        cx: &Context<'_>,
        mut step: impl FnMut(&mut Engine, Slot, &mut Writes) -> Polled<T>,
    ) -> Polled<T> {
        let slot = self.slot()?;
        (self.waiting, self.waiting_scan) = (false, None);
        loop {
            if let Err(error) = self.store.check() {
                self.fail(error.clone());
                return Poll::Ready(Err(error));
            }
            let mut ended = false;
            let result = self.store.with(|engine| {
                step(engine, slot, &mut self.writes).map_err(|error| {
                    ended = engine.has_ended(slot);
                    error
                })
            });
            self.has_waited |= result.is_pending();
            match &result {
                Poll::Ready(Err(error)) if ended => {
                    let error = self.store.explain(error.clone());
                    self.fail(error.clone());
                    return Poll::Ready(Err(error));
                }
                Poll::Pending if !self.park(cx, slot) => continue,
                _ => {}
            }
            return result;
        }
    }

    fn park(&mut self, cx: &Context<'_>, slot: Slot) -> bool {
        let mut waker = Some(cx.waker().clone());
        self.waiting = self.store.with(|engine| engine.park(slot, &mut waker));
        self.waiting
    }

    /// Says that others may wait for its transaction outside this store.
    pub(crate) fn note_holds_elsewhere(&self, holds_up_caller: bool) {
        if let BranchState::Open(slot) = self.state {
            self.store.with(|engine| {
                engine.note_holds_elsewhere(slot);
                holds_up_caller.then(|| engine.note_holds_up_caller(slot));
            });
        }
    }

    /// Aborts it if its wait leads to one of the `enclosing` transactions, and gives the error.
    pub(crate) fn check_nesting(&self, enclosing: &[TransactionId]) -> Option<Error> {
        let slot = self.slot().ok().filter(|_| !enclosing.is_empty())?;
        self.store.with(|engine| engine.check_nesting(slot, enclosing))
    }

    pub(crate) fn release(&mut self, resource: &Resource) -> Result<(), Error> {
        let cx = Context::from_waker(std::task::Waker::noop());
        match self.step(&cx, |engine, slot, _| engine.release(slot, &resource.0)) {
            Poll::Ready(result) => result,
            Poll::Pending => Ok(()),
        }
    }

    /// Begins a nested transaction. Later operations belong to it until it commits or aborts.
    pub fn begin_nested(&mut self) -> Result<(), Error> {
        self.slot().and_then(|_| self.writes.begin_child())
    }

    /// Hands the innermost nested transaction's writes to its parent.
    pub fn commit_nested(&mut self) -> Result<(), Error> {
        self.slot().and_then(|_| self.writes.end_child(true))
    }

    /// Undoes the innermost nested transaction's writes. What it read and locked stays with its parent,
    /// which may act on what it learned.
    pub fn abort_nested(&mut self) -> Result<(), Error> {
        self.slot().and_then(|_| self.writes.end_child(false))
    }
}

impl Drop for Branch {
    fn drop(&mut self) {
        self.withdraw();
        if let BranchState::Open(slot) = self.state {
            self.store.with(|engine| engine.finish(slot, &[]));
        }
    }
}

impl fmt::Debug for Branch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Branch").field("id", &self.attempt.id).finish_non_exhaustive()
    }
}
