//! Locks, through `Node`.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use entente::{Error, Guard, Node, NodeId, Progress, block_on};

use crate::support::{eventually, poll_once, steady_cluster, together, until};

const BRIEFLY: Duration = Duration::from_millis(30);

#[test]
fn one_holder_at_a_time_with_rising_tokens() {
    let cluster = steady_cluster(3);
    let (inside, last_token) = (AtomicBool::new(false), AtomicU64::new(0));
    thread::scope(|scope| {
        for node in cluster.iter().chain(cluster.iter()) {
            scope.spawn(|| {
                for _ in 0..200 {
                    let guard = node.lock("counter").unwrap();
                    assert!(!inside.swap(true, SeqCst));
                    assert!(last_token.swap(guard.token().get(), SeqCst) < guard.token().get());
                    inside.store(false, SeqCst);
                }
            });
        }
    });
}

#[test]
fn busy_is_told_from_queued_too_long() {
    let cluster = steady_cluster(3);
    let guard = cluster[0].lock("a").unwrap();
    for node in cluster.iter() {
        assert!(matches!(node.try_lock("a"), Err(Error::Busy { name, .. }) if name == "a"));
        assert!(matches!(node.lock_timeout("a", BRIEFLY), Err(Error::Timeout { .. })));
    }
    guard.release();
    // Node 1 now only caches it, which doesn't make it busy.
    eventually("it is free", || cluster[1].try_lock("a").ok()).release();
}

#[test]
fn waiters_at_one_node_are_served_in_order() {
    let cluster = steady_cluster(2);
    let held = cluster[0].lock("a").unwrap();
    let mut waiters: Vec<_> = (0..10).map(|_| cluster[1].lock_async("a")).collect();
    assert!(waiters.iter_mut().all(|waiter| poll_once(waiter).is_pending()));
    drop(held);
    // One that was served out of turn would hold the lock for ever.
    let tokens: Vec<_> = waiters.into_iter().map(|waiter| block_on(waiter).unwrap().token()).collect();
    assert!(tokens.is_sorted());
}

#[test]
fn without_a_majority_the_missing_nodes_are_named() {
    let cluster = Node::local_cluster(3).unwrap();
    let guard = cluster[0].lock("a").unwrap();
    cluster.isolate([1]);
    guard.lost().wait();
    assert!(!guard.is_valid() && guard.remaining().is_zero());

    let missing = eventually("both are missed", || match cluster[0].lock_timeout("b", BRIEFLY) {
        Err(Error::NoMajority { missing, .. }) if missing.len() == 2 => Some(missing),
        other => other.err().and(None),
    });
    assert_eq!(missing, [NodeId(2), NodeId(3)]);
    let status = cluster[0].status().to_string();
    assert_eq!(status, "node 1 has no majority of nodes 1, 2, 3; nodes 2, 3 are missing");

    let mut waiter = cluster[0].lock_async("b");
    assert!(poll_once(&mut waiter).is_pending());
    assert_eq!(waiter.progress(), Progress::NoLeader);
    cluster.heal();
    assert!(block_on(waiter).unwrap().token() > guard.token());
    assert!(!guard.is_valid(), "a lost guard came back to life");
}

#[test]
fn a_graceful_shutdown_hands_over_without_waiting_for_the_lease() {
    let cluster = steady_cluster(3);
    let (guard, _other) = (cluster[2].lock("a").unwrap(), cluster[0].lock("b").unwrap());
    let mut waiter = cluster[2].lock_async("b");
    assert!(poll_once(&mut waiter).is_pending());
    cluster[2].shutdown();
    assert!(!guard.is_valid());
    assert!(matches!(block_on(waiter), Err(Error::ShutDown)));
    assert!(matches!(cluster[2].lock("c"), Err(Error::ShutDown)));
    assert!(cluster[1].lock("a").unwrap().token() > guard.token());
}

#[test]
fn leaving_needs_no_lease_to_run_out() {
    // If anyone waited for this lease, the test would hang.
    let cluster = Node::local_cluster_with(3, |it| it.lease(Duration::from_secs(200))).unwrap();
    together(cluster.iter());
    let leader = cluster.node(cluster[0].leader().unwrap());
    let _guard = leader.lock("a").unwrap();
    leader.shutdown();
    let other = cluster.iter().find(|node| node.id() != leader.id()).unwrap();
    assert!(other.lock_timeout("a", crate::support::PATIENCE).is_ok());
}

#[test]
fn a_guard_keeps_its_node_running() {
    let data = tempfile::tempdir().unwrap();
    let start = || Node::builder(1).data_dir(data.path()).start();
    let guard = start().unwrap().lock("a").unwrap();
    assert!(guard.is_valid() && start().is_err());
    let token = guard.token();
    drop(guard);
    assert!(eventually("the directory is free", || start().ok()).lock("a").unwrap().token() > token);
}

#[test]
fn tokens_start_above_the_floor() {
    let floor = 7 << 55;
    let cluster = Node::local_cluster_with(2, move |it| it.token_floor(floor)).unwrap();
    assert!(cluster[0].lock("a").unwrap().token().get() > floor);
}

#[test]
fn the_permits_of_a_dead_holder_come_back() {
    let cluster = Node::local_cluster(3).unwrap();
    let _dead = cluster[0].semaphore("uploads", 3).acquire(2).unwrap();
    assert!(cluster[1].semaphore("uploads", 3).request(2).unless_busy().wait().is_err());
    cluster.crash(1);
    assert!(cluster[1].semaphore("uploads", 3).acquire(3).is_ok());
}

#[test]
fn the_status_shows_holders_and_waiters() {
    let cluster = steady_cluster(2);
    let guard = cluster[0].lock("a").unwrap();
    let mut waiter = cluster[0].lock_async("a");
    assert!(poll_once(&mut waiter).is_pending());
    until("it is queued", || waiter.progress() == Progress::Queued);
    let status = cluster[0].status();
    assert_eq!((&*status.holders[0].name, status.holders[0].token), ("a", Some(guard.token())));
    assert_eq!((&*status.waiters[0].name, status.waiters[0].token), ("a", None));
    assert_eq!(status.hears[&NodeId(2)], [NodeId(1)]);
}

#[test]
fn handles_can_go_anywhere() {
    fn portable<T: Send + Sync + 'static>(_: &T) {}
    let cluster = steady_cluster(1);
    let guard: Guard = cluster[0].lock("a").unwrap();
    portable(&(cluster[0].clone(), cluster[0].lock_async("b"), guard.lost(), Error::ShutDown));
    portable(&guard);
    assert!(thread::spawn(move || guard.is_valid()).join().unwrap());
}
