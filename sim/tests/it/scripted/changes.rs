//! The rules for changing the voters.

use std::cell::Cell;

use entente_core::NodeId;
use entente_election::views::{Change, Declined, ReplicaState, Request};
use entente_mutex_algos::locks;
use entente_sim::Weather;
use entente_sim::locks::Event;

use super::scene::{Scene, leases, stack, voters};

/// Voters 1 to 3, and nodes 4 and 5 in their view without a vote.
fn with_two_newcomers() -> Scene {
    Scene::new(5, voters(3)).started()
}

fn ask_for(scene: &mut Scene, node: u64, change: Change) {
    scene.forget();
    scene.request(node, Request::Change(0, Box::new(change)));
}

fn is_joint(scene: &Scene, node: u64) -> bool {
    scene.protocol(node).unwrap().roster().is_joint()
}

#[track_caller]
fn await_change(scene: &mut Scene, node: u64) {
    assert!(scene.within(5.0, |scene| scene.has_told(node, |event| *event == Event::Changed(0, Ok(())))));
}

#[test]
fn the_old_voters_and_the_new_never_serve_apart() {
    let mut scene = with_two_newcomers();
    let (held, _) = scene.lock(4, "x");
    ask_for(&mut scene, 3, Change::new().promote(4).promote(5).remove(1).remove(2));

    // Nodes 1 and 2, a majority of the old voters, never hear that the first step was installed.
    // Nodes 3 to 5 are all of the new.
    assert!(scene.within(0.1, |scene| scene.has_sent(1, 3, "Accepted") && scene.has_sent(2, 3, "Accepted")));
    scene.partition([1, 2]);
    let waiting = scene.ask(1, "x");
    scene.await_grant(&waiting, 2.0);
    assert!(is_joint(&scene, 3) && !scene.holds(&held));

    scene.heal();
    await_change(&mut scene, 3);
    scene.await_view(&[3, 4, 5]);
}

#[test]
fn a_joint_roster_needs_a_majority_of_the_new_voters_too() {
    let mut scene = with_two_newcomers();
    ask_for(&mut scene, 3, Change::new().promote(4).promote(5).remove(1).remove(2));
    assert!(scene.within(0.1, |scene| (1..=5).all(|node| is_joint(scene, node))));

    // For all that nodes 1 and 2 know, the second step has been taken without their hearing of it.
    scene.partition([1, 2]);
    let waiting = scene.ask(1, "x");
    assert!(!scene.within(4.0, |scene| scene.holds(&waiting)));

    scene.heal();
    await_change(&mut scene, 3);
}

#[test]
fn the_old_voters_stay_until_no_lease_rests_on_them_alone() {
    let mut scene = with_two_newcomers();
    let (held, _) = scene.lock(1, "x");
    let waiting = scene.ask(4, "x");

    // Node 1's lease goes on growing on the word of nodes 2 and 3, which are about to lose their votes.
    // If they left now, nodes 4 and 5 would wait only for what they gave node 1 themselves.
    scene.cut(1, 4);
    scene.cut(1, 5);
    scene.wait(0.4);
    ask_for(&mut scene, 3, Change::new().promote(4).promote(5).remove(2).remove(3));
    scene.wait(0.1);
    assert!(is_joint(&scene, 3) && scene.holds(&held));

    scene.await_grant(&waiting, 2.0);
    await_change(&mut scene, 3);
}

#[test]
fn a_proposal_made_under_an_older_roster_is_refused() {
    // Node 3's second incarnation has a floor, so that its epoch is no reason to refuse.
    let starts = Cell::new(0);
    let spawn = move |id| {
        let is_back = id == 3 && starts.replace(starts.get() + 1) > 0;
        stack(voters(3).token_floor(if is_back { 1 << 50 } else { 0 }), locks::Config::default())
    };
    let mut scene = Scene::of(5, spawn).started();
    scene.partition([3]);
    scene.await_view(&[1, 2, 4, 5]);
    scene.bounce(3);
    scene.release(1, 3);
    scene.release(3, 1);

    // It asks node 1, with which it is two of the three that it knows. Meanwhile they become five.
    scene.wait(0.5);
    scene.hold_ordered(3, 1);
    scene.await_message(3, 1, "PreVote");
    ask_for(&mut scene, 1, Change::new().promote(4).promote(5));
    await_change(&mut scene, 1);
    scene.release(3, 1);
    scene.await_message(1, 3, "OldConfiguration");
    scene.wait(0.2);
    assert_eq!(scene.protocol(3).unwrap().roster().voters(), (1..=5).map(NodeId).collect());
}

