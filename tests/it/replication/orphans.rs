//! A coordinator that dies between its phases, and never comes back.

use std::collections::BTreeMap;
use std::sync::{Mutex, mpsc};

use entente::txn::Vote;
use entente::txn::commit::{Fault, Participant};
use entente::{LocalCluster, Node, NodeId, Operations, Outcome, Transaction, TransactionId};

use super::{get, patient, put};
use crate::support::{PATIENCE, eventually, until};

/// A participant whose calls never return, from the point that makes the outcome this one.
struct Hanging<P> {
    inner: P,
    hang: Option<(Outcome, mpsc::Sender<()>)>,
}

impl<P: Sync> Hanging<P> {
    async fn pass(&self, point: Outcome) {
        if let Some((_, reached)) = self.hang.as_ref().filter(|(at, _)| *at == point) {
            let _ = reached.send(());
            std::future::pending().await
        }
    }
}

impl<P: Participant> Participant for Hanging<P> {
    fn name(&self) -> &str {
        self.inner.name()
    }

    async fn prepare(&self, id: TransactionId) -> Result<Vote, Fault> {
        let vote = self.inner.prepare(id).await?;
        self.pass(Outcome::Aborted).await;
        Ok(vote)
    }

    async fn commit(&self, id: TransactionId) -> Result<(), Fault> {
        self.pass(Outcome::Committed).await;
        self.inner.commit(id).await
    }

    async fn abort(&self, id: TransactionId) -> Result<(), Fault> {
        self.inner.abort(id).await
    }

    async fn prepared(&self) -> Result<Vec<TransactionId>, Fault> {
        self.inner.prepared().await
    }
}

/// Node 1 writes to two nodes' stores, the replicated one and each outside participant. It is killed
/// with all of those prepared: before its decision, or after it and before any outside one is told.
fn kill_the_coordinator<P: Participant + Clone>(
    outcome: Outcome,
    connect: fn() -> Vec<P>,
    work: impl FnOnce(&[P], &mut Transaction),
) -> (LocalCluster, TransactionId) {
    let (own, (reached, hanging)) = (connect(), mpsc::channel());
    let first = own.clone();
    let cluster = Node::local_cluster_with(3, move |builder| {
        let hang = (builder.id() == NodeId(1)).then(|| (outcome, reached.clone()));
        let participants = if hang.is_some() { first.clone() } else { connect() };
        let hanging = participants.into_iter().map(|inner| Hanging { inner, hang: hang.clone() });
        hanging.fold(patient(builder), |builder, participant| builder.participant(participant))
    })
    .unwrap();
    put(&cluster[0], "founded", "v");

    let mut txn = cluster[0].begin();
    let id = txn.id();
    txn.on(2).put("t", "k", "v").and(txn.on(3).put("t", "k", "v")).unwrap();
    cluster[0].replica().unwrap().on(&mut txn).unwrap().put("t", "k", "v").unwrap();
    work(&own, &mut txn);
    drop(txn.commit_async());
    own.iter().for_each(|_| hanging.recv_timeout(PATIENCE).unwrap());
    if outcome == Outcome::Aborted {
        until("the stores have prepared", || cluster[1..].iter().all(|it| !it.store().prepared().is_empty()));
    }
    cluster.crash(1);

    let committed = outcome == Outcome::Committed;
    for node in &cluster[1..] {
        until("the store is resolved", || node.store().prepared().is_empty());
        assert_eq!(node.store().read(|txn| txn.get("t", "k")).unwrap().is_some(), committed);
        assert_eq!(get(node, "k").is_some(), committed);
        assert_eq!(
            eventually("it is known", || Some(node.outcome(id)).filter(|it| *it != Outcome::Unknown)),
            outcome
        );
    }
    put(&cluster[1], "k", "free");
    (cluster, id)
}

/// What is prepared in the one database that all nodes reach, and how each such transaction ended.
static BRANCHES: Mutex<BTreeMap<TransactionId, Outcome>> = Mutex::new(BTreeMap::new());

#[derive(Clone)]
struct Database;

fn end(id: TransactionId, outcome: Outcome) -> Result<(), Fault> {
    let mut branches = BRANCHES.lock().unwrap();
    branches.get_mut(&id).filter(|it| **it == Outcome::Unknown).into_iter().for_each(|it| *it = outcome);
    Ok(())
}

impl Participant for Database {
    fn name(&self) -> &str {
        "database"
    }

    async fn prepare(&self, id: TransactionId) -> Result<Vote, Fault> {
        BRANCHES.lock().unwrap().insert(id, Outcome::Unknown);
        Ok(Vote::Prepared)
    }

    async fn commit(&self, id: TransactionId) -> Result<(), Fault> {
        end(id, Outcome::Committed)
    }

    async fn abort(&self, id: TransactionId) -> Result<(), Fault> {
        end(id, Outcome::Aborted)
    }

    async fn prepared(&self) -> Result<Vec<TransactionId>, Fault> {
        Ok(BRANCHES.lock().unwrap().iter().filter(|it| *it.1 == Outcome::Unknown).map(|it| *it.0).collect())
    }
}

/// The two clusters share the database, and each must leave the other's branch alone.
#[test]
fn every_participant_is_resolved_whether_or_not_the_decision_was_made() {
    let run = |outcome| {
        let (_survivors, id) =
            kill_the_coordinator(outcome, || vec![Database], |_, txn| txn.enlist("database").unwrap());
        until("the database is resolved", || BRANCHES.lock().unwrap()[&id] != Outcome::Unknown);
        assert_eq!(BRANCHES.lock().unwrap()[&id], outcome);
    };
    std::thread::scope(|scope| {
        scope.spawn(|| run(Outcome::Aborted));
        run(Outcome::Committed);
    });
}

/// Says so where the test harness can't hide it.
#[cfg(feature = "postgres")]
#[expect(clippy::explicit_write, reason = "the harness captures what `eprintln!` writes")]
fn skip(why: &str) {
    use std::io::Write;
    writeln!(std::io::stderr(), "SKIPPED postgres_branches_are_resolved_too: {why}").unwrap();
}

#[cfg(feature = "postgres")]
#[path = "../../../txn/tests/it/postgres/servers.rs"]
mod servers;

#[cfg(feature = "postgres")]
#[test]
fn postgres_branches_are_resolved_too() {
    let Some(servers) = servers::Servers::get() else { return };
    for (outcome, money) in [(Outcome::Aborted, [100, 100]), (Outcome::Committed, [90, 110])] {
        let _survivors = kill_the_coordinator(
            outcome,
            || servers::databases().into(),
            |databases, txn| servers::transfer(databases.try_into().unwrap(), txn).unwrap(),
        );
        servers.until_nothing_is_prepared();
        assert_eq!(servers.money(), money);
    }
}
