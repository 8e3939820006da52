//! A member's side of sessions: answering clients and, if it votes, giving leases to those that the leader names.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use entente_core::{Incarnation, Member, NodeId, PeerEvent, Service, Time};

use super::message::{Ack, Control, Ping, Pong, Session, Welcome};
use crate::Election;
use crate::views::interface::{Event, Timer};
use crate::views::lease::Terms;
use crate::views::message::Message;
use crate::views::roster::Roster;
use crate::views::state::{Cx, Views};

/// The link to a client is dropped after five leases of silence, or after this long if that is longer.
const FORGET_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Voter {
    links: BTreeMap<NodeId, Link>,
    backed: BTreeMap<NodeId, Backed>,
    /// What a majority is, and how often that has changed.
    quorum: Option<Roster>,
    roster_number: u64,
    /// What clients are told of the cluster, and the epoch in which that was last found to be true.
    welcome: Option<(Arc<Welcome>, u64)>,
    /// When the last lease that it has given to any client ends.
    promised: Time,
    /// The same for the leases given under earlier rosters.
    promised_before: Time,
}

/// A client that this node has met.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Link {
    incarnation: Incarnation,
    /// Its newest ping.
    ping: Option<Ping>,
    /// When that came, or else when it was met.
    heard: Time,
    /// Whether it has been sent the present welcome.
    welcomed: bool,
    /// Whether this node's other channels are open to it.
    admitted: bool,
}

/// A session that this voter acknowledges, or did until lately.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Backed {
    session: Session,
    acknowledges: bool,
    /// When the lease that it gave ends. This is never forgotten before then, unless the client says goodbye.
    until: Time,
    /// When the session was last heard, or else admitted.
    heard: Time,
}

impl Voter {
    pub(super) fn is_linked_with(&self, client: Member) -> bool {
        self.links.get(&client.id).is_some_and(|link| link.incarnation == client.incarnation)
    }

    pub(super) fn has_met(&self, client: NodeId) -> bool {
        self.links.contains_key(&client)
    }

    pub(super) fn stop_acknowledging(&mut self) {
        self.backed.values_mut().for_each(|backed| backed.acknowledges = false);
    }

    pub(super) fn backed_until(&self) -> Time {
        self.backed.values().map(|backed| backed.until).max().unwrap_or_default()
    }

    pub(super) fn count(&self) -> usize {
        self.backed.values().filter(|backed| backed.acknowledges).count()
    }

    /// Begins to acknowledge a session, and says whether that is new.
    fn admit(&mut self, session: Session, now: Time) -> bool {
        let new = Backed { session, acknowledges: false, until: Time::ZERO, heard: now };
        let backed = self.backed.entry(session.client.id).or_insert(new);
        if std::mem::replace(&mut backed.session, session) != session {
            (backed.acknowledges, backed.heard) = (false, now);
        }
        !std::mem::replace(&mut backed.acknowledges, true)
    }

    /// Gives a lease for a client's newest ping, if its session is admitted.
    fn give(&mut self, id: NodeId, terms: Terms) -> Option<Ack> {
        let (link, backed) = (self.links.get(&id)?, self.backed.get_mut(&id)?);
        let client = Member { id, incarnation: link.incarnation };
        let ping =
            link.ping.filter(|ping| backed.acknowledges && ping.session(client) == Some(backed.session))?;
        (backed.until, backed.heard) =
            (backed.until.max(link.heard + terms.lease), backed.heard.max(link.heard));
        self.promised = self.promised.max(backed.until);
        Some(Ack { sent: ping.sent, terms, roster_number: self.roster_number })
    }
}

impl<E: Election, S: Service> Views<E, S> {
    pub(in crate::views) fn on_client_link(&mut self, id: NodeId, event: PeerEvent, cx: &mut Cx<'_, E, S>) {
        let links = &mut self.sessions.voter.links;
        if let PeerEvent::Met(incarnation) = event {
            let link = Link { incarnation, ping: None, heard: cx.now(), welcomed: false, admitted: false };
            if links.insert(id, link).is_some_and(|old| old.admitted) {
                cx.emit_now(Event::Refused(id));
            }
            // A voter's address may have been learned since the view began.
            self.refresh_welcome(cx);
        } else if let Some(link) = links.get_mut(&id) {
            link.welcomed = false;
        }
        self.welcome(id, cx);
    }

