//! What a node keeps for each name, for as long as there is anything to keep.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use entente_core::NodeId;

use super::Step;
use crate::Name;

/// One node's variables for one name: all that a textbook's "site" has.
pub(super) trait Site: PartialEq + Default {
    /// The variables of node `me` for a name that has never been used.
    fn initial(_me: NodeId, _home: NodeId) -> Self {
        Self::default()
    }

    fn is_initial<M>(&self, step: &Step<'_, M>) -> bool {
        *self == Self::initial(step.me(), step.home())
    }
}

/// Where a node stands with the critical section.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Phase {
    #[default]
    Idle,
    Waiting,
    Inside,
}

impl Phase {
    /// Enters if this node waits and `may`. Once inside, it passes on whether the name is `wanted`.
    pub(super) fn advance<M>(&mut self, may: bool, wanted: bool, step: &mut Step<'_, M>) {
        if *self == Self::Waiting && may {
            *self = Self::Inside;
            step.enter();
        }
        if *self == Self::Inside && wanted {
            step.wanted();
        }
    }
}

/// The sites that are not in their initial state.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Sites<S>(BTreeMap<Name, S>);

impl<S: Site> Sites<S> {
    /// Runs `work` on the site of the step's name.
    pub(super) fn with<M>(&mut self, step: &mut Step<'_, M>, work: impl FnOnce(&mut S, &mut Step<'_, M>)) {
        let mut site = match self.0.entry(step.name().clone()) {
            Entry::Occupied(site) => site,
            Entry::Vacant(room) => room.insert_entry(S::initial(step.me(), step.home())),
        };
        work(site.get_mut(), step);
        if site.get().is_initial(step) {
            site.remove();
        }
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }
}
