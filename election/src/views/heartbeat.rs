//! Heartbeats: telling peers how this node stands, and exchanging leases with them.

use std::sync::Arc;

use entente_core::{FencingToken, Member, NodeId, Service};

use super::member::Stage;
use super::message::{Heartbeat, Message, Standing};
use super::peers::Relation;
use super::roster::Charter;
use super::{Cx, Event, Timer, Views};
use crate::Election;

impl<E: Election, S: Service> Views<E, S> {
    pub(super) fn on_beat(&mut self, cx: &mut Cx<'_, E, S>) {
        if cx.now() > self.next_beat + 2 * self.config.beat() {
            // We were paused, so the silence of a peer says nothing about it.
            self.campaign.shaken(cx.now());
        }
        self.next_beat = cx.now() + self.config.beat();
        cx.set_timer_at(Timer::Beat, self.next_beat);
        let revision = self.revision;
        if self.refresh_standing(cx) || !self.campaign.is_at_rest() {
            self.review(cx);
        }
        if self.stopped {
            // The review has retired this node. Its own acknowledgement must not give it a lease again.
            return;
        }
        if self.revision == revision {
            self.broadcast(cx);
        }
        self.spread_charter(cx);
        self.keep_directory(cx);
        self.pursue_change(cx);
    }

    /// Has a review done shortly, so that one serves a burst of news.
    pub(super) fn review_soon(&mut self, cx: &mut Cx<'_, E, S>) {
        if !std::mem::replace(&mut self.review_due, true) {
            cx.set_timer(Timer::Review, self.config.lease / 1000);
        }
    }

    /// Brings the facts in this node's standing up to date, and says whether peers are yet to be
    /// told of a change.
    pub(super) fn refresh_standing(&mut self, cx: &Cx<'_, E, S>) -> bool {
        let fresh = Standing {
            hears: self.without_stalled(self.heard(cx.now()), cx),
            epoch: self.term.epoch,
            leader: self.current.as_ref().map(|current| current.view().leader()),
            broken: self.current.as_ref().is_some_and(|current| current.broken),
            settled: self.view().is_some() && self.held.is_fully_backed(),
            charter: self.term.charter.epoch,
            seasoned: self.term.seasoned,
            ready: self.ready_at <= cx.now(),
            stalled: self.is_stalled(cx.now()),
            diskless: self.config.diskless,
            rank: self.config.rank,
            ..*self.standing
        };
        self.set_standing(fresh);
        self.campaign.unannounced
    }

    pub(super) fn set_standing(&mut self, standing: Standing) {
        if standing != *self.standing {
            self.standing = Arc::new(standing);
            self.campaign.unannounced = true;
        }
    }

    /// Sends every peer a heartbeat.
    pub(super) fn broadcast(&mut self, cx: &mut Cx<'_, E, S>) {
        self.revision += u64::from(std::mem::take(&mut self.campaign.unannounced));
        for peer in self.audience(cx) {
            self.send_heartbeat(peer, cx);
        }
        if self.given.trusts(cx.me()) && self.held.back(cx.id(), cx.now() + self.config.own_lease()) {
            self.renew(cx);
        }
    }

    fn send_heartbeat(&mut self, id: NodeId, cx: &mut Cx<'_, E, S>) {
        let ack = self.peers.get(&id).and_then(|peer| {
            let ((sent, came), member) = (peer.beat?, Member { id, incarnation: peer.incarnation });
            self.given.give(member, came + self.config.lease).then_some(sent)
        });
        let (revision, standing) = (self.revision, self.standing.clone());
        cx.signal(id, Message::Heartbeat(Heartbeat { sent: cx.now(), ack, revision, standing }));
    }

    pub(super) fn on_heartbeat(&mut self, from: NodeId, heartbeat: Heartbeat, cx: &mut Cx<'_, E, S>) {
        let Some(peer) = self.peers.get_mut(&from) else { return };
        let (ack, standing) = (heartbeat.ack, &heartbeat.standing);
        if standing.epoch >= FencingToken::MAX_EPOCH || !standing.hears.is_sorted() || ack > Some(cx.now()) {
            return;
        }
        if peer.hear(cx.now(), heartbeat) || self.standing.hears.binary_search(&from).is_err() {
            self.review_soon(cx);
        }
        if ack.is_some_and(|sent| self.held.back(from, sent + self.config.own_lease())) {
            self.renew(cx);
        }
    }

