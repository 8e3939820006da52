//! Situations in which other lock services have gone wrong.

use entente_mutex_algos::locks::{self, Failure};
use entente_sim::Weather;
use entente_sim::locks::Event;

use super::scene::{Scene, leases, stack, voters};

#[test]
fn a_waiter_whose_lease_ran_out_in_the_queue_gets_no_guard_from_its_grant() {
    let mut scene = Scene::running(3);
    let (first, _) = scene.lock(2, "x");
    let waiting = scene.ask(1, "x");
    scene.wait(0.1);
    scene.pause(1);
    scene.unlock(&first);
    scene.await_message(3, 1, "Grant");
    let (second, token) = scene.lock(2, "x");

    scene.resume(1);
    assert!(!scene.within(3.0, |scene| scene.holds(&waiting)));
    scene.unlock(&second);
    assert!(scene.await_grant(&waiting, 0.1) > token);
}

#[test]
fn a_holder_that_paused_past_its_lease_has_a_dead_guard_and_a_lower_token() {
    let mut scene = Scene::running(3);
    let (paused, old) = scene.lock(1, "x");
    scene.pause(1);
    let (held, new) = scene.lock(2, "x");

    scene.resume(1);
    assert!(old < new && !scene.within(3.0, |scene| scene.holds(&paused)));

    // Nor does its late release free the lock.
    scene.unlock(&paused);
    let waiting = scene.ask(3, "x");
    assert!(!scene.within(1.0, |scene| scene.holds(&waiting) || !scene.holds(&held)));
}

#[test]
fn a_release_that_is_delivered_again_leaves_the_later_grant_standing() {
    let mut scene = Scene::of(3, |_| stack(voters(3), locks::Config::default().cache(0))).started();
    let mut echoing = Weather::steady(leases(0.001));
    (echoing.repeats, echoing.stragglers, echoing.lateness) = (1.0, 0.5, leases(0.2));
    scene.set_weather(echoing);
    for _ in 0..20 {
        let (earlier, _) = scene.lock(1, "x");
        scene.unlock(&earlier);
        let (later, _) = scene.lock(1, "x");
        let waiting = scene.ask(2, "x");
        assert!(!scene.within(0.3, |scene| scene.holds(&waiting) || !scene.holds(&later)));
        scene.unlock(&waiting);
        scene.unlock(&later);
    }
}

#[test]
fn a_deposed_coordinator_that_wakes_costs_nobody_a_lock() {
    let mut scene = Scene::running(3);
    let (before, _) = scene.lock(1, "before");
    scene.pause(3);
    scene.await_view(&[1, 2]);
    let (after, _) = scene.lock(2, "after");
    scene.wait(2.0);

    scene.resume(3);
    let wanted = [scene.ask(3, "before"), scene.ask(3, "after")];
    scene.await_view(&[1, 2, 3]);
    scene.wait(3.0);
    assert!(scene.holds(&before) && scene.holds(&after) && !wanted.iter().any(|it| scene.holds(it)));
}

#[test]
fn a_wait_that_ends_while_its_grant_is_in_flight_passes_the_lock_on() {
    for timeout in [None, Some(0.2)] {
        let mut scene = Scene::running(3);
        let (first, _) = scene.lock(3, "x");
        let leaving = scene.ask_within(1, "x", timeout);
        scene.wait(0.01);
        let next = scene.ask(2, "x");
        scene.hold_ordered(3, 1);
        scene.unlock(&first);
        scene.wait(0.3);
        assert!(scene.has_sent(3, 1, "Grant"));
        let timed_out = |it: &Event| matches!(it, Event::Service(locks::Event::Failed(_, Failure::TimedOut)));
        assert_eq!(scene.has_told(1, timed_out), timeout.is_some());
        scene.unlock(&leaving);

        scene.heal();
        scene.await_grant(&next, 0.01);
    }
}

#[test]
fn waiters_that_die_together_cost_the_next_one_lease_and_not_one_each() {
    let mut scene = Scene::running(7);
    let (first, _) = scene.lock(6, "x");
    for doomed in 1..=3 {
        scene.ask(doomed, "x");
    }
    scene.wait(0.01);
    let survivor = scene.ask(4, "x");
    (1..=3).for_each(|node| scene.crash(node));
    scene.unlock(&first);
    scene.await_grant(&survivor, 1.05);
}

#[test]
fn a_coordinator_that_dies_just_after_granting_leaves_the_holder_its_lock() {
    let mut scene = Scene::running(3);
    let (granted, waiting) = (scene.ask(1, "x"), scene.ask(2, "x"));
    scene.await_message(3, 1, "Grant");
    scene.crash(3);
    let token = scene.await_grant(&granted, 0.01);

    assert!(!scene.within(5.0, |scene| !scene.holds(&granted) || scene.holds(&waiting)));
    scene.unlock(&granted);
    assert!(scene.await_grant(&waiting, 0.01) > token);
}

#[test]
fn locks_pass_from_node_to_node_with_no_disk_write() {
    let mut scene = Scene::running(3);
    scene.wait(1.0);
    let writes = scene.writes();
    for node in [1, 2, 3, 1] {
        let (held, _) = scene.lock(node, "x");
        scene.unlock(&held);
    }
    scene.wait(1.0);
    assert_eq!(scene.writes(), writes);
}
