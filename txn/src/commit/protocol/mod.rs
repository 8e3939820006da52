//! Two-phase commit with presumed abort, as one node runs it: coordinator of its own transactions, and
//! participant in everyone's.
//!
//! It touches no store. It hands out [`Job`]s and [`Call`]s and is told what came of them, so it is a
//! plain value that a model checker can copy. Nothing here waits for the disk by default, since that would
//! tie each transaction to the syncs of all others; the few things that must wait use a [`Timer`].

mod cohort;
mod config;
mod coordinator;
mod decision;
mod delivery;
mod inquest;
mod interface;
mod memory;
mod operator;
mod outside;
mod voting;

use std::collections::{BTreeMap, BTreeSet};

use entente_core::{Context, Member, NodeId, PeerEvent, Protocol};

use self::cohort::Cohort;
pub(super) use self::config::Config;
#[cfg(test)]
pub(super) use self::config::Flaw;
use self::config::flawed;
use self::coordinator::Txn;
pub(super) use self::decision::Decision;
use self::delivery::Delivery;
use self::inquest::Inquest;
pub(super) use self::interface::{Call, Event, Job, Proposal, Report, Request, Returned, Share};
use self::memory::Memory;
pub(super) use self::memory::Record;
use self::outside::Sweep;
use super::message::{Failure, Finding, Message};
use super::{InDoubt, Outcome, Site};
use crate::TransactionId;
use crate::ledger::Ledger;

/// A peer that leaves this many pings in a row unanswered is silent. Counting pings rather than time means
/// that a pause of our own makes nobody seem so.
const SILENT: u8 = 8;
/// What has lasted this many ticks is overdue, and is repeated.
const OVERDUE: u8 = 2;

