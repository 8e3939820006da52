//! Telling the operator of transactions that need attention, through traces and gauges.

use entente_core::NodeId;
use entente_core::internal::measure::Share;

use super::heuristic::HeuristicOutcome;
use super::outcome::Doubt;
use super::protocol::TwoPhase;

pub(super) struct Alerts {
    in_doubt: Share,
    heuristics: Share,
    /// The heuristic outcomes that have been traced since this node started.
    traced: Vec<HeuristicOutcome>,
}

impl Alerts {
    pub(super) fn new() -> Self {
        let [in_doubt, heuristics] =
            ["entente_transactions_in_doubt", "entente_heuristic_outcomes"].map(Share::of);
        Self { in_doubt, heuristics, traced: Vec::new() }
    }

    /// Tells the operator of each heuristic outcome when it is found, and again at every start.
    pub(super) fn report_heuristics(&mut self, two_phase: &TwoPhase, node: NodeId) {
        let (all, traced) = (two_phase.heuristic_outcomes(), &mut self.traced);
        if all.len() != traced.len() {
            for HeuristicOutcome { id, decision, site, found } in all.iter().filter(|it| !traced.contains(it))
            {
                tracing::error!(%node, %id, ?decision, ?site, ?found, "a transaction is half done, and needs repair");
            }
            self.heuristics.set(all.len() as i32);
            *traced = all.to_vec();
        }
    }

    /// Tells the operator when transactions fall into doubt, except those that a running coordinator will decide.
    pub(super) fn report_doubts(&mut self, two_phase: &TwoPhase, node: NodeId) {
        let stuck = || two_phase.in_doubt(node).filter(|it| it.why != Doubt::Undecided);
        let count = stuck().count() as i32;
        match (self.in_doubt.set(count), stuck().last()) {
            (before, Some(it)) if before < count => {
                tracing::warn!(%node, count, id = %it.id, site = ?it.site, why = ?it.why, "transactions are in doubt");
            }
            (1.., None) => tracing::info!(%node, "no transaction is in doubt any more"),
            _ => {}
        }
    }
}
