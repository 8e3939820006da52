//! Mirrors.

use std::sync::{Arc, OnceLock};

use entente::{Error, Mirror, Node, Operations, Table};
use entente_sim::{Machine, Violation, sleep};
use futures_util::StreamExt;

use super::{replicated, roles};
use crate::plan::LEASE;

const LIMITS: Table<u32, u32> = Table::new("limits");

async fn put(node: &Node, key: u32, value: u32) -> Result<(), Violation> {
    Ok(node.replica()?.transact_async(async |txn| LIMITS.put_async(txn, &key, &value).await).await?)
}

async fn rows(mirror: &Mirror<u32, u32>) -> Result<Vec<(u32, u32)>, Error> {
    sleep(3 * LEASE).await;
    Ok(mirror.snapshot()?.iter().map(|(key, value)| (*key, *value)).collect())
}

#[test]
fn a_mirror_that_the_history_has_left_behind_reads_its_range_again() {
    replicated(1).configure(|node| node.replica(|store| store.history(2000))).check(3, async |cluster| {
        let node = cluster.node(roles(&cluster).await[0]);
        put(&node, 1, 1).await?;
        let mirror = cluster.node(101).mirror_async(LIMITS, 1..3).await?;
        cluster.partition([101]);
        node.replica()?.transact_async(async |txn| LIMITS.delete_async(txn, &1).await).await?;
        for value in 0..100 {
            put(&node, 2 + value % 2, value).await?;
        }
        assert_eq!(rows(&mirror).await?, [(1, 1)]);
        cluster.heal();
        assert_eq!(rows(&mirror).await?, [(2, 98)]);
        Ok(())
    });
}

#[test]
fn a_row_of_another_type_is_reported_until_it_is_mended() {
    replicated(0).check(1, async |cluster| {
        let node = cluster.node(roles(&cluster).await[1]);
        let mirror = node.mirror_async(LIMITS, ..).await?;
        node.replica()?
            .transact_async(async |txn| txn.put_async("limits", 7_u32.to_be_bytes(), "junk").await)
            .await?;
        put(&node, 1, 1).await?;
        assert!(rows(&mirror).await.unwrap_err().to_string().contains("key 7"));
        assert!(node.mirror_async(LIMITS, ..).await.is_err());
        put(&node, 7, 7).await?;
        assert_eq!(rows(&mirror).await?, [(1, 1), (7, 7)]);
        Ok(())
    });
}

#[test]
fn a_mirror_that_can_reconnect_goes_on_in_a_restored_cluster_and_another_says_why_it_ends() {
    replicated(2).check(2, async |cluster| {
        let node = cluster.node(roles(&cluster).await[0]);
        put(&node, 1, 1).await?;
        let backup = node.backup_async().await?;
        put(&node, 2, 2).await?;
        let mut plain = cluster.node(101).mirror_async(LIMITS, ..).await?;
        assert_eq!(plain.next().await.unwrap()?.len(), 2);
        let next = Arc::new(OnceLock::new());
        let started = next.clone();
        let start = move || started.get().cloned().ok_or(Error::Invalid("not yet".into()));
        let mirror = cluster.node(101).mirror_async(LIMITS, ..).await?.reconnect_with(start);

        for id in 1..=3 {
            let (_, backup) = (cluster.remove(id), backup.clone());
            cluster.add(id, Machine::founder(1..=3).configure(move |node| node.restore(backup.clone())));
        }
        (1..=3).try_for_each(|id| cluster.start(id).map(drop))?;
        // A client belongs to one founding, so it stops.
        assert!(plain.next().await.unwrap().is_err() && plain.next().await.is_none());
        assert_eq!(rows(&mirror).await?, [(1, 1), (2, 2)]);
        next.set(cluster.start(102)?).unwrap();
        put(&cluster.node(1), 3, 3).await?;
        assert_eq!(rows(&mirror).await?, [(1, 1), (3, 3)]);

        cluster.node(102).shutdown_async().await;
        assert!(matches!(rows(&mirror).await, Err(Error::ShutDown)));
        Ok(())
    });
}
