//! A client at the limits of its session is refused, and never loses what it has.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use entente::mutex_algos::locks::MAX_CLIENT_BYTES;
use entente::{Error, Node};
use entente_sim::{Cluster, cluster, demand, sleep, timeout};

use crate::clients::IDLE_SPELL;
use crate::plan::LEASE;

fn poll_once<T>(future: impl Future<Output = T>) -> Poll<T> {
    pin!(future).poll(&mut Context::from_waker(Waker::noop()))
}

/// The first client, once the cluster is working.
async fn client(cluster: &Cluster) -> Node {
    cluster.ready().await;
    cluster.node(cluster.clients()[0])
}

#[test]
fn waits_that_are_cancelled_faster_than_the_leader_answers_are_refused() {
    cluster(1).clients(1).check(1, async |cluster| {
        let client = client(&cluster).await;
        let guard = client.lock_async("kept").await?;
        let is_refused = |number: &usize| {
            matches!(
                poll_once(client.lock_async(&format!("{number:1024}"))),
                Poll::Ready(Err(Error::SessionFull { .. }))
            )
        };
        let refused = (0..3 * MAX_CLIENT_BYTES / 1024).filter(is_refused).count();
        sleep(3 * LEASE).await;
        demand!(refused > 0 && guard.is_valid(), "{refused} were refused, and the guard is {guard:?}");
        client.lock_async(&"x".repeat(1024)).await?.release();
        Ok(())
    });
}

#[test]
fn the_values_of_cached_elections_do_not_count_against_a_client() {
    cluster(1).clients(1).configure_clients(|it| it.lock_cache(4096)).check(1, async |cluster| {
        let (client, value, mut terms) = (client(&cluster).await, "v".repeat(4096), Vec::new());
        for post in 0..4096 {
            client.election(&format!("{post:100}")).campaign_async(&value).await?.resign();
        }
        for post in 0..4080 {
            terms.push(client.election(&post.to_string()).campaign_async(&value).await?);
        }
        sleep(3 * LEASE).await;
        demand!(terms.iter().all(|term| term.is_valid()), "the session has ended");
        Ok(())
    });
}

#[test]
fn a_client_with_many_observers_of_a_long_value_is_served_after_a_failover() {
    cluster(3).clients(1).check(1, async |cluster| {
        let client = client(&cluster).await;
        let _term = client.election("post").campaign_async(&"v".repeat(4096)).await?;
        let mut observers = Vec::new();
        for _ in 0..20 {
            observers.extend((0..1000).map(|_| client.election("post").observe().unwrap()));
            sleep(LEASE / 10).await;
        }
        let mut last = client.election("the last in order").observe()?;
        cluster.crash(client.leader().unwrap());
        let term = timeout(5 * LEASE, client.election("the last in order").campaign_async("")).await??;
        let seen = timeout(5 * LEASE, last.changed_async()).await??;
        demand!(seen.is_some_and(|it| it.token() == term.token()), "the observer missed the term");
        Ok(())
    });
}

#[test]
fn an_observer_that_was_refused_keeps_no_session_open_and_no_old_news() {
    cluster(1).configure(|it| it.max_clients(1)).clients(2).check(1, async |cluster| {
        let (first, second) = (client(&cluster).await, cluster.node(cluster.clients()[1]));
        let _guard = first.lock_async("x").await?;
        let mut refused = second.election("post").observe()?;
        demand!(matches!(refused.changed_async().await, Err(Error::TooManyClients)), "it was let in");
        cluster.shutdown(cluster.clients()[0]).await;
        sleep(IDLE_SPELL).await;
        demand!(cluster.node(1).status().sessions == 0, "{}", cluster.status());

        let term = cluster.node(1).election("post").campaign_async("").await?;
        demand!(second.election("post").leader_async().await?.is_some(), "the post is held");
        demand!(matches!(second.election("post").leader(), Err(Error::Invalid(_))), "it can't have asked");
        term.resign();
        sleep(LEASE).await;
        let seen = timeout(LEASE, second.election("post").observe()?.changed_async()).await;
        demand!(!matches!(seen, Ok(Ok(Some(_)))), "a new observer sees {seen:?}");
        Ok(())
    });
}

#[test]
fn a_leader_whose_session_was_full_when_it_first_asked_learns_that_it_is_outranked() {
    cluster(1).clients(1).check(1, async |cluster| {
        let client = client(&cluster).await;
        let (asking, waiting) =
            (client.election("a").campaign_async("").await?, client.election("b").campaign_async("").await?);
        let mut observers = Vec::new();
        for (name, count) in [("n".repeat(1024), MAX_CLIENT_BYTES / 1024), ("n".into(), 1024)] {
            observers.extend((0..count).map(|_| client.election(&name).observe().unwrap()));
        }
        let mut outranked = pin!(waiting.outranked_async());
        let _rivals = ["a", "b"]
            .map(|name| cluster.spawn_outside(cluster.node(1).election(name).priority(1).campaign_async("")));
        demand!(!asking.is_outranked() && timeout(LEASE, &mut outranked).await.is_err(), "there was room");
        demand!(!asking.is_outranked(), "there was room");

        drop(observers);
        _ = asking.is_outranked();
        timeout(2 * LEASE, outranked).await?;
        sleep(LEASE).await;
        demand!(asking.is_outranked() && waiting.is_valid(), "it never learned");
        Ok(())
    });
}
