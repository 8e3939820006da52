//! Exclusive, shared and counted holds, all as one rule.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, de};

/// How a name is held: a number of units, and a limit on the units that may be held at once.
///
/// Holds may exist at the same time if their units add up to no more than the lowest of their limits.
/// Exclusive is one of one, and shared is one of any number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Mode {
    units: u32,
    limit: u32,
}

impl Mode {
    /// No other hold may exist beside this one.
    pub const EXCLUSIVE: Self = Self { units: 1, limit: 1 };
    /// Any number of shared holds may exist at once.
    pub const SHARED: Self = Self { units: 1, limit: u32::MAX };

    /// `units` permits of a semaphore that has `limit` permits. It is `None` if `units` is 0 or above `limit`.
    pub const fn permits(units: u32, limit: u32) -> Option<Self> {
        if units == 0 || units > limit { None } else { Some(Self { units, limit }) }
    }

    /// How many units it holds.
    pub const fn units(self) -> u32 {
        self.units
    }

    /// The most units that may be held at once, its own among them.
    pub const fn limit(self) -> u32 {
        self.limit
    }

    /// Whether it is [`EXCLUSIVE`](Self::EXCLUSIVE).
    #[inline]
    pub fn is_exclusive(self) -> bool {
        self == Self::EXCLUSIVE
    }

    /// Whether all of `modes` may be held at the same time.
    pub fn fit(modes: impl IntoIterator<Item = Self>) -> bool {
        Load::of(modes).fits()
    }
}

/// A request that never fits would stand at the head of its queue for good, so it doesn't decode.
impl<'de> Deserialize<'de> for Mode {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Unchecked {
            units: u32,
            limit: u32,
        }

        let Unchecked { units, limit } = Unchecked::deserialize(deserializer)?;
        let refusal = || de::Error::custom(format_args!("a hold can't take {units} of {limit} permits"));
        Self::permits(units, limit).ok_or_else(refusal)
    }
}

impl fmt::Debug for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::EXCLUSIVE => f.write_str("exclusive"),
            Self::SHARED => f.write_str("shared"),
            Self { units, limit } => write!(f, "{units} of {limit}"),
        }
    }
}

/// The sum of some modes: their total units, and the lowest of their limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Load {
    units: u64,
    limit: u32,
}

impl Load {
    pub(crate) const NONE: Self = Self { units: 0, limit: u32::MAX };

    pub(crate) fn of(modes: impl IntoIterator<Item = Mode>) -> Self {
        modes.into_iter().fold(Self::NONE, |load, mode| load.with(mode, 1))
    }

    #[inline]
    pub(crate) fn with(self, mode: Mode, times: u32) -> Self {
        self.plus(Self { units: u64::from(mode.units) * u64::from(times), limit: mode.limit })
    }

    #[inline]
    pub(crate) fn plus(self, other: Self) -> Self {
        Self { units: self.units.saturating_add(other.units), limit: self.limit.min(other.limit) }
    }

    #[inline]
    pub(crate) fn fits(self) -> bool {
        self.units <= self.limit.into()
    }
}
