//! The rules for nodes that start: anew, again, or with their storage gone.

use std::cell::Cell;
use std::rc::Rc;

use entente_core::NodeId;
use entente_election::views::Config;
use entente_mutex_algos::locks;
use entente_sim::locks::Event;

use super::scene::{Scene, stack, voters};

/// Machines whose settings the story can change between starts.
fn adjustable<T: Copy + 'static>(nodes: u64, first: T, config: fn(T) -> Config) -> (Scene, Rc<Cell<T>>) {
    let setting = Rc::new(Cell::new(first));
    let current = setting.clone();
    (Scene::of(nodes, move |_| stack(config(current.get()), locks::Config::default())), setting)
}

#[test]
fn tokens_rise_across_a_restart_of_every_node() {
    let mut scene = Scene::running(3);
    let (_, before) = scene.lock(1, "x");
    (1..=3).for_each(|node| scene.bounce(node));
    assert!(scene.lock(1, "x").1.epoch() > before.epoch());
}

#[test]
fn a_quick_restart_ends_the_view_although_nobody_missed_a_heartbeat() {
    let mut scene = Scene::running(3);
    let (_, before) = scene.lock(1, "x");
    scene.bounce(1);
    assert!(scene.lock(2, "x").1.epoch() > before.epoch());
}

#[test]
fn the_lease_of_a_members_last_incarnation_is_waited_out() {
    // Node 4 has no vote, so it need not wait at its start and is back at once.
    let mut scene = Scene::new(4, voters(3)).started();
    scene.lock(4, "x");
    let waiting = scene.ask(1, "x");
    scene.hold_ordered(2, 3);
    scene.bounce(4);
    scene.wait(0.1);
    scene.heal();
    scene.await_grant(&waiting, 1.0);
    assert_eq!(scene.await_view(&[1, 2, 3, 4]).epoch(), 2);
}

#[test]
fn a_starting_node_assumes_that_it_gave_everyone_a_lease() {
    let mut scene = Scene::running(3);
    scene.partition([1]);
    scene.await_view(&[2, 3]);
    let (held, _) = scene.lock(3, "x");

    // Node 3's lease rests on node 2 alone, which forgets that and now hears only node 1.
    let waiting = scene.ask(1, "x");
    scene.heal();
    scene.partition([3]);
    scene.bounce(2);
    scene.wait(0.5);
    assert!(scene.holds(&held));
    scene.await_grant(&waiting, 1.0);
}

#[test]
fn the_vote_of_an_incarnation_that_is_over_does_not_count() {
    let mut scene = Scene::running(5);
    scene.crash(4);
    scene.await_message(1, 5, "PreVoteGranted");
    scene.hold_ordered(5, 1);

    // Node 2 votes and is wiped, so its next incarnation may give the same epoch to another view. The leader
    // doesn't know, and lacks only the vote of node 1.
    scene.await_message(2, 5, "Accepted");
    scene.sever(2, 5);
    scene.wipe(2);
    scene.start(2);
    scene.wait(0.05);
    scene.release(5, 1);
    scene.await_message(1, 5, "Unheard(n2)");
}

#[test]
fn the_first_view_needs_every_voter() {
    let mut scene = Scene::new(3, voters(3));
    scene.start(1);
    scene.start(2);
    assert!(!scene.within(5.0, |scene| scene.leader().is_some()));
    assert_eq!(scene.protocol(1).unwrap().status(NodeId(1)).missing, [NodeId(3)]);

    // Nobody can have given a lease, so there is none to wait for.
    scene.start(3);
    assert!(scene.within(0.1, |scene| scene.leader().is_some()));
}

#[test]
fn a_wiped_node_and_one_that_never_ran_do_not_found_the_cluster_again() {
    let (mut scene, bootstrap) = adjustable(3, true, |bootstrap| voters(3).bootstrap(bootstrap));
    scene.start(1);
    scene.start(2);
    let (_, before) = scene.lock(1, "x");
    bootstrap.set(false);

    scene.crash(2);
    scene.wipe(1);
    scene.start(1);
    scene.start(3);
    let waiting = scene.ask(1, "x");
    assert!(!scene.within(5.0, |scene| scene.holds(&waiting)));

    scene.start(2);
    assert!(scene.await_grant(&waiting, 2.0) > before);
}

#[test]
fn a_wiped_node_does_not_make_a_majority_with_one_that_missed_a_view() {
    let mut scene = Scene::running(3);
    scene.partition([3]);
    scene.await_view(&[1, 2]);
    let (_, before) = scene.lock(1, "x");

    // Only node 2 remembers epoch 2 now.
    scene.heal();
    scene.partition([2]);
    scene.wipe(1);
    scene.start(1);
    let waiting = scene.ask(3, "x");
    assert!(!scene.within(5.0, |scene| scene.holds(&waiting)));

    scene.heal();
    assert!(scene.await_grant(&waiting, 1.0) > before);
}

#[test]
fn voters_do_not_change_by_a_change_of_configuration() {
    let (mut scene, count) = adjustable(5, 3, voters);
    (1..=3).for_each(|node| scene.start(node));
    scene.await_view(&[1, 2, 3]);

    // Two of three and three of five would both be majorities.
    count.set(5);
    scene.crash(3);
    (3..=5).for_each(|node| scene.start(node));
    scene.await_view(&[1, 2]);
    scene.wait(5.0);
    assert!((3..=5).all(|node| scene.view(node).is_none()));

    let ids = |count| (1..=count).map(NodeId).collect();
    assert!(scene.has_told(3, |event| *event == Event::OtherVoters(ids(3))));
    let refusal = |at: u64, of| scene.protocol(at).unwrap().status(NodeId(at)).refused[&NodeId(of)].clone();
    assert_eq!(refusal(4, 1), "the voters are 1, 2, 3, 4, 5 on node 4 but 1, 2, 3 on node 1");
    assert_eq!(refusal(1, 4), "the voters are 1, 2, 3 on node 1 but 1, 2, 3, 4, 5 on node 4");
}
