//! Whether memory, threads, descriptors and disk stay level while clients come and go and use everything.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle, sleep};
use std::time::{Duration, Instant};
use std::{fs, process};

use anyhow::{Result, ensure};
use entente::{Node, Operations, Table};
use tokio::runtime::{Builder, Runtime};

use super::bank::{ACCOUNTS, OPENING, Pairs};
use crate::contest::Pace;
use crate::deployment::Deployment;
use crate::process::mebibytes;
use crate::report::Report;
use crate::systems::entente::{Client, Cluster, Holder, ports_of};
use crate::systems::{Name, Question, Session, Tenant};

const CLIENTS: usize = 20;
const SHARDS: u32 = 256;
const SAMPLES: u32 = 20;
/// How often the oldest client is replaced.
const CHURN: Duration = Duration::from_secs(2);
/// A client's rest after each round of work.
const REST: Duration = Duration::from_millis(20);
const COUNTS: Table<u32, i64> = Table::new("counts");

static ROUNDS: AtomicU64 = AtomicU64::new(0);

/// A client, with a thread that works and a task that holds shards.
struct User {
    holder: Holder,
    is_leaving: Arc<AtomicBool>,
    work: JoinHandle<Result<()>>,
}

impl User {
    fn start(ports: &[u16], executor: &Runtime) -> Result<Self> {
        let (holder, is_leaving) = (Holder::connect(ports, 0)?, Arc::<AtomicBool>::default());
        let mut shards = holder.node.shards("soak", SHARDS)?;
        executor.spawn(async move {
            while let Ok(shard) = shards.wait_async().await {
                tokio::spawn(async move { shard.wait_for_hand_over_async().await });
            }
        });
        let (node, leaves) = (holder.node.clone(), is_leaving.clone());
        Ok(Self { holder, is_leaving, work: thread::spawn(move || work(&node, &leaves)) })
    }

    /// It shuts down, or dies without a word while it has its shards and cached locks.
    fn end(self, dies: bool) -> Result<()> {
        self.is_leaving.store(true, Relaxed);
        self.work.join().expect("it doesn't panic")?;
        let node = self.holder.node.clone();
        dies.then(|| self.holder.die());
        node.shutdown();
        Ok(())
    }
}

fn work(node: &Node, is_leaving: &AtomicBool) -> Result<()> {
    let (mut name, mut bank, replica) = (Name::new(), Client::of(node.clone()), node.replica()?);
    let (mut pairs, own) = (Pairs::new(name.owner()), name.next().to_owned());
    while !is_leaving.load(Relaxed) {
        for _ in 0..4 {
            let (from, to) = pairs.next();
            drop((node.lock(name.next())?, node.lock(&own)?));
            bank.transfer([from, to], if from < to { 1 } else { -1 })?;
        }
        let counter = pairs.next().0 % 1000;
        let (guard, key) = (node.lock(&format!("count-{counter}"))?, name.next());
        replica.transact(|txn| {
            txn.fence(&guard)?;
            let count = COUNTS.get(txn, &counter)?.unwrap_or(0);
            COUNTS.put(txn, &counter, &(count + 1))?;
            txn.put("recent", key, [7; 256])?;
            txn.expire("recent", key, Duration::from_secs(10))
        })?;
        drop(guard);
        ROUNDS.fetch_add(1, Relaxed);
        sleep(REST);
    }
    Ok(())
}

/// A process's memory in MiB, its threads and its descriptors.
fn usage(id: u32) -> Result<String> {
    let count = |folder| fs::read_dir(format!("/proc/{id}/{folder}")).map(Iterator::count);
    Ok(format!(
        "{:.0} MiB, {} threads, {} descriptors",
        mebibytes(id, "VmRSS:")?,
        count("task")?,
        count("fd")?
    ))
}

fn size_of_files(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| size_of_files(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}

fn sample(voters: &Deployment) -> Result<String> {
    let ids = Vec::from_iter(voters.workers.borrow().iter().map(|worker| worker.process.child.id()));
    let each = ids.into_iter().map(usage).collect::<Result<Vec<_>>>()?.join("; ");
    let disk = size_of_files(voters.directory.path()) >> 20;
    Ok(format!("voters: {each}; their disks: {disk} MiB; clients: {}", usage(process::id())?))
}

pub(super) fn soak(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    let voters = Cluster { replicated: true, ..Cluster::of(3) }.deploy()?;
    voters.workers.borrow_mut()[0].ask(Question::OpenAccounts)?;
    let (ports, executor) = (ports_of(&voters), Builder::new_multi_thread().worker_threads(1).build()?);
    let mut users = (0..CLIENTS).map(|_| User::start(&ports, &executor)).collect::<Result<VecDeque<_>>>()?;
    // That is a minute at the usual pace.
    let (began, period, mut replaced) = (Instant::now(), 100 * pace.slice, 0);
    for nth in 1..=SAMPLES {
        while began.elapsed() < nth * period {
            replaced += 1;
            users.pop_front().expect("there are clients").end(replaced % 2 == 0)?;
            users.push_back(User::start(&ports, &executor)?);
            sleep(CHURN);
        }
        println!("{name}: after {:.0?}, {} rounds: {}", nth * period, ROUNDS.load(Relaxed), sample(&voters)?);
    }
    users.into_iter().try_for_each(|user| user.end(false))?;
    let counts = Holder::connect(&ports, 0)?.node.replica()?.read(|txn| COUNTS.scan(txn, .., None))?;
    let counted: i64 = counts.iter().map(|(_, count)| count).sum();
    let (rounds, money) = (ROUNDS.load(Relaxed), voters.workers.borrow_mut()[0].ask(Question::Money)?);
    ensure!(counted as u64 == rounds, "{rounds} rounds were counted as {counted}");
    ensure!(money == 2 * i64::from(ACCOUNTS) * OPENING, "the money wasn't conserved");
    report.note(format!("{name}: {rounds} rounds of work, and {replaced} clients replaced"));
    Ok(())
}
