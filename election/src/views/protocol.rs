//! Hands each input to the step that deals with it, and runs the election inside.

use std::sync::Arc;

use entente_core::{Context, Effect, NodeId, PeerEvent, Protocol, Service, Settings};

use super::configuration::Configuration;
use super::interface::{Event, Leader, Request, Timer};
use super::message::Message;
use super::peers::{Peer, Relation};
use super::state::{Cx, Views};
use super::stored::HardState;
use super::tenure::InTenure;
use crate::{Elected, Election};

impl<E: Election, S: Service> Views<E, S> {
    /// Comes first in every step: the node may have been paused for any time.
    #[inline]
    fn check_lease(&mut self, cx: &mut Cx<'_, E, S>) {
        if self.held.until.is_some_and(|until| until <= cx.now()) {
            tracing::warn!(node = %cx.id(), "the lease has run out, so every guard of this node is lost");
            entente_core::internal::measure::count("entente_lease_lapses_total");
            if cx.id().is_client() { self.replace_session(cx) } else { self.lapse(cx) }
        }
    }

    /// Ends the lease, and with it every guard.
    pub(super) fn end_lease(&mut self, cx: &mut Cx<'_, E, S>) {
        self.held.until = None;
        cx.emit_now(Event::Lapsed);
        self.suspend(cx);
        self.in_service(cx, Service::lapse);
    }

    /// Ends a member's lease. Its service runs again only in a new view.
    fn lapse(&mut self, cx: &mut Cx<'_, E, S>) {
        if self.view().is_some() {
            self.break_view(cx);
        }
        self.end_lease(cx);
        self.set_leader(None, cx);
    }

    pub(super) fn set_leader(&mut self, leader: Option<Leader>, cx: &mut Cx<'_, E, S>) {
        if self.leader.map(|leader| leader.id) != leader.map(|leader| leader.id) {
            self.leader = leader;
            cx.emit_now(Event::Leader(leader));
        }
    }

    pub(super) fn leave(&mut self, cx: &mut Cx<'_, E, S>) {
        tracing::info!(node = %cx.id(), "leaving the cluster");
        // The guards end first. Once the others hear, they grant the same locks again.
        self.lapse(cx);
        if cx.id().is_client() {
            self.say_goodbye(cx);
        }
        self.peers.keys().for_each(|peer| cx.signal(*peer, Message::Leave));
        self.stopped = true;
    }

    pub(super) fn in_election(
        &mut self,
        cx: &mut Cx<'_, E, S>,
        step: impl FnOnce(&mut E, &mut Context<'_, E>),
    ) {
        let mut winner = None;
        let lift = |effect: Effect<E>| {
            let note = |Elected(id)| {
                winner = Some(id);
                None
            };
            effect.lift(Message::Election, note, |never| match never {}, Timer::Election)
        };
        cx.nest(lift, |cx| step(&mut self.election, cx));
        if let Some(winner) = winner {
            self.on_elected(winner, cx);
        }
    }
}

impl<E: Election, S: Service> Protocol for Views<E, S> {
    type Message = Message<E::Message, S::Message>;
    type Request = Request<S::Request>;
    type Event = Event<S::Event>;
    /// Boxed, since every effect takes the room of the largest.
    type Record = Box<HardState>;
    type Timer = Timer<E::Timer, S::Timer>;

    fn recover_settings(&mut self, texts: &Settings) {
        self.stored.configuration.settings = Arc::new(self.given_settings.overridden_by(texts));
    }

    fn recover(&mut self, stored: Box<HardState>) {
        self.stored = stored.or_settings((**self.settings()).clone());
    }

    fn start(&mut self, cx: &mut Context<'_, Self>) {
        if cx.id().is_client() {
            self.in_service(cx, Protocol::start);
            return self.on_client_beat(cx);
        }
        if let Some(voters) = self.other_voters() {
            self.stopped = true;
            return cx.emit_now(Event::OtherVoters(voters));
        }
        if self.stored.configuration.epoch == 0 || (self.origin().is_none() && self.is_removed(cx.id())) {
            // Nothing rests on such a configuration, and a blank node's id may have been readmitted meanwhile.
            self.stored.configuration =
                Configuration::founding(self.config.voters.clone(), self.given_settings.clone());
        }
        self.stored.epoch = self.stored.epoch.max(self.config.first_epoch - 1);
        self.stored.disk.get_or_insert(cx.me().incarnation.0);
        self.waiting_since = Some(cx.now());
        self.next_beat = cx.now();
        self.in_service(cx, Protocol::start);
        self.publish_roster(cx);
        self.note_identity(cx);
        self.follow_settings(cx);
        self.warn_of_overridden_settings(cx);
        self.on_beat(cx);
    }

    #[inline]
    fn on_request(&mut self, request: Self::Request, cx: &mut Context<'_, Self>) {
        self.check_lease(cx);
        match request {
            Request::Service(request) => {
                self.in_service(cx, |service, cx| service.on_request(request, cx));
                if cx.id().is_client() {
                    self.use_session(cx);
                }
            }
            _ if self.stopped => {}
            Request::Leave => self.leave(cx),
            Request::Send(to, bytes) if self.may_send_to(to, cx) => cx.send_now(to, Message::User(bytes)),
            Request::Send(..) => {}
            Request::Change(number, change) if cx.id().is_client() => self.ask_for_change(number, change, cx),
            _ if cx.id().is_client() => {}
            Request::Change(number, change) => self.on_change(cx.id(), number, *change, cx),
            Request::TokenFloor(floor) => self.on_token_floor(floor, cx),
            Request::Replica(state) => {
                self.config.replica = Some(state);
                self.review_soon(cx);
            }
            Request::ProbeDisk => self.probe_disk(cx),
        }
    }

