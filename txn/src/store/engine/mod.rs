//! The transaction manager: the data, the scheduler and the order of the log, under one mutex.
//!
//! No step here blocks, reads a clock or runs a user's code. One that can't go on records a wait and returns
//! `Pending`. Wakers are only collected, and the caller wakes them once it has released the mutex.

mod commit;
mod nesting;
mod quota;
mod waiting;

use std::collections::{BTreeMap, BTreeSet};
use std::task::{Poll, Waker, ready};

use entente_core::Member;

use crate::error::Polled;
use crate::id::END_OF_TIME;
use crate::kv::bytes::Bytes;
use crate::kv::key::{Key, Span};
use crate::recent_ids::RecentIds;
use crate::store::lock::Level;
use crate::store::log::{Checkpointer, Position, PreparedBranch};
use crate::store::scheduler::{Blocked, Scheduler, Signals, Slot, Slots, Verdict};
use crate::store::tables::{Change, Tables};
use crate::{Attempt, Concurrency, Conflict, Error, TransactionId};

pub(crate) struct Engine {
    concurrency: Concurrency,
    scheduler: Box<dyn Scheduler>,
    tables: Tables,
    log: Option<Checkpointer>,
    txns: Slots<Active>,
    prepared: BTreeMap<TransactionId, (Slot, PreparedBranch)>,
    prepared_bytes: u64,
    /// By how much the prepared branches may yet make the data grow.
    prepared_growth: u64,
    quota: u64,
    /// The branches that lately committed in one phase for a coordinator.
    pub(crate) receipts: RecentIds,
    origin: Member,
    /// The Lamport clock.
    pub(crate) time: u64,
    /// The logged upper limit on the timestamps of acknowledged transactions, and the position of that entry.
    time_limit: (u64, Position),
    closed: bool,
    signals: Signals,
    changes: Vec<Change>,
    /// The waits that are going on, by number.
    waiting: BTreeMap<u64, Slot>,
    /// The same waits, by who waits.
    waiters: BTreeMap<TransactionId, Slot>,
    /// The transactions that enclose a waiting one, each with that one. They wait for it.
    enclosing: BTreeSet<(TransactionId, Slot)>,
    /// The branches that hold something elsewhere, and whose waits here have lately ended in a grant.
    granted: Vec<(Slot, TransactionId)>,
    last_wait: u64,
    /// To be woken outside the mutex.
    pub(crate) wakers: Vec<Waker>,
}

/// A transaction that is open or prepared.
struct Active {
    attempt: Attempt,
    /// The position in the log of the latest write that it has read.
    seen: Position,
    wait: Option<(u64, Blocked)>,
    waker: Option<Waker>,
    /// The numbers of the waits that end when it prepares or ends. Some may be over already.
    waiters_behind: Vec<u64>,
    /// The transactions that enclose it, as far as its present wait has found them.
    enclosed_by: Vec<TransactionId>,
    /// Why it was aborted. It then holds no locks, and keeps its slot only until its owner's next call.
    ended: Option<Error>,
    /// Whether others may wait for it outside this store: it has other branches, or an owner that holds locks.
    holds_elsewhere: bool,
}

impl Engine {
    /// Gives a new transaction, or the retry of `last`, its id. With `leap`, a retry's timestamp jumps ahead,
    /// further each time. Otherwise the clock of a busy remote store would have passed it again before its
    /// branch arrived there.
    pub(crate) fn stamp(&mut self, last: Option<Attempt>, leap: bool) -> Attempt {
        let retries =
            last.filter(|_| leap && self.concurrency == Concurrency::Timestamp).map(|last| last.retries);
        self.time += 1 << (2 * retries.unwrap_or(0).min(10));
        let id = TransactionId { time: self.time, origin: self.origin };
        last.map_or(Attempt::new(id), |last| last.again(id))
    }

    fn allocate_slot(&mut self, attempt: Attempt) -> Slot {
        self.txns.insert(Active {
            attempt,
            seen: 0,
            wait: None,
            waker: None,
            waiters_behind: Vec::new(),
            enclosed_by: Vec::new(),
            ended: None,
            holds_elsewhere: false,
        })
    }

