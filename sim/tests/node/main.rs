//! Real nodes with everything on, under every fault at once.
//!
//! A seed picks a [`plan`]. Tasks on every member and client then take locks and run transactions ([`workload`])
//! while random faults strike and an operator changes the cluster ([`faults`]). After that everything heals, each
//! node must make progress, and the [`checks`] judge what the tasks saw against what the stores hold. [`run`] has
//! that order of events, and [`recipes`] puts groups, shards and the like through the same faults, as
//! [`operating`] does revocations and changes of settings. [`isolation`] times what one failure costs the others,
//! [`limits`] fills sessions, [`cache`] takes locks again, and [`engine`] tests the simulator's own verbs.

mod cache;
mod checks;
mod clients;
mod contact;
mod corking;
mod ending;
mod engine;
mod faults;
mod isolation;
mod limits;
mod operating;
mod plan;
mod recipes;
mod run;
mod scenario;
mod workload;

use entente_sim::seeds;

use crate::plan::Plan;
use crate::run::run;

/// `ENTENTE_PLAN=HungDisk` skips the seeds whose plans don't have that text in them, as they print.
#[test]
fn whole_nodes_keep_every_promise_under_every_fault() {
    let wanted = std::env::var("ENTENTE_PLAN").unwrap_or_default();
    let is_wanted = |seed| format!("{:?}", Plan::draw(seed)).contains(&wanted);
    assert!((0..1000).any(is_wanted), "ENTENTE_PLAN is `{wanted}`, which no plan has");
    seeds(8, |seed| if is_wanted(seed) { run(seed).map(drop) } else { Ok(()) });
}

#[test]
fn a_seed_gives_the_same_trace_twice_and_does_plenty() {
    let summaries = || [0, 1, 2].map(|seed| run(seed).unwrap());
    let first = summaries();
    assert_eq!(first, summaries());
    assert!(first[0].fingerprint != first[1].fingerprint && first[1].fingerprint != first[2].fingerprint);
    assert!(first.iter().all(|it| it.grants >= 30 && it.commits >= 30), "{first:?}");
    assert!(first.iter().map(|it| it.grants_to_clients).sum::<u64>() >= 30, "{first:?}");
}
