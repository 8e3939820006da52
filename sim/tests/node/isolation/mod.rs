//! What one node's failure costs the others, in simulated time and on a calm network.

mod bystanders;
mod failover;

use std::time::Duration;

use entente::election::AnyElection;
use entente::{Guard, Node, NodeId};
use entente_sim::{Cluster, Machine, Violation, now, rng, sleep, timeout};

use crate::plan::LEASE;

/// Five message delays at their longest. A grant takes two, and the tasks at either end may wait for a processor.
const AT_ONCE: Duration = Duration::from_millis(10);

/// The members of a cluster that has settled.
struct Members {
    leader: NodeId,
    /// The other voters, in a random order.
    followers: Vec<NodeId>,
}

/// Starts three or five voters with any election algorithm, and these joiners and clients.
async fn found(cluster: &Cluster, joiners: &[u64], clients: &[u64]) -> Result<Members, Violation> {
    let (size, election) = (rng().pick(&[3, 5]), rng().pick(AnyElection::NAMES));
    let set_up =
        |machine: Machine| machine.configure(|it| it.election(election.parse::<AnyElection>().unwrap()));
    (1..=size).for_each(|id| cluster.add(id, set_up(Machine::founder(1..=size))));
    for &id in joiners {
        cluster.add(
            id,
            set_up(if rng().chance(0.5) { Machine::joiner() } else { Machine::joiner().diskless() }),
        );
    }
    clients.iter().for_each(|id| cluster.add(*id, Machine::client()));
    cluster.ids().into_iter().try_for_each(|id| cluster.start(id).map(drop))?;
    cluster.ready().await;
    sleep(rng().span(LEASE..=2 * LEASE)).await;
    let leader = cluster.node(1).status().leader.expect("it is ready");
    let mut followers: Vec<_> = (1..=size).map(NodeId).filter(|id| *id != leader).collect();
    rng().shuffle(&mut followers);
    Ok(Members { leader, followers })
}

/// Awaits something that may take until `limit` after the true time `since`.
async fn within<T>(
    (since, limit): (Duration, Duration),
    what: &str,
    future: impl Future<Output = T>,
) -> Result<T, Violation> {
    let result = timeout(10 * LEASE, future).await;
    let taken = now() - since;
    let late = || Violation::new(format!("{what} took {taken:?} or more, and the limit is {limit:?}"));
    result.ok().filter(|_| taken <= limit).ok_or_else(late)
}

/// Takes a lock of the node's own, and fails the run if it is ever lost.
async fn keep_a_lock(cluster: &Cluster, node: Node) -> Result<(), Violation> {
    let guard: Guard = node.lock_async(&format!("kept by {}", node.id())).await?;
    let failed = cluster.clone();
    cluster.spawn_outside(async move {
        guard.lost().await;
        failed.fail(Violation::new(format!("node {} lost its lock\n{}", node.id(), failed.status())));
    });
    Ok(())
}
