//! The leader's side of sessions: learning those of earlier tenures, admitting new ones, and ending them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use entente_core::internal::measure;
use entente_core::{Member, NodeId, Service, SessionEvent, Time};

use super::message::{Control, Phase, Ping, Session, Standing};
use crate::Election;
use crate::views::message::Message;
use crate::views::state::{Cx, Views};

/// After this many tenths of a lease in which a client is silent, or fails to report, its session begins to
/// expire. That takes a lease from the last ping that any voter heard.
const PATIENCE: u32 = 8;
/// The same for a leader that has itself been out of touch lately, so that the silence may be its own fault.
const PATIENCE_IN_DOUBT: u32 = 15;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Leader {
    /// Every session that may have a lease.
    sessions: BTreeMap<NodeId, Record>,
    /// The voters that have reported their sessions in this tenure, and are told of each change.
    voters: BTreeSet<NodeId>,
    /// Whether all the voters of a view have reported. Until then no session is admitted or served.
    knows_all: bool,
    revocations: u64,
    /// Until when it doubts that a client's silence is that client's fault.
    in_doubt_until: Time,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Record {
    session: Session,
    heard: Time,
    /// When the service last knew what the client holds, or else when it began to wait for that.
    reported: Time,
    /// Once it is expiring: the number of its revocation, and the voters that have confirmed that.
    revocation: Option<(u64, BTreeSet<NodeId>)>,
}

impl Leader {
    #[inline]
    pub(super) fn open_session(&self, client: NodeId) -> Option<Session> {
        let record = self.sessions.get(&client).filter(|it| self.knows_all && it.revocation.is_none());
        record.map(|record| record.session)
    }

    pub(super) fn count(&self) -> usize {
        self.sessions.len()
    }

    /// Marks a session as expiring, and gives the number of its revocation.
    fn revoke(&mut self, client: NodeId) -> Option<u64> {
        self.revocations += 1;
        Some(self.sessions.get_mut(&client)?.revocation.insert((self.revocations, BTreeSet::new())).0)
    }

    fn inherit(&mut self, session: Session, heard: Time) {
        let new = Record { session, heard, reported: heard, revocation: None };
        let record = self.sessions.entry(session.client.id).or_insert(new);
        record.heard = record.heard.max(heard);
        record.session.number = record.session.number.max(session.number);
        if record.session.client != session.client {
            // Two processes have drawn the same id, and either may have the lease.
            self.revoke(session.client.id);
        }
    }
}

impl<E: Election, S: Service> Views<E, S> {
    /// Takes up, or goes on with, the leader's part in a view that has just started.
    pub(in crate::views) fn lead_sessions(&mut self, cx: &mut Cx<'_, E, S>) {
        let Some(view) = self.own_tenure(cx).map(|tenure| tenure.view.clone()) else { return };
        self.sessions.leader.get_or_insert_default().voters.retain(|voter| view.member(*voter).is_some());
        self.inherit_if_all_reported(cx);
    }

    pub(super) fn on_backing(
        &mut self,
        from: NodeId,
        backed: Vec<(Session, Duration)>,
        cx: &mut Cx<'_, E, S>,
    ) {
        let Some(leader) = &mut self.sessions.leader else { return };
        leader.voters.insert(from);
        if leader.knows_all {
            return self.tell_voter_all(from, cx);
        }
        for (session, silence) in backed.into_iter().filter(|(it, _)| it.client.id.is_client()) {
            let ago = u64::try_from(silence.as_nanos()).unwrap_or(u64::MAX);
            leader.inherit(session, Time::from_nanos(cx.now().as_nanos().saturating_sub(ago)));
        }
        self.inherit_if_all_reported(cx);
    }

    /// Any lease rests on a majority, and so on a voter of this view. Each has stopped heeding earlier leaders.
    fn inherit_if_all_reported(&mut self, cx: &mut Cx<'_, E, S>) {
        let Some((leader, tenure)) = self.sessions.leader.as_mut().zip(self.tenure.as_ref()) else { return };
        let is_awaited = |id| tenure.roster.is_voter(id) && !leader.voters.contains(&id);
        if leader.knows_all || tenure.view.ids().any(is_awaited) {
            return;
        }
        leader.knows_all = true;
        leader.sessions.values_mut().for_each(|record| record.reported = cx.now());
        let (clients, voters) = (leader.sessions.keys().copied().collect(), leader.voters.clone());
        self.tell_service(SessionEvent::Inherited(clients), cx);
        voters.into_iter().for_each(|voter| self.tell_voter_all(voter, cx));
        self.expire_silent_sessions(false, cx);
        self.answer_all_clients(cx);
    }

    /// A voter may have restarted or missed messages, so in each view it is told everything.
    fn tell_voter_all(&self, voter: NodeId, cx: &mut Cx<'_, E, S>) {
        let Some((leader, tenure)) = self.sessions.leader.as_ref().zip(self.tenure.as_ref()) else { return };
        let mut tell = |control| cx.send_now(voter, Message::Sessions(tenure.epoch, Box::new(control)));
        let open = leader.sessions.values().filter(|record| record.revocation.is_none());
        tell(Control::AdmitOnly(open.map(|record| record.session).collect()));
        for (client, record) in &leader.sessions {
            record.revocation.iter().for_each(|(serial, _)| tell(Control::Revoke(*client, *serial)));
        }
    }

    fn tell_voters(&self, control: &Control, cx: &mut Cx<'_, E, S>) {
        let Some((leader, tenure)) = self.sessions.leader.as_ref().zip(self.tenure.as_ref()) else { return };
        for voter in &leader.voters {
            cx.send_now(*voter, Message::Sessions(tenure.epoch, Box::new(control.clone())));
        }
    }

    fn tell_service(&mut self, event: SessionEvent, cx: &mut Cx<'_, E, S>) {
        self.in_service(cx, |service, cx| service.on_session(event, cx));
    }

    /// Notes that a client is alive, ends the session that it has closed, and admits the one that it opens.
    pub(super) fn hear_as_leader(&mut self, client: Member, ping: Ping, cx: &mut Cx<'_, E, S>) {
        let Some(leader) = self.sessions.leader.as_mut().filter(|it| it.knows_all) else { return };
        let has_room = leader.sessions.len() < self.config.max_clients;
        match leader.sessions.get_mut(&client.id) {
            Some(&mut Record { session, .. }) if ping.ends(client, session) => {
                leader.sessions.remove(&client.id);
                self.tell_voters(&Control::Forget(session), cx);
                self.tell_service(SessionEvent::Ended(client.id), cx);
                self.hear_as_leader(client, ping, cx);
            }
            // A client that doesn't hear us never learns that its names are wanted, so it counts as silent.
            Some(_) if ping.is_unanswered => {}
            Some(record) if ping.session(client) == Some(record.session) => record.heard = cx.now(),
            Some(_) => {}
            None if ping.phase == Phase::Opening && has_room => {
                let (session, now) = (Session { client, number: ping.number }, cx.now());
                leader
                    .sessions
                    .insert(client.id, Record { session, heard: now, reported: now, revocation: None });
                measure::count("entente_sessions_opened_total");
                self.tell_voters(&Control::Admit(session), cx);
                self.tell_service(SessionEvent::Opened(client.id), cx);
            }
            None if ping.phase == Phase::Opening => measure::count("entente_sessions_refused_total"),
            None => {}
        }
    }

    /// What this node, if it leads, has to say of the session in a client's newest ping.
    pub(super) fn standing(&self, client: Member, ping: Ping) -> Option<Standing> {
        let (leader, session) =
            (self.sessions.leader.as_ref().filter(|it| it.knows_all)?, ping.session(client)?);
        match leader.sessions.get(&client.id) {
            Some(record) if record.session != session => None,
            Some(record) if record.revocation.is_none() => Some(Standing::Open),
            None if ping.phase == Phase::Opening => {
                (leader.sessions.len() >= self.config.max_clients).then_some(Standing::Refused)
            }
            _ => Some(Standing::Ended),
        }
    }

    /// Begins the expiry of each session that has been silent, or has failed to report, for too long.
    pub(in crate::views) fn expire_silent_sessions(&mut self, was_paused: bool, cx: &mut Cx<'_, E, S>) {
        let Some(leader) = self.sessions.leader.as_mut().filter(|it| it.knows_all) else { return };
        let (now, tenth) = (cx.now(), self.timing.lease / 10);
        let is_in_touch =
            self.held.until.is_some_and(|it| it + 4 * self.timing.beat() > now + self.timing.shortest);
        if (was_paused || !is_in_touch) && !leader.sessions.is_empty() {
            leader.in_doubt_until = now + 4 * tenth;
        }
        let patience = tenth * if now < leader.in_doubt_until { PATIENCE_IN_DOUBT } else { PATIENCE };
        let mut overdue = Vec::new();
        for (client, record) in leader.sessions.iter_mut().filter(|(_, it)| it.revocation.is_none()) {
            if self.service.has_reported(*client) {
                record.reported = now;
            }
            overdue.extend((record.heard.min(record.reported) + patience <= now).then_some(*client));
        }
        for client in overdue {
            let Some(serial) = self.sessions.leader.as_mut().and_then(|it| it.revoke(client)) else { return };
            self.tell_voters(&Control::Revoke(client, serial), cx);
        }
    }

    /// Ends a session once a majority has stopped acknowledging it and has waited out what it gave.
    pub(super) fn on_revoked(&mut self, from: NodeId, client: NodeId, serial: u64, cx: &mut Cx<'_, E, S>) {
        let Some(leader) = &mut self.sessions.leader else { return };
        let revocation = leader.sessions.get_mut(&client).and_then(|record| record.revocation.as_mut());
        let Some((_, confirmed)) = revocation.filter(|(current, _)| *current == serial) else { return };
        confirmed.insert(from);
        if self.stored.configuration.roster.is_majority(|voter| confirmed.contains(&voter)) {
            tracing::info!(node = %cx.id(), %client, "a client's session has expired");
            measure::count("entente_sessions_expired_total");
            leader.sessions.remove(&client);
            self.tell_service(SessionEvent::Ended(client), cx);
        }
    }
}
