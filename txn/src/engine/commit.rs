//! Committing, preparing, and coming back after a restart.
//!
//! A commit validates, installs its writes, queues its log entry and lets go of its locks in one step,
//! and only then waits for the disk. So a hot key is held for microseconds, not for a sync. That is
//! safe because the log is in commit order: whoever saw the writes commits behind them in the log, or,
//! if it wrote nothing, waits for them to be durable before it is told that it committed.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::task::{Poll, ready};

use entente_core::Member;

use super::{Engine, Step};
use crate::log::{Checkpointer, Entry, Position, Promise, Recovered};
use crate::scheduler::{Scheduler, Signals, Slot, Slots};
use crate::tables::Change;
use crate::writes::{Writes, check_size};
use crate::{Concurrency, Error, Prepared, TransactionId};

/// How far ahead of the clock the log's limit is set, so that it is seldom moved.
const TIME_AHEAD: u64 = 1 << 20;

/// About what a prepare entry takes beyond [`Promise::size`].
const PROMISE_OVERHEAD: usize = 80;

impl Engine {
    pub(crate) fn new(
        concurrency: Concurrency,
        scheduler: impl FnOnce(u64) -> Box<dyn Scheduler>,
        origin: Member,
        recovered: Recovered,
        log: Option<Checkpointer>,
    ) -> Result<Self, Error> {
        let last_prepared = recovered.prepared.last_key_value().map_or(0, |(id, _)| id.time);
        let time = recovered.clock.max(last_prepared).max(recovered.receipts.end());
        let mut engine = Self {
            concurrency,
            scheduler: scheduler(time),
            tables: recovered.tables,
            log,
            txns: Slots::default(),
            prepared: BTreeMap::new(),
            prepared_bytes: 0,
            receipts: recovered.receipts,
            origin,
            time,
            time_limit: (recovered.clock, 0),
            closed: false,
            signals: Signals::default(),
            changes: Vec::new(),
            waiting: BTreeMap::new(),
            last_wait: 0,
            wakers: Vec::new(),
        };
        for (id, promise) in recovered.prepared {
            if promise.concurrency != concurrency {
                let was = promise.concurrency;
                return Err(Error::Invalid(format!(
                    "transaction {id} is in doubt under {was:?}; resolve it before changing to {concurrency:?}"
                )));
            }
            let slot = engine.seat(promise.attempt);
            engine.scheduler.restore(slot, promise.attempt, &promise.reads, &promise.changes);
            engine.remember(slot, promise);
        }
        Ok(engine)
    }

    fn log(&mut self, entry: Entry<'_>) -> Position {
        self.log.as_mut().map_or(0, |log| log.log_with(|_| entry))
    }

    /// Under timestamp ordering, what a transaction read must stay protected if the stamps are lost.
    /// Returns how much of the log must be durable for that.
    fn cover_timestamp(&mut self, slot: Slot) -> Position {
        if self.concurrency == Concurrency::Timestamp && self.txns[slot].attempt.id.time > self.time_limit.0 {
            let limit = self.time + TIME_AHEAD;
            self.time_limit = (limit, self.log(Entry::Clock(limit)));
        }
        self.time_limit.1
    }

    fn validate(&mut self, slot: Slot, writes: &Writes) -> Step<Position> {
        ready!(self.ask(slot, |scheduler, _| scheduler.validate(slot, &writes.set)))?;
        Poll::Ready(Ok(self.cover_timestamp(slot)))
    }

    /// Frees the slot if it succeeds. The commit stands once the log is durable up to the position.
    pub(crate) fn commit(&mut self, slot: Slot, writes: &mut Writes, receipt: bool) -> Step<Position> {
        let covered = ready!(self.validate(slot, writes))?;
        if check_size(writes.size + writes.set.len().saturating_mul(self.tables.largest_value())).is_err() {
            let old = writes.set.keys().filter_map(|key| self.tables.get(key).0);
            check_size(writes.size + old.map(|value| value.len()).sum::<usize>())?;
        }
        let mut changes = std::mem::take(&mut self.changes);
        changes.extend(std::mem::take(&mut writes.set).into_iter().map(|(key, new)| Change {
            key,
            old: None,
            new,
        }));
        let mut position = 0;
        if !changes.is_empty() && receipt {
            let id = self.txns[slot].attempt.id;
            self.receipts.add(id);
            position =
                self.install(&mut changes, |changes| Entry::CommitWithReceipt(id, Cow::Borrowed(changes)));
        } else if !changes.is_empty() {
            position = self.install(&mut changes, |changes| Entry::Commit(Cow::Borrowed(changes)));
        }
        let seen = self.finish(slot, &changes);
        changes.clear();
        changes.shrink_to(256);
        self.changes = changes;
        self.checkpoint_if_due();
        Poll::Ready(Ok(position.max(seen).max(covered)))
    }

