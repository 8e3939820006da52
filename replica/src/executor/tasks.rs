//! An executor that runs only when it is called, and is told the time.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use entente_core::Time;
use entente_core::runtime::{Failure, TimerId, Timers};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;

use super::instant::Instant;
use super::rate::Rate;

/// A sleep that ends this soon is ended at once. openraft sleeps for a microsecond after a sync, and
/// waking a thread for that would take many times as long.
const NEGLIGIBLE: Duration = Duration::from_micros(5);

thread_local! {
    /// The executor that is running on this thread. openraft reaches it through functions that take no `self`.
    static CURRENT: RefCell<Option<Arc<Mutex<Reactor>>>> = const { RefCell::new(None) };
}

/// The part of the executor that its tasks can reach.
#[derive(Debug, Default)]
struct Reactor {
    now: Time,
    spawned: Spawned,
    timers: Timers,
    /// How many sleeps have been made, which gives each its number.
    sleeps: u64,
    seed: u64,
}

/// New tasks that the executor is yet to take over.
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
    rate: Rate,
}

impl Executor {
    pub(crate) fn seed(&self, seed: u64) {
        self.reactor.lock().seed = seed;
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.reactor.lock().spawned.0.push(Box::pin(task));
    }

    /// How many tasks have begun and not ended.
    #[cfg(test)]
    pub(crate) fn tasks(&self) -> usize {
        self.tasks.len()
    }

    /// When the next sleep ends.
    pub(crate) fn deadline(&self) -> Option<Time> {
        self.reactor.lock().timers.deadline().map(|deadline| self.rate.outward(deadline))
    }

    /// The node's time for one that a task has read.
    pub(crate) fn time_of(&self, reading: Instant, now: Time) -> Time {
        self.rate.time_of(reading.into(), now)
    }

    /// From `now` on, the tasks see `inner` pass while `outer` does.
    pub(crate) fn set_rate(&mut self, inner: Duration, outer: Duration, now: Time) {
        self.rate.set(inner, outer, now);
    }

    /// Calls `work` as if it were one of the tasks, so that it can spawn, sleep and read the time.
    pub(super) fn enter<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> std::thread::Result<R> {
        let outer = CURRENT.replace(Some(self.reactor.clone()));
        let result = catch_unwind(AssertUnwindSafe(|| work(self)));
        CURRENT.set(outer);
        result
    }

    /// Runs until every task waits. If a task panics this gives the message, and must not be called again.
    pub(crate) fn run(&mut self, now: Time) -> Result<(), String> {
        let now = self.rate.inward(now);
        self.enter(|this| this.run_until_idle(now)).map_err(|panic| Failure::of_panic(&*panic).to_string())
    }

    fn run_until_idle(&mut self, now: Time) {
        let waker = Waker::from(self.woken.clone());
        loop {
            let mut reactor = self.reactor.lock();
            reactor.now = reactor.now.max(now);
            if let Some((timer, sleeper)) = reactor.timers.pop_due(now + NEGLIGIBLE) {
                reactor.now = reactor.now.max(timer.at);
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
    /// A task that never ran may hold a reference to the reactor, which holds the task. This breaks that cycle.
    fn drop(&mut self) {
        let _dropped_once_unlocked = std::mem::take(&mut self.reactor.lock().spawned);
    }
}

impl openraft::Instant for Instant {
    fn now() -> Self {
        current().lock().now.into()
    }

    /// A span that is longer than the node's clock can count is an overflow to openraft.
    fn checked_add(&self, span: Duration) -> Option<Self> {
        u64::try_from(span.as_nanos()).is_ok().then(|| *self + span)
    }

    fn checked_sub(&self, span: Duration) -> Option<Self> {
        u64::try_from(span.as_nanos()).is_ok().then(|| *self - span)
    }
}

/// A future that is ready at a given time of the executor.
#[derive(Debug)]
pub(crate) struct Sleep {
    reactor: Arc<Mutex<Reactor>>,
    timer: TimerId,
}

impl Sleep {
    pub(super) fn until(deadline: Instant) -> Self {
        let reactor = current();
        let mut locked = reactor.lock();
        locked.sleeps += 1;
        let timer = TimerId { at: deadline.into(), number: locked.sleeps };
        drop(locked);
        Self { reactor, timer }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let mut reactor = self.reactor.lock();
        if reactor.now >= self.timer.at {
            return Poll::Ready(());
        }
        reactor.timers.set(self.timer, cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.reactor.lock().timers.cancel(self.timer);
    }
}
