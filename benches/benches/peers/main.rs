//! Entente beside etcd, ZooKeeper, Redis, PostgreSQL, hiqlite, RocksDB, redb, fjall and crossbeam, in one run. It needs
//! Linux.
//!
//! `cargo bench --bench peers [-- [--short] [FILTER...]]`
//!
//! A filter picks the workloads whose names contain it. `growth`, `hot-key`, `memory`, `algorithms`, `crowd`,
//! `tls`, `shards`, `expiry` and `soak` run only when they are asked for. `docs/performance.md` gives the method and
//! figures.

mod chart;
mod contest;
mod deployment;
mod floor;
mod load;
mod process;
mod relay;
mod report;
mod stores;
mod systems;
mod witness;
mod worker;
mod workloads;

use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Result, bail, ensure};
use clap::Parser;

use self::contest::Pace;
use self::report::Report;
use self::workloads::{ALL, ON_REQUEST};

#[derive(Parser)]
#[command(name = "peers")]
struct Flags {
    /// Runs only the workloads whose names contain one of these.
    filters: Vec<String>,
    /// Takes a quick look, in about a fifth of the time.
    #[arg(long)]
    short: bool,
    /// Measures only the contender of this name, as for a profile. It may be given several times.
    #[arg(long)]
    only: Vec<String>,
    #[arg(long, hide = true)]
    worker: bool,
    /// Cargo adds this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let Flags { filters, short, only, worker, bench } = Flags::parse();
    if worker {
        return worker::serve();
    } else if !bench {
        println!("peers: this is a benchmark; run it with `cargo bench --bench peers`");
        return Ok(());
    }
    let known = || ALL.iter().chain(ON_REQUEST).map(|(name, _)| *name);
    if let Some(filter) = filters.iter().find(|filter| !known().any(|name| name.contains(*filter))) {
        bail!("no workload matches `{filter}`; there are {}", Vec::from_iter(known()).join(", "));
    }
    let chosen =
        ALL.iter().filter(|(name, _)| filters.is_empty() || filters.iter().any(|it| name.contains(it)));
    let asked_for = ON_REQUEST.iter().filter(|(name, _)| {
        filters.iter().any(|it| name.contains(it) && !ALL.iter().any(|(usual, _)| usual.contains(it)))
    });
    let workloads = Vec::from_iter(chosen.chain(asked_for));

    let (rounds, slice) = if short { (3, 150) } else { (5, 600) };
    let pace = Pace { rounds, slice: Duration::from_millis(slice), only };
    let floor = if pace.only.is_empty() { floor::measure()? } else { Vec::new() };
    let (began, mut report) = (Instant::now(), Report::new(floor));
    for (at, (name, run)) in workloads.iter().enumerate() {
        eprintln!("[{}/{}] {name}, at {} s", at + 1, workloads.len(), began.elapsed().as_secs());
        run(name, &pace, &mut report)?;
    }
    report.print();

    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().expect("it lies in the target directory");
    if report.has_ratios() {
        fs::write(target.join("peers.tsv"), report.tsv())?;
        fs::write(target.join("peers.svg"), chart::draw(&report))?;
        println!(
            "Wrote peers.tsv and peers.svg in {}, after {} s.",
            target.display(),
            began.elapsed().as_secs()
        );
    }
    ensure!(!report.is_empty(), "nothing was measured");
    Ok(())
}
