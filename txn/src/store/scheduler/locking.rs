//! Two-phase locking: a shared lock for a read, an exclusive one for a write, all held to the end.
//!
//! A lock is on a name, so reading an absent key keeps it absent. A scan takes a shared lock on its
//! range, which keeps out phantoms.
//!
//! In the basic form a transaction releases locks before it ends, and then takes no more. Only read
//! locks go at once. Another transaction that got a write lock early would have to read a value that
//! isn't committed, or wait for the commit; so it waits.
//!
//! Across stores, no branch prepares until all have their locks, so the whole is two-phase too, and a
//! branch that only read can let go when it votes.
//!
//! **Guesses.** A read of a [hot key](super::hot_keys) takes an exclusive lock, on the guess that a write will
//! follow. Scans that start at a hot key take turns on that key's lock. A first attempt guesses only if it has to
//! wait anyway, so readers that find no writer in their way always share. A read-only transaction never guesses.

use entente_deadlock::Policy;

use super::hot_keys::HotKeys;
use super::{Blocked, PerSlot, Reads, Scheduler, Signals, Slot, Verdict};
use crate::kv::key::{Key, Span};
use crate::store::lock::{Level, LockTable, Mode};
use crate::store::tables::Change;
use crate::{Attempt, Error};

/// The most guesses that a transaction has open. One that reads more keys than this before it writes them is
/// more likely a report than an update.
const MAX_GUESSES: usize = 16;

pub(crate) struct Locking {
    table: LockTable<Attempt>,
    hot: HotKeys,
    /// The keys for which each transaction has asked for a write lock, and that it has only read so far.
    guesses: PerSlot<Vec<Key>>,
    may_write: PerSlot<bool>,
}

impl Locking {
    pub(crate) fn new(policy: Policy, escalation: usize) -> Self {
        Self {
            table: LockTable::new(policy, escalation),
            hot: HotKeys::default(),
            guesses: PerSlot::default(),
            may_write: PerSlot::default(),
        }
    }

    fn verdict(&self, txn: Slot, granted: Result<bool, Error>) -> Verdict {
        match granted {
            Ok(true) => Verdict::Go,
            // A victim has left the queue already.
            Ok(false) => Verdict::Wait(Blocked {
                on: self.table.awaited(txn).cloned().unwrap_or(Level::Database),
                behind: None,
            }),
            Err(error) => Verdict::Refuse(error),
        }
    }

    /// Decides whether a read of `key` is to take a write lock.
    fn guess(&mut self, txn: Slot, key: &Key) -> bool {
        if self.guesses[txn].contains(key) {
            return true;
        }
        let record = || Level::Record(key.clone());
        let guesses = self.hot.contains(key)
            && self.may_write[txn]
            && self.guesses[txn].len() < MAX_GUESSES
            && self.table.is_growing(txn)
            && self.table.mode_of(txn, &record()).is_none()
            && (self.table.standing(txn).aborts > 0 || self.table.keeps_out(&record(), Mode::Shared));
        self.guesses[txn].extend(guesses.then(|| key.clone()));
        guesses
    }

    /// Takes note of which reads have led to a write of `key`: that of the key, or scans around it.
    fn learn(&mut self, txn: Slot, key: &Key, must_wait: bool) {
        let scans = self.table.ranges_read(txn, key).map(|(start, _)| start.clone());
        let upgrades =
            must_wait && self.table.mode_of(txn, &Level::Record(key.clone())) == Some(Mode::Shared);
        for (read, is_upgrade) in scans.map(|start| (start, must_wait)).chain([(key.clone(), upgrades)]) {
            if is_upgrade || self.guesses[txn].contains(&read) {
                self.guesses[txn].retain(|guess| *guess != read);
                self.hot.raise(read);
            }
        }
    }
}

impl Scheduler for Locking {
    fn begin(&mut self, txn: Slot, attempt: Attempt) -> bool {
        self.table.begin(txn, attempt, attempt.standing());
        self.guesses.reach(txn);
        *self.may_write.reach(txn) = true;
        true
    }

    fn only_reads(&mut self, txn: Slot) {
        self.may_write[txn] = false;
    }

    fn wait_for_anyone(&mut self, txn: Slot) {
        self.table.wait_for_anyone(txn);
    }

