//! The simulator's own verbs, as a user would call them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use entente::txn::Error as TxnError;
use entente::{Builder, Error, Node, NodeId, Operations};
use entente_sim::{Cluster, Faults, Machine, Violation, cluster, now, rng, sleep, timeout};

use crate::plan::LEASE;

async fn put(node: &Node, key: &str) -> Result<(), TxnError> {
    node.store().transact_async(async |txn| txn.put_async("t", key, "here").await).await
}

async fn has(node: &Node, key: &str) -> Result<bool, TxnError> {
    node.store().read_async(async |txn| Ok(txn.get_async("t", key).await?.is_some())).await
}

/// Has a task of node 1 hold a lock, ends that node, and returns how long node 2 then waits for the lock.
async fn handover(cluster: &Cluster, end: impl Fn(&Cluster)) -> Result<Duration, Violation> {
    cluster.ready().await;
    let holder = cluster.spawn(1, async |node| {
        let _guard = node.lock_async("x").await;
        sleep(Duration::MAX).await;
    });
    sleep(LEASE).await;
    let began = now();
    end(cluster);
    assert_eq!(holder.await, None);
    cluster.node(2).lock_async("x").await?.release();
    Ok(now() - began)
}

#[test]
fn a_crash_mutes_what_is_dropped_and_a_shutdown_does_not() {
    for end in [|it: &Cluster| it.crash(1), |it: &Cluster| it.kill(1)] {
        cluster(3).check(2, async move |cluster| {
            assert!(handover(&cluster, end).await? > LEASE / 2);
            Ok(())
        });
    }
    cluster(3).check(2, async |cluster| {
        assert!(handover(&cluster, |it| drop(it.shutdown(1))).await? < LEASE / 4);
        Ok(())
    });
}

#[test]
fn a_crash_ends_the_waits_of_code_outside_the_process() {
    cluster(3).configure(Builder::replicated).check(2, async |cluster| {
        let (_held, node) = (cluster.node(2).lock_async("x").await?, cluster.node(1));
        cluster.ready().await;
        let (mut distributed, mut replicated, mut local) =
            (node.begin(), node.replica()?.begin(), node.store().begin());
        distributed.on(2).put_async("t", "k", "v").await?;
        replicated.put_async("t", "k", "v").await?;
        local.put_async("t", "k", "v").await?;
        cluster.partition([1]);
        cluster.hang_disk(1);
        let lock = cluster.spawn_outside(node.lock_async("x"));
        let commits = [
            cluster.spawn_outside(distributed.commit_async()),
            cluster.spawn_outside(replicated.commit_async()),
            cluster.spawn_outside(local.commit_async()),
        ];
        sleep(LEASE / 10).await;
        cluster.crash(1);
        assert!(matches!(timeout(LEASE, lock).await?, Some(Err(Error::ShutDown))));
        for commit in commits {
            timeout(LEASE, commit).await?;
        }
        Ok(())
    });
}

#[test]
fn a_write_under_way_at_a_crash_is_sometimes_kept_and_sometimes_lost() {
    let outcomes = Rc::new(RefCell::new(BTreeSet::new()));
    for seed in 0..30 {
        let outcomes = outcomes.clone();
        let test = async move |cluster: Cluster| {
            put(&cluster.node(1), "synced").await?;
            cluster.slow_disk(1, LEASE..=LEASE);
            let write = cluster.spawn(1, async |node| put(&node, "under way").await);
            sleep(LEASE / 2).await;
            let node = cluster.bounce(1)?;
            assert!(write.await.is_none() && has(&node, "synced").await?);
            let is_kept = has(&node, "under way").await?;
            outcomes.borrow_mut().insert(is_kept);
            cluster.wipe(1);
            assert!(!has(&cluster.start(1)?, "synced").await?);
            Ok(())
        };
        cluster(1).run(seed, test).unwrap();
    }
    assert_eq!(outcomes.borrow().len(), 2);
}

