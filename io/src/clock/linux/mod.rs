//! A clock for Linux that counts a suspend and is never slewed, which means sped up or slowed down by a
//! time daemon. The kernel has no clock that does both.
//!
//! | Clock | Is slewed | Counts a suspend |
//! |---|---|---|
//! | `CLOCK_MONOTONIC_RAW` | No | No |
//! | `CLOCK_MONOTONIC` | Yes | No |
//! | `CLOCK_BOOTTIME` | Yes | Yes |
//!
//! The last two differ by exactly the time spent suspended, whatever the slew, so that difference is
//! added to the first. They can't be read at the same instant. But if `CLOCK_BOOTTIME` is read first,
//! the result is never too large, so the largest result so far is the best. It never falls, and it is
//! measured afresh each time, so no error adds up.

#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicI64, Ordering};

use entente_core::Time;
use rustix::time::ClockId;

/// A measurement that took more nanoseconds than this was interrupted, and the next call repeats it.
const UNINTERRUPTED: i64 = 20_000;

/// About 52 days. It is added to every reading, since in a time namespace the sum may be below zero.
const HEADROOM: i64 = 1 << 52;

pub(super) struct Unslewed {
    /// The most by which `CLOCK_BOOTTIME` has been seen to be ahead of `CLOCK_MONOTONIC`.
    suspended: AtomicI64,
    /// What `CLOCK_REALTIME_COARSE` showed just before the last good measurement.
    measured_at: AtomicI64,
}

impl Unslewed {
    pub(super) const fn new() -> Self {
        Self { suspended: AtomicI64::new(i64::MIN), measured_at: AtomicI64::new(i64::MIN) }
    }

    /// The time, given a way to `read` the kernel's clocks in nanoseconds.
    #[inline]
    pub(super) fn now(&self, read: impl Fn(ClockId) -> i64) -> Time {
        // The coarse wall clock is cheap to read, and changes at each tick of the kernel and at each
        // resume. While it shows the same value there has been no suspend, and nothing needs measuring.
        let tick = read(ClockId::RealtimeCoarse);
        if tick != self.measured_at.load(Ordering::Acquire) {
            self.measure(tick, &read);
        }
        // The raw clock is read last. A pause during the measurement makes `suspended` too small,
        // and adds as much to the raw clock, so the sum is not behind the time of this call.
        let suspended = self.suspended.load(Ordering::Acquire);
        Time::from_nanos((HEADROOM + suspended + read(ClockId::MonotonicRaw)) as u64)
    }

    #[cold]
    fn measure(&self, tick: i64, read: &impl Fn(ClockId) -> i64) {
        let [before, boot, after] = [ClockId::Monotonic, ClockId::Boottime, ClockId::Monotonic].map(read);
        self.suspended.fetch_max(boot - after, Ordering::AcqRel);
        if after - before <= UNINTERRUPTED {
            self.measured_at.store(tick, Ordering::Release);
        }
    }
}
