//! One node's copy of the store, and running transactions on it.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use entente_core::wait::block_on;
use entente_core::{Member, NodeId, Storage};
use entente_txn::{Attempt, Error, KeyRange, Operations, TransactionId};
use parking_lot::Mutex;

use crate::commit::Branches;
use crate::desk::{Pending, Port};
use crate::protocol::{Answer, Ask};
use crate::state::{Command, Data, Roster, Verdict};
use crate::transaction::Mode;
use crate::{Backup, Builder, Status, Transaction, Watch};

/// One node's copy of a replicated store. Clones are cheap and share it.
///
/// Any node takes any call. One that finds no majority in [time](Builder::timeout) fails with
/// [`Error::Unavailable`] and has done nothing, or with [`Error::Unknown`] if it may yet commit.
/// The replica stops when it is [closed](Self::close), or its last clone and transaction are dropped.
#[derive(Clone)]
pub struct Replica(Arc<Shared>);

struct Shared {
    me: Member,
    transactions: AtomicU64,
    port: Box<dyn Port>,
    branches: Branches,
    /// Kept open, and so locked, until the replica stops.
    storage: Mutex<Option<Box<dyn Storage>>>,
}

pub(crate) async fn answer(pending: Pending) -> Result<Answer, Error> {
    pending.await.unwrap_or(Err(Error::Closed))
}

impl Answer {
    pub(crate) fn into_data(self) -> Data {
        let Self::Data(data) = self else { unreachable!("a read is answered with data") };
        data
    }
}

