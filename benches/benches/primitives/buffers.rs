//! Pass numbers from producers to consumers, with blocking calls.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, mpsc};

use criterion::Criterion;
use entente_mutex_algos::local::BoundedBuffer;

use crate::{Group, group, race, share};

/// `produce(n)` sends the numbers below `n`, and `consume(n)` returns the sum of `n` received.
fn measure(
    group: &mut Group<'_>,
    name: &str,
    (producers, consumers): (u64, u64),
    produce: impl Fn(u64) + Sync,
    consume: impl Fn(u64) -> u64 + Sync,
) {
    group.bench_function(name, |bencher| {
        bencher.iter_custom(|total| {
            let received = AtomicU64::new(0);
            let time = race(producers + consumers, |index| match index.checked_sub(producers) {
                None => produce(share(total, producers, index)),
                Some(index) => _ = received.fetch_add(consume(share(total, consumers, index)), Relaxed),
            });
            let sent: u64 = (0..producers).flat_map(|index| 0..share(total, producers, index)).sum();
            assert_eq!(received.into_inner(), sent, "an item was lost or repeated");
            time
        });
    });
}

pub(crate) fn bench(criterion: &mut Criterion) {
    for (sides, capacity) in [((1, 1), 1024), ((4, 1), 1024), ((4, 4), 1024), ((1, 1), 1)] {
        let group = &mut group(criterion, format!("buffer/{}-to-{}-of-{capacity}", sides.0, sides.1));

        let buffer = BoundedBuffer::new(capacity);
        let produce = |n| (0..n).for_each(|item| buffer.push(item).unwrap());
        measure(group, "entente", sides, produce, |n| (0..n).map(|_| buffer.pop().unwrap()).sum());

        let (sender, receiver) = crossbeam_channel::bounded(capacity);
        let produce = |n| (0..n).for_each(|item| sender.send(item).unwrap());
        measure(group, "crossbeam", sides, produce, |n| (0..n).map(|_| receiver.recv().unwrap()).sum());

        if sides.1 == 1 {
            let (sender, receiver) = mpsc::sync_channel(capacity);
            // Locked once for a whole run, only to lend the receiver to the consumer's thread.
            let receiver = Mutex::new(receiver);
            let produce = |n| (0..n).for_each(|item| sender.send(item).unwrap());
            measure(group, "std", sides, produce, |n| receiver.lock().unwrap().iter().take(n as usize).sum());
        }
    }
}
