//! How memory, disk and recovery time grow: with the number of keys, and with updates to fixed keys.
//!
//! Keys and values have 8 bytes each. Each measurement has a process to itself, so that its resident
//! memory is its own; that figure needs Linux.

use std::path::Path;
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use entente_io::FileStorage;
use entente_txn::{Concurrency, Durability, KeyRange, Operations, Store};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const SCHEDULERS: [Concurrency; 3] = [Concurrency::Locking, Concurrency::Optimistic, Concurrency::Timestamp];
const MILLION: u64 = 1_000_000;

fn open(directory: &Path, concurrency: Concurrency) -> Outcome<Store> {
    Ok(Store::builder()
        .concurrency(concurrency)
        .durability(Durability::Unsynced)
        .open(FileStorage::open(directory)?)?)
}

/// Resident memory and disk, in MiB.
fn usage(directory: &Path) -> Outcome<(f64, f64)> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let resident =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next()?.parse().ok());
    let disk: u64 = fs::read_dir(directory)?.map(|file| Ok(file?.metadata()?.len())).sum::<Outcome<_>>()?;
    Ok((resident.unwrap_or(f64::NAN) / 1024.0, disk as f64 / f64::from(1 << 20)))
}

fn load(directory: &Path, keys: u64) -> Outcome {
    let store = open(directory, Concurrency::Optimistic)?;
    for batch in 0..keys / 1000 {
        store.transact(|txn| {
            (batch * 1000..).take(1000).try_for_each(|n| txn.put("t", n.to_be_bytes(), n.to_le_bytes()))
        })?;
    }
    Ok(store.close()?)
}

fn recover(directory: &Path, keys: u64) -> Outcome {
    let start = Instant::now();
    let store = open(directory, Concurrency::Optimistic)?;
    let (time, (memory, disk)) = (start.elapsed().as_secs_f64(), usage(directory)?);
    for from in (0..keys).step_by(100_000) {
        let rows = store.read(|txn| txn.scan("t", KeyRange::from(from.to_be_bytes()..).limit(100_000)))?;
        assert!(rows.len() == 100_000 && rows.iter().zip(from..).all(|(row, n)| row.1 == n.to_le_bytes()));
    }
    let (bytes, nanos) = (memory * f64::from(1 << 20) / keys as f64, time * 1e9 / keys as f64);
    println!("{keys:>10} {memory:>10.0} {bytes:>9.0} {disk:>8.0} {time:>10.2} {nanos:>8.0}");
    Ok(())
}

/// Ten million updates to 10,000 keys, ten to a transaction. Shows the peaks in each fifth of the run.
fn update(directory: &Path, concurrency: Concurrency) -> Outcome {
    let store = open(directory, concurrency)?;
    print!("{:11}", format!("{concurrency:?}"));
    for fifth in 0..5 {
        let mut peak = (0.0_f64, 0.0_f64);
        for first in (fifth * 2 * MILLION..).step_by(10).take(200_000) {
            store.transact(|txn| {
                (first..first + 10)
                    .try_for_each(|n| txn.put("t", (n % 10_000).to_be_bytes(), n.to_le_bytes()))
            })?;
            if first % 100_000 == 0 {
                peak = usage(directory).map(|(memory, disk)| (peak.0.max(memory), peak.1.max(disk)))?;
            }
        }
        print!(" {:>7.1} /{:>3.0}", peak.0, peak.1);
    }
    drop(store);
    let start = Instant::now();
    let rows = open(directory, concurrency)?.read(|txn| txn.scan("t", ..))?;
    assert!(
        rows.into_iter().map(|row| row.1).eq((10 * MILLION - 10_000..10 * MILLION).map(u64::to_le_bytes))
    );
    println!(" {:>10.2}", start.elapsed().as_secs_f64());
    Ok(())
}

fn in_new_processes(steps: &[&str], number: u64) -> Outcome {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    for step in steps {
        let status = Command::new(env::current_exe()?)
            .args([step, &*number.to_string()])
            .arg(directory.path())
            .status()?;
        assert!(status.success(), "{step} failed");
    }
    Ok(())
}

fn main() -> Outcome {
    match &env::args().collect::<Vec<_>>()[..] {
        [_, step, keys, directory] if step == "load" => load(directory.as_ref(), keys.parse()?),
        [_, step, keys, directory] if step == "recover" => recover(directory.as_ref(), keys.parse()?),
        [_, step, at, directory] if step == "update" => {
            update(directory.as_ref(), SCHEDULERS[at.parse::<usize>()?])
        }
        _ => {
            println!("      keys memory MiB bytes/key disk MiB recovery s   ns/key");
            [1, 3, 10]
                .into_iter()
                .try_for_each(|millions| in_new_processes(&["load", "recover"], millions * MILLION))?;
            println!("\nPeak memory / disk in MiB, up to each number of updates to 10,000 keys");
            println!(
                "scheduler      2 million    4 million    6 million    8 million   10 million recovery s"
            );
            (0..3).try_for_each(|at| in_new_processes(&["update"], at))
        }
    }
}
