//! Memory use. It is a program of its own, so that no other test's allocations are counted.

#![cfg(not(entente_loom))]

use std::alloc::System;
use std::time::Duration;

use entente::{Node, block_on};
use futures_util::future::join_all;

#[global_allocator]
static HEAP: cap::Cap<System> = cap::Cap::new(System, usize::MAX);

/// Queues grow by a few hundred kilobytes with how threads happen to be scheduled, so it takes a million names
/// to tell a byte a name from that. `ENTENTE_NAMES` asks for another number.
#[test]
fn names_that_are_each_locked_once_leave_memory_flat() {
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
