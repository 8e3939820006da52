//! Derives, from what transactions saw, which of them must come before which.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::ops::{Bound, RangeBounds};

use super::{Anomaly, AnomalyKind, History, Operation, Outcome};

/// Why one transaction must come before another: Adya's ww, wr and rw edges, and rw through a scan.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dependency {
    Overwrites,
    Reads,
    Outdates,
    Phantom,
}

pub(super) struct Edge<'a, K> {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) kind: Dependency,
    pub(super) key: &'a K,
}

/// A version of a key is known by its writer. `None` is the absence that the key started with.
type Version = Option<usize>;

struct Versions<'a, K> {
    history: &'a History<K>,
    /// Who wrote each value.
    writers: BTreeMap<(&'a K, u64), usize>,
    /// For each key, what each transaction last wrote to it.
    last: BTreeMap<&'a K, BTreeMap<usize, Option<u64>>>,
}

/// A read of something other than the reader's own write.
struct Read<'a, K> {
    key: &'a K,
    version: Version,
    by_scan: bool,
}

fn anomaly<T>(kind: AnomalyKind, story: String) -> Result<T, Anomaly> {
    Err(Anomaly { kind, story })
}

impl<'a, K: Ord + Debug> Versions<'a, K> {
    fn new(history: &'a History<K>) -> Result<Self, Anomaly> {
        let mut versions = Self { history, writers: BTreeMap::new(), last: BTreeMap::new() };
        for (txn, (record, _)) in history.records.iter().enumerate() {
            for step in &record.steps {
                let Operation::Write(key, value) = step else { continue };
                versions.last.entry(key).or_default().insert(txn, *value);
                if let Some(value) = *value
                    && versions.writers.insert((key, value), txn).is_some()
                {
                    return anomaly(AnomalyKind::Ambiguous, format!("{value} was written to {key:?} twice"));
                }
            }
        }
        Ok(versions)
    }

    fn name(&self, txn: usize) -> &str {
        &self.history.records[txn].0.name
    }

    fn writer(&self, reader: usize, key: &'a K, value: u64) -> Result<usize, Anomaly> {
        let (kind, why) = match self.writers.get(&(key, value)) {
            None => (AnomalyKind::Garbage, "which nobody wrote".to_owned()),
            Some(&writer) if writer == reader => (AnomalyKind::Internal, "before it wrote that".to_owned()),
            Some(&writer) if self.history.records[writer].1 == Outcome::Aborted => {
                (AnomalyKind::G1a, format!("which the aborted {} wrote", self.name(writer)))
            }
            Some(&writer) if self.last[key][&writer] != Some(value) => {
                (AnomalyKind::G1b, format!("which {} replaced before it committed", self.name(writer)))
            }
            Some(&writer) => return Ok(writer),
        };
        anomaly(kind, format!("{} read {value} from {key:?}, {why}", self.name(reader)))
    }

    /// A scan reads every key in its range that anyone ever wrote.
    fn seen(&self, txn: usize, step: &'a Operation<K>) -> Result<BTreeMap<&'a K, Option<u64>>, Anomaly> {
        let mut seen = BTreeMap::new();
        match step {
            Operation::Read(key, value) => drop(seen.insert(key, *value)),
            Operation::Write(..) => {}
            Operation::Scan(range, rows) => {
                let from = self.last.range::<&K, _>((range.0.as_ref(), Bound::Unbounded));
                seen.extend(from.map(|(key, _)| (*key, None)).take_while(|(key, _)| range.contains(key)));
                for (key, value) in rows {
                    if !range.contains(key) {
                        let story = format!("{} found {key:?} in {range:?}", self.name(txn));
                        return anomaly(AnomalyKind::Garbage, story);
                    }
                    seen.insert(key, Some(*value));
                }
            }
        }
        Ok(seen)
    }

    fn reads(&self, txn: usize, deleted: &BTreeSet<&K>) -> Result<Vec<Read<'a, K>>, Anomaly> {
        let (mut own, mut reads) = (BTreeMap::new(), Vec::new());
        for step in &self.history.records[txn].0.steps {
            if let Operation::Write(key, value) = step {
                own.insert(key, *value);
            }
            let by_scan = matches!(step, Operation::Scan(..));
            for (key, value) in self.seen(txn, step)? {
                match (own.get(key), value) {
                    (Some(wrote), _) if *wrote != value => {
                        let story =
                            format!("{} wrote {wrote:?} to {key:?}, and read {value:?}", self.name(txn));
                        return anomaly(AnomalyKind::Internal, story);
                    }
                    (None, Some(value)) => {
                        reads.push(Read { key, version: Some(self.writer(txn, key, value)?), by_scan })
                    }
                    (None, None) if !deleted.contains(key) => {
                        reads.push(Read { key, version: None, by_scan })
                    }
                    _ => {}
                }
            }
        }
        Ok(reads)
    }