    fn on_message(&mut self, from: NodeId, message: Self::Message, cx: &mut Context<'_, Self>) {
        self.check_lease(cx);
        let is_accepted = || {
            from == cx.id() || self.peers.get(&from).is_some_and(|peer| peer.relation == Relation::Accepted)
        };
        match message {
            _ if self.stopped => {}
            Message::Service(tenure, message) => self.deliver(from, tenure, InTenure::Service(message), cx),
            Message::Relay(tenure, to, message) => self.relay(from, tenure, to, message, cx),
            Message::Relayed(tenure, origin, message) => self.on_relayed(from, tenure, origin, message, cx),
            Message::Ping(ping) => self.on_ping(from, ping, cx),
            Message::User(bytes) if self.is_linked_with(from, cx) => {
                cx.emit_now(Event::Received(from, bytes))
            }
            Message::Change(number, change) if from.is_operator() && !cx.id().is_client() => {
                self.on_change(from, number, *change, cx);
            }
            _ if from.is_client() => {}
            Message::Changed(number, why) => self.on_changed(from, number, why.map(|why| *why), cx),
            Message::Pong(pong) => self.on_pong(from, &pong, cx),
            Message::Welcome(welcome) => self.on_welcome(from, welcome, cx),
            _ if cx.id().is_client() => {}
            Message::Sessions(tenure, control) => self.deliver(from, tenure, InTenure::Sessions(control), cx),
            Message::Heartbeat(heartbeat) => self.on_heartbeat(from, heartbeat, cx),
            Message::Hello(hello) => self.on_hello(from, hello, cx),
            Message::Leave => self.on_leave(from, cx),
            _ if !is_accepted() => {}
            Message::Election(message) => self.in_election(cx, |it, cx| it.on_message(from, message, cx)),
            Message::PreVote(attempt, proposal) => self.on_pre_vote(from, attempt, &proposal, cx),
            Message::PreVoteGranted(attempt) => self.on_pre_vote_granted(from, attempt, cx),
            Message::Propose(attempt, proposal) => self.on_propose(from, attempt, proposal, cx),
            Message::Accepted(attempt) => self.on_accepted(from, attempt, cx),
            Message::Refuse(attempt, objection) => self.on_refuse(from, attempt, objection, cx),
            Message::Install(epoch) => self.on_install(from, epoch, cx),
            Message::Where(id) => self.on_where(from, id, cx),
            Message::At(id, address) => self.on_hearsay_address(id, address, cx),
            Message::ChangeRequest(request) => self.on_change_request(from, *request, cx),
            Message::Decline(number, epoch, why) => self.on_decline(number, epoch, *why, cx),
            Message::User(_) | Message::Change(..) => {}
        }
    }

    fn on_timer(&mut self, timer: Self::Timer, cx: &mut Context<'_, Self>) {
        self.check_lease(cx);
        match timer {
            Timer::Service(timer) => self.in_service(cx, |service, cx| service.on_timer(timer, cx)),
            _ if self.stopped => {}
            Timer::Lapse => {}
            Timer::Beat if cx.id().is_client() => self.on_client_beat(cx),
            Timer::Beat => self.on_beat(cx),
            Timer::Revoked(client, tenure, serial) => self.confirm_revocation(client, tenure, serial, cx),
            Timer::Change => self.give_up_change(cx),
            Timer::Review => self.review(cx),
            Timer::Drained => self.answer_if_drained(cx),
            Timer::Written => self.on_written(cx),
            Timer::Recorded(epoch) => self.on_recorded(epoch, cx),
            Timer::Election(timer) => self.in_election(cx, |election, cx| election.on_timer(timer, cx)),
        }
    }

    fn on_peer(&mut self, peer: NodeId, event: PeerEvent, cx: &mut Context<'_, Self>) {
        self.check_lease(cx);
        if self.stopped {
            return;
        }
        match (cx.id().is_client(), peer.is_client()) {
            (false, false) => self.on_member_link(peer, event, cx),
            (false, true) => self.on_client_link(peer, event, cx),
            (true, false) => {
                self.end_change_if_lost(peer, event, cx);
                self.on_contact_link(peer, event, cx);
            }
            (true, true) => return,
        }
        self.tell_service_of_gap(peer, event, cx);
    }
}

impl<E: Election, S: Service> Views<E, S> {
    /// Whether this node has met `node` and doesn't refuse it, or is that node.
    fn is_linked_with(&self, node: NodeId, cx: &Cx<'_, E, S>) -> bool {
        node == cx.id()
            || self.sessions.has_met(node)
            || self.peers.get(&node).is_some_and(|peer| peer.relation == Relation::Accepted)
    }

    /// A client hears of the voters and the leader before it has met them all. The link keeps what it sends until then.
    fn may_send_to(&self, node: NodeId, cx: &Cx<'_, E, S>) -> bool {
        self.is_linked_with(node, cx) || (cx.id().is_client() && self.targets().contains(&node))
    }

    fn on_member_link(&mut self, peer: NodeId, event: PeerEvent, cx: &mut Cx<'_, E, S>) {
        if let PeerEvent::Met(incarnation) = event {
            self.backoff.on_restart(peer, cx.now(), self.timing.lease);
            self.make_room_for_peer(cx);
            self.replace_peer(peer, Some(Peer::new(incarnation)), cx);
        }
        // Either way, messages to or from a member are gone, which only a new view mends.
        if self.current.as_ref().is_some_and(|current| current.view().member(peer).is_some()) {
            self.break_view(cx);
        }
        self.introduce(peer, cx);
    }
}
