//! How long it takes to get over a dead leader, one that leaves, and a deadlock.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::process::Signal;

use crate::contest::{Pace, time_by_turns};
use crate::deployment::Deployment;
use crate::load::now;
use crate::process::{Placement, Process};
use crate::report::{Report, Target};
use crate::systems::entente::{self, Cluster};
use crate::systems::{Name, Question, Spec, etcd, postgres};
use crate::worker::{Order, Taken, Worker};

/// Lets a cluster settle, and for a random time, so that what follows falls anywhere between heartbeats.
fn settle() {
    thread::sleep(Duration::from_micros(300_000 + fastrand::Rng::with_seed(now()).u64(..100_000)));
}

/// Has `end` get rid of our leader and say when. Times the next grant, and brings the node back.
fn replace_our_leader(ours: &Deployment, end: impl FnOnce(&mut Worker) -> Result<u64>) -> Result<Duration> {
    let mut workers = ours.workers.borrow_mut();
    let [survivor, .., leader] = &mut workers[..] else { unreachable!("there are three") };
    survivor.call::<u64>(&Order::Probe)?;
    settle();
    let (ended, granted) = (end(leader)?, survivor.call::<u64>(&Order::Probe)?);
    leader.process.stop();
    *leader = Worker::start(leader.spec.clone())?;
    drop(workers);
    entente::put_leader_last(ours)?;
    Ok(Duration::from_nanos(granted - ended))
}

pub(super) fn kill(process: &mut Process) -> u64 {
    let at = now();
    process.stop();
    at
}

fn replace_etcds_leader(theirs: &mut Deployment) -> Result<Duration> {
    let leader = etcd::leader(&theirs.servers)?;
    let mut client = Worker::start(Spec::Etcd(theirs.servers[(leader + 1) % 3].port))?;
    client.call::<u64>(&Order::Probe)?;
    settle();
    let server = &mut theirs.servers[leader];
    let (killed, granted) = (kill(&mut server.process), client.call::<u64>(&Order::Probe)?);
    let log = theirs.directory.path().join("restarted.log");
    server.process = Process::serve(&mut server.command, Signal::KILL, &log, server.port)?;
    Ok(Duration::from_nanos(granted - killed))
}

fn names(field: &[Deployment]) -> Vec<&'static str> {
    field.iter().map(|system| system.name).collect()
}

/// From SIGKILL of the leader to the next grant. Our lease and etcd's election timeout are both 1 s.
pub(super) fn failover(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    let mut field = vec![Cluster::of(3).deploy()?];
    field.extend(report.unless_missing(etcd::deploy())?);
    let scores = time_by_turns(&names(&field), 6 * pace.rounds - 15, |at| {
        Ok(vec![match at {
            0 => replace_our_leader(&field[at], |leader| Ok(kill(&mut leader.process)))?,
            _ => replace_etcds_leader(&mut field[at])?,
        }])
    })?;
    report.add(name, Placement::Unpinned, scores, &[Target(1.05, None)]);
    Ok(())
}

/// From the leader's call of `shutdown` to the next grant.
pub(super) fn handover(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    let ours = Cluster::of(3).deploy()?;
    let scores = time_by_turns(&[ours.name], 3 * pace.rounds, |_| {
        Ok(vec![replace_our_leader(&ours, |leader| Ok(leader.ask(Question::Leave)? as u64))?])
    })?;
    report.add(name, Placement::Unpinned, scores, &[]);
    Ok(())
}

/// From the request that closes a cycle of two, across processes, to its victim's error.
pub(super) fn deadlock(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    let mut field = vec![Cluster::of(3).deploy()?];
    field.extend(report.unless_missing(postgres::deploy(1))?);
    let scores = time_by_turns(&names(&field), pace.rounds, |at| {
        (0..if at == 0 { 40 } else { 1 }).map(|_| cycle(&mut field[at].workers.borrow_mut())).collect()
    })?;
    report.add(name, Placement::Unpinned, scores, &[Target(200.0, None)]);
    Ok(())
}

fn cycle(workers: &mut [Worker]) -> Result<Duration> {
    let ([first, second, ..], mut name) = (workers, Name::new()) else { unreachable!("there are three") };
    let [a, b] = [(); 2].map(|()| Order::Lock(name.next().into()));
    first.call::<Taken>(&a)?;
    second.call::<Taken>(&b)?;
    first.send(&b)?;
    thread::sleep(Duration::from_millis(5));
    let (closing, waiting) = (second.call::<Taken>(&a)?, first.receive::<Taken>()?);
    ensure!(closing.deadlocked != waiting.deadlocked, "a deadlock must have exactly one victim");
    first.call::<()>(&Order::Unlock)?;
    second.call::<()>(&Order::Unlock)?;
    let broken = if closing.deadlocked { closing.ended } else { waiting.ended };
    Ok(Duration::from_nanos(broken - closing.began.max(waiting.began)))
}
