//! Keys that expire.
//!
//! Deadlines are rows like any others, under keys that no table has. So they count towards the quota, and snapshots
//! and backups carry them:
//!
//! | Key | In a transaction's writes | In the rows |
//! |---|---|---|
//! | [`MARK`] and a key | The milliseconds that the key is to live | Its deadline on the expiry clock |
//! | `MARK` alone | The keys that it writes keep their deadlines | The expiry clock, while any key has a deadline |
//!
//! The expiry clock must never run fast. Each entry of the log begins with a [`Reading`] of its leader's monotonic
//! clock, and the expiry clock moves on only by the difference between two readings of one leader. A key's deadline
//! counts from a reading that was taken after its commit was sent. So wall clocks play no part, and the time that a
//! failover takes isn't counted at all.

use std::sync::Arc;
use std::time::Duration;

use entente_txn::internal::{Bytes, Key, WriteSet};
use rpds::RedBlackTreeSetSync;
use serde::{Deserialize, Serialize};

use super::data::Data;
use super::rows::{Row, Rows};

const MARK: u8 = 0xFE;
/// One revision deletes no more expired keys once they come to this many bytes.
const MAX_DELETED: usize = 256 << 10;
/// By how many milliseconds the deadline of a key is put off while a transaction needs it.
const POSTPONEMENT: u64 = 250;

/// What a leader's monotonic clock read when it made a proposal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Reading {
    pub(crate) term: u64,
    /// It tells apart two runs of the leader's process, since a clock starts afresh and a term may not.
    pub(crate) run: u64,
    pub(crate) millis: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Clock {
    now: u64,
    last: Reading,
}

/// What the rows say of expiry, in a form that is quick to use.
#[derive(Clone, Debug, Default)]
pub(super) struct Expiries {
    by_deadline: RedBlackTreeSetSync<(u64, Key)>,
    clock: Clock,
}

/// The write by which a transaction gives `key` this many milliseconds to live.
pub(crate) fn expiry_of(key: &Key, millis: u64) -> (Key, Option<Bytes>) {
    (Key::marked(MARK, Some(key)), Some(millis.to_be_bytes()[..].into()))
}

/// The write by which a transaction leaves the deadlines of the keys that it sets as they are.
pub(crate) fn keeping_expiries() -> (Key, Option<Bytes>) {
    (clock_key(), None)
}

/// Whether a key is one of those that this module keeps, and no table's.
#[inline]
pub(crate) fn is_of_expiry(key: &Key) -> bool {
    key.has_mark(MARK)
}

fn clock_key() -> Key {
    Key::marked(MARK, None)
}

fn number(bytes: &[u8]) -> Option<u64> {
    bytes.try_into().ok().map(u64::from_be_bytes)
}

impl Rows {
    /// Whether any key has a deadline.
    pub(crate) fn has_expiries(&self) -> bool {
        self.get(&clock_key()).is_some()
    }
}

impl Expiries {
    /// Takes note of a row from a snapshot or a backup.
    #[inline]
    pub(super) fn load(&mut self, key: &Key, row: &Row) {
        if is_of_expiry(key) {
            match key.unmarked() {
                Some(key) => number(&row.value)
                    .into_iter()
                    .for_each(|at| self.by_deadline.insert_mut((at, key.clone()))),
                None => self.clock = postcard::from_bytes(&row.value).unwrap_or_default(),
            }
        }
    }
}

impl Data {
    /// Takes the rows of a backup. Each key has the time left that it had there.
    pub(crate) fn restore_rows(&mut self, rows: Rows) {
        rows.scan(&(clock_key()..Key::everything().end)).for_each(|(key, row)| self.expiries.load(key, row));
        // The terms of the new cluster begin again.
        (self.rows, self.expiries.clock.last) = (rows, Reading::default());
        self.store_clock();
    }

    /// The time on the expiry clock until the first deadline, and the reading that it counts from.
    pub(crate) fn next_expiry(&self) -> Option<(Duration, Reading)> {
        let Expiries { by_deadline, clock } = &self.expiries;
        by_deadline.first().map(|(at, _)| (Duration::from_millis(at.saturating_sub(clock.now)), clock.last))
    }

