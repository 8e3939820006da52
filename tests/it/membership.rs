//! Changing the members of a running cluster.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;

use entente::io::MemoryStorage;
use entente::{Declined, Error, Node, NodeId, Tcp, block_on};

use crate::processes::Processes;
use crate::support::{
    PATIENCE, eventually, free_address, over_tcp, poll_once, steady_cluster, together, until,
};

#[track_caller]
fn declined(result: Result<(), Error>) -> Declined {
    match result {
        Err(Error::Change(why)) => why,
        other => panic!("it was not declined: {other:?}"),
    }
}

#[test]
fn a_holder_keeps_its_lock_while_every_other_voter_is_replaced() {
    let mut cluster = steady_cluster(3);
    let guard = cluster.join(4).unwrap().lock("kept").unwrap();
    for id in 5..=6 {
        cluster.join(id).unwrap().lock("joined").unwrap().release();
    }
    let gone = cluster.node(1).lock("dropped").unwrap();
    let (stop, last_token) = (AtomicBool::new(false), AtomicU64::new(0));
    thread::scope(|scope| {
        for id in 5..=6 {
            let node = cluster.node(id);
            scope.spawn(|| {
                while !stop.load(SeqCst) {
                    let guard = node.lock("busy").unwrap();
                    assert!(last_token.swap(guard.token().get(), SeqCst) < guard.token().get());
                }
            });
        }
        // Each removes itself, the leader among them.
        let changed = (1..=3).try_for_each(|old| cluster.node(old).replace_voter(old, old + 3));
        stop.store(true, SeqCst);
        changed.unwrap();
    });
    together(&cluster[3..]);
    assert_eq!(cluster.node(4).members().voters, [4, 5, 6].map(NodeId));
    assert!(guard.is_valid() && !gone.is_valid());
    assert!(matches!(cluster.node(1).lock("dropped"), Err(Error::Removed)));
    assert!(cluster.node(5).lock("dropped").unwrap().token() > gone.token());
}

#[test]
fn a_change_that_would_lose_the_majority_is_refused() {
    let cluster = Node::local_cluster(3).unwrap();
    together(cluster.iter());
    cluster[2].shutdown();
    assert_eq!(declined(cluster[0].remove_node(2)), Declined::WouldLoseMajority(vec![NodeId(3)]));
    assert_eq!(declined(cluster[0].add_voter(9)), Declined::NotMember(NodeId(9)));
    assert_eq!(declined(cluster[0].remove_node(9)), Declined::NotMember(NodeId(9)));
    assert_eq!(declined(cluster[0].set_address(9, "there")), Declined::NotVoter(NodeId(9)));
    assert_eq!(declined(cluster[0].replace_voter(2, 2)), Declined::Removed(NodeId(2)));
    assert_eq!(declined(steady_cluster(1)[0].remove_node(1)), Declined::Size(0));
    assert_eq!(cluster[0].members().voters, [1, 2, 3].map(NodeId));
}

#[test]
fn a_second_change_during_the_first_is_refused() {
    let mut cluster = steady_cluster(3);
    cluster.join(4).unwrap();
    together(cluster.iter());
    let mut first = Box::pin(cluster[0].add_voter_async(4));
    assert!(poll_once(&mut first).is_pending());
    assert_eq!(declined(cluster[0].remove_node(2)), Declined::InProgress);
    block_on(first).unwrap();
    cluster[1].add_voter(4).expect("a change can be repeated");
}

#[test]
fn a_removed_node_that_comes_back_is_told_so_and_disturbs_nobody() {
    let mut cluster = steady_cluster(3);
    let guard = cluster[0].lock("a").unwrap();
    cluster[2].shutdown();
    cluster[0].remove_node(3).unwrap();
    assert!(matches!(cluster.restart(3).unwrap().lock("b"), Err(Error::Removed)));
    assert!(matches!(cluster.restart(3), Err(Error::Removed)));
    assert_eq!(declined(cluster[0].add_voter(3)), Declined::Removed(NodeId(3)));
    assert!(guard.is_valid());
}

