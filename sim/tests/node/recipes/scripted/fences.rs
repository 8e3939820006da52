//! Fenced transactions.

use entente::txn::{Error, FENCES};
use entente::{Concurrency, Guard, Node, Operations};
use entente_sim::{cluster, rng, sleep, timeout};

use super::replicated;
use crate::plan::LEASE;

fn is_fenced<T>(outcome: &Result<T, Error>) -> bool {
    matches!(outcome, Err(Error::Fenced { name, .. }) if name == "lock/ledger")
}

/// The holder is a whole process that pauses. Its transactions are on one store, on two, and on the replicated store.
#[test]
fn a_holder_that_pauses_after_its_last_check_commits_nothing_and_holds_up_nobody() {
    for concurrency in [Concurrency::Locking, Concurrency::Optimistic, Concurrency::Timestamp] {
        replicated(2).configure(move |node| node.concurrency(concurrency)).check(4, async move |cluster| {
            cluster.ready().await;
            let (old, new) = (cluster.node(101), cluster.node(102));
            let stale = old.lock_async("ledger").await?;
            let raise = async |node: &Node, guard: &Guard| {
                let raise = node.transact_async(async |txn| {
                    txn.on(1).fence_async(guard).await?;
                    node.replica()?.on(txn)?.fence_async(guard).await
                });
                raise.await
            };
            if rng().chance(0.5) {
                raise(&old, &stale).await?;
            }
            let (mut alone, mut across, mut part, mut copied) =
                (old.begin(), old.begin(), old.begin(), old.replica()?.begin());
            alone.on(1).fence_async(&stale).await?;
            alone.on(1).put_async("t", "alone", "").await?;
            across.on(1).fence_async(&stale).await?;
            across.on(2).put_async("t", "across", "").await?;
            old.replica()?.on(&mut part)?.fence_async(&stale).await?;
            part.on(2).put_async("t", "part", "").await?;
            copied.fence_async(&stale).await?;
            copied.put_async("t", "copied", "").await?;
            assert!(stale.is_valid());
            cluster.pause(101);

            let fresh = new.lock_async("ledger").await?;
            timeout(LEASE / 2, raise(&new, &fresh)).await??;
            cluster.bounce(1)?;
            cluster.resume(101);
            cluster.ready().await;
            // This tells it of the restart. A commit that it sent before knowing of that would end as unknown.
            old.transact_async(async |txn| txn.on(1).get_async("t", "any").await).await?;

            // Under timestamps, and on the replicated store, the first refusal may be a conflict.
            for outcome in [alone.commit_async().await, across.commit_async().await] {
                assert!(
                    is_fenced(&outcome) || concurrency == Concurrency::Timestamp && outcome.is_err(),
                    "{outcome:?}"
                );
            }
            assert!(part.commit_async().await.is_err() && copied.commit_async().await.is_err());
            assert!(is_fenced(
                &old.replica()?.transact_async(async |txn| txn.fence_async(&stale).await).await
            ));
            let written = new.transact_async(async |txn| {
                let mut rows = txn.on(1).scan_async("t", ..).await?;
                rows.extend(txn.on(2).scan_async("t", ..).await?);
                rows.extend(new.replica()?.on(txn)?.scan_async("t", ..).await?);
                Ok((rows, FENCES.get_async(&mut txn.on(1), "lock/ledger").await?))
            });
            assert_eq!(written.await?, (Vec::new(), Some(fresh.token().get())));
            Ok(())
        });
    }
}

/// Here the holder's transaction is open on the store itself.
#[test]
fn a_stalled_task_on_a_nodes_own_store_is_refused_under_each_scheduler() {
    for concurrency in [Concurrency::Locking, Concurrency::Optimistic, Concurrency::Timestamp] {
        cluster(3).configure(move |node| node.concurrency(concurrency)).check(1, async move |cluster| {
            let node = cluster.node(1);
            let stale = node.lock_async("ledger").await?;
            node.store().transact_async(async |txn| txn.fence_async(&stale).await).await?;
            let mut txn = node.store().begin();
            txn.fence_async(&stale).await?;
            txn.put_async("t", "late", "").await?;
            cluster.partition([1]);
            let fresh = cluster.node(2).lock_async("ledger").await?;
            cluster.heal();
            cluster.ready().await;
            cluster.node(2).transact_async(async |txn| txn.on(1).fence_async(&fresh).await).await?;
            let outcome = txn.commit_async().await;
            assert!(
                is_fenced(&outcome) || concurrency == Concurrency::Timestamp && outcome.is_err(),
                "{outcome:?}"
            );
            assert_eq!(node.store().begin().get_async("t", "late").await?, None);
            Ok(())
        });
    }
}

/// The fence is on one store, which has its token already, and the write is on another, which is slow to vote.
#[test]
fn a_store_that_has_passed_a_token_takes_no_higher_one_until_that_transaction_is_decided() {
    for is_replicated in [false, true] {
        replicated(0).check(1, async move |cluster| {
            cluster.ready().await;
            let fenced = async move |node: &Node, guard: &Guard| {
                let mut txn = node.begin();
                match is_replicated {
                    true => node.replica()?.on(&mut txn)?.fence_async(guard).await?,
                    false => txn.on(1).fence_async(guard).await?,
                }
                Ok::<_, Error>(txn)
            };
            let (old, new) = (cluster.node(2), cluster.node(3));
            let stale = old.lock_async("ledger").await?;
            fenced(&old, &stale).await?.commit_async().await?;
            let mut in_the_way = old.store().begin();
            in_the_way.put_async("t", "k", "").await?;
            let mut slow = fenced(&old, &stale).await?;
            slow.on(2).put_async("t", "k", "late").await?;
            let slow = cluster.spawn_outside(slow.commit_async());
            sleep(LEASE / 10).await;
            stale.release();

            let fresh = new.lock_async("ledger").await?;
            let raise = async { fenced(&new, &fresh).await?.commit_async().await };
            assert!(!matches!(timeout(LEASE / 2, raise).await, Ok(Ok(()))));
            in_the_way.abort();
            Ok(slow.await.unwrap()?)
        });
    }
}

#[test]
fn on_the_replicated_store_a_fence_that_is_given_up_ends_the_transaction_and_a_child_does_not_undo_one() {
    replicated(0).check(1, async |cluster| {
        cluster.ready().await;
        let (guard, store) =
            (cluster.node(1).lock_async("ledger").await?, cluster.node(1).replica()?.clone());
        let mut txn = store.begin();
        assert!(timeout(std::time::Duration::ZERO, txn.fence_async(&guard)).await.is_err());
        assert!(txn.commit_async().await.is_err());

        store.transact_async(async |txn| txn.nested()?.fence_async(&guard).await).await?;
        assert_eq!(FENCES.get_async(&mut store.begin(), "lock/ledger").await?, Some(guard.token().get()));
        Ok(())
    });
}
