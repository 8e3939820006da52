//! The rules by which a client's session opens, keeps its lease and ends.

use entente_core::NodeId;
use entente_election::views::{Change, Request};
use entente_mutex_algos::locks::{self, Failure};
use entente_sim::locks::Event;

use super::scene::{Claim, Scene, leases, stack, voters};

/// `nodes` voters, led by the highest, and a client that holds `x`.
pub(super) fn with_holder(nodes: u64) -> (Scene, u64, Claim) {
    holding(Scene::running(nodes))
}

fn holding(mut scene: Scene) -> (Scene, u64, Claim) {
    let client = scene.client();
    let (held, _) = scene.lock(client, "x");
    scene.wait(0.3);
    (scene, client, held)
}

#[test]
fn a_client_comes_and_goes_with_no_epoch_and_no_disk_write() {
    let mut scene = Scene::running(3);
    let (polite, crashing) = (scene.client(), scene.client());
    let (view, writes) = (scene.view(1).cloned(), scene.writes());
    for (client, name) in [(polite, "x"), (crashing, "y")] {
        let asked = scene.ask(client, name);
        scene.await_grant(&asked, 0.02);
    }
    scene.request(polite, Request::Leave);
    scene.crash(crashing);
    scene.lock(1, "x");
    scene.lock(1, "y");
    scene.wait(0.1);
    assert_eq!((scene.view(1).cloned(), scene.writes()), (view, writes));
    assert_eq!([1, 2, 3].map(|voter| scene.sessions_at(voter)), [0; 3]);
}

#[test]
fn the_names_of_a_silent_client_pass_on_once_its_lease_is_over_and_no_others_wait() {
    for hundredths in (0..25).step_by(4) {
        let (mut scene, client, _) = with_holder(3);
        scene.wait(f64::from(hundredths) / 100.0);
        scene.partition([client]);
        let (cut, waiting) = (scene.now(), scene.ask(1, "x"));
        for fresh in 0.. {
            if scene.within(0.05, |scene| scene.holds(&waiting)) {
                break;
            }
            let passing = scene.ask(2, &format!("fresh {fresh}"));
            scene.await_grant(&passing, 0.003);
            assert!(scene.now() - cut < leases(1.01));
        }
    }
}

/// The other voters would keep its lease alive for ever.
#[test]
fn a_client_that_hears_all_but_the_leader_expires_within_two_leases() {
    let (mut scene, client, held) = with_holder(3);
    scene.sever(client, 3);
    let waiting = scene.ask(1, "x");
    scene.await_grant(&waiting, 2.0);
    assert!(!scene.holds(&held));
}

/// The leader hears every ping, and the client never hears that its cached name is wanted.
#[test]
fn a_client_that_is_heard_by_the_leader_and_does_not_hear_it_expires_within_three_leases() {
    let (mut scene, client, held) = with_holder(3);
    scene.unlock(&held);
    scene.cut(3, client);
    let waiting = scene.ask(1, "x");
    scene.await_grant(&waiting, 3.0);
}

/// Voters 2 and 3 have welcomed it before the founding, so their last word is that they have no cluster.
#[test]
fn a_client_does_not_take_voters_whose_welcome_is_late_for_those_of_another_cluster() {
    let mut scene = Scene::new(3, voters(3));
    (1..=3).for_each(|voter| scene.stall_disk(voter, leases(0.3)));
    scene.start_all();
    let client = scene.client();
    scene.wait(0.1);
    [2, 3].into_iter().for_each(|voter| scene.hold_ordered(voter, client));
    scene.await_view(&[1, 2, 3]);
    scene.wait(1.0);
    scene.heal();
    assert!(!scene.has_told(client, |event| *event == Event::Outlived));
    scene.lock(client, "x");
}

