//! Running the service, and deciding which messages reach it.
//!
//! A *tenure* is the stretch for which a service's shared state is good, and is named by the epoch of its first
//! view. Among peers that is one view. A [coordinated](Service::is_coordinated) service has its state at the
//! leader, so its tenure goes on for as long as that leader's lease never lapses and it accepts no other
//! leader's proposal. No other leader can have served in that time: a view with this leader in it needs its
//! acceptance, and one without it waits for its lease to end. A change of the service's settings ends a tenure too.

use std::sync::Arc;

use entente_core::{Context, Effect, Member, NodeId, PeerEvent, Service, View};

use super::interface::{Event, Timer};
use super::message::{Message, Proposal};
use super::roster::Roster;
use super::sessions::Control;
use super::settings::ClusterSettings;
use super::state::{Cx, Stage, Views};
use crate::Election;

/// The most messages that are kept for a view that is yet to start here.
const MAX_EARLY: usize = 1 << 14;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tenure {
    pub(super) epoch: u64,
    /// The newest of its views that has started here. A client's has only the leader in it.
    pub(super) view: View,
    /// That view's roster.
    pub(super) roster: Roster,
    pub(super) settings: Arc<ClusterSettings>,
}

/// A message that counts only in the tenure in which it was sent.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum InTenure<M> {
    Service(M),
    Sessions(Box<Control>),
}

