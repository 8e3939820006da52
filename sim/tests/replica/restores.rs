//! Restores, and watches whose revision is from another history.
//!
//! Each cluster is a run of its own. A seed replays exactly, so a test that needs a cluster again runs it again.

use std::time::{Duration, SystemTime};

use entente::replica::WatchError;
use entente::replica::internal::{EPOCH_MARGIN, with_token_floor};
use entente::{Backup, FencingToken};
use entente_sim::{Cluster, Simulation, sleep};

use crate::script::{SECOND, Script, replicated, run};

/// So many seconds into the year 2030.
fn at(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_893_456_000 + seconds)
}

/// Three voters that are given `backup`, each with the wall clock that `clock` gives for its id.
fn restored_with(backup: &Backup, clock: impl Fn(u64) -> SystemTime + 'static) -> Simulation {
    let backup = backup.clone();
    replicated(3).configure(move |node| {
        let time = clock(node.id().0);
        node.restore_at(backup.clone(), time)
    })
}

fn restored(backup: &Backup, time: SystemTime) -> Simulation {
    restored_with(backup, move |_| time)
}

/// Runs a script once the cluster is ready.
fn with<T: 'static>(
    simulation: Simulation,
    seed: u64,
    script: impl AsyncFnOnce(Cluster) -> T + 'static,
) -> T {
    run(simulation, seed, async move |cluster| {
        cluster.ready().await;
        script(cluster).await
    })
}

/// A backup of a new store at revision 1.
fn backup() -> Backup {
    with(replicated(1), 0, async |cluster| {
        assert_eq!(cluster.write(1, 1).await, 1);
        cluster.node(1).backup_async().await.unwrap()
    })
}

async fn assert_refuses(cluster: &Cluster, after: u64) {
    for id in 1..=3 {
        match entente_sim::timeout(SECOND, cluster.watch(id, after)).await {
            Ok(Some(Err(error @ WatchError::Compacted { .. }))) => {
                assert!(error.to_string().contains("read the range again"), "{error}");
            }
            other => panic!("a watch from {after} on node {id} gave {other:?}"),
        }
    }
}

async fn assert_resumes(cluster: &Cluster, after: u64, next: u64) {
    for id in 1..=3 {
        assert_eq!(cluster.watch(id, after).await.unwrap().unwrap().revision, next);
    }
}

async fn bounce_all(cluster: &Cluster) {
    (1..=3).for_each(|id| drop(cluster.bounce(id).unwrap()));
    cluster.ready().await;
}

/// The original store went on to revision 21 after the backup.
#[test]
fn a_watch_from_before_a_restore_is_refused_at_once_and_after_writes_restarts_and_snapshots() {
    with(restored(&backup(), at(0)), 1, async |cluster| {
        assert_refuses(&cluster, 21).await;
        let own = cluster.write(1, 30).await;
        assert_refuses(&cluster, 21).await;

        cluster.churn(1).await;
        cluster.wipe(2);
        cluster.start(2).unwrap();
        sleep(8 * SECOND).await;
        bounce_all(&cluster).await;
        assert_refuses(&cluster, 21).await;
        assert_resumes(&cluster, own, own + 1).await;
    });
}

#[test]
fn a_watch_from_the_backups_own_revision_misses_nothing() {
    with(restored(&backup(), at(0)), 1, async |cluster| {
        let first = cluster.write(1, 1).await;
        cluster.churn(1).await;
        bounce_all(&cluster).await;
        assert_resumes(&cluster, 1, first).await;
        assert_refuses(&cluster, 0).await;
    });
}

#[test]
fn a_watch_from_the_backups_own_revision_is_refused_once_the_history_is_trimmed() {
    let simulation = restored(&backup(), at(0)).configure(|node| node.replica(|store| store.history(5000)));
    with(simulation, 1, async |cluster| {
        cluster.write(1, 30).await;
        assert_refuses(&cluster, 1).await;
    });
}

/// The token floor shows that the backup's store was restored too, and its low revision that this was in format 1.
#[test]
fn a_watch_from_the_backups_own_revision_is_refused_if_another_history_had_it_too() {
    let floor = FencingToken::new(2 * EPOCH_MARGIN + 2, 0).unwrap().get();
    with(restored(&with_token_floor(backup(), floor), at(0)), 1, async |cluster| {
        cluster.write(1, 1).await;
        assert_refuses(&cluster, 1).await;
    });
}

#[test]
fn two_restores_of_one_backup_at_the_same_moment_and_the_original_refuse_each_others_watches() {
    let backup = backup();
    let revision = |seed| with(restored(&backup, at(0)), seed, async |cluster| cluster.write(1, 5).await);
    let [first, second] = [1, 2].map(revision);
    let others = [
        (restored(&backup, at(0)), 1, second),
        (restored(&backup, at(0)), 2, first),
        (replicated(3), 3, first),
    ];
    for (simulation, seed, foreign) in others {
        with(simulation, seed, async move |cluster| {
            cluster.write(1, 30).await;
            assert_refuses(&cluster, foreign).await;
        });
    }
}

#[test]
fn each_store_in_a_chain_of_restores_refuses_the_watches_of_all_the_others() {
    let (mut backup, mut chain, mut revisions) = (backup(), Vec::new(), vec![21]);
    for seed in 1..=3 {
        chain.push((restored(&backup, at(0)), seed));
        let (next, revision) = with(restored(&backup, at(0)), seed, async |cluster| {
            cluster.write(1, 3).await;
            (cluster.node(1).backup_async().await.unwrap(), cluster.write(1, 3).await)
        });
        assert!(Some(&revision) > revisions.last());
        revisions.push(revision);
        backup = next;
    }
    for (simulation, seed) in chain {
        let (own, all) = (revisions[seed as usize], revisions.clone());
        with(simulation, seed, async move |cluster| {
            cluster.write(1, 36).await;
            assert_resumes(&cluster, own, own + 1).await;
            for foreign in all.into_iter().filter(|revision| *revision != own) {
                assert_refuses(&cluster, foreign).await;
            }
        });
    }
}

#[test]
fn a_second_restore_three_minutes_later_has_higher_revisions() {
    let mut backup = backup();
    for link in 0..3 {
        let second =
            with(restored(&backup, at(59 + 180)), 2 * link, async |cluster| cluster.write(1, 0).await);
        let first;
        (first, backup) = with(restored(&backup, at(59)), 2 * link + 1, async |cluster| {
            (cluster.write(1, 30).await, cluster.node(1).backup_async().await.unwrap())
        });
        assert!(second > first, "at link {link} of the chain");
    }
}

#[test]
fn voters_whose_clocks_differ_a_little_restore_one_store() {
    with(restored_with(&backup(), |id| at(45 * id)), 1, async |cluster| {
        let revision = cluster.write(1, 1).await;
        sleep(SECOND).await;
        assert!((1..=3).all(|id| cluster.store_status(id).revision == revision));
    });
}

#[test]
fn a_voter_whose_clock_is_far_from_the_others_holds_up_the_restore_and_is_named() {
    let backup = backup();
    for wrong in 1..=3 {
        let simulation = restored_with(&backup, move |id| at(if id == wrong { 86_400 } else { 0 }));
        run(simulation, wrong, async move |cluster| {
            sleep(5 * SECOND).await;
            let status = cluster.store_status(wrong % 3 + 1);
            assert!(status.to_string().ends_with(&format!("that of {wrong}")), "{status}");
            assert!((1..=3).all(|id| !cluster.store_status(id).founded));
        });
    }
}
