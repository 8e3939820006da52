//! A transaction on one store, as polls that never block.

use std::fmt;
use std::task::{Context, Poll, ready};

use serde::{Deserialize, Serialize};

use crate::bytes::Bytes;
use crate::engine::{Engine, Step, overlay};
use crate::key::Key;
use crate::limits::{self, MAX_VALUE};
use crate::lock::Resource;
use crate::log::{Driver, Position, Ticket};
use crate::scheduler::Slot;
use crate::writes::Writes;
use crate::{Attempt, Concurrency, Error, KeyRange, Operations, Rows, Store, constraint};

/// The most rows that a scan reads at a time, while nobody else can use the store.
const SCAN_STRIDE: usize = 512;

/// One store's part of a transaction that may have others. [`Store::branch`] begins one.
///
/// Its polls never block, touch the disk or read a clock, and its waits have no timeout. Reads and
/// writes come from [`Operations`]. Dropping it aborts it, unless it has committed or returned a vote.
///
/// # Serializability across stores
///
/// Transactions over several stores are serializable together if all the stores have the same
/// [`Concurrency`], and no branch prepares before every branch has done its reads and writes.
///
/// Under optimistic control even a branch that only read has to prepare, since it must keep its reads
/// from changing until the writers have prepared. To save its log write, wait for the writers' votes
/// and then [commit](Self::poll_commit) it in one phase, as its vote. That order is safe under every
/// scheduler, and also where some stores lock and others are optimistic.
///
/// ```
/// use std::future::poll_fn;
///
/// use entente_core::wait::block_on;
/// use entente_txn::{Operations, Store, Vote};
///
/// let stores = [Store::builder().in_memory(), Store::builder().in_memory()];
/// let attempt = stores[0].attempt(None);
/// let mut branches = stores.each_ref().map(|store| store.branch(attempt));
/// branches[0].put("accounts", "ann", "90")?;
/// branches[1].put("accounts", "bob", "110")?;
/// for branch in &mut branches {
///     assert_eq!(block_on(poll_fn(|cx| branch.poll_prepare(cx, b"ask node 1")))?, Vote::Prepared);
/// }
/// // The coordinator logs its decision here.
/// for store in &stores {
///     store.commit_prepared(attempt.id).wait()?;
/// }
/// # Ok::<(), entente_txn::Error>(())
/// ```
pub struct Branch {
    pub(crate) store: Store,
    attempt: Attempt,
    stage: Stage,
    pub(crate) writes: Writes,
    pub(crate) read_only: bool,
    /// Whether the store is to remember that it committed in one phase.
    pub(crate) receipt: bool,
    /// Whether the last poll ended in a wait for another transaction.
    waiting: bool,
}

enum Stage {
    Open(Slot),
    /// The engine is done with it, and the answer stands once the log is durable up to the ticket.
    Logged {
        ticket: Ticket,
        outcome: Outcome,
    },
    Done(Outcome),
    /// It has seen the log up to the position.
    Failed(Error, Position),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Read,
    Written,
    Prepared,
}

/// A branch's consent to a commit. An error from [`Branch::poll_prepare`] is a vote against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Vote {
    /// It holds what it needs, across restarts too, until [`Store::commit_prepared`] or
    /// [`Store::abort_prepared`].
    Prepared,
    /// It is over, and needs no decision.
    ReadOnly,
}

impl Branch {
    pub(crate) fn new(store: &Store, attempt: Attempt, begun: Result<Slot, Error>) -> Self {
        let stage = begun.map_or_else(|error| Stage::Failed(error, 0), Stage::Open);
        Self {
            store: store.clone(),
            attempt,
            stage,
            writes: Writes::default(),
            read_only: false,
            receipt: false,
            waiting: false,
        }
    }

    /// Its id and age.
    pub fn attempt(&self) -> Attempt {
        self.attempt
    }

    /// Whether a commit would change anything.
    pub fn has_writes(&self) -> bool {
        !self.writes.set.is_empty()
    }

    /// The error that ended it, if a call has met one.
    pub fn failure(&self) -> Option<&Error> {
        if let Stage::Failed(error, _) = &self.stage { Some(error) } else { None }
    }

    fn slot(&self) -> Result<Slot, Error> {
        match &self.stage {
            Stage::Open(slot) => Ok(*slot),
            Stage::Failed(error, _) => Err(error.clone()),
            Stage::Logged { .. } | Stage::Done(_) => {
                Err(Error::invalid("it has already prepared or committed"))
            }
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open(_))
    }

    /// Aborts it, if it is open. Returns how much of the log it has seen.
    pub(crate) fn fail(&mut self, error: Error) -> Position {
        if let Stage::Open(slot) = self.stage {
            self.stage = Stage::Failed(error, self.store.with(|engine| engine.finish(slot, &[])));
        }
        if let Stage::Failed(_, seen) = self.stage { seen } else { 0 }
    }

