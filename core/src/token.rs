//! Fencing tokens.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A number that comes with a grant and is higher than that of every earlier grant of the name.
///
/// Pass it along with each write. A resource that refuses tokens lower than the highest it has seen
/// is safe even from a holder that paused, lost its lock and doesn't know yet.
///
/// It is the epoch of the view (27 bits) followed by the Lamport time of the grant (36 bits), so it
/// fits a signed 64-bit integer such as SQL's `BIGINT`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "u64", into = "u64")]
pub struct FencingToken(u64);

impl FencingToken {
    const TIME_BITS: u32 = 36;
    /// The highest Lamport time that a token can hold.
    pub const MAX_TIME: u64 = (1 << Self::TIME_BITS) - 1;
    /// The highest epoch that a token can hold.
    pub const MAX_EPOCH: u64 = i64::MAX as u64 >> Self::TIME_BITS;

    /// The token of a grant made in `epoch` at Lamport time `time`, if both are in range.
    pub const fn new(epoch: u64, time: u64) -> Option<Self> {
        if epoch == 0 || epoch > Self::MAX_EPOCH || time > Self::MAX_TIME {
            return None;
        }
        Some(Self(epoch << Self::TIME_BITS | time))
    }

    /// The lowest epoch whose tokens are all above `floor`.
    pub const fn epoch_above(floor: u64) -> u64 {
        (floor >> Self::TIME_BITS) + 1
    }

    /// The epoch of the view in which the grant was made.
    pub const fn epoch(self) -> u64 {
        self.0 >> Self::TIME_BITS
    }

    /// The token as a number.
    pub const fn get(self) -> u64 {
        self.0
    }

    /// The same number, which is always positive, for a signed column.
    pub const fn as_i64(self) -> i64 {
        self.0 as i64
    }
}

impl From<FencingToken> for u64 {
    fn from(token: FencingToken) -> Self {
        token.0
    }
}

impl TryFrom<u64> for FencingToken {
    type Error = InvalidToken;

    #[inline]
    fn try_from(number: u64) -> Result<Self, Self::Error> {
        Self::new(number >> Self::TIME_BITS, number & Self::MAX_TIME).ok_or(InvalidToken(number))
    }
}

/// A number that can't be a [`FencingToken`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0} is not a fencing token, which lies between 2^36 and 2^63")]
pub struct InvalidToken(u64);

impl fmt::Display for FencingToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for FencingToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.epoch(), self.0 & Self::MAX_TIME)
    }
}

#[cfg(test)]
mod tests {
    use super::FencingToken as Token;

    #[test]
    fn the_highest_token_fits_a_bigint() {
        assert_eq!(Token::new(Token::MAX_EPOCH, Token::MAX_TIME).unwrap().as_i64(), i64::MAX);
        assert_eq!(Token::new(Token::MAX_EPOCH + 1, 0), None);
        assert_eq!(Token::new(1, Token::MAX_TIME + 1), None);
    }

    #[test]
    fn a_later_epoch_outranks_any_time() {
        assert!(Token::new(2, 0) > Token::new(1, Token::MAX_TIME));
    }

    #[test]
    fn tokens_start_above_a_floor() {
        for floor in [0, 1, Token::MAX_TIME, Token::MAX_TIME + 1, 1 << 60] {
            assert!(Token::new(Token::epoch_above(floor), 0).unwrap().get() > floor);
        }
    }
}
