//! Texts that holders show to other nodes. A named election is a lock whose holder announces its value.
//!
//! Every member hears of every announcement. A client hears only of the names that it observes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use entente_core::FencingToken;

use super::recovery::SLICE;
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

/// For how many names [`Retracted`] remembers a token.
const RETRACTIONS_KEPT: usize = 4096;

/// Among peers: the highest token that has been retracted lately for each name.
///
/// Each holder sends its own announcement, so one may arrive after its successor's has come and gone. It must
/// not bring back a term that is over. A coordinator sends them all in order, and needs none of this.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Retracted {
    tokens: BTreeMap<Name, FencingToken>,
    /// The same names, in the order in which they are forgotten.
    order: VecDeque<Name>,
}

impl Retracted {
    pub(super) fn note(&mut self, name: &Name, token: FencingToken) {
        if let Some(highest) = self.tokens.get_mut(name) {
            *highest = token.max(*highest);
            return;
        }
        self.tokens.insert(name.clone(), token);
        self.order.push_back(name.clone());
        if self.order.len() > RETRACTIONS_KEPT
            && let Some(oldest) = self.order.pop_front()
        {
            self.tokens.remove(&oldest);
        }
    }

    /// Whether the term with this token is known to be over.
    pub(super) fn covers(&self, name: &Name, token: FencingToken) -> bool {
        self.tokens.get(name).is_some_and(|highest| token <= *highest)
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
            if self.announcements.0.remove(&name).is_some() {
                cx.emit(Event::Announced(name.clone(), None));
            }
            if self.table.running {
                self.table.tell_coordinator(Message::Unsubscribe(name), cx);
            }
        }
    }

    /// Renews the next slice of the subscriptions, which the coordinator forgets whenever a client reports.
    /// Each answer has a text, and all of them at once could overflow the link.
    pub(super) fn subscribe_again(&mut self, cx: &mut Cx<'_, A>) {
        let last = self.recovery.resubscribed.take();
        let names = self.observed.range(last.as_ref().map_or(Name::least(), |(name, _)| name.clone())..);
        let all = names.flat_map(|(name, tickets)| tickets.iter().map(|ticket| (name.clone(), *ticket)));
        let mut slice = Vec::from_iter(all.skip_while(|it| Some(it) <= last.as_ref()).take(SLICE + 1));
        if slice.len() > SLICE {
            slice.pop();
            self.recovery.resubscribed = slice.last().cloned();
        }
        for (name, ticket) in slice {
            self.table.tell_coordinator(Message::Subscribe(name, ticket), cx);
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
        if self.recovery.resubscribed.as_ref().is_some_and(|(last, of)| (last, *of) == (&name, ticket)) {
            self.subscribe_again(cx);
        }
        match (current, self.announcements.get(&name)) {
            _ if !self.follows(&name, cx) => return,
            (Some(current), _) => self.announcements.announce(name, current, cx),
            (None, Some(&Announcement { token, .. })) => self.announcements.retract(name, token, cx),
            (None, None) => {}
        }
        cx.emit(Event::Observed(ticket));
    }
}

#[cfg(test)]
mod tests {
    use entente_core::internal::{Input, Machine};
    use entente_core::{Incarnation, Member, NodeId, Time, View};

    use super::*;
    use crate::algorithms::Lamport;
    use crate::locks::Config;

    #[test]
    fn an_announcement_that_comes_after_its_successor_has_gone_is_ignored() {
        let members = [1, 2, 3].map(|id| Member { id: NodeId(id), incarnation: Incarnation(0) });
        let locks = Locks::bare(Lamport::new(), Config::default(), View::new(1, NodeId(1), members));
        let (mut machine, name) = (Machine::new(members[0], locks), Name::new("post").unwrap());
        machine.step(Time::ZERO, Input::Start, &mut drop);
        let token = |time| FencingToken::new(1, time).unwrap();
        let announce = |node, time| {
            Message::Announce(
                name.clone(),
                Announcement { node: NodeId(node), token: token(time), text: "".into() },
            )
        };
        let mut holder_after = |from, message| {
            machine.step(Time::ZERO, Input::Message(NodeId(from), message), &mut drop);
            machine.protocol().announcement(&name).map(|it| it.token)
        };
        assert_eq!(holder_after(3, announce(3, 8)), Some(token(8)));
        assert_eq!(holder_after(3, Message::Retract(name.clone(), token(8))), None);
        assert_eq!(holder_after(2, announce(2, 5)), None);
        assert_eq!(holder_after(2, announce(2, 9)), Some(token(9)));
    }
}
