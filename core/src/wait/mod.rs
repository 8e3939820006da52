//! Handing a result to a caller who blocks or awaits, without running its code under a lock.
//!
//! Waking or dropping a [`Waker`] runs the user's code, which may drop a guard and so come back for
//! the very lock that is held. Whoever holds a lock therefore puts wakers into an [`After`], which
//! was made before the lock was taken and does its work when it is dropped, after the lock is.

mod diversion;
mod watch;

use std::fmt;
use std::future::Future;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

pub(crate) use self::diversion::Diversion;
pub use self::watch::{Watch, Watcher};
use crate::runtime::context::is_simulated;
use crate::sync::{Condvar, Mutex};

/// Wakes `waker`. If that panics, the fault lies with one caller's executor, so the panic goes no further:
/// this thread has other callers to serve.
#[inline]
pub fn wake(waker: Waker) {
    let Some(waker) = diversion::divert(waker) else { return };
    if catch_unwind(AssertUnwindSafe(|| waker.wake())).is_err() {
        tracing::error!("a waker panicked, so its task may never be polled again");
    }
}

/// Work put off until a lock has been released. Dropping it does the work.
#[derive(Default)]
pub struct After {
    /// One waker is the usual case, and needs no allocation.
    first: Option<Waker>,
    wakers: Vec<Waker>,
    work: Vec<Box<dyn FnOnce() + Send>>,
    /// How many callers have been answered that will [say when they resume](crate::Runner::resumed).
    pub(crate) answers: usize,
}

impl After {
    /// Nothing to do yet.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Wakes `waker` later.
    #[inline]
    pub fn wake(&mut self, waker: Waker) {
        match self.first {
            None => self.first = Some(waker),
            Some(_) => self.wakers.push(waker),
        }
    }

    /// Runs `work` later, once the wakers have been woken.
    pub fn run(&mut self, work: impl FnOnce() + Send + 'static) {
        self.work.push(Box::new(work));
    }

    /// Drops `value` later.
    pub fn discard(&mut self, value: impl Send + 'static) {
        self.run(move || drop(value));
    }
}

impl Drop for After {
    #[inline]
    fn drop(&mut self) {
        if let Some(first) = self.first.take() {
            wake(first);
            self.wakers.drain(..).for_each(wake);
        }
        if !self.work.is_empty() {
            self.work.drain(..).for_each(|work| work());
        }
    }
}

impl fmt::Debug for After {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("After").finish_non_exhaustive()
    }
}

enum Slot<T> {
    Waiting(Option<Waker>),
    Filled(T),
    /// One end has gone, or the value has been taken.
    Closed,
}

/// A channel for one value.
pub fn oneshot<T>() -> (Reply<T>, Answer<T>) {
    let slot = Arc::new(Mutex::new(Slot::Waiting(None)));
    (Reply(Some(slot.clone())), Answer(slot))
}

/// The sending end of [`oneshot`].
///
/// Dropping it unused wakes the other end at once, so under a lock [`close`](Self::close) it instead.
pub struct Reply<T>(Option<Arc<Mutex<Slot<T>>>>);

impl<T> Reply<T> {
    /// Hands over `value`, or hands it back if the [`Answer`] has been dropped.
    pub fn send(mut self, value: T, after: &mut After) -> Result<(), T> {
        let Some(shared) = self.0.take() else { return Err(value) };
        let mut slot = shared.lock();
        let Slot::Waiting(waker) = &mut *slot else { return Err(value) };
        if let Some(waker) = waker.take() {
            after.wake(waker);
        }
        *slot = Slot::Filled(value);
        Ok(())
    }

    /// Ends the wait with no value.
    pub fn close(mut self, after: &mut After) {
        let Some(shared) = self.0.take() else { return };
        if let Slot::Waiting(Some(waker)) = mem::replace(&mut *shared.lock(), Slot::Closed) {
            after.wake(waker);
        }
    }
}

impl<T> Drop for Reply<T> {
    fn drop(&mut self) {
        let Some(shared) = self.0.take() else { return };
        let was = mem::replace(&mut *shared.lock(), Slot::Closed);
        if let Slot::Waiting(Some(waker)) = was {
            wake(waker);
        }
    }
}

