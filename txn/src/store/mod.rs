//! The embedded store.
//!
//! | Part | Job |
//! |---|---|
//! | [`Transaction`] | What a user holds: a branch with a timeout |
//! | [`branch`] | One transaction's private writes, and its operations as polls that never block |
//! | [`engine`] | The committed rows, the waits and the order of commits, under one mutex |
//! | [`scheduler`] | Decides who may read or write now, who waits and who aborts |
//! | [`lock`] | The lock table behind two-phase locking |
//! | [`load_control`] | Keeps threads from thrashing on those locks |
//! | [`log`] | Group commit, checkpoints and recovery |

pub(crate) mod branch;
pub(crate) mod branches;
pub(crate) mod builder;
pub(crate) mod constraint;
mod engine;
mod load_control;
pub mod lock;
pub(crate) mod log;
pub(crate) mod scheduler;
mod tables;
mod timeout;
pub(crate) mod transaction;
mod typed;
pub(crate) mod waits;

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use entente_core::internal::sync::Mutex;
use entente_core::runtime::{Failure, Handle, may_block};
use entente_core::wait::{block_on, wake};

use self::branch::Branch;
use self::builder::Settings;
use self::constraint::Constraint;
use self::engine::Engine;
use self::load_control::LoadControl;
use self::log::{Durable, Position, Wal};
use crate::kv::retry::{Caller, Retries};
use crate::{Attempt, Builder, Concurrency, Error, Transaction};

/// Ordered byte keys in named tables, with serializable transactions. Clones share the store.
///
/// All of the data is held in memory. The store closes when its last clone and transaction are dropped.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    engine: Mutex<Engine>,
    wal: Option<Arc<Wal>>,
    settings: Settings,
    load: LoadControl,
    runtime: Handle,
}

