//! The queue of waiting threads and tasks that the semaphore and the buffer share.
//!
//! A waiter waits for one atomic word to change: a count of permits, or an end of the ring. The
//! danger is the lost wake-up, where the word changes after the waiter last read it and before it is
//! in the queue. So the flag [`WAITING`] lives in that same word. A waiter sets the flag and reads the
//! word in one atomic step, with the queue locked. A change to the word comes either before that step,
//! and the waiter sees the change, or after it, and the changing thread sees the flag and notifies a
//! waiter. While nobody waits, nobody touches the lock, and no fence is needed.
//!
//! Wakers are the user's code, and may come back into the same primitive. They are only ever moved
//! under the lock: never cloned, woken or dropped.
//!
//! This is not one of crossbeam's queues, because a waiter that times out or is dropped must leave from
//! the middle, and one that was woken in vain must get its old place back.

use std::collections::BTreeMap;
use std::mem;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::task::{Poll, Waker};

use entente_core::internal::sync::Mutex;
use entente_core::internal::sync::atomic::AtomicU64;

/// This bit is set in the word whenever the queue isn't empty. It may stay set until the next notification.
pub(super) const WAITING: u64 = 1;

pub(super) struct WaitQueue {
    /// The semaphore or the ring uses all bits but [`WAITING`], and leaves that one unchanged in every
    /// update.
    pub(super) word: AtomicU64,
    waiters: Mutex<Waiters>,
}

#[derive(Default)]
struct Waiters {
    /// The wakers in order of arrival. A waiter learns that it was notified by finding its entry gone.
    wakers: BTreeMap<u64, Waker>,
    last_number: u64,
}

impl WaitQueue {
    pub(super) fn new(word: u64) -> Self {
        Self { word: AtomicU64::new(word), waiters: Mutex::new(Waiters::default()) }
    }

    /// A waiter that hasn't joined the queue yet.
    pub(super) fn waiter(&self) -> QueueWaiter<'_> {
        QueueWaiter { queue: self, number: None, is_queued: false }
    }

    /// Wakes the waiter that has waited longest, and returns whether there was one.
    #[cold]
    pub(super) fn notify_one(&self) -> bool {
        let mut waiters = self.waiters.lock();
        let first = waiters.wakers.pop_first();
        if waiters.wakers.is_empty() {
            self.word.fetch_and(!WAITING, Relaxed);
        }
        drop(waiters);
        first.map(|(_, waker)| waker.wake()).is_some()
    }

    pub(super) fn notify_all(&self) {
        let wakers = mem::take(&mut self.waiters.lock().wakers);
        wakers.into_values().for_each(Waker::wake);
    }

    pub(super) fn len(&self) -> usize {
        self.waiters.lock().wakers.len()
    }
}

/// Why a wait is over.
#[derive(PartialEq)]
pub(super) enum WaitOutcome {
    Notified,
    /// The word had changed already, so the waiter did not join the queue.
    NeverQueued,
}

/// One caller's place in the queue. Its owner must call [`leave`](Self::leave) when it is dropped.
pub(super) struct QueueWaiter<'a> {
    queue: &'a WaitQueue,
    /// Its number in the order of arrival. It is kept after a notification, so that a waiter that has to
    /// wait again gets its old place back.
    number: Option<u64>,
    is_queued: bool,
}

impl QueueWaiter<'_> {
    /// Whether it has joined the queue, and hasn't yet seen that it was notified.
    pub(super) fn is_queued(&self) -> bool {
        self.is_queued
    }

    /// Joins the queue if `must_wait` returns true for the word. If it is in the queue already, it checks
    /// whether it has been notified.
    pub(super) fn poll(&mut self, waker: &Waker, must_wait: impl FnOnce(u64) -> bool) -> Poll<WaitOutcome> {
        // Declared before the guard, so that whichever waker ends up here is dropped after it.
        let mut waker = waker.clone();
        let mut waiters = self.queue.waiters.lock();
        if self.is_queued {
            let Some(stored) = self.number.and_then(|number| waiters.wakers.get_mut(&number)) else {
                self.is_queued = false;
                return Poll::Ready(WaitOutcome::Notified);
            };
            mem::swap(stored, &mut waker);
        } else {
            if !must_wait(self.queue.word.fetch_or(WAITING, Acquire)) {
                return Poll::Ready(WaitOutcome::NeverQueued);
            }
            waiters.last_number += 1;
            let number = *self.number.get_or_insert(waiters.last_number);
            waiters.wakers.insert(number, waker);
            self.is_queued = true;
        }
        Poll::Pending
    }

    /// Stops waiting. Returns whether it had been notified already, in which case the owner must pass the
    /// notification on.
    #[must_use]
    #[inline]
    pub(super) fn leave(&mut self) -> bool {
        let (true, Some(number)) = (mem::take(&mut self.is_queued), self.number) else { return false };
        let waker = self.queue.waiters.lock().wakers.remove(&number);
        waker.is_none()
    }
}
