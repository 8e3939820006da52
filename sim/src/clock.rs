//! The clock of a simulated machine.

use std::time::Duration;

use entente_core::Time;
use entente_election::views::MAX_DRIFT_PPM;

use crate::Rng;

/// A clock that runs a little fast or slow, from an origin of its own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DriftingClock {
    pub(crate) origin: u64,
    /// How many nanoseconds it counts in a million true ones.
    pub(crate) rate: u64,
}

impl DriftingClock {
    /// A clock within the drift bound. Most are at one end of it, since that is where too thin a margin shows.
    pub(crate) fn random(rng: &mut Rng) -> Self {
        let drift = u64::from(MAX_DRIFT_PPM);
        let any = rng.number(0..=2 * drift);
        let rate = 1_000_000 - drift + rng.pick(&[0, 2 * drift, any]);
        Self { origin: rng.number(0..=1 << 40), rate }
    }

    /// What it reads at the true time `at`.
    pub(crate) fn read(self, at: Duration) -> Time {
        Time::from_nanos(self.origin + (at.as_nanos() * u128::from(self.rate) / 1_000_000) as u64)
    }

    /// The first true time at which it reads `time` or more.
    pub(crate) fn reaches(self, time: Time) -> Duration {
        let nanos =
            (u128::from(time.as_nanos().saturating_sub(self.origin)) * 1_000_000).div_ceil(self.rate.into());
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }
}