    /// Takes a step in the engine. The waker is cloned only for a wait, and outside the mutex.
    #[inline]
    fn step<T>(
        &mut self,
        cx: &Context<'_>,
        mut step: impl FnMut(&mut Engine, Slot, &mut Writes) -> Step<T>,
    ) -> Step<T> {
        let slot = self.slot()?;
        self.waiting = false;
        loop {
            if let Err(error) = self.store.check() {
                self.fail(error.clone());
                return Poll::Ready(Err(error));
            }
            let mut ended = false;
            let result = self.store.with(|engine| {
                step(engine, slot, &mut self.writes).map_err(|error| {
                    ended = engine.has_ended(slot);
                    error
                })
            });
            match &result {
                Poll::Ready(Err(error)) if ended => drop(self.fail(error.clone())),
                Poll::Pending if !self.park(cx, slot) => continue,
                _ => {}
            }
            return result;
        }
    }

    fn park(&mut self, cx: &Context<'_>, slot: Slot) -> bool {
        let mut waker = Some(cx.waker().clone());
        self.waiting = self.store.with(|engine| engine.park(slot, &mut waker));
        self.waiting
    }

    /// Reads the committed value, past the branch's own writes.
    pub(crate) fn poll_committed(
        &mut self,
        cx: &Context<'_>,
        key: &Key,
        claim: bool,
    ) -> Step<Option<Vec<u8>>> {
        let value = self.step(cx, |engine, slot, _| {
            if claim {
                ready!(engine.write(slot, key))?;
            }
            engine.read(slot, key)
        });
        value.map_ok(|value| value.map(|value| value.to_vec()))
    }

    fn poll_read(&mut self, cx: &Context<'_>, table: &str, key: &[u8], claim: bool) -> Step<Option<Vec<u8>>> {
        self.slot()?;
        let key = Key::new(table, key)?;
        match self.writes.set.get(&key) {
            Some(own) => Poll::Ready(Ok(own.as_deref().map(<[u8]>::to_vec))),
            None => self.poll_committed(cx, &key, claim),
        }
    }

    fn check_writable(&self) -> Result<(), Error> {
        if self.read_only { Err(Error::invalid("a read-only transaction can't write")) } else { Ok(()) }
    }

    pub(crate) fn release(&mut self, resource: &Resource) -> Result<(), Error> {
        let cx = Context::from_waker(std::task::Waker::noop());
        match self.step(&cx, |engine, slot, _| engine.release(slot, &resource.0)) {
            Poll::Ready(result) => result,
            Poll::Pending => Ok(()),
        }
    }

    /// Begins a nested transaction. Later operations belong to it until it commits or aborts.
    pub fn begin_nested(&mut self) -> Result<(), Error> {
        self.slot().and_then(|_| self.writes.begin_child())
    }

    /// Hands the innermost nested transaction's writes to its parent.
    pub fn commit_nested(&mut self) -> Result<(), Error> {
        self.slot().and_then(|_| self.writes.end_child(true))
    }

    /// Undoes the innermost nested transaction's writes. What it read and locked stays with its parent,
    /// which may act on what it learned.
    pub fn abort_nested(&mut self) -> Result<(), Error> {
        self.slot().and_then(|_| self.writes.end_child(false))
    }

    /// Checks the constraints, validates, and commits in one phase. It is ready once that is durable.
    pub fn poll_commit(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.drive_commit(cx, Driver::Other)
    }

    pub(crate) fn drive_commit(&mut self, cx: &mut Context<'_>, driver: Driver) -> Step<()> {
        match ready!(self.poll_end(cx, None, driver))? {
            Outcome::Prepared => Poll::Ready(Err(Error::invalid("a prepared branch is committed by its id"))),
            Outcome::Read | Outcome::Written => Poll::Ready(Ok(())),
        }
    }

    /// Checks the constraints, validates, and logs the branch together with `note`, which
    /// [`Store::prepared`] gives back. It is ready once that is durable.
    pub fn poll_prepare(&mut self, cx: &mut Context<'_>, note: &[u8]) -> Poll<Result<Vote, Error>> {
        let promises = self.has_writes() || self.store.concurrency() == Concurrency::Optimistic;
        Poll::Ready(match ready!(self.poll_end(cx, promises.then_some(note), Driver::Other))? {
            Outcome::Prepared => Ok(Vote::Prepared),
            Outcome::Read => Ok(Vote::ReadOnly),
            Outcome::Written => Err(Error::invalid("it has already committed")),
        })
    }

