//! Heartbeats: telling peers what state this node is in, and exchanging leases with them.

use std::sync::Arc;
use std::time::Duration;

use entente_core::{FencingToken, Member, NodeId, Service};

use super::interface::{Event, Timer};
use super::message::{Heartbeat, Message, Summary};
use super::peers::Relation;
use super::settings::SOUND_LEASES;
use super::state::{Cx, Stage, Views};
use crate::Election;

impl<E: Election, S: Service> Views<E, S> {
    pub(super) fn on_beat(&mut self, cx: &mut Cx<'_, E, S>) {
        let was_paused = cx.now() > self.next_beat + 2 * self.timing.beat();
        if was_paused {
            // We were paused, so the silence of a peer says nothing about it.
            self.note_disconnection(cx);
        }
        self.next_beat = cx.now() + self.timing.beat();
        cx.set_timer_at(Timer::Beat, self.next_beat);
        if self.view().is_some() && self.has_waited(Duration::ZERO, cx.now()) {
            // A node with no vote has waited too by now. A longer lease must not make it wait again.
            self.waiting_since = None;
        }
        self.distrust_silent_members(cx);
        let revision = self.revision;
        if self.refresh_summary(cx) || !self.campaign.at_rest {
            self.review(cx);
        }
        if self.stopped {
            // The review has stopped this node. Its own acknowledgement must not give it a lease again.
            return;
        }
        if self.revision == revision {
            self.broadcast(cx);
        }
        self.spread_configuration(cx);
        self.keep_directory(cx);
        self.pursue_change(cx);
        self.expire_silent_sessions(was_paused, cx);
        self.forget_silent_clients(was_paused, cx);
    }

    /// Schedules a review, a moment from now so that one serves a burst of messages.
    pub(super) fn review_soon(&mut self, cx: &mut Cx<'_, E, S>) {
        if !std::mem::replace(&mut self.review_due, true) {
            cx.set_timer(Timer::Review, self.timing.shortest / 1000);
        }
    }

    /// Brings the facts in this node's summary up to date, and says whether peers are yet to be
    /// told of a change.
    pub(super) fn refresh_summary(&mut self, cx: &Cx<'_, E, S>) -> bool {
        let gives_one_length = self.given.promised_before <= cx.now();
        let fresh = Summary {
            hears: self.without_stalled(self.heard(cx.now()), cx),
            epoch: self.stored.epoch,
            longest_lease: self.stored.longest_lease,
            leader: self.current.as_ref().map(|current| current.view().leader()),
            broken: self.current.as_ref().is_some_and(|current| current.broken),
            settled: self.view().is_some()
                && self.held.is_fully_backed()
                && self.backs_one_roster(cx.now())
                && gives_one_length,
            configuration: self.stored.configuration.epoch,
            initialized: self.stored.initialized,
            ready: self.waiting_since.is_none()
                || self.has_waited(self.longest_accepted(&self.summary.hears, cx), cx.now()),
            stalled: self.is_stalled(cx.now()),
            expired: self.expired_members(cx.now()),
            accepted_cluster: self.stored.accepted_cluster.filter(|_| self.cluster().is_none()),
            replica: self.config.replica,
            rank: self.config.rank,
            ..*self.summary
        };
        self.set_summary(fresh);
        self.campaign.unannounced
    }

    pub(super) fn set_summary(&mut self, summary: Summary) {
        if summary != *self.summary {
            self.summary = Arc::new(summary);
            self.campaign.unannounced = true;
        }
    }

    /// Sends every peer a heartbeat.
    pub(super) fn broadcast(&mut self, cx: &mut Cx<'_, E, S>) {
        self.revision += u64::from(std::mem::take(&mut self.campaign.unannounced));
        for peer in self.audience(cx) {
            self.send_heartbeat(peer, cx);
        }
        if self.given.trusts(cx.me()) && self.held.back(cx.id(), cx.now(), self.given.terms) {
            self.renew(cx);
        }
    }

    fn send_heartbeat(&mut self, id: NodeId, cx: &mut Cx<'_, E, S>) {
        let ack = self.peers.get(&id).and_then(|peer| {
            let ((sent, came), member) = (peer.beat?, Member { id, incarnation: peer.incarnation });
            Some((sent, self.given.give(member, came)?))
        });
        let (revision, summary) = (self.revision, self.summary.clone());
        cx.signal(id, Message::Heartbeat(Heartbeat { sent: cx.now(), ack, revision, summary }));
    }

    pub(super) fn on_heartbeat(&mut self, from: NodeId, heartbeat: Heartbeat, cx: &mut Cx<'_, E, S>) {
        let Some(peer) = self.peers.get_mut(&from) else { return };
        let (ack, summary) = (heartbeat.ack, &heartbeat.summary);
        let is_sound = summary.epoch < FencingToken::MAX_EPOCH
            && summary.longest_lease <= *SOUND_LEASES.end()
            && summary.hears.is_sorted();
        if !is_sound || ack.is_some_and(|(sent, _)| sent > cx.now()) {
            return;
        }
        if peer.hear(cx.now(), heartbeat) || self.summary.hears.binary_search(&from).is_err() {
            self.review_soon(cx);
        }
        if ack.is_some_and(|(sent, terms)| self.held.back(from, sent, terms)) {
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
        self.send_hello(peer, cx);
        self.send_heartbeat(peer, cx);
        self.review_soon(cx);
    }

    pub(super) fn on_leave(&mut self, from: NodeId, cx: &mut Cx<'_, E, S>) {
        let Some(peer) = self.peers.get_mut(&from) else { return };
        peer.relation = Relation::Left;
        let member = Member { id: from, incarnation: peer.incarnation };
        self.given.take_back(member);
        self.backoff.on_leave(member);
        self.free_names_of(member, cx);
        self.answer_if_drained(cx);
        self.review(cx);
    }
}
