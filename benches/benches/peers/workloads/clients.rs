//! What a crowd of clients costs three servers, and what its deaths, and the leader's, cost the others.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::faults::kill;
use crate::contest::Pace;
use crate::load::{Plan, Tally, Until, now};
use crate::process::Process;
use crate::report::{Report, digits, verdict};
use crate::systems::entente::{self, Cluster};
use crate::systems::{Question, Spec, etcd};
use crate::worker::{Order, Task, Worker};

/// The descriptors that one of our clients takes in the crowd's process, with some to spare.
const DESCRIPTORS: u64 = 10;
/// How many locks a flooding client asks for at once.
const FLOOD: usize = 16_384;

/// Three servers, the leader last, and what the workers that use them are to be.
struct Stage<'a> {
    servers: Vec<&'a mut Process>,
    crowd: Spec,
    /// The one whose locks are timed.
    bystander: Spec,
    /// The one that waits for a grant after the leader's death.
    survivor: Spec,
}

/// What the servers use together: a percentage of a core, and KiB more for each client than with none.
struct Cost {
    cpu: f64,
    memory: f64,
}

struct Figures {
    idle: Cost,
    holding: Cost,
    quiet_p99: Duration,
    churn_p99: Duration,
    lost_in_churn: i64,
    lost_in_failover: i64,
    failover: Duration,
}

/// Raises the limit on open files, which children inherit, so that one process can have this many clients.
pub(super) fn allow_descriptors(name: &str, clients: usize) -> Result<()> {
    let (hard, needed) = (getrlimit(Resource::Nofile).maximum, DESCRIPTORS * clients as u64);
    ensure!(hard.is_none_or(|hard| hard >= needed), "{name} needs {needed} descriptors: raise `ulimit -Hn`");
    Ok(setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard })?)
}

pub(super) fn crowd(name: &str, pace: &Pace, report: &mut Report, clients: usize) -> Result<()> {
    allow_descriptors(name, clients)?;
    let (mut ours, mut theirs) = (None, None);
    if pace.wants(entente::NAME) {
        let deployment = Cluster::of(3).deploy()?;
        let (ports, mut voters) = (entente::ports_of(&deployment), deployment.workers.borrow_mut());
        let client = Spec::EntenteClient(ports.clone());
        let servers = voters.iter_mut().map(|voter| &mut voter.process).collect();
        let stage =
            Stage { servers, crowd: Spec::EntenteCrowd(ports), bystander: client.clone(), survivor: client };
        ours = Some(stage.measure(clients, pace)?);
    }
    if pace.wants(etcd::NAME)
        && let Some(mut deployment) = report.unless_missing(etcd::deploy())?
    {
        let leader = etcd::leader(&deployment.servers)?;
        deployment.servers.swap(leader, 2);
        let ports = Vec::from_iter(deployment.servers.iter().map(|server| server.port));
        let (bystander, survivor) = (Spec::Etcd(ports[2]), Spec::Etcd(ports[0]));
        let servers = deployment.servers.iter_mut().map(|server| &mut server.process).collect();
        theirs = Some(
            Stage { servers, crowd: Spec::EtcdCrowd(ports), bystander, survivor }.measure(clients, pace)?,
        );
    }
    if ours.is_some() || theirs.is_some() {
        print(name, [ours, theirs], report);
    }
    Ok(())
}

/// How long a bystander waits while another client keeps `FLOOD` requests under way.
pub(super) fn flood(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    if !pace.wants(entente::NAME) {
        return Ok(());
    }
    let (deployment, span) = (Cluster::of(3).deploy()?, Duration::from_secs(pace.rounds as u64));
    let client = Spec::EntenteClient(entente::ports_of(&deployment));
    let (mut bystander, mut flooder) = (Worker::start(client.clone())?, Worker::start(client)?);
    bystander.call::<Duration>(&Order::Sample(span / 4))?;
    let quiet: Duration = bystander.call(&Order::Sample(span))?;

    // Asking again afterwards fails if this lock has been lost.
    bystander.ask(Question::Hold(1))?;
    flooder.call::<()>(&Order::Load(
        Task::Multiplexed,
        FLOOD,
        Plan { until: Until::Time(span), stride: 64 },
    ))?;
    flooder.send(&now())?;
    let flooded: Duration = bystander.call(&Order::Sample(span))?;
    let rate = digits(flooder.receive::<Tally>()?.operations as f64 / span.as_secs_f64());
    bystander.ask(Question::Hold(1))?;
    report.note(format!(
        "{name}: a bystander's p99 is {quiet:.1?}, and {flooded:.1?} beside {rate} locks a second"
    ));
    Ok(())
}

