//! Passing announcements on: to every member, and to the clients that have subscribed to their name or topic.

use std::collections::BTreeSet;

use entente_core::{FencingToken, NodeId};

use crate::locks::announcements::Announcements;
use crate::locks::recovery::SLICE;
use crate::locks::{Announcement, Cx, Message, Ticket};
use crate::{Algorithm, Name};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Subscriptions {
    announced: Announcements,
    members: BTreeSet<NodeId>,
    clients: BTreeSet<(Name, NodeId)>,
}

impl Subscriptions {
    /// Tells a member all that is announced, and from now on each change.
    pub(super) fn add_member<A: Algorithm>(&mut self, member: NodeId, report: u64, cx: &mut Cx<'_, A>) {
        self.members.insert(member);
        slices(self.announced.iter()).for_each(|some| cx.send(member, Message::Announcements(report, some)));
    }

    pub(super) fn subscribe<A: Algorithm>(
        &mut self,
        client: NodeId,
        name: Name,
        ticket: Ticket,
        cx: &mut Cx<'_, A>,
    ) {
        if !self.clients.insert((name.clone(), client)) && name.is_in_topic() {
            return cx.send(client, Message::StillSubscribed(name, ticket));
        }
        slices(self.announced.in_topic(&name)).for_each(|some| cx.send(client, Message::Holders(some)));
        cx.send(client, Message::Subscribed(name.clone(), ticket, self.announced.get(&name).cloned()));
    }

    /// How many holders its topic had once `name` had come.
    pub(super) fn place(&self, name: &Name) -> usize {
        self.announced.arrivals.place(name)
    }

    pub(super) fn unsubscribe(&mut self, client: NodeId, name: &Name) {
        self.clients.remove(&(name.clone(), client));
    }

    /// Tells a node nothing more. If it is a client, it had subscribed to `names`.
    pub(super) fn forget(&mut self, node: NodeId, names: BTreeSet<Name>) {
        self.members.remove(&node);
        names.iter().for_each(|name| self.unsubscribe(node, name));
    }

    pub(super) fn publish<A: Algorithm>(&mut self, name: &Name, new: Announcement, cx: &mut Cx<'_, A>) {
        if self.announced.get(name).is_none_or(|old| new.replaces(old)) {
            // A member notes its own announcements, so an echo could bring back one that it has retracted.
            let others = self.audience(name).filter(|to| *to != new.node || to.is_client());
            others.for_each(|to| cx.send(to, Message::Announce(name.clone(), new.clone())));
            self.announced.insert(name.clone(), new);
        }
    }

    /// Retracts the announcement with this token, and says whether there was one.
    pub(super) fn unpublish<A: Algorithm>(
        &mut self,
        name: &Name,
        token: FencingToken,
        cx: &mut Cx<'_, A>,
    ) -> bool {
        let stands = self.announced.remove(name, token);
        if stands {
            self.audience(name).for_each(|to| cx.send(to, Message::Retract(name.clone(), token)));
        }
        stands
    }

    /// Retracts what is announced for `name`, if that is by `node`.
    pub(super) fn unpublish_of<A: Algorithm>(&mut self, node: NodeId, name: &Name, cx: &mut Cx<'_, A>) {
        if let Some(token) = self.announced.get(name).filter(|it| it.node == node).map(|it| it.token) {
            self.unpublish(name, token, cx);
        }
    }

    fn audience(&self, name: &Name) -> impl Iterator<Item = NodeId> {
        let observed = name.observed_as();
        let clients = self.clients.range((observed.clone(), NodeId(0))..=(observed, NodeId(u64::MAX)));
        self.members.iter().copied().chain(clients.map(|it| it.1))
    }
}

/// Cuts a list of announcements into parts that each fit a message.
fn slices<'a>(
    all: impl Iterator<Item = (&'a Name, &'a Announcement)>,
) -> impl Iterator<Item = Vec<(Name, Announcement)>> {
    let mut all = all.map(|(name, it)| (name.clone(), it.clone())).peekable();
    std::iter::from_fn(move || all.peek().is_some().then(|| all.by_ref().take(SLICE).collect()))
}
