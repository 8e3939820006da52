//! The first phase, and the decision.
//!
//! The sites that write are asked to vote at once, each with the writes that it hasn't seen. Those that only
//! read are asked when all the writers have voted. A reader releases its locks as it votes, and by then the
//! transaction holds every lock that it will ever need, so it follows two-phase locking as a whole.
//!
//! Among the readers, outside participants vote before stores. Such a participant may hold no locks, and only
//! check that what it read is still current, as the replicated store does. At that moment the stores must
//! still hold their locks.

use std::mem;
use std::time::Duration;

use entente_core::NodeId;

use super::coordinator::set_deadline;
use super::decision::Decision;
use super::interface::{Call, Event, Proposal, SiteWork};
use super::log::{IncarnationRecord, Record};
use super::state::{Coordinated, Cx, SiteProgress, SiteState, Stage, Timer, TwoPhase};
use crate::commit::Site;
use crate::commit::message::{Failure, Message, Reply, Then};
use crate::{Conflict, TransactionId};

fn no_disk(node: NodeId) -> String {
    format!("node {node} has no disk to log a decision on, so it can write at one site only")
}

impl TwoPhase {
    pub(super) fn commit(
        &mut self,
        id: TransactionId,
        sites: Vec<SiteWork>,
        timeout: Option<Duration>,
        cx: &mut Cx<'_>,
    ) {
        let Some(txn) = self.txns.get_mut(&id) else { return };
        let failure = match &txn.stage {
            Stage::Working(_) => None,
            Stage::Failed(failure) => Some(failure.clone()),
            _ => return,
        };
        for SiteWork { site, writes, steps } in sites {
            let part = txn.parts.entry(site).or_default();
            (part.writes, part.steps) = (writes, steps);
        }
        // A read that is still waiting is cancelled by the next call, and its answer is ignored.
        txn.parts.values_mut().for_each(|part| part.state = SiteState::Idle);
        txn.stage = Stage::Queued;
        set_deadline(id, timeout, cx);
        match failure {
            Some(failure) => self.abort(id, failure, cx),
            None => self.start_commit(id, cx),
        }
    }

    /// Whether this incarnation is to decide in the shared log, and isn't enrolled there yet.
    pub(super) fn must_enrol(&self, cx: &Cx<'_>) -> bool {
        self.config.shared && self.log.incarnation(cx.me().incarnation).is_some_and(|it| !it.shared)
    }

    /// Records that this incarnation decides in the shared log. No vote is asked for until that is durable. So
    /// if the node stops sooner, its own log can say that those transactions aborted, which the shared log can't
    /// say of an incarnation that it never enrolled.
    pub(super) fn on_enrolled(&mut self, cx: &mut Cx<'_>) {
        if let Some(record) = self.log.incarnation(cx.me().incarnation).cloned() {
            self.log.write(Record::Incarnation(IncarnationRecord { shared: true, ..record }), true, cx);
            cx.when_durable(Timer::Recorded(None));
        }
    }

    pub(super) fn on_recorded(&mut self, one_phase_site: Option<Site>, cx: &mut Cx<'_>) {
        self.recorded.insert(one_phase_site);
        self.start_queued(cx);
    }

    pub(super) fn on_log_failure(&mut self, id: Option<TransactionId>, cause: &str, cx: &mut Cx<'_>) {
        if !self.config.shared {
            return;
        }
        let cause = format!("the shared log of decisions is out of reach: {cause}");
        self.log_failure = Some(Failure::Unavailable(cause.clone()));
        self.start_queued(cx);
        if let Some(id) = id {
            self.answer_unknown(id, cause, cx);
        }
    }

