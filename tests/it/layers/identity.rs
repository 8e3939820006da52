//! Storage belongs to one founding of one cluster.

use std::time::Duration;

use entente::{Node, Storage};

use super::machines::{
    BALANCES, Machines, balance, deposit, ready, set_balance, until_it_says, was_written, write_at,
};
use crate::support::{eventually, together, until};

/// `stray` runs on a directory of the cluster `old_id`, in which the balance is 100. In `ours` it is 5.
fn assert_refused(ours: &[Node], stray: &Node, old_id: &str) {
    let new_id = ours[0].status().cluster.unwrap();
    assert_ne!(new_id, old_id);
    for node in [&ours[0], stray] {
        until_it_says(node, old_id);
        until_it_says(node, &new_id);
    }
    assert!(!stray.is_ready());
    until("its errors name the cause", || deposit(stray).unwrap_err().to_string().contains(&new_id));
    assert!(write_at(stray, 1).is_err() && !was_written(&ours[0]));
    assert!(write_at(&ours[0], stray.id().0).is_err() && !was_written(stray));
    assert_eq!(balance(&ours[0]), Some(5));
    assert_eq!(BALANCES.get(&mut stray.replica().unwrap().begin_stale(), "ann").unwrap(), Some(100));
}

/// Makes a cluster of four whose balance goes from 5 to 100, stops it, and gives its id and a backup at 5.
fn old_cluster(machines: &Machines) -> (String, entente::Backup) {
    let old = machines.cluster(4, "old");
    set_balance(&old[0], 5);
    let backup = eventually("it is backed up", || old[0].backup().ok());
    set_balance(&old[0], 100);
    // A copy records that an entry is committed when it writes the next.
    set_balance(&old[0], 100);
    old.iter().for_each(|node| assert_eq!(balance(node), Some(100)));
    (old[0].status().cluster.unwrap(), backup)
}

#[test]
fn a_workers_directory_that_outlives_its_cluster_is_refused_by_a_new_one_and_left_untouched() {
    let machines = Machines::new();
    let (old_id, _) = old_cluster(&machines);
    let worker = machines.node(4, "old").start().unwrap();
    let new = machines.cluster(3, "new");
    set_balance(&new[0], 5);
    assert_refused(&new, &worker, &old_id);

    drop(new);
    let old = (1..=3).map(|id| machines.node(id, "old").start().unwrap()).collect::<Vec<_>>();
    together(old.iter().chain([&worker]));
    assert_eq!(balance(&worker), Some(100));
}

#[test]
fn the_directories_of_a_worker_and_a_voter_are_refused_by_a_restored_cluster() {
    let machines = Machines::new();
    let (old_id, backup) = old_cluster(&machines);
    let worker = machines.node(4, "old").start().unwrap();
    let mut new = ready((1..=3).map(|id| machines.node(id, "new").restore(backup.clone())));
    assert_refused(&new, &worker, &old_id);

    new.pop();
    assert_refused(&new, &machines.node(3, "old").start().unwrap(), &old_id);
}

#[test]
fn a_restore_waits_for_a_voter_that_still_has_its_old_directory_and_says_so() {
    let machines = Machines::new();
    let (old_id, backup) = old_cluster(&machines);
    let stray = machines.node(3, "old").start().unwrap();
    let start = |id| machines.node(id, "new").restore(backup.clone()).start().unwrap();
    let mut new = vec![start(1), start(2)];
    until_it_says(&new[0], &format!("the storage of node 3 belongs to cluster {old_id}"));

    drop(stray);
    new.push(start(3));
    assert_eq!(balance(&new[0]), Some(5));
    assert_ne!(new[0].status().cluster, Some(old_id));
}

#[test]
fn a_directory_that_was_replaced_and_comes_back_counts_as_wiped() {
    let machines = Machines::new();
    let mut nodes = machines.cluster(3, "first");
    nodes.pop();
    nodes.push(machines.node(3, "second").start().unwrap());
    together(&nodes);
    until("it votes", || nodes[2].status().replica.is_some_and(|it| it.votes));

    // The first directory doesn't know what the second has accepted, so it makes no majority with node 1.
    nodes.truncate(1);
    nodes.push(machines.node(3, "first").start().unwrap());
    until_it_says(&nodes[0], "no majority that has its storage (nodes with none: 3)");
    nodes.push(machines.node(2, "first").start().unwrap());
    together(&nodes);
}

/// These are the manual's steps for changing the lease.
#[test]
fn a_cluster_whose_views_logs_were_deleted_keeps_its_data_and_can_change_its_voters() {
    let machines = Machines::new();
    let old = machines.cluster(3, "data");
    set_balance(&old[0], 5);
    drop(old);
    (1..=3).for_each(|id| machines.storage(id, "data").remove("views").unwrap());

    let lease = Duration::from_millis(900);
    let mut nodes = ready((1..=4).map(|id| machines.node(id, "data").lease(lease)));
    until("it is replaced", || nodes[1].replace_voter(1, 4).is_ok());
    nodes.drain(..2);
    assert_eq!(balance(&nodes[1]), Some(5));
}
