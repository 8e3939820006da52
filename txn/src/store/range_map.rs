//! A map from ranges of keys to values.

use std::collections::BTreeMap;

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

    /// The keys at which the value changes, in order.
    pub(super) fn edges(&self) -> impl ExactSizeIterator<Item = &Key> {
        self.steps.keys()
    }
}
