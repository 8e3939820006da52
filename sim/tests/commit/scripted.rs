//! Scripted situations, many of which other systems got wrong.

use std::time::Duration;

use entente::txn::commit::Doubt;
use entente::txn::{Conflict, Error, Reason};
use entente::{Operations, Outcome, TransactionId};
use entente_sim::{Violation, sleep};

use crate::database::{USUAL_DELAY, Work};
use crate::scene::{Op, Scene, TIMEOUT, TRANSFER, script};

/// Runs a script on four nodes. Node 1 has committed once already, so its next commit needs its disk only for
/// the decision.
fn on_four_nodes(test: impl AsyncFn(Scene) -> Result<(), Violation> + 'static) {
    script(
        4,
        4,
        |builder| builder,
        async move |scene| {
            scene.ended(scene.begin(1, &[Op::Sign(2), Op::Sign(3)])).await?;
            scene.settle().await;
            test(scene).await
        },
    );
}

/// Hangs the disk of node 1, and has it run a plan until the votes of nodes 2 and 3 are in.
async fn stall_the_decision(scene: &Scene, plan: &[Op]) -> TransactionId {
    scene.cluster.hang_disk(1);
    let id = scene.begin(1, plan);
    sleep(TIMEOUT / 4).await;
    assert!(scene.is_prepared(2) && scene.is_prepared(3));
    id
}

#[test]
fn nobody_hears_of_a_commit_before_the_decision_is_durable() {
    on_four_nodes(async |scene| {
        let id = stall_the_decision(&scene, &TRANSFER).await;
        sleep(4 * TIMEOUT).await;
        assert!(scene.result(id).is_none() && scene.is_prepared(2) && scene.is_prepared(3));
        scene.cluster.mend_disk(1);
        assert!(scene.took_effect(id).await?);
        Ok(())
    });
}

#[test]
fn recovery_leaves_alone_a_branch_whose_coordinator_is_still_deciding() {
    on_four_nodes(async |scene| {
        let id = stall_the_decision(&scene, &[&TRANSFER[..], &[Op::Database]].concat()).await;
        scene.cluster.crash(2);
        sleep(TIMEOUT).await;
        scene.cluster.start(2)?;
        sleep(8 * TIMEOUT).await;
        assert_eq!(
            (scene.doubts(2).first(), scene.database.work(id)),
            (Some(&Doubt::Undecided), Some(Work::Prepared))
        );
        scene.cluster.mend_disk(1);
        assert!(scene.took_effect(id).await?);
        Ok(())
    });
}

#[test]
fn a_prepare_that_lands_after_its_coordinator_gave_up_or_restarted_is_rolled_back() {
    for restarts in [false, true] {
        on_four_nodes(async move |scene| {
            scene.database.server().delay = 4 * TIMEOUT..=4 * TIMEOUT;
            scene.cluster.hold(1, 2);
            let id = scene.begin_with_timeout(1, &[Op::Sign(2), Op::Database], Some(TIMEOUT / 8));
            sleep(TIMEOUT / 16).await;
            scene.database.server().delay = USUAL_DELAY;
            if restarts {
                scene.cluster.crash(1);
            }
            sleep(TIMEOUT / 8).await;
            assert!(!scene.is_prepared(2) && scene.database.work(id) == Some(Work::Open));
            scene.cluster.heal();
            if restarts {
                scene.until("node 2 has prepared", || scene.is_prepared(2)).await;
                scene.cluster.start(1)?;
            }
            scene
                .until("the prepare has landed", || scene.database.server().ever_prepared.contains(&id))
                .await;
            assert!(!scene.took_effect(id).await?);
            Ok(())
        });
    }
}

