//! A bound on the idle names for which an algorithm keeps a token or permissions.

use std::collections::{BTreeSet, VecDeque};

use super::{Cx, Locks};
use crate::{Algorithm, Name};

/// The names that have lingered, each once and oldest first. Some may be in use again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Lingering {
    order: VecDeque<Name>,
    names: BTreeSet<Name>,
}

impl Lingering {
    pub(super) fn add(&mut self, name: &Name) {
        if self.names.insert(name.clone()) {
            self.order.push_back(name.clone());
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.order.len()
    }
}

impl<A: Algorithm> Locks<A> {
    /// Has the algorithm forget several names at once, so that their messages share a packet.
    pub(super) fn forget_oldest(&mut self, cx: &mut Cx<'_, A>) {
        let capacity = self.table.config.linger;
        for _ in capacity - capacity / 16..self.table.lingering.len() {
            let Some(name) = self.table.lingering.order.pop_front() else { return };
            self.table.lingering.names.remove(&name);
            self.with_entry(&name, |table, entry| table.call(&name, entry, cx, A::forget));
        }
    }
}
