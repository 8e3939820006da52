//! Optimistic control (Kung and Robinson): read freely, write in private, and validate at the commit.
//!
//! Commits are numbered. A transaction is valid if none that committed since it started wrote a key
//! or into a range that it read. It is then as if it had run alone at the moment of its commit. A
//! transaction that meets a value newer than its start is validated there and then, and starts anew
//! from that moment; so even one that will abort never sees a state that didn't exist.
//!
//! **Prepared branches.** Between its validation and its commit a branch reserves what it read and
//! what it writes. There is then a moment, when the last branch has prepared, at which all of a
//! transaction's reads hold and nobody has seen past its writes. A validation that meets a reservation
//! waits if it is the older, and aborts if not, so validations on several stores can't deadlock. The exception is
//! one that [waits for anyone](Scheduler::wait_for_anyone), whose cycles are detected.
//!
//! A branch that only read must hold its reservations too. Otherwise let T read x on store A and write
//! y on B, while U reads y on B and writes x on A. Both reads are validated and forgotten, both writes
//! are then prepared, and the result is write skew.
//!
//! **Starvation.** After [`Attempt::STARVATION_LIMIT`] aborts, a transaction reserves what it reads as it goes,
//! against all that are younger.

use std::collections::BTreeMap;

use super::footprint::Footprint;
use super::{PerSlot, Reads, Scheduler, Signals, Slot, Verdict};
use crate::kv::key::{Key, Span};
use crate::kv::writes::WriteSet;
use crate::store::tables::Change;
use crate::{Attempt, Conflict};

#[derive(Default)]
pub(crate) struct Optimistic {
    txns: PerSlot<Validation>,
    /// The number of the last commit.
    number: u64,
    /// The write sets that a running transaction may yet be validated against: each key's last commit.
    written: BTreeMap<Key, u64>,
    prune_at: usize,
    /// The keys that prepared branches write.
    reserved: BTreeMap<Key, Slot>,
    /// The transactions whose reads are reserved: those that are prepared, and those that are starving.
    protected: BTreeMap<Slot, Attempt>,
}

/// What is needed to validate one transaction.
#[derive(Default)]
struct Validation {
    attempt: Option<Attempt>,
    /// The number of a commit as of which all its reads are known to be current. It is `None` once it has
    /// prepared or ended.
    start: Option<u64>,
    reads: Footprint,
    /// The keys that it is waiting to read. For a starving transaction they are reserved too, or a stream of
    /// writers could keep it waiting for ever.
    wanted: Option<Span>,
    writes: Vec<Key>,
    /// Whether it waits for an older transaction's reservation too.
    waits_for_anyone: bool,
}

impl Optimistic {
    fn stale(&self, txn: Slot) -> Option<Verdict> {
        let start = self.txns[txn].start.filter(|&start| start < self.number)?;
        let (key, _) = self.txns[txn].reads.find_in(&self.written, |&number| number > start)?;
        Some(Verdict::Abort(Conflict::Stale { key: key.to_string() }))
    }

    /// Lets `txn` read a value that commit `number` wrote. If that came after its start, its earlier reads
    /// are validated and its start moves to the present.
    fn catch_up(&mut self, txn: Slot, number: Option<u64>) -> Verdict {
        self.txns[txn].wanted = None;
        if number > self.txns[txn].start {
            if let Some(abort) = self.stale(txn) {
                return abort;
            }
            self.txns[txn].start = Some(self.number);
        }
        Verdict::Go
    }

    /// A key that `txn` needs and another has reserved against it.
    fn reservation<'a>(&'a self, txn: Slot, writes: &'a WriteSet) -> Option<(&'a Key, Slot)> {
        let me = &self.txns[txn];
        let written = || writes.keys().find_map(|key| self.reserved.get_key_value(key));
        if let Some((key, &writer)) = me.reads.find_in(&self.reserved, |_| true).or_else(written) {
            return Some((key, writer));
        }
        self.protected.keys().find_map(|&slot| {
            let other = &self.txns[slot];
            if other.start.is_some() && other.attempt >= me.attempt {
                return None;
            }
            let wanted = || writes.range(other.wanted.clone()?).next();
            other.reads.find_in(writes, |_| true).or_else(wanted).map(|(key, _)| (key, slot))
        })
    }

    fn prune(&mut self) {
        let oldest = self.txns.iter().filter_map(|txn| txn.start).min().unwrap_or(self.number);
        self.written.retain(|_, number| *number > oldest);
        self.prune_at = 2 * self.written.len() + self.txns.iter().len() + 8;
    }
}

