//! An algorithm's state for each name, which is stored only while it differs from the initial state.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use entente_core::NodeId;

use super::Step;
use crate::Name;

/// One node's variables for one name. A textbook describes these, since it deals with a single lock.
pub(super) trait NameState: PartialEq + Default {
    /// The variables of node `me` for a name that has never been used.
    fn initial(_me: NodeId, _home: NodeId) -> Self {
        Self::default()
    }

    fn is_initial<M>(&self, step: &Step<'_, M>) -> bool {
        *self == Self::initial(step.me(), step.home())
    }
}

/// Whether a node is outside the critical section, waits to enter it, or is inside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Phase {
    #[default]
    Idle,
    Waiting,
    Inside,
}

impl Phase {
    /// Enters if this node is waiting and `may_enter` is true. While it is inside, it reports whether the
    /// name is `wanted` by another node.
    pub(super) fn advance<M>(&mut self, may_enter: bool, wanted: bool, step: &mut Step<'_, M>) {
        if *self == Self::Waiting && may_enter {
            *self = Self::Inside;
            step.enter();
        }
        if *self == Self::Inside && wanted {
            step.wanted();
        }
    }
}

/// The state of each name. A name in its initial state has no entry, so an idle name costs no memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct PerName<S>(BTreeMap<Name, S>);

impl<S: NameState> PerName<S> {
    /// Runs `work` on the state of the step's name.
    pub(super) fn with<M>(&mut self, step: &mut Step<'_, M>, work: impl FnOnce(&mut S, &mut Step<'_, M>)) {
        let mut state = match self.0.entry(step.name().clone()) {
            Entry::Occupied(state) => state,
            Entry::Vacant(vacant) => vacant.insert_entry(S::initial(step.me(), step.home())),
        };
        work(state.get_mut(), step);
        if state.get().is_initial(step) {
            state.remove();
        }
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }
}
