//! Nodes that keep no copy, and go through a voter.

use std::cell::Cell;
use std::rc::Rc;

use entente::Operations;
use entente::replica::WatchError;
use entente::txn::{Error, KeyRange, TransactionId};
use entente_sim::{Cluster, now, sleep, timeout};

use crate::script::{SECOND, Script, TIMEOUT, finished, put, three_copies};

/// The machine of the node with no copy, which is a client unless a test starts it otherwise.
const WORKER: u64 = 9;

/// The ways in which a voter can fail those who go through it.
const FAULTS: [fn(&Cluster, u64); 5] = [
    |cluster, voter| cluster.crash(voter),
    |cluster, voter| cluster.pause(voter),
    |cluster, voter| cluster.partition([voter]),
    |cluster, voter| cluster.partition_from_voters(voter),
    |cluster, voter| cluster.cut(voter, WORKER),
];

/// Gives the voters a history so short that `churn` passes over all of it.
fn short_history(node: entente::Builder) -> entente::Builder {
    if node.id().0 <= 3 { node.replica(|it| it.history(20_000)) } else { node }
}

#[test]
fn reads_through_a_voter_see_one_revision_while_others_write() {
    three_copies().check(2, async |cluster| {
        let replica = cluster.worker(WORKER).await;
        cluster.put(1, "a", "1").await?;
        let revision = cluster.write(2, 1).await;
        let mut txn = replica.begin_read_only();
        assert_eq!(txn.get_async("t", "a").await?.as_deref(), Some(&b"1"[..]));
        for key in ["a", "k", "new"] {
            cluster.put(3, key, "2").await?;
        }
        sleep(30 * SECOND).await;
        let rows = txn.scan_async("t", ..).await?;
        assert_eq!(rows, [(b"a".to_vec(), b"1".to_vec()), (b"k".to_vec(), b"v".to_vec())]);
        assert_eq!(txn.revision_async().await?, revision);
        assert_eq!(cluster.get(WORKER, "new").await?.as_deref(), Some("2"));
        Ok(())
    });
}

#[test]
fn a_transaction_goes_on_at_the_next_voter_only_if_what_it_read_is_unchanged() {
    three_copies().check(3, async |cluster| {
        let replica = cluster.worker(WORKER).await;
        for key in ["a", "b"] {
            put(&replica, key, "1").await?;
        }
        let [mut lucky, mut unlucky, mut pinned] = [(); 3].map(|()| replica.begin_read_only());
        lucky.get_async("t", "b").await?;
        unlucky.get_async("t", "a").await?;
        pinned.revision_async().await?;
        let mut both = replica.begin();
        both.put_async("t", "a", "2").await.and(both.put_async("t", "c", "2").await)?;
        both.commit_async().await?;

        cluster.crash(cluster.gateway(WORKER));
        assert_eq!(lucky.get_async("t", "c").await?.as_deref(), Some(&b"2"[..]));
        assert!(unlucky.get_async("t", "c").await.unwrap_err().is_conflict());
        assert!(pinned.get_async("t", "c").await.unwrap_err().is_conflict());
        Ok(())
    });
}

#[test]
fn a_scan_of_many_pages_merges_with_the_transactions_own_writes_and_is_checked_at_the_commit() {
    three_copies().check(1, async |cluster| {
        let (replica, value) = (cluster.worker(WORKER).await, "v".repeat(100_000));
        for key in 0..10 {
            put(&replica, &key.to_string(), &value).await?;
        }
        let mut txn = replica.begin();
        txn.delete_async("t", "0").await.and(txn.delete_async("t", "4").await)?;
        txn.put_async("t", "55", "own").await?;
        let rows = txn.scan_async("t", KeyRange::from(..).limit(7)).await?;
        let keys: Vec<_> = rows.iter().map(|(key, _)| String::from_utf8_lossy(key)).collect();
        assert_eq!(keys, ["1", "2", "3", "5", "55", "6", "7"]);
        cluster.put(1, "65", "phantom").await?;
        assert!(txn.commit_async().await.unwrap_err().is_conflict());
        Ok(())
    });
}

