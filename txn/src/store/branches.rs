//! A store's side of two-phase commit: branches that prepare, and the decisions on them.

use entente_deadlock::Reason;

use super::branch::Branch;
use super::engine::Engine;
use super::log::Durable;
use crate::id::END_OF_TIME;
use crate::{Attempt, Conflict, Store, TransactionId};

/// A store's part of a distributed transaction, which has voted to commit and awaits the decision.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Prepared {
    /// Its id and age.
    pub attempt: Attempt,
    /// What its coordinator had logged with the vote.
    pub note: Vec<u8>,
}

impl Store {
    /// The distributed transactions that have prepared here and await their decision, in the order of their
    /// ids. The newest may not be durable yet.
    pub fn prepared(&self) -> Vec<Prepared> {
        self.with(|engine| engine.prepared())
    }
}

/// The single steps of a [`Store`], for whoever coordinates transactions over several of them.
pub trait StoreSteps {
    /// Gives an id to a transaction that this node coordinates: a new one, or the retry of `last`.
    fn attempt(&self, last: Option<Attempt>) -> Attempt;

    /// The store's Lamport time. Under timestamp ordering, send it with each reply, so that a coordinator's
    /// next timestamps are later than what it has seen.
    fn time(&self) -> u64;

    /// Advances the clock to another store's [`time`](Self::time). One that no clock could reach is ignored.
    fn observe(&self, time: u64);

    /// Begins this store's branch of a transaction. Each attempt has at most one branch on a store.
    ///
    /// If the branch is refused, its [`failure`](Branch::failure) and every call on it say why.
    fn branch(&self, attempt: Attempt) -> Branch;

    /// Commits a prepared branch, and frees what it held. Acknowledge the decision once it is durable.
    ///
    /// An id that isn't prepared is taken to have been decided before, so a decision can be repeated.
    fn commit_prepared(&self, id: TransactionId) -> Durable;

    /// Aborts a prepared branch, if there is one. Until that is durable, a crash may bring it back.
    fn abort_prepared(&self, id: TransactionId) -> Durable;

    /// Aborts the transaction whose wait has this [number](crate::Wait::number), and frees what it holds here.
    /// If that wait is over, it does nothing and returns `false`.
    fn abort_waiter(&self, number: u64, reason: Reason) -> bool;

    /// Begins a checkpoint, unless one is running. Commits and [`flush`](Self::flush) move it on.
    fn begin_checkpoint(&self);

    /// Queues the next piece of the checkpoint, if one is running. The result is ready once all that is
    /// queued is durable.
    fn flush(&self) -> Durable;
}

impl StoreSteps for Store {
    fn attempt(&self, last: Option<Attempt>) -> Attempt {
        self.with(|engine| engine.stamp(last, true))
    }

    fn time(&self) -> u64 {
        self.with(|engine| engine.time)
    }

    fn observe(&self, time: u64) {
        if time < END_OF_TIME {
            self.with(|engine| engine.time = engine.time.max(time));
        }
    }

    fn branch(&self, attempt: Attempt) -> Branch {
        Branch::new(self, attempt, self.with(|engine| engine.begin(attempt)))
    }

    fn commit_prepared(&self, id: TransactionId) -> Durable {
        self.durable(self.with(|engine| engine.decide(id, true)))
    }

    fn abort_prepared(&self, id: TransactionId) -> Durable {
        self.durable(self.with(|engine| engine.decide(id, false)))
    }

    fn abort_waiter(&self, number: u64, reason: Reason) -> bool {
        self.with(|engine| engine.abort_waiter(number, Conflict::Deadlock(reason).into()))
    }

    fn begin_checkpoint(&self) {
        self.with(Engine::begin_checkpoint);
    }

    fn flush(&self) -> Durable {
        self.durable(self.with(|engine| {
            engine.step_checkpoint();
            engine.log_end()
        }))
    }
}
