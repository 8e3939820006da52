//! What a client makes of the first members that it meets.

use entente_sim::{Machine, cluster, demand, sleep};

use crate::plan::LEASE;

#[test]
fn a_client_that_first_meets_a_leftover_of_an_earlier_cluster_keeps_the_ids_which_that_had_removed() {
    cluster(3).check(1, async |cluster| {
        cluster.ready().await;
        cluster.node(2).remove_node_async(1).await?;
        sleep(LEASE).await;
        [1, 3].into_iter().for_each(|id| cluster.wipe(id));
        cluster.bounce(2)?;
        cluster.add(101, Machine::client().through([1, 2]));
        let client = cluster.start(101)?;
        sleep(LEASE).await;

        // The new cluster has only that id, so nobody else can tell the client where it is.
        (1..=3).for_each(|id| drop(cluster.remove(id)));
        cluster.add(1, Machine::founder([1]));
        cluster.start(1)?;
        sleep(5 * LEASE).await;
        demand!(client.is_ready() && client.status().missing.is_empty(), "{}", client.status());
        Ok(())
    });
}
