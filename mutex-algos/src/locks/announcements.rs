//! What holders announce, which is how the winner of a named election is observed.

use std::collections::BTreeMap;

use entente_core::FencingToken;

use super::{Announcement, Cx, Event};
use crate::{Algorithm, Name};

/// The newest announcement for each name, as far as this node has heard.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Board(pub(super) BTreeMap<Name, Announcement>);

impl Board {
    pub(super) fn get(&self, name: &Name) -> Option<&Announcement> {
        self.0.get(name)
    }

    /// One holder's announcement may overtake the last one's retraction, so tokens decide.
    pub(super) fn announce<A: Algorithm>(&mut self, name: Name, new: Announcement, cx: &mut Cx<'_, A>) {
        if self.get(&name).is_none_or(|old| old.token < new.token) {
            self.0.insert(name.clone(), new.clone());
            cx.emit(Event::Announced(name, Some(new)));
        }
    }

    pub(super) fn retract<A: Algorithm>(&mut self, name: Name, token: FencingToken, cx: &mut Cx<'_, A>) {
        if self.get(&name).is_some_and(|old| old.token == token) {
            self.0.remove(&name);
            cx.emit(Event::Announced(name, None));
        }
    }

    /// Takes `new` for the whole truth, and tells the user what differs.
    pub(super) fn replace<A: Algorithm>(&mut self, new: Self, cx: &mut Cx<'_, A>) {
        let old = std::mem::replace(self, new);
        for name in old.0.keys().filter(|name| self.get(name).is_none()) {
            cx.emit(Event::Announced(name.clone(), None));
        }
        for (name, announcement) in self.0.iter().filter(|(name, it)| old.get(name) != Some(it)) {
            cx.emit(Event::Announced(name.clone(), Some(announcement.clone())));
        }
    }
}
