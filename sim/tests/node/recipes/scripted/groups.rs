//! Groups.

use std::time::Duration;

use entente::mutex_algos::AnyAlgorithm;
use entente::{Error, Holder, Topic};
use entente_sim::{cluster, now, sleep, timeout};
use futures_util::future::join_all;

use super::roles;
use crate::plan::LEASE;

fn values(members: &[Holder]) -> Vec<&str> {
    members.iter().map(Holder::value).collect()
}

#[test]
fn under_each_algorithm_a_failover_takes_out_the_dead_leader_and_nobody_else() {
    for algorithm in AnyAlgorithm::NAMES {
        let simulation = cluster(3).configure(|node| node.mutex(algorithm.parse::<AnyAlgorithm>().unwrap()));
        simulation.check(3, async |cluster| {
            let [leader, second, third] = roles(&cluster).await;
            let mut members = Vec::new();
            for (id, value) in [(leader, "a"), (second, "b"), (third, "c")] {
                members.push(cluster.node(id).group("web").enter_async(value).await?);
            }
            let mut observer = cluster.node(third).group("web").observe()?;
            assert_eq!(values(&observer.changed_async().await?), ["a", "b", "c"]);
            cluster.crash(leader);
            assert_eq!(values(&observer.changed_async().await?), ["b", "c"]);
            members[1].set_value_async("B").await?;
            assert_eq!(values(&cluster.node(third).group("web").members_async().await?), ["B", "c"]);
            Ok(())
        });
    }
}

#[test]
fn a_client_sees_no_change_at_a_failover_or_while_it_is_cut_off_and_a_dead_member_goes_after_a_lease() {
    cluster(3).clients(3).check(10, async |cluster| {
        let [leader, ..] = roles(&cluster).await;
        let (first, _second) = (
            cluster.node(101).group("web").enter_async("a").await?,
            cluster.node(102).group("web").enter_async("b").await?,
        );
        let group = cluster.node(103).group("web");
        let mut observer = group.observe()?;
        assert_eq!(observer.changed_async().await?.len(), 2);
        cluster.crash(leader);
        assert!(timeout(4 * LEASE, observer.changed_async()).await.is_err());

        cluster.partition([103]);
        assert!(matches!(group.members_async().await, Err(Error::NoMajority { .. })));
        first.set_value_async("A").await?;
        assert!(timeout(LEASE, observer.changed_async()).await.is_err());
        cluster.heal();
        assert_eq!(values(&observer.changed_async().await?), ["A", "b"]);

        cluster.crash(102);
        let died = now();
        assert_eq!(values(&observer.changed_async().await?), ["A"]);
        assert!(now() - died < LEASE.mul_f32(1.25));
        Ok(())
    });
}

#[test]
fn a_value_that_is_set_during_a_failover_arrives() {
    cluster(3).clients(1).check(20, async |cluster| {
        let [leader, second, third] = roles(&cluster).await;
        let (one, other) = (
            cluster.node(101).group("web").enter_async("0").await?,
            cluster.node(second).group("web").enter_async("0").await?,
        );
        cluster.crash(leader);
        sleep(LEASE.mul_f32(0.7)).await;
        // Each value is sent at once, or waits for the next leader.
        let last = entente_sim::rng().number(200..=500);
        for value in 0..=last {
            for member in [&one, &other] {
                _ = timeout(Duration::from_micros(500), member.set_value_async(&value.to_string())).await;
            }
        }
        sleep(2 * LEASE).await;
        for id in [second, third] {
            assert_eq!(values(&cluster.node(id).group("web").members_async().await?), [&last.to_string(); 2]);
        }
        Ok(())
    });
}

#[test]
fn a_full_group_refuses_one_more_and_a_client_lists_it_whole() {
    cluster(1).clients(1).check(1, async |cluster| {
        let (group, value) = (cluster.node(1).group("crowd"), "v".repeat(100));
        let all_at_once = join_all((0..Topic::MAX_HOLDERS + 100).map(|_| group.enter_async(&value))).await;
        let mut members = Vec::from_iter(all_at_once.into_iter().flatten());
        assert_eq!(members.len(), Topic::MAX_HOLDERS);
        let from_client = cluster.node(101).group("crowd");
        assert!(matches!(from_client.enter_async("").await, Err(Error::TooManyHolders { .. })));
        // The leader sends the members once, however many ask at the same time.
        let before = cluster.packets().bytes;
        for listing in join_all((0..20).map(|_| from_client.members_async())).await {
            assert_eq!(listing?.len(), Topic::MAX_HOLDERS);
        }
        assert!(cluster.packets().bytes - before < 2_000_000);
        members.pop().unwrap().leave_async().await?;
        from_client.enter_async("").await?.leave_async().await?;
        Ok(())
    });
}
