//! Letting a peer in, or refusing it, once for the whole node.
//!
//! The link has compared the cluster's name by the time that two nodes meet. Each then sends a [`Hello`], from which
//! the other decides two things:
//!
//! - whether the peer is *accepted*, and so may be in a view with it;
//! - whether it is also *admitted*, and so may use the node's other protocols, which hold data. That needs
//!   both to belong to the same cluster already, so a blank node is admitted only once it has been in a view.
//!   The founders of a new cluster admit each other from the start.

use std::sync::Arc;

use entente_core::{FencingToken, Member, NodeId, Service};

use super::change::list;
use super::configuration::{Configuration, Origin};
use super::interface::Event;
use super::message::{Hello, Message};
use super::peers::{Peer, Relation};
use super::state::{Cx, Views};
use crate::Election;

impl<E: Election, S: Service> Views<E, S> {
    pub(super) fn send_hello(&mut self, to: NodeId, cx: &mut Cx<'_, E, S>) {
        let hello = Hello {
            configuration: self.stored.configuration.clone(),
            origin: self.origin(),
            disk: self.disk_of(cx.id(), cx.id()),
            address: self.config.address.clone(),
            joined: self.stored.joined,
            given: self.given_settings.named.clone(),
        };
        if let Some(peer) = self.peers.get_mut(&to) {
            (peer.told, peer.told_origin) = (hello.configuration.epoch, hello.origin);
            cx.send_now(to, Message::Hello(Arc::new(hello)));
        }
    }

    pub(super) fn send_hello_to_all(&mut self, cx: &mut Cx<'_, E, S>) {
        self.peers.keys().copied().collect::<Vec<_>>().into_iter().for_each(|peer| self.send_hello(peer, cx));
    }

    /// Tells each peer that has fallen behind, once.
    pub(super) fn spread_configuration(&mut self, cx: &mut Cx<'_, E, S>) {
        let ours = self.stored.configuration.epoch;
        let is_behind = |it: &Peer| {
            it.told.max(it.summary.configuration) < ours && it.spoke_within(self.timing.silence(), cx.now())
        };
        let behind: Vec<_> = self.peers.iter().filter(|(_, it)| is_behind(it)).map(|(id, _)| *id).collect();
        behind.into_iter().for_each(|peer| self.send_hello(peer, cx));
    }

    pub(super) fn on_hello(&mut self, from: NodeId, hello: Arc<Hello>, cx: &mut Cx<'_, E, S>) {
        let is_sound =
            hello.configuration.epoch <= FencingToken::MAX_EPOCH && hello.configuration.settings.is_sound();
        let Some(peer) = self.peers.get_mut(&from).filter(|_| is_sound) else { return };
        peer.hello = Some(hello.clone());
        // A peer's `Leave` overtakes its last hello, which still counts.
        if self.same_cluster(&hello) && !hello.configuration.roster.is_foreign_to(self.roster()) {
            let was_unnamed = matches!(self.origin(), Some(Origin::Unnamed(_)));
            self.adopt(hello.configuration.clone(), cx);
            if was_unnamed && self.cluster().is_some() {
                self.persist(cx);
            }
        }
        self.agree_with_founder(from, &hello, cx);
        self.reconsider_peers(cx);
        self.review_soon(cx);
    }

    /// Whether the sender's configuration is known to describe the cluster that this node follows.
    fn same_cluster(&self, hello: &Hello) -> bool {
        // A blank sender's is only hearsay, and storage of version 0.1 must not be bound by that.
        let is_firm = hello.origin.is_some() || self.cluster().is_some();
        is_firm
            && self.followed().zip(hello.configuration.origin()).is_some_and(|(ours, it)| ours.matches(it))
    }

    /// Takes a configuration of this node's cluster, if it is newer.
    pub(super) fn adopt(&mut self, configuration: Configuration, cx: &mut Cx<'_, E, S>) {
        if self.current.as_ref().is_some_and(|it| it.view().epoch() == configuration.epoch) {
            // It is installed, so our acceptance is durable, and with it the length of its lease.
            self.given.set_terms(configuration.settings.terms, self.sessions.backed_until());
        }
        if configuration.epoch > self.stored.configuration.epoch {
            self.set_configuration(configuration, cx);
        }
    }

    pub(super) fn set_configuration(&mut self, configuration: Configuration, cx: &mut Cx<'_, E, S>) {
        let before = std::mem::replace(&mut self.stored.configuration, configuration);
        if before.roster != *self.roster() {
            if self.tenure.is_some() {
                self.follow_new_pins(&before.roster, cx);
            }
            self.publish_roster(cx);
        }
        if before.settings != *self.settings() {
            self.follow_settings(cx);
            self.answer_all_clients(cx);
        }
        if before.settings.describe() != self.settings().describe() {
            self.warn_of_overridden_settings(cx);
        }
    }

