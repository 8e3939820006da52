//! Locks across processes, pinned and unpinned.

use std::time::Duration;

use anyhow::Result;
use entente::mutex_algos::algorithms::AnyAlgorithm;

use crate::contest::{Contender, Ending, Pace, Role, Score, interleave};
use crate::deployment::Deployment;
use crate::floor;
use crate::process::Placement;
use crate::report::{Report, Target};
use crate::systems::entente::{Cluster, ports_of};
use crate::systems::redis::Recipe;
use crate::systems::{Spec, etcd, postgres, redis, zookeeper};
use crate::worker::{Task, Worker};

const ONE: &[usize] = &[1];
const THREE: &[usize] = &[1, 1, 1];
const MANY: &[usize] = &[22, 21, 21];

/// A lock service to measure beside ours.
#[derive(Clone, Copy)]
enum Peer {
    Etcd,
    ZooKeeper,
    Redis(Recipe),
    Postgres,
}

impl Peer {
    fn deploy(self, pace: &Pace) -> Option<Result<Deployment>> {
        match self {
            Self::Etcd => pace.wants(etcd::NAME).then(etcd::deploy),
            Self::ZooKeeper => pace.wants(zookeeper::NAME).then(|| zookeeper::deploy(pace)),
            Self::Redis(recipe) => pace.wants(recipe.name()).then(|| redis::deploy(recipe, Duration::ZERO)),
            Self::Postgres => pace.wants(postgres::NAME).then(|| postgres::deploy(1)),
        }
    }
}

const REDIS: &[Peer] = &[Peer::Redis(Recipe::Single)];
const USUAL: &[Peer] =
    &[Peer::Etcd, Peer::ZooKeeper, Peer::Redis(Recipe::Single), Peer::Redis(Recipe::Redlock), Peer::Postgres];

/// Starts our cluster and its peers in each placement, lets `contest` measure them, and checks their exclusion. There
/// is a target for each placement.
fn compare(
    name: &str,
    pace: &Pace,
    report: &mut Report,
    (peers, targets): (&[Peer], [f64; 2]),
    contest: impl Fn(&[Deployment]) -> Result<Vec<Score>>,
) -> Result<()> {
    for (placement, target) in Placement::BOTH.into_iter().zip(targets) {
        let scores = placement.within(|| {
            let mut field = vec![Cluster::of(3).deploy()?];
            for peer in peers.iter().filter_map(|peer| peer.deploy(pace)) {
                field.extend(report.unless_missing(peer)?);
            }
            let scores = contest(&field)?;
            field.iter().try_for_each(Deployment::check_exclusion).map(|()| scores)
        })?;
        report.add(name, placement, scores, &[Target(target, None)]);
    }
    Ok(())
}

fn each<'a>(field: &'a [Deployment], task: &Task, clients: &'a [usize]) -> Vec<Contender<'a>> {
    field.iter().map(|system| system.contender(task.clone(), clients)).collect()
}

/// One caller, not on the coordinator, locks and unlocks a new name each time.
pub(super) fn remote(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    compare(name, pace, report, (USUAL, [4.0, 1.75]), |field| {
        let mut contenders = each(field, &Task::NewNames, ONE);
        contenders.push(floor::contender()?);
        interleave(pace, Ending::Together, contenders)
    })
}

/// The same from a client, which is a fourth process. To the peers that makes no difference.
pub(super) fn client(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    compare(name, pace, report, (REDIS, [4.0, 1.75]), |field| {
        let client = Worker::start(Spec::EntenteClient(ports_of(&field[0])))?;
        field[0].workers.borrow_mut().insert(0, client);
        interleave(pace, Ending::Together, each(field, &Task::NewNames, ONE))
    })
}

/// One caller locks and unlocks one name, which our node caches.
pub(super) fn again(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    compare(name, pace, report, (USUAL, [500.0, 200.0]), |field| {
        interleave(pace, Ending::Together, each(field, &Task::Alone, ONE))
    })
}

/// Three processes want one name. Only grants that change the owner count.
pub(super) fn contended(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    let peers = [USUAL, &[Peer::Redis(Recipe::List)]].concat();
    compare(name, pace, report, (&peers, [1.5, 1.25]), |field| {
        let contenders = field.iter().map(|system| system.contender(system.contend(Duration::ZERO), THREE));
        interleave(pace, Ending::Together, contenders.collect())
    })
}

/// 64 threads in three processes lock new names. All do as many, or those on our coordinator, who need no
/// message, would do most.
pub(super) fn many(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    compare(name, pace, report, (USUAL, [5.0, 4.0]), |field| {
        interleave(pace, Ending::EqualShares, each(field, &Task::NewNames, MANY))
    })
}

/// The same with one thread in each process: ours runs tasks, and Redis is sent pipelines.
pub(super) fn batched(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    compare(name, pace, report, (REDIS, [2.5, 2.0]), |field| {
        interleave(pace, Ending::EqualShares, each(field, &Task::Multiplexed, MANY))
    })
}

/// What TLS between our nodes costs.
pub(super) fn tls(_: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    let field = [Cluster { tls: true, ..Cluster::of(3) }.deploy()?, Cluster::of(3).deploy()?];
    let contend = |at: usize| field[at].contend(Duration::ZERO);
    for (workload, tasks, clients) in [
        ("lock-remote", [Task::NewNames, Task::NewNames], ONE),
        ("lock-contended", [contend(0), contend(1)], THREE),
        ("lock-many", [Task::NewNames, Task::NewNames], MANY),
        ("lock-batched", [Task::Multiplexed, Task::Multiplexed], MANY),
    ] {
        let sides = field.iter().zip([("Entente, TLS", Role::Ours), ("Entente", Role::Aside)]).zip(tasks);
        let contenders = sides.map(|((it, (name, role)), task)| it.contender_as(name, role, task, clients));
        let ending = if clients == MANY { Ending::EqualShares } else { Ending::Together };
        report.add(workload, Placement::Unpinned, interleave(pace, ending, contenders.collect())?, &[]);
    }
    field.iter().try_for_each(Deployment::check_exclusion)
}

/// Our mutex algorithms beside each other.
pub(super) fn algorithms(_: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    let deploy = |name: &&str| Cluster { mutex: Some((*name).into()), ..Cluster::of(3) }.deploy();
    let field = AnyAlgorithm::NAMES.iter().map(deploy).collect::<Result<Vec<_>>>()?;
    for (workload, clients) in [("one client", ONE), ("contended", THREE), ("64 clients", MANY)] {
        let contenders = field.iter().zip(AnyAlgorithm::NAMES).map(|(cluster, name)| {
            let task = if clients == THREE { cluster.contend(Duration::ZERO) } else { Task::NewNames };
            cluster.contender_as(name, Role::Aside, task, clients)
        });
        let ending = if clients == MANY { Ending::EqualShares } else { Ending::Together };
        report.add(workload, Placement::Unpinned, interleave(pace, ending, contenders.collect())?, &[]);
    }
    field.iter().try_for_each(Deployment::check_exclusion)
}
