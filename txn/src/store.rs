//! The store, and running transactions on it.

use std::cell::RefCell;
use std::fmt;
use std::future::poll_fn;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use entente_core::sync::{Mutex, thread};
use entente_core::wait::block_on;

use crate::builder::Settings;
use crate::constraint::Constraint;
use crate::engine::Engine;
use crate::log::{Driver, Position, Wal};
use crate::timer::Timeout;
use crate::{Attempt, Branch, Builder, Concurrency, Durable, Error, Transaction};

/// Ordered byte keys in named tables, with serializable transactions. Clones share the store.
///
/// All of the data is held in memory. The store closes when its last clone and transaction are dropped.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    engine: Mutex<Engine>,
    wal: Option<Arc<Wal>>,
    settings: Settings,
}

impl Store {
    /// Starts to describe a store.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(engine: Engine, wal: Option<Arc<Wal>>, settings: Settings) -> Self {
        Self(Arc::new(Shared { engine: Mutex::new(engine), wal, settings }))
    }

    /// The scheduler in use.
    pub fn concurrency(&self) -> Concurrency {
        self.0.settings.concurrency
    }

    /// Begins a transaction. If it meets a conflict, retrying is up to you; see [`transact`](Self::transact).
    pub fn begin(&self) -> Transaction {
        self.begin_after(None, false)
    }

    /// Begins a transaction that refuses to write. Under timestamp ordering no conflict aborts it.
    pub fn begin_read_only(&self) -> Transaction {
        self.begin_after(None, true)
    }

    fn begin_after(&self, last: Option<Attempt>, read_only: bool) -> Transaction {
        let (attempt, begun) = self.with(|engine| {
            let attempt = engine.stamp(last, false);
            (attempt, engine.begin(attempt))
        });
        let mut branch = Branch::new(self, attempt, begun);
        branch.read_only = read_only;
        Transaction::new(branch, self.0.settings.timeout)
    }

    /// Runs `body` in a transaction and commits it. After a conflict it pauses and runs `body` again,
    /// at the same age, so that a long transaction finishes among short ones.
    ///
    /// If `body` returns an error of its own, the transaction aborts and the error is returned. What
    /// `body` read was a consistent and durable state even then.
    pub fn transact<T, E: From<Error>>(
        &self,
        body: impl FnMut(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let body = RefCell::new(body);
        block_on(self.retry(false, Driver::Caller, async |txn| body.borrow_mut()(txn)))
    }

    /// [`transact`](Self::transact) with a [read-only](Self::begin_read_only) transaction.
    pub fn read<T, E: From<Error>>(
        &self,
        body: impl FnMut(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let body = RefCell::new(body);
        block_on(self.retry(true, Driver::Caller, async |txn| body.borrow_mut()(txn)))
    }

    /// [`transact`](Self::transact) as a future. Dropping it aborts, unless the commit has begun.
    ///
    /// Each try runs a clone of `body`, so it may borrow, but not mutably. That lets the future be `Send`.
    pub async fn transact_async<T, E: From<Error>>(
        &self,
        body: impl AsyncFnOnce(&mut Transaction) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        self.retry(false, Driver::Other, body).await
    }

    /// [`read`](Self::read) as a future, like [`transact_async`](Self::transact_async).
    pub async fn read_async<T, E: From<Error>>(
        &self,
        body: impl AsyncFnOnce(&mut Transaction) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        self.retry(true, Driver::Other, body).await
    }

    async fn retry<T, E: From<Error>>(
        &self,
        read_only: bool,
        driver: Driver,
        body: impl AsyncFnOnce(&mut Transaction) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        let mut last = None;
        loop {
            let mut txn = self.begin_after(last, read_only);
            let attempt = *last.insert(txn.branch.attempt());
            let may_retry = self.0.settings.retry_limit.is_none_or(|limit| attempt.retries < limit);
            match body.clone()(&mut txn).await {
                Ok(value) => {
                    let committed = match driver {
                        Driver::Caller => txn.commit_as_caller().await,
                        Driver::Other => txn.commit_async().await,
                    };
                    match committed {
                        Err(Error::Conflict(_)) if may_retry => {}
                        committed => return Ok(committed.map(|()| value)?),
                    }
                }
                // The user's type hides what the error was, so the transaction is asked.
                Err(_) if may_retry && txn.branch.failure().is_some_and(Error::is_conflict) => {}
                Err(error) => {
                    let mut seen = self.durable(txn.branch.fail(Error::Closed));
                    poll_fn(|cx| seen.drive(cx, driver)).await?;
                    return Err(error);
                }
            }
            back_off(attempt, driver).await;
        }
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
        self.0.wal.as_ref().map_or(Ok(()), |wal| wal.close())
    }

    /// Runs `work` under the mutex, and wakes whom it concerns outside.
    #[inline]
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut Engine) -> R) -> R {
        let mut engine = self.0.engine.lock();
        let result = work(&mut engine);
        if !engine.wakers.is_empty() {
            let wakers = std::mem::take(&mut engine.wakers);
            drop(engine);
            wakers.into_iter().for_each(Waker::wake);
        }
        result
    }

    /// Fails once the log has stopped: what is in memory may then be ahead of it.
    #[inline]
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.0.wal.as_ref().map_or(Ok(()), |wal| wal.check())
    }

    pub(crate) fn wal(&self) -> Option<&Wal> {
        self.0.wal.as_deref()
    }

    pub(crate) fn durable(&self, position: Position) -> Durable {
        Durable::new(self.0.wal.clone(), position)
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub(crate) fn constraints(&self) -> &[Constraint] {
        &self.0.settings.constraints
    }
}

/// The first retries come at once, since the winner is usually done. Later ones pause for a random
/// time, up to a bound that doubles until it is about 16 ms.
pub(crate) async fn back_off(attempt: Attempt, driver: Driver) {
    if attempt.retries < 2 {
        return if driver == Driver::Caller {
            thread::yield_now()
        };
    }
    let random = foldhash::fast::RandomState::default().hash_one(attempt.id);
    let pause = Duration::from_micros(1 + random % (8 << attempt.retries.min(11)));
    if driver == Driver::Caller {
        #[expect(clippy::disallowed_methods, reason = "the caller asked to block")]
        return std::thread::sleep(pause);
    }
    let mut timeout = Timeout::new(Some(pause));
    poll_fn(|cx| timeout.poll(cx)).await;
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(wal) = self.wal.as_ref().filter(|_| !self.settings.by_hand) {
            // A failure has been traced, and has been told to any commit that it concerns.
            let _ = wal.close();
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("concurrency", &self.concurrency()).finish_non_exhaustive()
    }
}