#[test]
fn commits_apply_once_and_go_on_within_a_lease_whatever_happens_to_the_voter() {
    for fault in FAULTS {
        three_copies().check(3, async move |cluster| {
            let replica = cluster.worker(WORKER).await;
            let start = cluster.write(WORKER, 1).await;
            let gateway = cluster.gateway(WORKER);
            let election =
                if cluster.leader(gateway) == Some(gateway) { 3 * SECOND / 2 } else { SECOND / 10 };
            let commit = cluster.begin(WORKER, async |replica| put(&replica, "k", "once").await);
            sleep(SECOND / 2000).await;
            fault(&cluster, gateway);
            let failed = now();
            commit.await.unwrap()?;
            assert_eq!(replica.begin().revision_async().await?, start + 1);
            assert!(now() - failed < SECOND + election, "it took {:?}", now() - failed);
            assert_ne!(cluster.gateway(WORKER), gateway);
            Ok(())
        });
    }
}

#[test]
fn a_watch_gets_each_change_once_whatever_happens_to_its_voter() {
    for fault in FAULTS {
        three_copies().check(2, async move |cluster| {
            let replica = cluster.worker(WORKER).await;
            let start = cluster.write(WORKER, 0).await;
            let (gateway, mut watch) = (cluster.gateway(WORKER), replica.watch("t", .., start)?);
            let writer = cluster.begin(gateway % 3 + 1, async |replica| {
                for _ in 0..60 {
                    put(&replica, "k", "v").await.unwrap();
                    sleep(SECOND / 20).await;
                }
            });
            for revision in start + 1..=start + 60 {
                assert_eq!(timeout(3 * SECOND, watch.wait_async()).await?.unwrap().revision, revision);
                if revision == start + 10 {
                    fault(&cluster, gateway);
                }
            }
            writer.await;
            assert!(timeout(2 * SECOND, watch.wait_async()).await.is_err());
            Ok(())
        });
    }
}

#[test]
fn a_watch_on_a_quiet_range_survives_its_voter_though_the_history_has_moved_on() {
    three_copies().configure(short_history).check(1, async |cluster| {
        let replica = cluster.worker(WORKER).await;
        let mut quiet = replica.watch("other", .., cluster.write(WORKER, 1).await)?;
        let mut change = cluster.spawn(WORKER, async move |_| quiet.wait_async().await);
        cluster.churn(1).await;
        assert!(matches!(cluster.watch(WORKER, 1).await, Some(Err(WatchError::Compacted { after: 1, .. }))));
        assert!(matches!(
            cluster.watch(WORKER, 999).await,
            Some(Err(WatchError::Compacted { after: 999, .. }))
        ));

        cluster.crash(cluster.gateway(WORKER));
        sleep(3 * SECOND).await;
        assert!(finished(&mut change).await.is_none());
        replica.transact_async(async |txn| txn.put_async("other", "k", "v").await).await?;
        assert_eq!(change.await.unwrap().unwrap().revision, 102);
        Ok(())
    });
}

#[test]
fn a_watch_on_a_quiet_range_keeps_up_with_the_history_while_nobody_waits_on_it() {
    three_copies().configure(short_history).check(1, async |cluster| {
        let replica = cluster.worker(WORKER).await;
        let mut quiet = replica.watch("other", .., cluster.write(WORKER, 1).await)?;
        cluster.churn(1).await;
        replica.transact_async(async |txn| txn.put_async("other", "k", "v").await).await?;
        assert_eq!(quiet.wait_async().await.unwrap().revision, 102);
        Ok(())
    });
}

#[test]
fn a_voter_that_hears_the_leader_but_cannot_reach_it_is_left() {
    let tried = Rc::new(Cell::new(false));
    let seen = tried.clone();
    three_copies().check(6, async move |cluster| {
        cluster.worker(WORKER).await;
        cluster.write(WORKER, 1).await;
        let gateway = cluster.gateway(WORKER);
        if let Some(leader) = cluster.leader(gateway).filter(|leader| *leader != gateway) {
            cluster.cut(gateway, leader);
            cluster.put(WORKER, "k", "elsewhere").await?;
            assert_ne!(cluster.gateway(WORKER), gateway);
            seen.set(true);
        }
        Ok(())
    });
    assert!(tried.get(), "in every seed the client went through the leader");
}

