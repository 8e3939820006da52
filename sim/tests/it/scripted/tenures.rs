//! The rules by which a coordinator goes on granting while members and clients fail around it.

use entente_core::FencingToken;
use entente_election::views::Request;
use entente_mutex_algos::internal::with_epoch_length;
use entente_mutex_algos::locks;
use entente_sim::locks::Event;

use super::scene::{Scene, leases, stack, voters};
use super::sessions::with_holder;

/// Asks for names that nobody has used for `span` leases, and requires each within a round trip.
#[track_caller]
pub(super) fn pass_by(scene: &mut Scene, nodes: &[u64], span: f64) {
    let end = scene.now() + leases(span);
    while scene.now() < end {
        for &node in nodes {
            let fresh = scene.ask(node, &format!("fresh at {:?} for {node}", scene.now()));
            scene.await_grant(&fresh, 0.0021);
            scene.unlock(&fresh);
        }
        scene.wait(0.001);
    }
}

#[test]
fn no_fault_of_a_follower_or_a_joiner_delays_a_name_that_it_does_not_hold() {
    let faults: [fn(&mut Scene, u64); 5] = [
        |scene, node| scene.crash(node),
        |scene, node| scene.bounce(node),
        |scene, node| scene.pause(node),
        |scene, node| scene.partition([node]),
        |scene, node| scene.request(node, Request::Leave),
    ];
    for (fault, victim) in faults.into_iter().flat_map(|fault| [(fault, 1), (fault, 4)]) {
        let mut scene = Scene::new(4, voters(3)).started();
        let client = scene.client();
        let kept = [2, 3, client].map(|node| scene.lock(node, &format!("kept by {node}")).0);
        scene.lock(victim, "x");
        let waiting = scene.ask(client, "x");
        fault(&mut scene, victim);
        pass_by(&mut scene, &[2, 3, client], 1.05);
        assert!(scene.holds(&waiting));

        scene.heal();
        scene.resume(victim);
        scene.start(victim);
        pass_by(&mut scene, &[2, 3, client], 1.2);
        assert!(kept.iter().all(|claim| scene.holds(claim)));
    }
}

#[test]
fn a_release_that_crosses_a_change_of_view_frees_its_name() {
    let mut scene = Scene::running(3);
    let (held, _) = scene.lock(1, "x");
    let waiting = scene.ask(3, "x");
    scene.crash(2);
    scene.await_message(3, 1, "Propose");
    scene.unlock(&held);
    scene.await_grant(&waiting, 0.003);
}

#[test]
fn a_follower_that_is_cut_off_from_the_leader_alone_does_not_depose_it() {
    let ranked = |id| stack(voters(3).rank(u64::from(id == 2)), locks::Config::default());
    let mut scene = Scene::of(3, ranked).started();
    scene.crash(2);
    scene.await_view(&[1, 3]);
    scene.start(2);
    scene.await_view(&[1, 2, 3]);
    scene.wait(0.2);

    // Node 2 outranks the leader, and is the first to take the other for dead.
    scene.cut(3, 2);
    scene.wait(0.5);
    scene.hold_ordered(3, 1);
    assert!(!scene.within(1.5, |scene| scene.leader() != Some(3)));
}

#[test]
fn a_member_that_leaves_frees_its_names_without_waiting_for_the_next_view() {
    let mut scene = Scene::running(3);
    scene.lock(1, "x");
    let waiting = scene.ask(2, "x");
    scene.stall_disk(2, leases(1.0));
    scene.request(1, Request::Leave);
    scene.await_grant(&waiting, 0.003);
}

#[test]
fn a_dead_members_names_wait_for_no_other_failure_and_no_disk() {
    let mut scene = Scene::new(6, voters(3)).started();
    scene.lock(4, "x");
    let waiting = scene.ask(1, "x");
    scene.stall_disk(2, leases(1.9));
    for joiner in 4..=6 {
        scene.crash(joiner);
        scene.wait(0.35);
    }
    scene.await_grant(&waiting, 0.06);
}

#[test]
fn a_member_that_dies_while_a_view_with_it_is_being_agreed_loses_its_names_as_soon() {
    let mut scene = Scene::new(6, voters(3)).started();
    scene.lock(4, "x");
    let waiting = scene.ask(1, "x");
    scene.crash(5);
    scene.await_message(3, 4, "Propose");
    scene.crash(4);

    // The next pre-vote waits for this one.
    scene.wait(0.6);
    scene.crash(6);
    scene.await_grant(&waiting, 0.55);
}

#[test]
fn a_member_that_only_the_leader_has_stopped_hearing_keeps_its_names_while_its_lease_runs() {
    let mut scene = Scene::new(4, voters(3)).started();
    let (held, _) = scene.lock(4, "x");
    let waiting = scene.ask(3, "x");

    // The other voters never get the proposal that would leave it out, so they go on acknowledging it.
    (1..=2).for_each(|voter| scene.hold_ordered(3, voter));
    scene.sever(3, 4);
    assert!(!scene.within(2.0, |scene| !scene.holds(&held) || scene.holds(&waiting)));
    (1..=2).for_each(|voter| scene.release(3, voter));
    scene.await_grant(&waiting, 2.2);
}

