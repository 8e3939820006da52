//! Commits that are sent twice, conflict, or are asked about later.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use entente::txn::Error;
use entente::{Operations, TransactionId};
use entente_sim::{now, sleep, timeout};

use crate::script::{SECOND, Script, put, replicated};

#[test]
fn a_commit_whose_answer_is_lost_applies_once() {
    let simulation = replicated(3).configure(|node| node.replica(|store| store.timeout(10 * SECOND)));
    simulation.check(2, async |cluster| {
        let [leader, client, _] = cluster.roles().await;
        cluster.cut(leader, client);
        let commit = cluster.begin(client, async |replica| put(&replica, "k", "v").await);
        sleep(SECOND / 10).await;
        assert_eq!(cluster.store_status(leader).revision, 1);
        cluster.crash(leader);
        commit.await.unwrap()?;
        assert_eq!(cluster.write(client, 0).await, 1);
        Ok(())
    });
}

/// Each change leaves the range with something other than what was scanned: a newer row, or fewer rows.
#[test]
fn a_commit_fails_if_a_range_that_it_scanned_has_changed() {
    replicated(3).check(1, async |cluster| {
        cluster.roles().await;
        let changes: [(&[(&str, bool)], bool); 6] = [
            (&[("a", true), ("x", true)], false),
            (&[("c", true)], true),
            (&[("c", true)], true),
            (&[("c", false), ("d", true)], true),
            (&[("d", false)], true),
            (&[("e", false)], false),
        ];
        for (writes, conflicts) in changes {
            let mut scanner = cluster.replica(1).begin();
            scanner.scan_async("t", "b".."x").await?;
            scanner.put_async("other", "k", "v").await?;
            let mut writer = cluster.replica(2).begin();
            for &(key, is_put) in writes {
                if is_put {
                    writer.put_async("t", key, "v").await?
                } else {
                    writer.delete_async("t", key).await?
                }
            }
            writer.commit_async().await?;
            let outcome = scanner.commit_async().await.map_err(|error| error.is_conflict());
            assert_eq!(outcome, if conflicts { Err(true) } else { Ok(()) }, "after {writes:?}");
        }
        Ok(())
    });
}

#[test]
fn an_outcome_is_kept_for_ten_minutes_and_is_then_unknown() {
    let simulation =
        replicated(1).configure(|node| node.lease(10 * SECOND).replica(|it| it.failover(10 * SECOND)));
    simulation.time_limit(Duration::from_secs(1000)).check(1, async |cluster| {
        cluster.ready().await;
        let (replica, id) = (cluster.replica(1), cluster.put(1, "k", "v").await?);
        // More pages of outcomes than one step drops.
        for page in 1..=20 {
            assert!(!replica.has_committed_async(TransactionId { time: page << 16, ..id }).await?);
        }
        sleep(580 * SECOND).await;
        assert!(replica.has_committed_async(id).await?);
        sleep(40 * SECOND).await;
        for id in [id, TransactionId { time: 20 << 16, ..id }] {
            let late = replica.has_committed_async(id).await;
            assert!(matches!(late, Err(Error::Unknown { .. })), "{late:?}");
        }
        // The ids that were asked about before their time don't hold this node up.
        replica.transact_async(async |txn| txn.put_async("t", "k", "w").await).await?;
        Ok(())
    });
}

#[test]
fn a_long_transaction_finishes_among_short_ones() {
    replicated(3).check(1, async |cluster| {
        cluster.roles().await;
        cluster.begin(1, async |replica| {
            loop {
                drop(put(&replica, "hot", "v").await);
                sleep(SECOND / 50).await;
            }
        });
        let (replica, tries) = (cluster.replica(2), Cell::new(0));
        let long = replica.transact_async(async |txn| {
            tries.set(tries.get() + 1);
            assert!(tries.get() <= 10, "it starves");
            txn.get_async("t", "hot").await?;
            sleep(SECOND / 4).await;
            txn.put_async("t", "result", "v").await
        });
        long.await?;
        assert!(tries.get() >= 5, "the short ones didn't get in its way");
        cluster.put(3, "hot", "free").await?;
        Ok(())
    });
}

#[test]
fn callers_that_give_up_behind_an_abandoned_reservation_do_not_keep_the_key_reserved() {
    replicated(3).check(1, async |cluster| {
        let [_, one, two] = cluster.roles().await;
        // A node's transactions get younger with each that it begins.
        cluster.write(one, 5).await;
        // Each attempt takes two seconds and is spoilt by a write. The tenth leaves a reservation of 3.2 s.
        let (tries, writer) = (Rc::new(Cell::new(0)), cluster.replica(one));
        let counted = tries.clone();
        cluster.begin(two, async move |replica| {
            let long = replica.transact_async(async |txn| {
                counted.set(counted.get() + 1);
                txn.get_async("t", "hot").await?;
                sleep(2 * SECOND).await;
                put(&writer, "hot", "v").await?;
                txn.put_async("t", "result", "v").await
            });
            long.await
        });
        while tries.get() <= 10 {
            sleep(SECOND / 10).await;
        }
        cluster.crash(two);
        assert!(cluster.put(one, "hot", "v").await.unwrap_err().is_conflict(), "it has left no reservation");

        let (replica, began) = (cluster.replica(one), now());
        let update = async |txn: &mut entente::replica::Transaction| {
            txn.get_async("t", "hot").await?;
            txn.put_async("t", "hot", "w").await
        };
        while timeout(SECOND / 2, replica.transact_async(update)).await.is_err() {
            assert!(now() - began < 5 * SECOND, "the key is still reserved");
        }
        Ok(())
    });
}

/// A node has one entry under way at a time, and each takes a sync.
#[test]
fn many_commits_share_an_entry() {
    entente_sim::cluster(3).configure(entente::Builder::replicated).check(1, async |cluster| {
        let sync = SECOND / 20;
        cluster.roles().await.into_iter().for_each(|id| cluster.slow_disk(id, sync..=sync));
        let (began, commit) = (now(), |_| cluster.begin(2, async |replica| put(&replica, "k", "v").await));
        for commit in (0..64).map(commit).collect::<Vec<_>>() {
            commit.await.unwrap()?;
        }
        assert!(now() - began < 4 * sync, "they took {:?} of simulated time", now() - began);
        Ok(())
    });
}
