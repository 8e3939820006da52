//! Blocking calls. Each waits for the future of the matching async call, so waiting is written only once.

#![expect(clippy::disallowed_methods, reason = "the timeouts of real threads run on the real clock")]

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use entente_core::internal::sync::atomic::AtomicBool;
use entente_core::internal::sync::{Condvar, Mutex};

use super::sync::Backoff;

/// How many times a thread retries before it joins the wait queue. It is as many as [`Backoff`] spins for
/// before it begins to yield: a thread that may lose its core should have its place in the queue first.
const RETRIES: u32 = if cfg!(entente_loom) { 0 } else { 7 };

/// One blocking call's wait: it spins, then yields, then sleeps, up to its deadline.
pub(super) struct BlockingWait {
    deadline: Option<Instant>,
    backoff: Backoff,
    retries_left: u32,
}

impl BlockingWait {
    /// A timeout so long that the clock would overflow counts as no timeout.
    pub(super) fn new(timeout: Option<Duration>) -> Self {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Self { deadline, backoff: Backoff::new(), retries_left: RETRIES }
    }

    /// Spins for a moment and returns true, or returns false if the caller should stop retrying.
    pub(super) fn spin(&mut self) -> bool {
        let worthwhile = self.retries_left > 0 && self.time_left() != Some(Duration::ZERO);
        if worthwhile {
            self.retries_left -= 1;
            self.backoff.snooze();
        }
        worthwhile
    }

    /// Polls the future at least once, and until it is ready or the deadline has passed.
    pub(super) fn block_on<F: Future>(self, future: F) -> Option<F::Output> {
        let parker = Arc::new(Parker {
            notified: AtomicBool::new(false),
            lock: Mutex::new(()),
            condvar: Condvar::new(),
        });
        let waker = Waker::from(Arc::clone(&parker));
        let mut future = pin!(future);
        loop {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return Some(output);
            }
            if !self.wait_for(&parker) {
                return None;
            }
        }
    }

    /// Waits for the waker to be called, and returns false if the deadline passes first.
    fn wait_for(&self, parker: &Parker) -> bool {
        while !parker.notified.load(Acquire) {
            let left = self.time_left();
            if left == Some(Duration::ZERO) {
                return false;
            } else if self.backoff.is_completed() {
                parker.sleep(left);
            } else {
                self.backoff.snooze();
            }
        }
        // This can't erase a second wake-up: a waker is called once, and only the next poll stores another.
        parker.notified.store(false, Relaxed);
        true
    }

    fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }
}

/// A sleeping thread's waker. Unlike `thread::park`, it can't swallow an `unpark` of the user's.
struct Parker {
    notified: AtomicBool,
    lock: Mutex<()>,
    condvar: Condvar,
}

impl Parker {
    fn sleep(&self, limit: Option<Duration>) {
        let mut guard = self.lock.lock();
        if self.notified.load(Relaxed) {
            return;
        }
        if let Some(limit) = limit {
            self.condvar.wait_for(&mut guard, limit);
        } else {
            self.condvar.wait(&mut guard);
        }
    }
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        self.notified.store(true, Release);
        // Once we have held this lock, the thread is either asleep already or will see the flag.
        drop(self.lock.lock());
        self.condvar.notify_one();
    }
}
