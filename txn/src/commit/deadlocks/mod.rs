//! Two-phase commit together with edge chasing, which breaks the deadlocks that span stores.
//!
//! A probe for a transaction goes to its coordinator, which knows the nodes where it may be waiting. Most
//! waits are over within one commit, so the store's waits are checked only once one has lasted a little. The
//! short ones cost no probe, and nor does that of a transaction which nobody can be waiting for.

mod bridge;
mod callers;
mod graph;
mod host;

use std::collections::BTreeSet;
use std::time::Duration;

use entente_core::{Context, Effect, NodeId, PeerEvent, Protocol};
use entente_deadlock::chase::{self, Probes, Verdict};
use serde::{Deserialize, Serialize};

pub use self::bridge::Bridge;
pub(super) use self::callers::Link;
pub use self::callers::{Callers, OwnerHandle};
pub use self::graph::{ChaseMessage, LOCKS, Profile, SPARED, TRANSACTIONS, Vertex, Wanted, report};
use self::host::{FOR_ANSWER, TransactionHost};
use super::alerts::Alerts;
use super::message::{self, Failure};
use super::protocol::{self, Event, Job, Record, Report, Request, TwoPhase};
use crate::id::END_OF_TIME;
use crate::{Conflict, Reason, Store, TransactionId, Victim};

