//! The keys that transactions tend to read and then write, while others do the same.
//!
//! Of the transactions that share a read lock and then want to write, all but one are deadlocked. So once an
//! upgrade has had to wait, the key counts as *hot*, and its readers take a write lock from the start.

use std::collections::BTreeMap;

use crate::kv::key::Key;

/// How many keys are remembered. Past it one is forgotten, and must be found hot again.
const MAX_KEYS: usize = 1024;
/// A reader that goes on to write adds this to its key's score, and one that doesn't takes 1 off. So a key stays
/// hot while at least one in five of its readers writes.
const REWARD: u8 = 4;
const MAX_SCORE: u8 = 32;

/// Each hot key with its score, which is never 0.
#[derive(Default)]
pub(super) struct HotKeys(BTreeMap<Key, u8>);

impl HotKeys {
    pub(super) fn contains(&self, key: &Key) -> bool {
        self.0.contains_key(key)
    }

    /// A reader of the key has written it, or has had to wait to.
    pub(super) fn raise(&mut self, key: Key) {
        if self.0.len() == MAX_KEYS && !self.contains(&key) {
            let next = self.0.range(&key..).chain(&self.0).next().map(|(next, _)| next.clone());
            next.and_then(|next| self.0.remove(&next));
        }
        let score = self.0.entry(key).or_default();
        *score = MAX_SCORE.min(*score + REWARD);
    }

    /// A reader was given a write lock on the key, and didn't need it.
    pub(super) fn lower(&mut self, key: &Key) {
        match self.0.get_mut(key) {
            Some(1) => drop(self.0.remove(key)),
            Some(score) => *score -= 1,
            None => {}
        }
    }
}
