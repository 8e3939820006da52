//! The threads and tasks that calls to participants take.

use std::future::pending;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Waker;
use std::time::{Duration, SystemTime};

use entente_core::runtime::{Handle, Runtime, Task, TaskKind, Threads, TimerId};
use entente_core::wait::block_on;
use entente_core::{Clock, Member, NodeId, Time};
use entente_io::{LocalNetwork, MemoryStorage};
use entente_txn::commit::{Coordinator, Fault, Outcome, Participant};
use entente_txn::internal::{CoordinatorControl, DecisionLog, NodeSetup, attach, start_coordinator};
use entente_txn::{Error, TransactionId, Vote};
use parking_lot::{Condvar, Mutex};

/// A database with one row, which each transaction locks as it prepares, blocking its thread until it can.
#[derive(Clone, Default)]
struct OneRow(Arc<(Mutex<Row>, Condvar)>);

#[derive(Default)]
struct Row {
    holder: Option<TransactionId>,
    blocked: usize,
    most_blocked: usize,
}

impl OneRow {
    fn unlock(&self, id: TransactionId) -> Result<(), Fault> {
        self.0.0.lock().holder.take_if(|holder| *holder == id);
        self.0.1.notify_one();
        Ok(())
    }

    fn until(&self, done: impl Fn(&Row) -> bool) {
        while !done(&self.0.0.lock()) {
            std::thread::yield_now();
        }
    }
}

impl Participant for OneRow {
    fn name(&self) -> &str {
        "one row"
    }

    async fn prepare(&self, id: TransactionId) -> Result<Vote, Fault> {
        let mut row = self.0.0.lock();
        row.blocked += 1;
        row.most_blocked = row.most_blocked.max(row.blocked);
        self.0.1.wait_while(&mut row, |row| row.holder.is_some());
        (row.holder, row.blocked) = (Some(id), row.blocked - 1);
        Ok(Vote::Prepared)
    }

    async fn commit(&self, id: TransactionId) -> Result<(), Fault> {
        self.unlock(id)
    }

    async fn abort(&self, id: TransactionId) -> Result<(), Fault> {
        self.unlock(id)
    }

    async fn prepared(&self) -> Result<Vec<TransactionId>, Fault> {
        Ok(Vec::new())
    }
}

fn start_commits(
    coordinator: &Coordinator,
    name: &str,
    count: usize,
) -> Vec<impl Future<Output = Result<(), Error>> + use<>> {
    let start = |_| {
        let mut txn = coordinator.begin();
        txn.enlist(name).unwrap();
        txn.commit_async()
    };
    (0..count).map(start).collect()
}

/// A coordinator whose row is locked by `holder`, and how many prepares can block at once.
fn with_a_locked_row(holder: TransactionId, timeout: Duration) -> (Coordinator, OneRow, usize) {
    let row = OneRow::default();
    row.0.0.lock().holder = Some(holder);
    let builder = Coordinator::builder().participant(row.clone()).patience(timeout);
    (builder.open(MemoryStorage::new()).unwrap(), row, Threads::MAX_BLOCKING / 2)
}

#[test]
fn prepares_that_block_leave_threads_for_the_commits_that_free_them() {
    let stranger = "1.9.9".parse().unwrap();
    let (coordinator, row, limit) = with_a_locked_row(stranger, Duration::from_secs(3600));
    let commits = start_commits(&coordinator, "one row", 2 * Threads::MAX_BLOCKING);
    row.until(|row| row.blocked >= limit);
    row.unlock(stranger).unwrap();
    commits.into_iter().try_for_each(block_on).unwrap();
    assert_eq!(row.0.0.lock().most_blocked, limit);
}

#[test]
fn a_vote_that_gets_no_thread_gives_way_with_a_conflict() {
    let stranger = "1.9.9".parse().unwrap();
    let (coordinator, row, limit) = with_a_locked_row(stranger, Duration::from_millis(100));
    let _blocked = start_commits(&coordinator, "one row", limit);
    row.until(|row| row.blocked == limit);
    let refusal = block_on(start_commits(&coordinator, "one row", 1).remove(0)).unwrap_err();
    assert!(refusal.is_conflict() && refusal.to_string().contains("\"one row\""), "{refusal}");
    row.unlock(stranger).unwrap();
}