#[test]
fn a_voter_that_has_named_a_member_as_expired_gives_it_no_lease_until_the_next_view() {
    let mut scene = Scene::new(4, voters(3)).started();
    scene.lock(4, "x");
    let waiting = scene.ask(3, "x");

    // No view can be agreed. Its lease rests on nodes 2 and 3, and then it would rest on 1 and 3.
    (1..=2).for_each(|voter| scene.hold_ordered(3, voter));
    scene.sever(1, 4);
    scene.wait(1.3);
    scene.release(1, 4);
    scene.release(4, 1);
    scene.wait(0.3);
    scene.sever(2, 4);
    scene.await_grant(&waiting, 1.2);
}

#[test]
fn the_coordinator_steps_over_the_tokens_that_a_dead_node_granted_from_its_cache() {
    // The second count is past the allowance, so the client must have asked again in between.
    for grants in [100, 140_000] {
        let (mut scene, client, held) = with_holder(3);
        scene.unlock(&held);
        for _ in 0..grants {
            let (again, _) = scene.lock(client, "x");
            scene.unlock(&again);
        }
        scene.crash(client);
        scene.lock(1, "x");
    }
}

#[test]
fn a_node_that_lost_messages_keeps_its_names_until_it_has_reported_and_then_only_those() {
    for is_client in [true, false] {
        let mut scene = Scene::running(3);
        let node = if is_client { scene.client() } else { 1 };
        let [(kept, _), (released, _)] = ["kept", "released"].map(|name| scene.lock(node, name));
        let [for_kept, for_released] = ["kept", "released"].map(|name| scene.ask(2, name));
        scene.wait(0.01);
        scene.cut(node, 3);
        scene.unlock(&released);
        scene.drop_link(node, 3);
        scene.heal();
        scene.await_grant(&for_released, 0.5);
        assert!(!scene.within(2.0, |scene| !scene.holds(&kept) || scene.holds(&for_kept)));

        // The coordinator said before the gap that the name is wanted, and doesn't say it again.
        scene.unlock(&kept);
        scene.await_grant(&for_kept, 0.003);
    }
}

#[test]
fn a_grant_that_was_lost_in_a_gap_is_made_again() {
    let (mut scene, client, _) = with_holder(3);
    scene.cut(3, client);
    let waiting = scene.ask(client, "y");
    scene.await_message(3, client, "Grant");
    scene.drop_link(3, client);
    scene.release(3, client);
    scene.await_grant(&waiting, 0.5);
}

#[test]
fn a_leader_whose_lease_has_lapsed_does_not_go_on_with_its_table() {
    let mut lapses = 0;
    for thousandths in (960..1010).step_by(4) {
        let mut scene = Scene::new(4, voters(3)).started();
        let client = scene.client();
        let (held, _) = scene.lock(client, "x");

        // The next view is installed, but the leader pauses before it has recorded that. The others hold no
        // election meanwhile, so they still back it when it wakes.
        scene.request(4, Request::Leave);
        scene.await_message(3, 1, "Install");
        scene.pause(3);
        scene.hold_ordered(1, 2);
        scene.hold_ordered(2, 1);
        scene.wait(f64::from(thousandths) / 1000.0);
        scene.resume(3);
        scene.wait(0.05);
        scene.heal();

        assert!(!scene.within(3.0, |scene| !scene.holds(&held)), "after {thousandths}");
        scene.lock(client, "y");
        lapses += u32::from(scene.has_told(3, |event| *event == Event::Lapsed));
    }
    assert!(lapses > 0);
}

#[test]
fn a_long_report_comes_in_slices_and_takes_in_what_is_released_meanwhile() {
    let mut scene = Scene::running(3);
    let held: Vec<_> = (0..3000).map(|at| scene.ask(1, &at.to_string())).collect();
    scene.await_grant(&held[2999], 0.1);
    scene.crash(3);
    scene.await_message(1, 2, "Reporting");
    assert!(!scene.has_sent(1, 2, "Reported"));
    held.iter().step_by(100).for_each(|claim| scene.unlock(claim));

    for at in (0..3000).step_by(50) {
        let waiting = scene.ask(2, &at.to_string());
        assert_eq!(scene.within(0.03, |scene| scene.holds(&waiting)), at % 100 == 0, "name {at}");
    }
}

#[test]
fn a_coordinator_moves_to_a_new_epoch_before_the_time_in_a_token_runs_out() {
    let short = with_epoch_length(locks::Config::default(), 20);
    let mut scene = Scene::of(3, move |_| stack(voters(3), short)).started();
    let (held, _) = scene.lock(2, "held");
    for round in 0..100 {
        let asked = scene.ask(1, &round.to_string());
        assert!(scene.await_grant(&asked, 0.0021).get() & FencingToken::MAX_TIME <= 40);
    }
    assert!(scene.holds(&held));
}

#[test]
fn a_coordinator_that_gets_no_new_epoch_in_time_stops_until_it_does() {
    let short = with_epoch_length(locks::Config::default(), 2);
    let mut scene = Scene::of(3, move |_| stack(voters(3), short)).started();
    let clients = [(); 4].map(|()| scene.client());
    let (held, _) = scene.lock(2, "held");
    for client in clients {
        scene.lock(client, &client.to_string());
    }
    scene.wait(0.1);
    (1..=3).for_each(|voter| scene.stall_disk(voter, leases(1.5)));
    clients.into_iter().for_each(|client| scene.request(client, Request::Leave));
    scene.wait(0.1);

    let waiting = clients.map(|client| scene.ask(1, &client.to_string()));
    assert!(!scene.within(1.0, |scene| waiting.iter().any(|it| scene.holds(it))));
    waiting.iter().for_each(|it| _ = scene.await_grant(it, 1.0));
    assert!(scene.holds(&held));
}
