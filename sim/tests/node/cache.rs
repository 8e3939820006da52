//! Which names a node keeps, and that a lock which is lent to its callers behaves like any other.

use entente::mutex_algos::AnyAlgorithm;
use entente::{Error, FencingToken, Node};
use entente_sim::{Cluster, Violation, cluster, demand, now, sleep, timeout};

use crate::operating::{staffed, take_over};
use crate::plan::LEASE;

const CLIENT: u64 = 101;

/// Uses a name often enough for it to be lent, and gives the last token.
async fn warm_up(node: &Node, name: &str) -> Result<FencingToken, Error> {
    for _ in 0..3 {
        node.lock_async(name).await?.release();
    }
    Ok(node.lock_async(name).await?.token())
}

/// Takes a lock and releases it, and says whether that needed no message.
async fn is_cached(node: &Node, name: &str) -> Result<bool, Error> {
    let began = now();
    node.lock_async(name).await?.release();
    Ok(now() == began)
}

/// Runs a test with a node that is not the leader and another, under each algorithm and then from a client.
fn for_each_kind(test: impl AsyncFn(&Cluster, u64, Node) -> Result<(), Violation> + Copy + 'static) {
    for (name, is_client) in
        AnyAlgorithm::NAMES.iter().map(|name| (*name, false)).chain([("centralized", true)])
    {
        let algorithm: AnyAlgorithm = name.parse().unwrap();
        let nodes = cluster(3).clients(is_client.into()).configure(move |node| node.mutex(algorithm.clone()));
        nodes.check(2, async move |cluster| {
            let (_, [_, holder, other]) = staffed(&cluster).await?;
            test(&cluster, if is_client { CLIENT } else { holder }, cluster.node(other)).await
        });
    }
}

#[test]
fn a_name_is_cached_from_its_second_use() {
    cluster(3).clients(1).check(2, async |cluster| {
        let (_, [_, follower, _]) = staffed(&cluster).await?;
        for node in [follower, CLIENT].map(|id| cluster.node(id)) {
            let (name, mut uses) = (node.id().to_string(), Vec::new());
            for _ in 0..4 {
                uses.push(is_cached(&node, &name).await?);
            }
            demand!(uses == [false, false, true, true], "{uses:?}");
        }
        Ok(())
    });
}

#[test]
fn a_release_that_waits_for_the_next_packet_holds_nobody_up() {
    for_each_kind(async |cluster, holder, other| {
        let holder = cluster.node(holder);
        holder.lock_async("tried").await?.release();
        other.try_lock_async("tried").await?.release();
        holder.lock_async("awaited").await?.release();
        let began = now();
        other.lock_async("awaited").await?.release();
        demand!(now() - began < LEASE / 60, "it took {:?}", now() - began);
        Ok(())
    });
}

#[test]
fn a_name_that_another_node_has_just_wanted_is_not_cached() {
    cluster(3).check(2, async |cluster| {
        let (_, [leader, follower, _]) = staffed(&cluster).await?;
        let node = cluster.node(follower);
        warm_up(&node, "x").await?;
        let held = node.lock_async("x").await?;
        let rival = cluster.spawn(leader, async |node| node.lock_async("x").await.map(drop));
        held.wanted().await;
        drop(held);
        node.lock_async("x").await?.release();
        demand!(!is_cached(&node, "x").await?, "it was kept while contended");
        rival.await.expect("it runs")?;
        sleep(LEASE / 10).await;
        node.lock_async("x").await?.release();
        demand!(is_cached(&node, "x").await?, "it is never kept again");
        Ok(())
    });
}

#[test]
fn a_lent_lock_passes_to_another_node_with_a_higher_token_once_it_is_free() {
    for_each_kind(async |cluster, holder, other| {
        let holder = cluster.node(holder);
        let mut last = warm_up(&holder, "x").await?;
        for _ in 0..1000 {
            let token = holder.lock_async("x").await?.token();
            demand!(token > std::mem::replace(&mut last, token), "a token was used twice");
        }
        let token = other.try_lock_async("x").await?.token();
        demand!(token > last, "{token} came after {last}");

        sleep(LEASE).await;
        warm_up(&holder, "x").await?;
        let held = holder.lock_async("x").await?;
        for node in [&holder, &other] {
            demand!(matches!(node.try_lock_async("x").await, Err(Error::Busy { .. })), "it has two holders");
        }
        let (token, mut next) = (held.token(), other.lock_async("x"));
        demand!(timeout(LEASE, &mut next).await.is_err(), "it has two holders");
        drop(held);
        demand!(next.await?.token() > token, "the token did not rise");
        Ok(())
    });
}

