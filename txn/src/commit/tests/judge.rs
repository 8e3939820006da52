//! Holds what callers saw and were told against what the stores and the database have in the end.

use std::collections::{BTreeMap, BTreeSet};

use entente_core::NodeId;
use entente_sim::history::{self, History, Record};
use entente_sim::{Violation, demand};

use super::clients::Cell;
use super::world::{Cluster, Row, World};
use crate::commit::{Outcome, Site};
use crate::{Operations, TransactionId};

#[derive(Default)]
pub(super) struct Judge {
    pub(super) files: BTreeMap<TransactionId, File>,
    /// A write follows a read of its cell, so a cell's values rise in the order of its versions.
    values: u64,
    /// The latest value of each cell whose commit a caller has been told of.
    acknowledged: BTreeMap<Cell, u64>,
}

pub(super) struct File {
    record: Record<Cell>,
    /// What was acknowledged when it began, and a read that it made of something older.
    floor: BTreeMap<Cell, u64>,
    stale: Option<Cell>,
    written: Vec<(Cell, u64)>,
    /// Where it writes, once it has been asked to commit.
    pub(super) sites: Vec<Site>,
    pub(super) told: Option<Outcome>,
    /// What anyone has been told for sure.
    pub(super) said: Option<Outcome>,
    pub(super) wiped: bool,
}

impl Judge {
    fn file(&mut self, id: TransactionId) -> &mut File {
        self.files.get_mut(&id).expect("it has begun")
    }

    pub(super) fn begin(&mut self, id: TransactionId) {
        let (record, floor) = (Record::new(id), self.acknowledged.clone());
        let (stale, written, sites, told, said, wiped) = Default::default();
        self.files.insert(id, File { record, floor, stale, written, sites, told, said, wiped });
    }

    pub(super) fn read(&mut self, id: TransactionId, cell: Cell, value: Option<u64>) {
        let file = self.file(id);
        file.record.read(cell, value);
        file.stale = file.stale.or((value < file.floor.get(&cell).copied()).then_some(cell));
    }

    pub(super) fn scan(&mut self, id: TransactionId, node: u64, rows: BTreeMap<Cell, u64>) {
        let (file, range) = (self.file(id), (node, 0)..=(node, u8::MAX));
        let stale = file.floor.range(range.clone()).find(|(cell, floor)| rows.get(cell) < Some(floor));
        file.stale = file.stale.or(stale.map(|(cell, _)| *cell));
        file.record.scan(range, rows);
    }

    pub(super) fn write(&mut self, id: TransactionId, cell: Cell) -> u64 {
        self.values += 1;
        let (value, file) = (self.values, self.file(id));
        file.record.write(cell, Some(value));
        file.written.push((cell, value));
        value
    }

    pub(super) fn commit(&mut self, id: TransactionId, sites: Vec<Site>) {
        self.file(id).sites = sites;
    }

    pub(super) fn told(&mut self, id: TransactionId, outcome: Outcome) -> Result<(), Violation> {
        let file = self.file(id);
        file.told = Some(outcome);
        if outcome == Outcome::Committed {
            demand!(
                file.stale.is_none(),
                "{id} missed a write of {:?} that ended before it began",
                file.stale
            );
            for (cell, value) in file.written.clone() {
                let latest = self.acknowledged.entry(cell).or_default();
                *latest = value.max(*latest);
            }
        }
        self.said(id, outcome)
    }

    pub(super) fn said(&mut self, id: TransactionId, outcome: Outcome) -> Result<(), Violation> {
        let file = self.file(id);
        if outcome != Outcome::Unknown && !file.sites.is_empty() {
            let before = *file.said.get_or_insert(outcome);
            demand!(before == outcome, "{id} was said to have {before:?}, and then {outcome:?}");
        }
        Ok(())
    }

    pub(super) fn wiped(&mut self, node: NodeId) {
        self.files.iter_mut().filter(|(id, _)| id.origin.id == node).for_each(|(_, file)| file.wiped = true);
    }
}

impl World {
    /// What is still held or remembered as unfinished, on the nodes that are up or in the database.
    pub(super) fn unsettled(&self, sim: &Cluster) -> Option<String> {
        let busy = sim.ids().into_iter().find_map(|node| {
            let (store, two_phase) = (self.store(node)?, &sim.protocol(node)?.two_phase);
            let doubts: Vec<_> = two_phase.in_doubt(node).collect();
            let busy = !two_phase.is_idle() || !store.prepared().is_empty() || !store.waits().is_empty();
            busy.then(|| format!("node {node} is busy, with {doubts:?} and {:?}", store.waits()))
        });
        let prepared = self.database.iter().find(|(_, row)| **row == Row::Prepared);
        busy.or(prepared.map(|(id, _)| format!("{id} is still prepared in the database")))
    }

    /// Checks a world that has settled, and returns the transactions that took effect.
    pub(super) fn verdict(&self, sim: &Cluster) -> Result<BTreeSet<TransactionId>, Violation> {
        for protocol in sim.ids().into_iter().filter_map(|node| sim.protocol(node)) {
            let alarms = protocol.two_phase.heuristic_outcomes();
            demand!(alarms.is_empty(), "a heuristic outcome was reported: {alarms:?}");
        }
        let mut receipts = BTreeSet::new();
        for (node, store) in sim.ids().into_iter().filter_map(|node| Some((node, self.store(node)?))) {
            let mut txn = store.begin();
            txn.set_timeout(Some(std::time::Duration::ZERO));
            let rows =
                txn.scan("receipts", ..).map_err(|error| Violation::new(format!("node {node}: {error}")))?;
            let ids =
                rows.iter().map(|(key, _)| str::from_utf8(key).unwrap().parse::<TransactionId>().unwrap());
            receipts.extend(ids.map(|id| (id, node)));
        }
        let (mut history, mut effective) = (History::new(), BTreeSet::new());
        for (&id, file) in &self.judge.files {
            let has = |site: &&Site| match site.node() {
                Some(node) => receipts.contains(&(id, node)),
                None => self.database.get(&id) == Some(&Row::Committed),
            };
            let (with, without): (Vec<_>, Vec<_>) = file.sites.iter().partition(has);
            demand!(
                with.is_empty() || without.is_empty(),
                "{id} took effect at {with:?} but not at {without:?}"
            );
            let committed =
                !with.is_empty() || (file.sites.is_empty() && file.told == Some(Outcome::Committed));
            let truth = Outcome::from(Some(committed));
            demand!(
                file.said.is_none_or(|said| said == truth),
                "{id} has {truth:?}, and was said to have {:?}",
                file.said
            );
            effective.extend(committed.then_some(id));
            history.add(
                file.record.clone(),
                if committed { history::Outcome::Committed } else { history::Outcome::Aborted },
            );
        }
        history.check().map_err(|anomaly| Violation::new(anomaly.to_string()))?;
        Ok(effective)
    }
}
