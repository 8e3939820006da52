//! The cases that need an operator: outcomes that are forced, and branches that haven't followed their
//! decision.
//!
//! Both are synced to this node's log. A forced outcome is carried out again if a crash or a database that is
//! down has kept it from taking effect. A heuristic outcome stays listed until the operator has it forgotten.

use super::interface::Event;
use super::log::{Forced, Record};
use super::state::{Cx, TwoPhase};
use crate::TransactionId;
use crate::commit::{Heuristic, HeuristicOutcome, Site};

impl TwoPhase {
    pub(super) fn force(&mut self, id: TransactionId, commit: bool, cx: &mut Cx<'_>) {
        let at_store = self.force_branch(id, commit, cx);
        self.resolve_orphans(id, commit, cx);
        let ends_delivery = commit && self.deliveries.contains_key(&id);
        if ends_delivery {
            self.finish(id, cx);
        }
        self.log.write(Record::Forced(Forced { id, commit, at_store, ends_delivery }), true, cx);
        cx.emit(Event::Synced);
    }

    /// Repeats the forced outcomes that the store lost in a crash.
    pub(super) fn force_again(&mut self, cx: &mut Cx<'_>) {
        for id in self.local.branches.keys().copied().collect::<Vec<_>>() {
            if let Some(&Forced { commit, .. }) = self.log.forced.get(&id) {
                self.force_branch(id, commit, cx);
            }
        }
    }

    /// Compares the real decision with the one that an operator forced on this node's store, if any.
    pub(super) fn check_forced(&mut self, id: TransactionId, commit: bool, cx: &mut Cx<'_>) {
        if let Some(&forced) = self.log.forced.get(&id).filter(|it| it.at_store && it.commit != commit) {
            self.record_heuristic(id, commit, cx.id().into(), Heuristic::of(forced.commit), cx);
            // The decision may be repeated, and must not be reported again once the operator has dealt with it.
            self.log.write(Record::Forced(Forced { at_store: false, ..forced }), true, cx);
        }
    }

    pub(super) fn record_heuristic(
        &mut self,
        id: TransactionId,
        commit: bool,
        site: Site,
        found: Heuristic,
        cx: &mut Cx<'_>,
    ) {
        let outcome = HeuristicOutcome { id, decision: Some(commit).into(), site, found };
        self.log.write(Record::Heuristic(outcome), true, cx);
    }

    pub(super) fn forget_heuristic(&mut self, id: TransactionId, cx: &mut Cx<'_>) {
        self.log.write(Record::Repaired(id), true, cx);
        cx.emit(Event::Synced);
    }

    pub(in crate::commit) fn heuristic_outcomes(&self) -> &[HeuristicOutcome] {
        &self.log.heuristics
    }

    /// What to tell a caller whose transaction has a heuristic outcome.
    pub(super) fn heuristic_cause(&self, id: TransactionId) -> Option<String> {
        let its = self.log.heuristics.iter().filter(|it| it.id == id);
        let what = its.map(HeuristicOutcome::describe).reduce(|all, next| format!("{all}; {next}"))?;
        Some(format!("{what}; don't run it again, but repair the data and call `forget_heuristic_outcome`"))
    }
}
