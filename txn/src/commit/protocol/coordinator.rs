//! Coordinating a transaction: its calls, and every way in which it ends early.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use entente_core::NodeId;

use super::memory::{Life, Record};
use super::{Call, Cx, Event, SILENT, Timer, TwoPhase};
use crate::commit::Site;
use crate::commit::message::{Failure, Message, Reply, Step, Then, Work};
use crate::{Attempt, TransactionId};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Txn {
    pub(super) attempt: Attempt,
    pub(super) stage: Stage,
    pub(super) parts: BTreeMap<Site, Part>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Stage {
    /// The caller reads and writes, and may be waiting for this node.
    Working(Option<NodeId>),
    /// It has aborted, which the caller has yet to hear.
    Failed(Failure),
    /// The commit waits for the record of this life.
    Queued,
    Voting,
    /// The only site is deciding. Past the deadline it has been asked to call that off, this many ticks ago.
    Alone(Option<u8>),
    /// The decision is on its way into the log. The caller may have been told that it is unknown.
    Logging {
        told: bool,
    },
    /// It has ended like this. The caller is told once the outside participants have been tried, so that it
    /// then finds its writes there, or its connections free; or else after some ticks.
    Telling(Reply, u8),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Part {
    pub(super) calls: u32,
    pub(super) state: State,
    pub(super) writes: bool,
    /// To go with the request for its vote.
    pub(super) steps: Vec<Step>,
    /// An outside participant's own id for the work that it has prepared.
    pub(super) local_id: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum State {
    #[default]
    Idle,
    /// It owes an answer to its last call.
    Busy,
    Prepared,
    /// It needs to hear no more.
    Over,
}

impl Txn {
    pub(super) fn is_ending(&self) -> bool {
        matches!(self.stage, Stage::Alone(_) | Stage::Logging { .. } | Stage::Telling(..))
    }

    /// Sends a store its next call.
    pub(super) fn send(
        &mut self,
        node: NodeId,
        steps: Vec<Step>,
        then: Then,
        config: &super::Config,
        cx: &mut Cx<'_>,
    ) {
        let part = self.parts.entry(node.into()).or_default();
        let work =
            Work { attempt: self.attempt, call: part.calls, concurrency: config.concurrency, steps, then };
        (part.calls, part.state) = (part.calls.saturating_add(1), State::Busy);
        cx.send_now(node, Message::Work(work));
    }

    /// The nodes whose part it can't do without, and has no vote from.
    fn needs(&self) -> impl Iterator<Item = NodeId> {
        let open = !matches!(self.stage, Stage::Failed(_) | Stage::Logging { .. } | Stage::Telling(..));
        let parts = self
            .parts
            .iter()
            .filter(move |(_, part)| open && matches!(part.state, State::Idle | State::Busy));
        parts.filter_map(|(site, _)| site.node())
    }
}

impl TwoPhase {
    /// The nodes at which one of this node's transactions may be waiting.
    pub(in crate::commit) fn whereabouts(&self, id: TransactionId) -> Vec<NodeId> {
        let parts = self.txns.get(&id).into_iter().flat_map(|txn| &txn.parts);
        parts.filter(|(_, part)| part.state == State::Busy).filter_map(|(site, _)| site.node()).collect()
    }

    pub(super) fn begin(&mut self, attempt: Attempt, cx: &mut Cx<'_>) {
        let incarnation = cx.me().incarnation;
        if self.memory.life(incarnation).is_none() {
            let life = Life { incarnation, shared: self.config.shared, delegates: BTreeSet::new() };
            self.memory.write(Record::Life(life), true, cx);
            cx.when_durable(Timer::Recorded(None));
        }
        self.begun = self.begun.max(attempt.id.time);
        let stage = if self.leaving { Stage::Failed(Failure::Closed) } else { Stage::Working(None) };
        self.txns.insert(attempt.id, Txn { attempt, stage, parts: BTreeMap::new() });
        self.keep_ticking(cx);
    }

    pub(super) fn call(
        &mut self,
        id: TransactionId,
        node: NodeId,
        steps: Vec<Step>,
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
            Stage::Failed(failure) => cx.emit_now(Event::Told(id, failure.clone().into(), self.clock)),
            _ => {}
        }
    }

    /// `call` is `None` for an outside participant, which has one call at a time.
    pub(super) fn on_reply(
        &mut self,
        site: Site,
        id: TransactionId,
        call: Option<u32>,
        reply: Reply,
        cx: &mut Cx<'_>,
    ) {
        let part = self.txns.get_mut(&id).and_then(|txn| Some((txn.parts.get_mut(&site)?, &mut txn.stage)));
        let Some((part, stage)) = part.filter(|(part, _)| matches!(part.state, State::Idle | State::Busy))
        else {
            return self.on_late_reply(&site, id, &reply, cx);
        };
        let awaited = part.state == State::Busy && call.is_none_or(|call| call == part.calls - 1);
        match (reply, &*stage) {
            (reply, Stage::Telling(..)) => self.on_late_reply(&site, id, &reply, cx),
            (Reply::Failed(failure), _) => {
                // An outside participant may have prepared after all, so it is told to abort.
                part.state = if call.is_some() { State::Over } else { State::Idle };
                self.abort(id, failure, cx);
            }
            _ if !awaited => {}
            (reply, Stage::Working(at)) => {
                part.state = State::Idle;
                if *at == site.node() {
                    *stage = Stage::Working(None);
                    cx.cancel_timer(Timer::Deadline(id));
                    cx.emit_now(Event::Told(id, reply, self.clock));
                }
            }
            (reply @ (Reply::Prepared | Reply::ReadOnly), Stage::Voting) => {
                part.state = if reply == Reply::Prepared { State::Prepared } else { State::Over };
                self.count_votes(id, cx);
            }
            (Reply::Unknown(cause), Stage::Voting) => {
                part.state = State::Idle;
                self.abort(id, Failure::at(site, &cause), cx);
            }
            (Reply::Committed, Stage::Alone(_)) => self.commit_unlogged(id, cx),
            (Reply::Unknown(cause), Stage::Alone(_)) => self.lose_alone(id, cause, cx),
            _ => {}
        }
    }

    fn on_late_reply(&mut self, site: &Site, id: TransactionId, reply: &Reply, cx: &mut Cx<'_>) {
        match (site, reply) {
            (_, Reply::Committed) if self.unanswered.get(site).is_some_and(|ids| ids.has(id)) => {
                self.memory.write(Record::End(id), false, cx);
            }
            // A store gets its abort behind the prepare. An outside participant's has waited for this.
            (Site::Outside(name), _) => cx.emit_now(Event::Outside(name.clone(), Call::Decide(id, false))),
            (Site::Store(_), _) => {}
        }
    }

    /// Aborts a transaction that can't have committed. Nothing is logged, and nobody acknowledges it.
    pub(super) fn abort(&mut self, id: TransactionId, failure: Failure, cx: &mut Cx<'_>) {
        let Some(txn) = self.txns.get_mut(&id) else { return };
        for (site, part) in txn.parts.iter_mut().filter(|(_, part)| part.state != State::Over) {
            match site {
                Site::Store(node) if part.calls > 0 => cx.send_now(*node, Message::Abort(id)),
                Site::Outside(name) if part.state != State::Busy => {
                    cx.emit_now(Event::Outside(name.clone(), Call::Decide(id, false)));
                }
                _ => {}
            }
        }
        if let Stage::Working(waiting) = txn.stage {
            cx.cancel_timer(Timer::Deadline(id));
            if waiting.is_some() {
                cx.emit_now(Event::Told(id, failure.clone().into(), self.clock));
            }
            (txn.stage, txn.parts) = (Stage::Failed(failure), BTreeMap::new());
        } else {
            self.tell(id, failure.into(), cx);
        }
    }

    pub(super) fn give_up(&mut self, id: TransactionId, cx: &mut Cx<'_>) {
        if let Some(Txn { stage: Stage::Working(waiting), .. }) = self.txns.get_mut(&id) {
            *waiting = None;
            self.abort(id, Failure::Closed, cx);
        }
        if let Some(Txn { stage: Stage::Failed(_), .. }) = self.txns.get(&id) {
            self.txns.remove(&id);
        }
    }

    /// Aborts each transaction that still may be, and for which `why` has a reason.
    pub(super) fn abort_open(&mut self, why: impl Fn(&Txn) -> Option<Failure>, cx: &mut Cx<'_>) {
        let open =
            self.txns.iter().filter(|(_, txn)| !txn.is_ending() && !matches!(txn.stage, Stage::Failed(_)));
        for (id, failure) in open.filter_map(|(id, txn)| Some((*id, why(txn)?))).collect::<Vec<_>>() {
            self.abort(id, failure, cx);
        }
    }

    /// Ends what waits for a node that won't answer.
    pub(super) fn lose(&mut self, peer: NodeId, reason: &str, failure: &Failure, cx: &mut Cx<'_>) {
        let needs = |txn: &Txn| txn.needs().any(|node| node == peer);
        self.abort_open(|txn| needs(txn).then(|| failure.clone()), cx);
        for id in self.txns.iter().filter(|(_, txn)| needs(txn)).map(|(id, _)| *id).collect::<Vec<_>>() {
            self.lose_alone(id, format!("node {peer} was deciding, and {reason}"), cx);
        }
    }

    pub(super) fn on_deadline(&mut self, id: TransactionId, cx: &mut Cx<'_>) {
        let Some(txn) = self.txns.get_mut(&id) else { return };
        match &mut txn.stage {
            Stage::Working(_) | Stage::Queued | Stage::Voting => self.abort(id, Failure::TimedOut, cx),
            Stage::Alone(overdue) => {
                *overdue = Some(0);
                txn.needs().for_each(|node| cx.send_now(node, Message::Recall(id)));
            }
            Stage::Logging { .. } => {
                self.stall(id, "the time ran out while the decision was being logged".into(), cx);
            }
            Stage::Telling(..) => self.tell_now(id, cx),
            Stage::Failed(_) => {}
        }
    }

    pub(super) fn tick_txns(&mut self, peers: &mut BTreeSet<NodeId>, cx: &mut Cx<'_>) {
        let needed: BTreeSet<_> = self.txns.values().flat_map(Txn::needs).collect();
        for peer in needed {
            if self.is_silent(peer) {
                let reason = "it doesn't answer";
                self.lose(peer, reason, &Failure::at(peer, reason), cx);
            } else {
                peers.insert(peer);
            }
        }
        let mut late = Vec::new();
        for (id, txn) in &mut self.txns {
            if let Stage::Alone(Some(ticks)) | Stage::Telling(_, ticks) = &mut txn.stage {
                *ticks += 1;
                late.extend((*ticks >= SILENT).then_some((*id, matches!(txn.stage, Stage::Alone(_)))));
            }
        }
        for (id, alone) in late {
            match alone {
                true => self.lose_alone(id, "the time ran out while its only site was deciding".into(), cx),
                false => self.tell_now(id, cx),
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