/// A replicated store that has lost its majority since it enrolled the coordinator. It counts its prepares.
#[derive(Clone, Default)]
struct NoMajority(Arc<AtomicUsize>);

impl Participant for NoMajority {
    fn name(&self) -> &str {
        "replicated"
    }

    async fn prepare(&self, _: TransactionId) -> Result<Vote, Fault> {
        self.0.fetch_add(1, Ordering::SeqCst);
        pending().await
    }

    async fn commit(&self, _: TransactionId) -> Result<(), Fault> {
        pending().await
    }

    async fn abort(&self, _: TransactionId) -> Result<(), Fault> {
        Ok(())
    }

    async fn prepared(&self) -> Result<Vec<TransactionId>, Fault> {
        Ok(Vec::new())
    }
}

impl DecisionLog for NoMajority {
    async fn enrol(&self, _: Member) -> Result<(), Fault> {
        Ok(())
    }

    async fn commit(&self, _: TransactionId, _: &[u8]) -> Result<Outcome, Fault> {
        pending().await
    }

    async fn abort(&self, _: TransactionId, _: bool) -> Result<Outcome, Fault> {
        pending().await
    }

    async fn look_up(&self, _: TransactionId) -> Result<Outcome, Fault> {
        pending().await
    }

    async fn finish(&self, _: TransactionId) -> Result<(), Fault> {
        pending().await
    }
}

/// Real threads, and a count of the tasks that may each hold one.
struct Counting(Threads, Arc<AtomicUsize>);

impl Clock for Counting {
    fn now(&self) -> Time {
        self.0.now()
    }
}

impl Runtime for Counting {
    fn wall_clock(&self) -> SystemTime {
        self.0.wall_clock()
    }

    fn random(&self) -> u64 {
        self.0.random()
    }

    fn set_timer(&self, timer: TimerId, waker: &Waker) {
        self.0.set_timer(timer, waker);
    }

    fn cancel_timer(&self, timer: TimerId) {
        self.0.cancel_timer(timer);
    }

    fn spawn(&self, kind: TaskKind, task: Task) -> io::Result<()> {
        self.1.fetch_add((kind != TaskKind::Quick).into(), Ordering::SeqCst);
        self.0.spawn(kind, task)
    }
}

#[test]
fn commits_that_keep_coming_to_a_store_with_no_majority_take_no_threads_and_are_bounded() {
    const LIMIT: usize = 16_384;
    let (store, threads) = (NoMajority::default(), Arc::<AtomicUsize>::default());
    let runtime = Handle::new(Counting(Threads::default(), threads.clone()));
    let setup = NodeSetup {
        victim: Default::default(),
        id: NodeId(1),
        cluster: "test".into(),
        timeout: Duration::from_secs(3600),
        diskless: false,
        runtime,
    };
    let (builder, transport) =
        (attach(Coordinator::builder(), store.clone(), true), LocalNetwork::new([1]).transport(1));
    let coordinator = start_coordinator(builder, setup, transport, Arc::new(MemoryStorage::new())).unwrap();
    let at_first = threads.load(Ordering::SeqCst);

    let _waiting = start_commits(&coordinator, "replicated", LIMIT);
    while store.0.load(Ordering::SeqCst) < LIMIT && threads.load(Ordering::SeqCst) == at_first {
        std::thread::yield_now();
    }
    assert_eq!(threads.load(Ordering::SeqCst), at_first);
    let refusal = block_on(start_commits(&coordinator, "replicated", 1).remove(0)).unwrap_err();
    assert!(
        matches!(&refusal, Error::Unavailable(why) if why.contains("16384 calls unanswered")),
        "{refusal}"
    );

    let _open: Vec<_> = (LIMIT..4 * LIMIT).map(|_| coordinator.begin()).collect();
    let refusal = coordinator.begin().commit().unwrap_err();
    assert!(matches!(&refusal, Error::Unavailable(why) if why.contains("65536 transactions")), "{refusal}");
    CoordinatorControl::of(&coordinator).halt();
}
