//! Changing the settings, with one fault at a time.

use std::time::Duration;

use entente::deadlock::Victim;
use entente::election::{AnyElection, Ring};
use entente::mutex_algos::AnyAlgorithm;
use entente::mutex_algos::algorithms::{Lamport, RicartAgrawala};
use entente::{Builder, Declined, Error, Guard, Node, Operations, SettingsChange};
use entente_sim::{Cluster, Machine, Task, Violation, cluster, demand, now, sleep, timeout};

use super::{staffed, take_over, until};
use crate::plan::LEASE;

const LONG: Duration = LEASE.saturating_mul(8);

fn begin(cluster: &Cluster, node: &Node, change: SettingsChange) -> Task<Result<(), Error>> {
    let node = node.clone();
    cluster.spawn_outside(async move { node.change_settings_async(change).await })
}

fn lease(lease: Duration) -> SettingsChange {
    SettingsChange::new().lease(lease)
}

/// Cuts off the client that has `guard`, and restarts every voter. They must wait the guard out.
async fn restart_without_the_holder(cluster: &Cluster, guard: &Guard) -> Result<(), Violation> {
    cluster.partition([101]);
    (1..=3).for_each(|id| cluster.crash(id));
    (1..=3).try_for_each(|id| cluster.start(id).map(drop))?;
    take_over(&cluster.node(1), guard).await
}

#[test]
fn the_lease_goes_up_and_down_and_nobody_loses_a_lock_or_waits() {
    cluster(3).configure(Builder::replicated).clients(2).check(3, async |cluster| {
        let ((operator, _), mut guards) = (staffed(&cluster).await?, Vec::new());
        for id in [1, 2, 3, 101] {
            guards.push(cluster.node(id).lock_async(&id.to_string()).await?);
        }
        let failed = cluster.clone();
        cluster.spawn(102, async move |node| {
            for nth in 0_u32.. {
                let work = async {
                    node.lock_async(&format!("busy {nth}")).await?.release();
                    node.replica()?.transact_async(async |txn| txn.put_async("t", "k", "v").await).await?;
                    Ok::<_, Error>(())
                };
                if !matches!(timeout(LEASE / 5, work).await, Ok(Ok(()))) && nth > 0 {
                    failed.fail(Violation::new(format!("the work was held up\n{}", failed.status())));
                }
                sleep(LEASE / 20).await;
            }
        });
        for length in [LONG, LEASE / 5, 2 * LONG, LEASE] {
            operator.set_lease_async(length).await?;
            assert!(!operator.settings().changing);
            sleep(length / 2).await;
            assert!(cluster.ids().into_iter().all(|id| cluster.node(id).lease() == length));
            cluster.ids().into_iter().try_for_each(|id| cluster.node(id).readiness())?;
            assert!(
                guards.iter().all(|guard| (length / 2..length).contains(&guard.remaining())),
                "{length:?}"
            );
        }
        Ok(())
    });
}

#[test]
fn after_the_lease_is_lowered_a_crash_costs_only_the_new_one_in_the_store_too() {
    cluster(3).configure(|node| node.replicated().lease(LONG)).check(3, async |cluster| {
        let (operator, _) = staffed(&cluster).await?;
        operator.set_lease_async(LEASE / 4).await?;
        sleep(LEASE).await;
        let victim =
            cluster.node(1).status().replica.and_then(|it| it.leader).expect("the store has a leader");
        let (guard, survivor) = (cluster.node(victim).lock_async("x").await?, cluster.node(victim.0 % 3 + 1));
        let began = now();
        cluster.crash(victim);
        assert!(survivor.lock_async("x").await?.token() > guard.token());
        survivor.replica()?.transact_async(async |txn| txn.put_async("t", "k", "v").await).await?;
        demand!(now() - began < LEASE, "it took {:?}", now() - began);
        Ok(())
    });
}

#[test]
fn a_short_acknowledgement_takes_nothing_back_from_a_long_one() {
    cluster(3).configure(|node| node.lease(LONG)).check(3, async |cluster| {
        let (operator, [leader, holder, _]) = staffed(&cluster).await?;
        let guard = cluster.node(holder).lock_async("x").await?;
        begin(&cluster, &operator, lease(LEASE));
        until(|| cluster.node(holder).lease() == LEASE).await;
        sleep(LEASE / 2).await;
        cluster.partition([holder]);
        take_over(&cluster.node(leader), &guard).await
    });
}

#[test]
fn voters_that_restart_while_the_lease_is_lowered_wait_out_the_old_one() {
    cluster(3).clients(1).configure(|node| node.lease(LONG)).check(3, async |cluster| {
        let (operator, _) = staffed(&cluster).await?;
        let guard = cluster.node(101).lock_async("x").await?;
        begin(&cluster, &operator, lease(LEASE));
        sleep(LEASE).await;
        restart_without_the_holder(&cluster, &guard).await
    });
}

