//! Take the only permit, add one, give it back. Both semaphores are fair, and both are awaited on
//! tokio's runtime; ours is also measured on plain threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use criterion::Criterion;
use entente_mutex_algos::local::Semaphore;
use tokio::runtime::Runtime;

use crate::{Group, crowds, group, race, share};

/// Two steps, so that it loses updates unless the semaphore excludes.
fn bump(count: &AtomicU64) {
    count.store(count.load(Relaxed) + 1, Relaxed);
}

/// `task` is given the semaphore and the count, and how many rounds to do.
fn on_tasks<S, F: Future<Output = ()> + Send + 'static>(
    group: &mut Group<'_>,
    name: &str,
    tasks: u64,
    new: fn(usize) -> S,
    task: impl Fn(Arc<(S, AtomicU64)>, u64) -> F,
) {
    let runtime = Runtime::new().unwrap();
    group.bench_function(name, |bencher| {
        bencher.iter_custom(|total| {
            let (shared, start) = (Arc::new((new(1), AtomicU64::new(0))), Instant::now());
            let spawn = |index| runtime.spawn(task(Arc::clone(&shared), share(total, tasks, index)));
            for handle in (0..tasks).map(spawn).collect::<Vec<_>>() {
                runtime.block_on(handle).unwrap();
            }
            assert_eq!(shared.1.load(Relaxed), total, "an update was lost");
            start.elapsed()
        });
    });
}

pub(crate) fn bench(criterion: &mut Criterion) {
    for workers in crowds() {
        let group = &mut group(criterion, format!("semaphore/{workers}-workers"));
        on_tasks(group, "entente-tasks", workers, Semaphore::new, |shared, rounds| async move {
            for _ in 0..rounds {
                let _permit = shared.0.acquire_async().await;
                bump(&shared.1);
            }
        });
        on_tasks(group, "tokio-tasks", workers, tokio::sync::Semaphore::new, |shared, rounds| async move {
            for _ in 0..rounds {
                let _permit = shared.0.acquire().await.unwrap();
                bump(&shared.1);
            }
        });
        group.bench_function("entente-threads", |bencher| {
            bencher.iter_custom(|total| {
                let (semaphore, count) = (Semaphore::new(1), AtomicU64::new(0));
                let time = race(workers, |index| {
                    for _ in 0..share(total, workers, index) {
                        let _permit = semaphore.acquire();
                        bump(&count);
                    }
                });
                assert_eq!(count.into_inner(), total, "an update was lost");
                time
            });
        });
    }
}
