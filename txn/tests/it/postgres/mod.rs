//! Two real PostgreSQL servers, which `.ci/postgres` starts.

use std::io::Write;

/// Says so where the test harness can't hide it.
#[expect(clippy::explicit_write, reason = "the harness captures what `eprintln!` writes")]
fn skip(why: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    writeln!(std::io::stderr(), "SKIPPED {test}: {why}").unwrap();
}

#[cfg(not(feature = "postgres"))]
#[test]
fn needs_the_feature() {
    skip("the PostgreSQL tests need `--features postgres`, and servers from `.ci/postgres start`");
}

#[cfg(feature = "postgres")]
mod heuristics;
#[cfg(feature = "postgres")]
mod kills;
#[cfg(feature = "postgres")]
mod proxy;
#[cfg(feature = "postgres")]
mod servers;
#[cfg(feature = "postgres")]
mod settings;
#[cfg(feature = "postgres")]
mod silence;
#[cfg(feature = "postgres")]
mod sql;
#[cfg(feature = "postgres")]
mod support;