    pub(crate) fn begin(&mut self, attempt: Attempt) -> Result<Slot, Error> {
        if self.closed {
            return Err(Error::Closed);
        } else if attempt.id.time >= END_OF_TIME && attempt.id.time > self.time {
            return Err(Error::Invalid(format!("the timestamp of {attempt} is past the end of time")));
        }
        self.check_unprepared(attempt.id)?;
        self.time = self.time.max(attempt.id.time);
        let slot = self.allocate_slot(attempt);
        if !self.scheduler.begin(slot, attempt) {
            self.txns.remove(slot);
            return Err(Conflict::TooOld { time: self.time }.into());
        }
        Ok(slot)
    }

    /// Begins a branch that must see all that has committed here, however early its timestamp.
    pub(crate) fn begin_fresh(&mut self, attempt: Attempt) -> Result<Slot, Error> {
        let arrived = self.time;
        self.begin(attempt).inspect(|&slot| self.scheduler.insist_on_fresh(slot, arrived))
    }

    pub(crate) fn note_read_only(&mut self, slot: Slot) {
        self.scheduler.only_reads(slot);
    }

    /// Puts a request to the scheduler, and acts on the answer.
    #[inline]
    fn ask(
        &mut self,
        slot: Slot,
        request: impl FnOnce(&mut dyn Scheduler, &mut Signals) -> Verdict,
    ) -> Polled<()> {
        self.check(slot)?;
        let step = match request(&mut *self.scheduler, &mut self.signals) {
            Verdict::Go => Poll::Ready(Ok(())),
            Verdict::Refuse(error) => Poll::Ready(Err(error)),
            Verdict::Abort(conflict) => {
                self.signals.victims.push((slot, conflict));
                Poll::Pending
            }
            Verdict::Wait(blocked) => {
                self.start_waiting(slot, blocked);
                Poll::Pending
            }
        };
        if step.is_ready() {
            self.stop_waiting(slot);
        }
        self.apply_signals();
        self.check(slot)?;
        step
    }

    #[inline]
    fn check(&self, slot: Slot) -> Result<(), Error> {
        self.txns[slot].ended.as_ref().map_or(Ok(()), |error| Err(error.clone()))
    }

    pub(crate) fn has_ended(&self, slot: Slot) -> bool {
        self.txns[slot].ended.is_some()
    }

    pub(crate) fn read(&mut self, slot: Slot, key: &Key) -> Polled<Option<Bytes>> {
        ready!(self.ask(slot, |scheduler, signals| scheduler.read(slot, key, signals)))?;
        Poll::Ready(Ok(self.value(slot, key)))
    }

    /// Gets the right to write a key, and reads it.
    ///
    /// Only its first request may have to wait. A request that is granted ends the transaction's wait and wakes it, so
    /// a call that waited in a later one would wake itself at each poll.
    pub(crate) fn read_for_update(&mut self, slot: Slot, key: &Key) -> Polled<Option<Bytes>> {
        // Optimistic writes need no right until they are validated.
        if self.concurrency != Concurrency::Optimistic {
            ready!(self.write(slot, key))?;
        }
        match self.concurrency {
            // The write lock covers the read.
            Concurrency::Locking => Poll::Ready(Ok(self.value(slot, key))),
            _ => self.read(slot, key),
        }
    }

    /// What a transaction sees of a key that it may read.
    #[inline]
    fn value(&mut self, slot: Slot, key: &Key) -> Option<Bytes> {
        let (latest, position) = self.tables.get(key);
        self.txns[slot].seen = self.txns[slot].seen.max(position);
        self.scheduler.version(slot, key).unwrap_or_else(|| latest.cloned())
    }

