//! A transaction on one store, for threads and for tasks.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use entente_core::FencingToken;
use entente_core::internal::measure::Stopwatch;
use entente_core::runtime::TaskKind;

use crate::error::{Polled, record_commit};
use crate::kv::enclosing::{ByHand, NestingCheck, blocking};
use crate::kv::operations::PollOperations;
use crate::kv::retry::{Caller, Retryable};
use crate::store::branch::Branch;
use crate::store::lock::Resource;
use crate::store::timeout::Timeout;
use crate::{Attempt, Error, KeyRange, Nested, Operations, Rows, TransactionId};

const COMMITS: &str = "entente_store_commit_seconds";

/// A transaction on one store. Reads and writes come from [`Operations`]. Dropping it aborts it.
///
/// ```
/// use entente_txn::{Operations, Store};
///
/// let store = Store::builder().in_memory();
/// let mut txn = store.begin();
/// txn.put("trip", "flight", "booked")?;
/// let mut hotel = txn.nested()?;
/// hotel.put("trip", "hotel", "booked")?;
/// hotel.abort();
/// assert_eq!(txn.scan("trip", ..)?.len(), 1);
/// txn.commit()?;
/// # Ok::<(), entente_txn::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a transaction that is dropped aborts"]
pub struct Transaction {
    branch: Branch,
    timeout: Timeout,
    nesting: NestingCheck,
    by_hand: Option<ByHand>,
}

impl Transaction {
    pub(crate) fn new(branch: Branch, timeout: Option<Duration>) -> Self {
        Self { branch, timeout: Timeout::new(timeout), nesting: NestingCheck::default(), by_hand: None }
    }

    /// Marks it as one that its user commits and retries.
    pub(super) fn by_hand(self) -> Self {
        Self { by_hand: Some(ByHand::new(self.id())), ..self }
    }

    /// Runs `body`, and begins the commit if that succeeds. It also says whether it had to wait.
    #[inline]
    pub(super) fn run<T, E>(&mut self, body: impl FnOnce(&mut Self) -> Result<T, E>) -> (Result<T, E>, bool) {
        let result = body(self);
        if result.is_ok() {
            self.branch.begin_commit();
        }
        (result, self.branch.has_waited)
    }

    /// Its id.
    pub fn id(&self) -> TransactionId {
        self.branch.attempt().id
    }

    /// Aborts it with [`Error::TimedOut`] if one operation waits this long for other transactions.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = Timeout::new(timeout);
    }

    /// Begins a child, which can abort alone, and commits only into this transaction.
    pub fn nested(&mut self) -> Result<Nested<'_>, Error> {
        self.branch.begin_nested()?;
        Ok(Nested::new(
            self,
            |txn, commit| {
                if commit { txn.branch.commit_nested() } else { txn.branch.abort_nested() }
            },
        ))
    }

    /// Basic two-phase locking: lets go of the read locks on `resource` and below it, before the end.
    ///
    /// From then on, anything that needs a new lock fails, a constraint's reads too. Write locks stay
    /// until the end, so nobody sees what isn't committed. Under the other schedulers it does nothing.
    pub fn release(&mut self, resource: &Resource) -> Result<(), Error> {
        self.branch.release(resource)
    }

    /// Checks the constraints and commits. It returns once the commit, and all that it read, is durable.
    pub fn commit(mut self) -> Result<(), Error> {
        blocking(self.commit_as_caller())
    }

    #[inline]
    async fn commit_as_caller(&mut self) -> Result<(), Error> {
        record_commit(COMMITS, Stopwatch::start(), poll_fn(|cx| self.poll_commit(cx, Caller::Blocking)).await)
    }

    /// [`commit`](Self::commit) as a future, which never touches the disk on the executor's thread.
    ///
    /// The commit starts with this call, and finishes even if the future is dropped.
    pub fn commit_async(self) -> impl Future<Output = Result<(), Error>> + Send + 'static {
        let (mut committing, stopwatch) = (Committing(Some(self)), Stopwatch::start());
        let _ = committing.poll(&mut Context::from_waker(Waker::noop()));
        poll_fn(move |cx| committing.poll(cx).map(|result| record_commit(COMMITS, stopwatch, result)))
    }

    /// Undoes it.
    pub fn abort(self) {}

    fn poll_commit(&mut self, cx: &mut Context<'_>, caller: Caller) -> Polled<()> {
        self.timed(cx, |branch, cx| branch.drive_commit(cx, caller))
    }

    /// Polls the branch, and aborts it if it has waited too long for other transactions, or would for ever. Neither
    /// applies once its commit is queued for the log, since that can't be called off.
    #[inline]
    fn timed<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Branch, &mut Context<'_>) -> Polled<T>,
    ) -> Polled<T> {
        self.by_hand.iter().for_each(ByHand::touch);
        let step = poll(&mut self.branch, cx);
        if step.is_ready() || !self.branch.is_open() {
            self.stop_timers();
            return step;
        }
        self.poll_give_up(cx).map(|error| {
            self.branch.fail(error.clone());
            Err(error)
        })
    }

    /// The error with which a wait is to end. One that has a timeout can't hang, and is left to that.
    fn poll_give_up(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        let runtime = self.branch.store.runtime();
        if self.timeout.is_set() {
            return self.timeout.poll(cx, runtime);
        }
        let enclosing = self.nesting.poll(cx, runtime, self.branch.attempt().id);
        self.branch.check_nesting(&enclosing).map_or(Poll::Pending, Poll::Ready)
    }

    #[inline]
    fn stop_timers(&mut self) {
        self.timeout.stop();
        self.nesting.stop();
    }
}

