//! The rules by which a new leader takes over the sessions of the last.

use entente_election::views::Request;

use super::scene::Scene;
use super::sessions::with_holder;

#[test]
fn when_the_leader_dies_clients_keep_their_locks_and_waiters_keep_waiting() {
    let (mut scene, _, held) = with_holder(3);
    let other = scene.client();
    let waiting = scene.ask(other, "x");
    scene.wait(0.1);
    scene.crash(3);
    let fresh = scene.ask(other, "fresh");
    scene.await_grant(&fresh, 1.05);
    assert!(!scene.within(3.0, |scene| !scene.holds(&held) || scene.holds(&waiting)));

    scene.unlock(&held);
    scene.await_grant(&waiting, 0.003);
}

#[test]
fn a_new_leader_grants_nothing_until_a_session_that_only_another_voter_knows_has_reported() {
    let mut scene = Scene::running(3);
    let client = scene.client();
    scene.hold_ordered(3, 2);
    let (held, _) = scene.lock(client, "x");

    // The leader leaves, so that the next begins while the client's lease runs.
    scene.hold_ordered(client, 2);
    scene.request(3, Request::Leave);
    let waiting = scene.ask(2, "x");
    assert_eq!(scene.await_view(&[1, 2]).leader().0, 2);
    scene.wait(0.3);

    scene.release(client, 2);
    assert!(!scene.within(3.0, |scene| !scene.holds(&held) || scene.holds(&waiting)));
}

#[test]
fn a_client_that_pings_and_never_reports_delays_a_new_leader_by_two_leases_at_most() {
    let (mut scene, client, held) = with_holder(3);
    scene.hold_ordered(client, 2);
    scene.crash(3);
    scene.await_view(&[1, 2]);
    let fresh = scene.ask(1, "fresh");
    scene.await_grant(&fresh, 2.0);
    assert!(!scene.holds(&held));
}

#[test]
fn a_client_that_died_before_the_leader_did_adds_nothing_to_the_failover() {
    let (mut scene, client, _) = with_holder(3);
    scene.crash(client);
    scene.wait(0.1);
    scene.crash(3);
    let waiting = scene.ask(1, "x");
    scene.await_grant(&waiting, 1.05);
}

/// The voters have stopped acknowledging it, but its lease runs on for most of a second.
#[test]
fn an_expiry_that_a_leader_left_unfinished_is_not_taken_for_finished() {
    let (mut scene, client, held) = with_holder(3);
    scene.sever(client, 3);
    scene.await_message(3, 1, "Revoke(");
    scene.partition([client]);
    scene.wait(0.01);
    scene.request(3, Request::Leave);
    let waiting = scene.ask(1, "x");
    scene.await_view(&[1, 2]);
    assert!(scene.holds(&held));
    scene.await_grant(&waiting, 1.1);
}

#[test]
fn a_session_whose_names_were_granted_again_gets_none_of_them_back_from_the_next_leader() {
    let (mut scene, client, held) = with_holder(3);

    // Node 1 never hears of the expiry, so it reports the session to the next leader.
    scene.hold_ordered(3, 1);
    scene.pause(client);
    let (taken, _) = scene.lock(2, "x");
    scene.crash(3);
    scene.await_view(&[1, 2]);
    scene.resume(client);
    let again = scene.ask(client, "x");
    assert!(!scene.within(3.0, |scene| scene.holds(&held) || scene.holds(&again) || !scene.holds(&taken)));
    scene.unlock(&taken);
    scene.await_grant(&again, 0.01);
}

#[test]
fn a_grant_of_a_dead_leader_is_ignored_once_the_client_has_reported_to_the_next() {
    let (mut scene, client, _) = with_holder(3);
    scene.hold_ordered(3, client);
    let waiting = scene.ask(client, "y");
    scene.await_message(3, client, "Grant");
    scene.crash(3);
    let first = scene.ask(2, "y");
    scene.await_grant(&first, 1.1);
    scene.wait(0.1);

    scene.heal();
    assert!(!scene.within(1.0, |scene| scene.holds(&waiting)));
    scene.unlock(&first);
    scene.await_grant(&waiting, 0.01);
}

#[test]
fn a_client_drops_its_cache_before_it_reports() {
    let (mut scene, client, held) = with_holder(3);
    scene.unlock(&held);
    scene.crash(3);
    scene.lock(1, "x");
    scene.lock(client, "y");
    let again = scene.ask(client, "x");
    assert!(!scene.within(1.0, |scene| scene.holds(&again)));
}

#[test]
fn a_voter_that_has_reported_ignores_the_admissions_of_an_earlier_leader() {
    let mut scene = Scene::running(3);
    let client = scene.client();
    (1..=2).for_each(|voter| scene.hold_ordered(3, voter));
    scene.ask(client, "x");
    scene.await_message(3, 1, "Admit(");
    scene.crash(client);
    scene.crash(3);
    scene.await_view(&[1, 2]);
    scene.wait(0.1);

    scene.heal();
    scene.wait(0.1);
    assert_eq!([1, 2].map(|voter| scene.sessions_at(voter)), [0, 0]);
}

/// Both voters of the next view have forgotten the session, and the one that knows of it is cut off.
#[test]
fn restarted_voters_wait_out_the_leases_that_they_may_have_given_to_clients() {
    let (mut scene, client, held) = with_holder(3);
    scene.partition([client, 1]);
    scene.bounce(2);
    scene.bounce(3);
    scene.lock(2, "x");
    assert!(!scene.holds(&held));
}
