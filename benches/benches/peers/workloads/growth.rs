//! What locks cost as the cluster, its clients, its locks and its distances grow, and when it is idle.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::contest::{Ending, Pace, Role, interleave};
use crate::deployment::Deployment;
use crate::process::{Placement, Process};
use crate::report::{Report, digits};
use crate::systems::entente::Cluster;
use crate::systems::redis::{self, Recipe};
use crate::systems::{Question, etcd};
use crate::worker::Task;

/// The CPU that the servers use together while nothing happens, and the memory of the largest.
fn at_rest(system: &Deployment, span: Duration) -> Result<String> {
    let workers = system.workers.borrow();
    let processes: Vec<&Process> = match &system.servers[..] {
        [] => workers.iter().map(|worker| &worker.process).collect(),
        servers => servers.iter().map(|server| &server.process).collect(),
    };
    let cpu = || processes.iter().map(|process| process.cpu()).sum::<Result<Duration>>();
    thread::sleep(span / 5);
    let (before, began) = (cpu()?, Instant::now());
    thread::sleep(span);
    let share = cpu()?.saturating_sub(before).div_duration_f64(began.elapsed());
    let memory = processes.iter().try_fold(0.0, |most, process| process.memory().map(|it| it.max(most)))?;
    let (name, count, share) = (system.name, processes.len(), digits(100.0 * share));
    Ok(format!("{name}, {count} idle processes: {share}% of a core together, at most {memory:.1} MiB each"))
}

pub(super) fn idle(_: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    report.note(at_rest(&Cluster::of(3).deploy()?, 10 * pace.slice)?);
    if let Some(theirs) = report.unless_missing(etcd::deploy())? {
        report.note(at_rest(&theirs, 10 * pace.slice)?);
    }
    Ok(())
}

/// Adds the rate of one remote client of `cluster`, on new names.
fn one_client(name: &str, label: &str, cluster: &Deployment, pace: &Pace, report: &mut Report) -> Result<()> {
    let contender = cluster.contender_as(label, Role::Aside, Task::NewNames, &[1]);
    report.add(name, Placement::Unpinned, interleave(pace, Ending::Together, vec![contender])?, &[]);
    cluster.check_exclusion()
}

pub(super) fn processes(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    for nodes in [3, 5, 9, 17, 25] {
        let cluster = Cluster::of(nodes).deploy()?;
        report.note(at_rest(&cluster, 3 * pace.slice)?);
        one_client(name, &format!("{nodes} processes"), &cluster, pace, report)?;
    }
    Ok(())
}

/// All clients are in one process, which isn't the coordinator.
pub(super) fn clients(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    let cluster = Cluster::of(3).deploy()?;
    for (kind, task) in [("threads", Task::NewNames), ("tasks", Task::Multiplexed)] {
        let contenders = [&[1], &[10], &[100], &[1000]].map(|count| {
            cluster.contender_as(&format!("{} {kind}", count[0]), Role::Aside, task.clone(), count)
        });
        report.add(name, Placement::Unpinned, interleave(pace, Ending::EqualShares, contenders.into())?, &[]);
    }
    cluster.check_exclusion()
}

/// The client's own node holds the locks.
pub(super) fn held(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    let cluster = Cluster::of(3).deploy()?;
    for count in [1_000, 10_000, 100_000, 1_000_000] {
        cluster.workers.borrow_mut()[0].ask(Question::Hold(count))?;
        one_client(name, &format!("{count} locks held"), &cluster, pace, report)?;
        let mut workers = cluster.workers.borrow_mut();
        // It fails if one was lost meanwhile.
        workers[0].ask(Question::Hold(count))?;
        let (holder, coordinator) = (workers[0].process.memory()?, workers[2].process.memory()?);
        report.note(format!(
            "{count} locks held: {holder:.1} MiB at the holder, {coordinator:.1} at the coordinator"
        ));
    }
    Ok(())
}

/// Every link takes 1 ms each way.
pub(super) fn delay(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    let delay = Duration::from_millis(1);
    let mut field = vec![Cluster { delay, ..Cluster::of(3) }.deploy()?];
    field.extend(report.unless_missing(redis::deploy(Recipe::Single, delay))?);
    for (label, clients) in [("1", &[1][..]), ("64", &[32, 32])] {
        let contenders = field.iter().map(|system| system.contender(Task::NewNames, clients));
        let scores = interleave(pace, Ending::Together, contenders.collect())?;
        report.add(&format!("{name}, {label} at once"), Placement::Unpinned, scores, &[]);
    }
    field.iter().try_for_each(Deployment::check_exclusion)
}
