//! What a client knows of its cluster: which one it is, who votes, where they are, and who leads.
//!
//! It begins with any one member, which tells it the rest. It belongs to the first cluster that it sees working.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use entente_core::{FencingToken, Incarnation, Member, NodeId, PeerEvent, Service, Time};

use super::client::Client;
use super::message::{Pong, Welcome};
use crate::Election;
use crate::views::config::MAX_NODES;
use crate::views::interface::{Event, Leader};
use crate::views::roster::Roster;
use crate::views::state::{Cx, Views};
use crate::views::status::Status;

/// A member that a client has met.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Contact {
    pub(super) incarnation: Incarnation,
    welcome: Option<Arc<Welcome>>,
    /// What a majority is under the roster in that welcome.
    quorum: Option<Arc<Roster>>,
    /// When the oldest ping that it hasn't answered was sent.
    pub(super) unanswered_since: Option<Time>,
    /// Whether it has answered lately, as a member of this client's cluster.
    pub(super) is_heard: bool,
    /// The tenure and the leader in its last answer.
    leader: Option<(u64, NodeId)>,
    admitted: bool,
}

impl Contact {
    /// What a majority is under the roster that this member has given that number.
    pub(super) fn quorum_numbered(&self, number: u64) -> Option<&Arc<Roster>> {
        self.welcome.as_ref().filter(|it| it.roster_number == number).and(self.quorum.as_ref())
    }
}

impl Client {
    /// Whether the member that this client knows as the leader has answered every ping but the latest.
    pub(super) fn is_answered(&self) -> bool {
        let leader = self.contacts.values().filter(|it| it.is_heard).filter_map(|it| it.leader).max();
        leader.is_some_and(|(_, id)| self.hears(id))
    }
}

impl<E: Election, S: Service> Views<E, S> {
    pub(in crate::views) fn on_contact_link(&mut self, id: NodeId, event: PeerEvent, cx: &mut Cx<'_, E, S>) {
        let contacts = &mut self.sessions.client.contacts;
        if let PeerEvent::Met(incarnation) = event
            && (contacts.len() < MAX_NODES || contacts.contains_key(&id))
        {
            let (welcome, quorum, unanswered_since, is_heard, leader, admitted) = Default::default();
            let contact =
                Contact { incarnation, welcome, quorum, unanswered_since, is_heard, leader, admitted };
            if contacts.insert(id, contact).is_some_and(|old| old.admitted) {
                cx.emit_now(Event::Refused(id));
            }
        }
    }

    pub(in crate::views) fn on_welcome(
        &mut self,
        from: NodeId,
        welcome: Arc<Welcome>,
        cx: &mut Cx<'_, E, S>,
    ) {
        let is_sound = welcome.settings.is_sound();
        let Some(contact) = self.sessions.client.contacts.get_mut(&from).filter(|_| is_sound) else { return };
        (contact.welcome, contact.quorum) = (Some(welcome.clone()), Some(Arc::new(welcome.roster.quorum())));
        let is_ours = self.identified.is_none() || self.identified == welcome.cluster;
        if is_ours && (welcome.epoch > self.stored.configuration.epoch || self.roster().voters.is_empty()) {
            self.take_roster(&welcome, cx);
        }
        self.tell_addresses(cx);
        self.take_leaders_settings(cx);
        self.ping(from, cx);
    }

    /// Only the leader is believed. Another member may know of a view that was installed nowhere else, and is lost.
    fn take_leaders_settings(&mut self, cx: &mut Cx<'_, E, S>) {
        let leader = self.leader.and_then(|leader| self.sessions.client.contacts.get(&leader.id));
        let welcome = leader.and_then(|it| it.welcome.as_ref()).filter(|it| it.cluster == self.identified);
        if let Some(settings) = welcome.map(|it| it.settings.clone()).filter(|it| it != self.settings()) {
            self.stored.configuration.settings = settings;
            self.follow_settings(cx);
            self.use_session(cx);
            self.ping_all(cx);
        }
    }

