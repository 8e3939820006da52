//! What a timeout says about a lock, through `Node`.

use std::task::Poll;
use std::time::Duration;

use entente::mutex_algos::AnyAlgorithm;
use entente::{Error, Node, block_on};

use crate::support::{eventually, poll_once, steady_cluster, together, until};

const TINY: [Duration; 3] = [Duration::ZERO, Duration::from_nanos(1), Duration::from_micros(20)];

#[test]
fn a_zero_or_tiny_timeout_grants_a_free_lock_under_every_algorithm() {
    for algorithm in AnyAlgorithm::NAMES {
        let cluster = Node::local_cluster_with(3, move |it| {
            it.lease(Duration::from_secs(4)).mutex(algorithm.parse::<AnyAlgorithm>().unwrap())
        });
        let cluster = cluster.unwrap();
        together(cluster.iter());
        cluster.iter().for_each(|node| drop(node.lock("first").unwrap()));
        for round in 0..20 {
            for node in cluster.iter() {
                let timeout = TINY[round % TINY.len()];
                // One name is new, and the other is cached at the node that had it last.
                for name in [&format!("new-{round}-{}", node.id()), "cached"] {
                    let result = node.lock_timeout(name, timeout);
                    assert!(result.is_ok(), "{algorithm}, {name}, {timeout:?}: {result:?}");
                }
            }
        }
    }
}

#[test]
fn a_zero_timeout_grants_every_kind_of_free_name() {
    let cluster = steady_cluster(3);
    cluster.iter().for_each(|node| drop(node.lock("first").unwrap()));
    for node in cluster.iter().cycle().take(30) {
        drop(node.request("shared").shared().timeout(Duration::ZERO).wait().unwrap());
        drop(node.request("tried").unless_busy().timeout(Duration::ZERO).wait().unwrap());
        drop(node.semaphore("permits", 2).request(2).timeout(Duration::ZERO).wait().unwrap());
        drop(node.owner().lock_timeout("owned", Duration::ZERO).unwrap());
        drop(node.request_all(["a", "b", "c"]).timeout(Duration::ZERO).wait().unwrap());
        drop(node.election("post").campaign_timeout("me", Duration::ZERO).unwrap());
    }
}

#[test]
fn a_zero_timeout_is_not_refused_for_a_waiter_behind_it() {
    let cluster = steady_cluster(3);
    cluster.iter().for_each(|node| drop(node.lock("first").unwrap()));
    for (round, node) in cluster.iter().cycle().take(30).enumerate() {
        let name = round.to_string();
        let (mut first, mut second) =
            (node.lock_timeout_async(&name, Duration::ZERO), node.lock_async(&name));
        let early = poll_once(&mut first);
        assert!(poll_once(&mut second).is_pending());
        let result = if let Poll::Ready(result) = early { result } else { block_on(first) };
        assert!(result.is_ok(), "{result:?}");
    }
}

#[test]
fn a_zero_timeout_on_a_held_lock_says_so() {
    let cluster = steady_cluster(3);
    cluster.iter().for_each(|node| drop(node.lock("first").unwrap()));
    let (_held, _permits) = (cluster[0].lock("a").unwrap(), cluster[1].semaphore("s", 3).acquire(2).unwrap());
    for node in cluster.iter() {
        assert!(matches!(node.lock_timeout("a", Duration::ZERO), Err(Error::Timeout { .. })));
        let refused = node.semaphore("s", 3).request(2).timeout(Duration::ZERO).wait();
        assert!(matches!(refused, Err(Error::Timeout { .. })));
        let refused = node.request("a").unless_busy().timeout(Duration::ZERO).wait();
        assert!(matches!(refused, Err(Error::Busy { .. })));
    }
}

#[test]
fn a_silent_leader_does_not_make_a_free_lock_anothers() {
    // With this lease nobody notices the silence while the test runs.
    let cluster = Node::local_cluster_with(3, |it| it.lease(Duration::from_secs(200))).unwrap();
    together(cluster.iter());
    cluster.iter().for_each(|node| drop(node.lock("first").unwrap()));
    let leader = eventually("there is a leader", || cluster[0].leader());
    let asker = cluster.iter().find(|node| node.id() != leader).unwrap();
    cluster.isolate([leader]);
    let result = asker.lock_timeout("free", Duration::from_millis(30));
    assert!(matches!(result, Err(Error::NoLeader)), "{result:?}");
}

#[test]
fn a_waiter_in_a_minority_does_not_make_a_free_lock_busy() {
    let cluster = Node::local_cluster(3).unwrap();
    together(cluster.iter());
    cluster.isolate([1]);
    until("node 1 has no view", || cluster[0].status().view.is_none());
    let mut waiter = cluster[0].lock_async("free");
    assert!(poll_once(&mut waiter).is_pending());
    let result = cluster[0].request("free").unless_busy().timeout(Duration::from_millis(30)).wait();
    assert!(matches!(result, Err(Error::NoMajority { .. } | Error::NoLeader)), "{result:?}");
}
