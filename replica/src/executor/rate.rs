//! The rate at which the executor's clock runs.

use std::time::Duration;

use entente_core::Time;

/// Turns the node's time into the executor's, and back. The two are the same unless a rate has been set.
#[derive(Debug, Default)]
pub(super) struct Rate(Option<Scale>);

#[derive(Clone, Copy, Debug)]
struct Scale {
    /// One moment, on the node's clock and on the executor's.
    since: [Time; 2],
    /// One span in nanoseconds, on the node's clock and on the executor's.
    span: [u128; 2],
}

impl Scale {
    /// Converts from clock 0 to clock 1, or the other way. It rounds up, so a deadline is never early.
    fn convert(self, time: Time, from: usize) -> Time {
        let elapsed = ((time - self.since[from]).as_nanos() * self.span[1 - from]).div_ceil(self.span[from]);
        self.since[1 - from] + Duration::from_nanos(elapsed.try_into().unwrap_or(u64::MAX))
    }
}

impl Rate {
    /// From `now` on, `inner` passes on the executor's clock while `outer` does on the node's.
    pub(super) fn set(&mut self, inner: Duration, outer: Duration, now: Time) {
        if self.0.is_some() || inner != outer {
            self.0 =
                Some(Scale { since: [now, self.inward(now)], span: [outer.as_nanos(), inner.as_nanos()] });
        }
    }

    #[inline]
    pub(super) fn inward(&self, time: Time) -> Time {
        self.0.map_or(time, |scale| scale.convert(time, 0))
    }

    #[inline]
    pub(super) fn outward(&self, time: Time) -> Time {
        self.0.map_or(time, |scale| scale.convert(time, 1))
    }

    /// The node's time for a past reading of the executor's clock, as if the present rate had always held.
    pub(super) fn time_of(&self, reading: Time, now: Time) -> Time {
        let inner = self.inward(now);
        let age = self.outward(inner + (inner - reading)) - now;
        Time::ZERO + (now - Time::ZERO).saturating_sub(age)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_rate_makes_no_jump_and_no_deadline_comes_early() {
        let (mut rate, at) = (Rate::default(), |millis| Time::ZERO + Duration::from_millis(millis));
        rate.set(Duration::from_secs(1), Duration::from_secs(3), at(600));
        assert_eq!([rate.inward(at(600)), rate.inward(at(3600))], [at(600), at(1600)]);
        rate.set(Duration::from_secs(1), Duration::from_millis(300), at(3600));
        assert_eq!([rate.inward(at(3600)), rate.inward(at(3900))], [at(1600), at(2600)]);
        assert_eq!([1600, 600].map(|it| rate.time_of(at(it), at(3900))), [at(3600), at(3300)]);
        assert!((1600..1700).all(|millis| rate.inward(rate.outward(at(millis))) >= at(millis)));
    }
}
