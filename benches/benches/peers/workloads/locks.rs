//! Locks across processes, pinned and unpinned.

use std::time::Duration;

use anyhow::Result;
use entente::mutex_algos::algorithms::AnyAlgorithm;

use crate::contest::{Contender, Ending, Pace, Role, Score, interleave};
use crate::deployment::Deployment;
use crate::floor::{self, ROUND_TRIP};
use crate::process::Placement;
use crate::report::{Report, Target};
use crate::systems::entente::Cluster;
use crate::systems::redis::Recipe;
use crate::systems::{self, etcd, postgres, redis};
use crate::worker::Task;

const ONE: &[usize] = &[1];
const THREE: &[usize] = &[1, 1, 1];
const MANY: &[usize] = &[22, 21, 21];

/// Starts every lock service in each placement, lets `contest` measure them, and checks their exclusion.
fn compare(
    name: &str,
    pace: &Pace,
    report: &mut Report,
    (recipes, targets): (&[Recipe], &[Target]),
    contest: impl Fn(&[Deployment]) -> Result<Vec<Score>>,
) -> Result<()> {
    for placement in Placement::BOTH {
        let scores = placement.within(|| {
            let mut field = vec![Cluster::of(3).deploy()?];
            if pace.wants(etcd::NAME) {
                field.extend(report.unless_missing(etcd::deploy())?);
            }
            for recipe in recipes.iter().filter(|_| pace.only != systems::entente::NAME) {
                field.extend(report.unless_missing(redis::deploy(*recipe, Duration::ZERO))?);
            }
            if pace.wants(postgres::NAME) {
                field.extend(report.unless_missing(postgres::deploy(1))?);
            }
            let scores = contest(&field)?;
            field.iter().try_for_each(Deployment::check_exclusion).map(|()| scores)
        })?;
        report.add(name, placement, scores, targets);
    }
    Ok(())
}

const USUAL: &[Recipe] = &[Recipe::Single, Recipe::Redlock];

fn each<'a>(field: &'a [Deployment], task: &Task, clients: &'a [usize]) -> Vec<Contender<'a>> {
    field.iter().map(|system| system.contender(task.clone(), clients)).collect()
}

/// One client, not on the coordinator, locks and unlocks a new name each time.
pub(super) fn remote(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    let targets = [Target(25.0, Some(etcd::NAME)), Target(1.5, None), Target(0.5, Some(ROUND_TRIP))];
    compare(name, pace, report, (USUAL, &targets), |field| {
        let mut contenders = each(field, &Task::NewNames, ONE);
        contenders.push(floor::contender()?);
        interleave(pace, Ending::Together, contenders)
    })
}

/// The same on one name, which our node caches.
pub(super) fn again(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    compare(name, pace, report, (USUAL, &[Target(100.0, None)]), |field| {
        interleave(pace, Ending::Together, each(field, &Task::Alone, ONE))
    })
}

/// Three processes want one name. Only grants that change the owner count.
pub(super) fn contended(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    compare(
        name,
        pace,
        report,
        (&[Recipe::Single, Recipe::Redlock, Recipe::List], &[Target(1.5, None)]),
        |field| {
            let contenders =
                field.iter().map(|system| system.contender(system.contend(Duration::ZERO), THREE));
            interleave(pace, Ending::Together, contenders.collect())
        },
    )
}

/// 64 threads in three processes lock new names. All do as many, or those on our coordinator, who need no
/// message, would do most.
pub(super) fn many(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    compare(name, pace, report, (USUAL, &[Target(5.0, None)]), |field| {
        let mut contenders = each(field, &Task::NewNames, MANY);
        contenders.push(field[0].contender_as("Entente, as tasks", Role::Aside, Task::Multiplexed, MANY));
        let redis = field.iter().find(|system| system.name == "Redis");
        contenders.extend(
            redis.map(|it| it.contender_as("Redis, pipelined", Role::Aside, Task::Multiplexed, MANY)),
        );
        interleave(pace, Ending::EqualShares, contenders)
    })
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
