//! The cluster's leader, and named elections.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use entente::protocol::Time;
use entente::{Clock, Error, Node, NodeId, block_on};

use crate::support::{eventually, poll_once, steady_cluster, together, until};

#[test]
fn the_next_leader_has_a_higher_token_and_the_last_knows_that_it_is_deposed() {
    let cluster = Node::local_cluster(3).unwrap();
    let leads = |node: &Node| Some((node.id(), node.leadership()?));
    let (first, old) = eventually("a node leads", || cluster.iter().find_map(leads));
    cluster.isolate([first]);
    let others = || cluster.iter().filter(|node| node.id() != first);
    let (second, new) = eventually("another leads", || others().find_map(leads));
    assert!(!old.is_valid() && new.token() > old.token());
    until("all know", || others().all(|node| node.leader() == Some(second)));
}

#[test]
fn with_pre_emption_the_highest_rank_leads() {
    let rank = |id: NodeId| u64::from(id == NodeId(1));
    let cluster = Node::local_cluster_with(3, move |it| {
        let rank = rank(it.id());
        it.rank(rank).preempt(true)
    });
    assert!(cluster.unwrap()[0].lead().is_ok());
}

#[test]
fn a_post_goes_to_the_next_campaigner_when_its_holder_dies() {
    let cluster = Node::local_cluster(3).unwrap();
    let first = cluster[0].election("scheduler").campaign("one").unwrap();
    let mut observer = cluster[2].election("scheduler").observe().unwrap();
    assert_eq!(observer.changed().unwrap().unwrap().value(), "one");
    let mut campaign = Box::pin(cluster[1].election("scheduler").campaign_async("two"));
    assert!(poll_once(&mut campaign).is_pending());

    cluster.crash(1);
    let second = block_on(campaign).unwrap();
    assert!(second.token() > first.token());
    let seen = eventually("it is seen", || observer.changed().unwrap());
    assert_eq!((seen.node(), seen.value(), seen.token()), (NodeId(2), "two", second.token()));
    cluster[2].shutdown();
    eventually("the end is seen", || observer.changed().err().filter(|it| matches!(it, Error::ShutDown)));
}

#[test]
fn a_lock_a_semaphore_and_an_election_of_one_name_are_three_things() {
    let node = &steady_cluster(1)[0];
    let _lock = node.lock("x").unwrap();
    let _permit = node.semaphore("x", 1).request(1).unless_busy().wait().unwrap();
    assert!(node.election("x").campaign_timeout("me", Duration::ZERO).is_ok());
}

#[test]
fn a_leader_whose_own_code_blocks_stays_leader_and_is_still_told_of_loss() {
    let cluster = Node::local_cluster_with(3, |it| it.lease(Duration::from_secs(2))).unwrap();
    together(cluster.iter());
    let term = cluster[0].election("scheduler").campaign("me").unwrap();
    std::thread::sleep(2 * cluster[0].lease());
    assert!(term.is_valid());

    cluster.isolate([1]);
    let _successor = cluster[1].election("scheduler").campaign("another").unwrap();
    assert!(!term.is_valid());
    term.lost().wait();
}

/// A clock that a test can make leap, as it does when a machine has been suspended.
struct Leaping(Instant, AtomicU64);

impl Clock for Leaping {
    fn now(&self) -> Time {
        Time::ZERO + self.0.elapsed() + Duration::from_secs(self.1.load(Ordering::SeqCst))
    }
}

#[test]
fn leases_follow_the_monotonic_clock_alone() {
    let clock = Arc::new(Leaping(Instant::now(), AtomicU64::new(0)));
    let given = clock.clone();
    let cluster = Node::local_cluster_with(1, move |it| it.clock(given.clone())).unwrap();
    let (guard, leadership) = (cluster[0].lock("a").unwrap(), cluster[0].lead().unwrap());
    clock.1.store(3600, Ordering::SeqCst);
    assert!(!guard.is_valid() && !leadership.is_valid());
    assert!(cluster[0].lock("a").unwrap().token() > guard.token());
}