    /// Aborts the commits that waited for this node to be enrolled, in a cluster that has no shared log.
    pub(super) fn on_no_log(&mut self, why: &str, cx: &mut Cx<'_>) {
        self.enrolling = false;
        let failure = Failure::Invalid(format!("{}; {why}", no_disk(cx.id())));
        let waiting = self
            .txns
            .iter()
            .filter(|(_, txn)| txn.stage == Stage::Queued && self.one_phase_site(txn).is_none());
        for id in waiting.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.abort(id, failure.clone(), cx);
        }
    }

    pub(super) fn on_log_refused(&mut self, id: TransactionId, time: u64, cx: &mut Cx<'_>) {
        if self.txns.get(&id).is_some_and(|txn| matches!(txn.stage, Stage::Logging { .. })) {
            self.abort(id, Failure::Conflict(Conflict::TooOld { time }.into()), cx);
        }
    }

    /// Tells the caller that the outcome is unknown, while the decision is still on its way into the log.
    pub(super) fn answer_unknown(&mut self, id: TransactionId, cause: String, cx: &mut Cx<'_>) {
        if let Some(Coordinated { stage: Stage::Logging { answered }, .. }) = self.txns.get_mut(&id)
            && !mem::replace(answered, true)
        {
            cx.emit_now(Event::Answer(id, Reply::Unknown(cause), self.clock));
        }
    }

    /// Whether a transaction's commit is still waiting to begin, so that no site has been asked anything.
    pub(in crate::commit) fn is_queued(&self, id: TransactionId) -> bool {
        self.txns.get(&id).is_some_and(|txn| txn.stage == Stage::Queued)
    }

    pub(super) fn start_queued(&mut self, cx: &mut Cx<'_>) {
        let queued = self.txns.iter().filter(|(_, txn)| txn.stage == Stage::Queued);
        queued.map(|(id, _)| *id).collect::<Vec<_>>().into_iter().for_each(|id| self.start_commit(id, cx));
    }

    /// The transaction's site, if it has only one, writes there, and that site can commit in one phase.
    fn one_phase_site(&self, txn: &Coordinated) -> Option<Site> {
        let (site, _) =
            txn.parts.first_key_value().filter(|(_, part)| txn.parts.len() == 1 && part.writes)?;
        let able = match site {
            Site::Store(_) => true,
            Site::Outside(name) => self.config.outside.get(name) == Some(&true),
        };
        able.then(|| site.clone())
    }

    fn start_commit(&mut self, id: TransactionId, cx: &mut Cx<'_>) {
        let Some(txn) = self.txns.get(&id) else { return };
        let (one_phase_site, writes) = (self.one_phase_site(txn), txn.parts.values().any(|part| part.writes));
        if writes && one_phase_site.is_none() && self.config.diskless && !self.config.shared {
            return self.abort(id, Failure::Invalid(no_disk(cx.id())), cx);
        }
        if let Some(failure) = self.log_failure.as_ref().filter(|_| writes && one_phase_site.is_none()) {
            return self.abort(id, failure.clone(), cx);
        }
        // Once an order to commit has been sent, silence leaves the outcome unknown. So it waits until the node
        // has been met, and if that never happens, the transaction has surely aborted.
        if let Some(node) =
            one_phase_site.as_ref().and_then(Site::node).filter(|node| !self.has_met(*node, cx))
        {
            return cx.signal(node, Message::Ping);
        }
        if writes && !self.recorded.contains(&one_phase_site) {
            let enrols_now = one_phase_site.is_none() && self.config.is_log_remote() && self.must_enrol(cx);
            if enrols_now && !mem::replace(&mut self.enrolling, true) {
                cx.emit_now(Event::Log(Proposal::Enrol(cx.me())));
            }
            if let (Some(site), Some(incarnation)) =
                (one_phase_site, self.log.incarnation(id.origin.incarnation))
                && !incarnation.one_phase_sites.contains(&site)
            {
                let mut incarnation = incarnation.clone();
                incarnation.one_phase_sites.insert(site.clone());
                self.log.write(Record::Incarnation(incarnation), true, cx);
                cx.when_durable(Timer::Recorded(Some(site)));
            }
            return;
        }
        let Some(txn) = self.txns.get_mut(&id) else { return };
        let Some(site) = one_phase_site else {
            txn.stage = Stage::Voting;
            return self.count_votes(id, cx);
        };
        txn.stage = Stage::OnePhase(None);
        let part = txn.parts.entry(site.clone()).or_default();
        let steps = mem::take(&mut part.steps);
        part.state = SiteState::Busy;
        match site {
            Site::Store(node) => txn.send(node, steps, Then::Commit, &self.config, cx),
            Site::Outside(name) => cx.emit_now(Event::Outside(name, Call::CommitAlone(id))),
        }
    }

    /// Asks the writers, then the readers, and decides once all have voted.
    pub(super) fn count_votes(&mut self, id: TransactionId, cx: &mut Cx<'_>) {
        let Some(txn) = self.txns.get_mut(&id) else { return };
        if txn.parts.values().any(|part| part.state == SiteState::Busy) {
            return;
        }
        let round = |site: &Site, part: &SiteProgress| {
            (part.state == SiteState::Idle).then_some(match site {
                _ if part.writes => 0,
                Site::Outside(_) => 1,
                Site::Store(_) => 2,
            })
        };
        let Some(next) = txn.parts.iter().filter_map(|(site, part)| round(site, part)).min() else {
            return self.decide(id, cx);
        };
        let due = txn.parts.iter_mut().filter(|(site, part)| round(site, part) == Some(next));
        let asked = due.map(|(site, part)| {
            part.state = SiteState::Busy;
            (site.clone(), part.writes, mem::take(&mut part.steps))
        });
        for (site, writes, steps) in asked.collect::<Vec<_>>() {
            match site {
                Site::Outside(name) => cx.emit_now(Event::Outside(name, Call::Prepare(id))),
                Site::Store(node) if writes => {
                    let stores = txn.parts.keys().filter_map(Site::node).collect();
                    txn.send(node, steps, Then::Prepare(stores), &self.config, cx);
                }
                Site::Store(node) => txn.send(node, steps, Then::Release, &self.config, cx),
            }
        }
    }

    fn decide(&mut self, id: TransactionId, cx: &mut Cx<'_>) {
        if let Some(failure) = self.txns.get(&id).and_then(|txn| self.mismatch(txn)) {
            return self.abort(id, failure, cx);
        }
        let Some(txn) = self.txns.get_mut(&id) else { return };
        let decision = txn.decision();
        if decision.sites.is_empty() {
            return self.commit_unlogged(id, cx);
        }
        txn.stage = Stage::Logging { answered: false };
        if self.config.shared {
            cx.emit_now(Event::Log(Proposal::Commit(id, decision)));
        } else {
            self.log.write(Record::commit(id, decision), true, cx);
            cx.when_durable(Timer::Logged(id));
        }
    }

    /// Acts on a decision that is durable. It is an abort only if another node got that into the shared log
    /// first.
    pub(super) fn decided(&mut self, id: TransactionId, commit: bool, cx: &mut Cx<'_>) {
        let Some(txn) = self.txns.get(&id) else { return };
        match txn.stage {
            Stage::Logging { .. } if commit => {
                self.deliver(id, txn.decision(), self.config.shared, cx);
                self.finish_call(id, Reply::Committed, cx);
            }
            Stage::Logging { .. } | Stage::Voting if !commit => {
                self.abort(id, Failure::at(cx.id(), "the other nodes took it for dead, and aborted"), cx);
            }
            _ => {}
        }
    }

    /// Commits a transaction that has no prepared site. No site depends on the record, so it isn't synced.
    pub(super) fn commit_unlogged(&mut self, id: TransactionId, cx: &mut Cx<'_>) {
        self.log.write(Record::End(id), false, cx);
        self.end(id, Reply::Committed, cx);
    }

    /// Ends a commit in one phase whose site hasn't answered, and so may or may not have committed.
    pub(super) fn end_one_phase_unknown(&mut self, id: TransactionId, cause: String, cx: &mut Cx<'_>) {
        if let Some((site, _)) = self.txns.get(&id).and_then(|txn| txn.parts.first_key_value()) {
            self.unanswered.entry(site.clone()).or_default().add(id);
            self.end(id, Reply::Unknown(cause), cx);
        }
    }

    pub(super) fn on_log_forgot(&mut self, id: TransactionId, cx: &mut Cx<'_>) {
        self.forgotten.insert(id);
        self.end(id, Reply::Unknown("the shared log has forgotten the decision".into()), cx);
    }

    /// Gives the caller `reply`, once each outside participant has been called with the decision.
    pub(super) fn finish_call(&mut self, id: TransactionId, reply: Reply, cx: &mut Cx<'_>) {
        let Some(txn) = self.txns.get_mut(&id) else { return };
        txn.parts.retain(|site, part| site.node().is_none() && part.state != SiteState::Over);
        if txn.parts.is_empty() || txn.stage == (Stage::Logging { answered: true }) {
            self.end(id, reply, cx);
        } else {
            txn.stage = Stage::Finishing(reply, 0);
        }
    }

    /// An outside participant has been given the decision, whether or not it took it.
    pub(super) fn on_decision_tried(&mut self, site: &Site, id: TransactionId, cx: &mut Cx<'_>) {
        if let Some(Coordinated { stage: Stage::Finishing(..), parts, .. }) = self.txns.get_mut(&id) {
            parts.remove(site);
            if parts.is_empty() {
                self.answer_caller(id, cx);
            }
        }
    }

    pub(super) fn answer_caller(&mut self, id: TransactionId, cx: &mut Cx<'_>) {
        if let Some(Coordinated { stage: Stage::Finishing(reply, _), .. }) = self.txns.get(&id) {
            let reply = self.heuristic_cause(id).map_or_else(|| reply.clone(), Reply::Unknown);
            self.end(id, reply, cx);
        }
    }

    fn end(&mut self, id: TransactionId, reply: Reply, cx: &mut Cx<'_>) {
        cx.cancel_timer(Timer::Deadline(id));
        if self.txns.remove(&id).is_some_and(|txn| txn.stage != Stage::Logging { answered: true }) {
            cx.emit_now(Event::Answer(id, reply, self.clock));
        }
    }
}

impl Coordinated {
    fn decision(&self) -> Decision {
        let mut decision = Decision::default();
        for (site, part) in self.parts.iter().filter(|(_, part)| part.state == SiteState::Prepared) {
            decision.sites.push(site.clone());
            if let (Site::Outside(name), Some(local_id)) = (site, &part.local_id) {
                decision.local_ids.insert(name.clone(), local_id.clone());
            }
        }
        decision
    }
}