#[test]
fn a_commit_whose_connection_drops_is_unknown_and_can_be_asked_about() {
    for (from, to, commits) in [(2, 1, true), (1, 2, false)] {
        on_four_nodes(async move |scene| {
            scene.cluster.cut(from, to);
            let id = scene.begin(1, &[Op::Sign(2)]);
            let result = scene.ended(id).await;
            assert!(matches!(result, Err(Error::Unknown { .. })), "{result:?}");
            [1, 2].into_iter().for_each(|node| scene.cluster.crash(node));
            scene.cluster.heal();
            scene.cluster.start(1).and(scene.cluster.start(2))?;
            scene.cluster.ready().await;
            assert_eq!(scene.ask(4, id).await, Some(commits).into());
            assert_eq!(scene.took_effect(id).await?, commits);
            Ok(())
        });
    }
}

#[test]
fn a_participant_in_doubt_keeps_its_locks_across_a_restart_and_never_guesses() {
    on_four_nodes(async |scene| {
        let id = stall_the_decision(&scene, &TRANSFER).await;
        [1, 2].into_iter().for_each(|node| scene.cluster.crash(node));
        scene.cluster.mend_disk(1);
        scene.cluster.start(2)?;
        sleep(4 * TIMEOUT).await;
        let reader = scene.begin(4, &[Op::Read((2, 0))]);
        sleep(20 * TIMEOUT).await;
        assert_eq!([2, 3].map(|node| scene.doubts(node)), [[Doubt::CoordinatorSilent]; 2]);
        assert_eq!(scene.cluster.node(2).store().waits()[0].blockers[0].id, id);
        scene.cluster.start(1)?;
        assert!(scene.took_effect(reader).await?);
        Ok(())
    });
}

#[test]
fn a_participant_learns_of_a_commit_from_another_when_the_coordinator_is_gone() {
    on_four_nodes(async |scene| {
        let id = stall_the_decision(&scene, &TRANSFER).await;
        scene.cluster.cut(1, 3);
        scene.cluster.mend_disk(1);
        scene.until("node 2 has the decision", || !scene.is_prepared(2)).await;
        scene.cluster.crash(1);
        assert!(scene.is_prepared(3) && scene.took_effect(id).await?);
        Ok(())
    });
}

#[test]
fn a_participant_that_has_forgotten_a_commit_does_not_deny_it() {
    on_four_nodes(async |scene| {
        let id = stall_the_decision(&scene, &TRANSFER).await;
        [1, 2].into_iter().for_each(|node| scene.cluster.cut(node, 3));
        scene.cluster.mend_disk(1);
        scene.ended(id).await?;
        sleep(TIMEOUT).await;
        scene.cluster.crash(1);
        scene.cluster.bounce(2)?;
        scene.cluster.heal();
        sleep(20 * TIMEOUT).await;
        assert_eq!(scene.doubts(3), [Doubt::CoordinatorSilent]);
        scene.cluster.start(1)?;
        assert!(scene.took_effect(id).await?);
        Ok(())
    });
}

#[test]
fn a_participant_that_has_not_voted_lets_the_others_abort() {
    on_four_nodes(async |scene| {
        // The vote of node 3 waits behind this reader.
        let mut reader = scene.cluster.node(3).store().begin();
        reader.get_async("cells", [0]).await?;
        let id = scene.begin(1, &TRANSFER);
        sleep(TIMEOUT / 4).await;
        assert!(scene.is_prepared(2) && !scene.is_prepared(3));
        scene.cluster.crash(1);
        scene.until("node 2 has aborted", || !scene.is_prepared(2)).await;
        drop(reader);
        assert!(!scene.took_effect(id).await?);
        Ok(())
    });
}

#[test]
fn a_reader_keeps_its_locks_until_every_writer_has_voted() {
    on_four_nodes(async |scene| {
        let mut rival = scene.cluster.node(3).store().begin();
        rival.get_async("cells", [0]).await?;
        let id = scene.begin(1, &[Op::Read((2, 0)), Op::Update((3, 0))]);
        sleep(TIMEOUT).await;
        let mut writer = scene.cluster.node(2).store().begin();
        writer.set_timeout(Some(TIMEOUT));
        assert!(matches!(writer.put_async("cells", [0], [0; 8]).await, Err(Error::TimedOut)));
        drop(rival);
        assert!(scene.took_effect(id).await?);
        Ok(())
    });
}

