//! Running edge chasing, inside another protocol or as a protocol of its own.

use std::collections::VecDeque;

use entente_core::{Context, Never, NodeId, Protocol};

use super::message::{Address, Kind, Message, Site};
use super::state::{KindOf, Probes, Step};
use super::{Host, Verdict};

/// What the lock manager tells edge chasing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Request<O> {
    /// These nodes now work together, and messages from any other are ignored. Send it at the start, and
    /// at every change.
    Members(Vec<NodeId>),
    /// Like `Members`, but any number of other nodes take part too, and their messages are taken. One of
    /// these members knows which of them block each wait, and says so through [`Host::blocking_nodes`].
    Coordinated(Vec<NodeId>),
    /// This owner holds something and waits at this node. Send it when the owner begins a wait while it
    /// holds anything, on any node; when it is granted something while it waits; and when one of its waits
    /// gains a blocker that was not queued ahead of it. The end of a wait needs no request.
    Blocked(O),
    /// This owner was granted something here that others wait for, and it may be waiting at another node. Only a
    /// host that leaves those queued ahead out of a wait's blockers needs to send it.
    Granted(O),
}

/// The only timer of edge chasing. It is not set while the node [is idle](Probes::is_idle).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Tick;

/// A protocol that has a lock manager and [`Probes`] as fields, and carries the messages and the timer of
/// edge chasing among its own.
///
/// It passes them back through [`Probes::on_message`] and [`Probes::on_tick`], and reports waits through
/// [`Probes::on_request`]. Each call borrows a [`Host`], and returns the waits that the parent must fail.
pub trait Parent<O, R>: Protocol {
    /// The timer that is kept for edge chasing.
    const TICK: Self::Timer;

    /// Wraps a message of edge chasing in one of this protocol.
    fn wrap(message: Message<O, R>) -> Self::Message;

    /// Takes a message for another [kind](Probes::manager) of lock manager, on the node `to`, which may be this
    /// one. It must reach that one's [`Probes::on_message`] as coming from this node.
    fn forward(to: NodeId, message: Message<O, R>, cx: &mut Context<'_, Self>) {
        cx.send_now(to, Self::wrap(message));
    }
}

impl<O: Clone, R> Probes<O, R> {
    /// Handles a request of the lock manager.
    #[must_use = "the waits in the verdicts must be failed"]
    pub fn on_request(
        &mut self,
        host: &impl Host<Owner = O, Resource = R>,
        request: Request<O>,
        cx: &mut Context<'_, impl Parent<O, R>>,
    ) -> Vec<Verdict<O, R>> {
        self.step(host, cx, |step| match request {
            Request::Blocked(owner) => step.probe_afresh(owner),
            Request::Granted(owner) => step.probe_elsewhere(owner),
            Request::Members(members) => regroup(step, members, false),
            Request::Coordinated(members) => regroup(step, members, true),
        })
    }

    /// Handles a message that another node's parent has [wrapped](Parent::wrap).
    #[must_use = "the waits in the verdicts must be failed"]
    pub fn on_message(
        &mut self,
        host: &impl Host<Owner = O, Resource = R>,
        from: NodeId,
        message: Message<O, R>,
        cx: &mut Context<'_, impl Parent<O, R>>,
    ) -> Vec<Verdict<O, R>> {
        if !self.admits(from) || message.to != self.manager {
            return Vec::new();
        }
        self.step(host, cx, |step| receive(step, Address { node: from, manager: message.from }, message.kind))
    }

    /// Handles the timer [`Parent::TICK`].
    #[must_use = "the waits in the verdicts must be failed"]
    pub fn on_tick(
        &mut self,
        host: &impl Host<Owner = O, Resource = R>,
        cx: &mut Context<'_, impl Parent<O, R>>,
    ) -> Vec<Verdict<O, R>> {
        self.step(host, cx, |step| {
            step.state.timer_is_set = false;
            step.tick_rounds();
            step.tick_probes();
        })
    }