#[test]
fn a_watch_that_nobody_waits_on_survives_its_voter_too() {
    three_copies().check(1, async |cluster| {
        let replica = cluster.worker(WORKER).await;
        let mut watch = replica.watch("t", .., 0)?;
        cluster.write(WORKER, 3).await;
        sleep(30 * SECOND).await;
        cluster.crash(cluster.gateway(WORKER));
        for revision in 1..=3 {
            assert_eq!(watch.wait_async().await.unwrap().revision, revision);
        }
        Ok(())
    });
}

#[test]
fn a_node_that_is_cut_off_gets_its_errors_in_time_and_can_ask_for_the_outcome_later() {
    three_copies().check(2, async |cluster| {
        let replica = cluster.worker(WORKER).await;
        cluster.write(WORKER, 1).await;
        (1..=3).for_each(|voter| cluster.cut(voter, WORKER));
        let limit = TIMEOUT + SECOND;
        let Err(Error::Unknown { id, .. }) = timeout(limit, put(&replica, "k", "sent")).await? else {
            panic!()
        };
        let unsent = timeout(limit, put(&replica, "k", "unsent")).await?.unwrap_err();
        assert!(
            matches!(&unsent, Error::Unavailable(why) if why.contains("no word from 1, 2, 3")),
            "{unsent}"
        );
        assert!(matches!(timeout(limit, cluster.get(WORKER, "k")).await?, Err(Error::Unavailable(_))));

        cluster.heal();
        cluster.ready().await;
        assert!(replica.has_committed_async(id).await?);
        assert_eq!(cluster.get(WORKER, "k").await?.as_deref(), Some("sent"));
        Ok(())
    });
}

#[test]
fn a_rare_writer_whose_ids_have_become_too_old_fails_only_once() {
    three_copies().time_limit(900 * SECOND).check(1, async |cluster| {
        let replica = cluster.worker(WORKER).await;
        let first = put(&replica, "k", "first").await?;
        // Once this outcome has been forgotten, the store refuses every id up to it.
        assert!(!replica.has_committed_async(TransactionId { time: 1000, ..first }).await?);
        for _ in 0..24 {
            sleep(30 * SECOND).await;
            cluster.put(1, "clock", "moves on").await?;
        }
        assert!(matches!(put(&replica, "k", "too old").await, Err(Error::Unknown { .. })));
        sleep(30 * SECOND).await;
        assert!(put(&replica, "k", "again").await?.time > 1000);
        Ok(())
    });
}

#[test]
fn with_one_voter_left_only_stale_reads_are_served() {
    three_copies().check(2, async |cluster| {
        let replica = cluster.worker(WORKER).await;
        cluster.write(WORKER, 1).await;
        sleep(SECOND).await;
        let gateway = cluster.gateway(WORKER);
        [gateway, gateway % 3 + 1].into_iter().for_each(|voter| cluster.crash(voter));
        assert_eq!(replica.begin_stale().get_async("t", "k").await?.as_deref(), Some(&b"v"[..]));
        assert!(matches!(cluster.get(WORKER, "k").await, Err(Error::Unavailable(_))));
        Ok(())
    });
}

#[test]
fn a_node_is_no_learner_and_returns_to_its_voter_once_that_is_back() {
    three_copies().check(1, async |cluster| {
        let _watch = cluster.worker(WORKER).await.watch("other", .., 0)?;
        sleep(18 * SECOND).await;
        let first = cluster.gateway(WORKER);
        assert!(cluster.store_status(first).learners.is_empty());

        cluster.crash(first);
        sleep(3 * SECOND).await;
        assert_ne!(cluster.gateway(WORKER), first);
        cluster.start(first)?;
        sleep(18 * SECOND).await;
        assert_eq!(cluster.gateway(WORKER), first);
        Ok(())
    });
}

