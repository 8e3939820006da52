//! The replicated store in two-phase commit: as a participant, and as the log of decisions.
//!
//! Both are the one ledger, so the entry that decides a transaction also resolves its branch here.

use std::collections::{BTreeMap, BTreeSet};

use entente_core::Member;
use entente_core::wait::block_on;
use entente_txn::commit::{self, Coordinator, DecisionLog, Fault, Nesting, Outcome, Part, Participant};
use entente_txn::{Error, TransactionId, Vote};
use parking_lot::Mutex;

use crate::protocol::Ask;
use crate::replica::answer;
use crate::state::{Command, Data, Verdict};
use crate::transaction::Mode;
use crate::{Replica, Transaction};

/// The store's name among a coordinator's participants.
const NAME: &str = "*";

/// What this node's coordinator has under way.
#[derive(Default)]
pub(crate) struct Branches {
    /// Those that have begun to commit. `None` is one that is known to have left nothing behind.
    sealed: Mutex<BTreeMap<TransactionId, Option<Transaction>>>,
    /// The commits that have been proposed and not answered.
    proposed: Mutex<BTreeSet<TransactionId>>,
}

impl Branches {
    /// They hold the replica that holds them.
    pub(crate) fn clear(&self) {
        let _dropped_once_unlocked = std::mem::take(&mut *self.sealed.lock());
    }
}

struct Branch(Transaction);

impl Part for Branch {
    fn seal(self: Box<Self>) {
        self.0.replica.clone().branches().sealed.lock().insert(self.0.id(), Some(self.0));
    }

    fn has_writes(&self) -> bool {
        !self.0.writes.set.is_empty()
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

impl Replica {
    /// This store's part in a transaction of its node's, beside nodes' own stores and outside databases.
    /// It commits when that transaction does.
    ///
    /// The whole is serializable, unless it also uses nodes' own stores and those use timestamp ordering:
    /// then it is only atomic.
    pub fn on<'a>(&self, txn: &'a mut commit::Transaction) -> Result<&'a mut Transaction, Error> {
        let begin = |attempt| Branch(Transaction::new(self.clone(), attempt, Mode::Part));
        Ok(&mut txn.part(NAME, begin)?.0)
    }

    /// Makes it a participant of a coordinator, and its log of decisions.
    #[doc(hidden)]
    pub fn attach(&self, coordinator: commit::Builder) -> commit::Builder {
        coordinator.participant(Attached(self.clone())).decision_log(Attached(self.clone()))
    }

    /// If this node leads, has `coordinator` deliver the commits that were unfinished at the last call
    /// and still are.
    #[doc(hidden)]
    pub fn adopt(&self, coordinator: &Coordinator, seen: &mut BTreeSet<TransactionId>) -> Result<(), Error> {
        let before = std::mem::take(seen);
        if self.status()?.leader != Some(coordinator.id()) {
            return Ok(());
        }
        for (id, note) in &block_on(self.stale())?.ledger.unfinished {
            seen.insert(*id);
            if before.contains(id) {
                coordinator.adopt(*id, note);
            }
        }
        Ok(())
    }

    async fn stale(&self) -> Result<Data, Error> {
        Ok(answer(self.ask(Ask::Stale)).await?.into_data())
    }
}

pub(crate) struct Attached(pub(crate) Replica);

impl Attached {
    fn take(&self, id: TransactionId) -> Result<Transaction, Error> {
        let sealed = self.0.branches().sealed.lock().remove(&id);
        sealed.flatten().ok_or_else(|| Error::Invalid(format!("the replicated store has no work of {id}")))
    }

    /// Spares the abort that follows a refusal its trip through the log.
    fn refuse(&self, id: TransactionId, error: Error) -> Fault {
        self.0.branches().sealed.lock().insert(id, None);
        error.into()
    }

    async fn decide(&self, id: TransactionId, commit: bool) -> Result<Verdict, Error> {
        self.0.submit(Command::Decide { id, commit, note: None }).await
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
            // The writers have prepared, so this moment will do as the transaction's place in the order.
            let checked =
                self.0.fresh().await.and_then(|data| Ok(data.objection(&footprint).map_or(Ok(()), Err)?));
            return checked.map(|()| Vote::ReadOnly).map_err(|error| self.refuse(id, error));
        }
        match self.0.submit(Command::Prepare(txn.attempt, footprint)).await? {
            Verdict::Prepared => Ok(Vote::Prepared),
            verdict => Err(self.refuse(id, verdict.into_outcome(id).err().unwrap_or(Error::TimedOut))),
        }
    }

    async fn commit(&self, id: TransactionId) -> Result<(), Fault> {
        if self.0.stale().await?.verdict(id) != Some(Verdict::Done) {
            self.decide(id, true).await?;
        }
        Ok(())
    }

    async fn abort(&self, id: TransactionId) -> Result<(), Fault> {
        let unsent = self.0.branches().sealed.lock().remove(&id);
        if unsent.is_none() {
            self.decide(id, false).await?;
        }
        Ok(())
    }

    /// This node's copy will do: whoever acts on the list asks the log first.
    async fn prepared(&self) -> Result<Vec<TransactionId>, Fault> {
        if !self.0.status()?.founded {
            return Ok(Vec::new());
        }
        Ok(self.0.stale().await?.prepared.keys().copied().collect())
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
        Ok(match self.0.submit(Command::Recall(id)).await? {
            Verdict::Done => Outcome::Committed,
            Verdict::Aborted(_) | Verdict::Recalled | Verdict::Prepared => Outcome::Aborted,
            Verdict::Forgotten(_) => Outcome::Unknown,
        })
    }
}

impl DecisionLog for Attached {
    async fn enrol(&self, life: Member) -> Result<(), Fault> {
        self.0.submit(Command::Enrol(life)).await?;
        Ok(())
    }

    async fn commit(&self, id: TransactionId, note: &[u8]) -> Result<Outcome, Fault> {
        let note = Some(note.into());
        let first = self.0.branches().proposed.lock().insert(id);
        let verdict = self.0.submit(Command::Decide { id, commit: true, note }).await?;
        self.0.branches().proposed.lock().remove(&id);
        Ok(match verdict {
            Verdict::Done => Outcome::Committed,
            Verdict::Aborted(Some(_)) if !first => Outcome::Unknown,
            Verdict::Aborted(_) => Outcome::Aborted,
            _ => Outcome::Unknown,
        })
    }

    /// A commit isn't forgotten while any site may be in doubt, so for such a site "forgotten" is an abort.
    async fn abort(&self, id: TransactionId) -> Result<Outcome, Fault> {
        if !self.0.fresh().await?.ledger.is_enrolled(id.origin) {
            return Ok(Outcome::Unknown);
        }
        Ok(Some(self.decide(id, false).await? == Verdict::Done).into())
    }

    async fn look_up(&self, id: TransactionId) -> Result<Outcome, Fault> {
        Ok(match self.0.fresh().await?.verdict(id) {
            Some(Verdict::Done) => Outcome::Committed,
            Some(Verdict::Aborted(_)) => Outcome::Aborted,
            _ => Outcome::Unknown,
        })
    }

    async fn finish(&self, id: TransactionId) -> Result<(), Fault> {
        drop(self.0.submit(Command::Finish(id)));
        Ok(())
    }
}
