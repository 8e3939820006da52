//! Multiversion timestamp ordering (Reed): transactions take effect in the order of their timestamps.
//!
//! A read at time t gets the version that was current at t, so it is never too late. It waits if an
//! earlier writer of the key hasn't ended. A write at t is too late, and aborts, if the key has been
//! read or written after t. (Reed would slip a version into the past where nobody read it. That helps
//! only blind writes, and would put a key's versions in the log out of order.) Scans stamp their whole
//! range, which keeps out phantoms. Only the later waits for the earlier, so there is no deadlock, on
//! one store or across many; and since all stores follow one order, together they are serializable.
//!
//! **Garbage collection.** Timestamps and old versions are dropped once no running transaction is early
//! enough to need them. A branch from another node may yet arrive with an earlier timestamp, so the most
//! recent are kept a while longer. The *horizon* is the latest timestamp that was dropped, and a branch from
//! before it is refused. A restart loses every timestamp, so the horizon then starts at the upper limit that
//! was logged.
//!
//! **Freshness.** A coordinator whose clock lags would read the past, and miss commits that ended before
//! its transaction began. Its branch is therefore aborted if it would pass over a version, committed or
//! prepared, whose timestamp this store's clock had reached when the branch arrived.
//!
//! **Starvation.** A retry needs a new timestamp, so age alone doesn't help it. After
//! [`Attempt::STARVATION_LIMIT`] aborts, all later transactions wait for it, and so can't make it late.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeBounds;

use super::footprint::RangeMap;
use super::{Blocked, PerSlot, Reads, Scheduler, Signals, Slot, Verdict};
use crate::kv::bytes::Bytes;
use crate::kv::key::{Key, Span};
use crate::store::lock::Level;
use crate::store::tables::Change;
use crate::{Attempt, Conflict, TransactionId as Stamp};

/// How much garbage is kept for branches that may still arrive: this many items, and this many bytes of old
/// values.
const GRACE: (usize, usize) = (4096, 4 << 20);

pub(crate) struct TimestampOrdering {
    txns: PerSlot<Stamped>,
    /// The transactions that may still read or write.
    running: BTreeSet<(Stamp, Slot)>,
    starving: BTreeSet<(Stamp, Slot)>,
    /// The timestamps and old versions of the keys that were used lately.
    histories: BTreeMap<Key, History>,
    scanned: RangeMap<Stamp>,
    /// Those that wait to write each key. Each waits for the one before it, so a commit wakes only the next.
    queued: BTreeSet<(Key, Stamp, Slot)>,
    horizon: Stamp,
    /// What can be dropped once every running transaction is later than its timestamp, roughly in that order.
    garbage: VecDeque<(Stamp, Garbage)>,
    /// The length of `litter` after the last collection.
    collected: usize,
    old_bytes: usize,
}

struct Stamped {
    stamp: Stamp,
    /// It must abort rather than skip a version whose timestamp is at most this time.
    fresh_to: u64,
    writing: Vec<Key>,
    /// The key that it waits to write.
    queued: Option<Key>,
}

impl Default for Stamped {
    fn default() -> Self {
        Self { stamp: Stamp::ZERO, fresh_to: 0, writing: Vec::new(), queued: None }
    }
}

struct History {
    read: Stamp,
    written: Stamp,
    writer: Option<Slot>,
    /// The key's earlier values, oldest first, each with the timestamp at which it was replaced.
    old: VecDeque<(Stamp, Option<Bytes>)>,
}

impl History {
    fn version_at(&self, stamp: Stamp) -> Option<Option<Bytes>> {
        let current = self.old.partition_point(|(replaced, _)| *replaced < stamp);
        self.old.get(current).map(|(_, value)| value.clone())
    }
}

enum Garbage {
    History(Key),
    Version(Key),
    Scan(Box<Span>),
}

impl TimestampOrdering {
    /// A scheduler that knows nothing of reads and writes up to `time`, and so refuses timestamps up to it.
    pub(crate) fn after(time: u64) -> Self {
        Self {
            txns: PerSlot::default(),
            running: BTreeSet::new(),
            starving: BTreeSet::new(),
            histories: BTreeMap::new(),
            scanned: RangeMap::new(Stamp::ZERO),
            queued: BTreeSet::new(),
            horizon: Stamp { time: time + 1, ..Stamp::ZERO },
            garbage: VecDeque::new(),
            collected: 0,
            old_bytes: 0,
        }
    }

