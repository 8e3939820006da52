//! Locks and leaders under random faults.

use std::time::Duration;

use entente_core::NodeId;
use entente_election::AnyElection;
use entente_election::views::{Config, Views};
use entente_mutex_algos::AnyAlgorithm;
use entente_mutex_algos::{Locks, locks};
use entente_sim::locks::{Clients, Tally};
use entente_sim::{Faults, Rng, Sim, Violation, seeds, torture};

const LEASE: Duration = Config::DEFAULT_LEASE;

/// One run, whose size and settings come from the seed too.
fn run(seed: u64) -> Result<(u64, Tally), Violation> {
    let mut rng = Rng::new(!seed);
    let nodes = rng.pick(&[1, 2, 3, 3, 3, 3, 4, 5, 5, 5, 7]);
    let e: AnyElection = rng.pick(AnyElection::NAMES).parse().unwrap();
    let a: AnyAlgorithm = rng.pick(AnyAlgorithm::NAMES).parse().unwrap();
    let preempt = rng.chance(0.2);
    let locks = locks::Config::default()
        .cache(rng.pick(&[0, 2, 1024]))
        .linger(rng.pick(&[0, 2, 1024]))
        .pass_over(rng.pick(&[0, 0, 3]))
        .epoch_length(rng.pick(&[100, u64::MAX, u64::MAX]));
    let mut sim = Sim::new(seed, 1..=nodes, move |_| {
        let config = Config::new((1..=nodes).map(NodeId)).preempt(preempt).rank(rng.number(0..=1));
        Views::new(config, e.clone(), Locks::new(a.clone(), locks))
    });
    let mut clients = Clients::new(nodes as usize, LEASE);
    torture(&mut sim, &mut clients, &Faults::all(LEASE))?;
    Ok((sim.fingerprint(), clients.checker().tally()))
}

#[test]
fn promises_hold_under_the_whole_fault_model() {
    seeds(200, |seed| run(seed).map(drop));
}

#[test]
fn a_seed_replays_exactly_and_the_faults_bite() {
    let runs: Vec<_> = (0..12).map(|seed| run(seed).unwrap()).collect();
    assert_eq!(runs, (0..12).map(|seed| run(seed).unwrap()).collect::<Vec<_>>());
    let sum = |count: fn(&Tally) -> u64| runs.iter().map(|(_, tally)| count(tally)).sum::<u64>();
    assert!(sum(|it| it.grants) > 500 && sum(|it| it.terms) > 20 && sum(|it| it.lapses) > 10, "{runs:?}");
}