impl Stage<'_> {
    fn measure(mut self, clients: usize, pace: &Pace) -> Result<Figures> {
        // That is 4 s, or 2 s for a quick look: a whole number of an idle client's heartbeats.
        let span = Duration::from_secs(pace.rounds as u64 - 1);
        let (mut bystander, mut survivor) =
            (Worker::start(self.bystander.clone())?, Worker::start(self.survivor.clone())?);
        bystander.call::<Duration>(&Order::Sample(span / 4))?;
        survivor.call::<u64>(&Order::Probe)?;
        let (mut crowd, baseline) = (Worker::start(self.crowd.clone())?, self.memory()?);

        crowd.ask(Question::Connect(clients))?;
        let idle = self.cost(span, baseline, clients)?;
        crowd.ask(Question::HoldOneEach)?;
        let holding = self.cost(span, baseline, clients)?;
        let quiet_p99 = bystander.call(&Order::Sample(2 * span))?;

        // It lasts long enough for the servers to be forgetting dead clients too.
        crowd.send(&Order::Ask(Question::Churn(3 * span)))?;
        sleep(span);
        let churn_p99 = bystander.call(&Order::Sample(2 * span))?;
        let (lost_by_the_dead, lost_before) = (crowd.receive::<i64>()?, crowd.ask(Question::Lost)?);

        survivor.call::<u64>(&Order::Probe)?;
        let (killed, granted) = (kill(self.servers[2]), survivor.call::<u64>(&Order::Probe)?);
        // A lease that the failover has broken takes a while to run out.
        sleep(span);
        Ok(Figures {
            idle,
            holding,
            quiet_p99,
            churn_p99,
            lost_in_churn: lost_by_the_dead + lost_before,
            lost_in_failover: crowd.ask(Question::Lost)? - lost_before,
            failover: Duration::from_nanos(granted - killed),
        })
    }

    fn memory(&self) -> Result<f64> {
        self.servers.iter().map(|server| Ok(1024.0 * server.memory()?)).sum()
    }

    fn cost(&mut self, span: Duration, baseline: f64, clients: usize) -> Result<Cost> {
        let cpu = || self.servers.iter().map(|server| server.cpu()).sum::<Result<Duration>>();
        sleep(span / 2);
        let (before, began) = (cpu()?, Instant::now());
        sleep(span);
        let cpu = 100.0 * cpu()?.saturating_sub(before).div_duration_f64(began.elapsed());
        Ok(Cost { cpu, memory: (self.memory()? - baseline) / clients as f64 })
    }
}

/// A label, how to get the figure, and the most that ours may be.
type Row = (&'static str, fn(&Figures) -> f64, Option<f64>);

const ROWS: [Row; 10] = [
    ("idle: % of a core", |it| it.idle.cpu, None),
    ("idle: KiB for each client", |it| it.idle.memory, None),
    ("holding: % of a core", |it| it.holding.cpu, Some(50.0)),
    ("holding: KiB for each client", |it| it.holding.memory, Some(64.0)),
    ("quiet: bystander's p99, ms", |it| 1e3 * it.quiet_p99.as_secs_f64(), None),
    ("churn: bystander's p99, ms", |it| 1e3 * it.churn_p99.as_secs_f64(), None),
    ("churn: p99 over the quiet one", |it| it.churn_p99.div_duration_f64(it.quiet_p99), Some(2.0)),
    ("churn: locks lost by live clients", |it| it.lost_in_churn as f64, Some(0.0)),
    ("leader killed: locks lost", |it| it.lost_in_failover as f64, Some(0.0)),
    ("leader killed: seconds to a grant", |it| it.failover.as_secs_f64(), Some(1.5)),
];

fn print(name: &str, figures: [Option<Figures>; 2], report: &mut Report) {
    report.note(format!("{name:36} {:>9} {:>9}  target", entente::NAME, etcd::NAME));
    for (label, figure, target) in ROWS {
        let [ours, theirs] = figures.each_ref().map(|it| it.as_ref().map(figure));
        let outcome = ours
            .zip(target)
            .map_or(String::new(), |(ours, most)| format!("  {most}, {}", verdict(ours <= most)));
        let show = |it: f64| if it.fract() == 0.0 { it.to_string() } else { digits(it) };
        let [ours, theirs] = [ours, theirs].map(|it| it.map(show).unwrap_or_default());
        report.note(format!("  {label:34} {ours:>9} {theirs:>9}{outcome}"));
    }
}