/// The pause between checks of the store's waits. It doubles from the first to the slowest while no branch
/// blocks.
const FIRST_CHECK: Duration = Duration::from_millis(1);
const SLOWEST_CHECK: Duration = Duration::from_millis(8);

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum NodeMessage {
    Commit(message::Message),
    Chase(Box<ChaseMessage>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum NodeTimer {
    Commit(protocol::Timer),
    Chase,
    CheckWaits,
    /// This client was sent something before it had been met, and has had the time to answer.
    Stranger(NodeId),
}

/// The protocol that a node runs for transactions: two-phase commit and edge chasing.
pub(super) struct Transactions {
    pub(super) two_phase: TwoPhase,
    probes: Probes<Vertex, Wanted>,
    store: Store,
    callers: Callers,
    /// The number of the store's latest wait at the last check.
    checked: u64,
    /// The pause before the next check of the waits, if one is due.
    pause: Option<Duration>,
    alerts: Alerts,
    /// The clients for which [`NodeTimer::Stranger`] is set, and how long each of those timers runs.
    strangers: BTreeSet<NodeId>,
    patience: Duration,
}

/// Adds the client that an effect is addressed to, if there is one.
fn note_client(effect: &Effect<Transactions>, clients: &mut Vec<NodeId>) {
    if let Effect::Send(to, _) | Effect::SendNow(to, _) | Effect::Signal(to, _) = effect
        && to.is_client()
    {
        clients.push(*to);
    }
}

impl chase::Parent<Vertex, Wanted> for Transactions {
    const TICK: NodeTimer = NodeTimer::Chase;

    fn wrap(message: ChaseMessage) -> NodeMessage {
        NodeMessage::Chase(Box::new(message))
    }

    fn forward(to: NodeId, message: ChaseMessage, cx: &mut Context<'_, Self>) {
        cx.emit_now(Event::Chase(to, Box::new(message)));
    }
}

impl Transactions {
    pub(super) fn new(
        config: protocol::Config,
        prepared: Vec<(TransactionId, Vec<NodeId>)>,
        store: Store,
        (victim, callers): (Victim, Callers),
    ) -> Self {
        let probes = Probes::new(victim).manager(TRANSACTIONS).open();
        let (patience, strangers) = (2 * config.timeout, BTreeSet::new());
        let two_phase = TwoPhase::new(config, prepared);
        Self {
            two_phase,
            probes,
            store,
            callers,
            checked: 0,
            pause: None,
            alerts: Alerts::new(),
            strangers,
            patience,
        }
    }

    /// Sees to it that the links to these clients are dropped unless they answer. A client that is gone never
    /// returns, and its link would otherwise keep what was sent to it, and try to meet it, for ever.
    fn watch_strangers(&mut self, clients: Vec<NodeId>, cx: &mut Context<'_, Self>) {
        for client in self.two_phase.strangers(clients) {
            if client != cx.id() && self.strangers.insert(client) {
                cx.set_timer(NodeTimer::Stranger(client), self.patience);
            }
        }
    }

    fn commit(
        &mut self,
        cx: &mut Context<'_, Self>,
        step: impl FnOnce(&mut TwoPhase, &mut Context<'_, TwoPhase>),
    ) {
        let mut clients = Vec::new();
        let lift = |effect: Effect<TwoPhase>| {
            let lifted = effect.lift(NodeMessage::Commit, Some, |record| record, NodeTimer::Commit);
            lifted.inspect(|effect| note_client(effect, &mut clients))
        };
        cx.nest(lift, |cx| step(&mut self.two_phase, cx));
        self.watch_strangers(clients, cx);
        self.alerts.report_heuristics(&self.two_phase, cx.id());
    }

    /// Takes a step of edge chasing, and aborts each victim that it finds.
    fn chase(
        &mut self,
        cx: &mut Context<'_, Self>,
        step: impl FnOnce(
            &mut Probes<Vertex, Wanted>,
            &TransactionHost<'_>,
            &mut Context<'_, Self>,
        ) -> Vec<Verdict<Vertex, Wanted>>,
    ) {
        let Self { two_phase, store, callers, probes, .. } = self;
        let (node, two_phase) = (cx.id(), &*two_phase);
        let host = TransactionHost { node, two_phase, store, callers };
        // On this channel a client reaches only the voters whose stores it has used. The locks carry the rest.
        let is_out_of_reach = |to: NodeId| (node.is_client() || to.is_client()) && !two_phase.knows(to);
        let route = |effect| match effect {
            Effect::SendNow(to, NodeMessage::Chase(message)) if is_out_of_reach(to) => {
                Some(Effect::EmitNow(Event::Chase(to, message)))
            }
            other => Some(other),
        };
        for verdict in cx.nest(route, |cx| step(probes, &host, cx)) {
            self.abort(&verdict, cx);
        }
    }

    fn tell_chase(&mut self, request: chase::Request<Vertex>, cx: &mut Context<'_, Self>) {
        self.chase(cx, |probes, host, cx| probes.on_request(host, request, cx));
    }

    /// Aborts a victim. If the cycle reaches it through its caller, a retry would only close the cycle again.
    fn abort(
        &mut self,
        Verdict { wait, deadlock, .. }: &Verdict<Vertex, Wanted>,
        cx: &mut Context<'_, Self>,
    ) {
        let Some(cycle) = report(deadlock) else { return };
        if *wait < END_OF_TIME {
            let failure = match deadlock.waits().last().map(|before| &before.resource) {
                Some(Wanted::Answer { .. }) => Failure::Deadlock(cycle),
                _ => Failure::Conflict(Conflict::Deadlock(Reason::Deadlock(cycle)).into()),
            };
            return cx.emit_now(Event::Store(Job::Victim(*wait, failure)));
        }
        tracing::warn!(node = %cx.id(), "{cycle}");
        let id = TransactionId { time: wait ^ FOR_ANSWER, origin: cx.me() };
        if let Some((owner, _)) = self.callers.owner_of(id) {
            let aborts = &mut owner.profile.lock().standing.aborts;
            *aborts = aborts.saturating_add(1);
        }
        self.commit(cx, |commit, cx| commit.abort_call(id, Failure::Deadlock(cycle), cx));
    }

    /// Sends a probe for each wait on the store that is new, and for each new holder that others wait for.
    fn check_waits(&mut self, cx: &mut Context<'_, Self>) {
        let (blocked, granted, has_waits) = self.store.with(|engine| {
            (engine.waiters_since(&mut self.checked), engine.take_new_blockers(), engine.has_waits())
        });
        let blocked = blocked.into_iter().map(Vertex::Transaction).map(chase::Request::Blocked);
        let granted = granted.into_iter().map(Vertex::Transaction).map(chase::Request::Granted);
        blocked.chain(granted).for_each(|request| self.tell_chase(request, cx));
        self.pause = self.pause.filter(|_| has_waits).map(|pause| SLOWEST_CHECK.min(2 * pause));
        if let Some(pause) = self.pause {
            cx.set_timer(NodeTimer::CheckWaits, pause);
        }
    }
}

impl Protocol for Transactions {
    type Message = NodeMessage;
    type Request = Request;
    type Event = Event;
    type Record = Record;
    type Timer = NodeTimer;

    fn recover(&mut self, record: Record) {
        self.two_phase.recover(record);
    }

    fn start(&mut self, cx: &mut Context<'_, Self>) {
        self.commit(cx, Protocol::start);
    }

    fn on_request(&mut self, request: Request, cx: &mut Context<'_, Self>) {
        match request {
            Request::Store(Report::Blocked) => {
                if self.pause.replace(FIRST_CHECK) != Some(FIRST_CHECK) {
                    cx.set_timer(NodeTimer::CheckWaits, FIRST_CHECK);
                }
            }
            Request::Chase(from, message) => self.on_message(from, NodeMessage::Chase(message), cx),
            Request::SetVictim(victim) => self.probes.set_victim(victim),
            Request::Probe(caller) => self.tell_chase(chase::Request::Blocked(caller), cx),
            request => self.commit(cx, |commit, cx| commit.on_request(request, cx)),
        }
    }

    fn on_message(&mut self, from: NodeId, message: NodeMessage, cx: &mut Context<'_, Self>) {
        match message {
            NodeMessage::Commit(message) => {
                self.commit(cx, |commit, cx| commit.on_message(from, message, cx))
            }
            NodeMessage::Chase(message) => {
                self.chase(cx, |probes, host, cx| probes.on_message(host, from, *message, cx))
            }
        }
    }

    fn on_timer(&mut self, timer: NodeTimer, cx: &mut Context<'_, Self>) {
        match timer {
            NodeTimer::Commit(timer) => {
                let periodic = matches!(timer, protocol::Timer::Tick | protocol::Timer::RecoveryScan);
                self.commit(cx, |commit, cx| commit.on_timer(timer, cx));
                if periodic {
                    self.alerts.report_doubts(&self.two_phase, cx.id());
                }
            }
            NodeTimer::Chase => self.chase(cx, |probes, host, cx| probes.on_tick(host, cx)),
            NodeTimer::CheckWaits => self.check_waits(cx),
            NodeTimer::Stranger(client) => {
                self.strangers.remove(&client);
                if !self.two_phase.strangers(vec![client]).is_empty() {
                    cx.forget(client);
                    self.commit(cx, |commit, cx| commit.on_client_gone(client, cx));
                }
            }
        }
    }

    fn on_peer(&mut self, peer: NodeId, event: PeerEvent, cx: &mut Context<'_, Self>) {
        self.commit(cx, |commit, cx| commit.on_peer(peer, event, cx));
    }
}
