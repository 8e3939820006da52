//! Tasks and timers that move only when they are told to.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::{Add, AddAssign, Sub, SubAssign};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use entente_core::Time;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;

/// A sleep that ends this soon is ended at once. openraft sleeps for a microsecond after a sync, and
/// waking a thread for that would take many times as long.
const TRIFLE: Duration = Duration::from_micros(5);

thread_local! {
    /// openraft reaches its runtime through functions that take no `self`.
    static CURRENT: RefCell<Option<Arc<Mutex<Reactor>>>> = const { RefCell::new(None) };
}

/// A reading of the node's clock, in nanoseconds. It is wide enough never to overflow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Instant(i128);

#[derive(Debug, Default)]
struct Reactor {
    now: Instant,
    spawned: Spawned,
    alarms: BTreeMap<(Instant, u64), Waker>,
    sleeps: u64,
    seed: u64,
}

#[derive(Default)]
struct Spawned(Vec<BoxFuture<'static, ()>>);

impl std::fmt::Debug for Spawned {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} tasks", self.0.len())
    }
}

fn current() -> Arc<Mutex<Reactor>> {
    CURRENT.with_borrow(|current| current.clone().expect("openraft is called from within its executor"))
}

pub(super) fn spawn(task: BoxFuture<'static, ()>) {
    current().lock().spawned.0.push(task);
}

pub(super) fn next_seed() -> u64 {
    let reactor = current();
    let mut reactor = reactor.lock();
    reactor.seed = reactor.seed.wrapping_add(1);
    reactor.seed
}

#[derive(Debug, Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Runs tasks in the order in which they were woken, so the same inputs always give the same run.
#[derive(Debug, Default)]
pub(crate) struct Executor {
    reactor: Arc<Mutex<Reactor>>,
    tasks: FuturesUnordered<BoxFuture<'static, ()>>,
    woken: Arc<Woken>,
}

impl Executor {
    pub(crate) fn seed(&self, seed: u64) {
        self.reactor.lock().seed = seed;
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.reactor.lock().spawned.0.push(Box::pin(task));
    }

    /// When the next sleep ends.
    pub(crate) fn deadline(&self) -> Option<Time> {
        let (at, _) = *self.reactor.lock().alarms.first_key_value()?.0;
        Some(Time::from_nanos(at.0.try_into().unwrap_or(u64::MAX)))
    }

    /// Calls `work` as if it were one of the tasks.
    pub(super) fn enter<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> std::thread::Result<R> {
        let outer = CURRENT.replace(Some(self.reactor.clone()));
        let result = catch_unwind(AssertUnwindSafe(|| work(self)));
        CURRENT.set(outer);
        result
    }

    /// Runs until every task waits. If one panics it gives the message, and is not to be run again.
    pub(crate) fn run(&mut self, now: Time) -> Result<(), String> {
        self.enter(|this| this.run_until_idle(Instant(now.as_nanos().into()))).map_err(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic").to_owned()
        })
    }

    fn run_until_idle(&mut self, now: Instant) {
        let waker = Waker::from(self.woken.clone());
        loop {
            let mut reactor = self.reactor.lock();
            reactor.now = reactor.now.max(now);
            let due = reactor.alarms.first_entry().filter(|first| first.key().0 <= now + TRIFLE);
            if let Some(((at, _), sleeper)) = due.map(|due| due.remove_entry()) {
                reactor.now = reactor.now.max(at);
                sleeper.wake();
                continue;
            }
            if !self.woken.0.swap(false, Ordering::Relaxed) && reactor.spawned.0.is_empty() {
                return;
            }
            self.tasks.extend(reactor.spawned.0.drain(..));
            drop(reactor);
            while self.tasks.poll_next_unpin(&mut Context::from_waker(&waker)) == Poll::Ready(Some(())) {}
        }
    }
}

impl Drop for Executor {
    /// Tasks that never ran may hold the reactor that holds them.
    fn drop(&mut self) {
        let _dropped_once_unlocked = std::mem::take(&mut self.reactor.lock().spawned);
    }
}

impl openraft::Instant for Instant {
    fn now() -> Self {
        current().lock().now
    }

    /// A span that is longer than the node's clock can count is an overflow to openraft.
    fn checked_add(&self, span: Duration) -> Option<Self> {
        u64::try_from(span.as_nanos()).is_ok().then(|| *self + span)
    }

    fn checked_sub(&self, span: Duration) -> Option<Self> {
        u64::try_from(span.as_nanos()).is_ok().then(|| *self - span)
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0 + span.as_nanos().cast_signed())
    }
}

impl Sub<Duration> for Instant {
    type Output = Self;

    fn sub(self, span: Duration) -> Self {
        Self(self.0 - span.as_nanos().cast_signed())
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos((self.0 - earlier.0).max(0).try_into().unwrap_or(u64::MAX))
    }
}

impl AddAssign<Duration> for Instant {
    fn add_assign(&mut self, span: Duration) {
        *self = *self + span;
    }
}

impl SubAssign<Duration> for Instant {
    fn sub_assign(&mut self, span: Duration) {
        *self = *self - span;
    }
}

#[derive(Debug)]
pub(crate) struct Sleep {
    reactor: Arc<Mutex<Reactor>>,
    alarm: (Instant, u64),
}

impl Sleep {
    pub(super) fn until(deadline: Instant) -> Self {
        let reactor = current();
        let mut locked = reactor.lock();
        locked.sleeps += 1;
        let alarm = (deadline, locked.sleeps);
        drop(locked);
        Self { reactor, alarm }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let mut reactor = self.reactor.lock();
        if reactor.now >= self.alarm.0 {
            return Poll::Ready(());
        }
        reactor.alarms.insert(self.alarm, cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.reactor.lock().alarms.remove(&self.alarm);
    }
}
