//! The replicated store in two-phase commit: as a participant, and as the log of decisions.
//!
//! Both roles use the same record of outcomes, so the entry that decides a transaction also resolves its
//! branch here.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use entente_core::Member;
use entente_txn::commit::{self, Fault, Nesting, Outcome, Part, Participant};
use entente_txn::internal::{DecisionLog, wall_age_of};
use entente_txn::{Attempt, Error, TransactionId, Vote};
use parking_lot::Mutex;

use crate::instance::Instance;
use crate::state::{Command, Verdict};
use crate::transaction::{Mode, Transaction};

/// The store's name among a coordinator's participants.
const NAME: &str = "*";

/// The store's branches of the distributed transactions that this node coordinates.
#[derive(Default)]
pub(crate) struct Branches {
    /// Those whose commit has begun, until they are sent through the log. `None` stands for one that the store
    /// has refused, and that has therefore left nothing there to abort.
    sealed: Mutex<BTreeMap<TransactionId, Option<Transaction>>>,
    /// The transactions for which a decision to commit has been proposed, and no verdict has come.
    proposed: Mutex<BTreeSet<TransactionId>>,
}

impl Branches {
    /// The store's branch of a distributed transaction, which begins at the first call.
    pub(crate) fn part_of<'a>(
        self: &Arc<Self>,
        txn: &'a mut commit::Transaction,
        instance: &Arc<Instance>,
    ) -> Result<&'a mut Transaction, Error> {
        let age = wall_age_of(txn);
        let begin = |attempt: Attempt| {
            Branch(Transaction::new(instance.clone(), attempt.with_age(age), Mode::Part), self.clone())
        };
        Ok(&mut txn.part(NAME, begin)?.0)
    }

    /// Drops the branches that were never sent, once the replica has stopped.
    pub(crate) fn clear(&self) {
        let _dropped_once_unlocked = std::mem::take(&mut *self.sealed.lock());
    }
}

/// A branch while it is in the caller's hands, and where it goes when the commit begins.
struct Branch(Transaction, Arc<Branches>);

impl Part for Branch {
    fn seal(self: Box<Self>) {
        self.1.sealed.lock().insert(self.0.id(), Some(self.0));
    }

    fn has_writes(&self) -> bool {
        self.0.has_writes()
    }

    fn nest(&mut self, step: Nesting) -> Result<(), Error> {
        match step {
            Nesting::Begin => self.0.writes.begin_child(),
            end => self.0.writes.end_child(end == Nesting::Commit),
        }
    }

    fn failure(&self) -> Option<Error> {
        self.0.failure.clone()
    }
}

/// The store as a coordinator sees it.
#[derive(Clone)]
pub(crate) struct Attached {
    pub(crate) instance: Arc<Instance>,
    pub(crate) branches: Arc<Branches>,
}

impl Attached {
    fn take(&self, id: TransactionId) -> Result<Transaction, Error> {
        let sealed = self.branches.sealed.lock().remove(&id);
        sealed.flatten().ok_or_else(|| Error::Invalid(format!("the replicated store has no work of {id}")))
    }

    /// Notes that a branch has left nothing in the store, so that the abort that follows need not go through
    /// the log.
    fn refuse(&self, id: TransactionId, error: Error) -> Fault {
        self.branches.sealed.lock().insert(id, None);
        error.into()
    }

    async fn decide(&self, id: TransactionId, commit: bool) -> Result<Verdict, Error> {
        self.instance.submit(Command::Decide { id, commit, note: None }).await
    }
}

impl Participant for Attached {
    fn name(&self) -> &str {
        NAME
    }

    async fn prepare(&self, id: TransactionId) -> Result<Vote, Fault> {
        let mut txn = self.take(id)?;
        let footprint = txn.seal().map_err(|error| self.refuse(id, error))?;
        if footprint.writes.is_empty() {
            // A branch that only reads is asked after all writers have prepared. If what it read is unchanged
            // now, this moment is the transaction's place in the serial order, and nothing need be held.
            let checked = self.instance.check_reads(footprint).await;
            return checked.map(|()| Vote::ReadOnly).map_err(|error| self.refuse(id, error));
        }
        match self.instance.submit(Command::Prepare(txn.attempt, footprint)).await? {
            Verdict::Prepared => Ok(Vote::Prepared),
            verdict => Err(self.refuse(id, verdict.into_outcome(id).err().unwrap_or(Error::TimedOut))),
        }
    }

