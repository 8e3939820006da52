//! Dijkstra's counting semaphore, in its fair ("strong") form.
//!
//! A signal that finds waiters doesn't raise the count: it hands its permit straight to the first
//! of them. So the count is zero for as long as anyone waits, a newcomer finds no permit to take,
//! and fairness costs the uncontended path nothing.

use std::future::poll_fn;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, mem};

use super::blocking::BlockingWait;
use super::error::Overflow;
use super::wait_queue::{QueueWaiter, WAITING, WaitOutcome, WaitQueue};

/// One permit, in a word whose lowest bit is [`WAITING`].
const PERMIT: u64 = 2;

/// A counting semaphore that serves threads and tasks together, in order of arrival.
///
/// [`wait`](Self::wait) and [`signal`](Self::signal) are the textbook's P and V, and any thread may
/// signal. [`acquire`](Self::acquire) is a wait whose [`Permit`] signals when it is dropped.
///
/// ```
/// use entente_mutex_algos::local::Semaphore;
///
/// let connections = Semaphore::new(2);
/// let first = connections.acquire();
/// let _second = connections.acquire();
/// assert!(connections.try_acquire().is_none());
/// drop(first);
/// assert_eq!(connections.available(), 1);
///
/// let done = Semaphore::new(0);
/// std::thread::scope(|threads| {
///     threads.spawn(|| done.signal());
///     done.wait();
/// });
/// ```
pub struct Semaphore {
    queue: WaitQueue,
}

impl Semaphore {
    /// The count at which [`signal`](Self::signal) is refused.
    // A dropped `Permit` can't be refused, so there is room above for as many as fit in memory.
    pub const MAX_PERMITS: usize = usize::MAX >> 3;

    /// A semaphore with this many permits.
    ///
    /// # Panics
    ///
    /// If `permits` is above [`MAX_PERMITS`](Self::MAX_PERMITS).
    #[track_caller]
    pub fn new(permits: usize) -> Self {
        let most = Self::MAX_PERMITS;
        assert!(permits <= most, "a semaphore can count at most {most} permits, not {permits}");
        Self { queue: WaitQueue::new(permits as u64 * PERMIT) }
    }

    /// Takes a permit, waiting for as long as that needs.
    #[inline]
    pub fn wait(&self) {
        if !self.try_wait() {
            self.block(None);
        }
    }

    /// Takes a permit if one is free, and returns whether it did. It never overtakes a waiter.
    #[must_use = "false means that no permit was taken"]
    #[inline]
    pub fn try_wait(&self) -> bool {
        self.queue.word.fetch_update(Acquire, Relaxed, |word| word.checked_sub(PERMIT)).is_ok()
    }

    /// Takes a permit if one comes within `timeout`, and returns whether it did.
    #[must_use = "false means that no permit was taken"]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.try_wait() || self.block(Some(timeout))
    }

    /// [`wait`](Self::wait) as a future, which joins the queue when it is first polled.
    ///
    /// Dropped before it is ready, it has taken nothing: a permit that was on its way to it goes to
    /// the next waiter.
    pub async fn wait_async(&self) {
        let mut wait = Wait { semaphore: self, waiter: self.queue.waiter() };
        poll_fn(|context| wait.poll(context)).await;
    }

    /// Gives a permit to the longest waiter or, if nobody waits, adds it to the count.
    ///
    /// # Errors
    ///
    /// If the count has reached [`MAX_PERMITS`](Self::MAX_PERMITS).
    #[inline]
    pub fn signal(&self) -> Result<(), Overflow> {
        if self.give(Self::MAX_PERMITS as u64) { Ok(()) } else { Err(Overflow) }
    }

    /// [`wait`](Self::wait), for a permit that gives itself back.
    #[inline]
    pub fn acquire(&self) -> Permit<'_> {
        self.wait();
        Permit(self)
    }

    /// [`try_wait`](Self::try_wait), for a permit that gives itself back.
    #[must_use = "a permit is given back as soon as it is dropped"]
    #[inline]
    pub fn try_acquire(&self) -> Option<Permit<'_>> {
        self.try_wait().then(|| Permit(self))
    }

    /// [`wait_timeout`](Self::wait_timeout), for a permit that gives itself back.
    #[must_use = "a permit is given back as soon as it is dropped"]
    pub fn acquire_timeout(&self, timeout: Duration) -> Option<Permit<'_>> {
        self.wait_timeout(timeout).then(|| Permit(self))
    }

    /// [`wait_async`](Self::wait_async), for a permit that gives itself back.
    pub async fn acquire_async(&self) -> Permit<'_> {
        self.wait_async().await;
        Permit(self)
    }

    /// How many permits are free at this moment.
    pub fn available(&self) -> usize {
        (self.queue.word.load(Relaxed) / PERMIT) as usize
    }

    /// How many threads and tasks are waiting at this moment.
    pub fn waiting(&self) -> usize {
        self.queue.len()
    }

    #[cold]
    fn block(&self, timeout: Option<Duration>) -> bool {
        BlockingWait::new(timeout).block_on(self.wait_async()).is_some()
    }

    /// Hands a permit to a waiter or adds it to the count. Returns false if the count has reached `limit`.
    #[inline]
    fn give(&self, limit: u64) -> bool {
        let raise = |word| (word & WAITING == 0 && word / PERMIT < limit).then(|| word + PERMIT);
        loop {
            match self.queue.word.fetch_update(Release, Relaxed, raise) {
                Ok(_) => return true,
                Err(word) if word & WAITING == 0 => return false,
                Err(_) if self.queue.notify_one() => return true,
                // The waiters had all left, and `notify_one` has cleared the flag.
                Err(_) => {}
            }
        }
    }

    #[inline]
    fn give_back(&self) {
        self.give(u64::MAX);
    }
}

// No code of the user's runs while the count and the queue disagree.
impl UnwindSafe for Semaphore {}
impl RefUnwindSafe for Semaphore {}

impl fmt::Debug for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (available, waiting) = (self.available(), self.waiting());
        f.debug_struct("Semaphore").field("available", &available).field("waiting", &waiting).finish()
    }
}

/// A wait in progress. A waiter that has been notified owns a permit.
struct Wait<'a> {
    semaphore: &'a Semaphore,
    waiter: QueueWaiter<'a>,
}

impl Wait<'_> {
    #[inline]
    fn poll(&mut self, context: &Context<'_>) -> Poll<()> {
        while self.waiter.is_queued() || !self.semaphore.try_wait() {
            if ready!(self.waiter.poll(context.waker(), |word| word < PERMIT)) == WaitOutcome::Notified {
                break;
            }
        }
        Poll::Ready(())
    }
}

impl Drop for Wait<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.waiter.leave() {
            self.semaphore.give_back();
        }
    }
}

/// One of a [`Semaphore`]'s permits, given back when this is dropped.
#[derive(Debug)]
#[must_use = "a permit is given back as soon as it is dropped"]
pub struct Permit<'a>(&'a Semaphore);

impl Permit<'_> {
    /// Keeps the permit taken, as a bare [`Semaphore::wait`] would have.
    pub fn forget(self) {
        mem::forget(self);
    }
}

impl Drop for Permit<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.give_back();
    }
}
