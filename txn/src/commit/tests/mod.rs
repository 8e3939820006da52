//! The protocol alone: single steps, its stored format, and the model checker. `sim/tests/commit` runs it in
//! whole nodes.

mod cases;
mod codec;
mod format;
mod model;
mod strangers;

use std::time::Duration;

use super::protocol::Config;
use crate::Concurrency;

/// The one outside participant.
const DATABASE: &str = "database";

fn config(concurrency: Concurrency) -> Config {
    Config {
        concurrency,
        timeout: Duration::from_millis(240),
        retention: Duration::from_secs(600),
        log: None,
        shared: false,
        diskless: false,
        peers: Vec::new(),
        outside: [(DATABASE.to_owned(), false)].into(),
    }
}
