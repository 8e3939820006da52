//! Texts that holders show to other nodes. A named election is a lock whose holder announces its value.
//!
//! Every member hears of every announcement. A client hears only of the names and topics that it observes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use entente_core::FencingToken;

use super::arrivals::Arrivals;
use super::recovery::SLICE;
use super::table::Table;
use super::{Announcement, Cx, Event, Failure, Locks, Message, Ticket};
use crate::{Algorithm, Name};

/// The newest announcement for each name, as far as this node has heard.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Announcements {
    by_name: BTreeMap<Name, Announcement>,
    pub(super) arrivals: Arrivals,
}

impl Extend<(Name, Announcement)> for Announcements {
    fn extend<I: IntoIterator<Item = (Name, Announcement)>>(&mut self, more: I) {
        more.into_iter().for_each(|(name, announcement)| self.insert(name, announcement));
    }
}

impl Announcements {
    pub(super) fn get(&self, name: &Name) -> Option<&Announcement> {
        self.by_name.get(name)
    }

    pub(super) fn insert(&mut self, name: Name, announcement: Announcement) {
        self.arrivals.insert(&name);
        self.by_name.insert(name, announcement);
    }

    /// Takes out the announcement with this token, and says whether there was one.
    pub(super) fn remove(&mut self, name: &Name, token: FencingToken) -> bool {
        let stands = self.get(name).is_some_and(|it| it.token == token);
        if stands {
            self.arrivals.remove(name);
            self.by_name.remove(name);
        }
        stands
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&Name, &Announcement)> {
        self.by_name.iter()
    }

    pub(super) fn in_topic<'a>(
        &'a self,
        topic: &'a Name,
    ) -> impl Iterator<Item = (&'a Name, &'a Announcement)> {
        topic.topic_in(&self.by_name)
    }

    /// What is announced in a topic, or for a name that is in none.
    fn under<'a>(&'a self, observed: &'a Name) -> impl Iterator<Item = (&'a Name, &'a Announcement)> {
        self.in_topic(observed)
            .chain(self.by_name.get_key_value(observed).filter(|_| !observed.is_in_topic()))
    }

    /// Stores an announcement if it [replaces](Announcement::replaces) the one that is known.
    pub(super) fn announce<A: Algorithm>(&mut self, name: Name, new: Announcement, cx: &mut Cx<'_, A>) {
        if self.get(&name).is_none_or(|old| new.replaces(old)) {
            self.insert(name.clone(), new.clone());
            cx.emit(Event::Announced(name, Some(new)));
        }
    }

    pub(super) fn retract<A: Algorithm>(&mut self, name: Name, token: FencingToken, cx: &mut Cx<'_, A>) {
        if self.remove(&name, token) {
            cx.emit(Event::Announced(name, None));
        }
    }

    /// Makes `new` all that is announced [under](Self::under) an observed name.
    fn replace_under<A: Algorithm>(&mut self, observed: &Name, new: &Self, cx: &mut Cx<'_, A>) {
        let gone = self.under(observed).filter(|(name, _)| new.get(name).is_none());
        for (name, token) in Vec::from_iter(gone.map(|(name, it)| (name.clone(), it.token))) {
            self.retract(name, token, cx);
        }
        new.under(observed).for_each(|(name, it)| self.announce(name.clone(), it.clone(), cx));
    }

    /// Forgets who holds each name that is in no topic, since this node is cut off and can't vouch for a leader.
    /// A topic stays as it was last known: its holders are no more likely to be gone than before.
    pub(super) fn lapse<A: Algorithm>(&mut self, cx: &mut Cx<'_, A>) {
        let forgotten = self.by_name.extract_if(.., |name, _| !name.is_in_topic());
        forgotten.for_each(|(name, _)| cx.emit(Event::Announced(name, None)));
    }

    /// Replaces all announcements with `new`, and emits an event for each name that changed.
    pub(super) fn replace<A: Algorithm>(&mut self, new: Self, cx: &mut Cx<'_, A>) {
        let old = std::mem::replace(self, new);
        for name in old.by_name.keys().filter(|name| self.get(name).is_none()) {
            cx.emit(Event::Announced(name.clone(), None));
        }
        for (name, announcement) in self.by_name.iter().filter(|(name, it)| old.get(name) != Some(it)) {
            cx.emit(Event::Announced(name.clone(), Some(announcement.clone())));
        }
    }
}