#[test]
fn a_service_pauses_with_its_node_and_starts_again_with_it() {
    cluster(1).check(2, async |cluster| {
        let (starts, ticks) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(0)));
        let counts = (starts.clone(), ticks.clone());
        cluster.serve(async move |_| {
            counts.0.update(|starts| starts + 1);
            loop {
                sleep(LEASE).await;
                counts.1.update(|ticks| ticks + 1);
            }
        });
        sleep(LEASE * 5 / 2).await;
        cluster.pause(1);
        sleep(10 * LEASE).await;
        assert_eq!((starts.get(), ticks.get()), (1, 2));
        cluster.resume(1);
        sleep(LEASE / 2).await;
        cluster.bounce(1)?;
        sleep(LEASE * 3 / 2).await;
        assert_eq!((starts.get(), ticks.get()), (2, 4));
        Ok(())
    });
}

#[test]
fn held_packets_arrive_when_they_are_released() {
    cluster(2).check(2, async |cluster| {
        cluster.ready().await;
        cluster.hold(1, 2);
        let write = async |node: Node| {
            node.transact_async(async |txn| txn.on(2).put_async("t", "k", "v").await).await
        };
        let mut write = cluster.spawn(1, write);
        assert!(timeout(LEASE / 2, &mut write).await.is_err());
        cluster.release(1, 2);
        Ok(timeout(LEASE / 20, write).await?.expect("node 1 runs")?)
    });
}

#[test]
fn a_hung_disk_holds_writes_up_and_a_full_one_stops_its_node() {
    cluster(1).check(2, async |cluster| {
        cluster.hang_disk(1);
        let mut write = cluster.spawn(1, async |node| put(&node, "first").await);
        assert!(timeout(LEASE, &mut write).await.is_err());
        cluster.mend_disk(1);
        write.await.expect("node 1 runs")?;

        cluster.fill_disk(1, 0);
        assert!(put(&cluster.node(1), "second").await.is_err());
        sleep(LEASE).await;
        assert!(matches!(cluster.stopped(1), Some(Error::Storage(_))), "{}", cluster.status());
        cluster.mend_disk(1);
        assert!(has(&cluster.start(1)?, "first").await? && cluster.stopped(1).is_none());
        Ok(())
    });
}

#[test]
fn a_machine_keeps_its_disk_and_a_node_that_cannot_start_says_why() {
    cluster(3).check(1, async |cluster| {
        put(&cluster.join(4)?, "key").await?;
        // By then the disk says whose it is.
        cluster.ready().await;
        let disk = cluster.remove(4).disk().expect("it has one");
        cluster.add(5, Machine::joiner().with_disk(disk.clone()));
        assert!(cluster.start(5).is_err() && cluster.status().contains("node 5 is down: "));
        drop(cluster.remove(5));
        cluster.add(4, Machine::joiner().with_disk(disk));
        assert!(has(&cluster.start(4)?, "key").await?);
        cluster.ready().await;
        assert_eq!(cluster.node(1).members().non_voters, [NodeId(4)]);
        Ok(())
    });
}

#[test]
fn a_run_that_fails_says_why() {
    let simulation = cluster(3).time_limit(5 * LEASE);
    let stuck = simulation.run(0, async |cluster| {
        cluster.crash(2);
        cluster.crash(3);
        cluster.node(1).lock_async("x").await?.release();
        Ok(())
    });
    let blocks = simulation.run(0, async |cluster| {
        cluster.node(1).lock("x")?.release();
        Ok(())
    });
    let spins = simulation.run(0, async |_| {
        loop {
            sleep(Duration::ZERO).await;
        }
    });
    let panics = simulation.run(0, async |cluster| {
        cluster.spawn(2, async |_| panic!("a bug")).await;
        Ok(())
    });
    let unknown = simulation.run(0, async |cluster| {
        cluster.pause(9);
        Ok(())
    });
    for (outcome, words) in [
        (stuck, &["at 5s: the test has not finished", "node 1 has no majority", "node 3 is down"][..]),
        (blocks, &["block"]),
        (spins, &["time stands still"]),
        (panics, &["it panicked: a bug"]),
        (unknown, &["the cluster has no node 9"]),
    ] {
        let text = outcome.unwrap_err().to_string();
        assert!(words.iter().all(|word| text.contains(word)), "{text}");
    }
}

