//! Committing, preparing, and coming back after a restart.
//!
//! A commit validates, installs its writes, queues its log entry and releases its locks in one step, and only
//! then waits for the disk. So a hot key is held for microseconds, not for a sync. That is safe because the
//! log is in commit order. A transaction that has read those writes is logged after them. If it wrote
//! nothing, it waits for them to be durable before it is told that it committed.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::task::{Poll, ready};

use entente_core::Member;

use super::Engine;
use super::quota::growth_of;
use crate::error::Polled;
use crate::kv::writes::{Writes, check_size};
use crate::store::log::{Checkpointer, Entry, Position, PreparedBranch, Recovered};
use crate::store::scheduler::{Scheduler, Signals, Slot, Slots};
use crate::store::tables::Change;
use crate::{Concurrency, Error, Prepared, TransactionId};

/// The log holds an upper limit on timestamps. It is set this far ahead of the clock, so that it is seldom
/// rewritten.
const TIME_AHEAD: u64 = 1 << 20;

/// About what a prepare entry takes beyond [`PreparedBranch::size`].
const PREPARE_OVERHEAD: usize = 80;

impl Engine {
    pub(crate) fn new(
        concurrency: Concurrency,
        scheduler: impl FnOnce(u64) -> Box<dyn Scheduler>,
        origin: Member,
        quota: u64,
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
            prepared_growth: 0,
            quota,
            receipts: recovered.receipts,
            origin,
            time,
            time_limit: (recovered.clock, 0),
            closed: false,
            signals: Signals::default(),
            changes: Vec::new(),
            waiting: BTreeMap::new(),
            waiters: BTreeMap::new(),
            enclosing: Default::default(),
            granted: Vec::new(),
            last_wait: 0,
            wakers: Vec::new(),
        };
        for (id, branch) in recovered.prepared {
            if branch.concurrency != concurrency {
                let was = branch.concurrency;
                return Err(Error::Invalid(format!(
                    "transaction {id} is in doubt under {was:?}; resolve it before changing to {concurrency:?}"
                )));
            }
            let slot = engine.allocate_slot(branch.attempt);
            engine.scheduler.restore(slot, branch.attempt, &branch.reads, &branch.changes);
            engine.remember(slot, branch);
        }
        Ok(engine)
    }

    fn log(&mut self, entry: Entry<'_>) -> Position {
        self.log.as_mut().map_or(0, |log| log.log_with(|_| entry))
    }

    /// Under timestamp ordering, makes sure that the log's limit on timestamps covers this transaction's. A
    /// restart loses the read timestamps, and refuses all writers up to that limit instead. Returns the
    /// position at which the limit was logged.
    fn cover_timestamp(&mut self, slot: Slot) -> Position {
        if self.concurrency == Concurrency::Timestamp && self.txns[slot].attempt.id.time > self.time_limit.0 {
            let limit = self.time + TIME_AHEAD;
            self.time_limit = (limit, self.log(Entry::Clock(limit)));
        }
        self.time_limit.1
    }

    fn validate(&mut self, slot: Slot, writes: &Writes) -> Polled<Position> {
        ready!(self.ask(slot, |scheduler, _| scheduler.validate(slot, &writes.set)))?;
        self.check_quota(writes)?;
        Poll::Ready(Ok(self.cover_timestamp(slot)))
    }

    /// Commits in one phase, and frees the slot if that succeeds. The commit may be acknowledged once the log
    /// is durable up to the returned position.
    pub(crate) fn commit(&mut self, slot: Slot, writes: &mut Writes, receipt: bool) -> Polled<Position> {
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

    /// Prepares a branch. If that succeeds, the engine keeps the slot until the decision comes. The vote may
    /// be sent once the log is durable up to the returned position.
    pub(crate) fn prepare(&mut self, slot: Slot, writes: &Writes, note: &[u8]) -> Polled<Position> {
        let attempt = self.txns[slot].attempt;
        self.check_unprepared(attempt.id)?;
        ready!(self.validate(slot, writes))?;
        let change = |(key, new): (&_, &Option<_>)| Change {
            key: Clone::clone(key),
            old: self.tables.get(key).0.cloned(),
            new: new.clone(),
        };
        let (reads, changes) = (self.scheduler.reads(slot), writes.set.iter().map(change).collect());
        let branch =
            PreparedBranch { attempt, concurrency: self.concurrency, note: note.into(), reads, changes };
        check_size(branch.size())?;
        self.scheduler.prepare(slot, &branch.changes);
        let position = self.log(Entry::Prepare(Cow::Borrowed(&branch)));
        self.remember(slot, branch);
        if self.txns[slot].attempt.is_starving() {
            self.wake_waiters_behind(slot);
            self.apply_signals();
        }
        self.checkpoint_if_due();
        Poll::Ready(Ok(position))
    }

    fn remember(&mut self, slot: Slot, branch: PreparedBranch) {
        self.prepared_bytes += (branch.size() + PREPARE_OVERHEAD) as u64;
        self.prepared_growth += growth_of(&branch.changes);
        self.prepared.insert(branch.attempt.id, (slot, branch));
    }

    /// Commits or aborts a prepared branch, and returns the position at which that is durable. For a branch
    /// that isn't prepared it returns the log's end, since an earlier decision may still be on its way to the
    /// disk.
    pub(crate) fn decide(&mut self, id: TransactionId, commit: bool) -> Position {
        if self.closed {
            return Position::MAX;
        }
        let Some((slot, mut branch)) = self.prepared.remove(&id) else { return self.log_end() };
        self.prepared_bytes -= (branch.size() + PREPARE_OVERHEAD) as u64;
        self.prepared_growth -= growth_of(&branch.changes);
        let position = if commit {
            self.install(&mut branch.changes, |changes| Entry::CommitPrepared(id, Cow::Borrowed(changes)))
        } else {
            branch.changes.clear();
            self.log(Entry::AbortPrepared(id))
        };
        self.finish(slot, &branch.changes);
        self.checkpoint_if_due();
        position
    }

    pub(crate) fn log_end(&self) -> Position {
        self.log.as_ref().map_or(0, |log| log.wal.end())
    }

    pub(crate) fn prepared(&self) -> Vec<Prepared> {
        let branches = self.prepared.values();
        branches.map(|(_, branch)| Prepared { attempt: branch.attempt, note: branch.note.to_vec() }).collect()
    }

    fn checkpoint_if_due(&mut self) {
        let live = self.tables.bytes() + self.prepared_bytes + 32 * self.receipts.words() as u64;
        while self.log.as_mut().is_some_and(|log| log.is_due(live)) {
            self.step_checkpoint();
        }
    }

    /// Begins a checkpoint unless one is running. Returns what the count of finished checkpoints will be once
    /// it ends.
    pub(crate) fn begin_checkpoint(&mut self) -> u64 {
        self.log.as_mut().map_or(0, |log| {
            log.begin();
            log.ended + 1
        })
    }

    /// Writes a piece of the checkpoint, if one is running. Returns the count of finished checkpoints.
    pub(crate) fn step_checkpoint(&mut self) -> u64 {
        self.log.as_mut().map_or(0, |log| {
            log.step(
                &self.tables,
                self.time_limit.0,
                &self.receipts,
                self.prepared.values().map(|(_, branch)| branch),
            );
            log.ended
        })
    }
}
