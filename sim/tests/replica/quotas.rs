//! The limit on the size of the data.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use entente::txn::Error;
use entente::txn::limits::ROW_OVERHEAD;
use entente::{Operations, Table};

use crate::script::{Script, replicated, three_copies};

/// What a row of the table `t` counts, with a key and a value of one byte each.
const ROW: u64 = ROW_OVERHEAD + 4;

fn is_refused<T>(outcome: Result<T, Error>) -> bool {
    matches!(outcome, Err(Error::QuotaExceeded { .. }))
}

#[test]
fn at_the_quota_every_node_refuses_only_the_writes_that_grow_the_data() {
    let simulation = three_copies()
        .configure(|node| if node.id().0 <= 3 { node.replica(|it| it.quota(2 * ROW)) } else { node });
    simulation.check(2, async |cluster| {
        let client = cluster.worker(9).await;
        cluster.put(1, "a", "1").await.and(cluster.put(9, "b", "1").await)?;
        for id in [1, 2, 3, 9] {
            assert!(
                is_refused(cluster.put(id, "c", "1").await) && is_refused(cluster.put(id, "a", "10").await)
            );
            assert!(is_refused(
                cluster.replica(id).table(Table::<u8, u64>::new("counts")).add_async(&0, 1).await
            ));
            cluster.put(id, "a", "2").await?;
        }
        let node = cluster.node(2);
        let across = node.transact_async(async |txn| {
            txn.on(3).put_async("t", "c", "1").await?;
            node.replica().unwrap().on(txn)?.put_async("t", "c", "1").await
        });
        assert!(is_refused(across.await));
        assert_eq!((cluster.store_status(1).size, cluster.store_status(1).quota), (2 * ROW, 2 * ROW));

        client.transact_async(async |txn| txn.delete_async("t", "b").await).await?;
        cluster.put(3, "c", "1").await?;
        Ok(())
    });
}

#[test]
fn data_that_is_over_a_lowered_quota_opens_whole_and_can_be_shrunk() {
    let quota = Arc::new(AtomicU64::new(u64::MAX));
    let setting = quota.clone();
    let simulation = replicated(3).configure(move |node| {
        let quota = setting.load(Relaxed);
        node.replica(move |it| it.quota(quota))
    });
    simulation.check(2, async move |cluster| {
        let restart_with = async |bytes| {
            quota.store(bytes, Relaxed);
            (1..=3).for_each(|id| cluster.crash(id));
            (1..=3).for_each(|id| drop(cluster.start(id).unwrap()));
            cluster.roles().await;
        };
        restart_with(u64::MAX).await;
        cluster.churn(1).await;
        restart_with(ROW).await;
        assert_eq!(cluster.replica(2).begin().scan_async("t", ..).await?.len(), 20);
        assert!(is_refused(cluster.put(2, "new", "v").await));
        cluster.replica(3).transact_async(async |txn| txn.delete_async("t", "k0").await).await?;
        cluster.put(1, "k1", "w").await?;
        restart_with(100 * ROW).await;
        cluster.put(2, "new", "v").await?;
        Ok(())
    });
}
