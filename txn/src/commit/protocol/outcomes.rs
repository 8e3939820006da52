//! Saying how a transaction ended: to a participant in doubt, and to a user.
//!
//! A participant that asks is prepared, so its transaction went through two phases and has not been
//! forgotten: no commit record means an abort. A user may ask about any id. That transaction may have been
//! forgotten. Or it may have committed in one phase, which only its site knows. So before the coordinator
//! answers "aborted", it asks every site that the transaction's incarnation ever let commit in one phase.

use std::collections::BTreeSet;

use entente_core::NodeId;

use super::interface::{Call, Event};
use super::log::IncarnationRecord;
use super::state::{Cx, Lookup, SILENT, Stage, TwoPhase, UNKNOWN};
use crate::TransactionId;
use crate::commit::message::{Failure, Finding, Message, Reply};
use crate::commit::{Outcome, Site};

/// The most questions that are being looked into at once. More are answered with "unknown".
const MAX_LOOKUPS: usize = 1 << 14;

/// What this node's log says of a transaction that has a prepared branch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum LogAnswer {
    Decided(bool),
    Running,
    /// The transaction is from an incarnation that this log doesn't cover.
    NoRecord,
}

impl TwoPhase {
    pub(super) fn incarnation_of(&self, id: TransactionId, me: NodeId) -> Option<&IncarnationRecord> {
        self.log.incarnation(id.origin.incarnation).filter(|_| id.origin.id == me)
    }

    pub(super) fn log_answer(&self, id: TransactionId, cx: &Cx<'_>) -> LogAnswer {
        match self.txns.get(&id).map(|txn| &txn.stage) {
            Some(Stage::Failed(_)) => LogAnswer::Decided(false),
            Some(Stage::Finishing(reply, _)) => LogAnswer::Decided(*reply == Reply::Committed),
            Some(_) => LogAnswer::Running,
            _ if self.deliveries.contains_key(&id) || self.log.has_committed(id) => LogAnswer::Decided(true),
            _ if self.forgotten.contains(&id) => LogAnswer::NoRecord,
            _ => match self.incarnation_of(id, cx.id()) {
                Some(incarnation) if !incarnation.shared || id.origin == cx.me() => LogAnswer::Decided(false),
                _ => LogAnswer::NoRecord,
            },
        }
    }

    pub(super) fn answer_as_coordinator(&mut self, to: NodeId, id: TransactionId, cx: &mut Cx<'_>) {
        match self.log_answer(id, cx) {
            _ if id.origin.id != cx.id() => {}
            LogAnswer::Decided(true) => cx.send_now(to, Message::Commit(id)),
            LogAnswer::Decided(false) => cx.send_now(to, Message::Abort(id)),
            LogAnswer::NoRecord => cx.send_now(to, Message::NoRecord(id)),
            LogAnswer::Running if !self.config.shared => {}
            LogAnswer::Running if self.txns[&id].stage == (Stage::Logging { answered: true }) => {
                cx.send_now(to, Message::Stalled(id));
            }
            LogAnswer::Running => cx.send_now(to, Message::Deciding(id)),
        }
    }

    pub(super) fn ask(&mut self, id: TransactionId, cx: &mut Cx<'_>) {
        self.questions.entry(id).or_default();
        if self.local.committed.has(id) {
            return self.found(id, Finding::Is(Outcome::Committed), cx);
        }
        cx.send_now(id.origin.id, Message::Ask(id));
        self.keep_ticking(cx);
    }

    /// Repeats the questions that the link to `peer` may have dropped.
    pub(super) fn ask_again(&self, peer: NodeId, cx: &mut Cx<'_>) {
        for id in self.questions.keys().filter(|id| id.origin.id == peer) {
            cx.send_now(peer, Message::Ask(*id));
        }
        for (id, _) in self.lookups.iter().filter(|(_, lookup)| lookup.unheard.contains(&peer.into())) {
            cx.send_now(peer, Message::Recall(*id));
        }
    }

