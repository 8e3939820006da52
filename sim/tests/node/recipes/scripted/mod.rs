//! What each recipe promises about one fault, on a calm network.

mod elections;
mod expiry;
mod fences;
mod groups;
mod mirrors;
mod periodic;
mod shards;

use entente::{Builder, NodeId};
use entente_sim::{Cluster, Simulation, sleep};

use crate::plan::LEASE;

/// Three voters with the replicated store, and these many clients from 101 on.
fn replicated(clients: u64) -> Simulation {
    entente_sim::cluster(3).configure(Builder::replicated).clients(clients)
}

/// Waits until the cluster has settled, and gives its leader and the two other voters.
async fn roles(cluster: &Cluster) -> [NodeId; 3] {
    cluster.ready().await;
    sleep(LEASE).await;
    let leader = cluster.node(1).leader().expect("it is ready").0;
    [leader, leader % 3 + 1, (leader + 1) % 3 + 1].map(NodeId)
}
