//! The handle through which transactions are begun, asked about and resolved.

use std::fmt;
use std::sync::Arc;

use entente_core::NodeId;
use entente_core::wait::block_on;

use super::deadlocks::OwnerHandle;
use super::heuristic::HeuristicOutcome;
use super::message::Finding;
use super::outcome::{Doubt, InDoubt, Outcome};
use super::protocol::{Request, TwoPhase};
use super::service::Service;
use super::transaction::Transaction;
use crate::kv::enclosing::enclosing_closures;
use crate::store::branches::StoreSteps;
use crate::{Attempt, Error, Store, TransactionId};

/// One node's end of two-phase commit. Clones are the same coordinator, which closes when the last of them
/// and of its transactions is dropped.
///
/// ```
/// use entente_io::{LocalNetwork, MemoryStorage, SystemClock};
/// use entente_txn::commit::Coordinator;
/// use entente_txn::{Error, Operations};
///
/// let network = LocalNetwork::new([1, 2]);
/// let start = |id| Coordinator::builder().start(id, network.transport(id), SystemClock, MemoryStorage::new());
/// let (one, two) = (start(1)?, start(2)?);
/// one.transact(|txn| {
///     txn.on(1).put("accounts", "ann", "90")?;
///     txn.on(2).put("accounts", "bob", "110")
/// })?;
/// assert_eq!(two.transact(|txn| txn.on(1).get("accounts", "ann"))?, Some(b"90".to_vec()));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Coordinator(pub(super) Arc<Service>);

impl Coordinator {
    /// Its node's id.
    pub fn id(&self) -> NodeId {
        self.0.me.id
    }

    /// This node's store. Transactions on it alone are quickest there, and are serializable with the rest.
    pub fn store(&self) -> &Store {
        &self.0.store
    }

    /// Begins a transaction. If it meets a conflict, retrying is up to you; see [`transact`](Self::transact).
    pub fn begin(&self) -> Transaction {
        self.attempts(None)(None).by_hand()
    }

    /// What begins each attempt of a new transaction, given the last.
    pub(super) fn attempts(&self, owner: Option<OwnerHandle>) -> impl Fn(Option<Attempt>) -> Transaction {
        let Service { me, store, runner, bridge, ages, runtime, .. } = &*self.0;
        let wall_age = ages.next(runtime);
        move |last| {
            let id = TransactionId { origin: *me, ..store.attempt(last).id };
            let attempt = last.map_or(Attempt::new(id), |last| last.again(id));
            let holds_up_caller = owner.is_some() || store.retries().may_be_futile(last);
            runner.turn(|turn| {
                turn.expect_more();
                turn.request(Request::Begin(attempt, holds_up_caller));
            });
            let owner = owner.as_ref().map(|owner| bridge.callers.own(me.id, id, owner));
            Transaction::new(self.0.clone(), attempt, wall_age, owner)
        }
    }

    /// The owner of a transaction whose closure is running. It waits for whatever that closure waits for.
    fn enclosing_owner(&self) -> Option<OwnerHandle> {
        let mut enclosing = enclosing_closures(TransactionId::ZERO).into_iter();
        enclosing.find_map(|outer| Some(self.0.bridge.callers.owner_of(outer)?.0))
    }

    /// Runs `body` in a transaction and commits it. After a conflict, such as a deadlock among keys, it pauses and runs `body`
    /// again, at the same age. It repeats nothing else, and so never what may have committed.
    ///
    /// If `body` returns an error, the transaction aborts and the error is returned. Under
    /// optimistic control, reads at different nodes are known to agree only once they have committed.
    pub fn transact<T>(&self, body: impl FnMut(&mut Transaction) -> Result<T, Error>) -> Result<T, Error> {
        self.try_transact(body)
    }