    async fn commit(&self, id: TransactionId) -> Result<(), Fault> {
        if self.instance.look_up(id, false).await?.verdict != Some(Verdict::Done) {
            self.decide(id, true).await?;
        }
        Ok(())
    }

    async fn abort(&self, id: TransactionId) -> Result<(), Fault> {
        let unsent = self.branches.sealed.lock().remove(&id);
        if unsent.is_none() {
            self.decide(id, false).await?;
        }
        Ok(())
    }

    /// The list comes from this node's copy, and may be old. That is safe, since whoever resolves a transaction
    /// on it first asks the log for the decision. A node with no copy leaves that to those that have one.
    async fn prepared(&self) -> Result<Vec<TransactionId>, Fault> {
        if self.instance.copy().is_none() || !self.instance.status()?.founded {
            return Ok(Vec::new());
        }
        Ok(self.instance.stale().await?.prepared.keys().copied().collect())
    }

    fn commits_alone(&self) -> bool {
        true
    }

    async fn commit_alone(&self, id: TransactionId) -> Result<(), Fault> {
        self.take(id)?.commit_async().await.map_err(|error| match error {
            Error::Unknown { .. } => error.into(),
            error => self.refuse(id, error),
        })
    }

    async fn recall(&self, id: TransactionId) -> Result<Outcome, Fault> {
        Ok(match self.instance.submit(Command::Recall(id)).await? {
            Verdict::Done => Outcome::Committed,
            Verdict::Aborted(_) | Verdict::Recalled | Verdict::Prepared => Outcome::Aborted,
            _ => Outcome::Unknown,
        })
    }
}

impl DecisionLog for Attached {
    async fn enrol(&self, coordinator: Member) -> Result<(), Fault> {
        self.instance.submit(Command::Enrol(coordinator)).await?;
        Ok(())
    }

    async fn commit(&self, id: TransactionId, note: &[u8]) -> Result<Outcome, Fault> {
        let note = Some(note.into());
        let first = self.branches.proposed.lock().insert(id);
        let verdict = self.instance.submit(Command::Decide { id, commit: true, note }).await?;
        self.branches.proposed.lock().remove(&id);
        Ok(match verdict {
            Verdict::Done => Outcome::Committed,
            // It is too old to be remembered, and an earlier proposal may have committed it.
            Verdict::Aborted(Some(_)) if !first => Outcome::Unknown,
            // A client that the store has retired must learn which ids it still takes.
            Verdict::Aborted(Some(too_old)) if id.origin.id.is_client() => {
                return Err(Error::from(too_old).into());
            }
            Verdict::Aborted(_) => Outcome::Aborted,
            _ => Outcome::Unknown,
        })
    }

    /// A commit is remembered until every participant has it. So if one that is in doubt asks about a
    /// transaction that is too old to be remembered, that transaction has aborted.
    ///
    /// The store may have forgotten that it enrolled a client. But a client has no other log, so any transaction
    /// of one that is known to be this cluster's is decided here.
    async fn abort(&self, id: TransactionId, is_ours: bool) -> Result<Outcome, Fault> {
        let standing = self.instance.look_up(id, true).await?;
        if !(standing.is_enrolled || (is_ours && id.origin.id.is_client())) {
            return Ok(Outcome::Unknown);
        }
        Ok(Some(self.decide(id, false).await? == Verdict::Done).into())
    }

    async fn look_up(&self, id: TransactionId) -> Result<Outcome, Fault> {
        Ok(match self.instance.look_up(id, true).await?.verdict {
            Some(Verdict::Done) => Outcome::Committed,
            Some(Verdict::Aborted(_)) => Outcome::Aborted,
            _ => Outcome::Unknown,
        })
    }

    async fn finish(&self, id: TransactionId) -> Result<(), Fault> {
        drop(self.instance.submit(Command::Finish(id)));
        Ok(())
    }
}
