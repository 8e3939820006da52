//! The test-and-set lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use entente_core::internal::sync::{hint, thread};
use lock_api::{GuardSend, RawMutex};

use super::sync::LockWord;

/// Data behind a [test-and-set lock](RawTasLock).
///
/// ```
/// use entente_mutex_algos::local::TasMutex;
///
/// static HITS: TasMutex<u64> = TasMutex::new(0);
/// *HITS.lock() += 1;
/// assert_eq!(*HITS.lock(), 1);
/// ```
pub type TasMutex<T> = lock_api::Mutex<RawTasLock, T>;

/// The test-and-set lock: write "locked", and enter if it said "free" before.
///
/// Reading and writing are one atomic step. Were they two, two threads could both see "free".
///
/// It promises exclusion and no order, so a waiter can starve. Every attempt is a write, which
/// takes the cache line from the holder and from all other waiters:
/// [`RawTtasLock`](super::RawTtasLock) avoids that. A waiter yields its core now and then but never
/// sleeps, so hold the lock briefly, and never across an `await`.
#[derive(Debug)]
pub struct RawTasLock {
    locked: LockWord,
}

/// How many attempts a waiter makes before it yields, since a preempted holder may need its core. This lock
/// has no backoff on purpose: it is the textbook's simplest.
const ATTEMPTS: u32 = if cfg!(entente_loom) { 1 } else { 64 };

// SAFETY: of all swaps between two unlocks only the first reads 0, so there is one holder. That
// swap acquires what the unlock before it released. Loom: `tas_excludes`.
unsafe impl RawMutex for RawTasLock {
    const INIT: Self = Self { locked: LockWord::new(0) };

    type Guard = GuardSend;

    #[inline]
    fn lock(&self) -> GuardSend {
        loop {
            for _ in 0..ATTEMPTS {
                if let Some(guard) = self.try_lock() {
                    return guard;
                }
                hint::spin_loop();
            }
            thread::yield_now();
        }
    }

    #[inline]
    fn try_lock(&self) -> Option<GuardSend> {
        (self.locked.swap(1, Acquire) == 0).then(GuardSend::default)
    }

    #[inline]
    unsafe fn unlock(&self, _: GuardSend) {
        self.locked.store(0, Release);
    }

    fn is_locked(&self) -> bool {
        self.locked.load(Relaxed) != 0
    }
}
