//! The limit on the number of idle names for which an algorithm keeps a token or permissions.

use std::collections::{BTreeSet, VecDeque};

use super::{Cx, Locks};
use crate::{Algorithm, Name};

/// The names that the algorithm has marked with [`Step::linger`](crate::algorithms::Step::linger), each
/// once and oldest first. Some may be in use again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct IdleNames {
    order: VecDeque<Name>,
    names: BTreeSet<Name>,
}

impl IdleNames {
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
    /// Has the algorithm forget the oldest idle names. It takes several at once, so that their messages
    /// share a packet.
    pub(super) fn forget_oldest(&mut self, cx: &mut Cx<'_, A>) {
        let capacity = self.table.config.linger;
        for _ in capacity - capacity / 16..self.table.idle.len() {
            let Some(name) = self.table.idle.order.pop_front() else { return };
            self.table.idle.names.remove(&name);
            self.with_entry(&name, |table, entry| table.call(&name, entry, cx, A::forget));
        }
    }
}
