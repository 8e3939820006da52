//! Bank transfers under each scheduler, with little and with much contention.
//!
//! A transfer reads two accounts and writes both. Each run checks, after a restart if there is a log,
//! that the money is all there. An argument picks the workloads whose names contain it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use entente_io::FileStorage;
use entente_txn::{Concurrency, Durability, Error, Operations, Store, Transaction};

const RUN: Duration = Duration::from_secs(1);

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

/// Returns the latencies of a sample of transfers, and the numbers of transfers and of tries.
fn client(store: &Store, seed: u64, accounts: u64, stop: &AtomicBool) -> (Vec<Duration>, u64, u64) {
    let (mut rng, mut latencies, mut commits, mut tries) = (fastrand::Rng::with_seed(seed), Vec::new(), 0, 0);
    while !stop.load(Ordering::Relaxed) {
        let (from, start) = (rng.u64(..accounts), (commits % 16 == 0).then(Instant::now));
        let to = (from + rng.u64(1..accounts)) % accounts;
        let body = |txn: &mut Transaction| {
            tries += 1;
            transfer(txn, from, to)
        };
        store.transact(body).expect("a transfer");
        latencies.extend(start.map(|start| start.elapsed()));
        commits += 1;
    }
    (latencies, commits, tries)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    println!(
        "{:14} {:11} {:>11} {:>9} {:>9} {:>8}",
        "workload", "scheduler", "transfers/s", "median", "p99", "retried"
    );
    for (name, log, threads, accounts) in
        WORKLOADS.into_iter().filter(|workload| workload.0.contains(&filter))
    {
        for concurrency in [Concurrency::Locking, Concurrency::Optimistic, Concurrency::Timestamp] {
            let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
            let open = || match (Store::builder().concurrency(concurrency), log) {
                (builder, Some(log)) => builder.durability(log).open(FileStorage::open(directory.path())?),
                (builder, None) => Ok(builder.in_memory()),
            };
            let (mut store, stop) = (open()?, AtomicBool::new(false));
            store.transact(|txn| {
                (0..accounts).try_for_each(|n| txn.put("accounts", n.to_be_bytes(), 100_i64.to_le_bytes()))
            })?;
            let start = Instant::now();
            let results: Vec<_> = thread::scope(|scope| {
                let (store, stop) = (&store, &stop);
                let clients = Vec::from_iter(
                    (0..threads).map(|seed| scope.spawn(move || client(store, seed, accounts, stop))),
                );
                thread::sleep(RUN);
                stop.store(true, Ordering::Relaxed);
                clients.into_iter().map(|client| client.join().expect("a client")).collect()
            });
            let (commits, tries) =
                results.iter().fold((0, 0), |sum, result| (sum.0 + result.1, sum.1 + result.2));
            let rate = commits as f64 / start.elapsed().as_secs_f64();
            let mut latencies: Vec<_> = results.into_iter().flat_map(|result| result.0).collect();
            latencies.sort();
            let [median, p99] = [50, 99].map(|percent| latencies[latencies.len() * percent / 100]);

            if log.is_some() {
                store.close()?;
                store = open()?;
            }
            let money: i64 =
                store.read(|txn| txn.scan("accounts", ..))?.into_iter().map(|row| balance(row.1)).sum();
            assert_eq!(money, 100 * accounts as i64);
            let (scheduler, retried) =
                (format!("{concurrency:?}"), 100.0 * (tries - commits) as f64 / tries as f64);
            println!("{name:14} {scheduler:11} {rate:11.0} {median:9.1?} {p99:9.1?} {retried:7.1}%");
        }
    }
    Ok(())
}
