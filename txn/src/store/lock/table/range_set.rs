//! A set of ranges that can say which of them contain a key.

use std::collections::BTreeMap;

use super::Level;
use crate::kv::key::Key;

/// The ranges lie in layers, and those of one layer don't overlap. So a search takes one look in each layer, and
/// costs no more for all the ranges that lie side by side.
#[derive(Default)]
pub(super) struct RangeSet {
    /// Each maps a range's start to its end and its level.
    layers: Vec<BTreeMap<Key, (Key, Level)>>,
}

impl RangeSet {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.layers.is_empty()
    }

    pub(super) fn around(&self, key: &Key) -> impl Iterator<Item = &Level> {
        let nearest = self.layers.iter().filter_map(move |layer| layer.range(..=key).next_back());
        nearest.filter(move |(_, (end, _))| key < end).map(|(_, (_, level))| level)
    }

    pub(super) fn insert(&mut self, level: &Level, (start, end): &(Key, Key)) {
        let has_room = |layer: &BTreeMap<Key, (Key, Level)>| {
            layer.range(..end).next_back().is_none_or(|(_, (its_end, _))| its_end <= start)
        };
        let layer = match self.layers.iter().position(has_room) {
            Some(at) => &mut self.layers[at],
            None => self.layers.push_mut(BTreeMap::new()),
        };
        layer.insert(start.clone(), (end.clone(), level.clone()));
    }

    pub(super) fn remove(&mut self, (start, end): &(Key, Key)) {
        let has_it = |layer: &BTreeMap<Key, (Key, Level)>| layer.get(start).is_some_and(|it| it.0 == *end);
        let Some(at) = self.layers.iter().position(has_it) else { return };
        self.layers[at].remove(start);
        if self.layers[at].is_empty() {
            self.layers.swap_remove(at);
        }
    }
}