impl<E: Election, S: Service> Views<E, S> {
    /// Steps the service. Nothing that it does depends on our records, so nothing waits for them.
    #[inline]
    pub(super) fn in_service(
        &mut self,
        cx: &mut Cx<'_, E, S>,
        step: impl FnOnce(&mut S, &mut Context<'_, S>),
    ) {
        let Self { service, tenure, sessions, .. } = self;
        let (me, is_coordinated) = (cx.id(), service.is_coordinated());
        let route = |to: NodeId, message| {
            let Tenure { epoch, view, .. } = tenure.as_ref()?;
            // A client's view has only the leader in it, and only the leader has a link to each client.
            if !is_coordinated || view.member(to).is_some() || to == me || sessions.is_open(to) {
                Some((to, Message::Service(*epoch, message)))
            } else {
                (me != view.leader()).then_some((view.leader(), Message::Relay(*epoch, to, message)))
            }
        };
        let lift = |effect: Effect<S>| match effect {
            Effect::Send(to, message) | Effect::SendNow(to, message) => {
                route(to, message).map(|(to, message)| Effect::SendNow(to, message))
            }
            Effect::Signal(to, message) => {
                route(to, message).map(|(to, message)| Effect::Signal(to, message))
            }
            Effect::Emit(event) | Effect::EmitNow(event) => Some(Effect::EmitNow(Event::Service(event))),
            Effect::SetTimer(timer, at) => Some(Effect::SetTimer(Timer::Service(timer), at)),
            Effect::CancelTimer(timer) => Some(Effect::CancelTimer(Timer::Service(timer))),
            Effect::WhenDurable(timer) => Some(Effect::WhenDurable(Timer::Service(timer))),
            // It has no records, and the links are not its own.
            _ => None,
        };
        cx.nest(lift, |cx| step(service, cx));
        if self.service.needs_new_view() && self.view().is_some() {
            self.break_view(cx);
        }
    }

    /// The tenure of a view with this epoch and these settings that this node proposes.
    pub(super) fn tenure_for(&self, epoch: u64, settings: &ClusterSettings, cx: &Cx<'_, E, S>) -> u64 {
        let goes_on = |tenure: &&Tenure| tenure.settings.named == settings.named;
        self.own_tenure(cx).filter(goes_on).map_or(epoch, |tenure| tenure.epoch)
    }

    /// The tenure in which this node leads a coordinated service.
    pub(super) fn own_tenure(&self, cx: &Cx<'_, E, S>) -> Option<&Tenure> {
        self.tenure.as_ref().filter(|tenure| tenure.view.leader() == cx.id() && self.service.is_coordinated())
    }

    /// Has the service run in a view that has just started.
    pub(super) fn serve_in(&mut self, proposal: &Proposal, cx: &mut Cx<'_, E, S>) {
        let Proposal { view, tenure: epoch, roster, settings, .. } = proposal;
        let tenure =
            Tenure { epoch: *epoch, view: view.clone(), roster: roster.clone(), settings: settings.clone() };
        if self.tenure.is_none() {
            self.in_service(cx, |service, cx| service.configure(&settings.named, cx));
        }
        match self.tenure.replace(tenure) {
            Some(_) => self.in_service(cx, |service, cx| service.change_view(view, cx)),
            None => self.in_service(cx, |service, cx| service.resume(view, cx)),
        }
        self.lead_sessions(cx);
        self.report_sessions(cx);
        for (from, message) in std::mem::take(&mut self.early) {
            self.deliver(from, *epoch, message, cx);
        }
    }

    pub(super) fn suspend(&mut self, cx: &mut Cx<'_, E, S>) {
        if self.tenure.take().is_some() {
            self.sessions.stop_leading();
            self.in_service(cx, Service::suspend);
        }
    }

    /// Whether `node`, in the incarnation that the link leads to, is in `view`.
    #[inline]
    fn is_in(&self, view: &View, node: NodeId, me: NodeId) -> bool {
        let is_current =
            |member: Member| self.peers.get(&node).is_some_and(|it| it.incarnation == member.incarnation);
        // A client's service is suspended as soon as it meets another incarnation of its leader.
        node == me || view.member(node).is_some_and(|member| me.is_client() || is_current(member))
    }

    /// Whether the service runs in this tenure, and `node` takes part in it as far as this node knows.
    #[inline]
    fn serves(&self, node: NodeId, tenure: u64, me: NodeId) -> bool {
        self.tenure.as_ref().is_some_and(|it| {
            it.epoch == tenure && (self.is_in(&it.view, node, me) || self.sessions.is_heard_in_session(node))
        })
    }

    #[inline]
    pub(super) fn deliver(
        &mut self,
        from: NodeId,
        tenure: u64,
        message: InTenure<S::Message>,
        cx: &mut Cx<'_, E, S>,
    ) {
        if self.serves(from, tenure, cx.id()) {
            return match message {
                InTenure::Service(message) => self.in_service(cx, |it, cx| it.on_message(from, message, cx)),
                InTenure::Sessions(control) => self.on_control(from, *control, cx),
            };
        }
        // Nobody runs in a view before we have accepted it, so any other tenure is an old one.
        let is_early = self.current.as_ref().is_some_and(|it| {
            !it.broken
                && it.stage < Stage::Running
                && it.proposal.tenure == tenure
                && self.is_in(it.view(), from, cx.id())
        });
        if is_early && self.early.len() < MAX_EARLY {
            self.early.push((from, message));
        } else if is_early {
            self.break_view(cx);
        }
    }

    pub(super) fn relay(
        &self,
        from: NodeId,
        tenure: u64,
        to: NodeId,
        message: S::Message,
        cx: &mut Cx<'_, E, S>,
    ) {
        if self.own_tenure(cx).is_some() && [from, to].into_iter().all(|it| self.serves(it, tenure, cx.id()))
        {
            cx.send_now(to, Message::Relayed(tenure, from, message));
        }
    }

    pub(super) fn on_relayed(
        &mut self,
        from: NodeId,
        tenure: u64,
        origin: NodeId,
        message: S::Message,
        cx: &mut Cx<'_, E, S>,
    ) {
        if self.serving().is_some_and(|view| view.leader() == from) && self.serves(from, tenure, cx.id()) {
            self.in_service(cx, |service, cx| service.on_message(origin, message, cx));
        }
    }

    /// A coordinated service outlasts a gap in a link, so it must know of one.
    pub(super) fn tell_service_of_gap(&mut self, peer: NodeId, event: PeerEvent, cx: &mut Cx<'_, E, S>) {
        let Some(view) = self.serving() else { return };
        if view.leader() == peer && matches!(event, PeerEvent::Met(_)) {
            // The leader has restarted, and its tenure has ended with it.
            self.suspend(cx);
        } else {
            self.in_service(cx, |service, cx| service.on_peer(peer, event, cx));
        }
    }
}
