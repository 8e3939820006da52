//! One node's copy of the store, and running transactions on it.

use std::fmt;
use std::sync::Arc;

use entente_core::runtime::{Handle, TaskKind, may_block};
use entente_core::wait::block_on;
use entente_core::{Runner, Storage};
use entente_txn::internal::{PollOperations, Retries, span_of};
use entente_txn::{Attempt, Error, KeyRange, Operations, TransactionId, commit};

use crate::backup::Backup;
use crate::host::ReplicaHost;
use crate::instance::Instance;
use crate::participant::Branches;
use crate::protocol::Replication;
use crate::state::Command;
use crate::status::Status;
use crate::transaction::{Mode, Transaction};
use crate::watch::Watch;

/// How often a node with no copy begins a backup again, because the voter that served it was lost.
const BACKUP_RETRIES: u32 = 3;

/// A replicated store, as one node has it: its own copy, or a voter's if it [keeps none](Self::has_copy). Clones
/// are cheap and share it.
///
/// Any node takes any call. One that finds no majority in [time](crate::Builder::timeout) fails with
/// [`Error::Unavailable`] and has done nothing, or with [`Error::Unknown`] if it may yet commit.
/// The replica stops when it is [closed](Self::close), or its last clone and transaction are dropped.
#[derive(Clone)]
pub struct Replica {
    pub(crate) instance: Arc<Instance>,
    pub(crate) branches: Arc<Branches>,
}

impl Replica {
    pub(crate) fn new(
        runner: Runner<Replication, ReplicaHost>,
        runtime: Handle,
        storage: impl Storage,
    ) -> Self {
        Self { instance: Arc::new(Instance::new(runner, runtime, storage)), branches: Arc::default() }
    }

    /// Begins a new transaction, or the attempt that comes after `last`.
    fn begin_after(&self, last: Option<Attempt>, mode: Mode) -> Transaction {
        Transaction::new(self.instance.clone(), self.instance.next_attempt(last), mode)
    }

    pub(crate) fn retries(&self) -> Retries<'_> {
        Retries { runtime: &self.instance.runtime, limit: None }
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
    ///
    /// A node with no copy reads that of any voter that it can reach, and may find an older one the next time.
    pub fn begin_stale(&self) -> Transaction {
        self.begin_after(None, Mode::Stale)
    }

    /// Runs `body` in a transaction and commits it. After a conflict it pauses and runs `body` again,
    /// at the same age, so that a long transaction finishes among short ones.
    ///
    /// If `body` returns an error, the transaction aborts and the error is returned.
    pub fn transact<T>(&self, body: impl FnMut(&mut Transaction) -> Result<T, Error>) -> Result<T, Error> {
        self.try_transact(body)
    }

    /// [`transact`](Self::transact) for a `body` with an error type of your own.
    pub fn try_transact<T, E: From<Error>>(
        &self,
        body: impl FnMut(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        self.retries().run_blocking(|last| self.begin_after(last, Mode::ReadWrite), body)
    }

    /// [`transact`](Self::transact) with a [read-only](Self::begin_read_only) transaction.
    pub fn read<T, E: From<Error>>(
        &self,
        body: impl FnMut(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        self.retries().run_blocking(|last| self.begin_after(last, Mode::ReadOnly), body)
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
        self.retries().run(|last| self.begin_after(last, Mode::ReadWrite), body).await
    }

    /// [`read`](Self::read) as a future, like [`transact_async`](Self::transact_async).
    pub async fn read_async<T, E: From<Error>>(
        &self,
        body: impl AsyncFnOnce(&mut Transaction) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        self.retries().run(|last| self.begin_after(last, Mode::ReadOnly), body).await
    }

    /// This store's part in a transaction of its node's, beside nodes' own stores and outside databases.
    /// It commits when that transaction does.
    ///
    /// The whole is serializable, unless it also uses nodes' own stores and those use timestamp ordering:
    /// then it is only atomic.
    pub fn on<'a>(&self, txn: &'a mut commit::Transaction) -> Result<&'a mut Transaction, Error> {
        self.branches.part_of(txn, &self.instance)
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
        let key = key.as_ref();
        let swap = self.transact_async(async move |txn| {
            if txn.get_async(table, key).await?.as_deref() != expected {
                return Ok(false);
            }
            std::future::poll_fn(|cx| txn.poll_write(cx, table, key, new)).await.map(|()| true)
        });
        swap.await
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
        let verdict = self.instance.submit(Command::Recall(id)).await?;
        verdict.into_outcome(id).map(|()| true).or_else(|error| match error {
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
        Ok(Watch::new(self.instance.clone(), span_of(&range.into(), table)?, after))
    }

    /// Takes a backup with every commit that has been acknowledged. Others go on committing meanwhile.
    /// A client may not take one, unless it is an operator.
    pub fn backup(&self) -> Result<Backup, Error> {
        block_on(self.backup_async())
    }

    /// [`backup`](Self::backup) as a future.
    pub async fn backup_async(&self) -> Result<Backup, Error> {
        self.backup_with_progress(&|_| {}).await
    }

    pub(crate) async fn backup_with_progress(
        &self,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Backup, Error> {
        let Some(remote) = self.instance.remote() else { return self.instance.fresh().await.map(Backup::of) };
        remote.check_right_to_back_up()?;
        let retries = Retries { limit: Some(BACKUP_RETRIES), ..self.retries() };
        let read = async |txn: &mut Transaction| txn.everything(progress).await;
        retries.run(|last| self.begin_after(last, Mode::Backup), read).await.map(Backup::of)
    }

    /// Whether this node keeps a copy. If it doesn't, each call goes through a voter, with the same guarantees.
    pub fn has_copy(&self) -> bool {
        self.instance.copy().is_some()
    }

    /// What this replica knows of its group. It doesn't wait, so a node with no copy says what it last heard, and
    /// asks a voter again for the next time.
    pub fn status(&self) -> Result<Status, Error> {
        self.instance.status()
    }

    /// Hands over the lead if this node has it, stops, and lets go of the transport and the storage.
    /// Every later call, on any clone, fails with [`Error::Closed`].
    pub fn close(&self) {
        if may_block() {
            return block_on(self.close_async());
        }
        // The replica's own tasks may be waiting for this thread, so another task lets go of the storage.
        self.instance.halt();
        let replica = self.clone();
        drop(self.instance.runtime.spawn(TaskKind::Quick, async move { replica.close_async().await }));
    }

    pub(crate) async fn close_async(&self) {
        self.instance.close().await;
        self.branches.clear();
    }
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Replica").field(&self.instance.me.id.0).finish()
    }
}
