//! Disks that are slow, or hang.

use entente::txn::Error;
use entente_sim::{now, sleep};

use crate::script::{SECOND, Script, finished, put, replicated};

#[test]
fn a_leader_whose_disk_hangs_is_replaced_and_follows_once_it_works() {
    replicated(3).check(3, async |cluster| {
        let [leader, one, two] = cluster.roles().await;
        cluster.hang_disk(leader);
        let began = now();
        while cluster.leader(two).is_none_or(|now| now == leader) {
            // A write fails only if the leader declines it for the whole timeout.
            drop(cluster.put(one, "k", "v").await);
            assert!(now() - began < 5 * SECOND, "the leader has kept its place");
        }
        let successor = cluster.leader(two).unwrap();
        cluster.churn(one).await;
        let error = cluster.get(leader, "k").await.unwrap_err();
        assert!(matches!(error, Error::Unavailable(_)) && error.to_string().contains("disk"), "{error}");
        assert!(!cluster.node(leader).is_ready());
        sleep(12 * SECOND).await;
        cluster.churn(two).await;
        cluster.put(two, "k", "last").await?;

        cluster.mend_disk(leader);
        cluster.assert_leader_stays(successor, successor, 3 * SECOND).await;
        assert_eq!(cluster.get(leader, "k").await?.unwrap(), "last");
        Ok(())
    });
}

/// No other node could be elected, so the leader must keep its place.
#[test]
fn reads_go_on_while_every_disk_hangs() {
    replicated(3).check(2, async |cluster| {
        let roles @ [leader, ..] = cluster.roles().await;
        cluster.put(leader, "k", "old").await?;
        sleep(SECOND).await;
        roles.into_iter().for_each(|id| cluster.hang_disk(id));
        let commit = cluster.begin(leader, async |replica| put(&replica, "k", "new").await);
        for span in [3, 15] {
            sleep(span * SECOND).await;
            for id in roles {
                assert_eq!(cluster.get(id, "k").await?.unwrap(), "old");
            }
        }
        assert!(matches!(commit.await, Some(Err(Error::Unknown { .. }))));
        Ok(())
    });
}

/// An election takes two syncs in a row, so with such disks none could be won.
#[test]
fn a_leader_keeps_its_place_if_every_disk_is_as_slow_as_its_own() {
    let simulation = replicated(3).configure(|node| node.replica(|store| store.timeout(60 * SECOND)));
    simulation.check(2, async |cluster| {
        let roles @ [leader, one, _] = cluster.roles().await;
        roles.into_iter().for_each(|id| cluster.slow_disk(id, 2 * SECOND..=3 * SECOND));
        for _ in 0..5 {
            cluster.put(one, "k", "v").await?;
            assert_eq!(cluster.leader(one), Some(leader));
        }
        Ok(())
    });
}

#[test]
fn a_commit_is_not_acknowledged_until_a_majority_has_synced_it() {
    replicated(3).check(1, async |cluster| {
        let [leader, one, two] = cluster.roles().await;
        [one, two].into_iter().for_each(|id| cluster.hang_disk(id));
        let mut commit = cluster.begin(leader, async |replica| put(&replica, "k", "v").await);
        sleep(SECOND).await;
        assert!(finished(&mut commit).await.is_none());
        cluster.mend_disk(one);
        commit.await.unwrap()?;
        Ok(())
    });
}
