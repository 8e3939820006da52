//! The rules of a view change: what a node refuses, and what it gives up when it accepts.

use entente_core::NodeId;
use entente_election::{AnyElection, Views};
use entente_mutex_algos::{AnyAlgorithm, Locks, locks};

use super::scene::{Scene, among_peers, leases, voters};

/// Nodes 1 and 3 in a view, and node 2 just started, so that a view change is a lease away. Their algorithm
/// stops between views. For one that doesn't, see `tenures.rs`.
fn joining() -> Scene {
    rejoining(Scene::of(3, |_| among_peers(voters(3), locks::Config::default())))
}

fn rejoining(scene: Scene) -> Scene {
    let mut scene = scene.started();
    scene.crash(2);
    scene.await_view(&[1, 3]);
    scene.start(2);
    scene
}

#[test]
fn a_node_grants_nothing_between_accepting_a_view_and_running_in_it() {
    let mut scene = joining();
    let (cached, _) = scene.lock(1, "x");
    scene.unlock(&cached);
    scene.await_message(1, 3, "Accepted");
    scene.hold_ordered(3, 1);

    // The others run in the new view. A grant from the cache would bear the old epoch.
    let waiting = scene.ask(1, "x");
    scene.wait(0.5);
    assert!(scene.view(2).is_some() && !scene.holds(&waiting));

    scene.heal();
    assert_eq!(scene.await_grant(&waiting, 0.1).epoch(), scene.view(2).unwrap().epoch());
}

#[test]
fn a_cached_lock_does_not_outlive_its_view_and_a_held_one_does() {
    let mut scene = joining();
    let [(cached, _), (held, _)] = ["cached", "held"].map(|name| scene.lock(1, name));
    scene.unlock(&cached);
    scene.await_view(&[1, 2, 3]);

    let (taken, _) = scene.lock(2, "cached");
    let waiting = [scene.ask(1, "cached"), scene.ask(2, "held")];
    scene.wait(2.0);
    assert!(scene.holds(&taken) && scene.holds(&held) && !waiting.iter().any(|it| scene.holds(it)));
}

#[test]
fn a_deposed_leader_ends_its_guard_before_it_answers() {
    let mut scene = Scene::new(3, voters(3).preempt(true)).started();
    scene.crash(3);
    scene.await_view(&[1, 2]);
    scene.start(3);

    // Node 2 still has its lease, and never hears that the view is installed.
    scene.await_message(2, 3, "Accepted");
    scene.hold_ordered(3, 2);
    assert!(scene.within(0.1, |scene| scene.leader() == Some(3)));
}

#[test]
fn a_node_accepts_one_view_for_an_epoch() {
    let mut scene = Scene::running(3);
    scene.crash(3);

    // Node 2's proposal for epoch 2 is held up, and node 3 comes back to get that epoch.
    scene.await_message(1, 2, "PreVoteGranted");
    scene.hold_ordered(2, 1);
    scene.await_message(2, 1, "Propose");
    scene.pause(2);
    scene.start(3);
    assert_eq!(scene.await_view(&[1, 3]).epoch(), 2);

    // With node 3 gone again and node 2 awake, nothing but the epoch speaks against the proposal.
    scene.crash(3);
    scene.resume(2);
    scene.wait(1.0);
    scene.heal();
    scene.await_message(1, 2, "OldEpoch");
    assert!(scene.await_view(&[1, 2]).epoch() > 2);
}

#[test]
fn an_acceptance_leaves_only_once_it_is_durable() {
    let mut scene = Scene::running(3);
    scene.partition([3]);
    scene.stall_disk(1, leases(1.5));
    scene.await_message(2, 1, "Propose");

    // A power cut now would make node 1 forget the epoch, and it could give it to node 3 as well.
    assert!(!scene.within(0.7, |scene| scene.leader() == Some(2)));
    assert!(scene.within(0.2, |scene| scene.leader() == Some(2)));
}

#[test]
fn a_message_that_comes_before_its_view_is_installed_is_kept() {
    let mut scene = joining();
    scene.await_message(1, 3, "Accepted");
    scene.stall_disk(1, leases(0.3));
    let waiting = scene.ask(1, "x");
    scene.wait(0.2);
    assert!(scene.has_sent(2, 1, "Reported") && scene.view(1).is_none());

    assert_eq!(scene.await_grant(&waiting, 0.2).epoch(), 3);
}

#[test]
fn a_message_of_an_older_view_is_dropped() {
    for algorithm in &AnyAlgorithm::NAMES[1..] {
        let locks = move || Locks::new(algorithm.parse().unwrap(), locks::Config::default());
        let mut scene =
            rejoining(Scene::of(3, move |_| Views::new(voters(3), AnyElection::default(), locks())));

        // The requests cross the proposal. Node 1 asks again in the new view, and if the others took both,
        // they would answer one that nobody waits for. Of several names, some have their token elsewhere.
        scene.await_message(1, 3, "PreVoteGranted");
        let names = ["w", "x", "y", "z"];
        for crossing in names.map(|name| scene.ask(1, name)) {
            scene.await_grant(&crossing, 0.1);
            scene.unlock(&crossing);
        }
        for node in [2, 3, 1] {
            for name in names {
                let (held, token) = scene.lock(node, name);
                assert_eq!(token.epoch(), 3);
                scene.unlock(&held);
            }
        }
    }
}

#[test]
fn a_node_that_cannot_win_disturbs_nobody() {
    let mut scene = Scene::running(3);
    scene.partition([3]);
    let view = scene.await_view(&[1, 2]);
    let (held, _) = scene.lock(2, "x");

    // Node 3 has the highest rank and a majority with node 1, but would drop node 2.
    let writes = scene.writes();
    scene.heal();
    scene.sever(2, 3);
    scene.await_message(1, 3, "Drops");
    scene.wait(5.0);
    assert!(scene.holds(&held));
    assert_eq!((scene.view(1), scene.writes()), (Some(&view), writes));
}

#[test]
fn a_leader_stays_when_a_higher_rank_returns() {
    let mut scene = Scene::running(3);
    scene.crash(3);
    scene.await_view(&[1, 2]);
    scene.start(3);
    assert!(!scene.within(4.0, |scene| scene.leader() != Some(2)));
    assert_eq!(scene.await_view(&[1, 2, 3]).leader(), NodeId(2));
}

#[test]
fn a_new_epoch_begins_before_the_time_in_a_token_runs_out() {
    let short = entente_mutex_algos::internal::with_epoch_length(locks::Config::default(), 20);
    let mut scene = Scene::of(3, move |_| among_peers(voters(3), short)).started();
    let (held, _) = scene.lock(2, "held");
    for _ in 0..100 {
        let (claim, token) = scene.lock(1, "x");
        assert!(token.get() & entente_core::FencingToken::MAX_TIME <= 20);
        scene.unlock(&claim);
    }
    assert!(scene.holds(&held));
}