impl Store {
    /// Starts to describe a store.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(engine: Engine, wal: Option<Arc<Wal>>, settings: Settings, runtime: Handle) -> Self {
        Self(Arc::new(Inner {
            engine: Mutex::new(engine),
            wal,
            settings,
            load: LoadControl::default(),
            runtime,
        }))
    }

    /// The scheduler in use.
    pub fn concurrency(&self) -> Concurrency {
        self.0.settings.concurrency
    }

    /// The size of the data in bytes, as the [quota](Builder::quota) counts it: for each row its table's name, its
    /// key, its value and [a fixed overhead](crate::limits::ROW_OVERHEAD). That is about the memory that it takes.
    pub fn size(&self) -> u64 {
        self.with(|engine| engine.size())
    }

    /// Begins a transaction. If it meets a conflict, retrying is up to you; see [`transact`](Self::transact).
    pub fn begin(&self) -> Transaction {
        self.begin_after(None, false).by_hand()
    }

    /// Begins a transaction that refuses to write. Under timestamp ordering no conflict aborts it.
    pub fn begin_read_only(&self) -> Transaction {
        self.begin_after(None, true).by_hand()
    }

    fn begin_after(&self, last: Option<Attempt>, read_only: bool) -> Transaction {
        let is_enclosed = self.retries().may_be_futile(last);
        let (attempt, begun) = self.with(|engine| {
            let attempt = engine.stamp(last, false);
            let begun = engine.begin(attempt);
            if let Ok(slot) = begun {
                read_only.then(|| engine.note_read_only(slot));
                is_enclosed.then(|| engine.note_holds_up_caller(slot));
            }
            (attempt, begun)
        });
        let mut branch = Branch::new(self, attempt, begun);
        branch.read_only = read_only;
        Transaction::new(branch, self.0.settings.timeout)
    }

    /// Runs `body` in a transaction and commits it. After a conflict it pauses and runs `body` again,
    /// at the same age, so that a long transaction finishes among short ones.
    ///
    /// If `body` returns an error, the transaction aborts and the error is returned. What
    /// `body` read was a consistent and durable state even then.
    pub fn transact<T>(&self, body: impl FnMut(&mut Transaction) -> Result<T, Error>) -> Result<T, Error> {
        self.try_transact(body)
    }

    /// [`transact`](Self::transact) for a `body` with an error type of your own.
    pub fn try_transact<T, E: From<Error>>(
        &self,
        mut body: impl FnMut(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        // Under the other schedulers a conflict costs no wake-up, or taking turns would not prevent it.
        if self.concurrency() != Concurrency::Locking {
            return self.retries().run_blocking(|last| self.begin_after(last, false), body);
        }
        let admission = Cell::new(None);
        let begin = |last| {
            admission.set(Some(self.0.load.admit(self.runtime())));
            self.begin_after(last, false)
        };
        self.retries().run_blocking(begin, |txn| {
            let (result, waited) = txn.run(&mut body);
            admission.take().into_iter().for_each(|admission| admission.end(self.runtime(), waited));
            result
        })
    }

    /// [`transact`](Self::transact) with a [read-only](Self::begin_read_only) transaction.
    pub fn read<T, E: From<Error>>(
        &self,
        body: impl FnMut(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        self.retries().run_blocking(|last| self.begin_after(last, true), body)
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
        self.retries().run(|last| self.begin_after(last, false), body).await
    }

    /// [`read`](Self::read) as a future, like [`transact_async`](Self::transact_async).
    pub async fn read_async<T, E: From<Error>>(
        &self,
        body: impl AsyncFnOnce(&mut Transaction) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        self.retries().run(|last| self.begin_after(last, true), body).await
    }

    pub(crate) fn retries(&self) -> Retries<'_> {
        Retries { runtime: &self.0.runtime, limit: self.0.settings.retry_limit }
    }

    /// Writes a checkpoint now, and trims the log. Others go on committing meanwhile.
    ///
    /// Checkpoints happen by themselves; this one only makes the next start quicker.
    pub fn checkpoint(&self) -> Result<(), Error> {
        let goal = self.with(Engine::begin_checkpoint);
        loop {
            self.check()?;
            let (ended, position) = self.with(|engine| (engine.step_checkpoint(), engine.log_end()));
            self.durable(position).wait()?;
            if ended >= goal {
                return Ok(());
            }
        }
    }

    /// Aborts every open transaction, syncs the log and lets go of the storage. Prepared branches come
    /// back when it is opened again. Every later call, on any clone, fails with [`Error::Closed`].
    pub fn close(&self) -> Result<(), Error> {
        self.with(Engine::close);
        self.0.close_log()
    }

    /// Like [`close`](Self::close), but leaves the writing to the log's task and doesn't wait for it.
    pub(crate) fn begin_close(&self) {
        self.with(Engine::close);
        self.wal().inspect(|wal| wal.begin_close());
    }

    /// Waits until the log is closed and the storage is free. A failure has been traced by then.
    pub(crate) async fn closed(&self) {
        if let Some(wal) = self.wal() {
            let _ = wal.close(Caller::Async).await;
        }
    }

    /// How long the log's write that is under way has taken so far, or zero if there is none.
    pub(crate) fn writing_for(&self) -> Duration {
        self.wal().map_or(Duration::ZERO, Wal::writing_for)
    }

    /// Runs `work` under the engine's mutex. Then, outside the mutex, wakes the transactions whose waits it ended.
    #[inline]
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut Engine) -> R) -> R {
        let mut engine = self.0.engine.lock();
        let result = work(&mut engine);
        if !engine.wakers.is_empty() {
            let wakers = std::mem::take(&mut engine.wakers);
            drop(engine);
            wakers.into_iter().for_each(wake);
        }
        result
    }

    /// Fails once the log has stopped: what is in memory may then be ahead of it.
    #[inline]
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.0.wal.as_ref().map_or(Ok(()), |wal| wal.check()).map_err(|error| self.explain(error))
    }

    /// Replaces [`Error::Closed`] with the reason why the store's node has stopped, if a failure stopped it.
    #[cold]
    pub(crate) fn explain(&self, error: Error) -> Error {
        match matches!(error, Error::Closed).then(|| self.0.runtime.failure()).flatten() {
            Some(Failure::Storage(failure)) => failure.into(),
            Some(failure) => Error::Unavailable(format!("the node has stopped: {failure}")),
            None => error,
        }
    }

    pub(crate) fn wal(&self) -> Option<&Wal> {
        self.0.wal.as_deref()
    }

    pub(crate) fn durable(&self, position: Position) -> Durable {
        Durable::new(self.0.wal.clone(), position)
    }

    pub(crate) fn runtime(&self) -> &Handle {
        &self.0.runtime
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub(crate) fn constraints(&self) -> &[Constraint] {
        &self.0.settings.constraints
    }
}

impl Inner {
    /// Syncs and closes the log. On a thread that may not block, it leaves that to the log's task.
    fn close_log(&self) -> Result<(), Error> {
        let Some(wal) = &self.wal else { return Ok(()) };
        if may_block() {
            return block_on(wal.close(Caller::Blocking));
        }
        wal.begin_close();
        Ok(())
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // A failure has been traced, and has been reported to any commit that it concerns.
        let _ = self.close_log();
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("concurrency", &self.concurrency()).finish_non_exhaustive()
    }
}