    /// Lengthens the lease as far as a majority backs it.
    pub(super) fn renew(&mut self, cx: &mut Cx<'_, E, S>) {
        let until = self.held.backed();
        // A node that was left out may have missed any number of changes to the roster. Those who take
        // it back acknowledge it, but only the view that they took it into says what a majority is.
        let knows_roster = self.current.as_ref().is_some_and(|current| current.stage >= Stage::Installed);
        if until > cx.now() && self.held.until.map_or(knows_roster, |before| until > before) {
            self.held.until = Some(until);
            cx.set_timer_at(Timer::Lapse, until);
            cx.emit_now(Event::Leased(until));
        }
        self.run_if_ready(cx);
    }

    /// Opens the conversation with a peer, or opens it again after a gap.
    pub(super) fn introduce(&mut self, peer: NodeId, cx: &mut Cx<'_, E, S>) {
        self.send_charter(peer, cx);
        self.send_heartbeat(peer, cx);
        self.review_soon(cx);
    }

    pub(super) fn send_charter(&mut self, to: NodeId, cx: &mut Cx<'_, E, S>) {
        if let Some(peer) = self.peers.get_mut(&to) {
            peer.told = self.term.charter.epoch;
            let charter = Box::new(self.term.charter.clone());
            cx.send_now(to, Message::Charter(charter, self.config.address.clone()));
        }
    }

    /// Tells each peer that has fallen behind, once.
    fn spread_charter(&mut self, cx: &mut Cx<'_, E, S>) {
        let ours = self.term.charter.epoch;
        let is_behind =
            |id: &&NodeId| self.peers.get(id).is_some_and(|it| it.told.max(it.standing.charter) < ours);
        let behind: Vec<NodeId> = self.standing.hears.iter().filter(is_behind).copied().collect();
        behind.into_iter().for_each(|peer| self.send_charter(peer, cx));
    }

    pub(super) fn on_charter(
        &mut self,
        from: NodeId,
        charter: Charter,
        address: Option<Arc<str>>,
        cx: &mut Cx<'_, E, S>,
    ) {
        let Some(peer) = self.peers.get_mut(&from) else { return };
        if charter.roster.is_foreign_to(&self.term.charter.roster) {
            if !matches!(peer.relation, Relation::Foreign(_)) {
                tracing::warn!(node = %cx.id(), peer = %from, voters = ?charter.roster.voters, "a peer has other voters");
            }
            peer.relation = Relation::Foreign(charter.roster.voters());
        } else {
            // The farewell of a removed node overtakes its last charter, which still counts.
            if peer.relation != Relation::Left {
                peer.relation = Relation::Colleague;
                self.on_own_address(from, address, cx);
            }
            self.adopt(charter, cx);
        }
        self.review_soon(cx);
    }

    /// Takes `charter` for ours if it is newer.
    pub(super) fn adopt(&mut self, charter: Charter, cx: &mut Cx<'_, E, S>) {
        if charter.epoch > self.term.charter.epoch && charter.epoch <= FencingToken::MAX_EPOCH {
            let before = std::mem::replace(&mut self.term.charter, charter);
            if before.roster != *self.roster() {
                self.publish_roster(cx);
            }
        }
    }

    pub(super) fn publish_roster(&mut self, cx: &mut Cx<'_, E, S>) {
        let voters = || self.roster().voters().iter().map(|id| id.0).collect::<Vec<_>>();
        tracing::info!(node = %cx.id(), voters = ?voters(), "these are the voters");
        self.learn_from_roster(cx);
        cx.emit_now(Event::Roster(Box::new(self.roster().clone())));
    }

    pub(super) fn on_leave(&mut self, from: NodeId, cx: &mut Cx<'_, E, S>) {
        let Some(peer) = self.peers.get_mut(&from) else { return };
        peer.relation = Relation::Left;
        self.given.take_back(Member { id: from, incarnation: peer.incarnation });
        self.answer_if_drained(cx);
        self.review(cx);
    }
}