    /// [`transact`](Self::transact) for a `body` with an error type of your own.
    pub fn try_transact<T, E: From<Error>>(
        &self,
        body: impl FnMut(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        self.0.store.retries().run_blocking(self.attempts(self.enclosing_owner()), body)
    }

    /// [`transact`](Self::transact) as a future. Dropping it aborts, unless the commit has begun.
    ///
    /// Each try runs a clone of `body`, so it may borrow, but not mutably. That lets the future be `Send`.
    pub async fn transact_async<T>(
        &self,
        body: impl AsyncFnOnce(&mut Transaction) -> Result<T, Error> + Clone,
    ) -> Result<T, Error> {
        self.try_transact_async(body).await
    }

    /// [`try_transact`](Self::try_transact) as a future, like [`transact_async`](Self::transact_async).
    pub async fn try_transact_async<T, E: From<Error>>(
        &self,
        body: impl AsyncFnOnce(&mut Transaction) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        self.0.store.retries().run(self.attempts(self.enclosing_owner()), body).await
    }

    /// Asks how a transaction ended, whichever node began it. It answers within about the [timeout for silent
    /// nodes](super::Builder::patience), and knows for [a stated time](super::Builder::remember_outcomes).
    ///
    /// A commit that wrote nothing isn't synced, so after its coordinator's crash it may count as aborted. For a
    /// transaction with a [heuristic outcome](Self::heuristic_outcomes), the answer is what was decided.
    pub fn outcome(&self, id: TransactionId) -> Outcome {
        block_on(self.outcome_async(id))
    }

    /// [`outcome`](Self::outcome) as a future.
    pub async fn outcome_async(&self, id: TransactionId) -> Outcome {
        let asked = self.0.runner.turn(|turn| {
            turn.is_running().then(|| {
                let (host, after) = turn.host_and_after();
                let finding = host.await_finding(id, after);
                turn.request(Request::Ask(id));
                finding
            })
        });
        let Some(asked) = asked else { return Outcome::Unknown };
        match (asked.await, &self.0.decision_log) {
            (Some(Finding::Is(outcome)), _) if outcome != Outcome::Unknown => outcome,
            (Some(finding), Some(log)) => log.find(id, finding).await,
            _ => Outcome::Unknown,
        }
    }

    /// This cluster's branches that are overdue for a decision: those on this node's store, those at its
    /// outside participants, and those to which it has yet to deliver a commit. They resolve themselves once
    /// a node that knows the outcome is back.
    pub fn in_doubt(&self) -> Vec<InDoubt> {
        self.0.runner.turn(|turn| turn.protocol().two_phase.in_doubt(self.id()).collect())
    }

    /// Decides a transaction that is [in doubt](Self::in_doubt) here, **without knowing its outcome**. If the
    /// coordinator decided otherwise, or another node is given the other answer, half of it takes effect.
    ///
    /// It is for when the coordinator's storage is lost for good, and must be called on each node that lists
    /// the id. For a commit that a site never confirmed, `Committed` gives up on telling that site.
    ///
    /// It blocks until the outcome is in this node's log. From there it is carried out, after a crash too, and
    /// at a database that is down once that is back.
    pub fn force_outcome_dangerously(&self, id: TransactionId, outcome: Outcome) -> Result<(), Error> {
        block_on(self.force_outcome_dangerously_async(id, outcome))
    }

    /// [`force_outcome_dangerously`](Self::force_outcome_dangerously) as a future.
    pub async fn force_outcome_dangerously_async(
        &self,
        id: TransactionId,
        outcome: Outcome,
    ) -> Result<(), Error> {
        self.force(id, outcome, |protocol| {
            let doubts: Vec<_> = protocol.in_doubt(self.id()).filter(|it| it.id == id).map(|it| it.why).collect();
            if doubts.is_empty() && protocol.unclaimed(self.id()).any(|it| it.id == id) {
                Err("it may be another cluster's; if it is sure not to be, call `force_unclaimed_dangerously`")
            } else if doubts.is_empty() {
                Err("it isn't in doubt at this node")
            } else if doubts.contains(&Doubt::Undecided) {
                Err("its coordinator is running, and will decide")
            } else if outcome == Outcome::Aborted && doubts.contains(&Doubt::Unconfirmed) {
                Err("it has committed")
            } else {
                Ok(())
            }
        }).await
    }

    /// The branches that stay prepared at its outside participants, and that it doesn't know to be this
    /// cluster's. Each belongs to another cluster that shares the database, or to a coordinator whose storage
    /// was wiped. They are left alone, and aren't [in doubt](Self::in_doubt) here.
    pub fn unclaimed(&self) -> Vec<InDoubt> {
        self.0.runner.turn(|turn| turn.protocol().two_phase.unclaimed(self.id()).collect())
    }

    /// Like [`force_outcome_dangerously`](Self::force_outcome_dangerously), for a transaction that is
    /// [unclaimed](Self::unclaimed). **First make sure that it is no other cluster's.**
    pub fn force_unclaimed_dangerously(&self, id: TransactionId, outcome: Outcome) -> Result<(), Error> {
        block_on(self.force_unclaimed_dangerously_async(id, outcome))
    }

    /// [`force_unclaimed_dangerously`](Self::force_unclaimed_dangerously) as a future.
    pub async fn force_unclaimed_dangerously_async(
        &self,
        id: TransactionId,
        outcome: Outcome,
    ) -> Result<(), Error> {
        self.force(id, outcome, |protocol| {
            let listed = protocol.unclaimed(self.id()).any(|it| it.id == id);
            listed.then_some(()).ok_or("it isn't listed as unclaimed at this node")
        })
        .await
    }

    async fn force(
        &self,
        id: TransactionId,
        outcome: Outcome,
        check: impl FnOnce(&TwoPhase) -> Result<(), &'static str>,
    ) -> Result<(), Error> {
        self.record(Request::Force(id, outcome == Outcome::Committed), |protocol| {
            let checked = match outcome {
                Outcome::Unknown => Err("it must be either committed or aborted"),
                _ => check(protocol),
            };
            checked.map_err(|why| format!("transaction {id} can't be forced: {why}"))
        })
        .await?;
        tracing::warn!(%id, ?outcome, "a transaction in doubt was decided by force");
        Ok(())
    }

    /// The transactions that this node has found to be half done, oldest first. Each stays listed, across
    /// restarts too, until it is [forgotten](Self::forget_heuristic_outcome).
    pub fn heuristic_outcomes(&self) -> Vec<HeuristicOutcome> {
        self.0.runner.turn(|turn| turn.protocol().two_phase.heuristic_outcomes().to_vec())
    }

    /// Takes a transaction off the list of [heuristic outcomes](Self::heuristic_outcomes), once you have
    /// repaired its data. Call it on each node that lists the id. It blocks until that is durable.
    pub fn forget_heuristic_outcome(&self, id: TransactionId) -> Result<(), Error> {
        block_on(self.forget_heuristic_outcome_async(id))
    }

    /// [`forget_heuristic_outcome`](Self::forget_heuristic_outcome) as a future.
    pub async fn forget_heuristic_outcome_async(&self, id: TransactionId) -> Result<(), Error> {
        self.record(Request::Repaired(id), |protocol| {
            let listed = protocol.heuristic_outcomes().iter().any(|it| it.id == id);
            listed
                .then_some(())
                .ok_or_else(|| format!("transaction {id} has no heuristic outcome at this node"))
        })
        .await?;
        tracing::info!(%id, "a heuristic outcome was forgotten");
        Ok(())
    }

    /// Makes an operator's request unless `check` objects, and waits until it is in the log.
    async fn record(
        &self,
        request: Request,
        check: impl FnOnce(&TwoPhase) -> Result<(), String>,
    ) -> Result<(), Error> {
        let synced = self.0.runner.turn(|turn| {
            turn.host().stopped.clone().map_or(Ok(()), Err)?;
            check(&turn.protocol().two_phase).map_err(Error::Invalid)?;
            let (host, after) = turn.host_and_after();
            let synced = host.await_synced(after);
            turn.request(request);
            Ok::<_, Error>(synced)
        });
        synced.map_err(|error| self.0.store.explain(error))?.await.ok_or_else(|| self.0.why_stopped())
    }

    /// Aborts open transactions, briefly waits for those that are committing, and lets go of the storage.
    /// Whatever is left in doubt is resolved after the next start.
    pub fn close(&self) {
        self.0.close_from_this_thread();
    }
}

impl fmt::Debug for Coordinator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Coordinator").field(&self.id().0).finish()
    }
}
