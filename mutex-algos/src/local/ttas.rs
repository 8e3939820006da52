//! The test-and-test-and-set lock, with exponential backoff.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use lock_api::{GuardSend, RawMutex};

use super::sync::{Backoff, LockWord};

/// Data behind a [test-and-test-and-set lock](RawTtasLock).
///
/// ```
/// use entente_mutex_algos::local::TtasMutex;
///
/// let total = TtasMutex::new(0);
/// std::thread::scope(|threads| {
///     for _ in 0..4 {
///         threads.spawn(|| *total.lock() += 1);
///     }
/// });
/// assert_eq!(total.into_inner(), 4);
/// ```
pub type TtasMutex<T> = lock_api::Mutex<RawTtasLock, T>;

/// The test-and-test-and-set lock: read until it looks free, and only then try to take it.
///
/// Waiters that only read share the cache line instead of fighting for it. They also pause for
/// longer after each read, so that they don't all rush at once when the lock is freed.
///
/// It promises exclusion and no order, so a waiter can starve. A waiter soon yields its core but
/// never sleeps, so hold the lock briefly, and never across an `await`.
#[derive(Debug)]
pub struct RawTtasLock {
    locked: LockWord,
}

impl RawTtasLock {
    /// Returns whether this call took the lock.
    #[inline]
    fn set(&self) -> bool {
        self.locked.compare_exchange(0, 1, Acquire, Relaxed).is_ok()
    }

    #[cold]
    fn contend(&self) {
        let backoff = Backoff::new();
        while self.try_lock().is_none() {
            backoff.snooze();
        }
    }
}

// SAFETY: only `set` grants the lock, by changing 0 to 1 atomically, and only the holder writes 0.
// That change acquires what the unlock before it released. Loom: `ttas_excludes`.
unsafe impl RawMutex for RawTtasLock {
    const INIT: Self = Self { locked: LockWord::new(0) };

    type Guard = GuardSend;

    #[inline]
    fn lock(&self) -> GuardSend {
        // The lock is usually free, and then reading it first would fetch its cache line twice.
        if !self.set() {
            self.contend();
        }
        GuardSend::default()
    }

    #[inline]
    fn try_lock(&self) -> Option<GuardSend> {
        (!self.is_locked() && self.set()).then(GuardSend::default)
    }

    #[inline]
    unsafe fn unlock(&self, _: GuardSend) {
        self.locked.store(0, Release);
    }

    #[inline]
    fn is_locked(&self) -> bool {
        self.locked.load(Relaxed) != 0
    }
}