#[test]
fn voters_that_restart_wait_out_the_clusters_lease_and_not_their_own() {
    cluster(3).clients(1).check(3, async |cluster| {
        let (operator, _) = staffed(&cluster).await?;
        operator.set_lease_async(LONG).await?;
        let guard = cluster.node(101).lock_async("x").await?;
        restart_without_the_holder(&cluster, &guard).await?;
        let status = cluster.node(2).status();
        assert!(
            status.summary.ends_with("the cluster's lease is `8s`, in place of this node's `1s`"),
            "{status}"
        );
        Ok(())
    });
}

/// The voters give the longer lease once they hear that its view is installed, which their disks don't show yet.
#[test]
fn a_longer_lease_is_stored_before_anyone_is_given_one() {
    cluster(3).clients(1).check(6, async |cluster| {
        let (operator, _) = staffed(&cluster).await?;
        let guard = cluster.node(101).lock_async("x").await?;
        (1..=3).for_each(|id| cluster.slow_disk(id, LEASE / 3..=LEASE / 3));
        begin(&cluster, &operator, lease(LONG));
        until(|| guard.remaining() > 2 * LEASE).await;
        restart_without_the_holder(&cluster, &guard).await
    });
}

/// Only the leader hears that the view with the longer lease is installed. It goes on giving that to a client while the
/// others go back to the shorter, and then it is wiped. Nobody is left who knows to wait for the longer.
#[test]
fn a_long_acknowledgement_of_one_voter_and_short_ones_of_another_make_no_lease() {
    cluster(3).clients(1).check(6, async |cluster| {
        let (operator, [first, second, third]) = staffed(&cluster).await?;
        let guard = cluster.node(101).lock_async("x").await?;
        cluster.slow_disk(first, LEASE / 5..=LEASE / 5);
        begin(&cluster, &operator, lease(LONG));
        sleep(LEASE / 10).await;
        [second, third]
            .into_iter()
            .for_each(|other| _ = (cluster.cut(first, other), cluster.cut(other, first)));
        sleep(2 * LEASE).await;
        until(|| !cluster.node(second).settings().changing).await;
        assert_eq!([first, second, third].map(|id| cluster.node(id).lease()), [LONG, LEASE, LEASE]);
        demand!(guard.is_valid(), "{}", cluster.status());

        cluster.wipe(first);
        cluster.heal();
        cluster.mend_disk(first);
        cluster.cut(101, first);
        let wiped = cluster.start(first)?;
        until(|| wiped.is_ready()).await;
        cluster.partition([101, second]);
        take_over(&wiped, &guard).await
    });
}

#[test]
fn holders_keep_their_locks_from_each_algorithm_to_the_next() {
    cluster(3).check(2, async |cluster| {
        let (operator, _) = staffed(&cluster).await?;
        let mut guard = cluster.node(1).lock_async("x").await?;
        for (nth, name) in (0..).zip(AnyAlgorithm::NAMES.iter().rev()) {
            let next = cluster.spawn(nth % 3 + 1, async |node| node.lock_async("x").await);
            operator
                .change_settings_async(SettingsChange::new().mutex(name.parse::<AnyAlgorithm>().unwrap()))
                .await?;
            assert!(guard.is_valid() && cluster.node(2).try_lock_async("x").await.is_err(), "{name}");
            let shares = cluster.node(3).request("y").shared().await.is_ok();
            demand!(shares == (*name == "centralized"), "{name} isn't in use");
            let token = guard.token();
            drop(guard);
            guard = next.await.expect("it runs")?;
            assert!(guard.token() > token);
        }
        Ok(())
    });
}

#[test]
fn a_peer_algorithm_is_refused_while_it_would_cost_a_guard() {
    cluster(3).clients(1).check(2, async |cluster| {
        let ((operator, _), client) = (staffed(&cluster).await?, cluster.node(101));
        let change = async |algorithm: AnyAlgorithm| {
            operator.change_settings_async(SettingsChange::new().mutex(algorithm)).await
        };
        let permit = cluster.node(2).semaphore("pool", 3).request(1).await?;
        let refusal = change(Lamport::new().into()).await;
        assert!(
            matches!(&refusal, Err(Error::Change(Declined::Shared(name))) if name == "pool"),
            "{refusal:?}"
        );
        drop(permit);
        let guard = client.lock_async("x").await?;
        let refusal = change(Lamport::new().into()).await;
        assert!(
            matches!(refusal, Err(Error::Change(Declined::Sessions(1)))) && guard.is_valid(),
            "{refusal:?}"
        );
        drop(guard);

        sleep(12 * LEASE).await;
        change(Lamport::new().into()).await?;
        assert!(matches!(client.lock_async("x").await, Err(Error::Unsupported { .. })));
        change(AnyAlgorithm::default()).await?;
        sleep(LEASE / 10).await;
        Ok(client.lock_async("x").await.map(drop)?)
    });
}

