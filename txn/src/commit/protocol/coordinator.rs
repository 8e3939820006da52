//! The coordinator's side before the vote: a transaction's reads and writes, and every way in which it
//! aborts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use entente_core::NodeId;

use super::config::Config;
use super::interface::{Call, Event};
use super::log::{IncarnationRecord, Record};
use super::state::{Coordinated, Cx, SILENT, SiteState, Stage, Timer, TwoPhase};
use crate::commit::Site;
use crate::commit::message::{Failure, Message, Operation, Reply, Then, Work};
use crate::id::END_OF_TIME;
use crate::{Attempt, Conflict, TransactionId};

/// The most transactions that a node coordinates at once. A commit counts until the shared log has answered it,
/// so this also bounds the calls that wait for that log.
const MAX_TRANSACTIONS: usize = 1 << 16;

/// What an unfinished transaction is doing for its caller.
pub(in crate::commit) enum Activity {
    Idle,
    /// It waits for a store to answer a read or a write.
    Calling,
    Committing,
}

impl Coordinated {
    pub(super) fn is_ending(&self) -> bool {
        matches!(self.stage, Stage::OnePhase(_) | Stage::Logging { .. } | Stage::Finishing(..))
    }

    /// Sends a store its next call.
    pub(super) fn send(
        &mut self,
        node: NodeId,
        steps: Vec<Operation>,
        then: Then,
        config: &Config,
        cx: &mut Cx<'_>,
    ) {
        let Self { attempt, holds_up_caller, .. } = *self;
        let part = self.parts.entry(node.into()).or_default();
        let call = part.calls;
        (part.calls, part.state) = (call.saturating_add(1), SiteState::Busy);
        let has_other_sites = self.parts.len() > 1;
        let work = Work {
            attempt,
            call,
            concurrency: config.concurrency,
            has_other_sites,
            holds_up_caller,
            steps,
            then,
        };
        cx.send_now(node, Message::Work(work));
    }

    /// The nodes that it can't commit without, and that have yet to vote.
    fn needs(&self) -> impl Iterator<Item = NodeId> {
        let open = !matches!(self.stage, Stage::Failed(_) | Stage::Logging { .. } | Stage::Finishing(..));
        let parts = self
            .parts
            .iter()
            .filter(move |(_, part)| open && matches!(part.state, SiteState::Idle | SiteState::Busy));
        parts.filter_map(|(site, _)| site.node())
    }
}

impl TwoPhase {
    /// The nodes at which one of this node's transactions may be waiting.
    pub(in crate::commit) fn whereabouts(&self, id: TransactionId) -> Vec<NodeId> {
        let parts = self.txns.get(&id).into_iter().flat_map(|txn| &txn.parts);
        parts.filter(|(_, part)| part.state == SiteState::Busy).filter_map(|(site, _)| site.node()).collect()
    }

    /// What one of this node's transactions is doing, unless it has aborted or its sites have all voted.
    pub(in crate::commit) fn activity(&self, id: TransactionId) -> Option<(Attempt, Activity)> {
        let txn = self.txns.get(&id)?;
        let activity = match txn.stage {
            Stage::Working(None) => Activity::Idle,
            Stage::Working(Some(_)) => Activity::Calling,
            Stage::Queued | Stage::Voting | Stage::OnePhase(_) => Activity::Committing,
            Stage::Failed(_) | Stage::Logging { .. } | Stage::Finishing(..) => return None,
        };
        Some((txn.attempt, activity))
    }

    /// Aborts a transaction whose caller waits for a read or a write.
    pub(in crate::commit) fn abort_call(&mut self, id: TransactionId, failure: Failure, cx: &mut Cx<'_>) {
        if let Some((_, Activity::Calling)) = self.activity(id) {
            self.abort(id, failure, cx);
        }
    }

    pub(super) fn begin(&mut self, attempt: Attempt, holds_up_caller: bool, cx: &mut Cx<'_>) {
        let incarnation = cx.me().incarnation;
        if self.log.incarnation(incarnation).is_none() {
            let incarnation =
                IncarnationRecord { incarnation, shared: false, one_phase_sites: BTreeSet::new() };
            self.log.write(Record::Incarnation(incarnation), true, cx);
            cx.when_durable(Timer::Recorded(None));
            if cx.id().is_client() {
                cx.set_timer(Timer::Forget, self.config.retention);
            }
        }
        self.begun = self.begun.max(attempt.id.time);
        let stage = if self.leaving {
            Stage::Failed(Failure::Closed)
        } else if self.txns.len() >= MAX_TRANSACTIONS {
            let why = format!("it coordinates {MAX_TRANSACTIONS} transactions, which is the limit");
            Stage::Failed(Failure::at(cx.id(), &why))
        } else {
            Stage::Working(None)
        };
        self.txns.insert(attempt.id, Coordinated { attempt, holds_up_caller, stage, parts: BTreeMap::new() });
        self.keep_ticking(cx);
    }

