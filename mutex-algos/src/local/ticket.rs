//! The ticket lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use entente_core::internal::sync::thread;
use lock_api::{GuardSend, RawMutex};

use super::sync::{Backoff, LockWord};

/// Data behind a [ticket lock](RawTicketLock).
///
/// ```
/// use entente_mutex_algos::local::TicketMutex;
///
/// let log = TicketMutex::new(Vec::new());
/// let mut held = log.lock();
/// held.push("first");
/// assert!(log.try_lock().is_none());
/// ```
pub type TicketMutex<T> = lock_api::Mutex<RawTicketLock, T>;

/// The ticket lock: draw a number, and wait until it is served.
///
/// Threads enter in the order in which they drew, so nobody starves. The price is that only one
/// particular thread can go next. With more threads than cores it is often not running, and a
/// handover then costs a context switch. Waiters never sleep, so hold the lock briefly, and never
/// across an `await`.
#[derive(Debug)]
pub struct RawTicketLock {
    next: LockWord,
    serving: LockWord,
}

impl RawTicketLock {
    #[cold]
    fn await_turn(&self, ticket: u64) {
        let backoff = Backoff::new();
        loop {
            match ticket.wrapping_sub(self.serving.load(Acquire)) {
                0 => return,
                1 => backoff.snooze(),
                // Others must run before we can, and may need this core to do it.
                _ => thread::yield_now(),
            }
        }
    }
}

// SAFETY: each ticket is drawn once (64 bits never wrap around), its owner enters only when
// `serving` equals it, and only the holder advances `serving`. The load that admits a thread
// acquires what that advance released. Loom: `ticket_excludes`.
unsafe impl RawMutex for RawTicketLock {
    const INIT: Self = Self { next: LockWord::new(0), serving: LockWord::new(0) };

    type Guard = GuardSend;

    #[inline]
    fn lock(&self) -> GuardSend {
        let ticket = self.next.fetch_add(1, Relaxed);
        if self.serving.load(Acquire) != ticket {
            self.await_turn(ticket);
        }
        GuardSend::default()
    }

    #[inline]
    fn try_lock(&self) -> Option<GuardSend> {
        // A ticket can't be given back, so draw one only if it is the one being served.
        let serving = self.serving.load(Acquire);
        let drawn = self.next.compare_exchange(serving, serving.wrapping_add(1), Relaxed, Relaxed);
        drawn.is_ok().then(GuardSend::default)
    }

    #[inline]
    unsafe fn unlock(&self, _: GuardSend) {
        self.serving.store(self.serving.load(Relaxed).wrapping_add(1), Release);
    }

    fn is_locked(&self) -> bool {
        self.serving.load(Relaxed) != self.next.load(Relaxed)
    }
}

#[cfg(all(test, not(entente_loom)))]
mod tests {
    use super::*;

    #[test]
    fn admits_in_order_of_arrival() {
        let order = &TicketMutex::new(Vec::new());
        // SAFETY: the raw lock is only read.
        let raw = unsafe { order.raw() };
        thread::scope(|threads| {
            let _held = order.lock();
            for arrival in 1..=5 {
                threads.spawn(move || order.lock().push(arrival));
                while raw.next.load(Relaxed) <= arrival {
                    thread::yield_now();
                }
            }
        });
        assert_eq!(*order.lock(), [1, 2, 3, 4, 5]);
    }
}
