//! The rules for naming a cluster, and for admitting peers.

use entente_core::NodeId;
use entente_election::views::Config;
use entente_mutex_algos::locks;
use entente_sim::locks::Event;

use super::scene::{Scene, stack, voters};

fn admits(scene: &Scene, node: u64, peer: u64) -> bool {
    scene.has_told(node, |event| matches!(event, Event::Admitted(it) if it.id == NodeId(peer)))
}

#[test]
fn a_later_candidate_reuses_the_id_that_an_absent_node_has_installed() {
    let mut scene = Scene::new(3, voters(3).bootstrap(true));
    scene.start(2);
    scene.start(3);
    scene.await_message(2, 3, "Accepted");
    scene.cut(3, 2);
    let cluster = |scene: &Scene, node| scene.protocol(node).unwrap().status(NodeId(node)).cluster;
    assert!(scene.within(0.1, |scene| cluster(scene, 3).is_some()));
    scene.crash(3);
    assert_eq!(cluster(&scene, 2), None);

    scene.heal();
    scene.start(1);
    scene.await_view(&[1, 2]);
    scene.start(3);
    scene.await_view(&[1, 2, 3]);
}

#[test]
fn ids_that_only_their_candidates_accepted_hold_up_no_view() {
    let mut scene = Scene::new(5, voters(5).bootstrap(true));
    (1..=2).for_each(|node| scene.start(node));
    for candidate in [4, 3] {
        scene.start(candidate);
        scene.await_message(1, candidate, "PreVoteGranted");
        (1..=2).for_each(|node| scene.cut(candidate, node));
        scene.wait(0.01);
        scene.crash(candidate);
        assert_eq!([candidate, 1].map(|node| scene.protocol(node).map(|it| it.epoch())), [None, Some(0)]);
        scene.wait(1.0);
        scene.heal();
    }
    (3..=4).for_each(|node| scene.start(node));
    scene.await_view(&[1, 2, 3, 4]);
}

#[test]
fn a_diskless_worker_stops_once_its_cluster_has_been_founded_again() {
    let config = |id| if id == 2 { Config::joining([NodeId(1)]).diskless(true) } else { voters(1) };
    let mut scene = Scene::of(2, move |id| stack(config(id), locks::Config::default())).started();
    scene.wipe(1);
    scene.wait(2.0);
    scene.forget_tokens();
    scene.start(1);
    assert!(scene.within(1.0, |scene| scene.has_told(2, |event| *event == Event::Outlived)));
}

#[test]
fn new_founders_do_not_take_the_word_of_a_worker_that_outlived_its_cluster() {
    let config = |id| if id == 4 { Config::joining((1..=3).map(NodeId)) } else { voters(3) };
    let mut scene = Scene::of(4, move |id| stack(config(id), locks::Config::default())).started();
    (1..=3).for_each(|node| scene.wipe(node));
    scene.wait(2.0);
    scene.forget_tokens();
    // The first two hear the worker for a while, since they can found nothing without the third.
    (1..=2).for_each(|node| scene.start(node));
    scene.wait(2.0);
    scene.start(3);
    scene.await_view(&[1, 2, 3]);
    scene.wait(3.0);

    scene.await_view(&[1, 2, 3]);
    assert!(admits(&scene, 1, 2) && !admits(&scene, 1, 4) && !admits(&scene, 4, 1));
    let [new, old] = [1, 4].map(|node| scene.protocol(node).unwrap().status(NodeId(node)));
    let (new_id, old_id) = (new.cluster.unwrap().to_string(), old.cluster.unwrap().to_string());
    for reason in [&new.refused[&NodeId(4)], &old.refused[&NodeId(1)]] {
        assert!(new_id != old_id && reason.contains(&new_id) && reason.contains(&old_id), "{reason}");
    }
}

#[test]
fn a_wiped_voter_is_admitted_only_once_its_storage_names_the_cluster() {
    let mut scene = Scene::running(3);
    scene.wipe(1);
    scene.forget();
    scene.start(1);
    scene.wait(0.5);
    assert!(!admits(&scene, 1, 2) && !admits(&scene, 2, 1));

    // It has installed the view, and its disk is yet to say so.
    scene.await_message(3, 1, "Install");
    scene.stall_disk(1, super::scene::leases(0.5));
    scene.wait(0.4);
    assert!(!admits(&scene, 1, 2));
    assert!(scene.within(0.5, |scene| admits(scene, 1, 2) && admits(scene, 2, 1)));
}