#[test]
fn a_cluster_with_no_store_says_so_at_once() {
    for size in [1, 3] {
        entente_sim::cluster(size).check(1, async |cluster| {
            cluster.worker(WORKER).await;
            for id in [1, WORKER] {
                let watch = cluster.watch(id, 0);
                let errors = async {
                    let watched = watch.await.unwrap().unwrap_err().to_string();
                    let (read, written) = (cluster.get(id, "k").await, cluster.put(id, "k", "v").await);
                    [watched, read.unwrap_err().to_string(), written.unwrap_err().to_string()]
                };
                let errors = timeout(SECOND / 10, errors).await?;
                assert!(
                    errors.iter().all(|it| it.contains("this cluster has no replicated store")),
                    "{errors:?}"
                );
                assert!(cluster.node(id).is_ready() && cluster.node(id).status().replica.is_none());
            }
            Ok(())
        });
    }
}

#[test]
fn a_voter_with_no_copy_goes_through_another() {
    let configure = |node: entente::Builder| match node.id().0 {
        id @ (1 | 2) => node.bootstrap(id == 1).replicated(),
        _ => node,
    };
    entente_sim::cluster(3).configure(configure).check(2, async |cluster| {
        cluster.worker(WORKER).await;
        cluster.put(3, "k", "v").await?;
        assert_eq!(cluster.get(WORKER, "k").await?.as_deref(), Some("v"));
        assert!(cluster.gateway(3) < 3 && cluster.gateway(WORKER) < 3);
        Ok(())
    });
}

#[test]
fn a_read_waits_for_a_prepared_writer_and_the_voters_abort_what_a_dead_worker_leaves() {
    three_copies().check(2, async |cluster| {
        let replica = cluster.worker(WORKER).await;
        cluster.worker(8).await;
        let mut blocker = cluster.node(1).begin();
        blocker.on(1).get_for_update_async("t", "k").await?;
        cluster.spawn(WORKER, async move |node| {
            let mut txn = node.begin();
            replica.on(&mut txn)?.put_async("t", "k", "half").await?;
            txn.on(1).put_async("t", "k", "half").await.and(txn.on(2).put_async("t", "k", "half").await)?;
            txn.commit_async().await
        });
        sleep(SECOND / 2).await;
        let mut read = cluster.begin(8, async |replica| replica.begin().get_async("t", "k").await);
        sleep(SECOND / 2).await;
        assert!(finished(&mut read).await.is_none());

        cluster.crash(WORKER);
        assert!(matches!(read.await, Some(Ok(None) | Err(Error::TimedOut))));
        sleep(6 * SECOND).await;
        drop(blocker);
        assert_eq!(cluster.get(8, "k").await?, None);
        let read = async |txn: &mut entente::Transaction| txn.on(2).get_async("t", "k").await;
        assert_eq!(cluster.node(8).transact_async(read).await?, None);
        Ok(())
    });
}

#[test]
fn a_worker_with_a_disk_decides_by_itself_and_its_leftovers_are_aborted_once_it_is_back() {
    three_copies().check(2, async |cluster| {
        cluster.join(WORKER)?;
        cluster.ready().await;
        let write = async |node: entente::Node, value: &str| {
            let mut txn = node.begin();
            node.replica()?.on(&mut txn)?.put_async("t", "k", value).await?;
            txn.on(1).put_async("t", "k", value).await?;
            txn.commit_async().await
        };
        write(cluster.node(WORKER), "first").await?;
        let mut blocker = cluster.node(1).begin();
        blocker.on(1).get_for_update_async("t", "k").await?;
        cluster.spawn(WORKER, async move |node| write(node, "half").await);
        sleep(SECOND / 2).await;
        cluster.crash(WORKER);
        sleep(10 * SECOND).await;
        assert!(matches!(cluster.get(1, "k").await, Err(Error::TimedOut)));
        assert_eq!(cluster.node(2).status().in_doubt.len(), 1);

        cluster.start(WORKER)?;
        sleep(6 * SECOND).await;
        assert_eq!(cluster.get(1, "k").await?.as_deref(), Some("first"));
        Ok(())
    });
}
