//! A majority that is sound is served, whatever state the rest are left in.

use entente_core::NodeId;
use entente_sim::{Rng, Violation, demand, seeds};

use super::elections::clusters;
use super::scene::{Scene, leases, voters};

#[test]
fn a_sound_majority_settles_on_a_view_whatever_stays_wrong_with_the_rest() {
    seeds(20, |seed| {
        let mut rng = Rng::new(seed);
        let nodes = rng.pick(&[3, 4, 5, 5, 7]);
        let without_vote = rng.pick(&[0, 0, 1, 2]);
        for mut scene in clusters(nodes + without_vote, voters(nodes).preempt(rng.chance(0.2))) {
            let mut ids: Vec<u64> = (1..=nodes).collect();
            rng.shuffle(&mut ids);
            ids.splice(..0, (1..=without_vote).map(|nth| nodes + nth));
            for &unsound in &ids[..(without_vote + (nodes - 1) / 2) as usize] {
                match rng.number(0..=9) {
                    0 => scene.crash(unsound),
                    1 | 2 => scene.stall_disk(unsound, leases(1000.0)),
                    _ => {}
                }
                for &other in &ids {
                    match rng.number(0..=7) {
                        0 => scene.cut(unsound, other),
                        1 => scene.cut(other, unsound),
                        _ => {}
                    }
                    scene.wait(rng.pick(&[0.0, 0.0, 0.05, 0.4]));
                }
            }
            if rng.chance(0.5) {
                scene.bounce(ids[ids.len() - 1]);
            }
            scene.wait(10.0);

            let Some(leader) = scene.leader() else { return Err(Violation::new("no leader")) };
            let (view, waiting) = (scene.view(leader).cloned(), scene.ask(leader, "x"));
            let changed = scene.within(3.0, |scene| scene.view(leader) != view.as_ref());
            demand!(!changed && scene.holds(&waiting), "no service in {view:?}");
        }
        Ok(())
    });
}

#[test]
fn a_node_whose_disk_hangs_is_left_out_until_it_recovers() {
    for hung in [1, 5] {
        let mut scene = Scene::running(5);
        let (held, _) = scene.lock(2, "held");

        // Its heartbeats go on, but it can't accept the view that the crash calls for.
        scene.stall_disk(hung, leases(8.0));
        scene.crash(4);
        scene.wait(1.0);
        assert!(scene.within(3.0, |scene| scene.view(3).is_some_and(|view| view.members().len() == 3)));
        scene.lock(3, "x");
        assert_eq!(scene.protocol(3).unwrap().status(NodeId(3)).stalled, [NodeId(hung)]);

        scene.wait(4.0);
        scene.await_view(&[1, 2, 3, 5]);
        assert!(scene.holds(&held));
    }
}

#[test]
fn disks_that_all_hang_cost_nobody_a_lock() {
    let mut scene = Scene::running(5);
    let held = [1, 2, 3, 5].map(|node| scene.lock(node, &node.to_string()).0);
    (1..=5).for_each(|node| scene.stall_disk(node, leases(6.0)));
    scene.crash(4);
    scene.wait(6.0);
    scene.await_view(&[1, 2, 3, 5]);
    assert!(held.iter().all(|claim| scene.holds(claim)));
}

/// Members that accept it would wait for a leader that knows nothing of it, and see nothing wrong.
#[test]
fn a_candidate_proposes_no_view_that_it_would_refuse_itself() {
    for hundredths in 60..80 {
        let mut scene = Scene::running(3);
        scene.crash(1);
        scene.await_view(&[2, 3]);
        scene.wait(0.05);
        scene.start(1);

        // The pre-vote ends about when the candidate stops hearing one who was willing.
        scene.await_message(3, 2, "PreVote");
        scene.hold_ordered(2, 3);
        scene.await_message(1, 3, "PreVoteGranted");
        scene.cut(1, 3);
        scene.wait(f64::from(hundredths) / 100.0);
        scene.release(2, 3);
        scene.wait(0.001);
        assert_eq!(scene.has_sent(3, 2, "Propose"), scene.view(3).is_none(), "after {hundredths}");
    }
}
