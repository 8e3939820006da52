//! Letting a removed id come back.

use entente::{Builder, Declined, Error, NodeId, Operations};
use entente_sim::{Machine, cluster, demand, sleep};

use super::{staffed, until};
use crate::plan::LEASE;

#[test]
fn three_voters_become_one_and_then_three_again_with_the_same_ids() {
    cluster(3).configure(Builder::replicated).clients(1).check(4, async |cluster| {
        let ((operator, _), client) = (staffed(&cluster).await?, cluster.node(101));
        let guard = client.lock_async("kept").await?;
        client.replica()?.transact_async(async |txn| txn.put_async("t", "k", "v").await).await?;
        for id in [3, 2] {
            operator.remove_node_async(id).await?;
            drop(cluster.remove(id));
        }
        assert_eq!(operator.members().removed, [2, 3].map(NodeId));

        for id in [2, 3] {
            // It is started too soon, as an orchestrator would, and then again on the same disk.
            cluster.add(id, Machine::founder(1..=3_u64));
            assert!(matches!(cluster.start(id)?.stopped().await, Error::Removed));
            assert!(matches!(operator.add_voter_async(id).await, Err(Error::Change(Declined::Removed(_)))));
            operator.readmit_async(id).await?;
            let node = cluster.bounce(id)?;
            until(|| node.is_ready()).await;
            operator.add_voter_async(id).await?;
        }
        assert!(guard.is_valid() && operator.members().removed.is_empty());

        sleep(LEASE).await;
        cluster.crash(1);
        let row = cluster.node(3).replica()?.read_async(async |txn| txn.get_async("t", "k").await).await?;
        assert_eq!(row.as_deref(), Some(&b"v"[..]));
        assert!(cluster.node(2).lock_async("other").await?.token() > guard.token() && guard.is_valid());
        Ok(())
    });
}

/// It was down when it was removed, so its storage knows nothing of that.
#[test]
fn the_storage_of_a_removed_node_stays_refused_after_its_id_is_readmitted() {
    cluster(3).configure(Builder::replicated).check(4, async |cluster| {
        let (operator, _) = staffed(&cluster).await?;
        cluster.crash(3);
        while operator.remove_node_async(3).await.is_err() {}
        operator.readmit_async(3).await?;
        let old = cluster.start(3)?;
        sleep(5 * LEASE).await;
        demand!(matches!(cluster.stopped(3), Some(Error::Removed)), "it runs on: {}", old.status());
        assert!(matches!(cluster.bounce(3), Err(Error::Removed)));
        assert!(cluster.node(1).members().non_voters.is_empty());

        cluster.wipe(3);
        let new = cluster.start(3)?;
        until(|| new.is_ready()).await;
        Ok(operator.add_voter_async(3).await?)
    });
}
