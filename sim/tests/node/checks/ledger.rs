//! Every try of every transaction. They must be atomic, serializable and fresh, and end as their callers were told.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use entente::{NodeId, Outcome, TransactionId};
use entente_sim::history::{self, History, Record};
use entente_sim::{Violation, demand};

use super::{Rows, cell_index, number};
use crate::plan::Role;

/// A place where a transaction can write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Site {
    Store(NodeId),
    Replica,
    Database,
}

/// A key that transactions read and update. A write follows a read of its cell and has a new, higher number, so a
/// cell's values rise in the order of its versions.
pub(crate) type Cell = (Site, u32);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    /// On the node's own store, with no coordinator.
    Local,
    /// Over nodes' stores and the outside database.
    Distributed,
    /// On the replicated store alone.
    Replicated,
    /// Over all of those.
    Mixed,
}

#[derive(Default)]
pub(crate) struct Ledger {
    /// One sequence numbers the tries, the values and the moments, so a lower number always came first.
    numbers: u64,
    tries: BTreeMap<u64, Try>,
    /// The tries whose callers are still at work.
    running: BTreeSet<u64>,
    /// For each cell, the moments at which its newest acknowledged value changed, with those values.
    acknowledged: BTreeMap<Cell, Vec<(u64, u64)>>,
    /// The moment at which each node last lost its storage.
    losses: BTreeMap<NodeId, u64>,
    /// The cells that a restored store began with.
    restored: Vec<(Cell, u64)>,
}

struct Try {
    id: TransactionId,
    kind: Kind,
    coordinator: Role,
    record: Record<Cell>,
    /// A cell of which it read an older value than was acknowledged before it began.
    stale: Option<Cell>,
    /// The values that are acknowledged along with its commit.
    values: Vec<(Cell, u64)>,
    /// Where it has left a receipt.
    sites: BTreeSet<Site>,
    /// Whether it was asked to commit.
    commits: bool,
    /// What its caller was told.
    told: Option<Outcome>,
    /// What anyone has been told for sure.
    said: Option<Outcome>,
}

impl Ledger {
    /// A ledger whose numbers are above `last_number`, for a replicated store that begins with `rows`.
    pub(crate) fn new(last_number: u64, rows: &Rows) -> Self {
        let cells =
            rows.iter().filter_map(|(key, value)| Some(((Site::Replica, cell_index(key)?), number(value))));
        let restored: Vec<_> = cells.collect();
        let acknowledged = restored.iter().map(|&(cell, value)| (cell, vec![(0, value)])).collect();
        Self { numbers: last_number, acknowledged, restored, ..Self::default() }
    }

    pub(crate) fn next_number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    /// How many tries have begun.
    pub(crate) fn count(&self) -> usize {
        self.tries.len()
    }

    fn entry(&mut self, number: u64) -> &mut Try {
        self.tries.get_mut(&number).expect("it has begun")
    }

    /// Begins a try on a node with the role `coordinator`, and returns its number.
    pub(crate) fn begin(&mut self, id: TransactionId, kind: Kind, coordinator: Role) -> u64 {
        let number = self.next_number();
        let (record, (stale, values, sites, commits, told, said)) = (Record::new(number), Default::default());
        self.tries
            .insert(number, Try { id, kind, coordinator, record, stale, values, sites, commits, told, said });
        self.running.insert(number);
        number
    }

    pub(crate) fn read(&mut self, number: u64, cell: Cell, value: Option<u64>) {
        self.saw(number, cell, value);
        self.entry(number).record.read(cell, value);
    }

    pub(crate) fn scan(&mut self, number: u64, site: Site, range: Range<u32>, rows: BTreeMap<Cell, u64>) {
        let range = (site, range.start)..(site, range.end);
        let cells: BTreeSet<_> = self
            .acknowledged
            .range(range.clone())
            .map(|(cell, _)| cell)
            .chain(rows.keys())
            .copied()
            .collect();
        cells.into_iter().for_each(|cell| self.saw(number, cell, rows.get(&cell).copied()));
        self.entry(number).record.scan(range, rows);
    }