impl Replica {
    /// Starts to describe a replica.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(me: Member, port: Box<dyn Port>, storage: Option<Box<dyn Storage>>) -> Self {
        Self(Arc::new(Shared {
            me,
            transactions: AtomicU64::new(1),
            port,
            branches: Branches::default(),
            storage: Mutex::new(storage),
        }))
    }

    pub(crate) fn branches(&self) -> &Branches {
        &self.0.branches
    }

    pub(crate) fn ask(&self, ask: Ask) -> Pending {
        self.0.port.ask(ask)
    }

    /// The data, with every commit that has been acknowledged anywhere.
    pub(crate) async fn fresh(&self) -> Result<Data, Error> {
        answer(self.ask(Ask::Fresh)).await.map(Answer::into_data)
    }

    /// Sends a command through the log, whether or not the future is polled.
    pub(crate) fn submit(&self, command: Command) -> impl Future<Output = Result<Verdict, Error>> + use<> {
        let pending = self.ask(Ask::Submit(command));
        async {
            let Answer::Verdict(verdict) = answer(pending).await? else {
                unreachable!("a command gets a verdict")
            };
            Ok(verdict)
        }
    }

    fn begin_after(&self, last: Option<Attempt>, mode: Mode) -> Transaction {
        let id =
            TransactionId { time: self.0.transactions.fetch_add(1, Ordering::Relaxed), origin: self.0.me };
        Transaction::new(self.clone(), last.map_or(Attempt::new(id), |last| last.again(id)), mode)
    }

    /// Leaves out ids that can't commit, because somebody once asked about a later one.
    pub(crate) fn skip_past(&self, time: u64) {
        self.0.transactions.fetch_max(time.saturating_add(1), Ordering::Relaxed);
    }

    /// Begins a transaction. If it meets a conflict, retrying is up to you; see [`transact`](Self::transact).
    pub fn begin(&self) -> Transaction {
        self.begin_after(None, Mode::ReadWrite)
    }

    /// Begins a transaction that refuses to write. It sees every commit that was acknowledged, on any
    /// node, before its first read.
    pub fn begin_read_only(&self) -> Transaction {
        self.begin_after(None, Mode::ReadOnly)
    }

    /// Begins a read-only transaction on this node's copy as it is, which needs no other node. It sees
    /// one revision, which may be an old one, and older after a restart than it was before.
    pub fn begin_stale(&self) -> Transaction {
        self.begin_after(None, Mode::Stale)
    }

    /// Runs `body` in a transaction and commits it. After a conflict it pauses and runs `body` again,
    /// at the same age, so that a long transaction finishes among short ones.
    ///
    /// If `body` returns an error of its own, the transaction aborts and the error is returned.
    pub fn transact<T, E: From<Error>>(
        &self,
        body: impl FnMut(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let body = RefCell::new(body);
        block_on(self.retry(Mode::ReadWrite, async |txn| body.borrow_mut()(txn)))
    }

    /// [`transact`](Self::transact) with a [read-only](Self::begin_read_only) transaction.
    pub fn read<T, E: From<Error>>(
        &self,
        body: impl FnMut(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let body = RefCell::new(body);
        block_on(self.retry(Mode::ReadOnly, async |txn| body.borrow_mut()(txn)))
    }

    /// [`transact`](Self::transact) as a future. Dropping it aborts, unless the commit has begun.
    ///
    /// Each try runs a clone of `body`, so it may borrow, but not mutably. That lets the future be `Send`.
    pub async fn transact_async<T, E: From<Error>>(
        &self,
        body: impl AsyncFnOnce(&mut Transaction) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        self.retry(Mode::ReadWrite, body).await
    }

    /// [`read`](Self::read) as a future, like [`transact_async`](Self::transact_async).
    pub async fn read_async<T, E: From<Error>>(
        &self,
        body: impl AsyncFnOnce(&mut Transaction) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        self.retry(Mode::ReadOnly, body).await
    }

    async fn retry<T, E: From<Error>>(
        &self,
        mode: Mode,
        body: impl AsyncFnOnce(&mut Transaction) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        let mut txn = self.begin_after(None, mode);
        loop {
            let attempt = txn.attempt;
            match body.clone()(&mut txn).await {
                Ok(value) => match txn.commit_async().await {
                    Err(Error::Conflict(_)) => {}
                    committed => return Ok(committed.map(|()| value)?),
                },
                // The user's type hides what the error was, so the transaction is asked.
                Err(_) if txn.failure.as_ref().is_some_and(Error::is_conflict) => {}
                Err(error) => return Err(error),
            }
            txn = self.retry_of(attempt, mode).await?;
        }
    }

    /// The first retries come at once. Later ones pause for up to a bound that doubles to about 16 ms.
    async fn retry_of(&self, attempt: Attempt, mode: Mode) -> Result<Transaction, Error> {
        if attempt.retries >= 2 {
            let random =
                (attempt.id.time ^ self.0.me.incarnation.0).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32;
            answer(self.ask(Ask::Pause(Duration::from_micros(random % (128 << attempt.retries.min(7))))))
                .await?;
        }
        Ok(self.begin_after(Some(attempt), mode))
    }

    /// Sets a key to `new` if it is now `expected`, and says whether it was. `None` is an absent key.
    ///
    /// It works on bytes. For the rows of a [`Table`](entente_txn::Table) use [`table`](Self::table).
    pub fn compare_and_set(
        &self,
        table: &str,
        key: impl AsRef<[u8]>,
        expected: Option<&[u8]>,
        new: Option<&[u8]>,
    ) -> Result<bool, Error> {
        block_on(self.compare_and_set_async(table, key, expected, new))
    }

    /// [`compare_and_set`](Self::compare_and_set) as a future.
    pub async fn compare_and_set_async(
        &self,
        table: &str,
        key: impl AsRef<[u8]>,
        expected: Option<&[u8]>,
        new: Option<&[u8]>,
    ) -> Result<bool, Error> {
        let (key, mut txn) = (key.as_ref(), self.begin());
        loop {
            if txn.get_async(table, key).await?.as_deref() != expected {
                return Ok(false);
            }
            std::future::poll_fn(|cx| txn.poll_write(cx, table, key, new)).await?;
            let attempt = txn.attempt;
            match txn.commit_async().await {
                Err(Error::Conflict(_)) => txn = self.retry_of(attempt, Mode::ReadWrite).await?,
                committed => return committed.map(|()| true),
            }
        }
    }

    /// Whether a transaction that wrote has committed, for one whose commit gave [`Error::Unknown`].
    /// Any node can be asked, for ten minutes; after that it may be [`Error::Unknown`] for good.
    ///
    /// The answer is final: a transaction that hasn't committed yet is aborted by the asking.
    pub fn has_committed(&self, id: TransactionId) -> Result<bool, Error> {
        block_on(self.has_committed_async(id))
    }

    /// [`has_committed`](Self::has_committed) as a future.
    pub async fn has_committed_async(&self, id: TransactionId) -> Result<bool, Error> {
        self.submit(Command::Recall(id)).await?.into_outcome(id).map(|()| true).or_else(|error| match error {
            Error::Conflict(_) => Ok(false),
            error => Err(error),
        })
    }

    /// Follows the changes to a range of keys that come after a [revision](Transaction::revision).
    /// The range's limit, if it has one, is ignored.
    ///
    /// It works on bytes. For the rows of a [`Table`](entente_txn::Table) use [`table`](Self::table).
    ///
    /// If the store no longer has those changes, or has never had that revision, the watch fails with
    /// [`Compacted`](crate::WatchError::Compacted).
    pub fn watch(&self, table: &str, range: impl Into<KeyRange>, after: u64) -> Result<Watch, Error> {
        Ok(Watch::new(self.clone(), range.into().span(table)?, after))
    }

    /// Takes a backup with every commit that has been acknowledged. Others go on committing meanwhile.
    pub fn backup(&self) -> Result<Backup, Error> {
        block_on(self.backup_async())
    }

    /// [`backup`](Self::backup) as a future.
    pub async fn backup_async(&self) -> Result<Backup, Error> {
        self.fresh().await.map(Backup::of)
    }

    /// What this replica knows of its group. It doesn't wait.
    pub fn status(&self) -> Result<Status, Error> {
        let Answer::Status(status) = block_on(answer(self.ask(Ask::Status)))? else {
            unreachable!("it was asked")
        };
        Ok(status)
    }

    /// Has the voters become `voters`, unless a later version is known, whether or not the future is
    /// polled. The change goes on after a timeout.
    #[doc(hidden)]
    pub fn follow(
        &self,
        version: u64,
        voters: BTreeSet<NodeId>,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let pending = self.ask(Ask::Follow(Roster { version, voters }));
        async { answer(pending).await.map(drop) }
    }

    /// Waits until this node has a copy, and gives the minutes by which a restore moved the revisions on.
    #[doc(hidden)]
    pub fn restored_minutes(&self) -> impl Future<Output = Result<u64, Error>> + Send + use<> {
        let pending = self.ask(Ask::Founded);
        async { Ok(answer(pending).await?.into_data().origin.map_or(0, |origin| origin.minutes)) }
    }

    /// Waits until a node is a voter or a learner.
    #[doc(hidden)]
    pub async fn until_member(&self, node: NodeId) -> Result<(), Error> {
        answer(self.ask(Ask::Member(node))).await.map(drop)
    }

    /// Stops serving, and gives every caller the reason.
    #[doc(hidden)]
    pub fn retire(&self, reason: String) {
        drop(self.ask(Ask::Retire(reason)));
    }

    /// Hands over the lead if this node has it, stops, and lets go of the transport and the storage.
    /// Every later call, on any clone, fails with [`Error::Closed`].
    pub fn close(&self) {
        // If no successor steps up, the others hold an election.
        drop(self.ask(Ask::Resign).wait());
        self.crash();
    }

    /// Stops without a word to the others.
    #[doc(hidden)]
    pub fn crash(&self) {
        self.0.port.stop();
        self.0.branches.clear();
        let _closed_once_unlocked = self.0.storage.lock().take();
    }
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Replica").field(&self.0.me.id.0).finish()
    }
}