    pub(super) fn found(&mut self, id: TransactionId, finding: Finding, cx: &mut Cx<'_>) {
        if self.questions.remove(&id).is_some() {
            cx.emit_now(Event::Found(id, finding));
        }
    }

    /// This node's answer to a user, and the sites that must first confirm that they haven't committed the
    /// transaction in one phase.
    fn finding(&self, id: TransactionId, cx: &Cx<'_>) -> (Finding, BTreeSet<Site>) {
        let sure = |finding| (finding, BTreeSet::new());
        match (self.log_answer(id, cx), self.incarnation_of(id, cx.id())) {
            (LogAnswer::Decided(commit), _) if commit || self.txns.contains_key(&id) => {
                sure(Finding::Is(Some(commit).into()))
            }
            (LogAnswer::Running, _) | (_, None) => sure(UNKNOWN),
            _ if self.log.committed.look_up(id).is_none() || self.forgotten.contains(&id) => sure(UNKNOWN),
            _ if id.origin == cx.me() && id.time > self.begun => sure(UNKNOWN),
            _ if id.origin == cx.me() => {
                let sites = self.unanswered.iter().filter(|(_, ids)| ids.look_up(id) != Some(false));
                (Finding::Is(Outcome::Aborted), sites.map(|(site, _)| site.clone()).collect())
            }
            (_, Some(incarnation)) if incarnation.shared => {
                (Finding::UpToTheLog, incarnation.one_phase_sites.clone())
            }
            (_, Some(incarnation)) => (Finding::Is(Outcome::Aborted), incarnation.one_phase_sites.clone()),
        }
    }

    pub(super) fn on_ask(&mut self, from: NodeId, id: TransactionId, cx: &mut Cx<'_>) {
        if let Some(lookup) = self.lookups.get_mut(&id) {
            lookup.askers.insert(from);
            return;
        }
        let (otherwise, unheard) = self.finding(id, cx);
        if unheard.is_empty() || self.lookups.len() >= MAX_LOOKUPS {
            return cx
                .send_now(from, Message::Tell(id, if unheard.is_empty() { otherwise } else { UNKNOWN }));
        }
        for site in &unheard {
            match site {
                Site::Store(node) => cx.send_now(*node, Message::Recall(id)),
                Site::Outside(name) => cx.emit_now(Event::Outside(name.clone(), Call::Recall(id))),
            }
        }
        self.lookups.insert(id, Lookup { askers: [from].into(), unheard, otherwise, age: 0 });
        self.keep_ticking(cx);
    }

    pub(super) fn on_recalled(&mut self, site: Site, id: TransactionId, outcome: Outcome, cx: &mut Cx<'_>) {
        if let Some(Stage::OnePhase(overdue)) = self.txns.get(&id).map(|txn| &txn.stage) {
            // If the site had committed, its reply would have arrived before this.
            if outcome == Outcome::Aborted {
                let lost = || Failure::at(site.clone(), "it lost touch with the coordinator");
                let failure = overdue.map_or_else(lost, |_| Failure::TimedOut);
                self.on_reply(site, id, Some(0), failure.into(), cx);
            }
            return;
        }
        let Some(lookup) = self.lookups.get_mut(&id).filter(|it| it.unheard.contains(&site)) else {
            return;
        };
        lookup.unheard.remove(&site);
        if outcome != Outcome::Aborted {
            lookup.otherwise = Finding::Is(outcome);
        }
        if outcome == Outcome::Committed || lookup.unheard.is_empty() {
            lookup.askers.iter().for_each(|asker| cx.send_now(*asker, Message::Tell(id, lookup.otherwise)));
            self.lookups.remove(&id);
        }
    }

    pub(super) fn tick_lookups(&mut self, cx: &mut Cx<'_>) {
        let expired = |age: &mut u8| {
            *age += 1;
            *age >= SILENT
        };
        // A lookup that expires needs no answer, since the node that asked gives up at about the same time.
        self.lookups.retain(|_, lookup| !expired(&mut lookup.age));
        for (id, _) in self.questions.extract_if(.., |_, age| expired(age)) {
            cx.emit_now(Event::Found(id, UNKNOWN));
        }
    }
}
