//! What the tests share.

use std::cell::RefCell;
use std::fmt::Debug;
use std::io;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::time::SystemTime;

use entente_core::runtime::{Handle, Runtime, Task, TaskKind, TimerId};
use entente_core::{Clock, Incarnation, Member, NodeId, Storage, Time};
use entente_txn::internal::{StoreSteps, with_runtime};
use entente_txn::{Builder, Concurrency, Error, Operations, Policy, Store, Victim};

pub(crate) const SCHEDULERS: [Concurrency; 3] =
    [Concurrency::Locking, Concurrency::Optimistic, Concurrency::Timestamp];

pub(crate) const POLICIES: [Policy; 5] = [
    Policy::Detect(Victim::Youngest),
    Policy::Detect(Victim::LeastWork),
    Policy::WoundWait,
    Policy::WaitDie,
    Policy::NoWait,
];

/// Each scheduler, and locking under each policy.
pub(crate) fn setups() -> impl Iterator<Item = (Concurrency, Policy)> {
    let others = SCHEDULERS[1..].iter().map(|&concurrency| (concurrency, Policy::default()));
    POLICIES.into_iter().map(|policy| (Concurrency::Locking, policy)).chain(others)
}

pub(crate) fn builder(concurrency: Concurrency) -> Builder {
    Store::builder().concurrency(concurrency)
}

pub(crate) fn member(node: u64, incarnation: u64) -> Member {
    Member { id: NodeId(node), incarnation: Incarnation(incarnation) }
}

pub(crate) fn seeds(count: u64, test: impl Fn(u64)) {
    entente_sim::seeds(count, |seed| {
        test(seed);
        Ok(())
    });
}

/// The settings of a property test: the same cases in every run, unless `PROPTEST_RNG_SEED` is set.
pub(crate) fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let usual = Config::default();
    let rng_seed = if usual.rng_seed == RngSeed::Random { RngSeed::Fixed(0) } else { usual.rng_seed };
    Config { rng_seed, failure_persistence: None, ..usual }
}

/// A waker that remembers being woken. It starts out woken.
pub(crate) struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::SeqCst);
    }
}

impl Flag {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self(AtomicBool::new(true)))
    }

    pub(crate) fn is_woken(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }

    /// Polls once. After `Pending`, only the store can make the flag woken again.
    pub(crate) fn poll<T>(self: &Arc<Self>, poll: impl FnOnce(&mut Context<'_>) -> Poll<T>) -> Poll<T> {
        self.0.store(false, Ordering::SeqCst);
        let result = poll(&mut Context::from_waker(&Waker::from(self.clone())));
        self.0.fetch_or(result.is_ready(), Ordering::SeqCst);
        result
    }
}

pub(crate) fn once<T>(poll: impl FnOnce(&mut Context<'_>) -> Poll<T>) -> Poll<T> {
    Flag::new().poll(poll)
}

/// A runtime in which time stands still, and which hands its tasks to the test.
struct ByHand(Sender<Task>);

impl Clock for ByHand {
    fn now(&self) -> Time {
        Time::ZERO
    }
}

impl Runtime for ByHand {
    fn wall_clock(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH
    }

    fn random(&self) -> u64 {
        0
    }

    fn set_timer(&self, _: TimerId, _: &Waker) {}

    fn cancel_timer(&self, _: TimerId) {}

    fn spawn(&self, _: TaskKind, task: Task) -> io::Result<()> {
        self.0.send(task).map_err(|_| io::Error::other("only the log's task is expected"))
    }
}

/// A store whose log's task runs only when the test says so. Dropping it is like a crash.
pub(crate) struct PumpedStore {
    /// It is dropped before the store, which therefore writes nothing more.
    log_task: RefCell<Task>,
    log_task_waker: Arc<Flag>,
    store: Store,
}

impl PumpedStore {
    pub(crate) fn open(builder: Builder, storage: impl Storage) -> Result<Self, Error> {
        let (spawner, tasks) = channel();
        let store = with_runtime(builder, Handle::new(ByHand(spawner))).open(storage)?;
        let pumped = Self { log_task: tasks.recv().unwrap().into(), log_task_waker: Flag::new(), store };
        pumped.run_log_task();
        Ok(pumped)
    }

    fn run_log_task(&self) {
        let mut task = self.log_task.borrow_mut();
        if self.log_task_waker.poll(|cx| task.as_mut().poll(cx)).is_ready() {
            *task = Box::pin(std::future::pending());
        }
    }

    /// Whether the log's task has been woken.
    pub(crate) fn needs_pump(&self) -> bool {
        self.log_task_waker.is_woken()
    }

    /// Moves a running checkpoint on by one piece, and has the log's task write all that is queued as one group.
    pub(crate) fn pump(&self) -> Result<(), Error> {
        let mut flushed = self.store.flush();
        let _ = once(|cx| std::pin::Pin::new(&mut flushed).poll(cx));
        self.run_log_task();
        flushed.wait()
    }
}

impl Deref for PumpedStore {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.store
    }
}

/// Polls, with the store's log pumped if that is needed. It must not have to wait for a transaction.
#[track_caller]
pub(crate) fn pumped<T: Debug>(store: &PumpedStore, mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>) -> T {
    if let Poll::Ready(result) = once(&mut poll) {
        return result;
    }
    let _ = store.pump();
    let Poll::Ready(result) = once(poll) else { panic!("it waits for {:?}", store.waits()) };
    result
}

pub(crate) fn text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap()
}

/// Table `t`, as `x=1 y=2`.
pub(crate) fn rows(txn: &mut impl Operations) -> Result<String, Error> {
    txn.scan("t", ..).map(show)
}

pub(crate) fn show(rows: entente_txn::Rows) -> String {
    rows.into_iter()
        .map(|(key, value)| format!("{}={}", text(key), text(value)))
        .collect::<Vec<_>>()
        .join(" ")
}

pub(crate) fn contents(store: &Store) -> String {
    store.read(rows).unwrap()
}

pub(crate) fn put(store: &Store, key: &str, value: &str) -> Result<(), Error> {
    store.transact(|txn| txn.put("t", key, value))
}
