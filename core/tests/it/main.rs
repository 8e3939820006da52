//! The link, the machine, the journal and the runner, through their public interfaces.

#![cfg(not(entente_loom))]

mod clients;
mod codecs;
mod disk;
mod journal;
mod link;
mod machine;
mod meeting;
mod order;
mod runner;
mod schedules;
mod wire;

use proptest::test_runner::{Config, RngSeed};

/// Has a property test try the same cases in every run. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` in the
/// environment choose more, or others.
fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
