//! Seeded choices.

use std::ops::RangeInclusive;
use std::time::Duration;

/// A source of choices that a seed repeats exactly.
#[derive(Clone, Debug)]
pub struct Rng(fastrand::Rng);

impl Rng {
    /// The choices of `seed`.
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    /// Another source, seeded from this one, whose choices don't disturb this one's.
    pub fn fork(&mut self) -> Self {
        Self::new(self.number(0..=u64::MAX))
    }

    /// A number in `range`.
    pub fn number(&mut self, range: RangeInclusive<u64>) -> u64 {
        self.0.u64(range)
    }

    /// True with this probability.
    pub fn chance(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.0.f64() < probability
    }

    /// A span in `range`.
    pub fn span(&mut self, range: RangeInclusive<Duration>) -> Duration {
        Duration::from_nanos(self.number(range.start().as_nanos() as u64..=range.end().as_nanos() as u64))
    }

    /// One of `items`.
    ///
    /// # Panics
    /// If there are none.
    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.number(0..=items.len() as u64 - 1) as usize].clone()
    }

    /// Puts `items` in a random order.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        self.0.shuffle(items);
    }
}
