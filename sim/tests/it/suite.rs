//! Every algorithm under every election, in the conformance suite.

use std::time::Duration;

use entente_mutex_algos::AnyAlgorithm;
use entente_mutex_algos::algorithms::centralized::Policy;
use entente_mutex_algos::algorithms::{
    Centralized, Lamport, Maekawa, NaimiTrehel, RicartAgrawala, SuzukiKasami, TokenRing,
};
use entente_sim::locks::{Order, Passed, Suite, Tally};

/// Each size of cluster under each election.
const EVERY_PAIR: u64 = 27;
/// Each size, and each election.
const EVERY_SIZE: u64 = 9;

macro_rules! conforms {
    ($($test:ident: $algorithm:expr, $order:ident, $seeds:ident;)+) => {$(
        #[test]
        fn $test() {
            Suite::new(AnyAlgorithm::from($algorithm)).order(Order::$order).check($seeds);
        }
    )+};
}

conforms! {
    centralized: Centralized::new(), Arrival, EVERY_PAIR;
    centralized_by_timestamp: Centralized::with_policy(Policy::Timestamp), Timestamp, EVERY_SIZE;
    centralized_by_priority:
        Centralized::with_policy(Policy::Priority(Duration::from_millis(20))), Priority, EVERY_SIZE;
    centralized_by_a_custom_policy: Centralized::with_policy(Policy::Custom(|_, _| 99)), Arrival, EVERY_SIZE;
    lamport: Lamport::new(), Timestamp, EVERY_PAIR;
    ricart_agrawala: RicartAgrawala::new(), Timestamp, EVERY_PAIR;
    ricart_agrawala_by_priority: RicartAgrawala::new().by_priority(8), Priority, EVERY_SIZE;
    ricart_agrawala_with_kept_permissions: RicartAgrawala::new().keep_permissions(), Any, EVERY_SIZE;
    ricart_agrawala_with_both: RicartAgrawala::new().by_priority(8).keep_permissions(), Priority, EVERY_SIZE;
    token_ring: TokenRing::new(), Ring, EVERY_PAIR;
    suzuki_kasami: SuzukiKasami::new(), Arrival, EVERY_PAIR;
    naimi_trehel: NaimiTrehel::new(), Arrival, EVERY_PAIR;
    maekawa: Maekawa::new(), Any, EVERY_PAIR;
}

#[test]
fn a_seed_replays_exactly_and_the_faults_bite() {
    let run = |seed: u64| {
        let name = AnyAlgorithm::NAMES[seed as usize % AnyAlgorithm::NAMES.len()];
        Suite::new(name.parse::<AnyAlgorithm>().unwrap()).run(seed).unwrap()
    };
    let runs: Vec<Passed> = (0..12).map(run).collect();
    assert_eq!(runs, (0..12).map(run).collect::<Vec<_>>());
    let sum = |count: fn(&Tally) -> u64| runs.iter().map(|run| count(&run.tally)).sum::<u64>();
    assert!(sum(|it| it.grants) > 500 && sum(|it| it.terms) > 20 && sum(|it| it.lapses) > 10, "{runs:?}");
}
