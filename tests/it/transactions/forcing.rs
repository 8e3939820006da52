//! An outcome that an operator has forced lasts, at every kind of site.

use std::time::Duration;

use entente::txn::commit::{Doubt, Heuristic, Site};
use entente::{Builder, LocalCluster, Node, Operations, Outcome, TransactionId};

use super::database::Database;
use super::{cluster, read, sharing};
use crate::support::until;

const OUTCOMES: [Outcome; 2] = [Outcome::Aborted, Outcome::Committed];

fn until_in_doubt(node: &Node, why: Doubt) {
    until("it is in doubt", || node.status().in_doubt.iter().any(|it| it.why == why));
}

/// Node 2 has prepared, and its coordinator has died before deciding.
fn orphan_at_node_2() -> (LocalCluster, TransactionId) {
    let cluster = cluster(|it| match it.id().0 {
        2 => it.coordinator(|it| it.patience(Duration::from_secs(1))),
        _ => it,
    });
    cluster.crash(3);
    let mut txn = cluster[0].begin();
    [2, 3].into_iter().for_each(|at| txn.on(at).put("t", "k", "v").unwrap());
    let id = txn.id();
    drop(txn.commit_async());
    until("node 2 has prepared", || !cluster[1].store().prepared().is_empty());
    cluster.crash(1);
    until_in_doubt(&cluster[1], Doubt::CoordinatorSilent);
    (cluster, id)
}

#[test]
fn an_outcome_forced_at_a_store_outlasts_a_power_cut() {
    for outcome in OUTCOMES {
        let (mut cluster, id) = orphan_at_node_2();
        cluster[1].coordinator().force_outcome_dangerously(id, outcome).unwrap();
        cluster.restart(2).unwrap();
        until("it is no longer prepared", || cluster[1].store().prepared().is_empty());
        assert_eq!(read(&cluster[1], 2, "k").is_some(), outcome == Outcome::Committed);
    }
}

#[test]
fn an_outcome_forced_at_a_database_that_is_down_outlasts_a_power_cut() {
    for outcome in OUTCOMES {
        let database = Database::default();
        let mut cluster = sharing::cluster(&database, 0, |it| it);
        let id = sharing::leave_prepared(cluster[0].coordinator(), &database);
        database.state().refuses_decisions = true;
        cluster.crash(1);
        until_in_doubt(&cluster[1], Doubt::OtherCoordinator);
        cluster[1].coordinator().force_outcome_dangerously(id, outcome).unwrap();
        cluster.restart(2).unwrap();
        database.state().refuses_decisions = false;
        until("it is carried out", || database.state().branches[&id] == outcome);
    }
}

fn give_up_on_a_site(configure: fn(Builder) -> Builder) {
    let database = Database::default();
    let mut cluster = sharing::cluster(&database, 0, configure);
    database.state().refuses_decisions = true;
    let id = cluster[0].transact(|txn| txn.enlist("database").map(|()| txn.id())).unwrap();
    until_in_doubt(&cluster[0], Doubt::Unconfirmed);
    cluster[0].coordinator().force_outcome_dangerously(id, Outcome::Committed).unwrap();
    cluster.restart(1).unwrap();
    database.until_seen_by(&[1]);
    assert_eq!(cluster[0].status().in_doubt, []);
    database.state().refuses_decisions = false;
    until("a branch that turns up is committed", || database.state().branches[&id] == Outcome::Committed);
}

#[test]
fn giving_up_on_a_site_that_never_confirmed_outlasts_a_power_cut() {
    give_up_on_a_site(|it| it);
}

#[cfg(feature = "replica")]
#[test]
fn giving_up_on_a_site_outlasts_a_power_cut_under_the_replicated_log_too() {
    give_up_on_a_site(Builder::replicated);
}

#[test]
fn a_forced_outcome_that_its_coordinator_later_contradicts_is_reported() {
    let mut cluster = cluster(|it| match it.id().0 {
        2 => it.coordinator(|it| it.patience(Duration::from_secs(1))),
        _ => it,
    });
    let mut holder = cluster[0].store().begin();
    holder.get("t", "k").unwrap();
    let mut txn = cluster[0].begin();
    [1, 2].into_iter().for_each(|at| txn.on(at).put("t", "k", "v").unwrap());
    let (id, commit) = (txn.id(), txn.commit_async());
    // A branch is only listed some time after its vote has left.
    until_in_doubt(&cluster[1], Doubt::Undecided);
    cluster.network().cut(1, 2);
    drop(holder);
    entente::block_on(commit).unwrap();
    until_in_doubt(&cluster[1], Doubt::CoordinatorSilent);
    cluster[1].coordinator().force_outcome_dangerously(id, Outcome::Aborted).unwrap();

    cluster.restart(2).unwrap();
    cluster.heal();
    let listed = || cluster[1].status().heuristic_outcomes.into_iter().map(|it| (it.id, it.site, it.found));
    until("it is reported", || listed().eq([(id, Site::Store(cluster[1].id()), Heuristic::RolledBack)]));
}
