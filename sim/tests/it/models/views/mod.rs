//! `Views` with each election: every sequence of a few faults, each struck between any two rounds.
//!
//! After the last fault the cluster is left as it is for a while, and must serve if a majority is
//! sound. Then everything is mended, and it must serve with all its nodes.

mod greeter;

use std::time::Duration;

use entente_core::internal::Input;
use entente_core::{NodeId, Time, View};
use entente_election::AnyElection;
use entente_election::views::{Change, Config, Message, Request};
use entente_sim::{Violation, demand};

use self::greeter::Greeter;
use super::cluster::{self, BEAT, Fault, LEASE, next_beat, true_time};
use super::explore::{NODES, World, explore, refute};

type Cluster = cluster::Cluster<Greeter>;

/// The most time from one fault to the next.
const WINDOW: Duration = Duration::from_millis(1500);

#[derive(Clone, Debug, PartialEq, Hash)]
struct Bounds {
    election: &'static str,
    configs: [Config; 3],
    /// What node 0 asks for just before the first fault, and how many nodes that leaves at least.
    change: Option<(Change, usize)>,
    faults: u8,
    /// Whether the first fault strikes as the cluster is founded, or once it is at rest.
    from_founding: bool,
    /// Whether all kinds of fault are tried, or only partitions and restarts.
    all_kinds: bool,
}

