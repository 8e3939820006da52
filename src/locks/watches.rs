//! The values that callers watch, one for each name.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use entente_core::wait::Watch;
use entente_mutex_algos::Name;

/// A name's watch lasts only while a caller has it.
pub(super) struct Watches<T> {
    by_name: BTreeMap<Name, Weak<Watch<T>>>,
    /// When there are this many, those that nobody has are taken out.
    sweep_at: usize,
}

impl<T> Watches<T> {
    pub(super) fn new() -> Self {
        Self { by_name: BTreeMap::new(), sweep_at: 0 }
    }

    pub(super) fn get(&self, name: &Name) -> Option<Arc<Watch<T>>> {
        self.by_name.get(name)?.upgrade()
    }

    /// The watch on `name`. If there is none yet, it begins with `current`.
    pub(super) fn get_or_insert(&mut self, name: &Name, current: T) -> Arc<Watch<T>> {
        self.get(name).unwrap_or_else(|| {
            if self.by_name.len() >= self.sweep_at {
                self.by_name.retain(|_, watch| watch.strong_count() > 0);
                self.sweep_at = 2 * self.by_name.len();
            }
            let watch = Arc::new(Watch::new(current));
            self.by_name.insert(name.clone(), Arc::downgrade(&watch));
            watch
        })
    }

    pub(super) fn all(&self) -> impl Iterator<Item = Arc<Watch<T>>> {
        self.by_name.values().filter_map(Weak::upgrade)
    }
}
