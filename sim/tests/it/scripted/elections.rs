//! Situations in which other elections have gone wrong.

use entente_election::AnyElection;
use entente_election::views::{Config, Views};
use entente_mutex_algos::{AnyAlgorithm, Locks, locks};

use super::scene::{Scene, voters};

/// A running cluster for each election.
pub(super) fn clusters(nodes: u64, config: Config) -> impl Iterator<Item = Scene> {
    AnyElection::NAMES.iter().map(move |election| {
        println!("under {election}");
        let (config, locks) = (config.clone(), Locks::new(AnyAlgorithm::default(), locks::Config::default()));
        Scene::of(nodes, move |_| Views::new(config.clone(), election.parse().unwrap(), locks.clone()))
            .started()
    })
}

#[test]
fn a_vote_or_a_win_for_an_earlier_incarnation_is_ignored() {
    // The leader restarts as its last vote is on the way, or a member as the news of the win is.
    for (from, to, before) in [(1, 2, "Propose"), (2, 1, "Accepted")] {
        let mut scene = Scene::running(3);
        scene.crash(3);
        scene.await_message(to, from, before);
        scene.hold_ordered(from, to);
        scene.await_message(from, to, if to == 2 { "Accepted" } else { "Install" });
        scene.bounce(to);
        scene.wait(0.1);

        scene.heal();
        assert!(!scene.within(0.5, |scene| scene.view(to).is_some()));
        assert!(scene.await_view(&[1, 2]).epoch() > 2);
    }
}

#[test]
fn the_highest_rank_that_comes_back_with_an_old_epoch_catches_up_before_it_leads() {
    for mut scene in clusters(3, voters(3).preempt(true)) {
        scene.crash(3);
        for _ in 0..4 {
            scene.await_view(&[1, 2]);
            scene.bounce(1);
        }
        let (held, before) = scene.lock(1, "x");

        scene.start(3);
        assert!(scene.within(2.0, |scene| scene.leader() == Some(3)));
        assert!(scene.holds(&held));
        scene.unlock(&held);
        assert!(before.epoch() >= 6 && scene.lock(3, "x").1 > before);
    }
}

/// The two can't hear each other, so each wins an election and asks the same members. Every delay is
/// the same and no clock drifts, so chance won't part them.
#[test]
fn of_two_candidates_that_keep_meeting_one_wins_in_bounded_time() {
    for mut scene in clusters(5, voters(5)) {
        scene.sever(4, 5);
        scene.hold_ordered(4, 1);
        scene.hold_ordered(5, 2);
        (1..=5).for_each(|node| scene.bounce(node));
        scene.wait(3.0);

        scene.release(4, 1);
        scene.release(5, 2);
        assert!(scene.within(1.0, |scene| scene.leader().is_some()));
        let leader = scene.leader();
        assert!(!scene.within(5.0, |scene| scene.leader() != leader));
    }
}
