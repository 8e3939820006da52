//! Two-phase locking: a shared lock for a read, an exclusive one for a write, all held to the end.
//!
//! A lock is on a name, so reading an absent key keeps it absent. A scan takes a shared lock on its
//! table, which keeps out phantoms, and also writers of other ranges. Where scans meet writes often,
//! the other two schedulers are finer.
//!
//! In the basic form a transaction releases locks before it ends, and then takes no more. Only read
//! locks go at once. Another transaction that got a write lock early would have to read a value that
//! isn't committed, or wait for the commit; so it waits.
//!
//! Across stores, no branch prepares until all have their locks, so the whole is two-phase too, and a
//! branch that only read can let go when it votes.

use entente_deadlock::Policy;

use super::{Blocked, Reads, Scheduler, Signals, Slot, Verdict};
use crate::Attempt;
use crate::kv::key::{Key, Span};
use crate::store::lock::{Level, LockTable, Mode};
use crate::store::tables::Change;

pub(crate) struct Locking(LockTable<Attempt>);

impl Locking {
    pub(crate) fn new(policy: Policy, escalation: usize) -> Self {
        Self(LockTable::new(policy, escalation))
    }

    fn lock(&mut self, txn: Slot, level: Level, mode: Mode, signals: &mut Signals) -> Verdict {
        match self.0.acquire(txn, &level, mode, signals) {
            Ok(true) => Verdict::Go,
            Ok(false) => {
                Verdict::Wait(Blocked { on: self.0.awaited(txn).cloned().unwrap_or(level), behind: None })
            }
            Err(error) => Verdict::Refuse(error),
        }
    }
}

impl Scheduler for Locking {
    fn begin(&mut self, txn: Slot, attempt: Attempt) -> bool {
        self.0.begin(txn, attempt, attempt.standing());
        true
    }

    fn read(&mut self, txn: Slot, key: &Key, signals: &mut Signals) -> Verdict {
        self.lock(txn, Level::Record(key.clone()), Mode::Shared, signals)
    }

    fn scan(&mut self, txn: Slot, span: &Span, signals: &mut Signals) -> Verdict {
        self.lock(txn, Level::Table(span.start.table_start()), Mode::Shared, signals)
    }

    fn write(&mut self, txn: Slot, key: &Key, signals: &mut Signals) -> Verdict {
        self.lock(txn, Level::Record(key.clone()), Mode::Exclusive, signals)
    }

    fn reads(&self, txn: Slot) -> Reads {
        let mut reads = Reads::default();
        for (level, _) in self.0.held(txn).filter(|(_, mode)| mode.covers(Mode::Shared)) {
            match level {
                Level::Database => reads.spans.push(Key::everything()),
                Level::Table(table) => reads.spans.push(table.table_span()),
                Level::Record(key) => reads.keys.push(key.clone()),
            }
        }
        reads
    }

    fn prepare(&mut self, txn: Slot, _: &[Change]) {
        self.0.prepare(txn);
    }

    /// No request here has to wait: each restored branch takes only locks that it held before the restart,
    /// when all of them held theirs at once.
    fn restore(&mut self, txn: Slot, attempt: Attempt, reads: &Reads, changes: &[Change]) {
        let signals = &mut Signals::default();
        self.begin(txn, attempt);
        self.0.never_escalate(txn);
        for span in &reads.spans {
            let whole = *span == Key::everything();
            let level = if whole { Level::Database } else { Level::Table(span.start.table_start()) };
            self.lock(txn, level, Mode::Shared, signals);
        }
        for key in &reads.keys {
            self.read(txn, key, signals);
        }
        for change in changes {
            self.write(txn, &change.key, signals);
        }
        self.0.prepare(txn);
    }

    fn finish(&mut self, txn: Slot, _: &[Change], signals: &mut Signals) {
        self.0.finish(txn, signals);
    }

    fn cancel(&mut self, txn: Slot, signals: &mut Signals) {
        self.0.cancel(txn, signals);
    }

    fn release(&mut self, txn: Slot, level: &Level, signals: &mut Signals) {
        self.0.release(txn, level, |mode| mode == Mode::Shared, signals);
    }

    fn blockers(&self, txn: Slot) -> Vec<Slot> {
        self.0.wait_of(txn).map(|(_, blockers)| blockers).unwrap_or_default()
    }

    fn work(&self, txn: Slot) -> u64 {
        self.0.standing(txn).work
    }
}