    fn saw(&mut self, number: u64, cell: Cell, value: Option<u64>) {
        let earlier =
            self.acknowledged.get(&cell).and_then(|all| all.iter().rfind(|(moment, _)| *moment < number));
        let is_stale = value < earlier.map(|(_, value)| *value);
        let entry = self.entry(number);
        entry.stale = entry.stale.or(is_stale.then_some(cell));
        // The replicated store is linearizable, so what one reader has seen every later one must.
        entry.values.extend(value.filter(|_| cell.0 == Site::Replica).map(|value| (cell, value)));
    }

    /// Returns the value that a try is to write to a cell, which it has read.
    pub(crate) fn write(&mut self, number: u64, cell: Cell) -> u64 {
        let value = self.next_number();
        let entry = self.entry(number);
        entry.record.write(cell, Some(value));
        entry.values.push((cell, value));
        value
    }

    /// Notes that a try writes at a site, and says whether it has yet to leave its receipt there.
    pub(crate) fn writes_at(&mut self, number: u64, site: Site) -> bool {
        self.entry(number).sites.insert(site)
    }

    pub(crate) fn commits(&mut self, number: u64) {
        self.entry(number).commits = true;
    }

    /// Notes that a try's caller has been told, or has gone away.
    pub(crate) fn left(&mut self, number: u64) {
        self.running.remove(&number);
    }

    /// Takes what a try's caller was told.
    pub(crate) fn told(&mut self, number: u64, outcome: Outcome) -> Result<(), Violation> {
        let moment = self.next_number();
        let entry = self.entry(number);
        entry.told = Some(outcome);
        if outcome == Outcome::Committed {
            entry.demand_fresh(number)?;
            for (cell, value) in entry.values.clone() {
                let all = self.acknowledged.entry(cell).or_default();
                if all.last().is_none_or(|(_, last)| *last < value) {
                    all.push((moment, value));
                }
            }
        }
        self.said(number, outcome)
    }

    /// Takes what anyone was told about a try.
    pub(crate) fn said(&mut self, number: u64, outcome: Outcome) -> Result<(), Violation> {
        if outcome != Outcome::Unknown && self.is_remembered(number) {
            let entry = self.entry(number);
            let before = *entry.said.get_or_insert(outcome);
            demand!(
                before == outcome,
                "{number} ({}) was said to have {before:?}, and then {outcome:?}",
                entry.id
            );
        }
        Ok(())
    }

    pub(crate) fn lost_storage(&mut self, node: NodeId) {
        let moment = self.next_number();
        self.losses.insert(node, moment);
    }

    /// Whether a site has lost its storage since a try began.
    fn is_lost(&self, number: u64, site: Site) -> bool {
        matches!(site, Site::Store(node) if self.losses.get(&node) > Some(&number))
    }

    /// The outcome of a try that wrote nothing isn't stored, and that of one that wrote at one site only there.
    fn is_remembered(&self, number: u64) -> bool {
        let sites = &self.tries[&number].sites;
        sites.len() > 1 || sites.first().is_some_and(|site| !self.is_lost(number, *site))
    }

    /// Whether a try's coordinator has lost its log, if it ever had one on a disk.
    fn has_lost_its_log(&self, number: u64) -> bool {
        let entry = &self.tries[&number];
        !entry.coordinator.has_disk || self.is_lost(number, Site::Store(entry.id.origin.id))
    }

    /// Whether its coordinator's incarnation let a site commit alone that has been lost since. After a restart
    /// the coordinator doesn't know which transactions those were, so it asks that site about every one.
    fn needs_a_lost_site(&self, number: u64) -> bool {
        let origin = self.tries[&number].id.origin;
        self.tries.iter().any(|(other, it)| {
            it.id.origin == origin
                && it.sites.len() == 1
                && it.sites.iter().all(|site| self.is_lost(*other, *site))
        })
    }

    /// A try that is still running, in words.
    pub(crate) fn running(&self) -> Option<String> {
        let (number, entry) = self.tries.get_key_value(self.running.first()?)?;
        Some(format!("the {:?} transaction {number} ({}) is still running", entry.kind, entry.id))
    }

