//! The rules of leases: when one ends, who may give one, and who waits for it.

use entente_election::views::{MAX_DRIFT_PPM, Request};

use super::scene::{Scene, leases, voters};

#[test]
fn a_view_waits_out_the_lease_of_a_node_that_it_leaves_out() {
    let mut scene = Scene::running(3);
    let (held, old) = scene.lock(1, "x");
    let waiting = scene.ask(2, "x");

    // The others take node 1 for dead well before its guard ends.
    scene.partition([1]);
    scene.await_message(3, 2, "Propose");
    assert!(scene.holds(&held));

    assert!(scene.await_grant(&waiting, 0.5) > old);
    assert!(!scene.holds(&held));
}

#[test]
fn a_lease_on_the_slowest_clock_ends_before_the_fastest_clocks_have_waited_it_out() {
    let mut scene = Scene::new(3, voters(3));
    for (node, sign) in [(1, -1), (2, 1), (3, 1)] {
        scene.set_drift(node, sign * MAX_DRIFT_PPM as i32);
    }
    let mut scene = scene.started();
    scene.lock(1, "x");
    let waiting = scene.ask(3, "x");

    // Node 1 gets the answers to its last heartbeat, and so the longest lease that it can have.
    scene.cut(1, 2);
    scene.cut(1, 3);
    scene.await_grant(&waiting, 1.1);
}

/// This is why `SystemClock` must not follow the time daemon.
#[test]
#[should_panic = "two holders at once"]
fn a_clock_that_chrony_slews_at_its_default_limit_would_leave_two_guards_valid() {
    let mut scene = Scene::new(3, voters(3));
    scene.set_drift(1, -83_333);
    let mut scene = scene.started();
    scene.lock(1, "x");
    let waiting = scene.ask(3, "x");
    scene.partition([1]);
    scene.await_grant(&waiting, 1.1);
}

#[test]
fn an_acknowledgement_that_comes_late_gives_no_more_than_one_that_came_at_once() {
    let mut scene = Scene::running(3);
    let (held, _) = scene.lock(1, "x");
    let waiting = scene.ask(2, "x");
    for other in [2, 3] {
        scene.cut(1, other);
        scene.hold(other, 1);
    }
    scene.wait(0.6);

    // Counted from now, these would carry node 1 far past the wait of the others.
    scene.release(2, 1);
    scene.release(3, 1);
    scene.await_grant(&waiting, 0.5);
    assert!(!scene.holds(&held));
}

#[test]
fn a_member_stops_acknowledging_a_node_that_it_still_hears_once_a_view_leaves_it_out() {
    let mut scene = Scene::running(3);
    let (held, _) = scene.lock(1, "x");
    let waiting = scene.ask(3, "x");

    // Nodes 1 and 2 are a majority, and could keep node 1's lease alive for ever.
    scene.sever(1, 3);
    scene.await_grant(&waiting, 2.0);
    assert!(!scene.holds(&held));
}

#[test]
fn a_node_that_was_left_out_is_not_acknowledged_until_a_view_with_it_is_installed() {
    let mut scene = Scene::running(3);
    let (held, _) = scene.lock(1, "x");
    scene.sever(1, 3);
    scene.await_message(3, 2, "Propose");

    // Node 2 accepts a view without node 1, and then one with it, which its disk holds up. Among more
    // nodes the first could still be installed, counting on node 2 to let the lease run out.
    scene.wait(0.01);
    scene.crash(3);
    scene.stall_disk(2, leases(1.8));
    scene.await_message(2, 1, "Propose");
    assert!(scene.holds(&held));
    assert!(scene.within(1.0, |scene| !scene.holds(&held)));
}

#[test]
fn a_restart_does_not_make_a_node_acknowledge_those_that_it_had_left_out() {
    let mut scene = Scene::running(3);
    scene.sever(1, 3);
    scene.await_view(&[2, 3]);

    scene.forget();
    scene.bounce(2);
    scene.wait(0.9);
    assert!(!scene.was_leased(1));
}

#[test]
fn a_renewal_after_the_deadline_revives_no_guard() {
    let mut scene = Scene::running(3);
    let (held, old) = scene.lock(1, "x");

    // The acknowledgements are held up until the lease is over, and no view has been proposed since.
    scene.hold_ordered(2, 3);
    scene.hold(2, 1);
    scene.hold(3, 1);
    assert!(scene.within(1.0, |scene| !scene.holds(&held)));
    scene.wait(0.05);
    scene.forget();
    scene.release(2, 1);
    scene.release(3, 1);
    assert!(scene.within(0.01, |scene| scene.was_leased(1)));
    assert!(!scene.holds(&held));
    scene.heal();

    // Nor is the dead guard reported as a hold.
    assert!(scene.lock(2, "x").1 > old);
}

#[test]
fn a_node_that_wakes_after_its_lease_grants_nothing_from_its_cache() {
    let mut scene = Scene::running(3);
    let (cached, _) = scene.lock(1, "x");
    scene.unlock(&cached);
    scene.pause(1);
    let (held, token) = scene.lock(2, "x");

    // The request comes before any timer or packet has told node 1 what time it is.
    scene.resume(1);
    let waiting = scene.ask(1, "x");
    scene.await_view(&[1, 2, 3]);
    assert!(scene.holds(&held) && !scene.holds(&waiting));

    scene.unlock(&held);
    assert!(scene.await_grant(&waiting, 0.1) > token);
}

#[test]
fn a_node_that_leaves_ends_its_guards_and_nobody_waits_for_its_lease() {
    let mut scene = Scene::running(3);
    let (held, _) = scene.lock(3, "x");
    let waiting = scene.ask(1, "x");

    scene.request(3, Request::Leave);
    scene.await_grant(&waiting, 0.05);
    assert!(!scene.holds(&held));
    assert_eq!(scene.leader(), Some(2));
}
