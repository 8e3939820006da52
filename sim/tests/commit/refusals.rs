//! Stores that aren't there, or that have stopped.

use entente::txn::Error;
use entente::{Operations, Outcome};
use entente_sim::Machine;

use crate::scene::{Op, script};

#[test]
fn the_store_of_a_diskless_node_refuses_writes_and_says_why() {
    script(
        1,
        1,
        |builder| builder,
        async |scene| {
            scene.add(2, Machine::joiner().diskless())?;
            scene.cluster.ready().await;
            let worker = scene.cluster.node(2);
            let refusal = worker.store().transact_async(async |txn| txn.put_async("t", "k", "v").await).await;
            assert!(
                matches!(&refusal, Err(Error::Invalid(why)) if why.contains("node 2 has no disk")),
                "{refusal:?}"
            );
            for coordinator in [1, 2] {
                let refusal = scene.ended(scene.begin(coordinator, &[Op::Sign(2)])).await;
                assert!(
                    matches!(&refusal, Err(Error::Invalid(why)) if why.contains("node 2 has no disk")),
                    "{refusal:?}"
                );
            }
            Ok(scene.ended(scene.begin(2, &[Op::Sign(1)])).await?)
        },
    );
}

#[test]
fn a_transaction_on_a_node_that_does_not_exist_aborts_and_names_it() {
    script(
        1,
        2,
        |builder| builder,
        async |scene| {
            let mut ids = Vec::new();
            for plan in [&[Op::Sign(99)][..], &[Op::Read((99, 0))], &[Op::Sign(2), Op::Sign(99)]] {
                ids.push(scene.begin(1, plan));
                let refusal = scene.ended(ids[ids.len() - 1]).await;
                let is_clear = |why: &str| why.contains("node 99") && why.contains("such a node");
                assert!(matches!(&refusal, Err(Error::Unavailable(why)) if is_clear(why)), "{refusal:?}");
            }
            // The abort stands even if such a node turns up later, and its coordinator can say so after a restart.
            scene.add(99, Machine::joiner())?;
            scene.cluster.ready().await;
            assert!(scene.verdict().await?.is_empty());
            scene.cluster.crash(99);
            scene.cluster.bounce(1)?;
            assert_eq!(scene.ask(1, ids[0]).await, Outcome::Aborted);
            Ok(())
        },
    );
}

#[test]
fn when_a_full_disk_stops_a_node_its_store_and_its_coordinator_both_say_so() {
    // The first to fail is the store's log, or else the coordinator's.
    for through_the_store in [true, false] {
        script(
            1,
            2,
            |builder| builder,
            async move |scene| {
                let node = scene.cluster.node(1);
                let (mut open_here, mut open_there) = (node.store().begin(), node.begin());
                open_there.on(2).get_async("t", "k").await?;
                scene.cluster.fill_disk(1, 0);
                if through_the_store {
                    drop(node.store().transact_async(async |txn| txn.put_async("t", "k", "v").await).await);
                } else {
                    drop(scene.ended(scene.begin(1, &[Op::Sign(2)])).await);
                }
                node.stopped().await;
                for result in [
                    open_here.get_async("t", "k").await,
                    open_there.on(2).get_async("t", "k").await,
                    node.store().begin().get_async("t", "k").await,
                    node.begin().on(2).get_async("t", "k").await,
                ] {
                    assert!(matches!(result, Err(Error::Storage(_))), "{result:?}");
                }
                Ok(())
            },
        );
    }
}

#[test]
fn a_commit_that_a_full_disk_keeps_from_beginning_is_known_to_have_aborted() {
    script(
        2,
        3,
        |builder| builder,
        async |scene| {
            // A coordinator's first commit waits for a record, which this disk refuses.
            scene.cluster.fill_disk(1, 0);
            let id = scene.begin(1, &[Op::Sign(2), Op::Sign(3)]);
            let result = scene.ended(id).await;
            assert!(matches!(result, Err(Error::Storage(_))), "{result:?}");
            scene.cluster.kill(1);
            scene.cluster.mend_disk(1);
            scene.cluster.start(1)?;
            assert!(!scene.took_effect(id).await?);
            Ok(())
        },
    );
}
