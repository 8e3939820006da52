//! A store as a participant in two-phase commit, and under a simulator.

use crate::engine::{END_OF_TIME, Engine};
use crate::log::Wal;
use crate::{Attempt, Branch, Durable, Error, Store, TransactionId};

/// A branch that has prepared and awaits its decision.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Prepared {
    /// Its id and age.
    pub attempt: Attempt,
    /// What was given to [`Branch::poll_prepare`].
    pub note: Vec<u8>,
}

/// Taking part in transactions over several stores.
#[doc(hidden)]
impl Store {
    /// Stamps a transaction that this node coordinates: a new one, or the retry of `last`.
    pub fn attempt(&self, last: Option<Attempt>) -> Attempt {
        self.with(|engine| engine.stamp(last, true))
    }

    /// The store's Lamport time. Under timestamp ordering, send it with each reply, so that a coordinator's
    /// next timestamps are later than what it has seen.
    pub fn time(&self) -> u64 {
        self.with(|engine| engine.time)
    }

    /// Takes note of another store's [`time`](Self::time). One that no clock could reach is ignored.
    pub fn observe(&self, time: u64) {
        if time < END_OF_TIME {
            self.with(|engine| engine.time = engine.time.max(time));
        }
    }

    /// Begins this store's branch of a transaction. Each attempt has at most one branch on a store.
    ///
    /// If the branch is refused, its [`failure`](Branch::failure) and every call on it say why.
    pub fn branch(&self, attempt: Attempt) -> Branch {
        Branch::new(self, attempt, self.with(|engine| engine.begin(attempt)))
    }

    /// The branches that await a decision, by id. The newest may not be durable yet.
    pub fn prepared(&self) -> Vec<Prepared> {
        self.with(|engine| engine.prepared())
    }

    /// Commits a prepared branch, and frees what it held. Acknowledge the decision once it is durable.
    ///
    /// An id that isn't prepared is taken to have been decided before, so a decision can be repeated.
    pub fn commit_prepared(&self, id: TransactionId) -> Durable {
        self.durable(self.with(|engine| engine.decide(id, true)))
    }

    /// Aborts a prepared branch, if there is one. Until that is durable, a crash may bring it back.
    pub fn abort_prepared(&self, id: TransactionId) -> Durable {
        self.durable(self.with(|engine| engine.decide(id, false)))
    }
}

/// Driving a store that was built with `pump_by_hand`. It is for this project's tests, and may change.
#[doc(hidden)]
impl Store {
    /// Whether a poll waits for the log, or a checkpoint is running.
    pub fn needs_pump(&self) -> bool {
        self.wal().is_some_and(Wal::is_wanted)
            || (self.check().is_ok() && self.with(|engine| engine.is_checkpointing()))
    }

    /// Moves a running checkpoint on by one piece, writes all that is queued as one group, and wakes
    /// those who waited for it.
    pub fn pump(&self) -> Result<(), Error> {
        self.check()?;
        let position = self.with(|engine| {
            engine.step_checkpoint();
            engine.log_end()
        });
        self.durable(position).wait()
    }

    /// Begins a checkpoint, unless one is running. Commits and [`pump`](Self::pump) move it on.
    pub fn begin_checkpoint(&self) {
        self.with(Engine::begin_checkpoint);
    }
}
