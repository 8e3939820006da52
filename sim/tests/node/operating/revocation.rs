//! Revoking, with one fault at a time.

use entente::mutex_algos::AnyAlgorithm;
use entente::mutex_algos::algorithms::Lamport;
use entente::{Builder, Error, LockKind};
use entente_sim::{cluster, demand, now, sleep, timeout};

use super::{OPERATOR, staffed, take_over};
use crate::plan::LEASE;

#[test]
fn a_holder_that_answers_loses_just_that_lock_before_the_next_is_granted() {
    for name in AnyAlgorithm::NAMES {
        let algorithm: AnyAlgorithm = name.parse().unwrap();
        cluster(3).configure(move |node| node.mutex(algorithm.clone())).check(2, async |cluster| {
            let (operator, [_, holder, next]) = staffed(&cluster).await?;
            let (holder, next) = (cluster.node(holder), cluster.node(next));
            let (stuck, other) = (holder.lock_async("stuck").await?, holder.lock_async("other").await?);
            let (lost, began) = (stuck.lost(), now());
            let (taken, revoked) = futures_util::join!(take_over(&next, &stuck), async {
                sleep(LEASE / 10).await;
                operator.revoke_async("stuck").await
            });
            taken?;
            assert_eq!(revoked?.holders[0].token, Some(stuck.token()));
            lost.await;
            assert!(other.is_valid() && now() - began < LEASE / 2);

            // Dropping the revoked guard must not release the name for whoever has it now.
            let again = holder.lock_async("stuck").await?;
            drop(stuck);
            assert!(again.is_valid() && next.try_lock_async("stuck").await.is_err());
            Ok(())
        });
    }
}

#[test]
fn a_holder_that_is_paused_or_cut_off_is_waited_for() {
    for (holder, is_paused) in [(None, true), (None, false), (Some(101), true), (Some(101), false)] {
        cluster(3).clients(1).configure(|node| node.lease(4 * LEASE)).check(2, async move |cluster| {
            let (operator, [leader, follower, _]) = staffed(&cluster).await?;
            let holder = holder.unwrap_or(follower);
            let stuck = cluster.node(holder).lock_async("stuck").await?;
            if is_paused {
                cluster.pause(holder)
            } else {
                cluster.partition([holder])
            }
            let revoked = operator.revoke_async("stuck").await?;
            demand!(!stuck.is_valid(), "the guard is valid after its revocation");
            assert_eq!(revoked.silent, [cluster.node(holder).id()]);
            take_over(&cluster.node(leader), &stuck).await
        });
    }
}

#[test]
fn a_holder_that_falls_silent_after_it_was_found_is_waited_for() {
    cluster(3).clients(1).configure(|node| node.lease(4 * LEASE)).check(20, async |cluster| {
        let (operator, _) = staffed(&cluster).await?;
        let stuck = cluster.node(101).lock_async("stuck").await?;
        let (revoked, ()) = futures_util::join!(operator.revoke_async("stuck"), async {
            sleep(entente_sim::rng().span(LEASE / 1000..=LEASE / 150)).await;
            cluster.partition([101]);
        });
        revoked?;
        demand!(!stuck.is_valid(), "the guard is valid after its revocation");
        Ok(())
    });
}

#[test]
fn a_holder_that_restarts_at_once_does_not_answer_for_its_last_incarnation() {
    for name in ["centralized", "lamport"] {
        let configure =
            move |node: Builder| node.lease(4 * LEASE).mutex(name.parse::<AnyAlgorithm>().unwrap());
        cluster(3).configure(configure).check(4, async |cluster| {
            let (operator, [_, holder, _]) = staffed(&cluster).await?;
            let stuck = cluster.node(holder).lock_async("stuck").await?;
            sleep(4 * LEASE).await;
            let ends = now() + stuck.remaining().mul_f64(0.99);
            cluster.bounce(holder)?;
            sleep(LEASE / 10).await;
            operator.revoke_async("stuck").await?;
            demand!(now() >= ends, "work under the guard may still be on its way");
            Ok(())
        });
    }
}

/// Under a peer algorithm any member may be the holder, so one that is paused is asked again.
#[test]
fn a_waiter_that_is_silent_for_a_while_is_not_taken_for_the_holder() {
    cluster(3).configure(|node| node.lease(10 * LEASE).mutex(Lamport::new())).check(3, async |cluster| {
        let (operator, [_, holder, waiter]) = staffed(&cluster).await?;
        let stuck = cluster.node(holder).lock_async("stuck").await?;
        let next = cluster.spawn(waiter, async |node| node.lock_async("stuck").await);
        sleep(LEASE).await;
        cluster.hold(waiter, cluster.node(holder).leader().expect("it is ready"));
        let (revoked, ()) = futures_util::join!(operator.revoke_async("stuck"), async {
            sleep(5 * LEASE / 2).await;
            cluster.heal();
        });
        assert!(revoked?.holders.iter().map(|it| it.token).eq([Some(stuck.token())]));
        demand!(next.await.expect("it runs")?.is_valid(), "the next holder was revoked too");
        Ok(())
    });
}