#[test]
fn a_removed_node_queues_no_request_however_often_it_is_asked() {
    let cluster = steady_cluster(3);
    let (owner, guard) = (cluster[2].owner(), cluster[2].lock("a").unwrap());
    cluster[0].remove_node(3).unwrap();
    until("it has stopped", || cluster[2].status().summary.contains("has been removed"));
    assert!(!guard.is_valid());
    for _ in 0..2 {
        assert!(matches!(owner.lock("b"), Err(Error::Removed)));
    }
    assert!(cluster[2].status().waiters.is_empty());
}

#[test]
fn workers_with_no_disk_find_everyone_through_one_peer() {
    let addresses = [free_address(), free_address()];
    let voters = [1, 2].map(|id| over_tcp(id, &addresses).start().unwrap());
    let join = |id, through: u64| {
        let tcp = Tcp::listen("127.0.0.1:0").peer(through, &addresses[through as usize - 1]);
        Node::builder(id).tcp(tcp).join().start().unwrap()
    };
    let workers = [join(101, 1), join(102, 2)];
    together(voters.iter().chain(&workers));
    assert_eq!(voters[0].members().non_voters, [101, 102].map(NodeId));

    let term = workers[0].election("scheduler").campaign("101").unwrap();
    assert_eq!(declined(voters[0].add_voter(101)), Declined::Diskless(NodeId(101)));
    workers[0].shutdown();
    assert!(workers[1].election("scheduler").campaign("102").unwrap().token() > term.token());

    voters[1].shutdown();
    let error = join(2, 1).lock("a").unwrap_err().to_string();
    assert_eq!(error, "node 2 is a voter, so it needs its storage");
}

#[test]
fn a_voter_that_moves_is_found_at_its_new_address() {
    let addresses = [free_address(), free_address(), free_address()];
    let storage = MemoryStorage::new();
    let others = [1, 2].map(|id| over_tcp(id, &addresses).start().unwrap());
    let mover = over_tcp(3, &addresses).storage(storage.clone()).start().unwrap();
    together(others.iter().chain([&mover]));
    mover.shutdown();

    // It can't dial the others, so only the change can bring it back.
    let moved = [free_address(), free_address(), free_address()];
    let mover = over_tcp(3, &moved).storage(storage).start().unwrap();
    assert!(others[0].set_address(3, "no port").unwrap_err().to_string().contains("HOST:PORT"));
    others[0].set_address(3, &moved[2]).unwrap();
    assert!(mover.lock_timeout("a", PATIENCE).is_ok());
}

#[test]
fn real_processes_go_from_three_to_five_to_three_others_through_kills() {
    let mut cluster = Processes::start(3, &[]);
    let mut last_token = cluster[1].lock("ledger");
    let steps = [
        (4, "add 4", 2),
        (5, "add 5", 1),
        (6, "replace 1 6", 4),
        (6, "remove 2", 5),
        (6, "remove 3", 4),
        (7, "replace 4 7", 5),
        (8, "replace 5 8", 7),
    ];
    let mut holder = 1;
    for (node, change, victim) in steps {
        if node != holder {
            cluster.restart(node);
            cluster[node].lock("joined");
            assert_eq!(cluster[node].ask("unlock joined"), "ok");
        }
        cluster[node].tell(change);
        cluster.restart(victim);
        if cluster[node].reply() != "ok" {
            eventually(change, || (cluster[node].ask(change) == "ok").then_some(()));
        }
        // Either the lock is refused, or its last holder knows that it has lost it.
        if cluster[node].ask("@rival lock ledger 20").starts_with("@rival ok") {
            assert_ne!(cluster[holder].ask("check ledger"), "held");
            cluster[node].ask("@rival unlock ledger");
        }
        cluster[holder].ask("unlock ledger");
        let token = cluster[node].lock("ledger");
        assert!(token > last_token);
        (holder, last_token) = (node, token);
    }
    (1..=5).for_each(|id| cluster.kill(id));
    (6..=8).for_each(|id| cluster.restart(id));
    assert!(cluster[7].lock("ledger") > last_token);
    assert_eq!(cluster[7].ask("members"), "voters 6 7 8; others");
}
