//! Transactions among nodes that crash, are cut off or don't fit.

use std::time::Duration;

use entente::txn::Error;
use entente::txn::commit::Doubt;
use entente::{Concurrency, LocalCluster, Node, Operations, Outcome, block_on};

use super::{cluster, keys, read};
use crate::support::{eventually, together, until};

fn hasty_cluster() -> LocalCluster {
    cluster(|it| it.coordinator(|it| it.patience(Duration::from_millis(400))))
}

#[test]
fn it_needs_its_own_participants_and_no_majority() {
    let cluster = hasty_cluster();
    [2, 3].into_iter().for_each(|id| cluster.crash(id));
    eventually("it commits", || cluster[0].transact(|txn| txn.on(1).put("t", "k", "v")).ok());
    let refusal = cluster[0].transact(|txn| txn.on(2).get("t", "k")).unwrap_err();
    let says = "node 2 can't take part in the transaction: it doesn't answer";
    assert!(refusal.to_string().starts_with(says), "{refusal}");
}

#[test]
fn nodes_with_other_concurrency_control_or_no_disk_are_refused_by_name() {
    let cluster = cluster(|it| if it.id().0 == 2 { it.concurrency(Concurrency::Optimistic) } else { it });
    let refusal = cluster[0].transact(|txn| txn.on(2).get("t", "k")).unwrap_err().to_string();
    assert!(refusal.contains("Optimistic on node 2 but Locking on node 1"), "{refusal}");

    let transport = cluster.network().transport(4).with_peers([1, 3]);
    let diskless = Node::builder(4).transport(transport).join().start().unwrap();
    let write = |places: &[u64]| {
        diskless.transact(|txn| places.iter().try_for_each(|&at| txn.on(at).put("t", "k", "v")))
    };
    eventually("it can write at one node", || write(&[1]).ok());
    for places in [&[4][..], &[1, 3]] {
        assert!(write(places).is_err_and(|error| error.to_string().contains("node 4 has no disk")));
    }
}

#[test]
fn a_commit_whose_answer_is_lost_is_unknown_is_not_tried_again_and_can_be_asked_about() {
    let (cluster, mut tries) = (hasty_cluster(), 0);
    let end = eventually("it gets as far as its commit", || {
        tries = 0;
        let end = cluster[0].transact(|txn| {
            tries += 1;
            txn.on(2).get("t", "k")?;
            cluster.network().cut(2, 1);
            txn.on(2).put("t", "k", "v")
        });
        cluster.heal();
        end.err().filter(|error| !matches!(error, Error::Unavailable(_)))
    });
    let Error::Unknown { id, .. } = end else { panic!("{end}") };
    let outcome =
        eventually("it is known", || Some(cluster[2].outcome(id)).filter(|it| *it != Outcome::Unknown));
    assert_eq!((tries, read(&cluster[0], 2, "k").is_some()), (1, outcome == Outcome::Committed));
}

#[test]
fn what_is_in_doubt_is_listed_with_the_reason_and_can_be_forced() {
    let cluster =
        cluster(
            |it| if it.id().0 == 2 { it.coordinator(|it| it.patience(Duration::from_secs(1))) } else { it },
        );
    cluster.crash(3);
    let mut txn = cluster[0].begin();
    [2, 3].into_iter().for_each(|at| txn.on(at).put("t", "k", "v").unwrap());
    let (id, commit) = (txn.id(), txn.commit_async());
    let force = || cluster[1].coordinator().force_outcome_dangerously(id, Outcome::Committed);
    assert!(force().is_err());
    until("node 2 has prepared", || !cluster[1].store().prepared().is_empty());
    cluster.crash(1);
    assert!(matches!(block_on(commit), Err(Error::Unknown { .. })));

    until("it is in doubt", || {
        cluster[1].status().in_doubt.iter().any(|it| it.why == Doubt::CoordinatorSilent)
    });
    assert!(
        cluster[1]
            .status()
            .summary
            .contains(&format!("{id} is in doubt at node 2: its coordinator, node 1, doesn't"))
    );
    force().unwrap();
    assert_eq!((read(&cluster[1], 2, "k").as_deref(), cluster[1].status().in_doubt.len()), (Some("v"), 0));
}

#[test]
fn a_commit_that_a_dead_node_never_confirmed_is_finished_once_that_node_is_removed() {
    let cluster = cluster(|it| it.coordinator(|it| it.patience(Duration::from_secs(3))));
    together(cluster.iter());
    let mut holder = cluster[1].store().begin();
    holder.get("t", "k").unwrap();
    let mut txn = cluster[0].begin();
    [2, 3].into_iter().for_each(|at| txn.on(at).put("t", "k", "v").unwrap());
    let commit = txn.commit_async();
    until("node 3 has prepared", || !cluster[2].store().prepared().is_empty());
    cluster.network().cut(1, 3);
    drop(holder);
    block_on(commit).unwrap();

    let doubts = || cluster[0].coordinator().in_doubt();
    until("it is overdue", || doubts().iter().any(|it| it.why == Doubt::Unconfirmed));
    cluster.crash(3);
    eventually("it is removed", || cluster[0].remove_node(3).ok());
    until("the commit is finished", || doubts().is_empty());
}

#[test]
fn commits_and_outcomes_survive_a_power_cut_of_every_node() {
    let mut cluster = cluster(|it| it);
    let ids = [&[2][..], &[2, 3]].map(|places| {
        let put = |txn: &mut entente::Transaction, at| txn.on(at).put("t", places.len().to_string(), "v");
        cluster[0].transact(|txn| places.iter().try_for_each(|&at| put(txn, at)).map(|()| txn.id())).unwrap()
    });
    let open = cluster[0].begin();
    (1..=3).for_each(|id| cluster.crash(id));
    (1..=3).for_each(|id| _ = cluster.restart(id).unwrap());
    assert_eq!([2, 3].map(|at| keys(&cluster[1], at).join(" ")), ["1 2", "2"]);
    let outcomes = [ids[0], ids[1], open.id()].map(|id| cluster[2].outcome(id));
    assert_eq!(outcomes, [Outcome::Committed, Outcome::Committed, Outcome::Aborted]);
    assert!(matches!(open.commit(), Err(Error::Closed)));
}

#[test]
fn transact_rides_out_the_restart_of_a_participant() {
    let (mut cluster, mut tries) = (cluster(|it| it), 0);
    let committed = cluster[0].clone().transact(|txn| {
        txn.on(2).get_for_update("t", "k")?;
        tries += 1;
        if tries == 1 {
            cluster.restart(2).unwrap();
        }
        [2, 3].into_iter().try_for_each(|at| txn.on(at).put("t", "k", "v"))
    });
    assert_eq!((committed.ok(), tries), (Some(()), 2));
}

#[test]
fn a_crash_in_a_local_cluster_loses_what_was_not_synced() {
    let unsynced =
        |it: entente::Builder| it.store(|store| store.durability(entente::txn::Durability::Unsynced));
    let mut cluster = Node::local_cluster_with(1, unsynced).unwrap();
    cluster[0].store().transact(|txn| txn.put("t", "k", "v")).unwrap();
    let restarted = cluster.restart(1).unwrap();
    assert_eq!(restarted.store().read(|txn| txn.get("t", "k")).unwrap(), None);
}
