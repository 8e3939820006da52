//! Decisions that are kept in the replicated store's log.

use entente::txn::Error;
use entente::{Builder, Operations, Outcome};
use entente_sim::sleep;

use crate::database::Work;
use crate::scene::{Op, TIMEOUT, script};

#[test]
fn other_nodes_leave_alone_the_outside_branch_of_a_coordinator_that_is_still_deciding() {
    script(2, 3, Builder::replicated, async |scene| {
        // The vote of node 2 waits behind this reader, while the database has prepared.
        let mut reader = scene.cluster.node(2).store().begin();
        reader.get_async("cells", [0]).await?;
        let id = scene.begin(1, &[Op::Update((2, 0)), Op::Database]);
        sleep(10 * TIMEOUT).await;
        assert_eq!((scene.database.work(id), scene.doubts(3)), (Some(Work::Prepared), Vec::new()));
        drop(reader);
        assert!(scene.took_effect(id).await?);
        Ok(())
    });
}

#[test]
fn a_coordinator_that_cannot_reach_the_shared_log_holds_up_nobody() {
    script(2, 4, Builder::replicated, async |scene| {
        let leader = scene.cluster.node(1).replica()?.status()?.leader.expect("the cluster is ready").0;
        let [coordinator, one, two] = [0, 1, 2].map(|nth| (leader + nth) % 4 + 1);
        let transfer = [Op::Update((one, 0)), Op::Update((two, 0))];
        scene.ended(scene.begin(coordinator, &transfer)).await?;
        scene.settle().await;

        scene.cluster.cut(coordinator, leader);
        scene.cluster.cut(leader, coordinator);
        let stalled = scene.begin(coordinator, &transfer);
        let result = scene.ended(stalled).await;
        assert!(matches!(result, Err(Error::Unknown { .. })), "{result:?}");
        scene.until("the stores are free", || !scene.is_prepared(one) && !scene.is_prepared(two)).await;

        let refused = scene.begin(coordinator, &transfer);
        sleep(TIMEOUT / 4).await;
        assert!(
            matches!(scene.result(refused), Some(Err(Error::Unavailable(_)))),
            "{:?}",
            scene.result(refused)
        );

        scene.cluster.heal();
        sleep(20 * TIMEOUT).await;
        let next = scene.begin(coordinator, &transfer);
        scene.ended(next).await?;
        let effective = scene.verdict().await?;
        assert!(effective.contains(&next) && !effective.contains(&stalled));
        Ok(())
    });
}

#[test]
fn a_commit_is_known_to_have_aborted_if_its_coordinator_died_before_the_shared_log_knew_it() {
    script(3, 3, Builder::replicated, async |scene| {
        // It is not the log's leader, whose own copy would keep the request to enrol it.
        let node = scene.cluster.node(1).replica()?.status()?.leader.expect("the cluster is ready").0 % 3 + 1;
        scene.cluster.partition([node]);
        let id = scene.begin(node, &[Op::Sign(2), Op::Sign(3)]);
        sleep(TIMEOUT / 4).await;
        scene.cluster.crash(node);
        scene.cluster.heal();
        scene.cluster.start(node)?;
        scene.cluster.ready().await;
        assert_eq!(scene.ask(2, id).await, Outcome::Aborted);
        scene.verdict().await.map(drop)
    });
}
