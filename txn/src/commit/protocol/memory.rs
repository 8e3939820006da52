//! What a coordinator keeps across restarts.
//!
//! Presumed abort reads the lack of a commit record as an abort. That is sound only for a life whose log this
//! is, so each life is recorded before it asks anyone to prepare, and an empty log presumes nothing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use entente_core::Incarnation;
use serde::{Deserialize, Serialize};

use super::Cx;
use crate::TransactionId;
use crate::commit::Site;
use crate::ledger::Ledger;

/// The most lives that are remembered. Only those that began a transaction count.
const MAX_LIVES: usize = 1 << 14;
/// The log is rewritten when it has this many more records than twice what it needs.
const SLACK: usize = if cfg!(test) { 32 } else { 1 << 14 };

/// The order of the variants, and of their fields, is the stored format.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(in crate::commit) enum Record {
    /// It replaces any earlier record of the same life.
    Life(Life),
    /// The decision, with the sites that must hear it.
    Commit(TransactionId, Vec<Site>),
    /// It committed, and nobody is left to tell.
    End(TransactionId),
    /// The commits that are still remembered, when the log is rewritten.
    Committed(Ledger),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(in crate::commit) struct Life {
    pub(super) incarnation: Incarnation,
    /// Whether its decisions are in the shared log instead.
    pub(super) shared: bool,
    /// The sites that it has let commit in one phase, of which this log says nothing.
    pub(super) delegates: BTreeSet<Site>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Memory {
    /// Oldest first.
    lives: VecDeque<Life>,
    /// For each commit in this log, the sites that were prepared, until all have confirmed it.
    pub(super) unfinished: BTreeMap<TransactionId, Vec<Site>>,
    pub(super) committed: Ledger,
    records: usize,
}

impl Memory {
    pub(super) fn life(&self, incarnation: Incarnation) -> Option<&Life> {
        self.lives.iter().rev().find(|life| life.incarnation == incarnation)
    }

    pub(super) fn has_committed(&self, id: TransactionId) -> bool {
        self.unfinished.contains_key(&id) || self.committed.has(id)
    }

    pub(super) fn apply(&mut self, record: Record) {
        self.records += 1;
        match record {
            Record::Life(life) => {
                self.lives.pop_back_if(|last| last.incarnation == life.incarnation);
                self.lives.push_back(life);
                if self.lives.len() > MAX_LIVES {
                    self.lives.pop_front();
                }
            }
            Record::Commit(id, sites) => drop(self.unfinished.insert(id, sites)),
            Record::End(id) => {
                self.unfinished.remove(&id);
                self.committed.add(id);
            }
            Record::Committed(ledger) => self.committed = ledger,
        }
    }

    /// Writes a record, and has it synced if it is `forced`. Either way it counts in memory at once.
    pub(super) fn write(&mut self, record: Record, forced: bool, cx: &mut Cx<'_>) {
        self.apply(record.clone());
        if self.records > SLACK + 2 * (self.lives.len() + self.unfinished.len() + self.committed.words()) {
            self.rewrite(cx);
        } else if forced {
            cx.persist(record);
        } else {
            cx.persist_lazily(record);
        }
    }

    fn rewrite(&mut self, cx: &mut Cx<'_>) {
        let mut records = vec![Record::Committed(self.committed.clone())];
        records.extend(self.lives.iter().cloned().map(Record::Life));
        records.extend(self.unfinished.iter().map(|(id, sites)| Record::Commit(*id, sites.clone())));
        self.records = records.len();
        cx.compact(records);
    }
}
