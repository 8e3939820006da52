//! The crate through its public interface.

#![cfg(not(entente_loom))]

mod banker;
mod graph;
mod locks;
mod prevention;
mod report;
mod table;

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use entente_deadlock::{Acquire, Deadlock, Error};
use proptest::test_runner::{Config, RngSeed};

/// Has a property test try the same cases in every run. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` in the
/// environment choose more, or others.
fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn poll<G>(request: &mut Acquire<'_, G>) -> Poll<Result<G, Error>> {
    Pin::new(request).poll(&mut Context::from_waker(Waker::noop()))
}

/// Makes a request that must have to wait.
#[track_caller]
fn waiting<G>(mut request: Acquire<'_, G>) -> Acquire<'_, G> {
    if let Poll::Ready(outcome) = poll(&mut request) {
        panic!("it should wait, but ended with {:?}", outcome.err());
    }
    request
}

/// The outcome of a request that must have one.
#[track_caller]
fn ended<G>(mut request: Acquire<'_, G>) -> Result<G, Error> {
    let Poll::Ready(outcome) = poll(&mut request) else { panic!("it still waits") };
    outcome
}

#[track_caller]
fn deadlocked<G>(request: Acquire<'_, G>) -> Deadlock {
    match ended(request) {
        Err(Error::Deadlock(deadlock)) => deadlock,
        other => panic!("it should be a victim, but ended with {:?}", other.err()),
    }
}

fn owners<O: Clone, R>(deadlock: &Deadlock<O, R>) -> Vec<O> {
    deadlock.waits().iter().map(|wait| wait.owner.clone()).collect()
}