impl Bounds {
    fn new(election: &'static str, faults: u8) -> Self {
        let config = Config::new((0..3).map(NodeId)).heartbeats_per_lease(4);
        Self {
            election,
            configs: NODES.map(|_| config.clone()),
            change: None,
            faults,
            from_founding: false,
            all_kinds: true,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Move {
    /// On to the next moment at which a fault can make a difference.
    Run,
    Strike(Fault),
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct Run {
    /// What is left of them.
    bounds: Bounds,
    /// `None` once it has recovered from the last fault.
    cluster: Option<Cluster>,
    /// The next fault comes by then, or not at all.
    window: Time,
}

/// The view in which all of its members run and have greeted each other, if there is one.
fn serving(cluster: &Cluster) -> Option<&View> {
    let served = |id: NodeId| {
        let node = &cluster.nodes[id.0 as usize];
        node.views().service().served().filter(|_| !node.paused)
    };
    let (leader, _) = cluster.checker.leader(true_time(cluster.now))?;
    served(leader).filter(|view| view.ids().all(|id| served(id) == Some(view)))
}

impl Run {
    fn new(bounds: Bounds) -> Self {
        let mut cluster = Cluster::start(&bounds.configs, bounds.election).unwrap();
        // At rest, one heartbeat is like the next.
        while !bounds.from_founding && cluster.advance(Time::ZERO + 2 * LEASE).unwrap() {}
        if let Some((change, _)) = &bounds.change {
            cluster.step(0, Input::Request(Request::Change(0, Box::new(change.clone())))).unwrap();
        }
        let is_at_rest = !bounds.from_founding && bounds.change.is_none();
        let window = cluster.now + if is_at_rest { Duration::ZERO } else { BEAT };
        Self { bounds, cluster: Some(cluster), window }
    }

    fn recover(&self, mut cluster: Cluster) -> Result<(), Violation> {
        let serves = |cluster: &mut Cluster, members: usize| {
            let limit = cluster.now + 4 * LEASE;
            while serving(cluster).is_none_or(|view| view.members().len() < members) {
                demand!(cluster.advance(limit)?, "no view of {members} serves");
            }
            Ok(())
        };
        if self.bounds.change.is_none() && cluster.has_sound_majority() {
            serves(&mut cluster, 2)?;
        }
        cluster.strike(Fault::Mend)?;
        let stragglers_arrive = cluster.now + BEAT;
        while cluster.advance(stragglers_arrive)? {}
        serves(&mut cluster, self.bounds.change.as_ref().map_or(3, |(_, remaining)| *remaining))
    }
}

impl World for Run {
    type Move = Move;

    fn moves(&self) -> Vec<Move> {
        let Some(cluster) = &self.cluster else { return Vec::new() };
        let mut faults = Vec::new();
        for node in NODES.into_iter().filter(|_| self.bounds.faults > 0) {
            let (next, awake) = ((node + 1) % 3, !cluster.nodes[node].paused);
            faults.extend([Fault::Sever(node, next), Fault::Isolate(node), Fault::Restart(node)]);
            // A single voter has no storage to spare.
            faults.extend(
                (self.bounds.change.is_none() && cluster.may_wipe(node)).then_some(Fault::Wipe(node)),
            );
            faults.extend((node == 0).then_some(Fault::Mend));
            if self.bounds.all_kinds {
                faults.extend([Fault::Hold(node, next), Fault::Hold(next, node), Fault::StallDisk(node)]);
                faults.extend([Fault::Pause(node), Fault::Leave(node)].into_iter().filter(|_| awake));
            }
        }
        [Move::Run].into_iter().chain(faults.into_iter().map(Move::Strike)).collect()
    }

    fn play(&mut self, step: &Move) -> Result<(), Violation> {
        let mut cluster = self.cluster.take().expect("there are no moves after the end");
        if let Move::Strike(fault) = *step {
            cluster.strike(fault)?;
            (self.bounds.faults, self.window) = (self.bounds.faults - 1, next_beat(cluster.now) + WINDOW);
        } else if cluster.now >= self.window {
            self.recover(cluster)?;
            (self.bounds.faults, self.window) = (0, Time::ZERO);
            return Ok(());
        } else {
            let limit = next_beat(cluster.now);
            while cluster.advance(limit)? && !(self.bounds.faults > 0 && cluster.is_busy()) {}
        }
        self.cluster = Some(cluster);
        Ok(())
    }

    fn is_complete(&self) -> bool {
        self.cluster.is_none()
    }
}

fn check(bounds: Bounds) {
    let name = (bounds.election, bounds.faults, bounds.from_founding, bounds.change.clone());
    explore(name, Run::new(bounds)).unwrap();
}

/// From one voter to three and back, so that the old and the new majority can miss each other.
fn check_changes(bounds: Bounds) {
    let alone = |config: fn([NodeId; 1]) -> Config| config([NodeId(0)]).heartbeats_per_lease(4);
    let configs = [alone(Config::new), alone(Config::joining), alone(Config::joining)];
    check(Bounds { configs, change: Some((Change::new().promote(1).promote(2), 3)), ..bounds.clone() });
    check(Bounds { change: Some((Change::new().remove(1).remove(2), 1)), ..bounds });
}

#[test]
fn one_fault_from_the_founding_on_under_each_election() {
    for election in AnyElection::NAMES {
        check(Bounds { from_founding: true, ..Bounds::new(election, 1) });
    }
}

#[test]
fn one_fault_while_the_voters_change() {
    check_changes(Bounds::new("bully", 1));
}

#[test]
fn one_fault_while_the_lease_changes() {
    for lease in [LEASE / 2, LEASE * 3 / 2] {
        check(Bounds { change: Some((Change::new().lease(lease), 3)), ..Bounds::new("bully", 1) });
    }
}

#[test]
#[ignore = "takes minutes"]
fn two_faults_while_the_voters_change() {
    check_changes(Bounds::new("bully", 2));
}

#[test]
fn two_faults() {
    check(Bounds::new("bully", 2));
}

#[test]
#[ignore = "takes minutes"]
fn two_faults_under_each_election() {
    AnyElection::NAMES.iter().for_each(|election| check(Bounds::new(election, 2)));
}

#[test]
#[ignore = "takes minutes"]
fn two_faults_from_the_founding_on() {
    check(Bounds { from_founding: true, ..Bounds::new("bully", 2) });
}

#[test]
#[ignore = "takes minutes"]
fn three_partitions_or_restarts() {
    check(Bounds { all_kinds: false, ..Bounds::new("bully", 3) });
}

#[test]
fn the_model_fails_when_a_node_counts_on_a_longer_lease_than_it_is_given() {
    let mut run = Run::new(Bounds::new("bully", 1));
    let cluster = run.cluster.as_mut().unwrap();
    (cluster.overstay, run.window) = (LEASE, cluster.now + LEASE);
    while cluster.advance(run.window).unwrap() {}
    refute("longer lease", run, "has a lease");
}

#[test]
fn too_many_messages_before_a_view_starts_end_it_and_are_not_kept() {
    let bounds = Bounds::new("bully", 0);
    let (mut cluster, limit) = (Cluster::start(&bounds.configs, "bully").unwrap(), Time::ZERO + LEASE);
    while cluster.nodes[0].disk.is_none() && cluster.advance(limit).unwrap() {}
    for _ in 0..20_000 {
        cluster.step(0, Input::Message(NodeId(1), Message::Service(1, 1))).unwrap();
    }
    while cluster.advance(limit).unwrap() {}
    assert_eq!(serving(&cluster).map(View::epoch), Some(2));
}
