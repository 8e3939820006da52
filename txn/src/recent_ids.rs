//! A set of recent transaction ids. It drops old ids, and can tell whether an absent id may be one of those.

use std::collections::BTreeMap;
use std::mem;

use entente_core::Member;
use serde::{Deserialize, Serialize};

use crate::TransactionId;

/// A generation that has this many words is rotated early, which bounds the memory and the size in the log.
const MAX_WORDS: usize = 1 << 18;

/// A bitmap of ids: one bit for each logical time of each origin, in words of 64 bits. The ids of a busy
/// coordinator cost about a byte each.
type Generation = BTreeMap<(u64, Member), u64>;

/// The ids are kept in two generations, so each stays until the second call of [`rotate`](Self::rotate) after
/// it was added. The fields are a stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct RecentIds {
    /// Every id that was forgotten has an earlier time.
    floor: u64,
    older: Generation,
    recent: Generation,
}

fn place(id: TransactionId) -> ((u64, Member), u64) {
    ((id.time / 64, id.origin), 1 << (id.time % 64))
}

/// The time after the latest in `generation`.
fn end(generation: &Generation) -> u64 {
    let last = generation.last_key_value().map(|((word, _), _)| *word);
    let words = generation.iter().rev().take_while(|((word, _), _)| Some(*word) == last);
    let bits = words.fold(0, |all, (_, bits)| all | bits);
    last.map_or(0, |word| word.saturating_mul(64).saturating_add((64 - bits.leading_zeros()).into()))
}

impl RecentIds {
    pub(crate) fn add(&mut self, id: TransactionId) {
        if self.recent.len() >= MAX_WORDS {
            self.rotate();
        }
        let (word, bit) = place(id);
        *self.recent.entry(word).or_default() |= bit;
    }

    pub(crate) fn has(&self, id: TransactionId) -> bool {
        let (word, bit) = place(id);
        [&self.recent, &self.older].iter().any(|ids| ids.get(&word).is_some_and(|bits| bits & bit != 0))
    }

    /// Whether `id` was ever added, or `None` if it may have been forgotten.
    pub(crate) fn look_up(&self, id: TransactionId) -> Option<bool> {
        Some(self.has(id)).filter(|&has| has || id.time >= self.floor)
    }

    /// Forgets the older generation, and begins a new one.
    pub(crate) fn rotate(&mut self) {
        self.floor = self.floor.max(end(&self.older));
        self.older = mem::take(&mut self.recent);
    }

    /// A time after that of every id ever added. A clock that starts here makes no id that
    /// [`look_up`](Self::look_up) takes for a forgotten one.
    pub(crate) fn end(&self) -> u64 {
        self.floor.max(end(&self.older)).max(end(&self.recent))
    }

    /// How many words it holds, each of at most 32 bytes in a log.
    pub(crate) fn words(&self) -> usize {
        self.older.len() + self.recent.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(time: u64) -> TransactionId {
        TransactionId { time, ..TransactionId::ZERO }
    }

    #[test]
    fn what_is_forgotten_is_never_denied() {
        let mut ids = RecentIds::default();
        ids.add(id(70));
        ids.rotate();
        ids.add(id(3));
        assert_eq!([3, 69, 70].map(|time| ids.look_up(id(time))), [Some(true), Some(false), Some(true)]);
        ids.rotate();
        assert_eq!([3, 70, 71].map(|time| ids.look_up(id(time))), [Some(true), None, Some(false)]);
        assert_eq!(ids.end(), 71);
    }

    #[test]
    fn sparse_ids_take_bounded_room() {
        let mut ids = RecentIds::default();
        (0..=2 * MAX_WORDS as u64).for_each(|nth| ids.add(id(64 * nth)));
        assert_eq!((ids.words(), ids.look_up(id(0))), (MAX_WORDS + 1, None));
    }
}
