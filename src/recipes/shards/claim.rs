//! What each process that takes part in a set of shards shows to the others.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// It gets no shards yet.
    Entering,
    Active,
    /// It gets no more shards, and is handing over those that it has.
    Leaving,
}

/// As text it is the count, the stage, and a bitmap of the shards: `70 active 0:ff 1:20` has 0 to 7, and 69. Each word
/// of 64 bits comes after its number, and those that are zero are left out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Claim {
    pub(super) count: u32,
    pub(super) stage: Stage,
    /// The shards that it holds, in order.
    pub(super) held: Vec<u32>,
}

const STAGES: [(Stage, &str); 3] =
    [(Stage::Entering, "entering"), (Stage::Active, "active"), (Stage::Leaving, "leaving")];

impl Claim {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let mut words = text.split(' ');
        let (count, stage) = (words.next()?.parse().ok()?, words.next()?);
        let (stage, mut held) = (STAGES.iter().find(|(_, name)| *name == stage)?.0, BTreeSet::new());
        for word in words {
            let (number, bits) = word.split_once(':')?;
            let (first, mut bits) =
                (u32::from(number.parse::<u8>().ok()?) * 64, u64::from_str_radix(bits, 16).ok()?);
            while bits != 0 {
                held.insert(first + bits.trailing_zeros());
                bits &= bits - 1;
            }
        }
        held.last().is_none_or(|last| *last < count).then(|| Self {
            count,
            stage,
            held: held.into_iter().collect(),
        })
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stage = STAGES.iter().find(|(stage, _)| *stage == self.stage).map_or("", |(_, name)| name);
        let mut words = BTreeMap::<u32, u64>::new();
        self.held.iter().for_each(|shard| *words.entry(shard / 64).or_default() |= 1 << (shard % 64));
        write!(f, "{} {stage}", self.count)?;
        words.iter().try_for_each(|(number, bits)| write!(f, " {number}:{bits:x}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Shards, Topic};

    #[test]
    fn the_longest_claim_fits_a_value_and_nonsense_is_no_claim() {
        let all = Claim {
            count: Shards::MAX_COUNT,
            stage: Stage::Entering,
            held: (0..Shards::MAX_COUNT).collect(),
        };
        assert!(all.to_string().len() <= Topic::MAX_VALUE);
        assert_eq!(Claim::parse(&all.to_string()), Some(all));
        assert_eq!(Claim::parse("70 active 0:3 1:20").map(|claim| claim.held), Some(vec![0, 1, 69]));
        for text in ["", "70", "70 asleep", "x active", "69 active 1:20", "70 active 0", "70 active 999:1"] {
            assert_eq!(Claim::parse(text), None, "{text}");
        }
    }
}
