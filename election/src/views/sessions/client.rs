//! A client's side of a session: opening it, keeping its lease, and running the service under its leader.

use std::collections::BTreeMap;
use std::sync::Arc;

use entente_core::{Member, NodeId, Service, SessionEvent, Time, View};

use super::contacts::Contact;
use super::message::{Ack, Phase, Ping, Pong, Standing};
use crate::Election;
use crate::views::interface::{Event, Timer};
use crate::views::lease::Terms;
use crate::views::message::Message;
use crate::views::roster::Roster;
use crate::views::state::{Cx, Views};
use crate::views::tenure::Tenure;

/// How often a client with a session pings each voter in one lease.
const PINGS_PER_LEASE: u32 = 4;
/// How many leases pass between the pings of a client that has no session.
const IDLE_PING_EVERY: u32 = 2;
/// After this many leases in which it has held and wanted nothing, a client closes its session.
const CLOSE_AFTER: u32 = 10;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(in crate::views) struct Client {
    pub(super) contacts: BTreeMap<NodeId, Contact>,
    /// The number of its newest session.
    number: u64,
    phase: Phase,
    /// Each voter's newest acknowledgement in this session: its roster and terms, and when its ping was sent.
    acks: BTreeMap<NodeId, (Arc<Roster>, Terms, Time)>,
    /// The newest tenure that it has heard of.
    newest_tenure: u64,
    /// The tenure whose leader has said that this session is open, and that leader.
    opened_by: Option<(u64, Member)>,
    last_request: Time,
    next_idle_ping: Time,
}

impl Client {
    pub(in crate::views) fn hears(&self, member: NodeId) -> bool {
        self.contacts.get(&member).is_some_and(|contact| contact.is_heard)
    }
}

impl<E: Election, S: Service> Views<E, S> {
    pub(in crate::views) fn on_client_beat(&mut self, cx: &mut Cx<'_, E, S>) {
        let Client { phase, last_request, .. } = self.sessions.client;
        let is_unused = last_request + CLOSE_AFTER * self.timing.lease <= cx.now() && self.service.is_idle();
        if phase != Phase::Closed && is_unused { self.replace_session(cx) } else { self.ping_due(cx) }
    }

    /// Pings the members whose turn has come, and sets the timer for the next round.
    fn ping_due(&mut self, cx: &mut Cx<'_, E, S>) {
        self.review_contacts(cx);
        if self.stopped {
            return;
        }
        // An idle client pings seldom, but keeps looking for a voter that it misses.
        let (targets, client) = (self.targets(), &mut self.sessions.client);
        let is_idle = client.phase == Phase::Closed && self.leader.is_some() && client.is_answered();
        let is_due = !is_idle || client.next_idle_ping <= cx.now();
        if is_due {
            client.next_idle_ping = cx.now() + IDLE_PING_EVERY * self.timing.lease;
        }
        let (heard, missed): (Vec<_>, Vec<_>) = targets.into_iter().partition(|it| client.hears(*it));
        let soon = cx.now() + self.timing.shortest / PINGS_PER_LEASE;
        cx.set_timer_at(Timer::Beat, if is_idle && missed.is_empty() { client.next_idle_ping } else { soon });
        heard.into_iter().filter(|_| is_due).chain(missed).for_each(|member| self.ping(member, cx));
    }

    /// Pings every voter now, even if this client is idle.
    pub(super) fn ping_all(&mut self, cx: &mut Cx<'_, E, S>) {
        self.sessions.client.next_idle_ping = Time::ZERO;
        self.ping_due(cx);
    }

    pub(super) fn ping(&mut self, to: NodeId, cx: &mut Cx<'_, E, S>) {
        let Client { contacts, number, phase, .. } = &mut self.sessions.client;
        let (sent, cluster) = (cx.now(), self.identified);
        let since = contacts.get_mut(&to).map(|contact| *contact.unanswered_since.get_or_insert(sent));
        let is_unanswered = since.is_some_and(|since| since + self.timing.lease <= sent);
        cx.signal(to, Message::Ping(Ping { number: *number, phase: *phase, sent, cluster, is_unanswered }));
    }

    /// Opens a session after a request, if the service now needs one.
    #[inline]
    pub(in crate::views) fn use_session(&mut self, cx: &mut Cx<'_, E, S>) {
        self.sessions.client.last_request = cx.now();
        if self.sessions.client.phase == Phase::Closed && !self.service.is_idle() && !self.stopped {
            self.replace_session(cx);
        }
    }