    pub(super) fn on_reading(&mut self, reading: Reading) {
        let Expiries { by_deadline, clock: Clock { now, last } } = &mut self.expiries;
        if by_deadline.is_empty() {
            (*now, *last) = (0, reading);
            return;
        }
        // A reading that reaches the log after a later one is ignored.
        if (reading.term, reading.run) == (last.term, last.run) {
            *now = now.saturating_add(reading.millis.saturating_sub(last.millis));
            last.millis = last.millis.max(reading.millis);
        } else if reading.term >= last.term {
            *last = reading;
        }
        self.store_clock();
    }

    fn store_clock(&mut self) {
        if self.expiries.by_deadline.is_empty() {
            return self.rows.remove(&clock_key());
        }
        let clock = postcard::to_stdvec(&self.expiries.clock).expect("numbers can be written to memory");
        self.rows.insert(clock_key(), Row { revision: 0, value: clock[..].into() });
    }

    fn set_deadline(&mut self, key: &Key, deadline: Option<u64>) {
        let marked = Key::marked(MARK, Some(key));
        if let Some(old) = self.rows.get(&marked).and_then(|row| number(&row.value)) {
            self.expiries.by_deadline.remove_mut(&(old, key.clone()));
            self.rows.remove(&marked);
        }
        if let Some(deadline) = deadline {
            self.expiries.by_deadline.insert_mut((deadline, key.clone()));
            self.rows.insert(marked, Row { revision: 0, value: deadline.to_be_bytes()[..].into() });
        }
    }

    /// Sets and clears deadlines as a transaction's `writes` say, and gives the writes that are left.
    #[inline]
    pub(super) fn apply_expiries(&mut self, writes: &Arc<WriteSet>, keeps: bool) -> Arc<WriteSet> {
        let is_plain = writes.last_key_value().is_none_or(|(key, _)| !is_of_expiry(key));
        if is_plain && self.expiries.by_deadline.is_empty() {
            return writes.clone();
        }
        let plain = match is_plain {
            true => writes.clone(),
            false => {
                Arc::new(writes.range(..clock_key()).map(|(key, it)| (key.clone(), it.clone())).collect())
            }
        };
        let keeps = keeps || writes.contains_key(&clock_key());
        for (key, _) in plain.iter().filter(|(_, value)| value.is_none() || !keeps) {
            self.set_deadline(key, None);
        }
        for (marked, millis) in writes.range(clock_key()..) {
            let Some((key, millis)) = marked.unmarked().zip(millis.as_deref().and_then(number)) else {
                continue;
            };
            if plain.get(&key).map_or_else(|| self.rows.get(&key).is_some(), Option::is_some) {
                self.set_deadline(&key, Some(self.expiries.clock.now.saturating_add(millis)));
            }
        }
        self.store_clock();
        plain
    }

    /// The deletion of up to `limit` keys whose time is up. It puts off those that a prepared transaction, or a
    /// starving one, needs to stay as they are.
    pub(super) fn expired(&mut self, limit: usize) -> WriteSet {
        let (now, mut deleted, mut size) = (self.expiries.clock.now, WriteSet::new(), 0);
        let due = self.expiries.by_deadline.iter().take_while(|(at, _)| *at <= now).take(limit);
        let (needed, free): (Vec<_>, Vec<_>) =
            due.map(|(_, key)| key.clone()).partition(|key| self.is_needed(key));
        // If nearly all are needed, as by a scan, putting them off again and again must take only a part of the
        // leader's time.
        let rest = if needed.len() > limit / 2 { self.expiries.by_deadline.size() as u64 / 20 } else { 0 };
        needed.iter().for_each(|key| self.set_deadline(key, Some(now.saturating_add(POSTPONEMENT + rest))));
        for key in free {
            if size < MAX_DELETED {
                size += key.len();
                deleted.insert(key, None);
            }
        }
        deleted
    }
}
