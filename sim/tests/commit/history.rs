//! What callers saw and were told, and the check of that against what took effect.

use std::collections::{BTreeMap, BTreeSet};

use entente::txn::Error;
use entente::txn::commit::Site;
use entente::{Outcome, TransactionId};
use entente_sim::history::{self, Record};
use entente_sim::{Violation, demand};

/// A node, and a key in its store.
pub(crate) type Cell = (u64, u8);

#[derive(Default)]
pub(crate) struct History {
    pub(crate) attempts: BTreeMap<TransactionId, Attempt>,
    /// Each write has a higher value than all before it. It follows a read of its cell, so a cell's values rise
    /// in the order of its versions.
    last_value: u64,
    /// The latest value of each cell whose commit a caller has been told of.
    acknowledged: BTreeMap<Cell, u64>,
}

/// One attempt at a transaction.
pub(crate) struct Attempt {
    record: Record<Cell>,
    /// What had been acknowledged when it began.
    floor: BTreeMap<Cell, u64>,
    /// A cell of which it read something older than that.
    stale: Option<Cell>,
    written: Vec<(Cell, u64)>,
    /// Where it writes, once it has been asked to commit.
    pub(crate) sites: BTreeSet<Site>,
    /// What its caller was told.
    pub(crate) result: Option<Result<(), Error>>,
    /// The outcome that anyone has been told for sure.
    pub(crate) said: Option<Outcome>,
    /// Whether its coordinator has since lost its storage.
    pub(crate) wiped: bool,
}

impl History {
    pub(crate) fn attempt(&mut self, id: TransactionId) -> &mut Attempt {
        self.attempts.get_mut(&id).expect("it has begun")
    }

    pub(crate) fn begin(&mut self, id: TransactionId) {
        let (record, floor) = (Record::new(id), self.acknowledged.clone());
        let (stale, written, sites, result, said, wiped) = Default::default();
        self.attempts.insert(id, Attempt { record, floor, stale, written, sites, result, said, wiped });
    }

    pub(crate) fn read(&mut self, id: TransactionId, cell: Cell, value: Option<u64>) {
        let attempt = self.attempt(id);
        attempt.record.read(cell, value);
        attempt.stale = attempt.stale.or((value < attempt.floor.get(&cell).copied()).then_some(cell));
    }

    pub(crate) fn scan(&mut self, id: TransactionId, node: u64, rows: BTreeMap<Cell, u64>) {
        let (attempt, range) = (self.attempt(id), (node, 0)..=(node, u8::MAX));
        let stale = attempt.floor.range(range.clone()).find(|(cell, floor)| rows.get(cell) < Some(floor));
        attempt.stale = attempt.stale.or(stale.map(|(cell, _)| *cell));
        attempt.record.scan(range, rows);
    }

    /// Returns the value to write.
    pub(crate) fn write(&mut self, id: TransactionId, cell: Cell) -> u64 {
        self.last_value += 1;
        let (value, attempt) = (self.last_value, self.attempt(id));
        attempt.record.write(cell, Some(value));
        attempt.written.push((cell, value));
        value
    }

    pub(crate) fn end(&mut self, id: TransactionId, result: Result<(), Error>) {
        let outcome = match result {
            Ok(()) => Outcome::Committed,
            Err(Error::Unknown { .. }) => Outcome::Unknown,
            Err(_) => Outcome::Aborted,
        };
        let attempt = self.attempt(id);
        attempt.result = Some(result);
        if outcome == Outcome::Committed {
            assert_eq!(attempt.stale, None, "{id} missed a commit that was acknowledged before it began");
            for (cell, value) in attempt.written.clone() {
                let latest = self.acknowledged.entry(cell).or_default();
                *latest = value.max(*latest);
            }
        }
        self.say(id, outcome);
    }

    /// Notes that someone was told this outcome.
    pub(crate) fn say(&mut self, id: TransactionId, outcome: Outcome) {
        let attempt = self.attempt(id);
        if outcome != Outcome::Unknown && !attempt.sites.is_empty() {
            assert_eq!(*attempt.said.get_or_insert(outcome), outcome, "{id} was said to have both outcomes");
        }
    }

    /// Checks that each attempt took effect everywhere or nowhere, as was said of it, and that all are
    /// serializable. Returns those that took effect.
    pub(crate) fn check(
        &self,
        took_effect: impl Fn(TransactionId, &Site) -> bool,
    ) -> Result<BTreeSet<TransactionId>, Violation> {
        let (mut serial, mut effective) = (history::History::new(), BTreeSet::new());
        for (&id, attempt) in &self.attempts {
            let (with, without): (Vec<_>, Vec<_>) =
                attempt.sites.iter().partition(|site| took_effect(id, site));
            demand!(
                with.is_empty() || without.is_empty(),
                "{id} took effect at {with:?} but not at {without:?}"
            );
            let committed =
                !with.is_empty() || (without.is_empty() && matches!(attempt.result, Some(Ok(()))));
            let (truth, said) = (Outcome::from(Some(committed)), attempt.said);
            demand!(
                said.is_none_or(|said| said == truth),
                "{id} has {truth:?}, and was said to have {said:?}"
            );
            effective.extend(committed.then_some(id));
            let outcome = if committed { history::Outcome::Committed } else { history::Outcome::Aborted };
            serial.add(attempt.record.clone(), outcome);
        }
        serial.check().map_err(|anomaly| Violation::new(anomaly.to_string()))?;
        Ok(effective)
    }
}

#[test]
fn half_a_transaction_and_a_false_answer_are_caught() {
    let (id, mut history) = ("1.1.a".parse().unwrap(), History::default());
    history.begin(id);
    history.attempt(id).sites = [1, 2].map(|node| Site::Store(node.into())).into();
    history.end(id, Ok(()));
    assert_eq!(history.check(|_, _| true).unwrap(), [id].into());
    let caught = |at: u64| history.check(|_, site| *site == Site::Store(at.into())).unwrap_err().to_string();
    assert!(caught(1).contains("but not at") && caught(9).contains("was said to have"));
}