    fn take_roster(&mut self, welcome: &Welcome, cx: &mut Cx<'_, E, S>) {
        let mut roster = welcome.roster.clone();
        if self.identified.is_none() {
            // The sender may be left over from an earlier cluster, whose removed ids are in use again.
            roster.removed.clear();
        }
        let before = std::mem::replace(&mut self.stored.configuration.roster, roster.clone());
        self.stored.configuration.epoch = welcome.epoch;
        if before == roster {
            return;
        }
        cx.emit_now(Event::Roster(Box::new(roster.clone())));
        if self.leader.is_some() {
            self.follow_new_pins(&before, cx);
        }
        self.tell_addresses(cx);
        self.end_change_if_removed(cx);
        for &id in roster.removed.difference(&before.removed) {
            let contact = self.sessions.client.contacts.remove(&id);
            if self.directory.told.remove(&id).is_some()
                || contact.is_some()
                || self.config.contacts.contains(&id)
            {
                self.directory.claimed.remove(&id);
                self.directory.told.extend(self.config.contacts.contains(&id).then_some((id, None)));
                cx.forget(id);
                cx.emit_now(Event::Refused(id));
                cx.emit_now(Event::Address(id, None));
            }
        }
        (&roster.voters() - &before.voters()).into_iter().for_each(|voter| self.ping(voter, cx));
    }

    /// Tells the transport where the voters are. An address that works is kept, and a member that answers is
    /// believed before one that has fallen silent.
    fn tell_addresses(&mut self, cx: &mut Cx<'_, E, S>) {
        for voter in self.roster().voters() {
            let known = self.sessions.client.contacts.values().filter_map(|contact| {
                let is_ours = |it: &&Arc<Welcome>| self.identified.is_none() || it.cluster == self.identified;
                let welcome = contact.welcome.as_ref().filter(is_ours)?;
                Some(((contact.is_heard, welcome.epoch), welcome.addresses.get(&voter)?))
            });
            let is_kept = self.sessions.client.hears(voter) && self.directory.claimed.contains_key(&voter);
            let best = known.max_by_key(|(rank, _)| *rank).filter(|_| !is_kept);
            if let Some((address, is_its_own)) = best.map(|(_, it)| it.clone()) {
                self.directory.claimed.insert(voter, address.clone());
                // What a voter says of itself is fresher than a pinned address, so it is tried first.
                if is_its_own
                    && !self.directory.told.contains_key(&voter)
                    && !self.config.contacts.contains(&voter)
                {
                    self.tell_transport(voter, address, cx);
                }
            }
            self.update_address(voter, cx);
        }
    }

    /// Takes note of an answer, and returns its sender if that is a member of this client's cluster.
    pub(super) fn hear_contact(
        &mut self,
        from: NodeId,
        pong: &Pong,
        cx: &mut Cx<'_, E, S>,
    ) -> Option<Member> {
        let contact = self.sessions.client.contacts.get_mut(&from)?;
        let (welcome, member) =
            (contact.welcome.clone()?, Member { id: from, incarnation: contact.incarnation });
        (contact.unanswered_since, contact.leader) = (None, pong.leader);
        contact.is_heard = self.identified.is_none() || self.identified == welcome.cluster;
        if self.identified.is_none() && pong.leader.is_some() {
            self.join_cluster(&welcome, cx);
        }
        let contact = self.sessions.client.contacts.get_mut(&from)?;
        if self.identified.is_none() || !contact.is_heard {
            return None;
        }
        if pong.admitted && !std::mem::replace(&mut contact.admitted, true) {
            cx.emit_now(Event::Admitted(member));
        }
        self.note_leader(cx);
        self.take_leaders_settings(cx);
        Some(member)
    }

    /// Binds this client to a cluster that is working, and takes its settings.
    fn join_cluster(&mut self, welcome: &Welcome, cx: &mut Cx<'_, E, S>) {
        let Some(cluster) = welcome.cluster else { return };
        self.identified = Some(cluster);
        self.stored.configuration.settings = welcome.settings.clone();
        for contact in self.sessions.client.contacts.values_mut() {
            contact.is_heard &= contact.welcome.as_ref().is_some_and(|it| it.cluster == welcome.cluster);
        }
        self.follow_settings(cx);
        self.take_roster(welcome, cx);
        cx.emit_now(Event::Identified(cluster));
        self.ping_all(cx);
    }