#[test]
fn a_client_with_a_minority_expires_and_opens_another_session_by_itself() {
    let (mut scene, client, held) = with_holder(3);
    scene.partition([client, 1]);
    let (again, other) = (scene.ask(client, "y"), scene.ask(2, "x"));
    scene.await_grant(&other, 1.1);
    assert!(!scene.within(3.0, |scene| scene.holds(&held) || scene.holds(&again)));

    scene.heal();
    scene.await_grant(&again, 0.5);
    assert!(!scene.holds(&held));
}

#[test]
fn a_pong_that_comes_late_gives_no_more_than_one_that_came_at_once() {
    let (mut scene, client, _) = with_holder(3);
    (1..=3).for_each(|voter| scene.hold(voter, client));
    scene.wait(0.25);
    (1..=3).for_each(|voter| scene.cut(client, voter));
    scene.wait(0.4);
    (1..=3).for_each(|voter| scene.release(voter, client));
    (1..=3).for_each(|voter| scene.cut(voter, client));
    scene.lock(1, "x");
}

#[test]
fn a_session_on_the_slowest_clock_ends_before_the_fastest_clocks_have_waited_it_out() {
    let mut scene = Scene::new(3, voters(3));
    (1..=3).for_each(|voter| scene.set_drift(voter, 10_000));
    let mut scene = scene.started();
    let client = scene.client_with_drift(-10_000);
    scene.lock(client, "x");
    scene.wait(0.3);
    scene.partition([client]);
    scene.lock(1, "x");
}

#[test]
fn a_session_whose_lease_has_lapsed_never_revives() {
    let (mut scene, client, held) = with_holder(3);

    // The voters hear every ping, so nothing but the client's own clock ends the session.
    (1..=3).for_each(|voter| scene.hold(voter, client));
    scene.wait(1.1);
    scene.heal();
    assert!(!scene.within(1.0, |scene| scene.holds(&held)));
    scene.lock(client, "x");
}

#[test]
fn a_goodbye_comes_after_the_guards_have_ended_and_frees_their_names_at_once() {
    let (mut scene, client, _) = with_holder(3);
    let waiting = scene.ask(1, "x");
    scene.wait(0.01);
    scene.request(client, Request::Leave);
    scene.await_grant(&waiting, 0.003);
}

/// Nodes 3 and 4 never hear of the revocation. Node 1 waits a lease, confirms and restarts, and only then does
/// node 2 hear of it. If node 1 took the session up again, the lease would rest on 2 and then on 1, and never lapse.
#[test]
fn a_restarted_voter_acknowledges_only_the_sessions_that_it_is_told_of() {
    let (mut scene, client, held) = with_holder(5);
    (2..=4).for_each(|voter| scene.hold_ordered(5, voter));
    scene.sever(client, 5);
    let waiting = scene.ask(5, "x");
    scene.await_message(1, 5, "Revoked");
    scene.wait(0.01);
    assert!(scene.holds(&held));

    scene.hold_ordered(5, 1);
    scene.bounce(1);
    scene.release(5, 2);
    scene.await_grant(&waiting, 1.5);
}

#[test]
fn a_restarted_voter_is_told_of_every_session_and_backs_it_when_another_dies() {
    let (mut scene, _, held) = with_holder(3);
    scene.bounce(1);
    scene.await_view(&[1, 2, 3]);
    scene.wait(0.3);
    scene.crash(2);
    assert!(!scene.within(3.0, |scene| !scene.holds(&held)));
}

#[test]
fn a_leader_that_was_paused_does_not_take_its_own_silence_for_that_of_its_clients() {
    for hundredths in (0..25).step_by(2) {
        let (mut scene, client, held) = with_holder(3);
        scene.wait(f64::from(hundredths) / 100.0);
        scene.cut(client, 3);
        scene.pause(3);
        scene.wait(0.58);
        scene.resume(3);
        scene.wait(0.01);
        scene.heal();
        assert!(!scene.within(2.0, |scene| !scene.holds(&held)), "after {hundredths}");
    }
}

