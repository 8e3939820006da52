//! Memory use. It is a program of its own, so that no other test's allocations are counted.

#![cfg(not(entente_loom))]

use std::alloc::System;
use std::sync::Mutex;
use std::time::Duration;

use entente::{Node, block_on};
use futures_util::future::join_all;

#[global_allocator]
static HEAP: cap::Cap<System> = cap::Cap::new(System, usize::MAX);
/// Each test holds it, for the same reason.
static ALONE: Mutex<()> = Mutex::new(());

/// Queues grow by a few hundred kilobytes with how threads happen to be scheduled, so it takes a million names
/// to tell a byte a name from that. `ENTENTE_NAMES` asks for another number.
#[test]
fn names_that_are_each_locked_once_leave_memory_flat() {
    let _alone = ALONE.lock();
    let names = std::env::var("ENTENTE_NAMES").map_or(1_000_000, |names| names.parse::<usize>().unwrap());
    let cluster = Node::local_cluster_with(2, |it| it.lease(Duration::from_secs(10))).unwrap();
    let lock_each = |thousands: std::ops::Range<usize>| {
        for thousand in thousands {
            let requests = (0..1000).map(|at| cluster[thousand % 2].lock_async(&format!("{thousand}/{at}")));
            assert!(block_on(join_all(requests)).iter().all(Result::is_ok));
        }
        // Releases don't wait, so some may still be on their way. These requests queue behind them.
        cluster.iter().for_each(|node| drop(node.lock("last").unwrap()));
        HEAP.allocated()
    };
    let (warm, after) = (lock_each(0..names / 10_000), lock_each(names / 10_000..names / 1000));
    assert!(after < warm + names * 9 / 10, "from {warm} to {after} bytes, which is over a byte a name");
}

/// Half of the manual's bound for a store with little data, in MiB. The rest is for what the allocator keeps.
#[cfg(feature = "replica")]
const HALF_THE_BOUND: usize = 128;

/// The most MiB that each of three replicas has allocated after any of `rounds` rounds, in which each of `writers`
/// keys is given a value of `length` bytes.
#[cfg(feature = "replica")]
fn most_while_overwriting(length: usize, writers: u32, rounds: u32) -> usize {
    use entente::Operations;

    let (_alone, directory) = (ALONE.lock(), tempfile::tempdir().unwrap());
    let (path, before) = (directory.path().to_owned(), HEAP.allocated());
    let cluster = Node::local_cluster_with(3, move |node| {
        let directory = path.join(node.id().to_string());
        node.data_dir(directory)
            .lease(Duration::from_secs(10))
            .replica(|it| it.timeout(Duration::from_secs(60)))
    });
    let (cluster, value) = (cluster.unwrap(), &vec![7; length]);
    let replica = cluster[0].replica().unwrap();
    let round = |_| {
        let put = |key: u32| {
            replica.transact_async(async move |txn| txn.put_async("t", key.to_be_bytes(), value).await)
        };
        block_on(join_all((0..writers).map(put))).into_iter().for_each(Result::unwrap);
        HEAP.allocated().saturating_sub(before)
    };
    (0..rounds).map(round).max().unwrap() / (3 << 20)
}

#[cfg(feature = "replica")]
#[test]
fn a_replicated_value_of_4_mb_that_is_overwritten_200_times_stays_within_the_bound() {
    let most = most_while_overwriting(4_000_000, 1, 200);
    assert!(most < HALF_THE_BOUND, "{most} MiB");
}

#[cfg(feature = "replica")]
#[test]
fn replicated_values_of_8_bytes_that_are_overwritten_stay_within_the_bound() {
    let most = most_while_overwriting(8, 500, 240);
    assert!(most < HALF_THE_BOUND, "{most} MiB");
}
