//! The operating system's monotonic clock.

use entente_core::{Clock, Time};

/// The operating system's monotonic clock, the one that keeps counting during suspend.
///
/// [`std::time::Instant`] stands still on Linux and macOS while the machine sleeps, so a node that
/// timed its lease with it would wake believing that it still holds its locks.
///
/// | System | Source |
/// |---|---|
/// | Linux, Android, OpenBSD | `CLOCK_BOOTTIME` |
/// | macOS | `CLOCK_MONOTONIC`, which counts sleep there |
/// | Windows | `QueryPerformanceCounter`, which counts sleep |
/// | Other Unix | `CLOCK_MONOTONIC`: check that it counts sleep, if your machines ever do |
///
/// ```
/// use entente_core::Clock;
/// use entente_io::SystemClock;
///
/// let before = SystemClock.now();
/// assert!(SystemClock.now() >= before);
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct SystemClock;

impl Clock for SystemClock {
    #[cfg(unix)]
    #[inline]
    fn now(&self) -> Time {
        use rustix::time::{ClockId, clock_gettime};

        #[cfg(any(target_os = "linux", target_os = "android", target_os = "openbsd"))]
        const SOURCE: ClockId = ClockId::Boottime;
        #[cfg(not(any(target_os = "linux", target_os = "android", target_os = "openbsd")))]
        const SOURCE: ClockId = ClockId::Monotonic;

        let now = clock_gettime(SOURCE);
        Time::from_nanos(now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64)
    }

    #[cfg(not(unix))]
    #[inline]
    fn now(&self) -> Time {
        use std::sync::LazyLock;
        use std::time::Instant;

        static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
        Time::ZERO + ORIGIN.elapsed()
    }
}