    pub(in crate::views) fn on_ping(&mut self, id: NodeId, ping: Ping, cx: &mut Cx<'_, E, S>) {
        let Voter { links, backed, .. } = &mut self.sessions.voter;
        let Some(link) = links.get_mut(&id).filter(|link| link.ping <= Some(ping)) else { return };
        (link.ping, link.heard) = (Some(ping), cx.now());
        let client = Member { id, incarnation: link.incarnation };
        let is_ours = ping.cluster.is_some() && ping.cluster == self.identified;
        if is_ours && !std::mem::replace(&mut link.admitted, true) {
            cx.emit_now(Event::Admitted(client));
        }
        if backed.get(&id).is_some_and(|backed| ping.ends(client, backed.session)) {
            backed.remove(&id);
        }
        if is_ours {
            self.hear_as_leader(client, ping, cx);
        }
        self.answer(id, cx);
    }

    /// Answers a client's newest ping. One that was answered before is answered again when there is news.
    pub(in crate::views) fn answer(&mut self, id: NodeId, cx: &mut Cx<'_, E, S>) {
        self.welcome(id, cx);
        let votes = self.roster().is_voter(cx.id());
        let ack = if votes { self.sessions.voter.give(id, self.given.terms) } else { None };
        let Some(&Link { incarnation, ping: Some(ping), admitted, .. }) = self.sessions.voter.links.get(&id)
        else {
            return;
        };
        let leader = self.tenure.as_ref().map(|tenure| (tenure.epoch, tenure.view.leader()));
        let standing = self.standing(Member { id, incarnation }, ping);
        cx.signal(id, Message::Pong(Box::new(Pong { number: ping.number, ack, leader, standing, admitted })));
    }

    /// Tells every client of news that it would otherwise hear only after its next ping.
    pub(in crate::views) fn answer_all_clients(&mut self, cx: &mut Cx<'_, E, S>) {
        let clients: Vec<_> = self.sessions.voter.links.keys().copied().collect();
        clients.into_iter().for_each(|client| self.answer(client, cx));
    }

    /// Tells a client of the cluster, unless it has been told all that there is.
    fn welcome(&mut self, id: NodeId, cx: &mut Cx<'_, E, S>) {
        let is_fresh = |(welcome, checked): &(Arc<Welcome>, u64)| {
            (*checked, welcome.cluster) == (self.stored.configuration.epoch, self.identified)
        };
        if !self.sessions.voter.welcome.as_ref().is_some_and(is_fresh) {
            self.refresh_welcome(cx);
        }
        let Voter { links, welcome, .. } = &mut self.sessions.voter;
        if let Some((link, (welcome, _))) = links.get_mut(&id).zip(welcome.as_ref())
            && !std::mem::replace(&mut link.welcomed, true)
        {
            cx.send_now(id, Message::Welcome(welcome.clone()));
        }
    }

    /// Brings the welcome up to date. Most views change nothing in it, and then no client is told again.
    fn refresh_welcome(&mut self, cx: &Cx<'_, E, S>) {
        let address_of = |voter| {
            let own = match voter == cx.id() {
                true => self.config.address.as_ref(),
                false => self.peers.get(&voter).and_then(|peer| peer.address.as_ref()),
            };
            Some((voter, (own.or(self.config.contact_addresses.get(&voter))?.clone(), own.is_some())))
        };
        let addresses = self.roster().voters().into_iter().filter_map(address_of).collect();
        let (roster, settings) = (self.roster().clone(), self.settings().clone());
        let (epoch, voter) = (self.stored.configuration.epoch, &mut self.sessions.voter);
        let (cluster, roster_number) = (self.identified, voter.roster_number);
        let new = Welcome { cluster, epoch, roster, addresses, roster_number, settings };
        match &mut voter.welcome {
            Some((old, checked)) if **old == (Welcome { epoch: old.epoch, ..new.clone() }) => {
                *checked = epoch
            }
            old => {
                *old = Some((Arc::new(new), epoch));
                voter.links.values_mut().for_each(|link| link.welcomed = false);
            }
        }
    }

