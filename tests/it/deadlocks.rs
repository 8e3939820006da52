//! Deadlocks among cluster locks, and taking several locks at once.

use std::thread;
use std::time::Duration;

use entente::deadlock::{Deadlock, Victim};
use entente::mutex_algos::algorithms::AnyAlgorithm;
use entente::{Builder, Error, LocalCluster, Node, Owner, block_on};
use futures_util::future::{Either, select};

use crate::processes::Processes;
use crate::support::{poll_once, steady_cluster, together, until};

fn cluster_with(configure: impl Fn(Builder) -> Builder + Send + Sync + 'static) -> LocalCluster {
    Node::local_cluster_with(2, move |it| configure(it.lease(Duration::from_secs(4)))).unwrap()
}

/// Has the owners take two locks in opposite order, and the victim let go. Returns the report.
pub(crate) fn cross([one, other]: [&Owner; 2]) -> Deadlock {
    let held = [one.lock("x").unwrap(), other.lock("y").unwrap()];
    let (outcome, survivor, victim) = match block_on(select(one.lock_async("y"), other.lock_async("x"))) {
        Either::Left((outcome, survivor)) => (outcome, survivor, 0),
        Either::Right((outcome, survivor)) => (outcome, survivor, 1),
    };
    let Err(Error::Deadlock(cycle)) = outcome else { panic!("{outcome:?}") };
    let mut held = Vec::from(held);
    assert!(held.remove(victim).is_valid(), "the victim keeps what it holds");
    assert!(block_on(survivor).unwrap().is_valid());
    cycle
}

fn waits_for(node: &Node, name: &str) {
    until("it waits", || node.status().waiters.iter().any(|claim| claim.name == name));
}

#[test]
fn two_callers_on_two_processes_get_one_deadlock_and_the_other_goes_on() {
    let cluster = Processes::start(2, &["--lease-ms", "4000"]);
    cluster[1].lock("apples");
    cluster[2].lock("pears");
    cluster[1].tell("lock pears");
    let reply = cluster[2].ask("lock apples");
    assert!(reply.starts_with("deadlock ") && reply.contains("apples") && reply.contains("pears"), "{reply}");
    assert_eq!(cluster[2].ask("check pears"), "held");
    assert_eq!(cluster[2].ask("unlock pears"), "ok");
    assert!(cluster[1].reply().starts_with("ok "));
}

#[test]
fn the_report_names_owners_locks_and_nodes_under_every_algorithm() {
    for name in AnyAlgorithm::NAMES {
        let cluster = cluster_with(|it| it.mutex(name.parse::<AnyAlgorithm>().unwrap()));
        let (one, other) = (cluster[0].owner().named("billing"), cluster[1].owner().named("audit\n"));
        assert_eq!(
            cross([&one, &other]).to_string(),
            r#""audit\n" must give way to end a deadlock: "audit\n" on node 2 waits for "x", blocked by "billing"; "billing" on node 1 waits for "y", blocked by "audit\n""#
        );
    }
}

#[test]
fn the_rule_picks_the_victim_and_nobody_is_chosen_for_ever() {
    for rule in [Victim::LowestPriority, Victim::LeastWork, Victim::LowestCost(|it| it.priority.into())] {
        let cluster = cluster_with(move |it| it.deadlock_victim(rule));
        let old = cluster[0].owner().named("old");
        let victims = [(); 4].map(|()| {
            let new = cluster[1].owner().named("new");
            new.set_priority(1);
            new.set_work(1);
            cross([&old, &new]).victim().clone()
        });
        assert_eq!(victims, ["old", "old", "old", "new"]);
    }
}

#[test]
fn a_long_label_is_cut_between_characters() {
    let cluster = steady_cluster(1);
    let (one, other) = (cluster[0].owner(), cluster[0].owner().named(&"€".repeat(1000)));
    assert_eq!(*cross([&one, &other]).victim(), "€".repeat(42));
}

#[test]
fn nodes_that_were_given_different_rules_all_follow_one() {
    let rule = |id: u64| if id == 1 { Victim::Youngest } else { Victim::LeastWork };
    let cluster = cluster_with(move |it| {
        let id = it.id().0;
        it.deadlock_victim(rule(id))
    });
    until("the setting is named", || {
        cluster.iter().any(|it| it.status().summary.contains("deadlock victim"))
    });
    cross([&cluster[0].owner(), &cluster[1].owner()]);
    assert!(cluster.iter().all(|node| node.settings() == cluster[0].settings()));
}

