//! The detector under views, as a node runs it, in the simulator.

mod faults;
mod oracle;
mod scripted;

use entente_core::NodeId;
use entente_deadlock::{Standing, Victim};
use entente_election::AnyElection;
use entente_election::views::{self, Config, Views};
use entente_mutex_algos::algorithms::AnyAlgorithm;
use entente_mutex_algos::locks::{self, Acquire, Ticket};
use entente_mutex_algos::{Mode, Name};
use entente_sim::Sim;

use super::{Detector, Locks, Profile, Request};

type Stack = Views<AnyElection, Detector>;
type Cluster = Sim<Stack>;

const PERMIT: Mode = Mode::permits(1, 3).unwrap();
const TWO_PERMITS: Mode = Mode::permits(2, 3).unwrap();

fn cluster(seed: u64, nodes: u64, algorithm: AnyAlgorithm, victim: Victim, locks: locks::Config) -> Cluster {
    Sim::new(seed, 1..=nodes, move |_| {
        let detector = Detector::new(Locks::new(algorithm.clone(), locks), victim, true);
        Views::new(Config::new((1..=nodes).map(NodeId)), AnyElection::default(), detector)
    })
}

fn algorithms() -> impl ExactSizeIterator<Item = AnyAlgorithm> {
    AnyAlgorithm::NAMES.iter().map(|name| name.parse().unwrap())
}

fn acquire(name: &str, ticket: Ticket, mode: Mode) -> Acquire {
    let mut acquire = Acquire::new(Name::new(name).unwrap(), ticket);
    acquire.mode = mode;
    acquire
}

/// Makes a request, for the owner that has this standing if there is one. Its time of birth is its id.
fn ask(sim: &mut Cluster, node: NodeId, mut acquire: Acquire, owner: Option<Standing>) {
    acquire.owner = owner.map(|standing| standing.born);
    sim.trace(format_args!("{node} is asked {acquire:?}"));
    let request = match owner {
        Some(standing) => Request::Owned(acquire, Box::new(Profile { standing, label: None })),
        None => Request::Locks(locks::Request::Acquire(acquire)),
    };
    sim.request(node, views::Request::Service(request));
}

fn release(sim: &mut Cluster, node: NodeId, name: Name, ticket: Ticket) {
    sim.trace(format_args!("{node} releases {name:?} {ticket:?}"));
    sim.request(node, views::Request::Service(Request::Locks(locks::Request::Release(name, ticket))));
}
