//! A power cut at every moment of a commit.

use std::collections::BTreeSet;
use std::time::Duration;

use entente::txn::Error;
use entente::{Builder, Concurrency, Operations, Outcome};
use entente_sim::{Violation, demand, sleep};

use crate::scene::{Op, SCHEDULERS, Scene, TIMEOUT, script};

/// Each power cut comes this much later in the commit than the last. A packet or a sync takes about twice as long.
const STRIDE: Duration = Duration::from_micros(700);

/// Under timestamp ordering, a store that has restarted refuses a coordinator's first attempt, which is how
/// that coordinator's clock catches up.
async fn catch_up_with_the_stores(scene: &Scene) -> Result<(), Error> {
    let node = scene.cluster.node(1);
    for store in (2..=3).filter(|_| node.store().concurrency() == Concurrency::Timestamp) {
        node.transact_async(async |txn| txn.on(store).get_async("other", "key").await).await?;
    }
    Ok(())
}

/// Has node 1 run `plan` again and again, and cuts the power of `victims` later each time, until the commit is
/// over before that. With `waits_for_them`, the others need not finish until the victims are back.
async fn crash_at_every_moment(
    scene: &Scene,
    plan: &[Op],
    victims: &[u64],
    waits_for_them: bool,
) -> Result<(), Violation> {
    let mut endings = BTreeSet::new();
    for round in 0.. {
        demand!(round < 200, "{plan:?} never gets as far as a commit");
        catch_up_with_the_stores(scene).await?;
        let id = scene.begin(1, plan);
        sleep(round * STRIDE).await;
        let was_over = scene.result(id).is_some() && scene.unsettled().is_none();
        victims.iter().for_each(|&victim| scene.cluster.crash(victim));
        if !waits_for_them {
            sleep(TIMEOUT).await;
            scene.settle().await;
        } else if round % 2 == 1 {
            // Long enough for the others to notice.
            sleep(2 * TIMEOUT).await;
        }
        victims.iter().try_for_each(|&victim| scene.cluster.start(victim).map(drop))?;
        scene.cluster.ready().await;
        let committed = scene.took_effect(id).await?;
        let said = scene.ask(2, id).await;
        demand!(
            committed == (said == Outcome::Committed),
            "{plan:?} in round {round}: {id} is said to be {said:?}"
        );
        endings.insert(committed);
        if was_over && committed {
            break;
        }
    }
    demand!(endings.contains(&false) || !victims.contains(&1), "{plan:?} never aborted");
    Ok(())
}

fn crash(victims: &'static [u64]) {
    let [one, two, three] = [1, 2, 3].map(|node| Op::Update((node, 0)));
    let plans =
        [vec![two, three], vec![one, two, Op::Read((3, 0))], vec![two], vec![Op::Sign(2), Op::Database]];
    for (nth, plan) in plans.into_iter().enumerate() {
        let concurrency = SCHEDULERS[(nth + victims.iter().sum::<u64>() as usize) % 3];
        // A short lease lets the cluster be ready again soon after each crash.
        let configure = move |builder: Builder| builder.concurrency(concurrency).lease(TIMEOUT);
        script(1, 3, configure, async move |scene| crash_at_every_moment(&scene, &plan, victims, true).await);
    }
}

#[test]
fn a_crash_of_the_coordinator_at_any_moment_leaves_all_agreed() {
    crash(&[1]);
}

#[test]
fn a_crash_of_participants_at_any_moment_leaves_all_agreed() {
    [&[2][..], &[3], &[2, 3]].into_iter().for_each(crash);
}

#[test]
fn a_crash_of_both_sides_at_any_moment_leaves_all_agreed() {
    [&[1, 2][..], &[1, 2, 3]].into_iter().for_each(crash);
}

#[test]
fn with_a_shared_log_the_others_finish_without_a_coordinator_that_dies_at_any_moment() {
    script(
        1,
        3,
        |builder| builder.replicated().lease(TIMEOUT),
        async |scene| {
            crash_at_every_moment(&scene, &[Op::Update((2, 0)), Op::Sign(3), Op::Database], &[1], false).await
        },
    );
}
