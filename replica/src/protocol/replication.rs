//! A replica from the recovery of its log until it stops.

use entente_core::{Checkpoint, Context, Effect, NodeId, PeerEvent, Protocol};

use super::effects::{Event, Timer};
use super::founding::Plan;
use super::message::Message;
use super::request::{Request, RequestId};
use super::running::{Outer, Running};
use crate::limits::Tuning;
use crate::queue::{Asker, ToQueue};
use crate::raft::{Consensus, Record, Recovery};
use crate::remote::{FromGateway, Gateway, ToGateway};
use crate::status::Status;

pub(crate) enum Replication {
    /// It is being shown the records of its log.
    Recovering(Box<(Plan, Tuning, Recovery)>),
    Running(Box<Running>, Box<Gateway>),
    /// It didn't start, since its backup can't be restored for this reason.
    Refused(String),
    Stopped,
}

impl Outer for Replication {}

impl Replication {
    pub(crate) fn new(plan: Plan, tuning: Tuning) -> Self {
        Self::Recovering(Box::new((plan, tuning, Recovery::default())))
    }

    /// What it knows of its group, while it runs.
    pub(crate) fn status(&self) -> Option<Status> {
        if let Self::Running(running, _) = self { Some(running.status()) } else { None }
    }

    /// Handles an input and all that follows from it. The responses to proxies go to the gateway, not the host.
    fn step(&mut self, cx: &mut Context<'_, Self>, input: impl FnOnce(&mut Running, &mut Context<'_, Self>)) {
        let Self::Running(running, gateway) = self else { return };
        let divert = |effect| match effect {
            Effect::EmitNow(Event::Response(id, response)) if id.proxy.is_some() => {
                gateway.on_response(id, response);
                None
            }
            other => Some(other),
        };
        let finished = cx.nest(divert, |cx| {
            input(running, cx);
            running.finish_step(cx)
        });
        match finished {
            Ok(()) => gateway.flush(cx),
            Err(reason) => self.fail(reason, cx),
        }
    }

    fn on_proxy_message(&mut self, from: NodeId, message: ToGateway, cx: &mut Context<'_, Self>) {
        let Self::Running(running, gateway) = self else { return };
        if let ToGateway::Ping = message {
            cx.signal(from, Message::FromGateway(FromGateway::Pong(Some(running.report(cx.now())))));
        } else if let ToGateway::ToQueue(message) = message {
            gateway.hear(from, &running.consensus, cx.now());
            return self.step(cx, |running, cx| match message {
                ToQueue::Claim(claim) if claim.attempt.id.origin.id == from => {
                    running.queueing.claims.claim(Asker::Proxy(from), claim, cx.now());
                }
                ToQueue::Leave(id) if id.origin.id == from => running.queueing.claims.leave(id),
                ToQueue::Claim(claim) => running.queueing.claims.decline(Asker::Proxy(from), &claim),
                ToQueue::Leave(_) => {}
            });
        }
        match gateway.on_message(from, message, &running.consensus, cx) {
            Some((id, request)) => self.step(cx, |running, cx| running.on_request(id, request, cx)),
            None => gateway.flush(cx),
        }
    }

    fn fail(&mut self, reason: String, cx: &mut Context<'_, Self>) {
        tracing::error!(reason, "the replica has stopped");
        *self = Self::Stopped;
        cx.emit_now(Event::Failed(reason));
    }
}

impl Protocol for Replication {
    type Message = Message;
    type Request = (RequestId, Request);
    type Event = Event;
    type Record = Record;
    type Timer = Timer;

    fn recover(&mut self, record: Record) {
        if let Self::Recovering(recovering) = self {
            recovering.2.add(record);
        }
    }

    fn checkpoint(record: &Record) -> Option<Checkpoint> {
        match record {
            Record::BeginSnapshot(_) => Some(Checkpoint::Begin),
            Record::EndSnapshot => Some(Checkpoint::End),
            _ => None,
        }
    }

    fn start(&mut self, cx: &mut Context<'_, Self>) {
        let Self::Recovering(recovering) = std::mem::replace(self, Self::Stopped) else { return };
        let (mut plan, tuning, recovery) = *recovering;
        // A store that exists ignores the backup, so its start doesn't pay for the backup's checksum.
        plan.restore.take_if(|_| !recovery.is_blank());
        if let Some(restore) = &plan.restore
            && plan.roster.voters.contains(&cx.id())
            && let Err(reason) = restore.check()
        {
            return *self = Self::Refused(reason);
        }
        match Consensus::start(cx.me(), recovery, plan.was_restored, tuning, cx.now()) {
            Ok(consensus) => {
                let running = Running::new(consensus, plan, cx.me().incarnation.0, cx.now());
                *self = Self::Running(Box::new(running), Box::default());
            }
            Err(reason) => self.fail(reason, cx),
        }
        // This step writes the identity of new storage, and the first tick waits until that is durable.
        self.step(cx, |_, _| {});
        cx.when_durable(Timer::Tick);
    }

    fn on_request(&mut self, (id, request): (RequestId, Request), cx: &mut Context<'_, Self>) {
        self.step(cx, |running, cx| running.on_request(id, request, cx));
    }

    fn on_message(&mut self, from: NodeId, message: Message, cx: &mut Context<'_, Self>) {
        match message {
            Message::ToGateway(message) => self.on_proxy_message(from, message, cx),
            // A client has no part in Raft, and a node that only asks or answers as a proxy counts as silent there.
            Message::FromGateway(_) => {}
            _ if from.is_client() => {}
            _ => self.step(cx, |running, cx| running.on_message(from, message, cx)),
        }
    }

    fn on_timer(&mut self, timer: Timer, cx: &mut Context<'_, Self>) {
        if let (Timer::Tick, Self::Running(running, gateway)) = (&timer, &mut *self) {
            // A silent proxy loses its turns long before the gateway drops its link.
            let (me, since) = (cx.id(), running.consensus.tuning.failover);
            running.queueing.claims.leave_all(|node| node != me && !gateway.has_heard(node, since, cx.now()));
            gateway.expire(&running.consensus, cx);
        }
        self.step(cx, |running, cx| running.on_timer(timer, cx));
    }

    fn on_peer(&mut self, peer: NodeId, event: PeerEvent, cx: &mut Context<'_, Self>) {
        let Self::Running(running, gateway) = self else { return };
        // No answer may be sent to a client that is gone, since that would keep its link.
        running.queueing.claims.forget(peer);
        match event {
            PeerEvent::Gap => gateway.reset(peer, &running.consensus),
            // A member that has restarted may have a copy now, and its link must then not expire as a proxy's.
            _ => gateway.remove(peer, &running.consensus),
        }
        if !peer.is_client() {
            self.step(cx, |running, cx| running.on_link_reset(peer, cx));
        } else if let PeerEvent::Met(_) = event {
            gateway.hear(peer, &running.consensus, cx.now());
        }
    }
}
