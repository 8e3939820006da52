//! The operating system's monotonic clock.

#[cfg(any(target_os = "linux", target_os = "android"))]
mod linux;

use entente_core::{Clock, Time};

/// A monotonic clock of the operating system that counts a suspend, and that no time daemon takes
/// beyond the 1% of drift that leases allow for.
///
/// [`std::time::Instant`] stands still on Linux and macOS while the machine sleeps, so a node that
/// timed its lease with it would wake believing that it still holds its locks. On Linux it also
/// follows the time daemon, and chrony slews by up to 8.3%.
///
/// | System | Source | A time daemon changes its rate |
/// |---|---|---|
/// | Linux, Android | `CLOCK_MONOTONIC_RAW`, plus the time spent suspended | Never |
/// | macOS, iOS | `CLOCK_MONOTONIC_RAW`, which counts sleep there | Never |
/// | Windows | `QueryPerformanceCounter`, which counts sleep | Never |
/// | FreeBSD | `CLOCK_MONOTONIC`, which counts sleep there | By about 0.5% at most |
/// | OpenBSD | `CLOCK_BOOTTIME` | By about 0.5% at most |
/// | NetBSD | `CLOCK_MONOTONIC`: check that it counts sleep, if your machines ever do | By about 0.5% at most |
/// | illumos | `CLOCK_MONOTONIC`: check that it counts sleep | Never |
/// | Other Unix | `CLOCK_MONOTONIC`: check that it counts sleep | Check this too |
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
    #[inline]
    fn now(&self) -> Time {
        cfg_select! {
            any(target_os = "linux", target_os = "android") => {
                static CLOCK: linux::Unslewed = linux::Unslewed::new();
                CLOCK.now(|clock| read(clock) as i64)
            }
            target_vendor = "apple" => {
                // `CLOCK_MONOTONIC` is worked out from the wall clock there, and sometimes steps back.
                let raw = nix::time::ClockId::from_raw(nix::libc::CLOCK_MONOTONIC_RAW);
                let now = raw.now().expect("macOS has had this clock since 10.12");
                Time::ZERO + std::time::Duration::from(now)
            }
            target_os = "openbsd" => { Time::from_nanos(read(rustix::time::ClockId::Boottime)) }
            unix => { Time::from_nanos(read(rustix::time::ClockId::Monotonic)) }
            _ => {
                static ORIGIN: std::sync::LazyLock<std::time::Instant> =
                    std::sync::LazyLock::new(std::time::Instant::now);
                Time::ZERO + ORIGIN.elapsed()
            }
        }
    }
}

/// One of the system's clocks, in nanoseconds.
#[cfg(all(unix, not(target_vendor = "apple")))]
#[inline]
fn read(clock: rustix::time::ClockId) -> u64 {
    let now = rustix::time::clock_gettime(clock);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