impl Operations for Transaction {}

impl PollOperations for Transaction {
    fn poll_get(&mut self, cx: &mut Context<'_>, table: &str, key: &[u8]) -> Polled<Option<Vec<u8>>> {
        self.timed(cx, |branch, cx| branch.poll_get(cx, table, key))
    }

    fn poll_get_for_update(
        &mut self,
        cx: &mut Context<'_>,
        table: &str,
        key: &[u8],
    ) -> Polled<Option<Vec<u8>>> {
        self.timed(cx, |branch, cx| branch.poll_get_for_update(cx, table, key))
    }

    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        table: &str,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Polled<()> {
        self.timed(cx, |branch, cx| branch.poll_write(cx, table, key, value))
    }

    fn poll_scan(&mut self, cx: &mut Context<'_>, table: &str, range: &KeyRange) -> Polled<Rows> {
        self.timed(cx, |branch, cx| branch.poll_scan(cx, table, range))
    }

    fn poll_fence(&mut self, cx: &mut Context<'_>, name: &str, token: FencingToken) -> Polled<()> {
        self.timed(cx, |branch, cx| branch.poll_fence(cx, name, token))
    }

    fn end_with(&mut self, error: Error) {
        self.branch.end_with(error);
    }

    fn cancel(&mut self) {
        self.stop_timers();
        self.branch.cancel();
    }
}

impl Retryable for Transaction {
    const PAUSE: Duration = Duration::from_micros(8);

    fn attempt(&self) -> Attempt {
        self.branch.attempt()
    }

    fn ended_by(&self) -> Option<Error> {
        self.branch.failure().cloned()
    }

    async fn finish(mut self, caller: Caller) -> Result<(), Error> {
        match caller {
            Caller::Blocking => self.commit_as_caller().await,
            Caller::Async => self.commit_async().await,
        }
    }

    /// The user's error may rest on what the transaction read, so it is returned only once that is durable.
    async fn give_up(mut self, caller: Caller) -> Result<(), Error> {
        let position = self.branch.fail(Error::Closed);
        let mut read = self.branch.store.durable(position);
        poll_fn(|cx| read.drive(cx, caller)).await
    }
}

/// A commit that finishes whether or not anyone waits for it.
struct Committing(Option<Transaction>);

impl Committing {
    fn poll(&mut self, cx: &mut Context<'_>) -> Polled<()> {
        self.0.as_mut().map_or(Poll::Pending, |txn| txn.poll_commit(cx, Caller::Async))
    }
}

impl Drop for Committing {
    /// A commit that is queued for the log needs no more help. In the rare case that it still waits for another
    /// transaction, a task takes it over. That is a blocking task, since it may have constraints left to run.
    fn drop(&mut self) {
        let Some(mut txn) = self.0.take().filter(|txn| txn.branch.is_open() && !std::thread::panicking())
        else {
            return;
        };
        let runtime = txn.branch.store.runtime().clone();
        let commit = async move { drop(poll_fn(|cx| txn.poll_commit(cx, Caller::Async)).await) };
        if let Err(error) = runtime.spawn(TaskKind::Blocking, commit) {
            tracing::error!(%error, "a commit whose future was dropped is aborted, for want of a task");
        }
    }
}