    /// The leader is the one of the newest tenure that any member serves in.
    fn note_leader(&mut self, cx: &mut Cx<'_, E, S>) {
        let heard = self.sessions.client.contacts.values().filter(|contact| contact.is_heard);
        let newest = heard.filter_map(|contact| contact.leader).max();
        let leader =
            newest.and_then(|(tenure, id)| Some(Leader { id, token: FencingToken::new(tenure, 0)? }));
        if std::mem::replace(&mut self.leader, leader) != leader {
            cx.emit_now(Event::Leader(leader));
        }
    }

    /// Notes who has fallen silent, and stops this client if its cluster has been founded again.
    pub(super) fn review_contacts(&mut self, cx: &mut Cx<'_, E, S>) {
        let (now, silence) = (cx.now(), self.timing.silence());
        let contacts = &mut self.sessions.client.contacts;
        for contact in
            contacts.values_mut().filter(|it| it.unanswered_since.is_some_and(|at| at + silence <= now))
        {
            (contact.is_heard, contact.leader) = (false, None);
        }
        // A pong may overtake a welcome, so one that names no cluster shows nothing.
        let is_foreign = |welcome: &Welcome| welcome.cluster.is_some() && welcome.cluster != self.identified;
        let has_moved_on = |id| {
            contacts
                .get(&id)
                .is_some_and(|it| it.leader.is_some() && it.welcome.as_deref().is_some_and(is_foreign))
        };
        if self.identified.is_some() && self.stored.configuration.roster.is_majority(has_moved_on) {
            cx.emit_now(Event::Outlived);
            return self.leave(cx);
        }
        self.note_leader(cx);
        if !self.roster().is_everyone(|voter| self.sessions.client.hears(voter)) {
            self.tell_addresses(cx);
            self.try_other_addresses(cx);
        }
    }

    /// Whom to ping: the voters and the leader, and any member at all while those are out of reach.
    pub(in crate::views) fn targets(&self) -> BTreeSet<NodeId> {
        let (client, mut targets) = (&self.sessions.client, self.roster().voters());
        targets.extend(self.leader.map(|leader| leader.id));
        if self.leader.is_none() || !self.roster().is_majority(|voter| client.hears(voter)) {
            targets.extend(
                self.config.contacts.difference(&self.roster().removed).chain(client.contacts.keys()),
            );
        }
        targets
    }

    /// Whether this client is in touch with a leader and with a majority, so that it could open a session.
    pub fn is_connected(&self) -> bool {
        let client = &self.sessions.client;
        self.leader.is_some() && self.roster().is_majority(|voter| client.hears(voter))
    }

    pub(in crate::views) fn client_status(&self, me: NodeId) -> Status {
        let (client, voters) = (&self.sessions.client, self.roster().voters());
        let sought = if voters.is_empty() { &self.config.contacts } else { &voters };
        let refused = client.contacts.iter().filter_map(|(id, contact)| {
            let (ours, theirs) = (self.identified?, contact.welcome.as_ref()?.cluster?);
            let reason =
                || format!("this client belongs to cluster {ours}, but node {id} to cluster {theirs}");
            (ours != theirs).then(|| (*id, reason()))
        });
        Status {
            cluster: self.identified,
            view: None,
            hears: BTreeMap::from([(
                me,
                client.contacts.keys().copied().filter(|id| client.hears(*id)).collect(),
            )]),
            missing: sought.iter().copied().filter(|id| !client.hears(*id)).collect(),
            has_quorum: self.roster().is_majority(|voter| client.hears(voter)),
            blank: Vec::new(),
            stalled: Vec::new(),
            refused: refused.collect(),
            sessions: self.held.until.iter().count(),
            overridden: None,
            voters,
        }
    }
}
