//! Two-phase commit with presumed abort, as one node runs it: coordinator of its own transactions, and
//! participant in everyone's.
//!
//! It touches no store. It hands out [`Job`]s and [`Call`]s and is told what came of them, so it is a plain
//! value that a model checker can copy. Messages and events leave without waiting for the disk, since that
//! would tie each transaction to the syncs of all others. The few steps that must wait for a record set a
//! [`Timer`] that fires once it is durable.
//!
//! `state.rs` has the data. `coordinator.rs`, `voting.rs` and `delivery.rs` follow a transaction at its
//! coordinator, and `participant.rs` at a store. `outcomes.rs`, `outside.rs` and `operator.rs` handle what is
//! left in doubt. `clients.rs` has what differs for a coordinator that is a client.

mod clients;
mod config;
mod coordinator;
mod decision;
mod delivery;
mod interface;
mod log;
mod operator;
mod outcomes;
mod outside;
mod participant;
mod state;
mod voting;

use std::collections::BTreeSet;

use entente_core::{Member, NodeId, PeerEvent, Protocol};

pub(super) use self::config::{Config, SharedLog};
pub(super) use self::coordinator::Activity;
pub(super) use self::decision::Decision;
pub(super) use self::interface::{Call, Event, Job, Proposal, Report, Request, Returned, SiteWork};
pub(super) use self::log::Record;
use self::state::{Coordinated, Cx, SILENT};
pub(super) use self::state::{Timer, TwoPhase};
use super::message::{Failure, Message};
use super::outcome::{InDoubt, Outcome};
use crate::TransactionId;
use crate::recent_ids::RecentIds;

impl TwoPhase {
    pub(super) fn in_doubt(&self, me: NodeId) -> impl Iterator<Item = InDoubt> {
        let all = self.doubts(me).chain(self.orphans(me)).chain(self.unconfirmed());
        all.map(|(id, site, why)| InDoubt { id, site, why })
    }

    /// Whether it has nothing unfinished.
    #[cfg(test)]
    pub(super) fn is_idle(&self) -> bool {
        self.txns.is_empty()
            && self.deliveries.is_empty()
            && self.log.unfinished.is_empty()
            && self.local.branches.is_empty()
    }

    fn is_silent(&self, peer: NodeId) -> bool {
        self.misses.get(&peer).is_some_and(|&misses| misses >= SILENT)
    }

    /// Whether this node has been in touch with `node` since it started.
    fn has_met(&self, node: NodeId, cx: &Cx<'_>) -> bool {
        node == cx.id() || self.met.contains(&node)
    }

    fn keep_ticking(&mut self, cx: &mut Cx<'_>) {
        if !std::mem::replace(&mut self.ticking, true) {
            cx.set_timer(Timer::Tick, self.config.timeout / SILENT.into());
        }
    }

    /// Ages everything that waits, and pings the peers that it waits for. Overdue messages are repeated only
    /// when a peer answers, so nothing piles up on the link to a node that is gone.
    fn tick(&mut self, cx: &mut Cx<'_>) {
        self.ticking = false;
        let mut peers = BTreeSet::new();
        self.tick_txns(&mut peers, cx);
        self.tick_deliveries(&mut peers, cx);
        self.tick_branches(&mut peers, cx);
        self.tick_lookups(cx);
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
        let busy = self.txns.len() + self.deliveries.len() + self.lookups.len() + self.questions.len();
        if busy > 0 || self.greetings > 0 || !peers.is_empty() {
            self.keep_ticking(cx);
        }
        self.leave_if_done(cx);
    }

    /// A peer has answered, so what is overdue with it is repeated.
    fn on_reachable(&mut self, peer: NodeId, cx: &mut Cx<'_>) {
        self.misses.remove(&peer);
        self.deliver_again(peer, cx);
        self.inquire(peer, cx);
    }

    fn leave_if_done(&mut self, cx: &mut Cx<'_>) {
        if self.leaving && !self.txns.values().any(Coordinated::is_ending) && !self.is_delivering() {
            cx.emit_now(Event::Left);
        }
    }

    /// Proposes an abort to the shared log, for a transaction whose coordinator can't finish it. The answer
    /// is whichever decision came first.
    fn ask_log_to_abort(&mut self, id: TransactionId, is_ours: bool, cx: &mut Cx<'_>) {
        if self.config.log.is_some() && self.aborts_proposed.insert(id) {
            cx.emit_now(Event::Log(Proposal::Abort(id, is_ours)));
        }
    }

