//! Workers that keep a copy, and then go away.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use entente_sim::{Cluster, Machine, now, sleep};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::{Context, SubscriberExt};

use crate::script::{SECOND, Script, replicated, run};

/// Members cost each other heartbeats, so 48 of them take minutes to simulate. Set `ENTENTE_WORKERS` for more.
fn workers() -> usize {
    std::env::var("ENTENTE_WORKERS").map_or(6, |count| count.parse().unwrap())
}

/// Counts the warnings and errors of the store and of openraft.
struct Warnings(Arc<AtomicUsize>);

impl<S: Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let target = event.metadata().target();
        let is_ours = target.starts_with("openraft") || target.starts_with("entente_replica");
        self.0.fetch_add(usize::from(is_ours), Ordering::Relaxed);
    }
}

/// Ends every worker while the store is written to. It gives how long it took until none was a learner, and the
/// number of warnings in the 15 seconds after the end.
fn end_workers(end: fn(&Cluster, u64)) -> (Duration, usize) {
    let count = Arc::new(AtomicUsize::new(0));
    let level = tracing_subscriber::filter::LevelFilter::from_level(Level::WARN);
    let subscriber = tracing_subscriber::registry().with(level).with(Warnings(count.clone()));
    let _counting = tracing::subscriber::set_default(subscriber);
    run(replicated(3), 1, async move |cluster| {
        let [leader, ..] = cluster.roles().await;
        let ids = 10..10 + workers() as u64;
        for id in ids.clone() {
            cluster.add(id, Machine::joiner().diskless());
            cluster.start(id).unwrap();
        }
        while cluster.store_status(leader).learners.len() < workers() {
            sleep(SECOND / 10).await;
        }
        sleep(SECOND).await;

        count.store(0, Ordering::Relaxed);
        let (ended, mut taken) = (now(), None);
        ids.for_each(|id| end(&cluster, id));
        while now() - ended < 15 * SECOND {
            cluster.put(leader, "k", "v").await.unwrap();
            taken = taken.or(cluster.store_status(leader).learners.is_empty().then(|| now() - ended));
            sleep(SECOND / 10).await;
        }
        (taken.expect("they are still learners"), count.load(Ordering::Relaxed))
    })
}

#[test]
fn workers_with_copies_that_shut_down_are_gone_at_once_and_quietly() {
    let (taken, warnings) = end_workers(|cluster, id| drop(cluster.shutdown(id)));
    assert!(taken < SECOND && warnings <= workers(), "it took {taken:?}, with {warnings} warnings");
}

#[test]
fn workers_with_copies_that_crash_are_gone_after_ten_failover_times_with_a_few_warnings_each() {
    let (taken, warnings) = end_workers(|cluster, id| cluster.crash(id));
    assert!(taken < 12 * SECOND && warnings <= 10 * workers(), "it took {taken:?}, with {warnings} warnings");
}