    /// Runs `first`, then delivers or sends every message that follows from it.
    fn step<H: Host<Owner = O, Resource = R>, P: Parent<O, R>>(
        &mut self,
        host: &H,
        cx: &mut Context<'_, P>,
        first: impl FnOnce(&mut Step<'_, H>),
    ) -> Vec<Verdict<O, R>> {
        let address = Address { node: cx.id(), manager: self.manager };
        let (me, now) = (Site { address, incarnation: cx.me().incarnation }, cx.now());
        let mut step = Step { state: self, host, me, now, outbox: VecDeque::new(), verdicts: Vec::new() };
        first(&mut step);
        while let Some((to, kind)) = step.outbox.pop_front() {
            if to == address {
                receive(&mut step, to, kind);
            } else if step.state.admits(to.node) {
                let message = Message { from: address.manager, to: to.manager, kind };
                match to.manager == address.manager {
                    true => cx.send_now(to.node, P::wrap(message)),
                    false => P::forward(to.node, message, cx),
                }
            }
        }
        if !step.state.is_idle() && !std::mem::replace(&mut step.state.timer_is_set, true) {
            cx.set_timer(P::TICK, step.state.period);
        }
        step.verdicts
    }
}

fn regroup<H: Host>(step: &mut Step<'_, H>, members: Vec<NodeId>, coordinated: bool) {
    (step.state.members, step.state.coordinated) = (members.into_iter().collect(), coordinated);
    // A round may rely on the answer of a node that is no longer a member.
    step.abandon_rounds(|_| true);
    let owners: Vec<_> = step.state.initiators.keys().cloned().collect();
    owners.into_iter().for_each(|owner| step.probe_afresh(owner));
}

fn receive<H: Host>(step: &mut Step<'_, H>, from: Address, kind: KindOf<H>) {
    match kind {
        Kind::Probe(probe, target) => step.on_probe(from, probe, target),
        Kind::Report(initiator, observations) => step.on_report(initiator, observations),
        Kind::Found(initiator, candidate) => step.on_found((from, initiator), candidate),
        Kind::Confirm { round, victim, observations } => step.on_confirm(round, victim, &observations),
        Kind::Confirmed { round, victim, still_true } => step.on_confirmed(from, round, victim, still_true),
        Kind::Unpin { round, waits } => step.on_unpin(round, waits),
        Kind::Retry { initiator, aborted } => step.on_retry(initiator, aborted),
    }
}

/// Edge chasing as a [`Protocol`] of its own, which owns its [`Host`] and emits each [`Verdict`] as an
/// event. To run it inside a protocol that has the lock manager as a field, see [`Parent`].
#[derive(Clone, Debug)]
pub struct EdgeChasing<H: Host> {
    pub(super) probes: Probes<H::Owner, H::Resource>,
    host: H,
}

impl<H: Host> EdgeChasing<H> {
    /// The protocol for the node whose lock manager is `host`.
    pub fn new(probes: Probes<H::Owner, H::Resource>, host: H) -> Self {
        Self { probes, host }
    }
}

impl<H: Host> Parent<H::Owner, H::Resource> for EdgeChasing<H> {
    const TICK: Tick = Tick;

    fn wrap(message: Self::Message) -> Self::Message {
        message
    }
}

impl<H: Host> Protocol for EdgeChasing<H> {
    type Message = Message<H::Owner, H::Resource>;
    type Request = Request<H::Owner>;
    type Event = Verdict<H::Owner, H::Resource>;
    type Record = Never;
    type Timer = Tick;

    fn on_request(&mut self, request: Self::Request, cx: &mut Context<'_, Self>) {
        let verdicts = self.probes.on_request(&self.host, request, cx);
        verdicts.into_iter().for_each(|verdict| cx.emit_now(verdict));
    }

    fn on_message(&mut self, from: NodeId, message: Self::Message, cx: &mut Context<'_, Self>) {
        let verdicts = self.probes.on_message(&self.host, from, message, cx);
        verdicts.into_iter().for_each(|verdict| cx.emit_now(verdict));
    }

    fn on_timer(&mut self, _: Tick, cx: &mut Context<'_, Self>) {
        let verdicts = self.probes.on_tick(&self.host, cx);
        verdicts.into_iter().for_each(|verdict| cx.emit_now(verdict));
    }
}
