//! How many holders each topic has, and how many it had when each of them came. A limit on a topic's size rests on the
//! second, so that of many who come at once just the last are turned away.

use std::collections::BTreeMap;

use crate::Name;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Arrivals {
    sizes: BTreeMap<Name, usize>,
    places: BTreeMap<Name, usize>,
}

impl Arrivals {
    /// Counts a name that is announced, if it is in a topic and is new there.
    pub(super) fn insert(&mut self, name: &Name) {
        if name.is_in_topic() && !self.places.contains_key(name) {
            let size = self.sizes.entry(name.observed_as()).or_default();
            *size += 1;
            self.places.insert(name.clone(), *size);
        }
    }

    pub(super) fn remove(&mut self, name: &Name) {
        if self.places.remove(name).is_some() {
            let (topic, size) = (name.observed_as(), self.size(&name.observed_as()) - 1);
            _ = if size == 0 { self.sizes.remove(&topic) } else { self.sizes.insert(topic, size) };
        }
    }

    pub(super) fn size(&self, topic: &Name) -> usize {
        self.sizes.get(topic).copied().unwrap_or(0)
    }

    /// The size of its topic once `name` had come, or 0 if it isn't there.
    pub(super) fn place(&self, name: &Name) -> usize {
        self.places.get(name).copied().unwrap_or(0)
    }
}
