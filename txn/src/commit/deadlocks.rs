//! Two-phase commit together with edge chasing, which breaks the deadlocks that span stores.
//!
//! A probe for a transaction goes to its coordinator, which knows the nodes where it may be waiting. Most
//! waits are over within one commit, so the store's waits are checked only once one has lasted a little. The
//! short ones cost no probe.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use entente_core::{Context, Effect, NodeId, PeerEvent, Protocol};
use entente_deadlock::chase::{self, Blocker, Probes, Waiter};
use serde::{Deserialize, Serialize};

use super::alerts::Alerts;
use super::message;
use super::protocol::{self, Event, Job, Record, Report, Request, TwoPhase};
use crate::{Attempt, Reason, Store, TransactionId, Victim, Wait};

/// The pause between checks of the store's waits. It doubles from the first to the slowest while nothing new
/// blocks.
const FIRST_CHECK: Duration = Duration::from_millis(1);
const SLOWEST_CHECK: Duration = Duration::from_millis(64);

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum NodeMessage {
    Commit(message::Message),
    Chase(chase::Message<Attempt, String>),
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
    probes: Probes<Attempt, String>,
    store: Store,
    /// The waits that have been probed, with their blockers at the time.
    probed: BTreeMap<u64, Vec<Attempt>>,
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

/// The store's waits and the coordinator's transactions, as edge chasing sees them during one step.
struct StoreHost<'a> {
    two_phase: &'a TwoPhase,
    store: &'a Store,
    waits: OnceCell<BTreeMap<Attempt, Wait>>,
}

impl StoreHost<'_> {
    fn all(&self) -> &BTreeMap<Attempt, Wait> {
        self.waits.get_or_init(|| self.store.waits().into_iter().map(|wait| (wait.waiter, wait)).collect())
    }
}

impl chase::Host for StoreHost<'_> {
    type Owner = Attempt;
    type Resource = String;

    fn waits(&self, owner: &Attempt) -> Vec<Waiter<Attempt, String>> {
        let waiter = |wait: &Wait| Waiter::new(wait.number, *owner, wait.resource.clone(), owner.standing());
        self.all().get(owner).map(waiter).into_iter().collect()
    }

    /// Edge chasing tells an owner's successive holds apart by a number. A transaction releases nothing
    /// before it ends, so that number is always 0.
    fn blockers(&self, waiter: &Waiter<Attempt, String>, _: NodeId) -> Vec<Blocker<Attempt>> {
        let wait = self.all().get(&waiter.owner).filter(|wait| wait.number == waiter.id);
        wait.into_iter().flat_map(|wait| &wait.blockers).map(|owner| Blocker::new(*owner, 0)).collect()
    }

    fn home(&self, owner: &Attempt) -> Option<NodeId> {
        Some(owner.id.origin.id)
    }

    fn whereabouts(&self, owner: &Attempt) -> Vec<NodeId> {
        self.two_phase.whereabouts(owner.id)
    }
}

impl chase::Parent<Attempt, String> for Transactions {
    const TICK: NodeTimer = NodeTimer::Chase;

    fn wrap(message: chase::Message<Attempt, String>) -> NodeMessage {
        NodeMessage::Chase(message)
    }
}

impl Transactions {
    pub(super) fn new(
        config: protocol::Config,
        prepared: Vec<(TransactionId, Vec<NodeId>)>,
        store: Store,
    ) -> Self {
        let probes = Probes::new(Victim::default()).period(config.timeout / 4).open();
        let (patience, strangers) = (2 * config.timeout, BTreeSet::new());
        let two_phase = TwoPhase::new(config, prepared);
        Self {
            two_phase,
            probes,
            store,
            probed: BTreeMap::new(),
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

    /// Takes a step of edge chasing, and has the store abort each victim that it finds.
    fn chase(
        &mut self,
        cx: &mut Context<'_, Self>,
        step: impl FnOnce(
            &mut Probes<Attempt, String>,
            &StoreHost<'_>,
            &mut Context<'_, Self>,
        ) -> Vec<chase::Verdict<Attempt, String>>,
    ) {
        let host = StoreHost { two_phase: &self.two_phase, store: &self.store, waits: OnceCell::new() };
        let mut clients = Vec::new();
        let note = |effect| Some(effect).inspect(|effect| note_client(effect, &mut clients));
        let verdicts = cx.nest(note, |cx| step(&mut self.probes, &host, cx));
        self.watch_strangers(clients, cx);
        for verdict in verdicts {
            let cycle = verdict.deadlock.map(|owner| owner.to_string(), |resource| resource);
            cx.emit_now(Event::Store(Job::Victim(verdict.wait, Reason::Deadlock(cycle))));
        }
    }

    /// Sends a probe for each wait on the store that is new, or that has a new blocker.
    fn check_waits(&mut self, cx: &mut Context<'_, Self>) {
        let (before, mut probed) = (std::mem::take(&mut self.probed), BTreeMap::new());
        self.chase(cx, |probes, host, cx| {
            let mut verdicts = Vec::new();
            for wait in host.all().values() {
                let known = before.get(&wait.number);
                if known.is_none_or(|known| wait.blockers.iter().any(|blocker| !known.contains(blocker))) {
                    verdicts.extend(probes.on_request(host, chase::Request::Blocked(wait.waiter), cx));
                }
                probed.insert(wait.number, wait.blockers.clone());
            }
            verdicts
        });
        self.pause = self.pause.filter(|_| !probed.is_empty()).map(|pause| SLOWEST_CHECK.min(2 * pause));
        self.probed = probed;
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
        if !matches!(request, Request::Store(Report::Blocked)) {
            self.commit(cx, |commit, cx| commit.on_request(request, cx));
        } else if self.pause.replace(FIRST_CHECK) != Some(FIRST_CHECK) {
            cx.set_timer(NodeTimer::CheckWaits, FIRST_CHECK);
        }
    }

    fn on_message(&mut self, from: NodeId, message: NodeMessage, cx: &mut Context<'_, Self>) {
        match message {
            NodeMessage::Commit(message) => {
                self.commit(cx, |commit, cx| commit.on_message(from, message, cx))
            }
            NodeMessage::Chase(message) => {
                self.chase(cx, |probes, host, cx| probes.on_message(host, from, message, cx))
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