/// One member's answer to the pre-vote is slow, so guards are granted after the leader has found none in the way.
#[test]
fn a_session_or_a_shared_hold_that_slips_into_a_change_of_algorithm_ends_before_the_next_grant() {
    for is_shared in [false, true] {
        cluster(3).clients(1).check(3, async move |cluster| {
            let (operator, [leader, second, slow]) = staffed(&cluster).await?;
            let (holder, other) = (cluster.node(if is_shared { second } else { 101 }), cluster.node(leader));
            let changing = begin(&cluster, &operator, SettingsChange::new().mutex(Lamport::new()));
            cluster.hold(slow, leader);
            sleep(LEASE / 10).await;
            let request = holder.request("x");
            let guard = if is_shared { request.shared() } else { request }.await?;
            let beside = if is_shared { Some(other.request("x").shared().await?) } else { None };
            cluster.heal();
            changing.await.expect("it runs")?;
            demand!(
                !guard.is_valid() && beside.is_none_or(|it| !it.is_valid()),
                "a guard has outlived its algorithm"
            );
            take_over(&other, &guard).await
        });
    }
}

#[test]
fn a_cached_lock_is_given_up_whether_the_cache_is_turned_off_or_on() {
    for caches in [false, true] {
        cluster(3).clients(1).configure(move |it| it.lock_cache(8 * usize::from(!caches))).check(
            3,
            async move |cluster| {
                let (operator, [leader, follower, _]) = staffed(&cluster).await?;
                let take_in_turn = async || {
                    for id in [101, follower, leader, 101, follower] {
                        timeout(LEASE, cluster.node(id).lock_async("x"))
                            .await
                            .map_err(|_| Violation::new("it is stuck"))??
                            .release();
                    }
                    Ok::<_, Violation>(())
                };
                take_in_turn().await?;
                operator.change_settings_async(SettingsChange::new().lock_cache(caches)).await?;
                take_in_turn().await?;
                // Only a cached lock is granted with no message.
                let began = now();
                cluster.node(follower).lock_async("x").await?.release();
                demand!((now() == began) == caches, "the cache isn't as it was set");
                Ok(())
            },
        );
    }
}

#[test]
fn a_node_that_starts_with_other_settings_takes_the_clusters_and_says_so() {
    cluster(3).check(4, async |cluster| {
        let (operator, [leader, second, third]) = staffed(&cluster).await?;
        cluster.crash(third);
        let change = lease(2 * LEASE).election(Ring::new()).deadlock_victim(Victim::LeastWork);
        while operator.change_settings_async(change.clone()).await.is_err() {}
        cluster.add(7, Machine::joiner().configure(|node| node.lease(LEASE / 20).mutex(Lamport::new())));
        for node in [cluster.start(third)?, cluster.start(7)?] {
            until(|| node.is_ready()).await;
            assert_eq!(node.settings(), operator.settings());
            assert!(
                node.status()
                    .summary
                    .contains("election algorithm is `ring`, in place of this node's `bully`")
            );
            node.request("x").shared().await?.release();
        }
        // The two that are left must hold the same kind of election.
        cluster.crash(leader);
        Ok(cluster.node(second).lock_async("y").await.map(drop)?)
    });
}

#[test]
fn founders_that_were_set_up_differently_all_take_the_longest_lease() {
    let differently = |node: Builder| {
        let (id, election) =
            (node.id().0 as usize, |id: usize| AnyElection::NAMES[id - 1].parse::<AnyElection>());
        node.lease([LEASE / 50, LONG, LEASE][id - 1]).election(election(id).unwrap())
    };
    cluster(3).configure(differently).check(4, async |cluster| {
        cluster.ready().await;
        let all = [1, 2, 3].map(|id| cluster.node(id).settings());
        assert!(all.iter().all(|it| (it.lease, &*it.election) == (LONG, "ring")), "{all:?}");
        Ok(())
    });
}

#[test]
fn what_a_member_was_not_set_up_with_is_refused_and_a_node_that_lacks_it_stops() {
    let own = |node: Builder| node.deadlock_victim(Victim::LowestCost(|_| 0));
    cluster(3).configure(move |node| if node.id().0 < 7 { own(node) } else { node }).check(
        2,
        async |cluster| {
            let (operator, _) = staffed(&cluster).await?;
            let stopped = cluster.join(7)?.stopped().await.to_string();
            assert!(
                stopped.ends_with("it wasn't set up with a deadlock victim that is `custom`"),
                "{stopped}"
            );

            let with_options = SettingsChange::new().mutex(RicartAgrawala::new().keep_permissions());
            let refusal = operator.change_settings_async(with_options).await.unwrap_err().to_string();
            assert!(refusal.contains("wasn't set up with the algorithm `ricart-agrawala with"), "{refusal}");
            let refusal = operator.set_lease_async(Duration::from_millis(5)).await.unwrap_err().to_string();
            assert!(refusal.contains("from 20 ms to an hour"), "{refusal}");

            operator.change_settings_async(SettingsChange::new().deadlock_victim(Victim::Youngest)).await?;
            cluster.bounce(7)?.lock_async("x").await?.release();
            Ok(())
        },
    );
}
