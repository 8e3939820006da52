//! Owners that take locks and keys in any order.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use entente::txn::Policy;
use entente::{Concurrency, Error, Node, Operations, Owner};
use entente_sim::{Machine, now, rng, sleep};

const MILLISECOND: Duration = Duration::from_millis(1);

/// Takes a few of two locks and of two keys on each of two nodes, one at a time.
async fn job(owner: &Owner) -> Result<(), Error> {
    let mut wanted = Vec::from_iter((0..=2).flat_map(|place| [(place, "a"), (place, "b")]));
    rng().shuffle(&mut wanted);
    let (mut txn, mut guards) = (owner.begin(), Vec::new());
    for (place, name) in wanted.drain(..3) {
        match (place, rng().chance(0.8)) {
            (0, _) => guards.push(owner.lock_async(name).await?),
            (_, true) => drop(txn.on(place).get_for_update_async("t", name).await?),
            // This one is waited for at the next read, or at the commit.
            (_, false) => txn.on(place).put_async("t", name, "v").await?,
        }
        sleep(rng().span(Duration::ZERO..=5 * MILLISECOND)).await;
    }
    Ok(txn.commit_async().await?)
}

/// How the jobs of all nodes have fared.
#[derive(Clone, Copy, Default)]
struct Progress {
    last_end: Duration,
    longest_stall: Duration,
    deadlocks: u32,
}

async fn work(node: Node, progress: Rc<Cell<Progress>>) {
    for _ in 0..30 {
        let is_deadlock = match job(&node.owner()).await {
            Err(Error::Deadlock(_)) => true,
            Err(Error::Transaction(error)) if error.is_conflict() => false,
            other => other.map(|()| false).unwrap(),
        };
        progress.update(|it| Progress {
            last_end: now(),
            longest_stall: it.longest_stall.max(now() - it.last_end),
            deadlocks: it.deadlocks + u32::from(is_deadlock),
        });
    }
}

/// A probe is repeated after 500 ms, so a cycle that the first one missed would show as a longer stall.
#[test]
fn every_cycle_of_locks_and_keys_is_broken_by_its_first_probe() {
    let policies =
        [Policy::default(), Policy::WoundWait, Policy::WaitDie].map(|it| (Concurrency::Locking, it));
    for (concurrency, policy) in policies.into_iter().chain([(Concurrency::Timestamp, Policy::default())]) {
        let simulation = entente_sim::cluster(3).configure(move |node| {
            let node = node.concurrency(concurrency).store(|it| it.deadlock_policy(policy));
            // The clients' decisions are logged in the replicated store.
            if node.id().is_client() { node } else { node.replicated() }
        });
        simulation.check(3, async move |cluster| {
            for id in [8, 9] {
                cluster.add(id, Machine::client());
                cluster.start(id).unwrap();
            }
            cluster.ready().await;
            let progress = Rc::new(Cell::new(Progress { last_end: now(), ..Progress::default() }));
            let workers = [1, 1, 2, 3, 3, 8, 9].map(|id| {
                let progress = progress.clone();
                cluster.spawn(id, async move |node| work(node, progress).await)
            });
            for worker in workers {
                worker.await.unwrap();
            }
            let Progress { longest_stall, deadlocks, .. } = progress.get();
            assert!(
                deadlocks > 0 && longest_stall < 200 * MILLISECOND,
                "{concurrency:?}, {policy:?}: {deadlocks}, {longest_stall:?}"
            );
            Ok(())
        });
    }
}