    fn on_log_decided(&mut self, id: TransactionId, outcome: Outcome, cx: &mut Cx<'_>) {
        self.aborts_proposed.remove(&id);
        if outcome != Outcome::Unknown {
            let commit = outcome == Outcome::Committed;
            self.decided(id, commit, cx);
            self.learn(id, commit, None, cx);
            self.resolve_orphans(id, commit, cx);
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
        self.log.apply(record);
    }

    fn start(&mut self, cx: &mut Cx<'_>) {
        self.force_again(cx);
        for (id, decision) in self.log.unfinished.clone() {
            self.deliver(id, decision, false, cx);
        }
        self.tick(cx);
        self.scan(cx);
        // A client sets no timer until it begins a transaction.
        if !cx.id().is_client() {
            cx.set_timer(Timer::Forget, self.config.retention);
        }
    }

    fn on_request(&mut self, request: Request, cx: &mut Cx<'_>) {
        if matches!(
            request,
            Request::Enrolled
                | Request::LogDecided(..)
                | Request::LogForgot(_)
                | Request::LogRefused(..)
                | Request::NoLog(_)
        ) {
            self.log_failure = None;
        }
        match request {
            Request::Begin(attempt, holds_up_caller) => self.begin(attempt, holds_up_caller, cx),
            Request::Call { id, node, steps, timeout } => self.call(id, node, steps, timeout, cx),
            Request::Commit { id, sites, timeout } => self.commit(id, sites, timeout, cx),
            Request::Abort(id) => self.give_up(id, cx),
            Request::Ask(id) => self.ask(id, cx),
            Request::Adopt(id, decision) => self.deliver(id, decision, true, cx),
            Request::Removed(nodes) => self.removed = nodes,
            Request::SetTimeout(timeout) => self.config.timeout = timeout,
            Request::Force(id, commit) => self.force(id, commit, cx),
            Request::Repaired(id) => self.forget_heuristic(id, cx),
            Request::Leave => {
                self.leaving = true;
                self.abort_open(|_| Some(Failure::Closed), cx);
            }
            Request::Store(report) => self.on_report(report, cx),
            Request::Outside(name, returned) => self.on_returned(name, returned, cx),
            Request::Enrolled => self.on_enrolled(cx),
            Request::LogForgot(id) => self.on_log_forgot(id, cx),
            Request::LogDecided(id, outcome) => self.on_log_decided(id, outcome, cx),
            Request::LogRefused(id, time) => self.on_log_refused(id, time, cx),
            Request::NoLog(why) => self.on_no_log(&why, cx),
            Request::LogFailed(id, cause) => self.on_log_failure(id, &cause, cx),
            Request::Chase(..) | Request::Probe(_) | Request::SetVictim(_) => {}
        }
        self.leave_if_done(cx);
    }

    fn on_message(&mut self, from: NodeId, message: Message, cx: &mut Cx<'_>) {
        match message {
            _ if from.is_client() && !clients::may_send(from, &message, cx.id()) => {}
            Message::Work(work) => self.on_work(from, work, cx),
            Message::Reply { id, call, time, reply } => {
                if time < crate::id::END_OF_TIME {
                    self.clock = self.clock.max(time);
                }
                self.on_reply(from.into(), id, Some(call), reply, cx);
            }
            Message::Commit(id) => self.learn(id, true, Some(from), cx),
            Message::Abort(id) => {
                self.learn(id, false, None, cx);
                self.on_abort_of_orphan(from, id, cx);
            }
            Message::Ack(id) => self.on_ack(&from.into(), id, cx),
            Message::Inquire(id) => {
                self.answer_as_coordinator(from, id, cx);
                self.answer_as_participant(from, id, cx);
            }
            Message::NoRecord(id) => {
                self.on_no_record(from, id);
                self.on_orphan_without_record(from, id);
            }
            Message::Ask(id) => self.on_ask(from, id, cx),
            Message::Tell(id, finding) => self.found(id, finding, cx),
            Message::Recall(id) if from == id.origin.id => cx.emit_now(Event::Store(Job::Recall(id))),
            Message::Recall(_) => {}
            Message::Recalled(id, outcome) => self.on_recalled(from.into(), id, outcome, cx),
            Message::Ping => cx.signal(from, Message::Pong),
            Message::Pong => self.on_reachable(from, cx),
            Message::Deciding(id) => self.on_deciding(id),
            Message::Stalled(id) if self.local.branches.contains_key(&id) => {
                self.ask_log_to_abort(id, true, cx)
            }
            Message::Stalled(_) => {}
            Message::Scheduler(concurrency) => drop(self.schedulers.insert(from, concurrency)),
        }
        self.leave_if_done(cx);
    }

    fn on_timer(&mut self, timer: Timer, cx: &mut Cx<'_>) {
        match timer {
            Timer::Tick => self.tick(cx),
            Timer::Deadline(id) => self.on_deadline(id, cx),
            Timer::Recorded(None) if self.must_enrol(cx) && self.config.is_log_remote() => {}
            Timer::Recorded(None) if self.must_enrol(cx) => cx.emit_now(Event::Log(Proposal::Enrol(cx.me()))),
            Timer::Recorded(one_phase_site) => self.on_recorded(one_phase_site, cx),
            Timer::Logged(id) => self.decided(id, true, cx),
            Timer::Reported(id, commit, name) => self.on_decided(name, id, commit, true, cx),
            Timer::Flush => self.flush(cx),
            Timer::RecoveryScan => self.scan(cx),
            Timer::Forget => {
                self.log.committed.rotate();
                self.unanswered.values_mut().for_each(RecentIds::rotate);
                self.local.forget();
                cx.emit_now(Event::Store(Job::Forget));
                cx.set_timer(Timer::Forget, self.config.retention);
            }
        }
    }

    fn on_peer(&mut self, peer: NodeId, event: PeerEvent, cx: &mut Cx<'_>) {
        match event {
            PeerEvent::Met(_) | PeerEvent::Gap if peer.is_client() => {
                cx.send_now(peer, Message::Scheduler(self.config.concurrency));
            }
            PeerEvent::Met(incarnation) => self.remember_peer(Member { id: peer, incarnation }, cx),
            PeerEvent::Gap => {}
            _ => return self.on_client_gone(peer, cx),
        }
        let first = matches!(event, PeerEvent::Met(_)) && self.met.insert(peer);
        if first {
            self.start_queued(cx);
        } else {
            let reason = if event == PeerEvent::Gap { "messages were lost" } else { "it has restarted" };
            self.on_unreachable(peer, reason, &Failure::interrupted(peer, reason), cx);
            self.abort_branches_of(peer, cx);
            self.ask_again(peer, cx);
        }
        self.on_reachable(peer, cx);
    }
}
