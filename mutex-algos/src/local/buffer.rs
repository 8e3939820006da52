//! The bounded buffer: the ring, and the ways to wait for it.
//!
//! Each push notifies one waiting consumer, and each pop one waiting producer. A notification reserves
//! nothing: the waiter tries again, and returns to its place in the queue if another caller was quicker.
//! So a running thread never waits for a sleeping one, and no item is ever handed to a future that might
//! be dropped. A waiter that leaves after it was notified passes the notification on.

use std::fmt;
use std::future::poll_fn;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::blocking::BlockingWait;
use super::error::{PopError, PushError};
use super::ring::Ring;
use super::wait_queue::{QueueWaiter, WaitQueue};

/// A first-in, first-out queue of fixed capacity, for any number of producers and consumers.
///
/// Threads and tasks share it by reference or in an `Arc`. Every item is delivered once, handed
/// back in an error, or dropped with the buffer. Waiters are woken in order of arrival, but a
/// caller that didn't have to wait may overtake them.
///
/// ```
/// use entente_mutex_algos::local::BoundedBuffer;
///
/// let jobs = BoundedBuffer::new(4);
/// let total = std::thread::scope(|threads| {
///     threads.spawn(|| {
///         (1..=100).try_for_each(|job| jobs.push(job)).unwrap();
///         jobs.close();
///     });
///     std::iter::from_fn(|| jobs.pop().ok()).sum::<u32>()
/// });
/// assert_eq!(total, 5050);
/// ```
///
/// Items cross threads, so they must be `Send`:
///
/// ```compile_fail,E0277
/// fn share(_: impl Sync) {}
/// share(entente_mutex_algos::local::BoundedBuffer::<std::rc::Rc<u8>>::new(1));
/// ```
pub struct BoundedBuffer<T> {
    ring: Ring<T>,
}

impl<T> BoundedBuffer<T> {
    /// An empty buffer for exactly `capacity` items, whose room is allocated now.
    ///
    /// # Panics
    ///
    /// If `capacity` is 0, or if that room can't be allocated.
    #[track_caller]
    pub fn new(capacity: usize) -> Self {
        Self { ring: Ring::new(capacity) }
    }

    /// Adds an item, waiting for room. Fails only with [`PushError::Closed`].
    #[inline]
    pub fn push(&self, item: T) -> Result<(), PushError<T>> {
        self.ring.offer(item).or_else(|(item, _)| self.block_to_push(item, None))
    }

    /// Adds an item if there is room. Fails with [`PushError::Full`] or [`PushError::Closed`].
    pub fn try_push(&self, item: T) -> Result<(), PushError<T>> {
        self.ring.try_push(item)
    }

    /// [`push`](Self::push), which fails with [`PushError::TimedOut`] once `timeout` has passed.
    pub fn push_timeout(&self, item: T, timeout: Duration) -> Result<(), PushError<T>> {
        self.ring.offer(item).or_else(|(item, _)| self.block_to_push(item, Some(timeout)))
    }

