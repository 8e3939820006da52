//! Concurrency control: who may read or write a key now, who waits, and who is aborted.
//!
//! Under every scheduler, writes stay private until the commit, and a key has at most one prepared
//! writer. So the log is the same for all three, and holds each key's versions in order.

mod footprint;
mod hot_keys;
mod locking;
mod optimistic;
mod slot;
mod timestamp;

use serde::{Deserialize, Serialize};

pub(crate) use self::locking::Locking;
pub(crate) use self::optimistic::Optimistic;
pub(crate) use self::slot::{PerSlot, Slot, Slots};
pub(crate) use self::timestamp::TimestampOrdering;
use crate::kv::bytes::Bytes;
use crate::kv::key::{Key, Span};
use crate::kv::writes::WriteSet;
use crate::store::lock::Level;
use crate::store::tables::Change;
use crate::{Attempt, Conflict, Error};

/// How a store keeps transactions apart. Each way is serializable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Concurrency {
    /// Two-phase locking. Conflicts wait, so little work is thrown away.
    #[default]
    Locking,
    /// Optimistic control. Transactions take no locks, and conflicts abort at the commit.
    Optimistic,
    /// Multiversion timestamp ordering. Readers see old versions, and never abort.
    Timestamp,
}

impl std::str::FromStr for Concurrency {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let mut all = [Self::Locking, Self::Optimistic, Self::Timestamp].into_iter();
        let named = all.find(|it| format!("{it:?}").eq_ignore_ascii_case(name.trim()));
        named.ok_or_else(|| {
            Error::Invalid(format!("{name:?} is not one of locking, optimistic and timestamp"))
        })
    }
}

/// The effects of one step on waiting transactions, which the engine has to carry out.
#[derive(Default)]
pub(crate) struct Signals {
    /// The transactions whose waits are over, and which should ask again.
    pub(crate) woken: Vec<Slot>,
    /// The transactions that must be aborted.
    pub(crate) victims: Vec<(Slot, Conflict)>,
}

pub(crate) enum Verdict {
    Go,
    Wait(Blocked),
    Abort(Conflict),
    /// The call is refused, and the transaction stays open.
    Refuse(Error),
}

#[derive(PartialEq)]
pub(crate) struct Blocked {
    pub(crate) on: Level,
    /// The transaction whose prepare or end finishes the wait. If there is none, the scheduler ends it with a
    /// signal.
    pub(crate) behind: Option<Slot>,
}

impl Verdict {
    fn behind(other: Slot, key: &Key) -> Self {
        Self::Wait(Blocked { on: Level::Record(key.clone()), behind: Some(other) })
    }
}

/// What a prepared branch has read, and nobody may change before it ends.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Reads {
    pub(crate) keys: Vec<Key>,
    pub(crate) spans: Vec<Span>,
}

pub(crate) trait Scheduler: Send {
    /// Returns `false` if the timestamp is too old to be served.
    fn begin(&mut self, txn: Slot, attempt: Attempt) -> bool;

    /// Makes `txn` abort rather than read a version older than a commit that this store had at logical time
    /// `time`.
    fn insist_on_fresh(&mut self, _txn: Slot, _time: u64) {}

    /// Makes `txn` wait for others where it would be aborted only so that no deadlock can form.
    fn wait_for_anyone(&mut self, _txn: Slot) {}

    /// Says that `txn` will write nothing.
    fn only_reads(&mut self, _txn: Slot) {}

    fn read(&mut self, txn: Slot, key: &Key, signals: &mut Signals) -> Verdict;

    /// Reads a range within one table, the keys that are absent too.
    fn scan(&mut self, txn: Slot, span: &Span, signals: &mut Signals) -> Verdict;

    /// Says that all of a range is about to be [scanned](Self::scan), in pieces.
    fn begin_scan(&mut self, _txn: Slot, _span: &Span, _signals: &mut Signals) -> Verdict {
        Verdict::Go
    }

    fn write(&mut self, txn: Slot, key: &Key, signals: &mut Signals) -> Verdict;

    /// What `txn` sees of a key, if that isn't the latest committed value.
    fn version(&self, _txn: Slot, _key: &Key) -> Option<Option<Bytes>> {
        None
    }

    /// Like [`version`](Self::version), for each key in a range.
    fn versions(&self, _txn: Slot, _span: &Span) -> Vec<(Key, Option<Bytes>)> {
        Vec::new()
    }

    /// Decides whether `txn` may commit or prepare. If it may, that happens before any other step.
    fn validate(&mut self, _txn: Slot, _writes: &WriteSet) -> Verdict {
        Verdict::Go
    }

    /// The reads of `txn` that must be logged with its prepare, so that [`restore`](Self::restore) can
    /// protect them.
    fn reads(&self, txn: Slot) -> Reads;

    /// From now on `txn` must stay able to commit, whatever others do.
    fn prepare(&mut self, txn: Slot, changes: &[Change]);

    /// Brings back a prepared branch after a restart.
    fn restore(&mut self, txn: Slot, attempt: Attempt, reads: &Reads, changes: &[Change]);

    /// Ends `txn`. `changes` are what it has committed, and are empty if it aborted.
    fn finish(&mut self, txn: Slot, changes: &[Change], signals: &mut Signals);

    /// `txn` no longer wants what it was waiting for.
    fn cancel(&mut self, _txn: Slot, _signals: &mut Signals) {}

    /// `txn` will not read this again.
    fn release(&mut self, _txn: Slot, _level: &Level, _signals: &mut Signals) {}

    /// The transactions that `txn` waits for, if its wait names no single one in [`Blocked::behind`].
    fn blockers(&self, _txn: Slot) -> Vec<Slot> {
        Vec::new()
    }

    /// The transaction that all those wait for who are queued for `key`, each [behind](Blocked::behind) the last.
    fn head_of_queue(&self, _key: &Key) -> Option<Slot> {
        None
    }

    /// Whether `txn` may be among the [`blockers`](Self::blockers) of another transaction.
    fn is_waited_for(&self, _txn: Slot) -> bool {
        false
    }

    /// How much an abort of `txn` would throw away.
    fn work(&self, _txn: Slot) -> u64 {
        0
    }
}
