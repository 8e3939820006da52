//! What a database or another resource implements, to take part in transactions.

use std::any::Any;

use serde::{Deserialize, Serialize};

use super::Outcome;
use crate::{Error, TransactionId, Vote};

/// Why a call to a [`Participant`] failed. Any error, and any string, converts into one.
///
/// An [`Error`] keeps its meaning, so a [`Conflict::Outside`](crate::Conflict::Outside) is retried.
pub type Fault = Box<dyn std::error::Error + Send + Sync>;

/// A database, a queue or any other resource that can promise to commit.
///
/// Write the methods as `async fn`. They are polled on the coordinator's own threads, outside your async
/// runtime, so they may block too; spawn what needs a runtime on one, and await it. Many calls may run at
/// once, but the threads are bounded, so prefer awaiting to blocking.
/// `entente_sim::conformance::check_participant` tests an implementation.
///
/// The work itself is done through your own interface, under the transaction's id, after
/// [`enlist`](super::Transaction::enlist) or [`part`](super::Transaction::part).
pub trait Participant: Send + Sync + 'static {
    /// Its name in the coordinator's log: 1 to 64 bytes, and the same at every start.
    fn name(&self) -> &str;

    /// Makes the work durable, and able to commit whatever happens, without committing it. An error is a
    /// vote against, and `abort` follows. It must fail for work that it has lost or aborted.
    fn prepare(&self, id: TransactionId) -> impl Future<Output = Result<Vote, Fault>> + Send;

    /// Commits prepared work for good. It is repeated until it succeeds, and perhaps after that, so it must
    /// succeed for an id that isn't prepared. But if it knows that the work was rolled back or lost, it returns
    /// that [`Heuristic`](super::Heuristic) as its error, each time that it is asked.
    fn commit(&self, id: TransactionId) -> impl Future<Output = Result<(), Fault>> + Send;

    /// Undoes the work, prepared or not. It must succeed for an id that it doesn't know. After an error it
    /// is repeated only for work that is [prepared](Self::prepared). If it knows that the work was
    /// committed, it returns that [`Heuristic`](super::Heuristic) as its error.
    fn abort(&self, id: TransactionId) -> impl Future<Output = Result<(), Fault>> + Send;

    /// All that is prepared, by any coordinator. It is asked at the start and every few seconds.
    fn prepared(&self) -> impl Future<Output = Result<Vec<TransactionId>, Fault>> + Send;

    /// Its own id for the work that it has just prepared, in at most 256 bytes, if it needs one to find out
    /// later what became of that work. The id is logged with a decision to commit.
    fn local_id(&self, _id: TransactionId) -> Option<String> {
        None
    }

    /// It is called in place of [`commit`](Self::commit) for work that has a [local id](Self::local_id), on
    /// whichever node delivers the decision, and after a restart too. If the work is no longer prepared, it
    /// succeeds only if that committed, and otherwise returns a [`Heuristic`](super::Heuristic) as its error.
    fn commit_checked(
        &self,
        id: TransactionId,
        _local_id: &str,
    ) -> impl Future<Output = Result<(), Fault>> + Send {
        self.commit(id)
    }

    /// Whether it has [`commit_alone`](Self::commit_alone) and [`recall`](Self::recall).
    fn commits_alone(&self) -> bool {
        false
    }

    /// Commits in one phase, when it is the only participant. Any error but [`Error::Unknown`] says that
    /// the work has aborted.
    fn commit_alone(&self, _id: TransactionId) -> impl Future<Output = Result<(), Fault>> + Send {
        async { Err("it can't commit in one phase".into()) }
    }

    /// Whether `commit_alone` took effect. After it has answered `Aborted`, that must never happen. It
    /// leaves prepared work alone.
    fn recall(&self, _id: TransactionId) -> impl Future<Output = Result<Outcome, Fault>> + Send {
        async { Ok(Outcome::Unknown) }
    }
}

/// A transaction's work at a [`Participant`], before its commit begins. It is kept in the
/// [`Transaction`](super::Transaction). If that aborts, it is dropped without a call of [`seal`](Self::seal).
pub trait Part: Any + Send {
    /// Is called when the commit begins. It must hand the work to the participant, whose methods will be
    /// called with the transaction's id.
    fn seal(self: Box<Self>);

    /// Whether a commit would change anything. One that says no is asked to prepare after the others have
    /// voted, and so may let go of what it read.
    fn has_writes(&self) -> bool {
        true
    }

    /// Is called when a nested transaction begins or ends.
    fn nest(&mut self, _step: Nesting) -> Result<(), Error> {
        Err(Error::invalid("a participant in this transaction has no nested transactions"))
    }

    /// The error that ended it, if any. A conflict makes `transact` try again.
    fn failure(&self) -> Option<Error> {
        None
    }
}

/// A step into or out of a nested transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Nesting {
    /// One begins.
    Begin,
    /// The innermost hands its writes to its parent.
    Commit,
    /// The innermost undoes its writes.
    Abort,
}
