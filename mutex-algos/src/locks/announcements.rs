//! Texts that holders show to other nodes. A named election is a lock whose holder announces its value.
//!
//! Every member hears of every announcement. A client hears only of the names that it observes.

use std::collections::{BTreeMap, BTreeSet};

use entente_core::FencingToken;

use super::table::Table;
use super::{Announcement, Cx, Event, Failure, Locks, Message, Ticket};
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

/// At a client: the names that it observes, each with the tickets that do so.
pub(super) type Observed = BTreeMap<Name, BTreeSet<Ticket>>;

impl<A: Algorithm> Table<A> {
    pub(super) fn announce(&self, name: &Name, announcement: Announcement, cx: &mut Cx<'_, A>) {
        self.tell_all(cx, || Message::Announce(name.clone(), announcement.clone()));
        if self.coordinated {
            self.tell_coordinator(Message::Publish(name.clone(), announcement), cx);
        }
    }

    pub(super) fn retract(&self, name: &Name, token: FencingToken, cx: &mut Cx<'_, A>) {
        self.tell_all(cx, || Message::Retract(name.clone(), token));
        if self.coordinated {
            self.tell_coordinator(Message::Unpublish(name.clone(), token), cx);
        }
    }

    /// Tells the members that no coordinator will: all of them, or under a coordinator just this one.
    fn tell_all(&self, cx: &mut Cx<'_, A>, message: impl Fn() -> Message<A::Message>) {
        if !self.coordinated {
            self.broadcast(cx, message);
        } else if !cx.id().is_client() {
            cx.send(cx.id(), message());
        }
    }
}

impl<A: Algorithm> Locks<A> {
    pub(super) fn observe(&mut self, name: Name, ticket: Ticket, cx: &mut Cx<'_, A>) {
        if self.table.unsupported {
            return cx.emit(Event::Failed(ticket, Failure::Unsupported));
        } else if !self.table.usage.add(cx.id(), &name, None) {
            return cx.emit(Event::Failed(ticket, Failure::SessionFull));
        }
        self.observed.entry(name.clone()).or_default().insert(ticket);
        if self.table.running {
            self.table.tell_coordinator(Message::Subscribe(name, ticket), cx);
        }
    }

    pub(super) fn unobserve(&mut self, name: Name, ticket: Ticket, cx: &mut Cx<'_, A>) {
        let Some(tickets) = self.observed.get_mut(&name) else { return };
        if tickets.remove(&ticket) {
            self.table.usage.remove(&name, None);
        }
        if tickets.is_empty() {
            self.observed.remove(&name);
            self.announcements.0.remove(&name);
            if self.table.running {
                self.table.tell_coordinator(Message::Unsubscribe(name), cx);
            }
        }
    }

    /// The coordinator forgets a client's subscriptions whenever the client reports.
    pub(super) fn subscribe_again(&self, cx: &mut Cx<'_, A>) {
        for (name, tickets) in &self.observed {
            for ticket in tickets {
                self.table.tell_coordinator(Message::Subscribe(name.clone(), *ticket), cx);
            }
        }
    }

    /// Whether this node keeps what it hears of `name`.
    pub(super) fn follows(&self, name: &Name, cx: &Cx<'_, A>) -> bool {
        !cx.id().is_client() || self.observed.contains_key(name)
    }

    pub(super) fn on_subscribed(
        &mut self,
        name: Name,
        ticket: Ticket,
        current: Option<Announcement>,
        cx: &mut Cx<'_, A>,
    ) {
        match (current, self.announcements.get(&name)) {
            (Some(current), _) => self.announcements.announce(name, current, cx),
            (None, Some(&Announcement { token, .. })) => self.announcements.retract(name, token, cx),
            (None, None) => {}
        }
        cx.emit(Event::Observed(ticket));
    }
}
