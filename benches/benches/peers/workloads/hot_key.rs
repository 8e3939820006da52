//! Many callers who all add to one counter.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::contest::{Contender, Ending, Pace, Role, interleave};
use crate::deployment::Deployment;
use crate::process::Placement;
use crate::report::{Report, Target, verdict};
use crate::systems::entente::{self, Cluster};
use crate::systems::{Question, etcd, postgres};
use crate::worker::{Effort, Order, Task};

/// How one is added to the counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Counting {
    /// A transaction on another process's store reads it for update, and writes it.
    Remote,
    /// The same, with a plain read.
    RemotePlain,
    /// A transaction on the replicated store reads it for update, and writes it.
    Replicated,
    /// The quickest way that the replicated store has.
    Atomic,
}

/// A contender, and the books that its rate doesn't show.
struct Entry<'a> {
    name: &'a str,
    role: Role,
    system: &'a Deployment,
    counting: Counting,
    callers: &'a [usize],
    commits: Cell<u64>,
    effort: Cell<Effort>,
}

impl<'a> Entry<'a> {
    fn new(
        name: &'a str,
        role: Role,
        system: &'a Deployment,
        counting: Counting,
        callers: &'a [usize],
    ) -> Self {
        Self { name, role, system, counting, callers, commits: Cell::new(0), effort: Cell::default() }
    }

    fn contender(&self) -> Contender<'_> {
        Contender::new(self.name, self.role, |plan| {
            let tally = self.system.run(&Task::Count(self.counting), self.callers, plan)?;
            self.commits.update(|commits| commits + tally.operations);
            for worker in self.system.workers.borrow_mut().iter_mut() {
                self.effort.set(self.effort.get().and(worker.call(&Order::TakeEffort)?));
            }
            Ok(tally)
        })
    }

    fn tries_per_commit(&self) -> f64 {
        self.effort.get().tries as f64 / self.commits.get() as f64
    }
}

/// Measures the entries, and checks that each system's counter has every commit once.
fn compare(
    name: &str,
    pace: &Pace,
    report: &mut Report,
    entries: &[Entry<'_>],
    target: Target,
) -> Result<()> {
    let scores = interleave(pace, Ending::Together, entries.iter().map(Entry::contender).collect())?;
    report.add(name, Placement::Unpinned, scores, &[target]);
    for entry in entries.iter().filter(|entry| entry.commits.get() > 0) {
        let on_its_system = entries.iter().filter(|other| other.system.name == entry.system.name);
        let commits: u64 = on_its_system.map(|other| other.commits.get()).sum();
        let count = entry.system.workers.borrow_mut()[0].ask(Question::Count(entry.counting))? as u64;
        ensure!(count == commits, "{} has counted {count} after {commits} commits", entry.system.name);
        let (who, tries, slowest) = (entry.name, entry.tries_per_commit(), entry.effort.get().slowest);
        report.note(format!(
            "{name:26} {who:28} {tries:6.2} tries for each commit, slowest call {slowest:.1?}"
        ));
    }
    Ok(())
}

/// 16 and 512 threads of one process, with the counter in another; synced.
pub(super) fn remote(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    const FEW: &str = "Entente, 16 threads";
    let (ours, theirs) = (Cluster::of(2).deploy()?, report.unless_missing(postgres::deploy(1))?);
    let mut entries = vec![
        Entry::new(entente::NAME, Role::Ours, &ours, Counting::Remote, &[512]),
        Entry::new(FEW, Role::Aside, &ours, Counting::Remote, &[16]),
        Entry::new("Entente, plain get", Role::Aside, &ours, Counting::RemotePlain, &[512]),
    ];
    if let Some(theirs) = &theirs {
        theirs.workers.borrow_mut()[0].ask(Question::OpenAccounts)?;
        // In two workers, so that each keeps its connections from one round to the next.
        entries.push(Entry::new(postgres::NAME, Role::Peer, theirs, Counting::Remote, &[0, 512]));
        entries.push(Entry::new("PostgreSQL, 16 threads", Role::Aside, theirs, Counting::Remote, &[16]));
    }
    compare(name, pace, report, &entries, Target(0.667, Some(FEW)))
}

/// 192 threads in three processes, with the counter synced on a majority of three.
pub(super) fn replicated(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    const CALLERS: &[usize] = &[64, 64, 64];
    if !report.has_replica(name) {
        return Ok(());
    }
    let (ours, theirs) =
        (Cluster { replicated: true, ..Cluster::of(3) }.deploy()?, report.unless_missing(etcd::deploy())?);
    let mut entries = vec![
        Entry::new(entente::NAME, Role::Ours, &ours, Counting::Atomic, CALLERS),
        Entry::new("Entente, get_for_update", Role::Aside, &ours, Counting::Replicated, CALLERS),
    ];
    if let Some(theirs) = &theirs {
        entries.push(Entry::new(etcd::NAME, Role::Peer, theirs, Counting::Atomic, CALLERS));
        // A loop does best when it never has to go round.
        entries.push(Entry::new("etcd, one caller", Role::Peer, theirs, Counting::Atomic, &[1]));
    }
    compare(name, pace, report, &entries, Target(10.0, None))?;
    if let queued = &entries[1]
        && queued.commits.get() > 0
    {
        let holds = queued.tries_per_commit() < 2.0 && queued.effort.get().slowest <= Duration::from_secs(1);
        report.note(format!("{name:26} {:28} {}", "under 2 tries, within 1 s", verdict(holds)));
    }
    Ok(())
}
