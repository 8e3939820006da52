//! When only the leader dies, clients keep their locks, and waiters keep waiting.

use std::time::Duration;

use entente::NodeId;
use entente_sim::{Task, cluster, demand, now, rng, sleep, timeout};

use super::{AT_ONCE, Members, found, keep_a_lock, within};
use crate::plan::LEASE;

/// How long after the leader's death grants must have resumed.
const FAILOVER: Duration = Duration::from_millis(1500);

#[test]
fn clients_keep_their_locks_and_their_waits_when_the_leader_dies() {
    cluster(0).check(20, async |cluster| {
        let Members { leader, followers } = found(&cluster, &[], &[101, 102, 103, 104, 105]).await?;
        // The last client has no session until the leader has died.
        let (busy, mut queues) = ([101, 102, 103, 104].map(NodeId), Vec::new());
        for (holder, waiter) in busy.into_iter().zip([busy[1], busy[2], busy[0], followers[0]]) {
            keep_a_lock(&cluster, cluster.node(holder)).await?;
            let name = format!("the name of {holder}");
            let guard = cluster.node(holder).lock_async(&name).await?;
            queues.push((guard, cluster.spawn_outside(cluster.node(waiter).lock_async(&name))));
        }
        let leaders = cluster.node(leader).lock_async("the leader's name").await?;
        let mut wanted = vec![cluster.spawn_outside(cluster.node(104).lock_async(leaders.name()))];
        sleep(rng().span(AT_ONCE..=LEASE)).await;

        if rng().chance(0.5) {
            cluster.crash(leader)
        } else {
            cluster.kill(leader)
        }
        let (died, restarts) = (now(), rng().chance(0.3));
        let fresh =
            |id: NodeId| cluster.spawn_outside(cluster.node(id).lock_async(&format!("fresh at {id}")));
        wanted.extend(cluster.clients().into_iter().chain(followers).map(fresh));
        if restarts {
            sleep(rng().span(Duration::ZERO..=LEASE)).await;
            cluster.start(leader)?;
        }
        for request in wanted {
            let guard =
                within((died, FAILOVER), "a grant after the leader's death", granted(request)).await??;
            demand!(guard.token() > leaders.token(), "the token of {} is from before", guard.name());
        }

        sleep(2 * LEASE).await;
        for (old, mut waiting) in queues {
            let (name, token) = (old.name().to_owned(), old.token());
            demand!(old.is_valid(), "{name} was lost");
            demand!(
                timeout(AT_ONCE, &mut waiting).await.is_err(),
                "the wait for {name} ended while it was held"
            );
            old.release();
            let new = within((now(), AT_ONCE), &name, granted(waiting)).await??;
            demand!(new.token() > token, "the token of {name} fell from {token} to {}", new.token());
        }
        Ok(())
    });
}

async fn granted<T>(request: Task<T>) -> T {
    request.await.expect("it runs on no machine")
}