    /// Ends the session for good, and opens another if the service needs one. The guards end before anyone is
    /// told, since the leader then grants their names again.
    pub(in crate::views) fn replace_session(&mut self, cx: &mut Cx<'_, E, S>) {
        if self.held.until.is_some() {
            self.end_lease(cx);
        }
        let client = &mut self.sessions.client;
        client.acks.clear();
        (client.phase, client.opened_by) = (Phase::Closed, None);
        if !self.service.is_idle() {
            (client.number, client.phase) = (client.number + 1, Phase::Opening);
        }
        self.ping_all(cx);
    }

    /// Closes the session of a client whose guards have ended.
    pub(in crate::views) fn say_goodbye(&mut self, cx: &mut Cx<'_, E, S>) {
        self.sessions.client.phase = Phase::Closed;
        self.targets().into_iter().for_each(|member| self.ping(member, cx));
    }

    pub(in crate::views) fn on_pong(&mut self, from: NodeId, pong: &Pong, cx: &mut Cx<'_, E, S>) {
        let Some(member) = self.hear_contact(from, pong, cx) else { return };
        let client = &mut self.sessions.client;
        let tenure = pong.leader.map_or(0, |(tenure, _)| tenure);
        client.newest_tenure = client.newest_tenure.max(tenure);
        if pong.number != client.number || client.phase == Phase::Closed {
            return;
        }
        match pong.standing.filter(|_| tenure == client.newest_tenure) {
            Some(Standing::Open) => client.opened_by = Some((tenure, member)),
            Some(Standing::Ended) => return self.replace_session(cx),
            Some(Standing::Refused) if client.phase == Phase::Opening && client.opened_by.is_none() => {
                self.in_service(cx, |service, cx| service.on_session(SessionEvent::Refused, cx));
                if self.service.is_idle() {
                    return self.replace_session(cx);
                }
            }
            _ => {}
        }
        if let Some(ack) = pong.ack {
            self.count_ack(from, ack, cx);
        }
        self.follow_leader(cx);
    }

    /// Lengthens the lease as far as a majority backs it under one roster, and on the same terms.
    fn count_ack(&mut self, from: NodeId, ack: Ack, cx: &mut Cx<'_, E, S>) {
        let Client { contacts, acks, phase, .. } = &mut self.sessions.client;
        let Some(roster) = contacts.get(&from).and_then(|it| it.quorum_numbered(ack.roster_number)) else {
            return;
        };
        if ack.sent > cx.now() || acks.get(&from).is_some_and(|(.., sent)| *sent > ack.sent) {
            return;
        }
        acks.insert(from, (roster.clone(), ack.terms, ack.sent));
        let backing = |voter| {
            let alike = acks.get(&voter).filter(|(under, terms, _)| under == roster && *terms == ack.terms);
            alike.map_or(Time::ZERO, |(_, terms, sent)| terms.carry(*sent))
        };
        let until = roster.reached_by_majority(backing);
        if until > cx.now() && Some(until) > self.held.until {
            (self.held.until, *phase) = (Some(until), Phase::Leased);
            cx.set_timer_at(Timer::Lapse, until);
            cx.emit_now(Event::Leased(until));
        }
    }

    /// Runs the service under the newest leader that has this session, once there is a lease. From then on
    /// the messages of earlier leaders are dropped.
    fn follow_leader(&mut self, cx: &mut Cx<'_, E, S>) {
        let Some((epoch, leader)) = self.sessions.client.opened_by.filter(|_| self.held.until.is_some())
        else {
            return;
        };
        let is_linked = self
            .sessions
            .client
            .contacts
            .get(&leader.id)
            .is_some_and(|it| it.incarnation == leader.incarnation);
        if is_linked && self.tenure.as_ref().is_none_or(|tenure| tenure.epoch < epoch) {
            self.suspend(cx);
            let view = View::new(epoch, leader.id, [leader]);
            let (roster, settings) = (self.roster().clone(), self.settings().clone());
            self.tenure = Some(Tenure { epoch, view: view.clone(), roster, settings });
            self.in_service(cx, |service, cx| service.resume(&view, cx));
        }
    }
}
