//! Keys that expire.

use std::time::Duration;

use entente::{Backup, Operations, Replica, Table};
use entente_sim::{Cluster, Machine, Violation, now, sleep, timeout};

use super::{replicated, roles};
use crate::plan::LEASE;

const KEYS: Table<u32, u64> = Table::new("keys");

async fn keys(store: &Replica) -> Result<Vec<u32>, Violation> {
    let rows = store.read_async(async |txn| KEYS.scan_async(txn, .., None).await).await?;
    Ok(rows.into_iter().map(|(key, _)| key).collect())
}

fn store_leader(cluster: &Cluster) -> u64 {
    let mut leaders = (1..=3).filter_map(|id| cluster.try_node(id)?.replica().ok()?.status().ok()?.leader);
    leaders.next_back().expect("there is a leader").0
}

#[test]
fn a_watch_sees_the_deletion_on_time_and_sees_no_renewal() {
    replicated(1).check(5, async |cluster| {
        roles(&cluster).await;
        let keys = cluster.node(101).replica()?.table(KEYS);
        let mut watch = keys.watch(.., 0)?;
        keys.put_expiring_async(&1, &10, 2 * LEASE).await?;
        assert_eq!(watch.wait_async().await?.writes, [(1, Some(10))]);
        sleep(LEASE).await;
        let renewed = now();
        assert!(keys.renew_async(&1, 3 * LEASE).await?);
        let change = watch.wait_async().await?;
        assert_eq!((change.revision, change.writes), (2, vec![(1, None)]));
        assert!((3 * LEASE..LEASE.mul_f32(3.3)).contains(&(now() - renewed)));
        assert!(!keys.renew_async(&1, LEASE).await?);
        assert_eq!(cluster.node(1).replica()?.status()?.size, 0);
        Ok(())
    });
}

#[test]
fn a_put_or_a_delete_ends_the_deadline_and_an_add_or_an_aborted_child_does_not() {
    replicated(0).check(1, async |cluster| {
        roles(&cluster).await;
        let store = cluster.node(1).replica()?.clone();
        for key in 1..=5 {
            store.table(KEYS).put_expiring_async(&key, &0, LEASE).await?;
        }
        store.table(KEYS).add_async(&3, 1).await?;
        let change = store.transact_async(async |txn| {
            KEYS.put_async(txn, &1, &0).await?;
            KEYS.delete_async(txn, &2).await?;
            assert!(
                txn.expire_row_async(KEYS, &5, 100 * LEASE).await?
                    && !txn.expire_row_async(KEYS, &2, LEASE).await?
            );
            txn.nested()?.expire_row_async(KEYS, &4, 100 * LEASE).await
        });
        change.await?;
        store.table(KEYS).add_async(&2, 1).await?;
        sleep(2 * LEASE).await;
        assert_eq!(keys(&store).await?, [1, 2, 5]);
        Ok(())
    });
}

#[test]
fn failovers_and_restarts_make_a_key_a_little_late_and_never_early() {
    replicated(0).configure(|node| node.replica(entente::replica::internal::with_small_limits)).check(
        5,
        async |cluster| {
            roles(&cluster).await;
            let (began, life) = (now(), 60 * LEASE);
            cluster.node(1).replica()?.table(KEYS).put_expiring_async(&1, &0, life).await?;
            for _ in 0..3 {
                sleep(10 * LEASE).await;
                cluster.bounce(store_leader(&cluster))?;
            }
            sleep(10 * LEASE).await;
            (1..=3).try_for_each(|id| cluster.bounce(id).map(drop))?;
            cluster.ready().await;
            assert_eq!(
                cluster.node(2).replica()?.table(KEYS).watch(.., 1)?.wait_async().await?.writes,
                [(1, None)]
            );
            assert!((life..life.mul_f32(1.3)).contains(&(now() - began)), "{:?}", now() - began);
            Ok(())
        },
    );
}