#[test]
fn nothing_of_a_run_outlives_it() {
    let marker = Arc::new(());
    for seed in 0..3 {
        let (in_nodes, in_tasks) = (marker.clone(), marker.clone());
        let configure = move |builder: Builder| {
            let kept = in_nodes.clone();
            builder.replicated().store(|store| {
                store.constraint("keeps the marker", "t", move |_| {
                    let _kept = &kept;
                    Ok(())
                })
            })
        };
        let test = async move |cluster: Cluster| {
            let shared = cluster.clone();
            cluster.serve(async move |node| {
                let _kept = (&in_tasks, &shared);
                while let (Ok(_guard), Ok(replica)) = (node.lock_async("x").await, node.replica()) {
                    let write = async |txn: &mut entente::Transaction| {
                        replica.on(txn)?.put_async("t", "k", "v").await?;
                        txn.on(rng().number(1..=3)).put_async("t", "k", "v").await
                    };
                    _ = node.transact_async(write).await;
                    sleep(LEASE / 5).await;
                }
            });
            sleep(6 * LEASE).await;
            Ok(())
        };
        cluster(3).configure(configure).faults(Faults::all(LEASE)).run(seed, test).unwrap();
        assert_eq!(Arc::strong_count(&marker), 1, "seed {seed}");
    }
}

#[test]
fn a_client_has_a_new_id_at_each_start_and_its_machine_keeps_its_faults() {
    let named = |builder: Builder| builder.cluster_name("named");
    cluster(3).configure(move |it| named(it).replicated()).clients(1).configure_clients(named).check(
        2,
        async |cluster| {
            cluster.ready().await;
            let old = cluster.node(101).id();
            assert!(old.is_client() && cluster.machine_of(old) == Some(NodeId(101)));
            cluster.partition([old]);
            let new = cluster.bounce(old)?;
            assert!(new.id() != old && cluster.try_node(old).is_none());
            assert!(timeout(3 * LEASE, new.lock_async("x")).await.is_err());
            cluster.heal();
            timeout(3 * LEASE, new.lock_async("x")).await??.release();
            Ok(())
        },
    );
}

#[test]
fn a_client_knows_only_the_members_that_it_is_given_until_it_reaches_one() {
    cluster(3).check(2, async |cluster| {
        cluster.ready().await;
        cluster.crash(1);
        cluster.add(7, Machine::client().through([1]));
        let mut lock = cluster.spawn_outside(cluster.start(7)?.lock_async("x"));
        cluster.connect(8)?.lock_async("y").await?.release();
        assert!(timeout(3 * LEASE, &mut lock).await.is_err());
        cluster.start(1)?;
        timeout(3 * LEASE, lock).await?.expect("it runs on no machine")?.release();
        assert_eq!((cluster.members().len(), cluster.clients()), (3, vec![NodeId(7), NodeId(8)]));
        Ok(())
    });
}

#[test]
fn random_faults_restart_clients_and_cost_them_their_locks() {
    let (starts, losses) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(0)));
    for seed in 0..5 {
        let counts = (starts.clone(), losses.clone());
        let test = async move |cluster: Cluster| {
            cluster.serve(async move |node| {
                counts.0.update(|starts| starts + u32::from(node.is_client()));
                while let Ok(guard) = node.lock_async(&node.id().to_string()).await {
                    guard.lost().await;
                    counts.1.update(|losses| losses + u32::from(node.is_client()));
                }
            });
            sleep(13 * LEASE).await;
            cluster.ready().await;
            Ok(())
        };
        cluster(3).clients(4).faults(Faults::all(LEASE)).run(seed, test).unwrap();
    }
    assert!(starts.get() > 5 * 4 && losses.get() > 0, "{starts:?} starts and {losses:?} losses");
}
