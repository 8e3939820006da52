//! The replicated store's history as watches give it: the same on every node, with no gap and no repeat.

use std::collections::{BTreeMap, BTreeSet};

use entente::NodeId;
use entente_sim::{Violation, demand};

use super::{Rows, cell_index, number};

/// The keys that one transaction wrote, with their values.
type Writes = Vec<(Vec<u8>, Option<Vec<u8>>)>;

pub(crate) struct Revisions {
    /// The revision of the backup that the store was restored from.
    restored_from: Option<u64>,
    first_rows: Rows,
    /// Every revision, as the first watch to come to it saw it.
    changes: Vec<(u64, Writes)>,
    /// How many of those each node's watch has given, through restarts and wipes.
    seen: BTreeMap<NodeId, usize>,
}

impl Revisions {
    pub(crate) fn new(restored_from: Option<u64>, first_rows: Rows) -> Self {
        Self { restored_from, first_rows, changes: Vec::new(), seen: BTreeMap::new() }
    }

    /// The revision after which a node's watch goes on.
    pub(crate) fn position(&self, node: NodeId) -> u64 {
        self.after(self.seen.get(&node).copied().unwrap_or(0))
    }

    /// The last revision that any watch has given.
    pub(crate) fn latest(&self) -> u64 {
        self.after(self.changes.len())
    }

    fn after(&self, changes: usize) -> u64 {
        self.changes[..changes].last().map_or(self.restored_from.unwrap_or(0), |(revision, _)| *revision)
    }

    /// Takes the next change that a node's watch gave.
    pub(crate) fn watched(&mut self, node: NodeId, revision: u64, writes: Writes) -> Result<(), Violation> {
        let (after, seen, change) =
            (self.position(node), self.seen.entry(node).or_default(), (revision, writes));
        // A restored store goes on from a revision far above its backup's.
        let may_jump = *seen == 0 && self.restored_from.is_some() && revision > after;
        demand!(
            revision == after + 1 || may_jump,
            "the watch on node {node} went from {after} to {revision}"
        );
        match self.changes.get(*seen) {
            Some(first) => {
                demand!(*first == change, "nodes differ on revision {revision}: {first:?}, {change:?}")
            }
            None => self.changes.push(change),
        }
        *seen += 1;
        Ok(())
    }

    /// In words, how far a node's watch is behind `revision`, if it is.
    pub(crate) fn lag(&self, node: NodeId, revision: u64) -> Option<String> {
        let position = self.position(node);
        (position < revision).then(|| format!("the watch on node {node} stands at {position} of {revision}"))
    }

    /// The rows that the store must have at a revision.
    pub(crate) fn rows_at(&self, revision: u64) -> Rows {
        let writes =
            self.changes.iter().filter(|(at, _)| *at <= revision).flat_map(|(_, writes)| writes.clone());
        let written = writes.map(|(key, value)| (key, value.expect("no caller deletes")));
        self.first_rows.clone().into_iter().chain(written).collect()
    }

    /// The numbers of the transactions and the register writes that were applied. None may be there twice.
    pub(crate) fn applied(&self) -> Result<BTreeSet<u64>, Violation> {
        let mut applied = BTreeSet::new();
        for (_, value) in
            self.changes.iter().flat_map(|it| &it.1).filter(|(key, _)| cell_index(key).is_none())
        {
            let number = number(value.as_ref().expect("no caller deletes"));
            demand!(applied.insert(number), "write {number} was applied twice");
        }
        Ok(applied)
    }
}
