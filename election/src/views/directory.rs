//! Knowing whom to talk to, and where they are.
//!
//! The members of a view must all hear each other, but a node that joins was set up with only a few of
//! them, and none of them with it. So each node also greets those whom its peers hear, and asks where
//! they are.
//!
//! A node's *usual* address is the one that this node was set up with, or else the one that it gives for itself. A
//! change may *pin* another, which is used at once. But whatever is stored may be out of date, as when every machine
//! has moved. So a voter that stays silent is looked for at its two addresses in turn.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use entente_core::{NodeId, Service, Time};

use super::config::{MAX_ADDRESS, MAX_NODES};
use super::interface::Event;
use super::message::Message;
use super::peers::Relation;
use super::roster::Roster;
use super::state::{Cx, Directory, Views};
use crate::Election;

/// After this many leases of silence, a peer that has no vote is no longer looked for.
const FORGET_AFTER: u32 = 60;
/// More than the link remembers, so that a peer which is dropped here is met anew if it returns.
const MAX_PEERS: usize = 2048;
/// How long a silent voter is looked for at one address. It allows for a lookup and a handshake.
const TRY_FOR: Duration = Duration::from_secs(2);

impl<E: Election, S: Service> Views<E, S> {
    /// The peers that this node hears, in order. When there are too many, voters come first and then
    /// members, so that newcomers can't crowd them out.
    pub(super) fn heard(&self, now: Time) -> Vec<NodeId> {
        let heard = self.peers.iter().filter(|(_, peer)| peer.is_heard(now, self.timing.silence()));
        let mut heard: Vec<NodeId> = heard.map(|(id, _)| *id).collect();
        if heard.len() >= MAX_NODES {
            let is_member = |id| self.current.as_ref().is_some_and(|it| it.view().member(id).is_some());
            heard.sort_by_key(|id| (!self.roster().is_voter(*id), !is_member(*id)));
            heard.truncate(MAX_NODES - 1);
            heard.sort_unstable();
        }
        heard
    }

    /// The nodes that get heartbeats.
    pub(super) fn audience(&self, cx: &Cx<'_, E, S>) -> BTreeSet<NodeId> {
        let lately = self
            .peers
            .iter()
            .filter(|(id, peer)| peer.relation != Relation::Left && self.spoke_lately(**id, cx.now()));
        let mut everyone = self.roster().voters();
        everyone.extend(self.config.contacts.difference(&self.roster().removed));
        everyone.extend(self.directory.hearsay.keys().chain(lately.map(|(id, _)| id)));
        everyone.remove(&cx.id());
        everyone
    }

    fn spoke_lately(&self, id: NodeId, now: Time) -> bool {
        self.peers.get(&id).is_some_and(|peer| peer.spoke_within(FORGET_AFTER * self.timing.lease, now))
    }

    pub(super) fn make_room_for_peer(&mut self, cx: &mut Cx<'_, E, S>) {
        let is_member = |id| self.current.as_ref().is_some_and(|it| it.view().member(id).is_some());
        let spare = self.peers.iter().filter(|(id, _)| !self.roster().is_voter(**id) && !is_member(**id));
        if self.peers.len() >= MAX_PEERS
            && let Some((&silent, _)) = spare.min_by_key(|(_, peer)| peer.beat.map(|(_, came)| came))
        {
            self.replace_peer(silent, None, cx);
        }
    }

    /// Notes the nodes that peers hear and this node doesn't.
    pub(super) fn note_hearsay(&mut self, cx: &Cx<'_, E, S>) {
        let (graph, mut hearsay) = (self.graph(cx), BTreeMap::new());
        for &peer in &self.summary.hears {
            let theirs = graph.summary(peer).map_or(&[][..], |it| &it.hears).iter().take(MAX_NODES);
            let mut ours = self.summary.hears.iter().peekable();
            for &id in theirs {
                while ours.next_if(|heard| **heard < id).is_some() {}
                if ours.peek() != Some(&&id) && id != cx.id() && hearsay.len() < MAX_NODES {
                    hearsay.insert(id, peer);
                }
            }
        }
        self.directory.hearsay = hearsay;
    }

    /// Asks where the nodes are that only peers hear, and forgets the addresses of those that nobody hears.
    pub(super) fn keep_directory(&mut self, cx: &mut Cx<'_, E, S>) {
        for (&id, &peer) in self.directory.hearsay.iter().filter(|(id, _)| !self.config.contacts.contains(id))
        {
            cx.signal(peer, Message::Where(id));
        }
        self.try_other_addresses(cx);
        let Directory { told, hearsay, .. } = &self.directory;
        let removed_contacts = self.config.contacts.intersection(&self.roster().removed);
        let known = told.keys().filter(|id| !self.config.contacts.contains(id)).chain(removed_contacts);
        let is_gone = |id: &NodeId| {
            told.get(id) != Some(&None)
                && !(self.roster().is_voter(*id)
                    || hearsay.contains_key(id)
                    || self.spoke_lately(*id, cx.now()))
        };
        for id in known.copied().filter(is_gone).collect::<Vec<_>>() {
            self.directory.told.remove(&id);
            self.directory.claimed.remove(&id);
            self.directory.told.extend(self.config.contacts.contains(&id).then_some((id, None)));
            cx.emit_now(Event::Address(id, None));
        }
    }