    /// Reads the start of `span`, about `rows` rows of it. Returns them, and the key where it stopped.
    pub(crate) fn scan(&mut self, slot: Slot, span: &Span, rows: usize) -> Polled<(Vec<(Key, Bytes)>, Key)> {
        let (mut found, mut seen) = (Vec::new(), self.tables.last_delete());
        for (key, row) in self.tables.range(span.clone()).take(rows) {
            found.push((key.clone(), row.value.clone()));
            seen = seen.max(row.position);
        }
        let end =
            found.last().filter(|_| found.len() == rows).map_or(span.end.clone(), |(key, _)| key.next());
        let span = span.start.clone()..end;
        // Asking can abort others, which changes no committed row.
        ready!(self.ask(slot, |scheduler, signals| scheduler.scan(slot, &span, signals)))?;
        self.txns[slot].seen = self.txns[slot].seen.max(seen);
        Poll::Ready(Ok((overlay(found, self.scheduler.versions(slot, &span)), span.end)))
    }

    /// Says that all of `span` is about to be read, by several calls of [`scan`](Self::scan).
    pub(crate) fn begin_scan(&mut self, slot: Slot, span: &Span) -> Polled<()> {
        self.ask(slot, |scheduler, signals| scheduler.begin_scan(slot, span, signals))
    }

    pub(crate) fn write(&mut self, slot: Slot, key: &Key) -> Polled<()> {
        self.ask(slot, |scheduler, signals| scheduler.write(slot, key, signals))
    }

    pub(crate) fn release(&mut self, slot: Slot, level: &Level) -> Polled<()> {
        self.ask(slot, |scheduler, signals| {
            scheduler.release(slot, level, signals);
            Verdict::Go
        })
    }

    /// Aborts the victims and ends the waits that the scheduler has signalled, and any that follow from
    /// those.
    #[inline]
    fn apply_signals(&mut self) {
        while let Some((victim, conflict)) = self.signals.victims.pop() {
            self.abort(victim, conflict.into());
        }
        for at in 0..self.signals.woken.len() {
            let slot = self.signals.woken[at];
            self.stop_waiting(slot);
            if self.txns[slot].holds_elsewhere {
                self.granted.push((slot, self.txns[slot].attempt.id));
            }
        }
        self.signals.woken.clear();
    }

    /// Writes are private, so a transaction can be aborted at once, without its owner's help.
    fn abort(&mut self, slot: Slot, why: Error) {
        if !self.has_ended(slot) {
            self.txns[slot].ended = Some(why);
            self.release_all(slot, &[]);
        }
    }

    fn release_all(&mut self, slot: Slot, changes: &[Change]) {
        self.stop_waiting(slot);
        self.scheduler.finish(slot, changes, &mut self.signals);
        self.wake_waiters_behind(slot);
    }

    /// Ends a transaction and frees its slot. Returns the position in the log of the latest write that it has
    /// read.
    pub(crate) fn finish(&mut self, slot: Slot, changes: &[Change]) -> Position {
        if !self.has_ended(slot) {
            self.release_all(slot, changes);
            self.apply_signals();
        }
        self.txns.remove(slot).seen
    }

    /// Aborts all that isn't prepared, and refuses what comes later.
    pub(crate) fn close(&mut self) {
        self.closed = true;
        let prepared =
            |slot, txn: &Active| self.prepared.get(&txn.attempt.id).is_some_and(|(own, _)| *own == slot);
        let open: Vec<Slot> =
            self.txns.iter().filter(|(slot, txn)| !prepared(*slot, txn)).map(|txn| txn.0).collect();
        for slot in open {
            self.abort(slot, Error::Closed);
        }
        self.apply_signals();
    }
}

/// Merges `over` into `rows`, both sorted by key. A value of `over` replaces that key's row, and `None`
/// removes it.
pub(crate) fn overlay(
    rows: Vec<(Key, Bytes)>,
    over: impl IntoIterator<Item = (Key, Option<Bytes>)>,
) -> Vec<(Key, Bytes)> {
    let mut over = over.into_iter().peekable();
    if over.peek().is_none() {
        return rows;
    }
    let (mut merged, mut rows) = (Vec::with_capacity(rows.len()), rows.into_iter().peekable());
    for (key, value) in over {
        merged.extend(std::iter::from_fn(|| rows.next_if(|(row, _)| *row < key)));
        rows.next_if(|(row, _)| *row == key);
        merged.extend(value.map(|value| (key, value)));
    }
    merged.extend(rows);
    merged
}
