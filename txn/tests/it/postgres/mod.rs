//! Two real PostgreSQL servers, which `.ci/postgres` starts.

use std::io::Write;

/// Says so where the test harness can't hide it.
#[expect(clippy::explicit_write, reason = "the harness captures what `eprintln!` writes")]
fn skip(why: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    writeln!(std::io::stderr(), "SKIPPED {test}: {why}").unwrap();
}

mod heuristics;
mod kills;
mod proxy;
mod servers;
mod settings;
mod silence;
mod sql;
mod support;
