//! Locks on ranges of keys, which keep phantoms out of a scan.
//!
//! A range lies between its table and its records, as in Gray's dynamic lock graphs: whoever writes a record
//! first takes an intention lock on each range around it. But a range is a resource only while somebody reads
//! it or waits to. So its first reader gives that intention lock to those who already write within it, and then
//! queues behind them like any other request.

use std::fmt::Display;
use std::hash::Hash;

use super::{Grant, Level, LockTable, Mode};
use crate::Error;
use crate::kv::key::{Key, Span};
use crate::store::scheduler::{Signals, Slot};

impl<N: Copy + Ord + Hash + Display> LockTable<N> {
    #[inline]
    pub(crate) fn has_ranges(&self) -> bool {
        !self.ranges.is_empty()
    }

    /// The ranges around `key` that an owner has locked for reading, as their starts and ends.
    pub(crate) fn ranges_read(&self, slot: Slot, key: &Key) -> impl Iterator<Item = &(Key, Key)> {
        self.ranges.around(key).filter_map(move |level| match level {
            Level::Range(range) if self.mode_of(slot, level)?.covers(Mode::Shared) => Some(&**range),
            _ => None,
        })
    }

    /// Like [`acquire`](Self::acquire), for a shared lock on a range within one table.
    pub(crate) fn acquire_range(
        &mut self,
        slot: Slot,
        span: &Span,
        signals: &mut Signals,
    ) -> Result<bool, Error> {
        if span.is_empty() || self.ranges_read(slot, &span.start).any(|(_, end)| span.end <= *end) {
            self.cancel(slot, signals);
            return Ok(true);
        }
        self.acquire(slot, &Level::range(span), Mode::Shared, signals)
    }

    /// Like [`acquire`](Self::acquire), for a record that is to be written.
    ///
    /// The ranges come first, so that their readers can still write the record. But new ranges could keep opening
    /// meanwhile. So a writer that has waited for one takes the record next, and later readers queue behind it.
    pub(crate) fn acquire_to_write(
        &mut self,
        slot: Slot,
        key: &Key,
        signals: &mut Signals,
    ) -> Result<bool, Error> {
        let record = Level::Record(key.clone());
        if self.has_ranges() {
            let has_waited =
                self.owners[slot].was_held_up && !matches!(self.awaited(slot), Some(Level::Range(_)));
            if has_waited && !self.acquire(slot, &record, Mode::Exclusive, signals)? {
                return Ok(false);
            }
            let is_read = |range: &&Level| self.locks[*range].keeps_out(Mode::IntentionExclusive);
            for range in Vec::from_iter(self.ranges.around(key).filter(is_read).cloned()) {
                if let Grant::Blocked = self.step(slot, &range, Mode::IntentionExclusive, signals)? {
                    self.owners[slot].was_held_up = true;
                    return Ok(false);
                }
            }
            self.owners[slot].was_held_up = false;
        }
        self.acquire(slot, &record, Mode::Exclusive, signals)
    }

    /// Prepares a range for a reader. If it has none, the writers within it have taken no lock on it so far.
    pub(super) fn open_range(&mut self, level: &Level, range @ (start, end): &(Key, Key)) {
        match self.locks.get(level) {
            Some(lock) if lock.keeps_out(Mode::IntentionExclusive) => return,
            Some(_) => {}
            None => self.ranges.insert(level, range),
        }
        let records = self.locks.range(Level::Record(start.clone())..Level::Record(end.clone()));
        let holders = records.filter_map(|(_, lock)| lock.holders().next());
        let writers: Vec<_> = holders.filter(|(_, mode)| *mode == Mode::Exclusive).collect();
        let lock = self.locks.entry(level.clone()).or_insert_with(|| self.spare.pop().unwrap_or_default());
        for (writer, _) in writers {
            if lock.mode_of(writer).is_none() && lock.try_grant(writer, None, Mode::IntentionExclusive) {
                self.owners[writer].held.push(level.clone());
            }
        }
    }
}
