//! The suite passes a sound participant, and names the rule that each planted bug breaks.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use entente_txn::commit::{Fault, Heuristic, Outcome, Participant};
use entente_txn::{TransactionId, Vote};

use super::check_participant;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Bug {
    None,
    CommitsAtPrepare,
    ListsNothing,
    CommitsEverything,
    RefusesARepeat,
    PreparesAnything,
    PreparesInMemory,
    RecallDoesNotFence,
    HidesARollback,
    ReportsARepeat,
}

#[derive(Clone, Copy, PartialEq)]
enum Row {
    Open,
    Prepared,
    Committed,
}

#[derive(Clone)]
struct Database(Bug, Arc<Mutex<BTreeMap<TransactionId, (u64, Row)>>>);

impl Database {
    /// Moves the work of `id` on, if it is at `from`.
    fn advance(&self, id: TransactionId, from: Row, to: Row) -> bool {
        self.1.lock().unwrap().get_mut(&id).filter(|it| it.1 == from).map(|it| it.1 = to).is_some()
    }
}

impl Participant for Database {
    fn name(&self) -> &str {
        "database"
    }

    async fn prepare(&self, id: TransactionId) -> Result<Vote, Fault> {
        let to = if self.0 == Bug::CommitsAtPrepare { Row::Committed } else { Row::Prepared };
        let prepared = self.advance(id, Row::Open, to) || self.0 == Bug::PreparesAnything;
        Ok(prepared.then_some(Vote::Prepared).ok_or("no such work")?)
    }

    async fn commit(&self, id: TransactionId) -> Result<(), Fault> {
        let ids = if self.0 == Bug::CommitsEverything { self.prepared().await? } else { vec![id] };
        let found = ids.into_iter().filter(|&id| self.advance(id, Row::Prepared, Row::Committed)).count();
        if found == 0 && self.0 == Bug::RefusesARepeat { Err("no such work".into()) } else { Ok(()) }
    }

    async fn abort(&self, id: TransactionId) -> Result<(), Fault> {
        self.1.lock().unwrap().retain(|other, (_, row)| *other != id || *row == Row::Committed);
        Ok(())
    }

    async fn prepared(&self) -> Result<Vec<TransactionId>, Fault> {
        let listed =
            |(id, (_, row)): (&_, &_)| (*row == Row::Prepared && self.0 != Bug::ListsNothing).then_some(*id);
        Ok(self.1.lock().unwrap().iter().filter_map(listed).collect())
    }

    fn local_id(&self, id: TransactionId) -> Option<String> {
        Some(id.time.to_string())
    }

    async fn commit_checked(&self, id: TransactionId, _: &str) -> Result<(), Fault> {
        let first = self.advance(id, Row::Prepared, Row::Committed);
        let committed = match self.0 {
            Bug::HidesARollback => true,
            Bug::ReportsARepeat => first,
            _ => self.1.lock().unwrap().contains_key(&id),
        };
        if committed { Ok(()) } else { Err(Heuristic::RolledBack.into()) }
    }

    fn commits_alone(&self) -> bool {
        true
    }

    async fn commit_alone(&self, id: TransactionId) -> Result<(), Fault> {
        Ok(self.advance(id, Row::Open, Row::Committed).then_some(()).ok_or("no such work")?)
    }

    async fn recall(&self, id: TransactionId) -> Result<Outcome, Fault> {
        let mut rows = self.1.lock().unwrap();
        rows.retain(|other, (_, row)| *other != id || *row != Row::Open || self.0 == Bug::RecallDoesNotFence);
        Ok(Some(rows.get(&id).is_some_and(|(_, row)| *row == Row::Committed)).into())
    }
}

#[test]
fn participants() {
    for (bug, rule) in [
        (Bug::None, None),
        (Bug::CommitsAtPrepare, Some("can't be seen")),
        (Bug::ListsNothing, Some("is listed")),
        (Bug::CommitsEverything, Some("on no other")),
        (Bug::RefusesARepeat, Some("isn't prepared succeeds")),
        (Bug::PreparesAnything, Some("can't be prepared")),
        (Bug::PreparesInMemory, Some("survives a restart")),
        (Bug::RecallDoesNotFence, Some("can't follow a recall")),
        (Bug::HidesARollback, Some("a local id still tells")),
        (Bug::ReportsARepeat, Some("a local id still tells")),
    ] {
        let database = Database(bug, Arc::default());
        let open = move || {
            let lost = if bug == Bug::PreparesInMemory { Row::Prepared } else { Row::Open };
            database.1.lock().unwrap().retain(|_, (_, row)| *row != lost);
            Ok(database.clone())
        };
        let result = check_participant(
            open,
            |database, txn, number| {
                database.1.lock().unwrap().insert(txn.id(), (number, Row::Open));
                Ok(txn.enlist("database")?)
            },
            |database, number| {
                Ok(database.1.lock().unwrap().values().any(|row| *row == (number, Row::Committed)))
            },
        );
        let named = |rule| result.as_ref().is_err_and(|broken| broken.rule.contains(rule));
        assert!(rule.map_or(result.is_ok(), named), "{bug:?}: {result:?}");
    }
}