    /// [`push`](Self::push) as a future. Until that is ready it has pushed nothing, and owns the
    /// item: drop it to drop the item, or call [`PushFuture::into_inner`].
    pub fn push_async(&self, item: T) -> PushFuture<'_, T> {
        PushFuture { ring: &self.ring, waiter: BufferWaiter::new(self.ring.producers()), item: Some(item) }
    }

    /// Takes the oldest item, waiting for one. Fails only with [`PopError::Closed`].
    #[inline]
    pub fn pop(&self) -> Result<T, PopError> {
        self.ring.take().or_else(|_| self.block_to_pop(None))
    }

    /// Takes the oldest item if there is one. Fails with [`PopError::Empty`] or [`PopError::Closed`].
    pub fn try_pop(&self) -> Result<T, PopError> {
        self.ring.try_pop()
    }

    /// [`pop`](Self::pop), which fails with [`PopError::TimedOut`] once `timeout` has passed.
    pub fn pop_timeout(&self, timeout: Duration) -> Result<T, PopError> {
        self.ring.take().or_else(|_| self.block_to_pop(Some(timeout)))
    }

    /// [`pop`](Self::pop) as a future. Dropped before it is ready, it has taken nothing.
    pub async fn pop_async(&self) -> Result<T, PopError> {
        let mut waiter = BufferWaiter::new(self.ring.consumers());
        poll_fn(|context| {
            let attempt = || Some(self.try_pop()).filter(|popped| !matches!(popped, Err(PopError::Empty)));
            waiter.poll(context, attempt, |tail| self.ring.consumer_must_wait(tail))
        })
        .await
    }

    /// Refuses all further pushes, those that are waiting too. Items already in can still be
    /// popped. Returns whether the buffer was open until this call.
    pub fn close(&self) -> bool {
        self.ring.close()
    }

    /// Whether [`close`](Self::close) has been called.
    pub fn is_closed(&self) -> bool {
        self.ring.is_closed()
    }

    /// How many items it holds: an estimate, while others push or pop.
    pub fn len(&self) -> usize {
        self.ring.len()
    }

    /// Whether [`len`](Self::len) is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many items it can hold.
    pub fn capacity(&self) -> usize {
        self.ring.capacity()
    }

    #[cold]
    fn block_to_push(&self, mut item: T, timeout: Option<Duration>) -> Result<(), PushError<T>> {
        let mut wait = BlockingWait::new(timeout);
        // `offer` reads only the next slot, so spinning on it doesn't take the consumers' cache line.
        while wait.spin() {
            let Err((refused, _)) = self.ring.offer(item) else { return Ok(()) };
            item = refused;
        }
        let mut push = self.push_async(item);
        wait.block_on(&mut push).unwrap_or_else(|| {
            // Try once more: there may be room whose notification went to a waiter that hasn't run yet.
            match self.try_push(push.into_inner().expect("a pending push has its item")) {
                Err(PushError::Full(item)) => Err(PushError::TimedOut(item)),
                pushed => pushed,
            }
        })
    }

    #[cold]
    fn block_to_pop(&self, timeout: Option<Duration>) -> Result<T, PopError> {
        let mut wait = BlockingWait::new(timeout);
        while wait.spin() {
            if let Ok(item) = self.ring.take() {
                return Ok(item);
            }
        }
        wait.block_on(self.pop_async()).unwrap_or_else(|| match self.try_pop() {
            Err(PopError::Empty) => Err(PopError::TimedOut),
            popped => popped,
        })
    }
}

// No code of the user's runs while a slot is half changed, so a panic leaves the buffer consistent.
impl<T> UnwindSafe for BoundedBuffer<T> {}
impl<T> RefUnwindSafe for BoundedBuffer<T> {}

impl<T> fmt::Debug for BoundedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BoundedBuffer")
            .field("len", &self.len())
            .field("capacity", &self.capacity())
            .field("closed", &self.is_closed())
            .finish()
    }
}

/// A waiting producer or consumer. If it is dropped after a notification, it notifies the next one.
struct BufferWaiter<'a> {
    queue: &'a WaitQueue,
    waiter: QueueWaiter<'a>,
}

impl<'a> BufferWaiter<'a> {
    fn new(queue: &'a WaitQueue) -> Self {
        Self { queue, waiter: queue.waiter() }
    }

    fn poll<R>(
        &mut self,
        context: &Context<'_>,
        mut attempt: impl FnMut() -> Option<R>,
        must_wait: impl Fn(u64) -> bool,
    ) -> Poll<R> {
        loop {
            // A waiter makes no attempt while it is queued, so one that succeeds has wasted no notification.
            if !self.waiter.is_queued()
                && let Some(outcome) = attempt()
            {
                return Poll::Ready(outcome);
            }
            ready!(self.waiter.poll(context.waker(), &must_wait));
        }
    }
}

impl Drop for BufferWaiter<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.waiter.leave() {
            self.queue.notify_one();
        }
    }
}

/// The future of [`BoundedBuffer::push_async`].
#[must_use = "a future does nothing until it is polled"]
pub struct PushFuture<'a, T> {
    ring: &'a Ring<T>,
    // Declared before the item, so that it has left the queue by the time that the item's `Drop` runs.
    waiter: BufferWaiter<'a>,
    item: Option<T>,
}

impl<T> PushFuture<'_, T> {
    /// Gives up, and hands the item back. `None` if the future has been ready already.
    pub fn into_inner(self) -> Option<T> {
        self.item
    }
}

// The item is only ever moved, never pinned.
impl<T> Unpin for PushFuture<'_, T> {}

impl<T> Future for PushFuture<'_, T> {
    type Output = Result<(), PushError<T>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { ring, waiter, item } = self.get_mut();
        let attempt = || match ring.try_push(item.take().expect("a push was polled after it was ready")) {
            Err(PushError::Full(refused)) => {
                *item = Some(refused);
                None
            }
            pushed => Some(pushed),
        };
        waiter.poll(context, attempt, |head| ring.producer_must_wait(head))
    }
}

impl<T> fmt::Debug for PushFuture<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PushFuture").field("done", &self.item.is_none()).finish_non_exhaustive()
    }
}
