//! The protocol and the agent that ship, on real stores in the simulator, and in the model checker.

mod cases;
mod clients;
mod costs;
mod faults;
mod format;
mod judge;
mod model;
mod world;

use std::time::Duration;

use super::protocol::Config;
use crate::Concurrency;

const SCHEDULERS: [Concurrency; 3] = [Concurrency::Locking, Concurrency::Optimistic, Concurrency::Timestamp];
const PATIENCE: Duration = Duration::from_millis(240);
/// The one outside participant.
const DATABASE: &str = "database";

fn config(concurrency: Concurrency) -> Config {
    Config {
        concurrency,
        patience: PATIENCE,
        retention: Duration::from_secs(600),
        shared: false,
        diskless: false,
        peers: Vec::new(),
        outside: [(DATABASE.to_owned(), false)].into(),
        flaw: None,
    }
}