    /// Prepares if there is a note, and commits if not.
    fn poll_end(&mut self, cx: &mut Context<'_>, note: Option<&[u8]>, driver: Driver) -> Step<Outcome> {
        if let Stage::Open(slot) = self.stage {
            // Checking the constraints again too soon would cost the wait its place in the queue.
            if self.waiting && self.park(cx, slot) {
                return Poll::Pending;
            }
            let written = if self.has_writes() { Outcome::Written } else { Outcome::Read };
            let outcome = note.map_or(written, |_| Outcome::Prepared);
            match ready!(self.poll_log(cx, note)) {
                Ok(position) => self.stage = Stage::Logged { ticket: Ticket::new(position), outcome },
                Err(error) => drop(self.fail(error)),
            }
        }
        if let Stage::Logged { ref mut ticket, outcome } = self.stage {
            self.stage = match ready!(
                self.store.wal().map_or(Poll::Ready(Ok(())), |wal| wal.poll(cx, ticket, driver))
            ) {
                Ok(()) => Stage::Done(outcome),
                Err(error) if outcome == Outcome::Written => {
                    Stage::Failed(Error::Unknown { id: self.attempt.id, cause: error.to_string() }, 0)
                }
                Err(error) => {
                    self.withdraw();
                    Stage::Failed(error, 0)
                }
            };
        }
        match self.stage {
            Stage::Done(outcome) => Poll::Ready(Ok(outcome)),
            _ => Poll::Ready(Err(self.failure().expect("no other stage is left").clone())),
        }
    }

    fn poll_log(&mut self, cx: &mut Context<'_>, note: Option<&[u8]>) -> Step<Position> {
        if self.writes.depth() > 0 {
            return Poll::Ready(Err(Error::invalid("a nested transaction is still open")));
        }
        ready!(constraint::poll_all(self, cx))?;
        let receipt = self.receipt;
        self.step(cx, |engine, slot, writes| match note {
            Some(note) => engine.prepare(slot, writes, note),
            None => engine.commit(slot, writes, receipt),
        })
    }

    /// Nobody has seen its vote, so no coordinator can have decided to commit.
    fn withdraw(&mut self) {
        if let Stage::Logged { outcome: Outcome::Prepared, .. } = self.stage {
            self.store.with(|engine| engine.decide(self.attempt.id, false));
        }
    }
}

impl Operations for Branch {
    fn poll_get(&mut self, cx: &mut Context<'_>, table: &str, key: &[u8]) -> Step<Option<Vec<u8>>> {
        self.poll_read(cx, table, key, false)
    }

    fn poll_get_for_update(
        &mut self,
        cx: &mut Context<'_>,
        table: &str,
        key: &[u8],
    ) -> Step<Option<Vec<u8>>> {
        self.check_writable()?;
        self.poll_read(cx, table, key, true)
    }

    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        table: &str,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Step<()> {
        self.slot()?;
        self.check_writable()?;
        limits::check("the value's length", value.map_or(0, <[u8]>::len), MAX_VALUE)?;
        let (key, value) = (Key::new(table, key)?, value.map(Bytes::from));
        self.writes.check_room(&key, &value)?;
        if self.store.concurrency() != Concurrency::Optimistic {
            ready!(self.step(cx, |engine, slot, _| engine.write(slot, &key)))?;
        }
        self.writes.write(key, value);
        Poll::Ready(Ok(()))
    }

    fn poll_scan(&mut self, cx: &mut Context<'_>, table: &str, range: &KeyRange) -> Step<Rows> {
        self.slot()?;
        let (mut span, limit, mut rows) =
            (range.span(table)?, range.limit.unwrap_or(usize::MAX), Rows::new());
        while span.start < span.end && rows.len() < limit {
            let wanted = limit - rows.len();
            let (found, end) =
                ready!(self.step(cx, |engine, slot, _| engine.scan(slot, &span, wanted.min(SCAN_STRIDE))))?;
            // Its own writes beyond the first `wanted` puts would be past the limit.
            let own =
                self.writes.set.range(&span.start..&end).map(|(key, value)| (key.clone(), value.clone()));
            let mut puts = 0;
            let own = own.take_while(|(_, value)| {
                puts += usize::from(value.is_some());
                puts <= wanted
            });
            let merged = overlay(found, own).into_iter().take(wanted);
            rows.extend(merged.map(|(key, value)| (key.own().to_vec(), value.to_vec())));
            span.start = end;
        }
        Poll::Ready(Ok(rows))
    }

    fn cancel(&mut self) {
        if let (Stage::Open(slot), true) = (&self.stage, std::mem::take(&mut self.waiting)) {
            self.store.with(|engine| engine.cancel(*slot));
        }
    }
}

impl Drop for Branch {
    fn drop(&mut self) {
        self.withdraw();
        if let Stage::Open(slot) = self.stage {
            self.store.with(|engine| engine.finish(slot, &[]));
        }
    }
}

impl fmt::Debug for Branch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Branch").field("id", &self.attempt.id).finish_non_exhaustive()
    }
}