    pub(super) fn publish_roster(&mut self, cx: &mut Cx<'_, E, S>) {
        let voters = || self.roster().voters().iter().map(|id| id.0).collect::<Vec<_>>();
        tracing::info!(node = %cx.id(), voters = ?voters(), "these are the voters");
        self.learn_from_roster(cx);
        self.note_quorum();
        cx.emit_now(Event::Roster(Box::new(self.roster().clone())));
    }

    /// Puts a new incarnation of a peer, or none, in the place of the one that was known.
    pub(super) fn replace_peer(&mut self, id: NodeId, new: Option<Peer>, cx: &mut Cx<'_, E, S>) {
        if self.peers.remove(&id).is_some_and(|old| old.admitted) {
            cx.emit_now(Event::Refused(id));
        }
        self.peers.extend(new.map(|new| (id, new)));
    }

    /// Judges every peer again, after a change in what it or this node has said of itself.
    pub(super) fn reconsider_peers(&mut self, cx: &mut Cx<'_, E, S>) {
        let hellos = self.peers.iter().map(|(id, peer)| (*id, peer.hello.clone()));
        for (id, hello) in hellos.collect::<Vec<_>>() {
            if self.peers[&id].told_origin != self.origin() {
                self.send_hello(id, cx);
            }
            if let Some(hello) = hello {
                self.judge(id, &hello, cx);
            }
        }
    }

    fn judge(&mut self, id: NodeId, hello: &Hello, cx: &mut Cx<'_, E, S>) {
        let objection = self.objection_to(id, hello, cx.id());
        let admitted = objection.is_none() && self.may_share_data_with(id, hello, cx.id());
        let Some(peer) = self.peers.get_mut(&id) else { return };
        if std::mem::replace(&mut peer.admitted, admitted) != admitted {
            let member = Member { id, incarnation: peer.incarnation };
            cx.emit_now(if admitted { Event::Admitted(member) } else { Event::Refused(id) });
        }
        let relation = objection.map_or(Relation::Accepted, |reason| Relation::Refused(reason.into()));
        if peer.relation == relation || peer.relation == Relation::Left {
            return;
        }
        peer.relation = relation.clone();
        match relation {
            // A blank node refuses everyone for a moment, until it has chosen its cluster.
            Relation::Refused(reason) if self.origin().is_some() || hello.origin.is_none() => {
                entente_core::internal::measure::count("entente_refusals_total");
                tracing::warn!(node = %cx.id(), peer = %id, "can't work with a peer: {reason}");
            }
            Relation::Accepted => self.on_own_address(id, hello.address.clone(), cx),
            _ => {}
        }
        self.review_soon(cx);
    }

    /// Why `peer` can't be in a view with this node, in words that read right at both ends.
    fn objection_to(&self, peer: NodeId, hello: &Hello, me: NodeId) -> Option<String> {
        let roster = &hello.configuration.roster;
        if roster.is_foreign_to(self.roster()) {
            let (ours, theirs) = (list(&self.roster().voters()), list(&roster.voters()));
            return Some(format!("the voters are {ours} on node {me} but {theirs} on node {peer}"));
        }
        if hello.disk.is_none() && self.roster().relies_on(peer) {
            return Some(format!("node {peer} is a voter, and has been started without its storage"));
        }
        if hello.origin.is_some() && self.roster().is_from_before_readmission(peer, hello.joined) {
            return Some(format!(
                "node {peer} has the storage that it had when it was removed; give it an empty data directory"
            ));
        }
        match (self.followed(), hello.origin?) {
            (Some(ours), theirs) if !ours.matches(theirs) => Some(format!(
                "node {me} belongs to {ours}, but the storage of node {peer} to {theirs}, which has the same \
                 name; give the node that is out of place an empty data directory"
            )),
            (None, theirs) if self.helped_to_name(theirs) => None,
            // Version 0.1 could found the replicated store before any view, and then there is nothing to follow.
            (None, Origin::Unnamed(0)) if roster.is_voter(peer) => None,
            (None, theirs) if self.config.awaits_floor => Some(format!(
                "node {me} is to restore a backup, and the storage of node {peer} belongs to {theirs}; empty \
                 that storage, or start node {me} without `restore` if it is to join that cluster"
            )),
            (None, theirs) => Some(format!(
                "node {me} belongs to no cluster yet, and the storage of node {peer} to {theirs}"
            )),
            _ => None,
        }
    }

    /// Whether the node's other protocols may talk to a peer that is accepted.
    fn may_share_data_with(&self, peer: NodeId, hello: &Hello, me: NodeId) -> bool {
        let roster = self.roster();
        let same_cluster = match (self.origin(), hello.origin) {
            // No data may come in before this node's storage says whose it is.
            (Some(Origin::Cluster(_)), Some(Origin::Cluster(_))) => self.identified.is_some(),
            (Some(Origin::Unnamed(_)), Some(Origin::Unnamed(_))) => true,
            (None, None) => self.followed().is_none() && hello.configuration.epoch == 0,
            _ => false,
        };
        same_cluster && !roster.removed.contains(&peer) && !self.is_removed(me)
    }
}
