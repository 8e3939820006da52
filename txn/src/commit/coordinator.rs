//! The handle through which transactions are begun, asked about and resolved.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use entente_core::wait::{Answer, block_for, block_on, oneshot};
use entente_core::{Member, NodeId, Runner};

use super::deadlocks::Transactions;
use super::desk::Desk;
use super::errands::Errands;
use super::message::{Finding, Reply};
use super::protocol::{Decision, Request, TwoPhase};
use super::{Builder, Doubt, HeuristicOutcome, InDoubt, Outcome, Transaction};
use crate::log::Driver;
use crate::store::back_off;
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
pub struct Coordinator(Arc<Inner>);

struct Inner {
    me: Member,
    runner: Runner<Transactions, Desk>,
    store: Store,
    errands: Arc<Errands>,
    patience: Duration,
}

impl Coordinator {
    /// Starts to describe a coordinator.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(super) fn new(
        runner: Runner<Transactions, Desk>,
        store: Store,
        errands: Arc<Errands>,
        patience: Duration,
    ) -> Self {
        let (me, time) = runner.turn(|turn| (turn.driver().me(), turn.driver().protocol().two_phase.time()));
        store.observe(time);
        Self(Arc::new(Inner { me, runner, store, errands, patience }))
    }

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
        self.begin_after(None)
    }

    fn begin_after(&self, last: Option<Attempt>) -> Transaction {
        let id = TransactionId { origin: self.0.me, ..self.0.store.attempt(last).id };
        let attempt = last.map_or(Attempt::new(id), |last| last.again(id));
        self.0.runner.request(Request::Begin(attempt));
        Transaction::new(self.clone(), attempt, self.0.store.settings().timeout)
    }

    /// Runs `body` in a transaction and commits it. After a conflict or a deadlock it pauses and runs `body`
    /// again, at the same age. It repeats nothing else, and so never what may have committed.
    ///
    /// If `body` returns an error of its own, the transaction aborts and the error is returned. Under
    /// optimistic control, reads at different nodes are known to agree only once they have committed.
    pub fn transact<T, E: From<Error>>(
        &self,
        body: impl FnMut(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let body = RefCell::new(body);
        block_on(self.retry(Driver::Caller, async |txn| body.borrow_mut()(txn)))
    }

    /// [`transact`](Self::transact) as a future. Dropping it aborts, unless the commit has begun.
    ///
    /// Each try runs a clone of `body`, so it may borrow, but not mutably. That lets the future be `Send`.
    pub async fn transact_async<T, E: From<Error>>(
        &self,
        body: impl AsyncFnOnce(&mut Transaction) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        self.retry(Driver::Other, body).await
    }

    async fn retry<T, E: From<Error>>(
        &self,
        driver: Driver,
        body: impl AsyncFnOnce(&mut Transaction) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        let mut last = None;
        loop {
            let mut txn = self.begin_after(last);
            let attempt = *last.insert(txn.attempt);
            let may_retry = self.0.store.settings().retry_limit.is_none_or(|limit| attempt.retries < limit);
            match body.clone()(&mut txn).await {
                Ok(value) => match txn.commit_async().await {
                    Err(Error::Conflict(_)) if may_retry => {}
                    committed => return Ok(committed.map(|()| value)?),
                },
                // The user's type hides what the error was, so the transaction is asked.
                Err(_) if may_retry && txn.failure().is_some_and(|error| error.is_conflict()) => drop(txn),
                Err(error) => return Err(error),
            }
            back_off(attempt, driver).await;
        }
    }

    /// Asks how a transaction ended, whichever node began it. It answers within about the
    /// [patience](Builder::patience), and knows for [a stated time](Builder::remember_outcomes).
    ///
    /// A commit that wrote nothing isn't synced, so after its coordinator's crash it may count as aborted. For a
    /// transaction with a [heuristic outcome](Self::heuristic_outcomes), the answer is what was decided.
    pub fn outcome(&self, id: TransactionId) -> Outcome {
        block_on(self.outcome_async(id))
    }

    /// [`outcome`](Self::outcome) as a future.
    pub async fn outcome_async(&self, id: TransactionId) -> Outcome {
        let (reply, answer) = oneshot();
        self.0.runner.turn(|turn| {
            if turn.is_running() {
                turn.host().askers.entry(id).or_default().push(reply);
                turn.request(Request::Ask(id));
            }
        });
        match answer.await {
            None => Outcome::Unknown,
            Some(Finding::Is(outcome)) if outcome != Outcome::Unknown => outcome,
            Some(finding) => self.0.errands.clone().find(id, finding).await.unwrap_or(Outcome::Unknown),
        }
    }

    /// This cluster's branches that are overdue for a decision: on this node's store, at its outside
    /// participants, and wherever it has a commit to deliver. They resolve themselves once whoever knows is back.
    pub fn in_doubt(&self) -> Vec<InDoubt> {
        self.0.runner.turn(|turn| turn.driver().protocol().two_phase.in_doubt(self.id()).collect())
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
        })
    }

    /// The branches that linger at its outside participants, and that it doesn't know to be this cluster's. Each
    /// belongs to another cluster that shares the database, or to a coordinator whose storage was wiped. They
    /// are left alone, and aren't [in doubt](Self::in_doubt) here.
    pub fn unclaimed(&self) -> Vec<InDoubt> {
        self.0.runner.turn(|turn| turn.driver().protocol().two_phase.unclaimed(self.id()).collect())
    }

    /// Like [`force_outcome_dangerously`](Self::force_outcome_dangerously), for a transaction that is
    /// [unclaimed](Self::unclaimed). **First make sure that it is no other cluster's.**
    pub fn force_unclaimed_dangerously(&self, id: TransactionId, outcome: Outcome) -> Result<(), Error> {
        self.force(id, outcome, |protocol| {
            let listed = protocol.unclaimed(self.id()).any(|it| it.id == id);
            listed.then_some(()).ok_or("it isn't listed as unclaimed at this node")
        })
    }

    fn force(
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
        })?;
        tracing::warn!(%id, ?outcome, "a transaction in doubt was decided by force");
        Ok(())
    }

    /// The transactions that this node has found to be half done, oldest first. Each stays listed, across
    /// restarts too, until it is [forgotten](Self::forget_heuristic_outcome).
    pub fn heuristic_outcomes(&self) -> Vec<HeuristicOutcome> {
        self.0.runner.turn(|turn| turn.driver().protocol().two_phase.heuristic_outcomes().to_vec())
    }

    /// Takes a transaction off the list of [heuristic outcomes](Self::heuristic_outcomes), once you have
    /// repaired its data. Call it on each node that lists the id. It blocks until that is durable.
    pub fn forget_heuristic_outcome(&self, id: TransactionId) -> Result<(), Error> {
        self.record(Request::Repaired(id), |protocol| {
            let listed = protocol.heuristic_outcomes().iter().any(|it| it.id == id);
            listed
                .then_some(())
                .ok_or_else(|| format!("transaction {id} has no heuristic outcome at this node"))
        })?;
        tracing::info!(%id, "a heuristic outcome was forgotten");
        Ok(())
    }

    /// Makes an operator's request unless `check` objects, and waits until it is in the log.
    fn record(
        &self,
        request: Request,
        check: impl FnOnce(&TwoPhase) -> Result<(), String>,
    ) -> Result<(), Error> {
        let (reply, synced) = oneshot();
        self.0.runner.turn(|turn| {
            turn.host().stopped.clone().map_or(Ok(()), Err)?;
            check(&turn.driver().protocol().two_phase).map_err(Error::Invalid)?;
            turn.host().operators.push_back(reply);
            turn.request(request);
            Ok::<_, Error>(())
        })?;
        synced.wait().ok_or_else(|| self.stopped())
    }

    /// For a [`DecisionLog`](super::DecisionLog): delivers a commit that stands in it, in its coordinator's
    /// stead, and then tells it that the transaction is finished.
    #[doc(hidden)]
    pub fn adopt(&self, id: TransactionId, note: &[u8]) {
        if let Some(decision) = Decision::from_note(note) {
            self.0.runner.request(Request::Adopt(id, decision));
        }
    }

    /// Takes note of nodes that have left the cluster for good, and so may never confirm a commit.
    #[doc(hidden)]
    pub fn write_off(&self, nodes: impl IntoIterator<Item = NodeId>) {
        self.0.runner.request(Request::Removed(nodes.into_iter().collect()));
    }

    /// Aborts open transactions, briefly waits for those that are committing, and lets go of the storage.
    /// Whatever is left in doubt is resolved after the next start.
    pub fn close(&self) {
        self.0.close();
    }

    /// Stops without a word to anyone, for `LocalCluster`.
    #[doc(hidden)]
    pub fn crash(&self) {
        self.0.stop();
    }

    /// Makes a request whose answer the transaction's caller waits for. If it fails, nothing was done.
    pub(super) fn ask(&self, id: TransactionId, request: Request) -> Result<Answer<(Reply, u64)>, Error> {
        let (reply, answer) = oneshot();
        self.0.runner.turn(|turn| {
            let (desk, after) = turn.host_and_after();
            desk.stopped.clone().map_or(Ok(()), Err)?;
            if let Some(earlier) = desk.callers.insert(id, reply) {
                after.discard(earlier);
            }
            turn.request(request);
            Ok(answer)
        })
    }

    pub(super) fn give_up(&self, id: TransactionId) {
        let _dropped_once_unlocked = self.0.runner.turn(|turn| {
            turn.request(Request::Abort(id));
            turn.host().callers.remove(&id)
        });
    }

    /// Why an answer never came.
    pub(super) fn stopped(&self) -> Error {
        self.0.runner.turn(|turn| turn.host().stopped.clone()).unwrap_or(Error::Closed)
    }

    pub(super) fn errands(&self) -> &Arc<Errands> {
        &self.0.errands
    }
}

impl Inner {
    fn close(&self) {
        let (reply, left) = oneshot();
        self.runner.turn(|turn| {
            if turn.is_running() {
                turn.host().leavers.push(reply);
                turn.request(Request::Leave);
            }
        });
        block_for(left, self.patience.min(Duration::from_secs(2)));
        self.stop();
    }

    fn stop(&self) {
        self.runner.stop();
        self.errands.pool.close();
        // A failure has been traced, and has been told to any commit that it concerns.
        let _ = self.store.close();
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Coordinator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Coordinator").field(&self.id().0).finish()
    }
}
