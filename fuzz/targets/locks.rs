//! Senseless messages to views, every election and every lock algorithm.

#![no_main]

use std::time::Duration;

use entente_election::AnyElection;
use entente_election::views::{self, Views};
use entente_fuzz::{Cluster, NODES, Script};
use entente_mutex_algos::locks::{self, Acquire, Request, Ticket};
use entente_mutex_algos::{AnyAlgorithm, Locks, Mode, Name};

type Stack = Views<AnyElection, Locks<AnyAlgorithm>>;

thread_local! {
    /// Each pair of algorithms, with and without the cache: as it starts, and once it has a view.
    static CLUSTERS: Vec<Cluster<Stack>> = {
        let pairs = AnyElection::NAMES.iter().flat_map(|one| AnyAlgorithm::NAMES.iter().map(move |other| (one, other)));
        pairs.flat_map(|(election, mutex)| [0, 2].map(|cache| stages(election, mutex, cache))).flatten().collect()
    };
}

fn stages(election: &str, mutex: &str, cache: usize) -> [Cluster<Stack>; 2] {
    let mut cluster = Cluster::new(|_| {
        let locks = Locks::new(mutex.parse().unwrap(), locks::Config::default().cache(cache));
        Views::new(views::Config::new(NODES), election.parse().unwrap(), locks)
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
