//! While the leader and a majority live, no trouble of another node delays a name that it doesn't hold.

use std::time::Duration;

use entente::{Node, NodeId};
use entente_sim::{Cluster, Violation, cluster, demand, now, rng, sleep};

use super::{AT_ONCE, Members, found, keep_a_lock, within};
use crate::plan::LEASE;

/// How long the names of a node that has crashed may stay its own.
const EXPIRY: Duration = Duration::from_millis(1200);

#[test]
fn a_failure_costs_only_the_locks_of_the_node_that_fails() {
    cluster(0).check(6, async |cluster| {
        let Members { leader, mut followers } =
            found(&cluster, &[10, 11, 12, 13], &[101, 102, 103, 104, 105]).await?;
        let minority = followers.split_off(followers.len() / 2);
        let unhurt = [followers, [leader.0, 10, 101, 102].map(NodeId).to_vec()].concat();
        for &id in &unhurt {
            keep_a_lock(&cluster, cluster.node(id)).await?;
            let failed = cluster.clone();
            cluster.spawn(id, async move |node| failed.fail(take_fresh_names(&node).await.unwrap_err()));
        }
        let victims = [minority, [11, 12, 103, 104].map(NodeId).to_vec()].concat();
        let (busy, named) = (victims.clone(), cluster.clone());
        cluster.serve(async move |node| {
            if named.machine_of(node.id()).is_some_and(|id| busy.contains(&id)) {
                contend(&node).await;
            }
        });

        let end = now() + 8 * LEASE;
        let trouble = |&id: &NodeId| cluster.spawn_outside(trouble(cluster.clone(), id, leader, end));
        let troubles: Vec<_> = victims.iter().map(trouble).collect();
        // A member that has failed may be kept out by the others' trouble, so this one fails only once.
        let mut member = Some(NodeId(13));
        while now() < end {
            let id = member.take_if(|_| rng().chance(0.3)).unwrap_or(NodeId(105));
            pass_on(&cluster, id, rng().pick(&unhurt)).await?;
        }
        for trouble in troubles {
            trouble.await.expect("it runs on no machine")?;
        }
        for id in [victims[0], NodeId(11)] {
            within((now(), 11 * LEASE), "taking every member back", cluster.ready()).await?;
            pass_on(&cluster, id, rng().pick(&unhurt)).await?;
        }
        Ok(())
    });
}

/// Takes names that nobody has used, until one is late.
async fn take_fresh_names(node: &Node) -> Result<(), Violation> {
    let mut rng = rng();
    loop {
        let name = format!("the fresh name of node {} at {:?}", node.id(), now());
        within((now(), AT_ONCE), &name, node.lock_async(&name)).await??.release();
        sleep(rng.span(LEASE / 1000..=LEASE / 10)).await;
    }
}

/// Keeps a victim holding and waiting, so that its failures leave names to be freed.
async fn contend(node: &Node) {
    while let Ok(_guard) = node.lock_async(rng().pick(&["left", "right"])).await {
        sleep(LEASE / 5).await;
    }
}

/// Strikes one machine with one fault after another until `end`.
async fn trouble(cluster: Cluster, id: NodeId, leader: NodeId, end: Duration) -> Result<(), Violation> {
    let mut rng = rng();
    let mut a_while = async || {
        let longest = rng.pick(&[LEASE / 50, LEASE, 3 * LEASE]);
        sleep(rng.span(longest / 4..=longest)).await;
    };
    while now() < end {
        a_while().await;
        // If the link between two members fails, either may have to leave the view. So only the leader's fails alone.
        let others = cluster.ids().into_iter().filter(|other| *other != id);
        let links: Vec<_> = match entente_sim::rng().number(0..=4) {
            0 => vec![(id, leader)],
            1 => vec![(leader, id)],
            2 => vec![(id, leader), (leader, id)],
            _ => others.flat_map(|other| [(id, other), (other, id)]).collect(),
        };
        match entente_sim::rng().number(0..=7) {
            0 => cluster.crash(id),
            1 => drop(cluster.shutdown(id).await),
            2 => {
                for _ in 0..4 {
                    cluster.bounce(id)?;
                    a_while().await;
                }
            }
            3 => cluster.pause(id),
            4 => links.iter().for_each(|(from, to)| cluster.cut(*from, *to)),
            5 => links.iter().for_each(|(from, to)| cluster.hold(*from, *to)),
            6 => cluster.slow_disk(id, LEASE / 10..=LEASE * 5 / 2),
            _ => cluster.hang_disk(id),
        }
        a_while().await;
        links.iter().for_each(|(from, to)| cluster.release(*from, *to));
        cluster.resume(id);
        cluster.mend_disk(id);
        cluster.start(id)?;
    }
    Ok(())
}

/// Ends a node that holds a name, times how that passes to `heir`, and starts the node again.
async fn pass_on(cluster: &Cluster, id: NodeId, heir: NodeId) -> Result<(), Violation> {
    let (node, name) = (cluster.node(id), format!("the name that {id} held from {:?}", now()));
    // These come from the cache, so the leader sees none of their tokens.
    for _ in 0..2000 {
        node.lock_async(&name).await?.release();
    }
    let old = node.lock_async(&name).await?;
    let waiting = cluster.spawn_outside(cluster.node(heir).lock_async(&name));
    sleep(rng().span(AT_ONCE..=LEASE / 2)).await;
    demand!(old.is_valid(), "node {id} lost {name} before it had any trouble");

    let (soonest, limit) = if rng().chance(0.3) {
        cluster.shutdown(id);
        (Duration::ZERO, AT_ONCE)
    } else {
        // Its clock may be 1% fast.
        let valid_for = old.remaining().mul_f64(0.99);
        cluster.crash(id);
        (valid_for, EXPIRY)
    };
    let ended = now();
    let new = within((ended, limit), &name, waiting).await?.expect("it runs on no machine")?;
    demand!(now() >= ended + soonest && !old.is_valid(), "{name} passed on while its guard was still valid");
    demand!(new.token() > old.token(), "the token of {name} fell from {} to {}", old.token(), new.token());
    cluster.start(id)?;
    Ok(())
}
