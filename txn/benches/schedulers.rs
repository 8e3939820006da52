//! Bank transfers under each scheduler, with little and with much contention.
//!
//! A transfer reads two accounts and writes both. The schedulers take turns, so that a slow spell of the machine
//! falls on all of them, and each rate is the median of the rounds. Each run checks, after a restart if there is a
//! log, that the money is all there. An argument picks the workloads whose names contain it.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use entente_io::FileStorage;
use entente_txn::{Concurrency, Durability, Error, Operations, Store, Transaction};

const ROUNDS: usize = 7;
const SLICE: Duration = Duration::from_millis(200);
const SCHEDULERS: [Concurrency; 3] = [Concurrency::Locking, Concurrency::Optimistic, Concurrency::Timestamp];

/// Name, log, threads and accounts.
const WORKLOADS: [(&str, Option<Durability>, u64, u64); 9] = [
    ("memory-1", None, 1, 10_000),
    ("memory-2", None, 2, 10_000),
    ("nosync-1", Some(Durability::Unsynced), 1, 10_000),
    ("nosync-2", Some(Durability::Unsynced), 2, 10_000),
    ("sync-1", Some(Durability::Synced), 1, 10_000),
    ("sync-16", Some(Durability::Synced), 16, 10_000),
    ("hot-nosync-2", Some(Durability::Unsynced), 2, 4),
    ("hot-nosync-16", Some(Durability::Unsynced), 16, 4),
    ("hot-sync-16", Some(Durability::Synced), 16, 4),
];

fn balance(bytes: Vec<u8>) -> i64 {
    i64::from_le_bytes(bytes.try_into().expect("eight bytes"))
}

fn transfer(txn: &mut Transaction, from: u64, to: u64) -> Result<(), Error> {
    let (from, to) = (from.to_be_bytes(), to.to_be_bytes());
    let (debited, credited) = (txn.get("accounts", from)?, txn.get("accounts", to)?);
    txn.put("accounts", from, (debited.map_or(0, balance) - 1).to_le_bytes())?;
    txn.put("accounts", to, (credited.map_or(0, balance) + 1).to_le_bytes())
}

#[derive(Default)]
struct Tally {
    /// Those of a sample of the transfers.
    latencies: Vec<Duration>,
    commits: u64,
    tries: u64,
    /// The transfers per second of each round.
    rates: Vec<f64>,
}

fn client(store: &Store, seed: u64, accounts: u64, stop: &AtomicBool) -> Tally {
    let (mut rng, mut tally) = (fastrand::Rng::with_seed(seed), Tally::default());
    while !stop.load(Ordering::Relaxed) {
        let (from, start) = (rng.u64(..accounts), (tally.commits % 16 == 0).then(Instant::now));
        let to = (from + rng.u64(1..accounts)) % accounts;
        let body = |txn: &mut Transaction| {
            tally.tries += 1;
            transfer(txn, from, to)
        };
        store.transact(body).expect("a transfer");
        tally.latencies.extend(start.map(|start| start.elapsed()));
        tally.commits += 1;
    }
    tally
}

fn run_round(store: &Store, threads: u64, accounts: u64, all: &mut Tally) {
    let (stop, start, before) = (&AtomicBool::new(false), Instant::now(), all.commits);
    thread::scope(|scope| {
        let clients =
            (0..threads).map(|seed| scope.spawn(move || client(store, before + seed, accounts, stop)));
        let clients = Vec::from_iter(clients);
        thread::sleep(SLICE);
        stop.store(true, Ordering::Relaxed);
        for tally in clients.into_iter().map(|client| client.join().expect("a client")) {
            all.latencies.extend(tally.latencies);
            (all.commits, all.tries) = (all.commits + tally.commits, all.tries + tally.tries);
        }
    });
    all.rates.push((all.commits - before) as f64 / start.elapsed().as_secs_f64());
}

fn open(concurrency: Concurrency, log: Option<Durability>, directory: &Path) -> Result<Store, Error> {
    let (builder, directory) =
        (Store::builder().concurrency(concurrency), directory.join(format!("{concurrency:?}")));
    match log {
        Some(log) => builder.durability(log).open(FileStorage::open(directory)?),
        None => Ok(builder.in_memory()),
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    println!(
        "{:14} {:11} {:>11} {:>11} {:>9} {:>9} {:>8}",
        "workload", "scheduler", "transfers/s", "of the best", "median", "p99", "retried"
    );
    for (name, log, threads, accounts) in
        WORKLOADS.into_iter().filter(|workload| workload.0.contains(&filter))
    {
        let (directory, mut field) = (tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?, Vec::new());
        for concurrency in SCHEDULERS {
            let store = open(concurrency, log, directory.path())?;
            store.transact(|txn| {
                (0..accounts).try_for_each(|n| txn.put("accounts", n.to_be_bytes(), 100_i64.to_le_bytes()))
            })?;
            field.push((store, Tally::default()));
        }
        for _ in 0..ROUNDS {
            field.iter_mut().for_each(|(store, tally)| run_round(store, threads, accounts, tally));
        }
        field.iter_mut().for_each(|(_, tally)| tally.rates.sort_by(f64::total_cmp));
        let best = field.iter().map(|(_, tally)| tally.rates[ROUNDS / 2]).fold(0.0, f64::max);

        for (mut store, Tally { mut latencies, commits, tries, rates }) in field {
            if log.is_some() {
                store.close()?;
                store = open(store.concurrency(), log, directory.path())?;
            }
            let money: i64 =
                store.read(|txn| txn.scan("accounts", ..))?.into_iter().map(|row| balance(row.1)).sum();
            assert_eq!(money, 100 * accounts as i64);
            latencies.sort();
            let [median, p99] = [50, 99].map(|percent| latencies[latencies.len() * percent / 100]);
            let (scheduler, rate) = (format!("{:?}", store.concurrency()), rates[ROUNDS / 2]);
            let (share, retried) = (rate / best, 100.0 * (tries - commits) as f64 / tries as f64);
            println!(
                "{name:14} {scheduler:11} {rate:11.0} {share:11.2} {median:9.1?} {p99:9.1?} {retried:7.1}%"
            );
        }
    }
    Ok(())
}
