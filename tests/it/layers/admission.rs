//! A peer is in or out as a whole.

use entente::txn::Error as TxnError;
use entente::{Error, NodeId, block_on};

use super::machines::{
    BALANCES, Machines, balance, deposit, impatient, set_balance, until_it_says, was_written, write_at,
};
use crate::support::{together, until};

#[test]
fn a_diskless_worker_with_the_id_of_a_voter_that_is_down_gets_no_vote() {
    let machines = Machines::new();
    let mut nodes = machines.cluster(3, "data");
    set_balance(&nodes[0], 5);
    nodes.pop();
    let impostor = impatient(machines.diskless(3)).join().start().unwrap();
    let copy = impostor.replica().cloned();
    let why = block_on(impostor.stopped());
    assert_eq!(why.to_string(), "node 3 is a voter, so it needs its storage");
    assert!(copy.is_err() || copy.is_ok_and(|copy| copy.status().is_err()));

    // The seat is still that of node 3's disk, so that and node 1 are a majority.
    nodes.pop();
    let back = machines.node(3, "data").start().unwrap();
    set_balance(&back, 6);
}

#[test]
fn a_joiner_of_another_cluster_is_refused_on_every_channel() {
    let machines = Machines::new();
    let nodes = machines.cluster(3, "data");
    set_balance(&nodes[0], 5);
    let joiner = machines.node(4, "data").cluster_name("staging").start().unwrap();
    until_it_says(&joiner, "staging");

    assert!(!joiner.is_ready());
    until("its errors name the cause", || deposit(&joiner).unwrap_err().to_string().contains("staging"));
    assert!(write_at(&joiner, 1).is_err() && !was_written(&nodes[0]));
    assert_eq!(balance(&nodes[0]), Some(5));
    assert!(nodes.iter().all(|it| it.status().replica.unwrap().learners.is_empty()));
}

#[test]
fn a_node_that_was_removed_while_it_was_down_writes_nothing() {
    let machines = Machines::new();
    let mut nodes = machines.cluster(3, "data");
    set_balance(&nodes[0], 5);
    nodes.pop();
    until("it is removed", || nodes[0].remove_node(3).is_ok());
    let removed = machines.node(3, "data").start().unwrap();
    assert!(deposit(&removed).is_err() && write_at(&removed, 1).is_err());
    assert!(matches!(block_on(removed.stopped()), Error::Removed));
    assert_eq!((balance(&nodes[0]), was_written(&nodes[0])), (Some(5), false));
}

#[test]
fn the_store_of_a_diskless_node_and_a_node_that_does_not_exist_get_clear_errors() {
    let machines = Machines::new();
    let nodes = machines.cluster(3, "data");
    let worker = machines.diskless(4).start().unwrap();
    together(nodes.iter().chain([&worker]));

    let local = worker.store().transact(|txn| BALANCES.put(txn, "ann", &1)).unwrap_err();
    for refusal in [local, write_at(&nodes[0], 4).unwrap_err()] {
        assert!(refusal.to_string().contains("no disk"), "{refusal}");
    }
    let nowhere = write_at(&nodes[0], 99).unwrap_err();
    assert!(!matches!(nowhere, TxnError::Unknown { .. }), "{nowhere}");
    assert!(nowhere.to_string().contains(&format!("node {}", NodeId(99))), "{nowhere}");
}