    /// Sets the new values, fills in the old ones, and logs both.
    fn install(&mut self, changes: &mut [Change], entry: impl FnOnce(&[Change]) -> Entry<'_>) -> Position {
        let tables = &mut self.tables;
        let set = move |position| {
            for change in &mut *changes {
                change.old = tables.set(&change.key, change.new.clone(), position);
            }
            entry(changes)
        };
        let Some(log) = &mut self.log else {
            set(0);
            return 0;
        };
        log.log_with(set)
    }

    pub(super) fn check_unprepared(&self, id: TransactionId) -> Result<(), Error> {
        match self.prepared.contains_key(&id) {
            true => Err(Error::Invalid(format!("transaction {id} is already prepared on this store"))),
            false => Ok(()),
        }
    }

    /// If it succeeds, the slot belongs to the engine. The vote stands once the position is durable.
    pub(crate) fn prepare(&mut self, slot: Slot, writes: &Writes, note: &[u8]) -> Step<Position> {
        let attempt = self.txns[slot].attempt;
        self.check_unprepared(attempt.id)?;
        ready!(self.validate(slot, writes))?;
        let change = |(key, new): (&_, &Option<_>)| Change {
            key: Clone::clone(key),
            old: self.tables.get(key).0.cloned(),
            new: new.clone(),
        };
        let (reads, changes) = (self.scheduler.reads(slot), writes.set.iter().map(change).collect());
        let promise = Promise { attempt, concurrency: self.concurrency, note: note.into(), reads, changes };
        check_size(promise.size())?;
        self.scheduler.prepare(slot, &promise.changes);
        let position = self.log(Entry::Prepare(Cow::Borrowed(&promise)));
        self.remember(slot, promise);
        if self.txns[slot].attempt.is_starving() {
            self.wake_followers(slot);
            self.settle();
        }
        self.checkpoint_if_due();
        Poll::Ready(Ok(position))
    }

    fn remember(&mut self, slot: Slot, promise: Promise) {
        self.prepared_bytes += (promise.size() + PROMISE_OVERHEAD) as u64;
        self.prepared.insert(promise.attempt.id, (slot, promise));
    }

    /// For a branch that isn't prepared, it returns the log's end: an earlier decision on it may still
    /// be on its way to the disk.
    pub(crate) fn decide(&mut self, id: TransactionId, commit: bool) -> Position {
        if self.closed {
            return Position::MAX;
        }
        let Some((slot, mut promise)) = self.prepared.remove(&id) else { return self.log_end() };
        self.prepared_bytes -= (promise.size() + PROMISE_OVERHEAD) as u64;
        let position = if commit {
            self.install(&mut promise.changes, |changes| Entry::CommitPrepared(id, Cow::Borrowed(changes)))
        } else {
            promise.changes.clear();
            self.log(Entry::AbortPrepared(id))
        };
        self.finish(slot, &promise.changes);
        self.checkpoint_if_due();
        position
    }

    pub(crate) fn log_end(&self) -> Position {
        self.log.as_ref().map_or(0, |log| log.wal.end())
    }

    pub(crate) fn prepared(&self) -> Vec<Prepared> {
        let promises = self.prepared.values();
        promises
            .map(|(_, promise)| Prepared { attempt: promise.attempt, note: promise.note.to_vec() })
            .collect()
    }

    fn checkpoint_if_due(&mut self) {
        let live = self.tables.bytes() + self.prepared_bytes + 32 * self.receipts.words() as u64;
        while self.log.as_mut().is_some_and(|log| log.is_due(live)) {
            self.step_checkpoint();
        }
    }

    /// Begins a checkpoint unless one is running. Returns how many will have ended when it has.
    pub(crate) fn begin_checkpoint(&mut self) -> u64 {
        self.log.as_mut().map_or(0, |log| {
            log.begin();
            log.ended + 1
        })
    }

    /// Writes a piece of the checkpoint, if one is running. Returns how many have ended.
    pub(crate) fn step_checkpoint(&mut self) -> u64 {
        self.log.as_mut().map_or(0, |log| {
            log.step(
                &self.tables,
                self.time_limit.0,
                &self.receipts,
                self.prepared.values().map(|(_, promise)| promise),
            );
            log.ended
        })
    }

    pub(crate) fn is_checkpointing(&self) -> bool {
        self.log.as_ref().is_some_and(Checkpointer::is_running)
    }
}