/// Nodes 1 and 2 go on acknowledging, as two of five. The client has never heard that there are five.
#[test]
fn an_acknowledgement_counts_only_under_the_roster_that_it_names() {
    let (mut scene, client, held) = holding(Scene::new(5, voters(3)).started());
    (1..=3).for_each(|voter| scene.hold_ordered(voter, client));
    scene.request(3, Request::Change(0, Box::new(Change::new().promote(4).promote(5))));
    assert!(scene.within(3.0, |scene| scene.has_told(3, |event| *event == Event::Changed(0, Ok(())))));

    (1..=2).for_each(|voter| scene.hold_ordered(3, voter));
    scene.sever(client, 3);
    let waiting = scene.ask(3, "x");
    scene.await_grant(&waiting, 2.0);
    assert!(!scene.holds(&held));
}

/// The new voters never gave it a lease, so they would confirm its expiry at once.
#[test]
fn the_voters_take_no_further_step_while_a_session_may_rest_on_the_old_ones() {
    let (mut scene, client, held) = holding(Scene::new(5, voters(3)).started());
    (3..=5).for_each(|node| scene.sever(client, node));
    scene.wait(0.5);
    scene.partition([client]);
    let change = Change::new().promote(4).promote(5).remove(1).remove(2);
    scene.request(3, Request::Change(0, Box::new(change)));
    let waiting = scene.ask(3, "x");
    scene.await_grant(&waiting, 1.1);
    assert!(!scene.holds(&held));
}

#[test]
fn a_client_keeps_its_lock_while_every_voter_is_replaced() {
    let (mut scene, client, held) = holding(Scene::new(6, voters(3)).started());
    let change = (1..=3).fold(Change::new(), |change, old| change.remove(old).promote(old + 3));
    scene.request(4, Request::Change(0, Box::new(change)));
    scene.await_view(&[4, 5, 6]);
    (1..=3).for_each(|old| scene.crash(old));
    assert!(!scene.within(3.0, |scene| !scene.holds(&held)));
    scene.lock(client, "y");
    assert_eq!(scene.protocol(client).unwrap().roster().voters(), [4, 5, 6].map(NodeId).into());
}

#[test]
fn a_client_that_holds_and_wants_nothing_closes_its_session_and_gives_up_its_cache() {
    let (mut scene, client, held) = with_holder(3);
    scene.unlock(&held);
    scene.wait(10.5);
    assert_eq!([1, 2, 3].map(|voter| scene.sessions_at(voter)), [0; 3]);

    scene.pause(client);
    let waiting = scene.ask(1, "x");
    scene.await_grant(&waiting, 0.003);

    // By now the voters have dropped their links to it.
    scene.wait(10.0);
    scene.resume(client);
    let again = scene.ask_within(client, "y", Some(0.0));
    scene.await_grant(&again, 0.3);
}

#[test]
fn an_idle_client_soon_finds_a_voter_that_it_missed_at_first() {
    let mut scene = Scene::running(3);
    let first = NodeId::client(3).0;
    scene.cut(first, 2);
    let client = scene.client();
    let missing = |scene: &Scene| scene.protocol(client).unwrap().status(NodeId(client)).missing;
    assert_eq!(missing(&scene), [NodeId(2)]);
    scene.heal();
    assert!(scene.within(0.3, |scene| missing(scene).is_empty()));
}

#[test]
fn a_session_past_the_limit_is_refused_at_once_and_admitted_when_there_is_room() {
    let few = |_| stack(voters(3).max_clients(1), locks::Config::default());
    let (mut scene, first, held) = holding(Scene::of(3, few).started());
    let second = scene.client();
    scene.ask(second, "y");
    let is_refusal =
        |it: &Event| matches!(it, Event::Service(locks::Event::Failed(_, Failure::TooManyClients)));
    assert!(scene.within(0.003, |scene| scene.has_told(second, is_refusal)) && scene.holds(&held));

    scene.request(first, Request::Leave);
    scene.wait(0.002);
    scene.lock(second, "y");
}
