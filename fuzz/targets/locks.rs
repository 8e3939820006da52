//! Senseless messages to views, changes of members, every election and every lock algorithm.

#![no_main]

use std::time::Duration;

use entente_election::AnyElection;
use entente_election::views::{self, Change, Views};
use entente_fuzz::{Cluster, NODES, Script};
use entente_mutex_algos::locks::{self, Acquire, Request, Ticket};
use entente_mutex_algos::{AnyAlgorithm, Locks, Mode, Name};

type Stack = Views<AnyElection, Locks<AnyAlgorithm>>;

thread_local! {
    /// Each pair of algorithms, as it starts and once it has a view.
    static CLUSTERS: Vec<Cluster<Stack>> = {
        let pairs = AnyElection::NAMES.iter().flat_map(|one| AnyAlgorithm::NAMES.iter().map(move |other| (one, other)));
        pairs.flat_map(|(election, mutex)| [false, true].map(|joins| stages(election, mutex, joins))).flatten().collect()
    };
}

/// If node 3 `joins`, it has no vote, and no locks are cached.
fn stages(election: &'static str, mutex: &'static str, joins: bool) -> [Cluster<Stack>; 2] {
    let mut cluster = Cluster::new(move |id| {
        let voters = NODES.into_iter().take(if joins { 2 } else { 3 });
        let config =
            if joins && id == NODES[2] { views::Config::joining(voters) } else { views::Config::new(voters) };
        let cache = if joins { 0 } else { 2 };
        let locks = Locks::new(mutex.parse().unwrap(), locks::Config::default().cache(cache));
        Views::new(config.address("here"), election.parse().unwrap(), locks)
    });
    let starting = cluster.clone();
    cluster.run_for(Duration::from_secs(4));
    assert!(NODES.iter().all(|id| cluster.protocol(*id).view().is_some()));
    [starting, cluster]
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let script = &mut Script(input);
    let mut tickets = 0;
    CLUSTERS.with(|all| script.pick(all)).play(script, |cluster, id, script| {
        if script.below(8) == 0 {
            let (change, whom) = (Change::new(), script.pick(&NODES));
            let change = match script.below(3) {
                0 => change.promote(whom),
                1 => change.remove(whom),
                _ => change.address(whom, "there"),
            };
            tickets += 1;
            return cluster.request(id, views::Request::Change(tickets, change.into()));
        }
        let claims = cluster.protocol(id).service().claims();
        let claims: Vec<_> = claims.map(|claim| Request::Release(claim.name.clone(), claim.ticket)).collect();
        let request = if !claims.is_empty() && script.flag() {
            script.pick(&claims)
        } else {
            tickets += 1;
            let mut acquire = Acquire::new(Name::new(script.pick(&["a", "b"])).unwrap(), Ticket(tickets));
            match script.below(8) {
                0 => acquire.mode = Mode::SHARED,
                1 => acquire.mode = Mode::permits(2, 3).unwrap(),
                2 => acquire.timeout = Some(Duration::from_millis(50)),
                3 => acquire.unless_busy = true,
                4 => acquire.announce = Some("here".into()),
                _ => {}
            }
            Request::Acquire(acquire)
        };
        cluster.request(id, views::Request::Service(request));
    });
});