/// The receiving end of [`oneshot`]: a future of the value, or of `None` if the [`Reply`] was dropped.
#[must_use = "an answer does nothing unless it is awaited"]
pub struct Answer<T>(Arc<Mutex<Slot<T>>>);

impl<T> Answer<T> {
    /// Blocks until the answer is there.
    pub fn wait(self) -> Option<T> {
        block_on(self)
    }
}

impl<T> Future for Answer<T> {
    type Output = Option<T>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        // Cloned before the lock is taken and dropped after it is released: both run the user's code.
        let mut waker = Some(cx.waker().clone());
        let mut slot = self.0.lock();
        if let Slot::Waiting(stored) = &mut *slot {
            mem::swap(stored, &mut waker);
            return Poll::Pending;
        }
        Poll::Ready(match mem::replace(&mut *slot, Slot::Closed) {
            Slot::Filled(value) => Some(value),
            _ => None,
        })
    }
}

impl<T> Drop for Answer<T> {
    fn drop(&mut self) {
        let _dropped_once_unlocked = mem::replace(&mut *self.0.lock(), Slot::Closed);
    }
}

impl<T> fmt::Debug for Reply<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Answer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Answer").finish_non_exhaustive()
    }
}

/// Puts a thread to sleep until it is woken. It isn't `thread::park`, whose token loom loses at the next mutex.
#[derive(Default)]
pub(crate) struct Parker {
    woken: Mutex<bool>,
    wakeup: Condvar,
}

impl Parker {
    /// Its waker. All are made here, so that they are alike to [`owns`](Self::owns).
    #[inline(never)]
    pub(crate) fn waker(self: Arc<Self>) -> Waker {
        Waker::from(self).clone()
    }

    /// Whether `waker` is known to be a parker's. The compiler may copy a waker's table, so one can be missed.
    fn owns(waker: &Waker) -> bool {
        cfg!(entente_loom) || {
            static SAMPLE: LazyLock<Waker> = LazyLock::new(|| Arc::new(Parker::default()).waker());
            std::ptr::eq(waker.vtable(), SAMPLE.vtable())
        }
    }

    /// Whether [`park`](Self::park) would return at once.
    pub(crate) fn is_woken(&self) -> bool {
        *self.woken.lock()
    }

    /// Returns once it has been woken since the last call, or the timeout has passed, or for no reason.
    pub(crate) fn park(&self, timeout: Option<Duration>) {
        let mut woken = self.woken.lock();
        match timeout {
            _ if *woken => {}
            None => self.wakeup.wait(&mut woken),
            Some(Duration::ZERO) => {}
            Some(timeout) => _ = self.wakeup.wait_for(&mut woken, timeout),
        }
        *woken = false;
    }
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        *self.woken.lock() = true;
        self.wakeup.notify_one();
    }
}

/// Runs a future to its end on this thread.
///
/// The first poll is with a waker that does nothing, so a future that is ready costs no allocation.
pub fn block_on<F: Future>(future: F) -> F::Output {
    block(future, None).expect("with no deadline it only ends when the future does")
}

/// Like [`block_on`], but drops the future and gives `None` once `timeout` has passed.
#[expect(clippy::disallowed_methods, reason = "it blocks a real thread")]
pub fn block_for<F: Future>(future: F, timeout: Duration) -> Option<F::Output> {
    block(future, Instant::now().checked_add(timeout))
}

#[inline]
#[expect(clippy::disallowed_methods, reason = "it blocks a real thread")]
fn block<F: Future>(future: F, deadline: Option<Instant>) -> Option<F::Output> {
    let mut future = pin!(future);
    if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        return Some(output);
    }
    assert!(!is_simulated(), "a blocking call can't wait in the simulator: await its `_async` twin");
    let parker = Arc::new(Parker::default());
    let waker = parker.clone().waker();
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            Some(Duration::ZERO) => return None,
            left => parker.park(left),
        }
    }
}
