//! An operator who ends the transactions of a coordinator that had no shared log and has lost its own, in the way
//! that the manual says. No other transaction is ever forced.

use std::collections::BTreeMap;
use std::time::Duration;

use entente::txn::commit::Doubt;
use entente::{Operations, Outcome};
use entente_sim::{now, sleep};

use crate::checks::{RECEIPTS, receipt_key};
use crate::plan::LEASE;
use crate::scenario::Scenario;

/// How long the nodes get to end such a transaction by themselves. No delayed packet is on its way for so long.
const TIME_IN_DOUBT: Duration = LEASE.saturating_mul(6);

/// Keeps watch from when every fault is over, since all sites must be in reach, until the cluster is gone.
pub(crate) async fn attend_to_orphans(scenario: &Scenario) {
    let mut seen = BTreeMap::new();
    while !scenario.members.borrow().is_empty() {
        force_orphans(scenario, &mut seen).await;
        sleep(LEASE / 2).await;
    }
}

/// `seen` has the time at which each orphan was first listed.
async fn force_orphans(scenario: &Scenario, seen: &mut BTreeMap<u64, Duration>) {
    for node in scenario.members(|_| true).into_iter().filter_map(|id| scenario.cluster.try_node(id)) {
        let coordinator = node.coordinator();
        let listed = [(coordinator.in_doubt(), true), (coordinator.unclaimed(), false)];
        for (doubt, is_ours) in
            listed.iter().flat_map(|(all, is_ours)| all.iter().map(move |it| (it, *is_ours)))
        {
            let orphan = scenario.ledger.borrow().orphan(doubt.id);
            let Some((number, known)) = orphan.filter(|_| doubt.why != Doubt::Undecided) else { continue };
            if now() < *seen.entry(number).or_insert(now()) + TIME_IN_DOUBT {
                continue;
            }
            let outcome = match known {
                Some(outcome) => outcome,
                None => Outcome::from(Some(has_taken_effect(scenario, number).await)),
            };
            // It is refused if the doubt has ended meanwhile.
            let forced = match is_ours {
                true => coordinator.force_outcome_dangerously_async(doubt.id, outcome).await,
                false => coordinator.force_unclaimed_dangerously_async(doubt.id, outcome).await,
            };
            if forced.is_ok() {
                scenario.must(scenario.ledger.borrow_mut().said(number, outcome));
            }
        }
    }
}

/// Whether any site shows the receipt of a transaction. Where its branch is prepared, the read times out.
async fn has_taken_effect(scenario: &Scenario, number: u64) -> bool {
    for id in scenario.members(|role| role.has_disk) {
        let mut txn = scenario.cluster.node(id).store().begin_read_only();
        txn.set_timeout(Some(LEASE / 100));
        if let Ok(Some(_)) = txn.get_async(RECEIPTS, receipt_key(number)).await {
            return true;
        }
    }
    scenario.database.committed().any(|committed| committed == number)
}
