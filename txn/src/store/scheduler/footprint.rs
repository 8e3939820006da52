//! Sets of keys and ranges of keys.

use std::collections::{BTreeMap, BTreeSet};

use super::Reads;
use crate::kv::key::{Key, Span};

/// A map that gives every possible key a value, `base` at first. It stores only the keys at which the value
/// changes.
pub(super) struct RangeMap<V> {
    base: V,
    steps: BTreeMap<Key, V>,
}

impl<V: Copy + PartialEq> RangeMap<V> {
    pub(super) fn new(base: V) -> Self {
        Self { base, steps: BTreeMap::new() }
    }

    pub(super) fn get(&self, key: &Key) -> V {
        self.steps.range(..=key).next_back().map_or(self.base, |(_, &value)| value)
    }

    pub(super) fn update(&mut self, span: &Span, change: impl Fn(V) -> V) {
        for edge in [&span.start, &span.end] {
            self.steps.insert(edge.clone(), self.get(edge));
        }
        let mut before = self.steps.range(..&span.start).next_back().map_or(self.base, |(_, &value)| value);
        let level = self.steps.extract_if(span.start.clone()..=span.end.clone(), |key, value| {
            if *key < span.end {
                *value = change(*value);
            }
            std::mem::replace(&mut before, *value) == *value
        });
        level.for_each(drop);
    }
}

/// What a transaction has read.
pub(super) struct Footprint {
    keys: BTreeSet<Key>,
    spans: RangeMap<bool>,
}

impl Default for Footprint {
    fn default() -> Self {
        Self { keys: BTreeSet::new(), spans: RangeMap::new(false) }
    }
}

impl Footprint {
    pub(super) fn add_key(&mut self, key: &Key) {
        self.keys.insert(key.clone());
    }

    pub(super) fn add_span(&mut self, span: &Span) {
        self.spans.update(span, |_| true);
    }

    pub(super) fn contains(&self, key: &Key) -> bool {
        self.keys.contains(key) || self.spans.get(key)
    }

    pub(super) fn len(&self) -> usize {
        self.keys.len() + self.spans.steps.len()
    }

    /// The ranges that were read. The map's keys are their starts and their ends in turn.
    fn spans(&self) -> impl Iterator<Item = (&Key, &Key)> {
        let mut edges = self.spans.steps.keys();
        std::iter::from_fn(move || Some((edges.next()?, edges.next()?)))
    }

    /// Finds an entry of `map` whose key was read, and for whose value `matters` is true. It walks the map or
    /// the reads, whichever is smaller.
    pub(super) fn find_in<'a, V>(
        &self,
        map: &'a BTreeMap<Key, V>,
        matters: impl Fn(&V) -> bool,
    ) -> Option<(&'a Key, &'a V)> {
        if map.len() <= self.len() {
            return map.iter().find(|(key, value)| matters(value) && self.contains(key));
        }
        let keys = self.keys.iter().filter_map(|key| map.get_key_value(key));
        let spans = self.spans().flat_map(|(start, end)| map.range::<Key, _>(start..end));
        keys.chain(spans).find(|(_, value)| matters(value))
    }

    pub(super) fn to_reads(&self) -> Reads {
        let spans = self.spans().map(|(start, end)| start.clone()..end.clone()).collect();
        Reads { keys: self.keys.iter().cloned().collect(), spans }
    }
}
