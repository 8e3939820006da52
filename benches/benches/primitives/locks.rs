//! Lock, add one, unlock.

use criterion::Criterion;
use entente_mutex_algos::local::lock_api::{Mutex, RawMutex};
use entente_mutex_algos::local::{RawTasLock, RawTicketLock, RawTtasLock};

use crate::{Group, crowds, group, race, share};

/// `add` returns the new count.
fn measure<M: Default + Sync>(
    group: &mut Group<'_>,
    name: &str,
    threads: u64,
    add: impl Fn(&M) -> u64 + Sync,
) {
    group.bench_function(name, |bencher| {
        bencher.iter_custom(|total| {
            let mutex = M::default();
            let time = race(threads, |index| (0..share(total, threads, index)).for_each(|_| _ = add(&mutex)));
            assert_eq!(add(&mutex), total + 1, "an update was lost");
            time
        });
    });
}

fn bump(count: &mut u64) -> u64 {
    *count += 1;
    *count
}

fn add<R: RawMutex>(mutex: &Mutex<R, u64>) -> u64 {
    bump(&mut mutex.lock())
}

pub(crate) fn bench(criterion: &mut Criterion) {
    for threads in crowds() {
        let group = &mut group(criterion, format!("lock/{threads}-threads"));
        measure(group, "entente-tas", threads, add::<RawTasLock>);
        measure(group, "entente-ttas", threads, add::<RawTtasLock>);
        measure(group, "entente-ticket", threads, add::<RawTicketLock>);
        measure(group, "std", threads, |mutex: &std::sync::Mutex<u64>| bump(&mut mutex.lock().unwrap()));
        measure(group, "parking_lot", threads, add::<parking_lot::RawMutex>);
        // The ticket lock's true peer: it too serves in order.
        measure(group, "parking_lot-fair", threads, add::<parking_lot::RawFairMutex>);
    }
}
