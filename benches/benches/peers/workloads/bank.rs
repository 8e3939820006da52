//! Durable writes: transfers in one store and across two, and replicated puts.

use std::cell::Cell;

use ::entente::Concurrency;
use anyhow::{Result, ensure};

use crate::contest::{Contender, Ending, Pace, Role, interleave};
use crate::load::{self, Client};
use crate::process::{Placement, scratch};
use crate::report::{Report, Target};
use crate::stores::{Bank, Fjall, Ours, Redb, RocksDb};
use crate::systems::entente::{self, Cluster};
use crate::systems::{Question, etcd, hiqlite, postgres};
use crate::worker::Task;

pub(crate) const ACCOUNTS: u32 = 10_000;
pub(crate) const OPENING: i64 = 100;
const MONEY: i64 = ACCOUNTS as i64 * OPENING;

/// Random pairs of different accounts.
pub(crate) struct Pairs(fastrand::Rng);

impl Pairs {
    pub(crate) fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub(crate) fn next(&mut self) -> (u32, u32) {
        let from = self.0.u32(..ACCOUNTS);
        (from, (from + self.0.u32(1..ACCOUNTS)) % ACCOUNTS)
    }
}

/// The schedulers that are shown beside the default, each with its name as a contender.
fn other_schedulers() -> impl Iterator<Item = (String, Concurrency)> {
    let all = [Concurrency::Locking, Concurrency::Optimistic, Concurrency::Timestamp].into_iter();
    all.filter(|it| *it != Concurrency::default()).map(|it| (format!("{}, {it:?}", entente::NAME), it))
}

/// Transfers in an embedded store, synced or not, by a number of threads.
pub(super) fn embedded(
    name: &str,
    pace: &Pace,
    report: &mut Report,
    (synced, threads): (bool, u64),
    target: f64,
) -> Result<()> {
    let directory = scratch()?;
    let place = |name: &str| {
        let place = directory.path().join(name);
        std::fs::create_dir(&place).map(|()| place)
    };
    let mut banks: Vec<(String, Role, Box<dyn Bank>)> = Vec::new();
    banks.push((entente::NAME.into(), Role::Ours, Box::new(Ours::open(&place("ours")?, synced, None)?)));
    if let Some(bank) = report.unless_missing(RocksDb::open(&place("rocksdb")?, synced))? {
        banks.push(("RocksDB".into(), Role::Peer, Box::new(bank)));
    }
    banks.push(("redb".into(), Role::Peer, Box::new(Redb::open(&place("redb")?, synced)?)));
    banks.push(("fjall".into(), Role::Peer, Box::new(Fjall::open(&place("fjall")?, synced)?)));
    for (name, other) in other_schedulers() {
        let bank = Box::new(Ours::open(&place(&name)?, synced, Some(other))?);
        banks.push((name, Role::Aside, bank));
    }

    banks.retain(|bank| pace.wants(&bank.0));

    let mut contenders = Vec::new();
    for (name, role, bank) in &banks {
        bank.fill(ACCOUNTS, OPENING)?;
        let client = |seed| -> Client<'_> {
            let (bank, mut pairs) = (&**bank, Pairs::new(seed));
            Box::new(move || {
                let (from, to) = pairs.next();
                bank.transfer(from, to).map(|()| 1)
            })
        };
        let mut clients = Vec::from_iter((0..threads).map(client));
        contenders.push(Contender::new(name, *role, move |plan| load::run(&mut clients, plan, load::now)));
    }
    let scores = interleave(pace, Ending::Together, contenders)?;
    for (name, _, bank) in &banks {
        let balances = (0..ACCOUNTS).map(|account| bank.balance(account)).collect::<Result<Vec<_>>>()?;
        ensure!(balances.iter().sum::<i64>() == MONEY, "{name} didn't conserve the money");
        ensure!(balances.iter().any(|balance| *balance != OPENING), "{name} moved no money");
    }
    report.add(name, Placement::Unpinned, scores, &[Target(target, None)]);
    Ok(())
}

/// 16 threads move money between two processes, with two-phase commit. Ours run in one of the two.
pub(super) fn across(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    let mut field = vec![Cluster::of(2).deploy()?];
    if pace.wants(postgres::NAME) {
        field.extend(report.unless_missing(postgres::deploy(2))?);
    }
    let mut others = Vec::new();
    for (name, concurrency) in other_schedulers().filter(|(name, _)| pace.wants(name)) {
        others.push((name, Cluster { concurrency, ..Cluster::of(2) }.deploy()?));
    }
    let all = || field.iter().chain(others.iter().map(|(_, system)| system));
    for system in all() {
        system.workers.borrow_mut()[0].ask(Question::OpenAccounts)?;
    }
    let contenders = field.iter().map(|system| system.contender(Task::Transfer, &[16]));
    let aside =
        others.iter().map(|(name, system)| system.contender_as(name, Role::Aside, Task::Transfer, &[16]));
    let scores = interleave(pace, Ending::Together, contenders.chain(aside).collect())?;
    for system in all() {
        let money = system.workers.borrow_mut()[0].ask(Question::Money)?;
        ensure!(money == 2 * MONEY, "{} didn't conserve the money", system.name);
    }
    report.add(name, Placement::Unpinned, scores, &[Target(5.0, None)]);
    Ok(())
}

/// 64 threads in three processes put 256 bytes under new keys, synced on a majority of three.
pub(super) fn replicated(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    if !report.has_replica(name) {
        return Ok(());
    }
    let mut field = vec![Cluster { replicated: true, ..Cluster::of(3) }.deploy()?];
    if pace.wants(etcd::NAME) {
        field.extend(report.unless_missing(etcd::deploy())?);
    }
    if pace.wants(hiqlite::NAME) {
        field.extend(report.unless_missing(hiqlite::deploy())?);
    }
    let puts = vec![Cell::new(0); field.len()];
    let contenders = field.iter().zip(&puts).map(|(system, puts)| {
        let role = if system.name == entente::NAME { Role::Ours } else { Role::Peer };
        let task = if system.name == hiqlite::NAME { Task::Multiplexed } else { Task::Put };
        Contender::new(system.name, role, move |plan| {
            system.run(&task, &[22, 21, 21], plan).inspect(|tally| puts.update(|it| it + tally.operations))
        })
    });
    let scores = interleave(pace, Ending::Together, contenders.collect())?;
    for (system, puts) in field.iter().zip(puts) {
        let (keys, puts) = (system.workers.borrow_mut()[0].ask(Question::Keys)? as u64, puts.get());
        ensure!(keys == puts, "{} has {keys} keys after {puts} puts", system.name);
    }
    report.add(
        name,
        Placement::Unpinned,
        scores,
        &[Target(4.0, Some(etcd::NAME)), Target(1.5, Some(hiqlite::NAME))],
    );
    Ok(())
}