    pub(super) fn call(
        &mut self,
        id: TransactionId,
        node: NodeId,
        steps: Vec<Operation>,
        timeout: Option<Duration>,
        cx: &mut Cx<'_>,
    ) {
        let Some(txn) = self.txns.get_mut(&id) else { return };
        match &txn.stage {
            Stage::Working(_) => {
                txn.stage = Stage::Working(Some(node));
                txn.send(node, steps, Then::Reply, &self.config, cx);
                set_deadline(id, timeout, cx);
            }
            Stage::Failed(failure) => cx.emit_now(Event::Answer(id, failure.clone().into(), self.clock)),
            _ => {}
        }
    }

    /// Handles a site's answer. `call` is the number of the call that it answers, or `None` for an outside
    /// participant, which has only one call at a time.
    pub(super) fn on_reply(
        &mut self,
        site: Site,
        id: TransactionId,
        call: Option<u32>,
        reply: Reply,
        cx: &mut Cx<'_>,
    ) {
        let part = self.txns.get_mut(&id).and_then(|txn| Some((txn.parts.get_mut(&site)?, &mut txn.stage)));
        let Some((part, stage)) =
            part.filter(|(part, _)| matches!(part.state, SiteState::Idle | SiteState::Busy))
        else {
            return self.on_late_reply(&site, id, &reply, cx);
        };
        let awaited = part.state == SiteState::Busy && call.is_none_or(|call| call == part.calls - 1);
        match (reply, &*stage) {
            (reply, Stage::Finishing(..)) => self.on_late_reply(&site, id, &reply, cx),
            (Reply::Failed(failure), _) => {
                // An outside participant may have prepared after all, so it is told to abort.
                part.state = if call.is_some() { SiteState::Over } else { SiteState::Idle };
                self.abort(id, failure, cx);
            }
            _ if !awaited => {}
            (reply, Stage::Working(at)) => {
                part.state = SiteState::Idle;
                if *at == site.node() {
                    *stage = Stage::Working(None);
                    cx.cancel_timer(Timer::Deadline(id));
                    cx.emit_now(Event::Answer(id, reply, self.clock));
                }
            }
            (reply @ (Reply::Prepared | Reply::ReadOnly), Stage::Voting) => {
                part.state = if reply == Reply::Prepared { SiteState::Prepared } else { SiteState::Over };
                self.count_votes(id, cx);
            }
            (Reply::Unknown(cause), Stage::Voting) => {
                part.state = SiteState::Idle;
                self.abort(id, Failure::at(site, &cause), cx);
            }
            (Reply::Committed, Stage::OnePhase(_)) => self.commit_unlogged(id, cx),
            (Reply::Unknown(cause), Stage::OnePhase(_)) => self.end_one_phase_unknown(id, cause, cx),
            _ => {}
        }
    }

    fn on_late_reply(&mut self, site: &Site, id: TransactionId, reply: &Reply, cx: &mut Cx<'_>) {
        match (site, reply) {
            (_, Reply::Committed) if self.unanswered.get(site).is_some_and(|ids| ids.has(id)) => {
                self.log.write(Record::End(id), false, cx);
            }
            // A store was sent its abort at once, since its link keeps that behind the prepare. Calls to an
            // outside participant have no order, so its abort was held back until this answer.
            (Site::Outside(name), _) => cx.emit_now(Event::Outside(name.clone(), Call::Decide(id, false))),
            (Site::Store(_), _) => {}
        }
    }

    /// Aborts a transaction that can't have committed. Nothing is logged, and nobody acknowledges it.
    pub(super) fn abort(&mut self, id: TransactionId, failure: Failure, cx: &mut Cx<'_>) {
        let Some(txn) = self.txns.get_mut(&id) else { return };
        if let Failure::Conflict(conflict) = &failure
            && let Conflict::TooOld { time: time @ ..END_OF_TIME } = **conflict
        {
            self.clock = self.clock.max(time);
        }
        for (site, part) in txn.parts.iter_mut().filter(|(_, part)| part.state != SiteState::Over) {
            match site {
                Site::Store(node) if part.calls > 0 => cx.send_now(*node, Message::Abort(id)),
                Site::Outside(name) if part.state != SiteState::Busy => {
                    cx.emit_now(Event::Outside(name.clone(), Call::Decide(id, false)));
                }
                _ => {}
            }
        }
        if let Stage::Working(waiting) = txn.stage {
            cx.cancel_timer(Timer::Deadline(id));
            if waiting.is_some() {
                cx.emit_now(Event::Answer(id, failure.clone().into(), self.clock));
            }
            (txn.stage, txn.parts) = (Stage::Failed(failure), BTreeMap::new());
        } else {
            self.finish_call(id, failure.into(), cx);
        }
    }