    /// The id and the kind of a try that anyone may ask about.
    pub(crate) fn question(&self, number: u64) -> Option<(TransactionId, Kind)> {
        let entry = self.tries.get(&number).filter(|it| it.commits && !it.sites.is_empty())?;
        Some((entry.id, entry.kind)).filter(|_| entry.kind != Kind::Local)
    }

    /// The latest tries, and those of the earlier ones whose outcome nobody has been told.
    pub(crate) fn worth_asking(&self) -> Vec<u64> {
        let recent = self.tries.iter().rev().take(200).enumerate();
        let open =
            recent.filter(|(age, (_, it))| it.said.is_none() || *age < 5).map(|(_, (number, _))| *number);
        open.filter(|number| self.question(*number).is_some()).collect()
    }

    /// The tries whose callers were told "unknown", and have a right to an answer that they have yet to get.
    pub(crate) fn unknown(&self, coordinators_forget: bool) -> Vec<u64> {
        let has_right = |number: u64| match self.question(number) {
            Some((_, Kind::Replicated)) => true,
            Some(_) if self.needs_a_lost_site(number) => false,
            Some(_) => !coordinators_forget && !self.has_lost_its_log(number) && self.is_remembered(number),
            None => false,
        };
        let open = self.tries.iter().filter(|(_, it)| it.told == Some(Outcome::Unknown) && it.said.is_none());
        open.map(|(number, _)| *number).filter(|number| has_right(*number)).collect()
    }

    /// If only an operator can end this transaction: its number, and its outcome if anyone has been told that.
    pub(crate) fn orphan(&self, id: TransactionId) -> Option<(u64, Option<Outcome>)> {
        let is_it = |it: &Try| it.id == id && matches!(it.kind, Kind::Distributed | Kind::Mixed);
        let (&number, entry) = self.tries.iter().find(|(_, it)| is_it(it))?;
        (!entry.coordinator.has_copy && self.has_lost_its_log(number)).then_some((number, entry.said))
    }

    /// Judges all tries, given the receipts that the sites hold in the end. It returns how many took effect.
    pub(crate) fn verdict(&self, receipts: &BTreeSet<(Site, u64)>) -> Result<usize, Violation> {
        let (mut history, mut effective, mut restore) = (History::new(), 0, Record::new("the restore"));
        self.restored.iter().for_each(|&(cell, value)| _ = restore.write(cell, Some(value)));
        history.add(restore, history::Outcome::Committed);
        for (&number, entry) in &self.tries {
            let (id, kept) = (entry.id, entry.sites.iter().filter(|site| !self.is_lost(number, **site)));
            let (with, without): (Vec<&Site>, Vec<_>) =
                kept.partition(|site| receipts.contains(&(**site, number)));
            demand!(
                with.is_empty() || without.is_empty(),
                "{number} ({id}) took effect at {with:?} but not at {without:?}"
            );
            demand!(
                with.is_empty() || entry.commits,
                "{number} ({id}) took effect, though it was never committed"
            );
            let committed = match with.is_empty() && without.is_empty() {
                true => entry.said.or(entry.told) == Some(Outcome::Committed),
                false => !with.is_empty(),
            };
            let truth = Outcome::from(Some(committed));
            demand!(
                entry.said.is_none_or(|said| said == truth),
                "{number} ({id}) has {truth:?}, and was said to have {:?}",
                entry.said
            );
            if committed {
                entry.demand_fresh(number)?;
                effective += 1;
            }
            let outcome = if committed { history::Outcome::Committed } else { history::Outcome::Aborted };
            history.add(entry.record.clone(), outcome);
        }
        history.check().map_err(|anomaly| Violation::new(format!("not serializable: {anomaly}")))?;
        Ok(effective)
    }
}

impl Try {
    fn demand_fresh(&self, number: u64) -> Result<(), Violation> {
        let Self { id, kind, stale, .. } = self;
        demand!(
            stale.is_none(),
            "{number} ({kind:?}, {id}) missed a commit of {stale:?} from before it began"
        );
        Ok(())
    }
}