#[test]
fn a_coordinator_that_vanishes_before_the_vote_frees_its_locks_within_the_timeout() {
    on_four_nodes(async |scene| {
        scene.begin(1, &[Op::Claim((2, 0)), Op::Pause(TIMEOUT)]);
        sleep(TIMEOUT / 8).await;
        scene.cluster.crash(1);
        let next = scene.begin(4, &[Op::Claim((2, 0))]);
        sleep(TIMEOUT / 2).await;
        assert!(scene.result(next).is_none());
        sleep(TIMEOUT).await;
        assert!(matches!(scene.result(next), Some(Ok(()))));
        Ok(())
    });
}

#[test]
fn a_wiped_coordinator_presumes_nothing_and_an_operator_can_force_the_outcome() {
    on_four_nodes(async |scene| {
        let id = stall_the_decision(&scene, &TRANSFER).await;
        [2, 3].into_iter().for_each(|node| scene.cluster.cut(1, node));
        scene.cluster.mend_disk(1);
        scene.ended(id).await?;
        scene.cluster.wipe(1);
        scene.cluster.heal();
        scene.cluster.start(1)?;
        sleep(20 * TIMEOUT).await;
        assert_eq!([2, 3].map(|node| scene.doubts(node)), [[Doubt::NoRecord]; 2]);
        assert_eq!(scene.ask(4, id).await, Outcome::Unknown);
        for node in [2, 3].map(|node| scene.cluster.node(node)) {
            node.coordinator().force_outcome_dangerously_async(id, Outcome::Committed).await?;
        }
        assert!(scene.took_effect(id).await?);
        Ok(())
    });
}

#[test]
fn the_report_of_a_wrongly_forced_abort_outlasts_a_power_cut() {
    on_four_nodes(async |scene| {
        let id = stall_the_decision(&scene, &TRANSFER).await;
        scene.cluster.hold(1, 2);
        scene.until("node 2 has lost touch", || scene.doubts(2) == [Doubt::CoordinatorSilent]).await;
        scene.cluster.node(2).coordinator().force_outcome_dangerously_async(id, Outcome::Aborted).await?;
        // The commit arrives once the store has synced the abort, and while node 2 can't sync its report.
        sleep(TIMEOUT / 4).await;
        scene.cluster.hang_disk(2);
        scene.cluster.mend_disk(1);
        scene.cluster.heal();
        let listed = || scene.cluster.node(2).coordinator().heuristic_outcomes().len();
        scene.until("node 2 has found half a transaction", || listed() == 1).await;
        sleep(TIMEOUT).await;
        scene.cluster.bounce(2)?;
        scene.cluster.mend_disk(2);
        scene.settle().await;
        assert_eq!(listed(), 1);
        Ok(())
    });
}

#[test]
fn a_deadlock_over_four_nodes_has_one_victim_which_is_shown_the_cycle() {
    on_four_nodes(async |scene| {
        // Each is coordinated by a node at which it neither holds nor waits.
        let plan =
            |node| [Op::Claim((node, 0)), Op::Pause(Duration::from_millis(50)), Op::Claim((node % 4 + 1, 0))];
        let ids = [1, 2, 3, 4].map(|node| scene.begin((node + 1) % 4 + 1, &plan(node)));
        let mut failures = Vec::new();
        for id in ids {
            failures.extend(scene.ended(id).await.err());
        }
        let [Error::Conflict(conflict)] = &failures[..] else { panic!("{failures:?}") };
        let Conflict::Deadlock(Reason::Deadlock(cycle)) = &**conflict else { panic!("{conflict}") };
        assert_eq!(cycle.waits().len(), 4);
        scene.verdict().await.map(drop)
    });
}