#[test]
fn a_caller_that_waits_for_a_lent_lock_is_not_overtaken() {
    for_each_kind(async |cluster, holder, _| {
        let holder = cluster.node(holder);
        warm_up(&holder, "x").await?;
        let (held, mut first) = (holder.lock_async("x").await?, holder.lock_async("x"));
        demand!(timeout(LEASE / 1000, &mut first).await.is_err(), "it has two holders");
        drop(held);
        demand!(holder.try_lock_async("x").await.is_err(), "a newcomer went first");
        Ok(first.await.map(drop)?)
    });
}

#[test]
fn a_lent_lock_is_not_granted_after_a_pause_that_outlasts_the_lease() {
    for_each_kind(async |cluster, holder, other| {
        let node = cluster.node(holder);
        let last = warm_up(&node, "x").await?;
        cluster.pause(holder);
        let fresh = other.lock_async("x").await?;
        demand!(fresh.token() > last, "the token did not rise");
        // This runs before any of the node's timers, as a thread may that wakes first.
        let stale = timeout(LEASE, node.lock_async("x")).await;
        demand!(!matches!(stale, Ok(Ok(_))), "it was granted to {stale:?}");
        Ok(())
    });
}

#[test]
fn a_node_that_dies_with_a_lent_lock_is_followed_by_higher_tokens_however_many_it_made() {
    cluster(3).clients(1).check(1, async |cluster| {
        let (_, [_, follower, other]) = staffed(&cluster).await?;
        for holder in [CLIENT, follower] {
            let node = cluster.node(holder);
            for _ in 0..200_000 {
                node.lock_async("x").await?.release();
            }
            let stale = node.lock_async("x").await?;
            cluster.partition([holder]);
            take_over(&cluster.node(other), &stale).await?;
        }
        Ok(())
    });
}

#[test]
fn a_lent_lock_shows_as_it_is_and_can_be_revoked() {
    for_each_kind(async |cluster, holder, other| {
        let holder = cluster.node(holder);
        warm_up(&holder, "x").await?;
        demand!(holder.status().holders.is_empty(), "{}", holder.status());
        warm_up(&holder, "x").await?;
        demand!(other.lock_state_async("x").await?.is_free(), "a free lock has a holder");

        warm_up(&holder, "x").await?;
        let held = holder.lock_async("x").await?;
        let state = other.revoke_token_async("x", held.token()).await?;
        demand!(state.holders.iter().map(|it| it.token).eq([Some(held.token())]), "{state:?}");
        take_over(&other, &held).await
    });
}

/// The guards of one loan share a ticket.
#[test]
fn a_guard_that_has_ended_cannot_release_the_next() {
    for_each_kind(async |cluster, holder, other| {
        let holder = cluster.node(holder);
        warm_up(&holder, "x").await?;
        let ended = holder.lock_async("x").await?;
        ended.end();
        let next = holder.lock_async("x").await?;
        drop(ended);
        for node in [&holder, &other] {
            demand!(node.try_lock_async("x").await.is_err() && next.is_valid(), "it has two holders");
        }
        Ok(())
    });
}

#[test]
fn a_client_with_only_lent_locks_gives_up_its_session_even_if_its_status_is_read() {
    for is_watched in [false, true] {
        cluster(3).clients(1).check(1, async move |cluster| {
            let ((_, [leader, ..]), client) = (staffed(&cluster).await?, cluster.node(CLIENT));
            warm_up(&client, "x").await?;
            assert_eq!(cluster.node(leader).status().sessions, 1);
            for _ in 0..30 {
                sleep(LEASE).await;
                assert!(!is_watched || client.status().holders.is_empty());
            }
            let sessions = cluster.node(leader).status().sessions;
            demand!(sessions == 0, "there are {sessions} sessions");
            Ok(())
        });
    }
}
