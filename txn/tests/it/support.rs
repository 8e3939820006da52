//! What the tests share.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use entente_core::{Incarnation, Member, NodeId};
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

pub(crate) fn member(node: u64, life: u64) -> Member {
    Member { id: NodeId(node), incarnation: Incarnation(life) }
}

pub(crate) fn seeds(count: u64, test: impl Fn(u64)) {
    entente_sim::seeds(count, |seed| {
        test(seed);
        Ok(())
    });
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

/// Polls, with the store's log pumped if that is needed. It must not have to wait for a transaction.
#[track_caller]
pub(crate) fn pumped<T: Debug>(store: &Store, mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>) -> T {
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