    fn usual_address(&self, id: NodeId) -> Option<&Arc<str>> {
        let stored = || self.roster().addresses.get(&id).filter(|it| !it.pinned).map(|it| &it.text);
        self.config.contact_addresses.get(&id).or(self.directory.claimed.get(&id)).or_else(stored)
    }

    /// Tells the transport a node's usual address, unless it has one from its set-up or is using the pinned one.
    pub(super) fn update_address(&mut self, id: NodeId, cx: &mut Cx<'_, E, S>) {
        let pinned = self.roster().pinned(id);
        let address = match self.directory.told.get(&id) {
            None if self.config.contacts.contains(&id) => None,
            None | Some(None) => pinned.or(self.usual_address(id)),
            Some(in_use) => self.usual_address(id).filter(|_| in_use.as_ref() != pinned),
        };
        address.cloned().into_iter().for_each(|address| self.tell_transport(id, address, cx));
    }

    /// Moves on to the other address of each silent voter that has two, if it is time to.
    pub(super) fn try_other_addresses(&mut self, cx: &mut Cx<'_, E, S>) {
        if cx.now() < self.directory.next_try || !self.roster().addresses.values().any(|it| it.pinned) {
            return;
        }
        let is_first = std::mem::replace(&mut self.directory.next_try, cx.now() + TRY_FOR) == Time::ZERO;
        for id in self.roster().voters().into_iter().filter(|_| !is_first) {
            let speaks =
                self.peers.get(&id).is_some_and(|it| it.spoke_within(self.timing.silence(), cx.now()));
            let Some(pinned) =
                self.roster().pinned(id).filter(|_| !speaks && !self.sessions.client.hears(id))
            else {
                continue;
            };
            let is_in_use = self.directory.told.get(&id).is_some_and(|it| it.as_ref() == Some(pinned));
            let other = if is_in_use { self.usual_address(id) } else { Some(pinned) };
            other.cloned().into_iter().for_each(|address| self.tell_transport(id, address, cx));
        }
    }

    /// Uses each address that has just been pinned, even if something still answers at the old one.
    pub(super) fn follow_new_pins(&mut self, before: &Roster, cx: &mut Cx<'_, E, S>) {
        for id in self.roster().voters() {
            if let Some(address) =
                self.roster().pinned(id).filter(|it| before.pinned(id) != Some(it)).cloned()
            {
                self.directory.next_try = cx.now() + TRY_FOR;
                self.tell_transport(id, address, cx);
            }
        }
    }

    pub(super) fn tell_transport(&mut self, id: NodeId, address: Arc<str>, cx: &mut Cx<'_, E, S>) {
        let address = Some(address).filter(|it| it.len() <= MAX_ADDRESS && id != cx.id());
        if address.is_some() && self.directory.told.insert(id, address.clone()).as_ref() != Some(&address) {
            cx.emit_now(Event::Address(id, address));
        }
    }

    pub(super) fn on_own_address(&mut self, from: NodeId, address: Option<Arc<str>>, cx: &mut Cx<'_, E, S>) {
        let (Some(peer), Some(address)) = (self.peers.get_mut(&from), address) else { return };
        peer.address = (address.len() <= MAX_ADDRESS).then(|| address.clone());
        // Its first heartbeat may not have come yet, and it mustn't be forgotten for that.
        self.directory.hearsay.entry(from).or_insert(from);
        self.on_hearsay_address(from, address, cx);
    }

    pub(super) fn on_where(&mut self, from: NodeId, id: NodeId, cx: &mut Cx<'_, E, S>) {
        if let Some(address) = self.peers.get(&id).and_then(|peer| peer.address.clone()) {
            cx.signal(from, Message::At(id, address));
        }
    }

    pub(super) fn on_hearsay_address(&mut self, id: NodeId, address: Arc<str>, cx: &mut Cx<'_, E, S>) {
        if self.directory.hearsay.contains_key(&id) && address.len() <= MAX_ADDRESS {
            self.directory.claimed.insert(id, address);
            self.update_address(id, cx);
        }
    }

    /// Tells the transport where the voters are, and the contacts that it had forgotten and that are readmitted.
    pub(super) fn learn_from_roster(&mut self, cx: &mut Cx<'_, E, S>) {
        let sought = &self.roster().voters() | &(&self.config.contacts - &self.roster().removed);
        sought.into_iter().for_each(|id| self.update_address(id, cx));
    }
}
