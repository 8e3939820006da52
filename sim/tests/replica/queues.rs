//! Transactions that queue for a key with `get_for_update`.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use entente::txn::Error;
use entente::{Operations, Replica, Table};
use entente_sim::{Cluster, Task, now, sleep};

use crate::script::{SECOND, Script, finished, three_copies};

const COUNTS: Table<u8, u64> = Table::new("counts");
/// A client, and a member that keeps no copy.
const WORKERS: [u64; 2] = [9, 8];

async fn with_workers(cluster: &Cluster) -> [u64; 3] {
    for id in WORKERS {
        cluster.worker(id).await.begin().revision_async().await.unwrap();
    }
    cluster.roles().await
}

/// Adds one to the counter, and keeps its turn for `stay`. It gives the sum, and the tries that it took.
async fn count(replica: &Replica, stay: Duration) -> Result<(u64, u32), Error> {
    let tries = &Cell::new(0);
    let body = async move |txn: &mut entente::replica::Transaction| {
        tries.update(|it| it + 1);
        let sum = COUNTS.get_for_update_async(txn, &0).await?.unwrap_or(0) + 1;
        sleep(stay).await;
        COUNTS.put_async(txn, &0, &sum).await.map(|()| sum)
    };
    Ok((replica.transact_async(body).await?, tries.get()))
}

/// Starts [`count`] on a node, and gives its claim the time to arrive.
async fn queue(cluster: &Cluster, id: u64, stay: Duration) -> Task<Result<(u64, u32), Error>> {
    let task = cluster.begin(id, async move |replica| count(&replica, stay).await);
    sleep(SECOND / 20).await;
    task
}

#[test]
fn claims_are_served_in_the_order_of_their_arrival_across_nodes() {
    three_copies().check(3, async |cluster| {
        with_workers(&cluster).await;
        let mut tasks = vec![queue(&cluster, 2, SECOND).await];
        for id in [9, 3, 1, 8, 1, 9, 2, 3] {
            tasks.push(queue(&cluster, id, Duration::ZERO).await);
        }
        for (sum, task) in (1..).zip(tasks) {
            assert_eq!(task.await.unwrap()?, (sum, 1));
        }
        Ok(())
    });
}

#[test]
fn a_hundred_and_ninety_two_callers_on_one_counter_each_commit_at_their_first_try() {
    three_copies().check(1, async |cluster| {
        with_workers(&cluster).await;
        let caller =
            |nth: usize| cluster.begin([1, 2, 3, 8, 9][nth % 5], async |it| count(&it, Duration::ZERO).await);
        let mut ends = Vec::new();
        for task in Vec::from_iter((0..192).map(caller)) {
            ends.push(task.await.unwrap()?);
        }
        ends.sort_unstable();
        assert_eq!(ends, Vec::from_iter((1..=192).map(|sum| (sum, 1))));
        Ok(())
    });
}

#[test]
fn a_holder_that_dies_or_is_cut_off_frees_the_key() {
    let faults: [fn(&Cluster, u64); 3] = [Cluster::crash, Cluster::pause, |it, id| it.partition([id])];
    for (fault, role) in faults.into_iter().flat_map(|fault| (0..5).map(move |role| (fault, role))) {
        three_copies().check(1, async move |cluster| {
            let [leader, follower, other] = with_workers(&cluster).await;
            let holder = [leader, follower, follower, WORKERS[0], WORKERS[1]][role];
            let waiter = if role == 2 { WORKERS[0] } else { other };
            let _holding = queue(&cluster, holder, 100 * SECOND).await;
            let mut waiting = queue(&cluster, waiter, Duration::ZERO).await;
            assert!(finished(&mut waiting).await.is_none());
            let began = now();
            fault(&cluster, holder);
            assert_eq!(waiting.await.unwrap()?.0, 1);
            assert!(now() - began < 3 * SECOND, "it waited for {:?}", now() - began);
            Ok(())
        });
    }
}

#[test]
fn a_holder_that_stalls_loses_its_turn_and_its_late_commit_loses_no_update() {
    three_copies().check(2, async |cluster| {
        cluster.roles().await;
        let (stalled, next) =
            (queue(&cluster, 1, 10 * SECOND).await, queue(&cluster, 2, Duration::ZERO).await);
        assert_eq!(next.await.unwrap()?, (1, 1));
        assert_eq!(stalled.await.unwrap()?, (2, 2));
        Ok(())
    });
}

#[test]
fn a_wait_in_a_queue_that_moves_may_outlast_the_timeout_and_a_failover() {
    three_copies().check(2, async |cluster| {
        let [leader, follower, other] = with_workers(&cluster).await;
        let mut tasks = Vec::new();
        for id in [follower, other].repeat(8) {
            tasks.push(queue(&cluster, id, SECOND / 2).await);
        }
        sleep(3 * SECOND).await;
        cluster.crash(leader);
        let mut tries = 0;
        for task in tasks {
            tries += task.await.unwrap()?.1;
        }
        assert!(tries <= 2 * 16, "{tries} tries");
        assert_eq!(count(&cluster.replica(other), Duration::ZERO).await?.0, 17);
        Ok(())
    });
}

#[test]
fn a_transaction_that_is_dropped_gives_up_its_turn_or_its_place() {
    three_copies().check(2, async |cluster| {
        with_workers(&cluster).await;
        for id in [1, WORKERS[0]] {
            let [mut holder, mut impatient] = [(); 2].map(|()| cluster.replica(id).begin());
            COUNTS.get_for_update_async(&mut holder, &0).await?;
            let waited =
                entente_sim::timeout(SECOND / 10, COUNTS.get_for_update_async(&mut impatient, &0)).await;
            assert!(waited.is_err());
            let mut last = queue(&cluster, 2, Duration::ZERO).await;
            drop(holder);
            sleep(SECOND / 5).await;
            assert!(finished(&mut last).await.is_some_and(|end| end.is_ok()));
        }
        Ok(())
    });
}