#[test]
fn former_voters_stay_until_the_new_ones_have_recorded_that_they_are_not_needed() {
    let mut scene = Scene::running(3);
    ask_for(&mut scene, 3, Change::new().remove(2).remove(3));
    assert!(scene.within(0.1, |scene| is_joint(scene, 3)));
    scene.await_message(3, 2, "Propose");
    scene.hold_ordered(2, 3);
    scene.await_message(1, 3, "Accepted");

    // Node 1 restarts with the joint roster. The others install the roster in which it is the only
    // voter. If they stopped now, it would wait for their votes for ever.
    scene.bounce(1);
    scene.hold_ordered(1, 2);
    scene.hold_ordered(1, 3);
    scene.await_message(3, 1, "Hello");
    scene.hold_ordered(2, 1);
    scene.hold_ordered(3, 1);
    scene.set_weather(Weather::steady(leases(0.0001)));
    scene.release(2, 3);
    scene.wait(0.1);
    let is_removed = |scene: &Scene, node| scene.has_told(node, |event| *event == Event::Removed);
    assert!(!is_joint(&scene, 3) && is_joint(&scene, 1));
    assert!(!is_removed(&scene, 2) && !is_removed(&scene, 3));

    scene.heal();
    scene.await_view(&[1]);
    assert!(is_removed(&scene, 2) && is_removed(&scene, 3));
}

#[test]
fn a_node_that_comes_back_counts_no_majority_until_it_has_installed_the_roster() {
    let mut scene = with_two_newcomers();
    scene.partition([1]);
    scene.await_view(&[2, 3, 4, 5]);
    ask_for(&mut scene, 3, Change::new().promote(4).promote(5));
    await_change(&mut scene, 3);

    // The others acknowledge it again. Two of them are a majority of the three voters that it last
    // ran with, but three of five could leave it out without those two.
    scene.heal();
    scene.await_message(1, 3, "Accepted");
    scene.hold_ordered(3, 1);
    assert!(!scene.within(0.5, |scene| scene.was_leased(1)));

    scene.heal();
    scene.await_view(&[1, 2, 3, 4, 5]);
}

/// Voters 1 to 3 and nodes 4 and 5, of which all but node 5 keep a copy of the replicated store.
fn with_a_store() -> Scene {
    let spawn = |id| {
        let config = if id == 5 { voters(3) } else { voters(3).replica(ReplicaState::default()) };
        stack(config, locks::Config::default())
    };
    let mut scene = Scene::of(5, spawn).started();
    (1..=3).for_each(|node| report(&mut scene, node, 0));
    scene.wait(0.1);
    scene
}

/// Has a node's copy say that it has caught up, and has the voters of the roster with this many steps.
fn report(scene: &mut Scene, node: u64, follows: u64) {
    let state = ReplicaState { has_data: true, caught_up: true, follows: Some(follows) };
    scene.request(node, Request::Replica(state));
}

#[track_caller]
fn await_refusal(scene: &mut Scene, node: u64, why: Declined) {
    let refusal = Event::Changed(0, Err(why));
    assert!(scene.within(10.0, |scene| scene.has_told(node, |event| *event == refusal)));
}

#[test]
fn a_newcomer_gets_no_vote_without_a_copy_that_has_caught_up() {
    let mut scene = with_a_store();
    ask_for(&mut scene, 5, Change::new().promote(5));
    await_refusal(&mut scene, 5, Declined::NoReplica(NodeId(5)));
    ask_for(&mut scene, 5, Change::new().promote(4));
    await_refusal(&mut scene, 5, Declined::NotCaughtUp(NodeId(4)));
    assert_eq!(scene.protocol(3).unwrap().roster().steps(), 0);
}

#[test]
fn a_former_voter_runs_on_until_the_store_has_dropped_it_whoever_leads_by_then() {
    let mut scene = with_a_store();
    ask_for(&mut scene, 5, Change::new().promote(4).remove(1));
    scene.wait(0.5);
    report(&mut scene, 4, 0);
    scene.wait(2.0);
    scene.crash(3);
    scene.await_view(&[1, 2, 4, 5]);
    scene.wait(2.0);
    assert!(!scene.has_told(1, |event| *event == Event::Removed));
    assert!(!scene.has_told(5, |event| matches!(event, Event::Changed(..))));

    report(&mut scene, 2, 2);
    await_change(&mut scene, 5);
    scene.await_view(&[2, 4, 5]);
}

#[test]
fn a_store_that_followed_an_earlier_founding_further_is_still_waited_for() {
    let mut scene = with_a_store();
    (1..=4).for_each(|node| report(&mut scene, node, 2));
    scene.wait(0.1);
    ask_for(&mut scene, 5, Change::new().promote(4).remove(1));
    scene.wait(3.0);
    assert!(!scene.has_told(1, |event| *event == Event::Removed));

    let steps = scene.protocol(3).unwrap().roster().steps();
    report(&mut scene, 2, steps);
    await_change(&mut scene, 5);
}

#[test]
fn no_voter_is_removed_while_the_rest_need_a_copy_that_lags() {
    let mut scene = with_a_store();
    scene.request(2, Request::Replica(ReplicaState::default()));
    scene.wait(0.1);
    ask_for(&mut scene, 5, Change::new().remove(1));
    await_refusal(&mut scene, 5, Declined::NotCaughtUp(NodeId(2)));
}
