//! What a wait costs as unrelated waiters pile up, what a long chain costs, and the uncontended path.
//!
//! `cargo bench -p entente-deadlock --bench waits`

use std::hint::black_box;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use entente_deadlock::{Need, Policy, Reason, ResourceTable, Standing, WaitForGraph, sync};

const CHAIN: u64 = 100_000;

fn age(owner: &u64) -> Standing {
    Standing::new(*owner)
}

/// Nanoseconds per call, in the best of many batches, each shorter than a time slice.
fn time(mut call: impl FnMut(u64)) -> f64 {
    const CALLS: u64 = 1000;
    let batch = |batch: u64| {
        let start = Instant::now();
        (batch * CALLS..(batch + 1) * CALLS).for_each(&mut call);
        start.elapsed().as_nanos() as f64 / CALLS as f64
    };
    (0..200).map(batch).fold(f64::INFINITY, f64::min)
}

/// Owners 3n, 3n+1 and 3n+2 have no edges to any others. The first waits for the second, and the wait
/// that is timed is the second's for the third: somebody waits for the waiter, so there is a search.
fn graph_wait(waiters: u64, spread: u64) -> f64 {
    let mut graph = WaitForGraph::new();
    (0..waiters).for_each(|n| graph.set_wait(3 * n, 0, [3 * n + 1]));
    time(|call| {
        let owner = 3 * (call * 7919 % spread) + 1;
        assert!(Policy::default().decide(&mut graph, owner, 0, [owner + 1], age).is_empty());
        graph.stop_waiting(&owner, &0);
    })
}

fn table_wait(waiters: u64, spread: u64) -> f64 {
    let mut table = ResourceTable::new(Policy::default());
    for (owner, resource) in
        (0..waiters).flat_map(|n| [(1, 1), (2, 2), (0, 1)].map(|(o, r)| (3 * n + o, 3 * n + r)))
    {
        table.request(owner, resource, Need::Exclusive, age).unwrap();
    }
    while table.next_outcome().is_some() {}
    time(|call| {
        let owner = 3 * (call * 7919 % spread) + 1;
        let ticket = table.request(owner, owner + 1, Need::Exclusive, age).unwrap();
        assert!(table.cancel(&owner, ticket));
    })
}

/// The time to build a chain, and then to find the cycle that closes it.
fn chain(mut wait: impl FnMut(u64, u64) -> Option<usize>) -> (Duration, Duration) {
    let start = Instant::now();
    assert!((1..CHAIN).all(|owner| wait(owner, owner - 1).is_none()));
    let built = start.elapsed();
    assert_eq!(wait(0, CHAIN - 1), Some(CHAIN as usize));
    (built, start.elapsed() - built)
}

fn main() -> ExitCode {
    let mut flat = true;
    println!(
        "{:<44}{:>10}{:>10}{:>10}",
        "ns per wait, with unrelated waiters:", "1,000", "10,000", "100,000"
    );
    for (name, cost) in [("WaitForGraph", graph_wait as fn(u64, u64) -> f64), ("ResourceTable", table_wait)] {
        let same = [1000, 10_000, 100_000].map(|waiters| cost(waiters, 1000));
        // Spreading the waits over everyone adds no work, but it does miss the processor's caches.
        let spread = [1000, 10_000, 100_000].map(|waiters| cost(waiters, waiters));
        for (by, [a, b, c]) in [("by the same 1,000 owners", same), ("by all in turn", spread)] {
            println!("{:<44}{a:>10.0}{b:>10.0}{c:>10.0}", format!("{name}, {by}"));
        }
        flat &= same[2] < 2.0 * same[0];
    }

    let mut graph = WaitForGraph::new();
    let in_graph = chain(|owner, blocker| graph.wait(owner, (), [blocker]).map(|cycle| cycle.waits().len()));
    let mut table = ResourceTable::new(Policy::default());
    (0..CHAIN).for_each(|owner| _ = table.request(owner, owner, Need::Exclusive, age));
    let in_table = chain(|owner, resource| {
        table.request(owner, resource, Need::Exclusive, age).unwrap();
        std::iter::from_fn(|| table.next_outcome()).find_map(|(_, outcome)| match outcome {
            Err(Reason::Deadlock(cycle)) => Some(cycle.waits().len()),
            _ => None,
        })
    });
    println!();
    for (name, (built, closed)) in [("WaitForGraph", in_graph), ("ResourceTable", in_table)] {
        println!("{name}: a chain of {CHAIN} built in {built:.1?}, its cycle found in {closed:.1?}");
    }

    let (ours, plain) = (sync::Mutex::new("counter", 0u64), parking_lot::Mutex::new(0u64));
    let (ours, plain) = (time(|_| *ours.lock().unwrap() += 1), time(|_| *black_box(&plain).lock() += 1));
    println!(
        "\nuncontended lock and unlock: {ours:.0} ns (parking_lot, which detects nothing: {plain:.0} ns)"
    );

    if !flat {
        eprintln!("the cost per wait more than doubled");
    }
    if flat { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