impl Scheduler for Optimistic {
    fn begin(&mut self, txn: Slot, attempt: Attempt) -> bool {
        let state = self.txns.reach(txn);
        (state.attempt, state.start) = (Some(attempt), Some(self.number));
        if attempt.is_starving() {
            self.protected.insert(txn, attempt);
        }
        true
    }

    fn wait_for_anyone(&mut self, txn: Slot) {
        self.txns[txn].waits_for_anyone = true;
    }

    fn read(&mut self, txn: Slot, key: &Key, _: &mut Signals) -> Verdict {
        // The prepared writer has most likely committed at other stores. Reading the old value would only
        // fail validation, so the reader waits.
        if let Some(&writer) = self.reserved.get(key) {
            self.txns[txn].wanted = Some(key.clone()..key.next());
            return Verdict::behind(writer, key);
        }
        let verdict = self.catch_up(txn, self.written.get(key).copied());
        self.txns[txn].reads.add_key(key);
        verdict
    }

    fn scan(&mut self, txn: Slot, span: &Span, _: &mut Signals) -> Verdict {
        if let Some((key, &writer)) = self.reserved.range(span.clone()).next() {
            self.txns[txn].wanted = Some(span.clone());
            return Verdict::behind(writer, key);
        }
        let verdict = self.catch_up(txn, self.written.range(span.clone()).map(|(_, &number)| number).max());
        self.txns[txn].reads.add_span(span);
        verdict
    }

    fn write(&mut self, _: Slot, _: &Key, _: &mut Signals) -> Verdict {
        Verdict::Go
    }

    fn validate(&mut self, txn: Slot, writes: &WriteSet) -> Verdict {
        if let Some(abort) = self.stale(txn) {
            return abort;
        }
        let Some((key, other)) = self.reservation(txn, writes) else { return Verdict::Go };
        match self.protected[&other] {
            older if Some(older) < self.txns[txn].attempt && !self.txns[txn].waits_for_anyone => {
                Verdict::Abort(Conflict::Reserved { key: key.to_string(), by: older.id })
            }
            _ => Verdict::behind(other, key),
        }
    }

    fn reads(&self, txn: Slot) -> Reads {
        self.txns[txn].reads.to_reads()
    }

    fn prepare(&mut self, txn: Slot, changes: &[Change]) {
        let state = &mut self.txns[txn];
        (state.start, state.wanted) = (None, None);
        state.writes = changes.iter().map(|change| change.key.clone()).collect();
        self.reserved.extend(state.writes.iter().map(|key| (key.clone(), txn)));
        self.protected.extend(state.attempt.map(|attempt| (txn, attempt)));
    }

    fn restore(&mut self, txn: Slot, attempt: Attempt, reads: &Reads, changes: &[Change]) {
        self.begin(txn, attempt);
        reads.keys.iter().for_each(|key| self.txns[txn].reads.add_key(key));
        reads.spans.iter().for_each(|span| self.txns[txn].reads.add_span(span));
        self.prepare(txn, changes);
    }

    fn finish(&mut self, txn: Slot, changes: &[Change], _: &mut Signals) {
        for key in std::mem::take(&mut self.txns[txn]).writes {
            self.reserved.remove(&key);
        }
        self.protected.remove(&txn);
        if !changes.is_empty() {
            self.number += 1;
            self.written.extend(changes.iter().map(|change| (change.key.clone(), self.number)));
            // Each commit brings the next pruning closer, so that the map shrinks after a long transaction
            // has ended.
            self.prune_at = self.prune_at.saturating_sub(1);
            if self.written.len() > self.prune_at {
                self.prune();
            }
        }
    }

    fn cancel(&mut self, txn: Slot, _: &mut Signals) {
        self.txns[txn].wanted = None;
    }

    fn work(&self, txn: Slot) -> u64 {
        self.txns[txn].reads.len() as u64
    }
}
