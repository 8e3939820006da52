//! Texts that holders show to every member. A named election is a lock whose holder announces its value.

use std::collections::BTreeMap;

use entente_core::FencingToken;

use super::{Announcement, Cx, Event};
use crate::{Algorithm, Name};

/// The newest announcement for each name, as far as this node has heard.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Announcements(pub(super) BTreeMap<Name, Announcement>);

impl Announcements {
    pub(super) fn get(&self, name: &Name) -> Option<&Announcement> {
        self.0.get(name)
    }

    /// Stores an announcement if its token is the highest so far. Tokens decide, because a new holder's
    /// announcement may arrive before the previous holder's retraction.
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

    /// Replaces all announcements with `new`, and emits an event for each name that changed.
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