type Cx<'a> = Context<'a, TwoPhase>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Timer {
    /// Runs while this node has dealings with any site.
    Tick,
    Deadline(TransactionId),
    /// The record of this life, with this delegate, is durable.
    Recorded(Option<Site>),
    /// The decision is durable.
    Logged(TransactionId),
    /// The heuristic outcome of this commit, or abort, at this outside participant is durable.
    Reported(TransactionId, bool, String),
    Flush,
    Sweep,
    Forget,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct TwoPhase {
    config: Config,
    memory: Memory,
    /// The transactions that this node coordinates, until their callers have been told the end.
    txns: BTreeMap<TransactionId, Txn>,
    /// The time of the latest that was begun.
    begun: u64,
    /// The latest time that a store has shown.
    clock: u64,
    /// What is durable of this life's record: `None` for the life itself, and its delegates.
    recorded: BTreeSet<Option<Site>>,
    /// Commits in one phase that were ordered in this life and never answered.
    unanswered: BTreeMap<Site, Ledger>,
    deliveries: BTreeMap<TransactionId, Delivery>,
    inquests: BTreeMap<TransactionId, Inquest>,
    /// Our users' questions, with their age in ticks.
    questions: BTreeMap<TransactionId, u8>,
    sweeps: BTreeMap<String, Sweep>,
    /// What the shared log is being asked to abort.
    settling: BTreeSet<TransactionId>,
    /// Our transactions whose decisions it forgot before we had heard them.
    forgotten: BTreeSet<TransactionId>,
    /// Why its last call failed. Until one succeeds, no commit that needs it begins to take votes.
    log_failure: Option<Failure>,
    cohort: Cohort,
    /// Unanswered pings, for each peer that we have dealings with.
    misses: BTreeMap<NodeId, u8>,
    met: BTreeSet<NodeId>,
    /// Nodes that have left for good. Once one is silent, it is owed no more commits.
    removed: BTreeSet<NodeId>,
    /// How many more ticks will greet the peers that haven't been met.
    greetings: u8,
    ticking: bool,
    leaving: bool,
}

impl TwoPhase {
    /// `prepared` is what this node's store has in doubt, each with the other stores that take part.
    pub(super) fn new(
        config: Config,
        prepared: impl IntoIterator<Item = (TransactionId, Vec<NodeId>)>,
    ) -> Self {
        Self {
            greetings: if config.peers.is_empty() { 0 } else { SILENT },
            sweeps: config.outside.keys().map(|name| (name.clone(), Sweep::default())).collect(),
            config,
            memory: Memory::default(),
            txns: BTreeMap::new(),
            begun: 0,
            clock: 0,
            recorded: BTreeSet::new(),
            unanswered: BTreeMap::new(),
            deliveries: BTreeMap::new(),
            inquests: BTreeMap::new(),
            questions: BTreeMap::new(),
            settling: BTreeSet::new(),
            forgotten: BTreeSet::new(),
            log_failure: None,
            cohort: Cohort::new(prepared),
            misses: BTreeMap::new(),
            met: BTreeSet::new(),
            removed: BTreeSet::new(),
            ticking: false,
            leaving: false,
        }
    }

    /// The Lamport time from which this life's ids should start.
    pub(super) fn time(&self) -> u64 {
        self.memory.committed.end()
    }

    pub(super) fn in_doubt(&self, me: NodeId) -> impl Iterator<Item = InDoubt> {
        let all = self.doubts(me).chain(self.strays(me)).chain(self.unconfirmed());
        all.map(|(id, site, why)| InDoubt { id, site, why })
    }

    /// Whether it has nothing unfinished.
    #[cfg(test)]
    pub(super) fn is_idle(&self) -> bool {
        self.txns.is_empty()
            && self.deliveries.is_empty()
            && self.memory.unfinished.is_empty()
            && self.cohort.branches.is_empty()
    }

    fn is_silent(&self, peer: NodeId) -> bool {
        self.misses.get(&peer).is_some_and(|&misses| misses >= SILENT)
    }

    fn keep_ticking(&mut self, cx: &mut Cx<'_>) {
        if !std::mem::replace(&mut self.ticking, true) {
            cx.set_timer(Timer::Tick, self.config.patience / SILENT.into());
        }
    }

    /// Pings those whom we wait for. What is overdue is repeated only when they answer, so nothing piles
    /// up on the link to a node that is gone.
    fn tick(&mut self, cx: &mut Cx<'_>) {
        self.ticking = false;
        let mut peers = BTreeSet::new();
        self.tick_txns(&mut peers, cx);
        self.tick_deliveries(&mut peers, cx);
        self.tick_cohort(&mut peers, cx);
        self.tick_inquests(cx);
        self.misses.retain(|peer, _| peers.contains(peer));
        for &peer in &peers {
            let misses = self.misses.entry(peer).or_default();
            *misses = SILENT.min(*misses + 1);
            cx.signal(peer, Message::Ping);
        }
        if self.greetings > 0 {
            self.greetings -= 1;
            let strangers = self.config.peers.iter().filter(|peer| !self.met.contains(peer));
            strangers.for_each(|peer| cx.signal(*peer, Message::Ping));
        }
        let busy = self.txns.len() + self.deliveries.len() + self.inquests.len() + self.questions.len();
        if busy > 0 || self.greetings > 0 || !peers.is_empty() {
            self.keep_ticking(cx);
        }
        self.leave_if_done(cx);
    }

    fn hear(&mut self, peer: NodeId, cx: &mut Cx<'_>) {
        self.misses.remove(&peer);
        self.deliver_again(peer, cx);
        self.inquire(peer, cx);
    }

    fn leave_if_done(&mut self, cx: &mut Cx<'_>) {
        if self.leaving && !self.txns.values().any(Txn::is_ending) && !self.is_delivering() {
            cx.emit_now(Event::Left);
        }
    }

    /// Asks the shared log to end a transaction whose coordinator can't be counted on.
    fn settle(&mut self, id: TransactionId, cx: &mut Cx<'_>) {
        if self.config.shared && self.settling.insert(id) {
            cx.emit_now(Event::Log(Proposal::Abort(id)));
        }
    }

    fn on_stands(&mut self, id: TransactionId, outcome: Outcome, cx: &mut Cx<'_>) {
        self.settling.remove(&id);
        if outcome != Outcome::Unknown {
            let commit = outcome == Outcome::Committed;
            self.decided(id, commit, cx);
            self.learn(id, commit, None, cx);
            self.resolve_strays(id, commit, cx);
        }
    }
}

impl Protocol for TwoPhase {
    type Message = Message;
    type Request = Request;
    type Event = Event;
    type Record = Record;
    type Timer = Timer;

    fn recover(&mut self, record: Record) {
        self.memory.apply(record);
    }

    fn start(&mut self, cx: &mut Cx<'_>) {
        self.force_again(cx);
        for (id, decision) in self.memory.unfinished.clone() {
            self.deliver(id, decision, false, cx);
        }
        self.tick(cx);
        self.sweep(cx);
        cx.set_timer(Timer::Forget, self.config.retention);
    }

    fn on_request(&mut self, request: Request, cx: &mut Cx<'_>) {
        if matches!(request, Request::Enrolled | Request::Stands(..) | Request::Forgotten(_)) {
            self.log_failure = None;
        }
        match request {
            Request::Begin(attempt) => self.begin(attempt, cx),
            Request::Call { id, node, steps, timeout } => self.call(id, node, steps, timeout, cx),
            Request::Commit { id, shares, timeout } => self.commit(id, shares, timeout, cx),
            Request::Abort(id) => self.give_up(id, cx),
            Request::Ask(id) => self.ask(id, cx),
            Request::Adopt(id, decision) => self.deliver(id, decision, true, cx),
            Request::Removed(nodes) => self.removed.extend(nodes),
            Request::Force(id, commit) => self.force(id, commit, cx),
            Request::Repaired(id) => self.forget_heuristic(id, cx),
            Request::Leave => {
                self.leaving = true;
                self.abort_open(|_| Some(Failure::Closed), cx);
            }
            Request::Store(report) => self.on_report(report, cx),
            Request::Outside(name, returned) => self.on_returned(name, returned, cx),
            Request::Enrolled => self.on_recorded(None, cx),
            Request::Forgotten(id) => self.lose_decision(id, cx),
            Request::Stands(id, outcome) => self.on_stands(id, outcome, cx),
            Request::LogFailed(id, cause) => self.on_log_failure(id, &cause, cx),
        }
        self.leave_if_done(cx);
    }

    fn on_message(&mut self, from: NodeId, message: Message, cx: &mut Cx<'_>) {
        match message {
            Message::Work(work) => self.on_work(from, work, cx),
            Message::Reply { id, call, time, reply } => {
                if time < crate::engine::END_OF_TIME {
                    self.clock = self.clock.max(time);
                }
                self.on_reply(from.into(), id, Some(call), reply, cx);
            }
            Message::Commit(id) => self.learn(id, true, Some(from), cx),
            Message::Abort(id) => self.learn(id, false, None, cx),
            Message::Ack(id) => self.on_ack(&from.into(), id, cx),
            Message::Inquire(id) => {
                self.answer_as_coordinator(from, id, cx);
                self.answer_as_participant(from, id, cx);
            }
            Message::NoRecord(id) => {
                self.on_no_record(from, id);
                self.on_stray_without_record(from, id);
            }
            Message::Ask(id) => self.on_ask(from, id, cx),
            Message::Tell(id, finding) => self.found(id, finding, cx),
            Message::Recall(id) if from == id.origin.id => cx.emit_now(Event::Store(Job::Recall(id))),
            Message::Recall(_) => {}
            Message::Recalled(id, outcome) => self.on_recalled(from.into(), id, outcome, cx),
            Message::Ping => cx.signal(from, Message::Pong),
            Message::Pong => self.hear(from, cx),
            Message::Deciding(id) => self.on_deciding(id),
            Message::Stalled(id) if self.cohort.branches.contains_key(&id) => self.settle(id, cx),
            Message::Stalled(_) => {}
        }
        self.leave_if_done(cx);
    }

    fn on_timer(&mut self, timer: Timer, cx: &mut Cx<'_>) {
        match timer {
            Timer::Tick => self.tick(cx),
            Timer::Deadline(id) => self.on_deadline(id, cx),
            Timer::Recorded(None) if self.config.shared => cx.emit_now(Event::Log(Proposal::Enrol(cx.me()))),
            Timer::Recorded(delegate) => self.on_recorded(delegate, cx),
            Timer::Logged(id) => self.decided(id, true, cx),
            Timer::Reported(id, commit, name) => self.on_decided(name, id, commit, true, cx),
            Timer::Flush => self.flush(cx),
            Timer::Sweep => self.sweep(cx),
            Timer::Forget => {
                self.memory.committed.age();
                self.unanswered.values_mut().for_each(Ledger::age);
                self.cohort.forget();
                cx.emit_now(Event::Store(Job::Forget));
                cx.set_timer(Timer::Forget, self.config.retention);
            }
        }
    }

    fn on_peer(&mut self, peer: NodeId, event: PeerEvent, cx: &mut Cx<'_>) {
        if let PeerEvent::Met(incarnation) = event {
            self.remember_peer(Member { id: peer, incarnation }, cx);
        }
        let first = matches!(event, PeerEvent::Met(_)) && self.met.insert(peer);
        if !first {
            let reason = if event == PeerEvent::Gap { "messages were lost" } else { "it has restarted" };
            self.lose(peer, reason, &Failure::interrupted(peer, reason), cx);
            self.abandon(peer, cx);
            self.ask_again(peer, cx);
        }
        self.hear(peer, cx);
    }
}

const UNKNOWN: Finding = Finding::Is(Outcome::Unknown);