#[test]
fn a_key_that_a_prepared_transaction_has_read_stays_until_that_is_decided() {
    replicated(0).check(3, async |cluster| {
        roles(&cluster).await;
        let (leader, store) =
            (store_leader(&cluster), cluster.node(store_leader(&cluster)).replica()?.clone());
        store.table(KEYS).put_expiring_async(&1, &0, LEASE / 2).await?;
        let (node, slow) = (cluster.node(leader), leader % 3 + 1);
        let mut txn = node.begin();
        assert!(store.on(&mut txn)?.expire_row_async(KEYS, &1, 3 * LEASE).await?);
        txn.on(slow).put_async("t", "k", "").await?;
        cluster.hang_disk(slow);
        let mut commit = cluster.spawn_outside(txn.commit_async());
        assert!(timeout(LEASE, &mut commit).await.is_err());
        cluster.mend_disk(slow);
        commit.await.unwrap()?;
        sleep(LEASE.mul_f32(2.9)).await;
        assert_eq!(keys(&store).await?, [1]);
        sleep(LEASE).await;
        assert!(keys(&store).await?.is_empty());
        Ok(())
    });
}

#[test]
fn a_restored_key_has_the_time_left_that_it_had_in_the_backup() {
    // Node 4 keeps no copy, and so reads its backup through a voter.
    let simulation =
        entente_sim::cluster(3).configure(|node| if node.id().0 <= 3 { node.replicated() } else { node });
    simulation.check(1, async |cluster| {
        cluster.join(4)?;
        roles(&cluster).await;
        let store = cluster.node(1).replica()?.clone();
        store.table(KEYS).put_expiring_async(&1, &0, 30 * LEASE).await?;
        store.transact_async(async |txn| KEYS.put_async(txn, &2, &0).await).await?;
        // The old cluster comes to have a higher term than the new one.
        cluster.bounce(store_leader(&cluster))?;
        sleep(20 * LEASE).await;
        let mut file = Vec::new();
        cluster.node(4).backup_async().await?.write_to(&mut file).unwrap();
        assert_eq!(file[8], 2);

        (1..=4).for_each(|id| drop(cluster.remove(id)));
        sleep(Duration::from_secs(100)).await;
        let backup = Backup::read_from(&file[..]).unwrap();
        cluster.add(1, Machine::founder([1]).configure(move |node| node.restore(backup.clone())));
        let store = cluster.start(1)?.replica()?.clone();
        sleep(10 * LEASE).await;
        assert_eq!(keys(&store).await?, [1, 2]);
        sleep(8 * LEASE).await;
        assert_eq!(keys(&store).await?, [2]);
        Ok(())
    });
}

#[test]
fn a_restart_does_not_take_a_store_with_deadlines_for_a_restored_one() {
    let small = |store| entente::replica::internal::with_small_limits(store).history(2000);
    replicated(0).configure(move |node| node.replica(small)).check(1, async |cluster| {
        roles(&cluster).await;
        for key in 0..100 {
            cluster.node(1).replica()?.table(KEYS).put_expiring_async(&key, &0, 1000 * LEASE).await?;
        }
        cluster.bounce(2)?;
        roles(&cluster).await;
        assert_eq!(cluster.node(2).replica()?.begin().revision_async().await?, 100);
        Ok(())
    });
}

#[test]
fn a_far_deadline_comes_nearer_though_the_leader_keeps_changing() {
    let simulation = entente_sim::cluster(1).configure(|node| node.replicated()).time_limit(4000 * LEASE);
    simulation.check(1, async |cluster| {
        cluster.node(1).replica()?.table(KEYS).put_expiring_async(&1, &0, 1600 * LEASE).await?;
        for _ in 0..28 {
            sleep(90 * LEASE).await;
            cluster.bounce(1)?;
        }
        assert!(keys(cluster.node(1).replica()?).await?.is_empty());
        Ok(())
    });
}

#[test]
fn a_slow_scan_commits_among_keys_that_keep_expiring() {
    replicated(0).check(1, async |cluster| {
        roles(&cluster).await;
        let store = cluster.node(1).replica()?.clone();
        for key in 1..=400 {
            store.table(KEYS).put_expiring_async(&key, &0, key * LEASE / 10).await?;
        }
        let count = store.transact_async(async |txn| {
            let count = KEYS.scan_async(txn, .., None).await?.len();
            sleep(LEASE / 4).await;
            txn.put_async("counts", "keys", count.to_string()).await
        });
        Ok(timeout(10 * LEASE, count).await??)
    });
}
