//! Senseless messages to views, sessions, changes of members and settings, every election and every lock algorithm.

#![no_main]

use std::time::Duration;

use entente_core::Settings;
use entente_election::AnyElection;
use entente_election::views::{self, Change, Views};
use entente_fuzz::{CLIENT, Cluster, NODES, Script};
use entente_mutex_algos::locks::{self, ALGORITHM_SETTING, Acquire, Claim, Request, Ticket};
use entente_mutex_algos::{Algorithm, AnyAlgorithm, Locks, Mode, Name};

type Stack = Views<AnyElection, Locks<AnyAlgorithm>>;

thread_local! {
    /// Each pair of algorithms, as it starts and once it has a view and the client has asked for a session.
    static CLUSTERS: Vec<Cluster<Stack>> = {
        let pairs = AnyElection::NAMES.iter().flat_map(|one| AnyAlgorithm::NAMES.iter().map(move |other| (one, other)));
        pairs.flat_map(|(election, mutex)| [false, true].map(|joins| stages(election, mutex, joins))).flatten().collect()
    };
}

/// If node 3 `joins`, it has no vote, and no locks are cached.
fn stages(election: &'static str, mutex: &'static str, joins: bool) -> [Cluster<Stack>; 2] {
    let mut cluster = Cluster::with_client(move |id| {
        let voters = NODES.into_iter().take(if joins { 2 } else { 3 });
        let config = if id == CLIENT || (joins && id == NODES[2]) {
            views::Config::joining(voters)
        } else {
            views::Config::new(voters)
        };
        let caching = locks::Config::default().cache(if joins { 0 } else { 2 });
        let algorithm: AnyAlgorithm = mutex.parse().unwrap();
        let settings = caching.describe(Settings::default().with(ALGORITHM_SETTING, algorithm.name()));
        let algorithm = if id == CLIENT { AnyAlgorithm::default() } else { algorithm };
        let config = config.address("here").settings(settings);
        Views::new(config, election.parse().unwrap(), Locks::new(algorithm, caching))
    });
    let starting = cluster.clone();
    cluster.request(CLIENT, views::Request::Service(Request::Observe(Name::new("a").unwrap(), Ticket(0))));
    cluster.run_for(Duration::from_secs(4));
    assert!(NODES.iter().all(|id| cluster.protocol(*id).view().is_some()));
    assert_eq!(cluster.protocol(CLIENT).service().is_running(), mutex == "centralized");
    [starting, cluster]
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let script = &mut Script(input);
    let mut tickets = 0;
    CLUSTERS.with(|all| script.pick(all)).play(script, |cluster, id, script| {
        if script.below(8) == 0 {
            let (change, whom) = (Change::new(), script.pick(&NODES));
            let change = match script.below(7) {
                0 => change.promote(whom),
                1 => change.remove(whom),
                2 => change.readmit(whom),
                3 => change.lease(Duration::from_millis(script.pick(&[250, 3000]))),
                4 => change.preempt(script.flag()),
                5 => change.set(ALGORITHM_SETTING, script.pick(AnyAlgorithm::NAMES)),
                _ => change.address(whom, "there"),
            };
            tickets += 1;
            return cluster.request(id, views::Request::Change(tickets, change.into()));
        }
        let claims = cluster.protocol(id).service().claims();
        let claims = claims.flat_map(|Claim { name, ticket, token, .. }| {
            let revoke = token.map(|token| Request::Revoke(name.clone(), token..=token));
            [
                Request::Release(name.clone(), ticket),
                Request::ReleaseUncached(name.clone(), ticket),
                Request::Announce(name.clone(), ticket, "there".into()),
                revoke.unwrap_or(Request::Release(name.clone(), ticket)),
                Request::WatchWaiters(name.clone()),
            ]
        });
        let claims: Vec<_> = claims.collect();
        let request = if !claims.is_empty() && script.flag() {
            script.pick(&claims)
        } else if id == CLIENT && script.below(4) == 0 {
            // It may observe once with each ticket, and give up any.
            tickets += 1;
            let (name, old) = (Name::new(script.pick(&["a", "b"])).unwrap(), script.below(tickets as usize));
            script.pick(&[
                Request::Observe(name.clone(), Ticket(tickets)),
                Request::Unobserve(name, Ticket(old as u64)),
            ])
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