/// The leader has died, and its successor has yet to hear what a client holds that can't reach it.
#[test]
fn a_new_leader_calls_no_lock_free_before_all_have_reported() {
    cluster(3).clients(1).check(3, async |cluster| {
        let (_, [leader, second, third]) = staffed(&cluster).await?;
        let stuck = cluster.node(101).lock_async("stuck").await?;
        cluster.shutdown(leader).await;
        [second, third].into_iter().for_each(|voter| cluster.cut(101, voter));
        cluster.node(second).revoke_async("stuck").await?;
        demand!(!stuck.is_valid(), "the guard is valid after its revocation");
        Ok(())
    });
}

#[test]
fn a_revocation_that_is_repeated_spares_the_next_holder() {
    cluster(3).clients(1).check(3, async |cluster| {
        let (operator, [leader, ..]) = staffed(&cluster).await?;
        let holder = cluster.node(101);
        let (stuck, next) = (holder.lock_async("stuck").await?, holder.lock_async("stuck"));
        // The operator doesn't hear that the guard has ended, and so asks again.
        let (revoked, next, ()) = futures_util::join!(operator.revoke_async("stuck"), next, async {
            stuck.lost().await;
            cluster.hold(leader, OPERATOR);
            sleep(5 * LEASE).await;
            cluster.heal();
        });
        revoked?;
        demand!(next?.is_valid(), "the next holder was revoked too");
        Ok(())
    });
}

#[test]
fn a_token_picks_one_of_many_shared_holds_and_a_name_picks_them_all() {
    cluster(3).clients(1).check(1, async |cluster| {
        let ((operator, _), mut readers) = (staffed(&cluster).await?, Vec::new());
        for nth in 0..2500 {
            readers.push(cluster.node(if nth < 2 { 2 } else { 101 }).request("table").shared().await?);
        }
        assert_eq!(operator.revoke_token_async("table", readers[7].token()).await?.holders.len(), 1);
        assert!(readers.iter().enumerate().all(|(nth, reader)| reader.is_valid() == (nth != 7)));
        assert!(operator.revoke_token_async("table", readers[7].token()).await?.is_free());

        let revoked = operator.revoke_async("table").await?;
        assert_eq!((revoked.holders.len(), revoked.unlisted_holders), (1000, 1499));
        assert!(readers.iter().all(|reader| !reader.is_valid()));
        Ok(())
    });
}

#[test]
fn a_term_and_a_shard_that_are_revoked_pass_on() {
    cluster(3).clients(2).check(2, async |cluster| {
        let (operator, _) = staffed(&cluster).await?;
        let term = cluster.node(101).election("post").campaign_async("first").await?;
        assert!(operator.revoke_async("post").await?.is_free() && term.is_valid());
        operator.revoke_async((LockKind::Election, "post")).await?;
        assert!(!term.is_valid() && cluster.node(102).election("post").leader_async().await?.is_none());
        assert!(cluster.node(102).election("post").campaign_async("second").await?.token() > term.token());

        let mut shards = cluster.node(101).shards("work", 2)?;
        let before = [shards.wait_async().await?, shards.wait_async().await?];
        for lock in operator.list_locks_async("", None).await?.locks {
            operator.revoke_async((lock.kind, &lock.name)).await?;
        }
        assert!(before.iter().all(|shard| shard.should_hand_over()));
        drop(before);
        let taken_again = timeout(10 * LEASE, shards.wait_async()).await;
        demand!(taken_again.is_ok_and(|it| it.is_ok()), "the shards are never held again");
        Ok(())
    });
}

#[test]
fn a_client_that_is_no_operator_may_look_and_no_more() {
    cluster(3).clients(1).check(1, async |cluster| {
        let ((_, _), client) = (staffed(&cluster).await?, cluster.node(101));
        let guard = cluster.node(1).lock_async("x").await?;
        assert_eq!(client.lock_state_async("x").await?.holders.len(), 1);
        assert_eq!(client.cluster_status_async().await?.members.len(), 3);
        let refusals = [
            client.revoke_async("x").await.map(drop),
            client.set_lease_async(2 * LEASE).await,
            client.remove_node_async(1).await,
            client.readmit_async(1).await,
        ];
        let is_refused =
            |it: Result<(), Error>| it.is_err_and(|it| it.to_string().contains("or an operator may"));
        assert!(refusals.into_iter().all(is_refused) && guard.is_valid());
        Ok(())
    });
}
