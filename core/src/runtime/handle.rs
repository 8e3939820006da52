//! The runtime as the parts of one node share it.

use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use super::{Runtime, TaskKind, TimerId};
use crate::wait::{After, Watch};
use crate::{Clock, StorageError, Time};

/// Why a part of a node can't go on.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// A log takes no more writes.
    #[error(transparent)]
    Storage(StorageError),
    /// Its code panicked, with this message.
    #[error("it panicked: {0}")]
    Panic(String),
    /// Anything else.
    #[error("{0}")]
    Other(String),
}

impl Failure {
    /// The failure that a caught panic stands for.
    pub fn of_panic(panic: &(dyn Any + Send)) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        Self::Panic(text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message").to_owned())
    }
}

/// A [`Runtime`], and the first [`Failure`] of the node that runs on it. Clones are the same handle.
#[derive(Clone)]
pub struct Handle {
    runtime: Arc<dyn Runtime>,
    shared: Arc<Shared>,
}

struct Shared {
    timers: AtomicU64,
    ignores_failures: AtomicBool,
    failure: Arc<Watch<Option<Failure>>>,
}

impl Handle {
    /// The handle of one node.
    pub fn new(runtime: impl Runtime) -> Self {
        let (timers, ignores_failures) = Default::default();
        let shared = Shared { timers, ignores_failures, failure: Arc::new(Watch::new(None)) };
        Self { runtime: Arc::new(runtime), shared: Arc::new(shared) }
    }

    /// The time on the node's clock.
    #[inline]
    pub fn now(&self) -> Time {
        self.runtime.now()
    }

    /// See [`Runtime::wall_clock`].
    pub fn wall_clock(&self) -> SystemTime {
        self.runtime.wall_clock()
    }

    /// See [`Runtime::random`].
    pub fn random(&self) -> u64 {
        self.runtime.random()
    }

    /// A future that is ready once `span` has passed from now.
    pub fn sleep(&self, span: Duration) -> Sleep {
        self.sleep_until(self.now() + span)
    }

    /// A future that is ready once the clock has reached `at`.
    pub fn sleep_until(&self, at: Time) -> Sleep {
        let timer = TimerId { at, number: self.shared.timers.fetch_add(1, Ordering::Relaxed) };
        Sleep { runtime: self.runtime.clone(), timer, is_set: false }
    }

    /// Awaits `future`, or drops it and gives `None` once `span` has passed.
    pub async fn timeout<F: Future>(&self, span: Duration, future: F) -> Option<F::Output> {
        let (mut future, mut sleep) = (pin!(future), self.sleep(span));
        poll_fn(|cx| match future.as_mut().poll(cx) {
            Poll::Pending => Pin::new(&mut sleep).poll(cx).map(|()| None),
            done => done.map(Some),
        })
        .await
    }

    /// Starts a task. If it panics, the node [fails](Self::fail).
    pub fn spawn(&self, kind: TaskKind, task: impl Future<Output = ()> + Send + 'static) -> io::Result<()> {
        let shared = self.shared.clone();
        let guarded = async move {
            let mut task = pin!(task);
            let polled = poll_fn(|cx| match catch_unwind(AssertUnwindSafe(|| task.as_mut().poll(cx))) {
                Ok(poll) => poll.map(Ok),
                Err(panic) => Poll::Ready(Err(Failure::of_panic(&*panic))),
            });
            polled.await.unwrap_or_else(|failure| shared.fail(failure));
        };
        self.runtime.spawn(kind, Box::pin(guarded))
    }

    /// Is awaited before each write to a log. See [`Runtime::disk_delay`].
    pub async fn disk(&self) {
        if let Some(delay) = self.runtime.disk_delay() {
            delay.await;
        }
    }

    /// Says that a part of the node can't go on. A `Node` then stops as a whole. Only the first failure is
    /// kept. It wakes those who await [`failed`](Self::failed), so call it with no lock held.
    pub fn fail(&self, failure: Failure) {
        self.shared.fail(failure);
    }

    /// Records no failure from now on. It is for a crash that a test causes, which makes writes fail.
    pub fn ignore_failures(&self) {
        self.shared.ignores_failures.store(true, Ordering::SeqCst);
    }

    /// The first failure, if there has been one.
    pub fn failure(&self) -> Option<Failure> {
        self.shared.failure.get()
    }

    /// A future of the first failure.
    pub fn failed(&self) -> impl Future<Output = Failure> + Send + use<> {
        self.shared.failure.until(Option::clone)
    }
}

impl Shared {
    fn fail(&self, failure: Failure) {
        if !self.ignores_failures.load(Ordering::SeqCst) {
            self.failure.update(&mut After::new(), |first| _ = first.get_or_insert(failure));
        }
    }
}

impl Clock for Handle {
    #[inline]
    fn now(&self) -> Time {
        self.runtime.now()
    }
}

/// A future that is ready at a given time.
#[must_use = "a future does nothing unless it is awaited"]
pub struct Sleep {
    runtime: Arc<dyn Runtime>,
    timer: TimerId,
    is_set: bool,
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.runtime.now() >= self.timer.at {
            return Poll::Ready(());
        }
        if self.timer.at < Time::MAX {
            self.is_set = true;
            self.runtime.set_timer(self.timer, cx.waker());
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if self.is_set {
            self.runtime.cancel_timer(self.timer);
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}

impl fmt::Debug for Sleep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sleep").field(&self.timer.at).finish()
    }
}