#[test]
fn of_two_that_claim_two_keys_in_opposite_orders_one_gives_way_at_once() {
    three_copies().check(2, async |cluster| {
        with_workers(&cluster).await;
        let (errors, began) = (Rc::new(RefCell::new(Vec::new())), now());
        let cross = |id: u64, keys: [&'static str; 2]| {
            let errors = errors.clone();
            cluster.begin(id, async move |replica| {
                let errors = &errors;
                let body = async move |txn: &mut entente::replica::Transaction| {
                    for key in keys {
                        let read = txn.get_for_update_async("t", key).await;
                        let old = read.inspect_err(|error| errors.borrow_mut().push(error.to_string()))?;
                        txn.put_async("t", key, [old.unwrap_or_default(), vec![b'0' + id as u8]].concat())
                            .await?;
                        sleep(SECOND / 10).await;
                    }
                    Ok::<_, Error>(())
                };
                replica.transact_async(body).await
            })
        };
        let (one, other) = (cross(1, ["a", "b"]), cross(WORKERS[0], ["b", "a"]));
        one.await.unwrap().and(other.await.unwrap())?;
        assert!(matches!(&errors.borrow()[..], [why] if why.contains("deadlock")), "{errors:?}");
        assert!(matches!(cluster.get(2, "a").await?.as_deref(), Some("19" | "91")));
        assert!(now() - began < 3 * SECOND);
        Ok(())
    });
}

#[test]
fn a_claim_moves_on_to_the_latest_revision_only_if_the_earlier_reads_still_hold() {
    three_copies().check(2, async |cluster| {
        with_workers(&cluster).await;
        for (id, changes) in [1, WORKERS[0]].into_iter().flat_map(|id| [(id, false), (id, true)]) {
            cluster.put(2, "claimed", "old").await?;
            let mut txn = cluster.replica(id).begin();
            txn.get_async("t", "read").await?;
            if changes {
                cluster.put(2, "read", "new").await?;
            }
            cluster.put(2, "claimed", "new").await?;
            let seen = txn.get_for_update_async("t", "claimed").await?.unwrap();
            txn.put_async("t", "claimed", "mine").await?;
            let outcome = txn.commit_async().await.map_err(|error| error.is_conflict());
            assert_eq!(
                (&seen[..], outcome),
                if changes { (&b"old"[..], Err(true)) } else { (&b"new"[..], Ok(())) }
            );
        }
        Ok(())
    });
}

#[test]
fn a_transaction_that_is_bound_to_fail_holds_nobody_up() {
    three_copies().check(1, async |cluster| {
        with_workers(&cluster).await;
        for (id, read) in [1, WORKERS[0]].into_iter().flat_map(|id| [(id, 0), (id, 1)]) {
            let mut stale = cluster.replica(id).begin();
            COUNTS.get_async(&mut stale, &read).await?;
            cluster.replica(2).table(COUNTS).add_async(&read, 1).await?;
            COUNTS.get_for_update_async(&mut stale, &0).await?;
            let mut next = queue(&cluster, 3, Duration::ZERO).await;
            sleep(SECOND / 5).await;
            assert!(finished(&mut next).await.is_some_and(|end| end.is_ok()));
        }
        Ok(())
    });
}

#[test]
fn a_slow_transaction_finishes_among_distributed_ones_that_write_its_key() {
    three_copies().check(2, async |cluster| {
        cluster.roles().await;
        let _writer = cluster.spawn(2, async |node| {
            let replica = node.replica().unwrap();
            loop {
                let write = async |txn: &mut entente::Transaction| {
                    replica.on(txn)?.put_async("t", "k", "quick").await
                };
                _ = node.transact_async(write).await;
                sleep(SECOND / 100).await;
            }
        });
        let slow = async |txn: &mut entente::replica::Transaction| {
            txn.get_async("t", "k").await?;
            sleep(SECOND / 10).await;
            txn.put_async("t", "k", "slow").await
        };
        entente_sim::timeout(20 * SECOND, cluster.replica(1).transact_async(slow))
            .await
            .expect("it starved")?;
        Ok(())
    });
}

#[test]
fn a_transaction_inside_another_that_claims_the_same_key_gets_an_error() {
    three_copies().check(1, async |cluster| {
        with_workers(&cluster).await;
        for replica in &[1, WORKERS[0]].map(|id| cluster.replica(id)) {
            let outer = replica.transact_async(async move |txn| {
                COUNTS.get_for_update_async(txn, &0).await?;
                count(replica, Duration::ZERO).await
            });
            let outcome = outer.await;
            assert!(matches!(outcome, Err(Error::Deadlock(_))), "{outcome:?}");
        }
        Ok(())
    });
}

#[test]
fn a_transaction_that_spoils_the_distributed_one_around_it_at_every_try_gets_an_error() {
    three_copies().check(1, async |cluster| {
        cluster.roles().await;
        let (node, replica) = (cluster.node(1), &cluster.replica(1));
        let outer = node.transact_async(async move |txn| {
            replica.on(txn)?.get_async("t", "k").await?;
            replica.transact_async(async |inner| inner.put_async("t", "k", "inner").await).await?;
            replica.on(txn)?.put_async("t", "k", "outer").await
        });
        let outcome = entente_sim::timeout(20 * SECOND, outer).await;
        assert!(matches!(outcome, Ok(Err(Error::Deadlock(_)))), "{outcome:?}");
        Ok(())
    });
}
