//! Time, in the form that openraft takes it.

use std::ops::{Add, AddAssign, Sub, SubAssign};
use std::time::Duration;

use entente_core::Time;

/// A reading of the executor's clock, in nanoseconds. openraft subtracts spans from early readings, so unlike a
/// [`Time`] it can be negative, and it is wide enough never to overflow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Instant(i128);

impl From<Time> for Instant {
    fn from(time: Time) -> Self {
        Self(time.as_nanos().into())
    }
}

impl From<Instant> for Time {
    /// Gives the nearest time that there is.
    fn from(instant: Instant) -> Self {
        Self::from_nanos(instant.0.max(0).try_into().unwrap_or(u64::MAX))
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0 + span.as_nanos().cast_signed())
    }
}

impl Sub<Duration> for Instant {
    type Output = Self;

    fn sub(self, span: Duration) -> Self {
        Self(self.0 - span.as_nanos().cast_signed())
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos((self.0 - earlier.0).max(0).try_into().unwrap_or(u64::MAX))
    }
}

impl AddAssign<Duration> for Instant {
    fn add_assign(&mut self, span: Duration) {
        *self = *self + span;
    }
}

impl SubAssign<Duration> for Instant {
    fn sub_assign(&mut self, span: Duration) {
        *self = *self - span;
    }
}
