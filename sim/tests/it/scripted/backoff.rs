//! A member that keeps failing waits longer each time before it is taken back.

use entente_mutex_algos::locks;

use super::scene::{Protocol, Scene, among_peers, leases, stack, voters};
use super::tenures::pass_by;

/// Cuts a node off until it is left out, and says how many leases pass from then until it is back.
fn fail_and_return(scene: &mut Scene, node: u64) -> u64 {
    scene.partition([node]);
    assert!(scene.within(2.0, |scene| scene.view(3).is_some_and(|view| view.member(node.into()).is_none())));
    let left_out = scene.now();
    scene.heal();
    assert!(scene.within(12.0, |scene| scene.view(node).is_some()));
    scene.wait(0.01);
    (scene.now() - left_out).as_secs()
}

#[test]
fn the_wait_doubles_up_to_ten_leases_under_any_algorithm_and_is_forgiven_in_time() {
    let stacks: [fn(_, _) -> Protocol; 2] = [stack, among_peers];
    for stack in stacks {
        let mut scene = Scene::of(3, move |_| stack(voters(3), locks::Config::default())).started();
        assert_eq!([(); 7].map(|()| fail_and_return(&mut scene, 1)), [0, 1, 2, 4, 8, 10, 10]);
        scene.wait(20.0);
        assert_eq!(fail_and_return(&mut scene, 1), 0);
    }
}

#[test]
fn a_voter_that_the_majority_needs_does_not_wait() {
    let mut scene = Scene::running(3);
    (0..5).for_each(|_| _ = fail_and_return(&mut scene, 1));
    scene.partition([1]);
    scene.await_view(&[2, 3]);
    scene.heal();
    scene.crash(2);
    let waiting = scene.ask(1, "x");
    scene.await_grant(&waiting, 1.5);
    assert_eq!(scene.leader(), Some(3));
}

#[test]
fn a_worker_in_a_crash_loop_delays_nobody_and_is_soon_kept_out() {
    let mut scene = Scene::new(4, voters(3)).started();
    let mut epochs = Vec::new();
    for _ in 0..10 {
        scene.bounce(4);
        pass_by(&mut scene, &[1], 2.0);
        epochs.push(scene.view(1).unwrap().epoch());
    }
    assert_eq!(epochs[4], epochs[9], "{epochs:?}");
}

#[test]
fn a_member_whose_syncs_take_longer_than_two_leases_waits_longer_each_time_and_delays_nobody() {
    let mut scene = Scene::new(4, voters(3)).started();
    scene.crash(4);
    let mut tries = Vec::new();
    while scene.now() < leases(45.0) {
        // Each write takes two and a half leases from when a view calls for it.
        scene.forget();
        pass_by(&mut scene, &[2], 0.0001);
        scene.stall_disk(1, leases(2.5));
        if scene.has_sent(3, 1, "Propose") {
            tries.push(scene.now().as_secs());
            pass_by(&mut scene, &[2], 2.6);
        }
    }
    let gaps: Vec<_> = tries.windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert!(gaps.is_sorted() && gaps.last() >= Some(&10) && gaps.len() < 8, "{tries:?}");
}
