//! Order among a few nodes and one name, with every idle token and request forgotten at once.

use std::time::Duration;

use entente_core::NodeId;
use entente_mutex_algos::locks::Config;
use entente_mutex_algos::{Algorithm, AnyAlgorithm};
use entente_sim::{Weather, demand, seeds};

use super::bare::{Bare, T};
use super::{all, name};

/// Nodes that have each just had a turn, so that their forgetting is still under way.
fn after_a_rush(algorithm: &AnyAlgorithm, seed: u64) -> (Bare, Vec<NodeId>) {
    let mut cluster = Bare::seeded(algorithm, Config::default().cache(0).linger(0), 4 + seed % 3, seed);
    let (mut nodes, lock) = (cluster.sim.ids(), name("lock"));
    nodes.iter().for_each(|node| _ = cluster.visit(*node, &lock));
    let mut weather = Weather::calm();
    weather.delay = Duration::ZERO..=T;
    cluster.sim.set_weather(weather);
    nodes.iter().for_each(|node| cluster.ask(*node, &lock));
    for _ in &nodes {
        let grant = cluster.next_grant();
        cluster.release(grant, &lock);
    }
    cluster.sim.rng().shuffle(&mut nodes);
    (cluster, nodes)
}

/// Queues `waiters` one after the other behind `holder`, and says in which order they enter.
fn served(cluster: &mut Bare, holder: NodeId, waiters: &[NodeId]) -> Vec<NodeId> {
    let lock = name("lock");
    cluster.ask(holder, &lock);
    let mut grant = cluster.next_grant();
    for waiter in waiters {
        cluster.sim.run_for(1000 * T);
        cluster.ask(*waiter, &lock);
    }
    cluster.sim.run_for(1000 * T);
    let next = |_| {
        cluster.release(grant, &lock);
        grant = cluster.next_grant();
        grant.0
    };
    waiters.iter().map(next).collect()
}

/// A home's request on behalf of others, or a request that was served and forgotten, is no place in line.
#[test]
fn forgetting_lets_nobody_jump_the_queue() {
    for algorithm in ["naimi-trehel", "suzuki-kasami"] {
        seeds(150, |seed| {
            let (mut cluster, nodes) = after_a_rush(&algorithm.parse().unwrap(), seed);
            let order = served(&mut cluster, nodes[0], &nodes[1..]);
            demand!(order == nodes[1..], "{algorithm} served {order:?}, not {:?}", &nodes[1..]);
            Ok(())
        });
    }
}

#[test]
fn a_holder_whose_clock_is_behind_does_not_overtake_a_waiter() {
    for algorithm in all() {
        // On a grid of nine, neither of these two votes for the other.
        let (holder, waiter) = (NodeId(1), NodeId(5));
        let (mut cluster, lock) = (Bare::new(&algorithm, Config::default().cache(0), 9), name("lock"));
        cluster.ask(holder, &lock);
        let grant = cluster.next_grant();
        cluster.ask(holder, &lock);
        (0..5).for_each(|_| _ = cluster.visit(waiter, &name("other")));
        cluster.ask(waiter, &lock);
        cluster.sim.run_for(100 * T);
        cluster.release(grant, &lock);
        assert_eq!(cluster.next_grant().0, waiter, "{}", algorithm.name());
    }
}