    /// The reads of each transaction that is known to have committed.
    fn committed(&self) -> Result<BTreeMap<usize, Vec<Read<'a, K>>>, Anomaly> {
        let outcome = |txn: usize| self.history.records[txn].1;
        let deletes =
            |(&txn, value): (&usize, &Option<u64>)| value.is_none() && outcome(txn) != Outcome::Aborted;
        let deleted =
            self.last.iter().filter(|(_, last)| last.iter().any(deletes)).map(|(key, _)| *key).collect();
        let mut next: Vec<usize> = (0..self.history.records.len()).collect();
        next.retain(|&txn| outcome(txn) == Outcome::Committed);
        let mut committed = BTreeMap::new();
        while let Some(txn) = next.pop() {
            if let std::collections::btree_map::Entry::Vacant(entry) = committed.entry(txn) {
                let reads = entry.insert(self.reads(txn, &deleted)?);
                next.extend(reads.iter().filter_map(|read| read.version));
            }
        }
        Ok(committed)
    }
}

pub(super) fn derive<K: Ord + Debug>(history: &History<K>) -> Result<Vec<Edge<'_, K>>, Anomaly> {
    let versions = Versions::new(history)?;
    let committed = versions.committed()?;
    // Which versions are known to come after which.
    let mut later = BTreeMap::<(&K, Version), BTreeSet<usize>>::new();
    for (&txn, reads) in &committed {
        for read in reads
            .iter()
            .filter(|read| versions.last.get(read.key).is_some_and(|last| last.contains_key(&txn)))
        {
            let writers = later.entry((read.key, read.version)).or_default();
            writers.insert(txn);
            if let Some(&other) = writers.first().filter(|&&other| other != txn) {
                let (first, second, key) = (versions.name(other), versions.name(txn), read.key);
                return anomaly(
                    AnomalyKind::P4,
                    format!("{first} and {second} replaced the same version of {key:?}"),
                );
            }
        }
    }
    let mut edges = Vec::new();
    for (key, values) in &history.orders {
        let writers = values.iter().filter_map(|&value| versions.writers.get(&(key, value)).copied());
        let writers: Vec<usize> = writers.filter(|writer| committed.contains_key(writer)).collect();
        for pair in writers.windows(2).filter(|pair| pair[0] != pair[1]) {
            later.entry((key, Some(pair[0]))).or_default().insert(pair[1]);
            edges.push(Edge { from: pair[0], to: pair[1], kind: Dependency::Overwrites, key });
        }
    }
    // A version with no known forerunner still comes after the first absence.
    let placed: BTreeSet<(&K, usize)> = later
        .iter()
        .flat_map(|(&(key, _), writers)| writers.iter().map(move |&writer| (key, writer)))
        .collect();
    for (&key, last) in &versions.last {
        let loose = last.keys().filter(|&txn| committed.contains_key(txn) && !placed.contains(&(key, *txn)));
        later.entry((key, None)).or_default().extend(loose);
    }
    for (&txn, reads) in &committed {
        for &Read { key, version, by_scan } in reads {
            edges.extend(version.map(|from| Edge { from, to: txn, kind: Dependency::Reads, key }));
            let kind = if by_scan && version.is_none() { Dependency::Phantom } else { Dependency::Outdates };
            let writers = later.get(&(key, version)).into_iter().flatten().filter(|&&to| to != txn);
            edges.extend(writers.map(|&to| Edge { from: txn, to, kind, key }));
        }
    }
    Ok(edges)
}