#[test]
fn without_detection_a_cycle_stands_until_a_timeout() {
    let cluster = cluster_with(|it| it.detect_deadlocks(false));
    let (one, other) = (cluster[0].owner(), cluster[1].owner());
    let _held = [one.lock("x").unwrap(), other.lock("y").unwrap()];
    let mut waiting = one.lock_async("y");
    assert!(poll_once(&mut waiting).is_pending());
    assert!(matches!(other.lock_timeout("x", Duration::from_millis(200)), Err(Error::Timeout { .. })));
}

#[test]
fn a_reader_that_asks_again_behind_a_queued_writer_is_told() {
    let cluster = steady_cluster(2);
    let reader = cluster[0].owner();
    let _reading = reader.request("x").shared().wait().unwrap();
    let mut writer = cluster[1].lock_async("x");
    assert!(poll_once(&mut writer).is_pending());
    assert!(matches!(reader.request("x").shared().wait(), Err(Error::AlreadyHeld { .. })));
}

#[test]
fn lock_all_keeps_nothing_after_a_timeout_a_drop_or_a_bad_name() {
    let cluster = steady_cluster(2);
    let busy = cluster[1].lock("c").unwrap();
    let holds_nothing = || cluster[0].status().holders.is_empty() && cluster[0].status().waiters.is_empty();

    let timed = cluster[0].request_all(["c", "a", "b"]).timeout(Duration::from_millis(100)).wait();
    assert!(matches!(timed, Err(Error::Timeout { .. })) && holds_nothing());

    let mut future = cluster[0].request_all(["c", "a"]).into_future();
    until("it has the first", || {
        poll_once(&mut future).is_pending() && !cluster[0].status().holders.is_empty()
    });
    drop(future);
    assert!(holds_nothing());

    assert!(matches!(cluster[0].lock_all(["c", &"z".repeat(2000)]), Err(Error::Name(_))) && holds_nothing());

    drop(busy);
    let guards = cluster[0].lock_all(["c", "a", "c", "b"]).unwrap();
    assert_eq!(guards.iter().map(|guard| guard.name()).collect::<Vec<_>>(), ["c", "a", "b"]);
    assert!(cluster[0].lock_all([""; 0]).unwrap().is_empty());
}

#[test]
fn lock_all_in_opposite_orders_has_no_victim() {
    let cluster = steady_cluster(3);
    thread::scope(|scope| {
        for (node, names) in cluster.iter().zip([["a", "b", "c"], ["c", "b", "a"], ["b", "a", "c"]]) {
            scope.spawn(move || (0..50).for_each(|_| drop(node.owner().lock_all(names).unwrap())));
        }
    });
}

#[test]
fn lock_all_gives_way_by_itself_to_an_owner_that_takes_another_order() {
    let cluster = steady_cluster(2);
    let owner = cluster[1].owner();
    let second = owner.lock("b").unwrap();
    thread::scope(|scope| {
        let all = scope.spawn(|| cluster[0].lock_all(["a", "b"]));
        waits_for(&cluster[0], "b");
        drop((owner.lock("a").unwrap(), second));
        assert_eq!(all.join().unwrap().unwrap().len(), 2);
    });
}

#[test]
fn lock_all_takes_again_what_it_lost_while_it_waited() {
    let cluster = Node::local_cluster_with(3, |it| it.lease(Duration::from_secs(2))).unwrap();
    together(cluster.iter());
    let busy = cluster[1].lock("b").unwrap();
    let mut all = cluster[0].request_all(["a", "b"]).into_future();
    let waits = || cluster[0].status().waiters.iter().any(|claim| claim.name == "b");
    until("it waits for the second", || poll_once(&mut all).is_pending() && waits());
    cluster.isolate([1]);
    let meanwhile = cluster[2].lock("a").unwrap().token();
    cluster.heal();
    drop(busy);
    assert!(block_on(all).unwrap()[0].token() > meanwhile);
}
