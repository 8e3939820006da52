//! Messages and delays, counted and set beside the textbook and the docs.

use std::ops::RangeInclusive;

use entente_core::NodeId;
use entente_mutex_algos::locks::Config;
use entente_mutex_algos::{Algorithm, AnyAlgorithm};

use super::bare::{Bare, T};
use super::{all, is_documented, name};

const SIZES: [u64; 5] = [3, 5, 9, 25, 100];

/// What one algorithm costs on one cluster, with caching off.
#[derive(Debug)]
struct Cost {
    /// Messages an entry, when one node asks at a time and it is not the last holder.
    alone: f64,
    /// Messages an entry, when each node asks again as it leaves.
    crowded: f64,
    /// Messages for the last holder to enter again.
    again: u64,
    /// The least and the most message delays from a release to the entry of the one waiter.
    handover: (u128, u128),
}

fn measure(algorithm: &AnyAlgorithm, size: u64) -> Cost {
    let (mut cluster, lock) = (Bare::new(algorithm, Config::default().cache(0), size), name("lock"));
    // A coordinator's own entries cost nothing, and the textbook doesn't count them.
    let users: Vec<NodeId> = (1..=size - u64::from(algorithm.is_coordinated())).map(NodeId).collect();
    let entries = 2 * users.len().max(20);

    let mut last = users[0];
    let mut visit_elsewhere = |cluster: &mut Bare| {
        let others: Vec<_> = users.iter().copied().filter(|node| *node != last).collect();
        last = cluster.sim.rng().pick(&others);
        cluster.visit(last, &lock)
    };
    // The first round makes the connections, and shapes the trees and the kept permissions.
    users.iter().rev().for_each(|node| _ = cluster.visit(*node, &lock));
    let alone = (0..entries).map(|_| visit_elsewhere(&mut cluster)).sum::<u64>() as f64 / entries as f64;
    let again = cluster.visit(last, &lock);

    // The first message between two nodes waits for their handshake, so a rehearsal comes first.
    let delays = users[1..].iter().chain(&users[1..]).map(|waiter| {
        cluster.ask(users[0], &lock);
        let holder = cluster.next_grant();
        cluster.ask(*waiter, &lock);
        cluster.settle();
        cluster.release(holder, &lock);
        let released = cluster.sim.now();
        let next = cluster.next_grant();
        let delay = (cluster.sim.now() - released).as_nanos().div_ceil(T.as_nanos());
        cluster.release(next, &lock);
        cluster.settle();
        delay
    });
    let delays = Vec::from_iter(delays).split_off(users.len() - 1);
    let handover = (*delays.iter().min().unwrap(), *delays.iter().max().unwrap());

    users.iter().for_each(|node| cluster.ask(*node, &lock));
    let mut take_turns = |turns| {
        for _ in 0..turns {
            let grant = cluster.next_grant();
            cluster.sim.run_for(3 * T);
            cluster.release(grant, &lock);
            cluster.ask(grant.0, &lock);
        }
        cluster.sent.get()
    };
    let warm = take_turns(users.len() + 1);
    let crowded = (take_turns(entries) - warm) as f64 / entries as f64;
    Cost { alone, crowded, again, handover }
}

fn agrees_with_the_textbook(algorithm: &str, size: u64, cost: &Cost) {
    let n = size as f64;
    let exactly = |messages: f64| messages..=messages;
    // A node is in its own quorum, and those messages stay inside it. A short last row has less.
    let (fewest_voters, voters) = (n.sqrt().floor() - 1.0, 2.0 * n.sqrt().ceil() - 2.0);
    let (alone, crowded, handover): (RangeInclusive<f64>, _, _) = match algorithm {
        "centralized" => (exactly(3.0), exactly(3.0), 2),
        "lamport" => (exactly(3.0 * (n - 1.0)), exactly(3.0 * (n - 1.0)), 1),
        "ricart-agrawala" => (exactly(2.0 * (n - 1.0)), exactly(2.0 * (n - 1.0)), 1),
        "ricart-agrawala with kept permissions" => (2.0..=1.5 * (n - 1.0), 2.0..=2.0 * (n - 1.0), 1),
        "token-ring" => (exactly(n), exactly(1.0), u128::from(size) - 1),
        "suzuki-kasami" => (exactly(n), exactly(n), 1),
        "naimi-trehel" => (2.0..=n.log2() + 1.0, 2.0..=n.log2() + 1.0, 1),
        "maekawa" if size.isqrt().pow(2) == size => (exactly(3.0 * voters), 3.0 * voters..=5.0 * voters, 2),
        "maekawa" => (3.0 * fewest_voters..=3.0 * voters, 3.0 * fewest_voters..=5.0 * voters, 2),
        other => panic!("the textbook's costs of {other} are missing"),
    };
    let keeps_its_right =
        ["ricart-agrawala with kept permissions", "token-ring", "suzuki-kasami", "naimi-trehel"];
    let agrees = alone.contains(&cost.alone)
        && crowded.contains(&cost.crowded)
        && (cost.again == 0) == keeps_its_right.contains(&algorithm)
        // Among three, the holder and the waiter may be each other's only common voters.
        && (cost.handover.1 == handover || (algorithm, size, cost.handover.1) == ("maekawa", 3, 1));
    assert!(agrees, "{algorithm} on {size} nodes: {cost:?}, not {alone:?}, {crowded:?} and {handover}");
}

#[test]
fn costs_agree_with_the_textbook_and_the_docs() {
    let costs: Vec<_> = all().map(|it| (it.name(), SIZES.map(|size| measure(&it, size)))).collect();
    for (algorithm, costs) in &costs {
        SIZES.iter().zip(costs).for_each(|(size, cost)| agrees_with_the_textbook(algorithm, *size, cost));
    }
    let rounded = |messages: f64| ((messages * 10.0).round() / 10.0).to_string();
    let table = |title, cell: &dyn Fn(&Cost) -> String| {
        let rows = costs.iter().map(|(name, costs)| {
            [name.to_string()].into_iter().chain(costs.iter().map(cell)).collect::<Vec<_>>()
        });
        is_documented(&[title, "3 nodes", "5", "9", "25", "100"], rows);
    };
    table("Messages: alone / crowded", &|it| format!("{} / {}", rounded(it.alone), rounded(it.crowded)));
    table("Delays", &|it| match it.handover {
        (least, most) if least == most => most.to_string(),
        (least, most) => format!("{least}–{most}"),
    });
}

#[test]
fn a_cached_lock_is_taken_again_with_no_message_and_given_up_when_another_asks() {
    for algorithm in all() {
        let (mut cluster, lock) = (Bare::new(&algorithm, Config::default(), 5), name("lock"));
        cluster.visit(NodeId(4), &lock);
        for node in [1, 3, 2].map(NodeId) {
            assert!(cluster.visit(node, &lock) > 0, "{}", algorithm.name());
            assert_eq!(cluster.visit(node, &lock) + cluster.visit(node, &lock), 0, "{}", algorithm.name());
        }
    }
}
