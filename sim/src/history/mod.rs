//! Checks that a history of transactions is serializable, and names the anomaly if it isn't.
//!
//! Following Adya, each committed transaction is a vertex, and T comes before U if U overwrote what T
//! wrote (*ww*), read what T wrote (*wr*), or overwrote what T read (*rw*). A cycle means that no
//! serial order explains the history, and the kinds of its edges name the anomaly.
//!
//! The checker sees only what clients saw, so the workload has to make that telling:
//!
//! - Every write of a key has a value of its own, which shows whose write a read saw.
//! - A transaction reads a key before it writes it, which shows the order of the key's versions. For
//!   blind writes, give the order with [`History::order`].
//! - Every key starts absent. Once a key has been deleted, finding it absent no longer says which
//!   version was read, and such reads are passed over.
//!
//! What can't be told adds no edge, so an anomaly that is reported is real.
//!
//! ```
//! use entente_sim::history::{AnomalyKind, History, Outcome, Record};
//!
//! // Each sees that the other is not on leave, and takes leave.
//! let mut history = History::new();
//! for (name, own, other) in [("T1", "ann", "bob"), ("T2", "bob", "ann")] {
//!     let mut record = Record::new(name);
//!     record.read(other, None).write(own, Some(1));
//!     history.add(record, Outcome::Committed);
//! }
//! assert_eq!(history.check().unwrap_err().kind, AnomalyKind::G2Item);
//! ```

mod cycles;
mod edges;

use std::fmt;
use std::ops::{Bound, RangeBounds};

/// What one transaction did and saw, in order. `None` is an absent key.
#[derive(Clone, Debug)]
pub struct Record<K> {
    name: String,
    steps: Vec<Operation<K>>,
}

#[derive(Clone, Debug)]
enum Operation<K> {
    Read(K, Option<u64>),
    Write(K, Option<u64>),
    Scan((Bound<K>, Bound<K>), Vec<(K, u64)>),
}

impl<K: Clone> Record<K> {
    /// A transaction that has done nothing. Reports call it `name`.
    pub fn new(name: impl fmt::Display) -> Self {
        Self { name: name.to_string(), steps: Vec::new() }
    }

    /// It read `value` from `key`.
    pub fn read(&mut self, key: K, value: Option<u64>) -> &mut Self {
        self.steps.push(Operation::Read(key, value));
        self
    }

    /// It wrote `value` to `key`.
    pub fn write(&mut self, key: K, value: Option<u64>) -> &mut Self {
        self.steps.push(Operation::Write(key, value));
        self
    }

    /// It found `rows` in `range`, and no others.
    pub fn scan(
        &mut self,
        range: impl RangeBounds<K>,
        rows: impl IntoIterator<Item = (K, u64)>,
    ) -> &mut Self {
        let range = (range.start_bound().cloned(), range.end_bound().cloned());
        self.steps.push(Operation::Scan(range, rows.into_iter().collect()));
        self
    }
}

/// What a transaction's client was told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It committed.
    Committed,
    /// It aborted.
    Aborted,
    /// It counts as committed if one that committed saw its writes.
    Unknown,
}

/// Finished transactions, in any order.
#[derive(Clone, Debug)]
pub struct History<K> {
    records: Vec<(Record<K>, Outcome)>,
    orders: Vec<(K, Vec<u64>)>,
}

impl<K> Default for History<K> {
    fn default() -> Self {
        Self { records: Vec::new(), orders: Vec::new() }
    }
}

impl<K: Clone + Ord + fmt::Debug> History<K> {
    /// A history with no transactions.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a transaction.
    pub fn add(&mut self, record: Record<K>, outcome: Outcome) {
        self.records.push((record, outcome));
    }

    /// Says that `key` took these values in this order.
    pub fn order(&mut self, key: K, values: impl IntoIterator<Item = u64>) {
        self.orders.push((key, values.into_iter().collect()));
    }

    /// Finds an anomaly, if there is one. Of several cycles it reports one of the gravest kind.
    pub fn check(&self) -> Result<(), Anomaly> {
        let edges = edges::derive(self)?;
        let Some((kind, cycle)) = cycles::find(self.records.len(), &edges) else { return Ok(()) };
        let name = |txn: usize| &self.records[txn].0.name;
        let tell = |edge: &&edges::Edge<'_, K>| {
            let (from, to, key) = (name(edge.from), name(edge.to), edge.key);
            match edge.kind {
                edges::Dependency::Overwrites => format!("{to} overwrote {from}'s {key:?}"),
                edges::Dependency::Reads => format!("{to} read {from}'s {key:?}"),
                edges::Dependency::Outdates => format!("{from} read {key:?} before {to} wrote it"),
                edges::Dependency::Phantom => format!("{from} scanned past {key:?} before {to} inserted it"),
            }
        };
        Err(Anomaly { kind, story: cycle.iter().map(tell).collect::<Vec<_>>().join("; ") })
    }
}

/// Why a history is not serializable.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Anomaly {
    /// Its name.
    pub kind: AnomalyKind,
    /// Who did what to which keys.
    pub story: String,
}

/// The anomalies, by Adya's names where he has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum AnomalyKind {
    /// The workload wrote one value to a key twice, so the history can't be checked.
    Ambiguous,
    /// A read saw a value that nobody wrote, or a scan saw a row outside its range.
    Garbage,
    /// A transaction didn't see its own write, or saw one that it had yet to make.
    Internal,
    /// Dirty write: a cycle of ww edges.
    G0,
    /// Aborted read.
    G1a,
    /// Intermediate read: of a value that its writer went on to replace.
    G1b,
    /// Circular information flow: a cycle of ww and wr edges.
    G1c,
    /// Lost update: two transactions read one version of a key, and both wrote the key.
    P4,
    /// Read skew: a cycle with one rw edge. An observed transaction that vanishes (OTV), and a scan that
    /// changes when it is repeated (PMP), are of this kind.
    GSingle,
    /// Write skew: a cycle with several rw edges.
    G2Item,
    /// Write skew that needs a phantom.
    G2,
}

impl fmt::Display for Anomaly {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.kind {
            AnomalyKind::Ambiguous => "a history that can't be checked",
            AnomalyKind::Garbage => "a read of garbage",
            AnomalyKind::Internal => "a transaction at odds with itself",
            AnomalyKind::G0 => "G0, a dirty write",
            AnomalyKind::G1a => "G1a, an aborted read",
            AnomalyKind::G1b => "G1b, an intermediate read",
            AnomalyKind::G1c => "G1c, circular information flow",
            AnomalyKind::P4 => "P4, a lost update",
            AnomalyKind::GSingle => "G-single, read skew",
            AnomalyKind::G2Item => "G2-item, write skew",
            AnomalyKind::G2 => "G2, write skew through a phantom",
        };
        write!(f, "{name}: {}", self.story)
    }
}

impl std::error::Error for Anomaly {}

#[cfg(test)]
mod tests;
