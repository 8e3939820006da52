//! Leaders that are cut off, and nodes that come back.

use entente::Operations;
use entente::replica::internal::ReplicaControl;
use entente::txn::Error;
use entente_sim::sleep;

use crate::script::{SECOND, Script, finished, put, replicated};

#[test]
fn a_leader_that_has_lost_its_majority_serves_only_stale_reads() {
    replicated(3).check(2, async |cluster| {
        let [leader, other, _] = cluster.roles().await;
        cluster.put(leader, "k", "old").await?;
        cluster.partition([leader]);
        sleep(2 * SECOND).await;
        cluster.put(other, "k", "new").await?;

        let error = cluster.get(leader, "k").await.unwrap_err();
        assert!(
            matches!(error, Error::Unavailable(_)) && error.to_string().contains("no word from"),
            "{error}"
        );
        assert!(cluster.put(leader, "k", "lost").await.is_err());
        assert_eq!(cluster.replica(leader).begin_stale().get_async("t", "k").await?.unwrap(), b"old");
        cluster.heal();
        sleep(3 * SECOND).await;
        assert_eq!(cluster.get(leader, "k").await?.unwrap(), "new");
        Ok(())
    });
}

#[test]
fn a_leader_that_can_send_but_not_receive_is_replaced() {
    replicated(3).check(2, async |cluster| {
        let [leader, one, two] = cluster.roles().await;
        [one, two].into_iter().for_each(|id| cluster.cut(id, leader));
        sleep(3 * SECOND).await;
        cluster.put(one, "k", "v").await?;
        Ok(())
    });
}

#[test]
fn a_node_that_was_cut_off_comes_back_without_an_election() {
    replicated(3).check(2, async |cluster| {
        let [leader, away, _] = cluster.roles().await;
        cluster.partition([away]);
        sleep(10 * SECOND).await;
        cluster.heal();
        cluster.assert_leader_stays(leader, leader, 3 * SECOND).await;
        cluster.put(away, "k", "v").await?;
        Ok(())
    });
}

/// openraft sends a follower no heartbeat while the last one is unanswered, and heartbeats can be lost.
#[test]
fn reads_go_on_after_heartbeats_were_lost() {
    replicated(3).check(2, async |cluster| {
        let [leader, one, two] = cluster.roles().await;
        [one, two].into_iter().for_each(|id| cluster.cut(leader, id));
        sleep(SECOND / 8).await;
        cluster.heal();
        let read = cluster.begin(leader, async |replica| replica.begin().get_async("t", "k").await);
        cluster.assert_leader_stays(leader, leader, 3 * SECOND).await;
        assert_eq!(read.await.unwrap()?, None);
        Ok(())
    });
}

/// The old leader's heartbeats still reach the follower beside it.
#[test]
fn a_follower_in_a_minority_with_its_leader_is_not_available() {
    replicated(5).check(1, async |cluster| {
        let leader = cluster.roles().await[0];
        let follower = leader % 5 + 1;
        let progress = ReplicaControl::of(&cluster.replica(follower)).progress();
        assert!(progress.get().available && progress.get().caught_up);
        cluster.partition([leader, follower]);
        sleep(4 * SECOND).await;
        for _ in 0..40 {
            assert!(!progress.get().available && !progress.get().caught_up);
            sleep(SECOND / 10).await;
        }
        Ok(())
    });
}

#[test]
fn a_copy_stays_available_and_caught_up_under_load_and_through_a_failover() {
    replicated(3).check(2, async |cluster| {
        let [leader, one, two] = cluster.roles().await;
        let progress = ReplicaControl::of(&cluster.replica(two)).progress();
        cluster.begin(one, async |replica| {
            loop {
                drop(put(&replica, "k", "v").await);
            }
        });
        let flapped = progress.until(|it| (!it.available || !it.caught_up).then(|| it.clone()));
        let mut flapped = cluster.spawn_outside(flapped);
        sleep(SECOND).await;
        cluster.crash(leader);
        sleep(4 * SECOND).await;
        assert_eq!(finished(&mut flapped).await, None);
        Ok(())
    });
}