    /// Notes a change of who votes. Leases from now on are given under the new roster.
    pub(in crate::views) fn note_quorum(&mut self) {
        let (quorum, voter) = (Some(self.roster().quorum()), &mut self.sessions.voter);
        if voter.quorum != quorum {
            (voter.quorum, voter.promised_before) = (quorum, voter.promised);
            voter.roster_number += 1;
            voter.welcome = None;
        }
    }

    /// Whether every lease that this node gave to a client under an earlier roster is over. Until a majority
    /// says so, a client that has missed the change may still count on that roster.
    pub(in crate::views) fn backs_one_roster(&self, now: Time) -> bool {
        self.sessions.voter.promised_before <= now
    }

    /// Tells the leader of a view that has just started which sessions may rest on this voter.
    pub(in crate::views) fn report_sessions(&mut self, cx: &mut Cx<'_, E, S>) {
        if self.service.is_coordinated() && self.tenure.as_ref().is_some_and(|it| it.roster.is_voter(cx.id()))
        {
            let backed =
                self.sessions.voter.backed.values().filter(|it| it.acknowledges || cx.now() < it.until);
            self.tell_leader(
                Control::Backing(backed.map(|it| (it.session, cx.now() - it.heard)).collect()),
                cx,
            );
        }
    }

    fn tell_leader(&self, control: Control, cx: &mut Cx<'_, E, S>) {
        if let Some(tenure) = &self.tenure {
            cx.send_now(tenure.view.leader(), Message::Sessions(tenure.epoch, Box::new(control)));
        }
    }

    /// Handles a message of the tenure that this node serves in.
    pub(in crate::views) fn on_control(&mut self, from: NodeId, control: Control, cx: &mut Cx<'_, E, S>) {
        let Some(tenure) = &self.tenure else { return };
        let voter = &mut self.sessions.voter;
        match control {
            Control::Backing(sessions) => self.on_backing(from, sessions, cx),
            Control::Revoked(client, serial) => self.on_revoked(from, client, serial, cx),
            _ if from != tenure.view.leader() => {}
            Control::Admit(session) => self.admit(session, cx),
            Control::AdmitOnly(sessions) => {
                let admitted: BTreeMap<_, _> = sessions.iter().map(|it| (it.client.id, *it)).collect();
                voter.backed.iter_mut().for_each(|(id, it)| it.acknowledges &= admitted.contains_key(id));
                admitted.into_values().for_each(|session| self.admit(session, cx));
            }
            Control::Revoke(client, serial) => {
                let until = voter.backed.get_mut(&client).map_or(Time::ZERO, |backed| {
                    backed.acknowledges = false;
                    backed.until
                });
                cx.set_timer_at(Timer::Revoked(client, tenure.epoch, serial), until);
            }
            Control::Forget(session) => {
                if voter.backed.get(&session.client.id).is_some_and(|backed| backed.session == session) {
                    voter.backed.remove(&session.client.id);
                }
            }
        }
    }

    fn admit(&mut self, session: Session, cx: &mut Cx<'_, E, S>) {
        if self.sessions.voter.admit(session, cx.now()) {
            self.answer(session.client.id, cx);
        }
    }

    pub(in crate::views) fn confirm_revocation(
        &mut self,
        client: NodeId,
        tenure: u64,
        serial: u64,
        cx: &mut Cx<'_, E, S>,
    ) {
        // A later leader may have admitted the session again, and numbers its own revocations.
        if self.tenure.as_ref().is_some_and(|it| it.epoch == tenure) {
            self.tell_leader(Control::Revoked(client, serial), cx);
        }
    }

    /// Frees what is kept for clients that have gone.
    pub(in crate::views) fn forget_silent_clients(&mut self, was_paused: bool, cx: &mut Cx<'_, E, S>) {
        let (now, patience) = (cx.now(), FORGET_AFTER.max(5 * self.timing.lease));
        let Voter { links, backed, .. } = &mut self.sessions.voter;
        backed.retain(|_, backed| backed.acknowledges || now < backed.until);
        let leader = self.sessions.leader.as_ref();
        links.retain(|&id, link| {
            let has_session = || leader.is_some_and(|leader| leader.open_session(id).is_some());
            let stays = was_paused || now < link.heard + patience || has_session();
            if !stays {
                cx.forget(id);
                if link.admitted {
                    cx.emit_now(Event::Refused(id));
                }
            }
            stays
        });
    }
}
