//! The in-process primitives beside std, parking_lot, crossbeam and tokio.
//!
//! `cargo bench -p entente-benches --bench primitives [-- FILTER]`
//!
//! A time is for one operation, whichever thread does it. Every run checks its own result.

mod buffers;
mod locks;
mod semaphores;

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, SamplingMode, Throughput};

type Group<'a> = BenchmarkGroup<'a, WallTime>;

/// Flat sampling makes every sample long enough for its threads to really contend.
fn group(criterion: &mut Criterion, name: String) -> Group<'_> {
    let mut group = criterion.benchmark_group(name);
    group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements(1));
    group
}

/// One thread, one for each core, and more than the cores can run.
fn crowds() -> [u64; 3] {
    let cores = thread::available_parallelism().map_or(2, |cores| cores.get().max(2)) as u64;
    [1, cores, 4 * cores]
}

/// Worker `index`'s part of `total` operations.
fn share(total: u64, workers: u64, index: u64) -> u64 {
    total / workers + u64::from(index < total % workers)
}

/// Runs `work(index)` on each thread, and times them from the first start to the last end.
fn race(threads: u64, work: impl Fn(u64) + Sync) -> Duration {
    let (gate, work) = (&Barrier::new(threads as usize), &work);
    let spans: Vec<_> = thread::scope(|scope| {
        let runner = |index| {
            scope.spawn(move || {
                gate.wait();
                let start = Instant::now();
                work(index);
                (start, Instant::now())
            })
        };
        let runners: Vec<_> = (0..threads).map(runner).collect();
        runners.into_iter().map(|runner| runner.join().unwrap()).collect()
    });
    spans.iter().map(|span| span.1).max().unwrap() - spans.iter().map(|span| span.0).min().unwrap()
}

fn main() {
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(700))
        .nresamples(10_000)
        .configure_from_args();
    locks::bench(&mut criterion);
    semaphores::bench(&mut criterion);
    buffers::bench(&mut criterion);
    criterion.final_summary();
}
