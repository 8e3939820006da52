//! Holders that are told of waiters, and priorities in elections.

use std::time::Duration;

use entente::Guard;
use entente::mutex_algos::AnyAlgorithm;
use entente_sim::{cluster, sleep, timeout};

use super::roles;
use crate::plan::LEASE;

const MOMENT: Duration = Duration::from_millis(50);

/// Whether the holder is told of a waiter, once the news has had time to come.
async fn is_wanted(guard: &Guard) -> bool {
    guard.is_wanted();
    sleep(MOMENT).await;
    guard.is_wanted()
}

#[test]
fn under_each_algorithm_a_holder_knows_while_another_waits_and_only_then() {
    for (algorithm, cache) in AnyAlgorithm::NAMES.iter().flat_map(|name| [(name, 0), (name, 16)]) {
        let algorithm = || algorithm.parse::<AnyAlgorithm>().unwrap();
        cluster(3).configure(move |node| node.mutex(algorithm()).lock_cache(cache)).check(
            2,
            async |cluster| {
                let [leader, second, third] = roles(&cluster).await;
                let guard = cluster.node(second).lock_async("x").await?;
                assert!(!is_wanted(&guard).await);
                for waiter in [leader, second, third] {
                    let wait =
                        cluster.spawn_outside(cluster.node(waiter).lock_timeout_async("x", 3 * MOMENT));
                    timeout(MOMENT, guard.wanted()).await?;
                    assert!(
                        is_wanted(&guard).await && wait.await.unwrap().is_err() && !is_wanted(&guard).await
                    );
                }

                cluster.crash(leader);
                sleep(3 * LEASE).await;
                assert!(guard.is_valid() && !guard.is_wanted());
                let wait = cluster.spawn_outside(cluster.node(third).lock_async("x"));
                timeout(MOMENT, guard.wanted()).await?;
                guard.release();
                assert!(!is_wanted(&wait.await.unwrap()?).await);
                Ok(())
            },
        );
    }
}

#[test]
fn readers_and_the_holders_of_permits_are_told_of_a_waiter_that_does_not_fit() {
    cluster(3).clients(3).check(3, async |cluster| {
        let [one, two, three] = [101, 102, 103].map(|id| cluster.node(id));
        let readers = [one.request("x").shared().await?, two.request("x").shared().await?];
        let permits = one.semaphore("x", 3).acquire_async(2).await?;
        let _fitting = (three.request("x").shared().await?, three.semaphore("x", 3).acquire_async(1).await?);
        for guard in readers.iter().chain([&permits]) {
            assert!(!is_wanted(guard).await);
        }
        cluster.spawn_outside(cluster.node(1).lock_async("x"));
        cluster.spawn_outside(two.semaphore("x", 3).acquire_async(1));
        for guard in readers.iter().chain([&permits]) {
            assert!(is_wanted(guard).await);
        }
        Ok(())
    });
}

#[test]
fn a_vacancy_goes_to_the_highest_even_if_the_coordinator_dies_with_the_holder() {
    for algorithm in ["centralized", "ricart-agrawala"] {
        let simulation = cluster(3).configure(|node| node.mutex(algorithm.parse::<AnyAlgorithm>().unwrap()));
        simulation.check(10, async |cluster| {
            let [leader, second, third] = roles(&cluster).await;
            let post = |id, priority| cluster.node(id).election("post").priority(priority);
            let first = post(leader, 5).campaign_async("").await?;
            let mut queue = Vec::new();
            for (id, priority) in [(second, 0), (third, 1), (third, 5), (second, 9)] {
                assert!(!first.is_outranked());
                queue.push(cluster.spawn_outside(post(id, priority).campaign_async(&priority.to_string())));
                sleep(MOMENT).await;
            }
            timeout(MOMENT, first.outranked_async()).await?;
            assert!(first.is_outranked() && first.is_valid());

            let mut observer = cluster.node(third).election("post").observe()?;
            observer.changed_async().await?;
            cluster.crash(leader);
            for priority in ["9", "5", "1", "0"] {
                let term = timeout(3 * LEASE, queue.pop().unwrap()).await?.unwrap()?;
                sleep(MOMENT).await;
                assert_eq!(observer.changed_async().await?.unwrap().value(), priority);
                assert!(!term.is_outranked());
            }
            Ok(())
        });
    }
}

#[test]
fn a_candidate_that_dies_holds_up_a_lower_one_only_for_a_lease() {
    cluster(3).clients(2).check(3, async |cluster| {
        let first = cluster.node(1).election("post").campaign_async("").await?;
        cluster.spawn(101, async |node| node.election("post").priority(1).campaign_async("").await);
        first.outranked_async().await;
        cluster.crash(101);
        first.resign();
        let post = cluster.node(102).election("post");
        assert!(timeout(LEASE / 2, post.campaign_async("")).await.is_err());
        timeout(LEASE.mul_f32(0.75), post.campaign_async("")).await??.resign();
        Ok(())
    });
}
