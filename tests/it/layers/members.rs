//! A change of voters is made in views and in the replicated store, or in neither.

use entente::{Declined, Error, Node, NodeId, block_on};

use super::machines::{Machines, balance, ready, set_balance};
use crate::support::{eventually, together, until};

fn voters_of_the_store(node: &Node) -> Vec<u64> {
    node.status().replica.unwrap().voters.iter().map(|id| id.0).collect()
}

#[test]
fn two_voters_are_replaced_in_full_at_the_word_of_a_node_that_has_no_copy() {
    let machines = Machines::new();
    let mut nodes = ready((1..=5).map(|id| machines.node(id, "data")).chain([machines.diskless(6)]));
    set_balance(&nodes[0], 5);
    let asker = nodes.pop().unwrap();
    for (old, new) in [(1, 4), (2, 5)] {
        until("it is replaced", || asker.replace_voter(old, new).is_ok());
        // An operator switches the old machine off as soon as the call has returned.
        drop(nodes.remove(0));
    }
    // Nodes 4 and 5 are a majority only if Raft has made both changes.
    drop(nodes.remove(0));
    assert_eq!((balance(&nodes[0]), voters_of_the_store(&nodes[0])), (Some(5), vec![3, 4, 5]));
    set_balance(&nodes[1], 6);
}

#[test]
fn a_newcomer_with_no_copy_is_refused_whoever_asks() {
    let machines = Machines::new();
    let nodes = machines.cluster(3, "data");
    let newcomer = machines.plain(4, "data").start().unwrap();
    together(nodes.iter().chain([&newcomer]));
    for asker in [&newcomer, &nodes[1]] {
        let is_refused = |error| matches!(error, Error::Change(Declined::NoReplica(NodeId(4))));
        until("it is refused", || is_refused(asker.replace_voter(1, 4).unwrap_err()));
    }
    assert_eq!(nodes[0].members().voters, [1, 2, 3].map(NodeId));
    assert_eq!(voters_of_the_store(&nodes[0]), [1, 2, 3]);
}

#[test]
fn the_stores_leader_can_remove_itself() {
    let machines = Machines::new();
    let nodes = machines.cluster(3, "data");
    set_balance(&nodes[0], 5);
    let leader = eventually("it has a leader", || nodes[0].status().replica?.leader);
    let (leaving, staying): (Vec<_>, Vec<_>) = nodes.iter().partition(|it| it.id() == leader);
    until("it is removed", || matches!(leaving[0].remove_node(leader), Ok(()) | Err(Error::Removed)));
    assert!(matches!(block_on(leaving[0].stopped()), Error::Removed));
    together(staying.iter().copied());
    assert_eq!(balance(staying[0]), Some(5));
    assert!(!voters_of_the_store(staying[0]).contains(&leader.0));
}