    fn history(&mut self, key: &Key, stamp: Stamp) -> (&mut History, &PerSlot<Stamped>) {
        let history = self.histories.entry(key.clone()).or_insert_with(|| {
            self.garbage.push_back((stamp, Garbage::History(key.clone())));
            History { read: Stamp::ZERO, written: Stamp::ZERO, writer: None, old: VecDeque::new() }
        });
        (history, &self.txns)
    }

    fn give_way(&self, stamp: Stamp) -> Option<Verdict> {
        let &(_, first) = self.starving.first().filter(|(first, _)| *first < stamp)?;
        Some(Verdict::Wait(Blocked { on: Level::Database, behind: Some(first) }))
    }

    /// Aborts `txn` if its timestamp hides a write in `keys` that it must see.
    fn too_stale(&self, txn: Slot, keys: impl RangeBounds<Key>) -> Option<Verdict> {
        let Stamped { stamp, fresh_to, .. } = self.txns[txn];
        if fresh_to < stamp.time {
            return None;
        }
        let (key, _) = self.histories.range(keys).find(|(_, history)| {
            let next = history.old.get(history.old.partition_point(|(replaced, _)| *replaced < stamp));
            let writer = history.writer.map(|writer| (self.txns[writer].stamp, writer));
            let later =
                [next.map(|next| next.0), writer.filter(|it| !self.running.contains(it)).map(|it| it.0)];
            later.into_iter().flatten().any(|later| later > stamp && later.time <= fresh_to)
        })?;
        Some(Verdict::Abort(Conflict::Late { key: key.to_string() }))
    }

    /// The latest transaction before `txn` that waits to write `key`.
    fn queued_before(&self, txn: Slot, key: &Key) -> Option<Slot> {
        self.queued.first()?;
        let (its_key, _, slot) = self.queued.range(..(key.clone(), self.txns[txn].stamp, txn)).next_back()?;
        (its_key == key).then_some(*slot)
    }

    fn leave_queue(&mut self, txn: Slot) {
        if let Some(key) = self.txns[txn].queued.take() {
            self.queued.remove(&(key, self.txns[txn].stamp, txn));
        }
    }

    fn stop_running(&mut self, txn: Slot) {
        self.leave_queue(txn);
        let entry = (self.txns[txn].stamp, txn);
        self.running.remove(&entry);
        self.starving.remove(&entry);
    }

    /// Collects garbage. Each call handles a few times as many items as were added since the last, so it
    /// keeps up and never takes long.
    fn collect(&mut self) {
        let earliest = self.running.first().map(|&(stamp, _)| stamp);
        for _ in 0..4 * (self.garbage.len() - self.collected) + 16 {
            let over = self.garbage.len() > GRACE.0 || self.old_bytes > GRACE.1;
            let due = |(stamp, _): &mut (Stamp, Garbage)| over && earliest.is_none_or(|first| *stamp < first);
            let Some((stamp, garbage)) = self.garbage.pop_front_if(due) else { break };
            self.horizon = self.horizon.max(stamp);
            match garbage {
                Garbage::Scan(span) => {
                    self.scanned.update(&span, |at| if at <= stamp { Stamp::ZERO } else { at })
                }
                Garbage::Version(key) => {
                    let version = self.histories.get_mut(&key).and_then(|history| history.old.pop_front());
                    self.old_bytes -= version.and_then(|(_, value)| value).map_or(0, |value| value.len());
                }
                Garbage::History(key) => {
                    let Entry::Occupied(entry) = self.histories.entry(key) else { continue };
                    let history = entry.get();
                    let latest = history.read.max(history.written);
                    if latest <= stamp && history.writer.is_none() && history.old.is_empty() {
                        entry.remove();
                    } else {
                        self.garbage.push_back((latest.max(stamp), Garbage::History(entry.key().clone())));
                    }
                }
            }
        }
        self.collected = self.garbage.len();
    }
}

impl Scheduler for TimestampOrdering {
    fn begin(&mut self, txn: Slot, attempt: Attempt) -> bool {
        self.txns.reach(txn).stamp = attempt.id;
        self.txns[txn].fresh_to = 0;
        if attempt.id < self.horizon {
            return false;
        }
        self.running.insert((attempt.id, txn));
        if attempt.is_starving() {
            self.starving.insert((attempt.id, txn));
        }
        true
    }

    fn insist_on_fresh(&mut self, txn: Slot, time: u64) {
        self.txns[txn].fresh_to = time;
    }