    pub(super) fn give_up(&mut self, id: TransactionId, cx: &mut Cx<'_>) {
        if let Some(Coordinated { stage: Stage::Working(waiting), .. }) = self.txns.get_mut(&id) {
            *waiting = None;
            self.abort(id, Failure::Closed, cx);
        }
        if let Some(Coordinated { stage: Stage::Failed(_), .. }) = self.txns.get(&id) {
            self.txns.remove(&id);
        }
    }

    /// Aborts each transaction for which `why` gives a failure, unless it is too late for that.
    pub(super) fn abort_open(&mut self, why: impl Fn(&Coordinated) -> Option<Failure>, cx: &mut Cx<'_>) {
        let open =
            self.txns.iter().filter(|(_, txn)| !txn.is_ending() && !matches!(txn.stage, Stage::Failed(_)));
        for (id, failure) in open.filter_map(|(id, txn)| Some((*id, why(txn)?))).collect::<Vec<_>>() {
            self.abort(id, failure, cx);
        }
    }

    /// Ends the transactions that wait for a node that is silent, has restarted or has lost messages.
    pub(super) fn on_unreachable(&mut self, peer: NodeId, reason: &str, failure: &Failure, cx: &mut Cx<'_>) {
        let needs = |txn: &Coordinated| txn.needs().any(|node| node == peer);
        self.abort_open(|txn| needs(txn).then(|| failure.clone()), cx);
        for id in self.txns.iter().filter(|(_, txn)| needs(txn)).map(|(id, _)| *id).collect::<Vec<_>>() {
            self.end_one_phase_unknown(id, format!("node {peer} was deciding, and {reason}"), cx);
        }
    }

    pub(super) fn on_deadline(&mut self, id: TransactionId, cx: &mut Cx<'_>) {
        let Some(txn) = self.txns.get_mut(&id) else { return };
        match &mut txn.stage {
            Stage::Working(_) | Stage::Queued | Stage::Voting => self.abort(id, Failure::TimedOut, cx),
            Stage::OnePhase(overdue) => {
                *overdue = Some(0);
                txn.needs().for_each(|node| cx.send_now(node, Message::Recall(id)));
            }
            Stage::Logging { .. } => {
                self.answer_unknown(id, "the time ran out while the decision was being logged".into(), cx);
            }
            Stage::Finishing(..) => self.answer_caller(id, cx),
            Stage::Failed(_) => {}
        }
    }

    pub(super) fn tick_txns(&mut self, peers: &mut BTreeSet<NodeId>, cx: &mut Cx<'_>) {
        let needed: BTreeSet<_> = self.txns.values().flat_map(Coordinated::needs).collect();
        for peer in needed {
            if self.is_silent(peer) {
                let reason = match self.has_met(peer, cx) {
                    true => "it doesn't answer",
                    false => "it doesn't answer, and never has; check that there is such a node",
                };
                self.on_unreachable(peer, reason, &Failure::at(peer, reason), cx);
            } else {
                peers.insert(peer);
            }
        }
        let mut late = Vec::new();
        for (id, txn) in &mut self.txns {
            if let Stage::OnePhase(Some(ticks)) | Stage::Finishing(_, ticks) = &mut txn.stage {
                *ticks += 1;
                late.extend((*ticks >= SILENT).then_some((*id, matches!(txn.stage, Stage::OnePhase(_)))));
            }
        }
        for (id, alone) in late {
            match alone {
                true => self.end_one_phase_unknown(
                    id,
                    "the time ran out while its only site was deciding".into(),
                    cx,
                ),
                false => self.answer_caller(id, cx),
            }
        }
    }
}

pub(super) fn set_deadline(id: TransactionId, timeout: Option<Duration>, cx: &mut Cx<'_>) {
    match timeout {
        Some(timeout) => cx.set_timer(Timer::Deadline(id), timeout),
        None => cx.cancel_timer(Timer::Deadline(id)),
    }
}
