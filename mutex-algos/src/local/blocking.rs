//! How a thread waits for one of the futures, so that each way of waiting is written only once.

#![expect(clippy::disallowed_methods, reason = "the timeouts of real threads run on the real clock")]

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use entente_core::sync::atomic::AtomicBool;
use entente_core::sync::{Condvar, Mutex};

use super::backoff::Backoff;

/// One blocking call's wait: it spins, then yields, then sleeps, up to its deadline.
pub(super) struct Patience {
    deadline: Option<Instant>,
    backoff: Backoff,
}

impl Patience {
    /// A timeout that is too long for the clock is no timeout.
    pub(super) fn new(timeout: Option<Duration>) -> Self {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Self { deadline, backoff: Backoff::default() }
    }

    /// Spins for a moment and returns true, unless the time for spinning is over.
    pub(super) fn spin(&mut self) -> bool {
        let worthwhile = self.backoff.is_spinning() && self.time_left() != Some(Duration::ZERO);
        if worthwhile {
            self.backoff.pause();
        }
        worthwhile
    }

    /// Polls the future at least once, and until it is ready or the deadline has passed.
    pub(super) fn block_on<F: Future>(mut self, future: F) -> Option<F::Output> {
        let alarm =
            Arc::new(Alarm { rung: AtomicBool::new(false), bed: Mutex::new(()), bell: Condvar::new() });
        let waker = Waker::from(Arc::clone(&alarm));
        let mut future = pin!(future);
        loop {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return Some(output);
            }
            if !self.wait_for(&alarm) {
                return None;
            }
        }
    }

    /// Returns whether the alarm rang in time.
    fn wait_for(&mut self, alarm: &Alarm) -> bool {
        while !alarm.rung.load(Acquire) {
            let left = self.time_left();
            if left == Some(Duration::ZERO) {
                return false;
            } else if self.backoff.is_spent() {
                alarm.sleep(left);
            } else {
                self.backoff.pause();
            }
        }
        // This erases no second ring: a waker is called once, and only the next poll stores another.
        alarm.rung.store(false, Relaxed);
        true
    }

    fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }
}

/// A sleeping thread's waker. Unlike `thread::park`, it can't swallow an `unpark` of the user's.
struct Alarm {
    rung: AtomicBool,
    bed: Mutex<()>,
    bell: Condvar,
}

impl Alarm {
    fn sleep(&self, limit: Option<Duration>) {
        let mut bed = self.bed.lock();
        if self.rung.load(Relaxed) {
            return;
        }
        if let Some(limit) = limit {
            self.bell.wait_for(&mut bed, limit);
        } else {
            self.bell.wait(&mut bed);
        }
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.rung.store(true, Release);
        // Past this lock, the thread is either asleep already or bound to see the flag.
        drop(self.bed.lock());
        self.bell.notify_one();
    }
}