    fn read(&mut self, txn: Slot, key: &Key, signals: &mut Signals) -> Verdict {
        if self.table.has_ranges() && self.table.ranges_read(txn, key).next().is_some() {
            self.table.cancel(txn, signals);
            return Verdict::Go;
        }
        let mode = if self.guess(txn, key) { Mode::Exclusive } else { Mode::Shared };
        let granted = self.table.acquire(txn, &Level::Record(key.clone()), mode, signals);
        self.verdict(txn, granted)
    }

    fn scan(&mut self, txn: Slot, span: &Span, signals: &mut Signals) -> Verdict {
        let start = Level::Record(span.start.clone());
        let is_first = self.table.ranges_read(txn, &span.start).next().is_none();
        let has_turn = self.table.mode_of(txn, &start) == Some(Mode::Exclusive);
        let mut granted = Ok(true);
        if is_first && !has_turn && self.guess(txn, &span.start) {
            granted = self.table.acquire(txn, &start, Mode::Exclusive, signals);
        }
        if let Ok(true) = granted {
            granted = self.table.acquire_range(txn, span, signals);
        }
        self.verdict(txn, granted)
    }

    fn begin_scan(&mut self, txn: Slot, span: &Span, signals: &mut Signals) -> Verdict {
        self.scan(txn, span, signals)
    }

    fn write(&mut self, txn: Slot, key: &Key, signals: &mut Signals) -> Verdict {
        let granted = self.table.acquire_to_write(txn, key, signals);
        if granted.as_ref().is_ok_and(|granted| !granted || !self.guesses[txn].is_empty()) {
            self.learn(txn, key, matches!(granted, Ok(false)));
        }
        self.verdict(txn, granted)
    }

    fn reads(&self, txn: Slot) -> Reads {
        let mut reads = Reads::default();
        for (level, _) in self.table.held(txn).filter(|(_, mode)| mode.covers(Mode::Shared)) {
            match level {
                Level::Database => reads.spans.push(Key::everything()),
                Level::Table(table) => reads.spans.push(table.table_span()),
                Level::Record(key) => reads.keys.push(key.clone()),
                Level::Range(range) => reads.spans.push(range.0.clone()..range.1.clone()),
            }
        }
        reads
    }

    fn prepare(&mut self, txn: Slot, _: &[Change]) {
        self.table.prepare(txn);
    }

    /// No request here has to wait: each restored branch takes only locks that it held before the restart,
    /// when all of them held theirs at once.
    fn restore(&mut self, txn: Slot, attempt: Attempt, reads: &Reads, changes: &[Change]) {
        let signals = &mut Signals::default();
        self.begin(txn, attempt);
        self.table.never_escalate(txn);
        for span in &reads.spans {
            match *span == Key::everything() {
                true => drop(self.table.acquire(txn, &Level::Database, Mode::Shared, signals)),
                false => drop(self.scan(txn, span, signals)),
            }
        }
        for key in &reads.keys {
            self.read(txn, key, signals);
        }
        for change in changes {
            self.write(txn, &change.key, signals);
        }
        self.table.prepare(txn);
    }

    fn finish(&mut self, txn: Slot, _: &[Change], signals: &mut Signals) {
        // A transaction that is aborted in a wait never got to show whether it would write.
        let was_cut_short = self.table.is_victim(txn) || self.table.awaited(txn).is_some();
        self.guesses[txn].drain(..).filter(|_| !was_cut_short).for_each(|key| self.hot.lower(&key));
        self.table.finish(txn, signals);
    }

    fn cancel(&mut self, txn: Slot, signals: &mut Signals) {
        if let Some(Level::Record(key)) = self.table.awaited(txn) {
            self.guesses[txn].retain(|guess| guess != key);
        }
        self.table.cancel(txn, signals);
    }

    fn release(&mut self, txn: Slot, level: &Level, signals: &mut Signals) {
        let guesses = std::mem::take(&mut self.guesses[txn]);
        let is_guess = |held: &Level| matches!(held, Level::Record(key) if guesses.contains(key));
        self.table.release(txn, level, |held, mode| mode == Mode::Shared || is_guess(held), signals);
        let is_held = |key: &Key| self.table.mode_of(txn, &Level::Record(key.clone())).is_some();
        self.guesses[txn] = guesses.into_iter().filter(is_held).collect();
    }

    fn blockers(&self, txn: Slot) -> Vec<Slot> {
        self.table.wait_of(txn).map(|(_, blockers)| blockers).unwrap_or_default()
    }

    fn is_waited_for(&self, txn: Slot) -> bool {
        self.table.is_waited_for(txn)
    }

    fn work(&self, txn: Slot) -> u64 {
        self.table.standing(txn).work
    }
}