    fn read(&mut self, txn: Slot, key: &Key, _: &mut Signals) -> Verdict {
        let stamp = self.txns[txn].stamp;
        if let Some(verdict) = self.give_way(stamp).or_else(|| self.too_stale(txn, key..=key)) {
            return verdict;
        }
        let queued = self.queued_before(txn, key);
        let (history, txns) = self.history(key, stamp);
        let writer = history.writer.filter(|&writer| txns[writer].stamp < stamp);
        if let Some(writer) = queued.filter(|_| history.writer != Some(txn)).or(writer) {
            return Verdict::behind(writer, key);
        }
        history.read = history.read.max(stamp);
        Verdict::Go
    }

    fn scan(&mut self, txn: Slot, span: &Span, _: &mut Signals) -> Verdict {
        let stamp = self.txns[txn].stamp;
        if let Some(verdict) = self.give_way(stamp).or_else(|| self.too_stale(txn, span.clone())) {
            return verdict;
        }
        for (key, history) in self.histories.range(span.clone()) {
            if let Some(writer) = history.writer.filter(|&writer| self.txns[writer].stamp < stamp) {
                return Verdict::behind(writer, key);
            }
        }
        self.scanned.update(span, |at| at.max(stamp));
        self.garbage.push_back((stamp, Garbage::Scan(Box::new(span.clone()))));
        Verdict::Go
    }

    fn write(&mut self, txn: Slot, key: &Key, _: &mut Signals) -> Verdict {
        let (stamp, scanned) = (self.txns[txn].stamp, self.scanned.get(key));
        if let Some(wait) = self.give_way(stamp) {
            return wait;
        }
        self.leave_queue(txn);
        let queued = self.queued_before(txn, key);
        let (history, txns) = self.history(key, stamp);
        let writing = history.writer.map_or(Stamp::ZERO, |writer| txns[writer].stamp);
        match queued.or(history.writer) {
            _ if history.writer == Some(txn) => Verdict::Go,
            _ if stamp < history.read.max(history.written).max(scanned).max(writing) => {
                Verdict::Abort(Conflict::Late { key: key.to_string() })
            }
            Some(ahead) => {
                self.txns[txn].queued = Some(key.clone());
                self.queued.insert((key.clone(), stamp, txn));
                Verdict::behind(ahead, key)
            }
            None => {
                history.writer = Some(txn);
                self.txns[txn].writing.push(key.clone());
                Verdict::Go
            }
        }
    }

    fn version(&self, txn: Slot, key: &Key) -> Option<Option<Bytes>> {
        self.histories.get(key)?.version_at(self.txns[txn].stamp)
    }

    fn versions(&self, txn: Slot, span: &Span) -> Vec<(Key, Option<Bytes>)> {
        let (stamp, histories) = (self.txns[txn].stamp, self.histories.range(span.clone()));
        histories.filter_map(|(key, history)| Some((key.clone(), history.version_at(stamp)?))).collect()
    }

    /// No reads are logged: after a restart, the horizon keeps out every writer that could invalidate them.
    fn reads(&self, _: Slot) -> Reads {
        Reads::default()
    }

    fn prepare(&mut self, txn: Slot, _: &[Change]) {
        self.stop_running(txn);
    }

    fn restore(&mut self, txn: Slot, attempt: Attempt, _: &Reads, changes: &[Change]) {
        self.txns.reach(txn).stamp = attempt.id;
        for change in changes {
            self.history(&change.key, attempt.id).0.writer = Some(txn);
            self.txns[txn].writing.push(change.key.clone());
        }
    }

    fn finish(&mut self, txn: Slot, changes: &[Change], _: &mut Signals) {
        self.stop_running(txn);
        let state = &mut self.txns[txn];
        for key in state.writing.drain(..) {
            let history = self.histories.get_mut(&key).expect("a history with a writer is kept");
            history.writer = None;
            if let Ok(at) = changes.binary_search_by(|change| change.key.cmp(&key)) {
                let old = changes[at].old.clone();
                self.old_bytes += old.as_ref().map_or(0, |value| value.len());
                history.written = state.stamp;
                history.old.push_back((state.stamp, old));
                self.garbage.push_back((state.stamp, Garbage::Version(key)));
            }
        }
        state.writing.shrink_to(256);
        self.collect();
    }

    fn cancel(&mut self, txn: Slot, _: &mut Signals) {
        self.leave_queue(txn);
    }

    fn head_of_queue(&self, key: &Key) -> Option<Slot> {
        self.histories.get(key)?.writer
    }

    fn work(&self, txn: Slot) -> u64 {
        self.txns[txn].writing.len() as u64
    }
}
