//! The verbs that these scripts share.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use entente::replica::internal::with_small_limits;
use entente::replica::{Change, Status, WatchError};
use entente::txn::Error;
use entente::{Operations, Replica, TransactionId};
use entente_sim::{Cluster, Machine, Simulation, Task, sleep, timeout};

/// The lease, and so the store's failover time.
pub(crate) const SECOND: Duration = Duration::from_secs(1);
/// How long a call to the store waits for a majority.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(2);

/// A cluster whose stores are so small that a short run takes many snapshots.
pub(crate) fn replicated(size: u64) -> Simulation {
    entente_sim::cluster(size)
        .configure(|node| node.lease(SECOND).replica(|store| with_small_limits(store).timeout(TIMEOUT)))
}

/// Like [`replicated`] with three voters, but the nodes that are added later keep no copy.
pub(crate) fn three_copies() -> Simulation {
    entente_sim::cluster(3).configure(|node| match node.id().0 {
        1..=3 => node.replica(|store| with_small_limits(store).timeout(TIMEOUT)),
        _ => node,
    })
}

/// Runs a script with one seed, and gives its result.
pub(crate) fn run<T: 'static>(
    simulation: Simulation,
    seed: u64,
    script: impl AsyncFnOnce(Cluster) -> T + 'static,
) -> T {
    let result = Rc::new(RefCell::new(None));
    let slot = result.clone();
    let outcome = simulation.run(seed, async move |cluster| {
        let value = script(cluster).await;
        slot.replace(Some(value));
        Ok(())
    });
    outcome.unwrap_or_else(|violation| panic!("seed {seed}: {violation}"));
    result.take().unwrap()
}

/// Writes one key of the table `t`, with no retry.
pub(crate) async fn put(replica: &Replica, key: &str, value: &str) -> Result<TransactionId, Error> {
    let mut txn = replica.begin();
    txn.put_async("t", key, value).await?;
    let id = txn.id();
    txn.commit_async().await.map(|()| id)
}

/// The result of a task, if it has ended.
pub(crate) async fn finished<T>(task: &mut Task<T>) -> Option<T> {
    timeout(Duration::ZERO, task).await.ok().flatten()
}

pub(crate) trait Script {
    /// A node's copy of the store.
    fn replica(&self, id: u64) -> Replica;

    /// Starts `work` on a node, which goes on beside the script.
    fn begin<T: 'static>(&self, id: u64, work: impl AsyncFnOnce(Replica) -> T + 'static) -> Task<T>;

    /// Waits until every node is ready, and gives the store's leader and the other two of three nodes.
    async fn roles(&self) -> [u64; 3];

    /// Starts a client if `id` is odd, and else a node that joins with no disk. It waits until every node is ready,
    /// and gives the new one's store.
    async fn worker(&self, id: u64) -> Replica;

    /// Cuts one of three voters off from the other two, and from no other node.
    fn partition_from_voters(&self, voter: u64);

    /// The voter that a node with no copy goes through.
    fn gateway(&self, id: u64) -> u64 {
        self.store_status(id).through.expect("it has a gateway").0
    }

    fn store_status(&self, id: u64) -> Status {
        self.replica(id).status().unwrap()
    }

    /// The store's leader, as a node knows it.
    fn leader(&self, id: u64) -> Option<u64> {
        self.store_status(id).leader.map(|leader| leader.0)
    }

    async fn put(&self, id: u64, key: &str, value: &str) -> Result<TransactionId, Error> {
        put(&self.replica(id), key, value).await
    }

    /// A linearizable read.
    async fn get(&self, id: u64, key: &str) -> Result<Option<String>, Error> {
        let value = self.replica(id).begin().get_async("t", key).await?;
        Ok(value.map(|value| String::from_utf8(value).unwrap()))
    }

    /// Commits so many writes, and gives the revision that the last one made.
    async fn write(&self, id: u64, count: usize) -> u64 {
        for _ in 0..count {
            self.put(id, "k", "v").await.unwrap();
        }
        self.replica(id).begin().revision_async().await.unwrap()
    }

    /// Makes 100 revisions, slowly enough that the log is compacted several times.
    async fn churn(&self, id: u64) {
        for round in 0..100 {
            self.put(id, &format!("k{}", round % 20), "v").await.unwrap();
            sleep(SECOND / 100).await;
        }
    }

    /// Starts a watch from `after` on a node, whose result is the first thing that it gives.
    fn watch(&self, id: u64, after: u64) -> Task<Result<Change, WatchError>> {
        self.begin(id, async move |replica| replica.watch("t", .., after)?.wait_async().await)
    }

    /// Lets time pass, and fails if node `id` ever has another leader than `leader`, or none.
    async fn assert_leader_stays(&self, id: u64, leader: u64, span: Duration) {
        let step = Duration::from_micros(500);
        for _ in 0..span.as_micros() / step.as_micros() {
            assert_eq!(self.leader(id), Some(leader), "there was an election");
            sleep(step).await;
        }
    }
}

impl Script for Cluster {
    fn replica(&self, id: u64) -> Replica {
        self.node(id).replica().unwrap().clone()
    }

    fn begin<T: 'static>(&self, id: u64, work: impl AsyncFnOnce(Replica) -> T + 'static) -> Task<T> {
        self.spawn(id, async move |node| work(node.replica().unwrap().clone()).await)
    }

    async fn worker(&self, id: u64) -> Replica {
        self.add(id, if id % 2 == 1 { Machine::client() } else { Machine::joiner().diskless() });
        self.start(id).unwrap();
        self.ready().await;
        self.replica(id)
    }

    fn partition_from_voters(&self, voter: u64) {
        for other in (1..=3).filter(|other| *other != voter) {
            self.cut(voter, other);
            self.cut(other, voter);
        }
    }

    async fn roles(&self) -> [u64; 3] {
        self.ready().await;
        // A new store has a few changes of its own to commit.
        sleep(SECOND).await;
        let leader = self.leader(self.ids()[0].0).expect("there is a leader");
        [leader, leader % 3 + 1, (leader + 1) % 3 + 1]
    }
}