impl Announcement {
    /// Tokens decide, because a new holder's announcement may arrive before the previous holder's retraction. One
    /// holder's announcements arrive in order.
    pub(super) fn replaces(&self, old: &Self) -> bool {
        old.token <= self.token && old != self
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
    pub(super) fn set_announcement(
        &mut self,
        name: Name,
        ticket: Ticket,
        text: Arc<str>,
        cx: &mut Cx<'_, A>,
    ) {
        let holder = self.entries.get_mut(&name).and_then(|entry| entry.holders.front_mut());
        let Some(holder) = holder.filter(|it| it.ticket == ticket && it.mode.is_exclusive()) else { return };
        if !self.table.usage.replace(cx.id(), holder.announce.as_deref(), &text) {
            return cx.emit(Event::Failed(ticket, Failure::SessionFull));
        }
        holder.announce = Some(text);
        match self.table.running {
            true => self.announce_again(&name, cx),
            false => _ = self.table.announced_in_recovery.insert(name),
        }
    }

    /// Sends what this node announces for `name`, if it still holds that.
    pub(super) fn announce_again(&self, name: &Name, cx: &mut Cx<'_, A>) {
        let holder = self.entries.get(name).and_then(|entry| entry.holders.front());
        if let Some((token, text)) = holder.and_then(|it| Some((it.token, it.announce.clone()?))) {
            self.table.announce(name, Announcement { node: cx.id(), token, text }, cx);
        }
    }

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
        self.end_sync(ticket);
        let Some(tickets) = self.observed.get_mut(&name) else { return };
        if tickets.remove(&ticket) {
            self.table.usage.remove(&name, None);
        }
        if tickets.is_empty() {
            self.observed.remove(&name);
            self.announcements.replace_under(&name, &Announcements::default(), cx);
            if self.table.running {
                self.table.tell_coordinator(Message::Unsubscribe(name), cx);
            }
        }
    }

    /// Renews the next slice of the subscriptions, which the coordinator forgets whenever a client reports.
    /// Each answer has a text for each holder, and all of them at once could overflow the link.
    pub(super) fn subscribe_again(&mut self, cx: &mut Cx<'_, A>) {
        let (mut last, mut texts) = (self.recovery.resubscribed.take(), 0);
        let names = self.observed.range(last.as_ref().map_or(Name::least(), |(name, _)| name.clone())..);
        let all = names.flat_map(|(name, tickets)| tickets.iter().map(|ticket| (name.clone(), *ticket)));
        let renewed = last.clone();
        for (name, ticket) in all.skip_while(|it| Some(it) <= renewed.as_ref()) {
            if texts >= SLICE {
                self.recovery.resubscribed = last;
                return;
            }
            texts += self.announcements.arrivals.size(&name).max(1);
            last = Some((name.clone(), ticket));
            self.table.tell_coordinator(Message::Subscribe(name, ticket), cx);
        }
    }

    /// Whether this node keeps what it hears of `name`.
    pub(super) fn follows(&self, name: &Name, cx: &Cx<'_, A>) -> bool {
        !cx.id().is_client() || self.observed.contains_key(&name.observed_as())
    }

    /// Takes all that is announced under a name: `current`, and what has come in `Holders`.
    pub(super) fn on_subscribed(&mut self, name: &Name, current: Option<Announcement>, cx: &mut Cx<'_, A>) {
        let mut answer = std::mem::take(&mut self.recovery.announcements);
        answer.extend(current.map(|current| (name.clone(), current)));
        if self.follows(name, cx) {
            self.announcements.replace_under(name, &answer, cx);
        }
    }

    /// Handles the last answer to a ticket's subscription.
    pub(super) fn on_observed(&mut self, name: &Name, ticket: Ticket, cx: &mut Cx<'_, A>) {
        if self.recovery.resubscribed.as_ref().is_some_and(|(last, of)| (last, *of) == (name, ticket)) {
            self.subscribe_again(cx);
        }
        if self.follows(name, cx) {
            cx.emit(Event::Observed(ticket));
        }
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
