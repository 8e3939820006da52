//! A mirror shows only states that the store has had, in order, and comes to show the last.

use std::cell::RefCell;
use std::collections::BTreeMap;

use entente::{Node, NodeId, Snapshot, Table};
use entente_sim::{Violation, demand, sleep};

use super::unless_faulty;
use crate::plan::LEASE;
use crate::scenario::Scenario;
use crate::workload::think;

/// Commit number `n` adds the key `n` and deletes `n - WINDOW`. So a mirror that misses one has a gap or a leftover.
const ROWS: Table<u64, u64> = Table::new("mirrored");
const WINDOW: u64 = 40;

#[derive(Default)]
pub(super) struct Mirrors {
    /// The last commit that the mirror on each machine shows.
    shown: RefCell<BTreeMap<NodeId, u64>>,
}

impl Mirrors {
    pub(super) async fn write(&self, scenario: &Scenario, node: &Node) {
        while let Some(store) = node.replica().ok().filter(|_| scenario.is_working.get()) {
            let commit = store.transact_async(async |txn| {
                let next = ROWS.scan_async(txn, .., None).await?.last().map_or(1, |(last, _)| last + 1);
                ROWS.delete_async(txn, &next.saturating_sub(WINDOW)).await?;
                ROWS.put_async(txn, &next, &next).await
            });
            unless_faulty(scenario, node, commit.await);
            think().await;
        }
    }

    pub(super) async fn follow(&self, scenario: &Scenario, node: &Node) {
        let machine = scenario.cluster.machine_of(node.id()).unwrap();
        let mut mirror = loop {
            match unless_faulty(scenario, node, node.mirror_async(ROWS, ..).await) {
                Some(mirror) => break mirror,
                None => sleep(LEASE / 10).await,
            }
        };
        let mut last = 0;
        while let Some(snapshot) = unless_faulty(scenario, node, mirror.changed_async().await) {
            scenario.must(check(&snapshot, &mut last));
            self.shown.borrow_mut().insert(machine, last);
        }
    }

    pub(super) async fn demand_agreement(&self, scenario: &Scenario) -> Result<(), Violation> {
        let read = async |node: Node| {
            let rows =
                node.replica().ok()?.read_async(async |txn| ROWS.scan_async(txn, .., None).await).await;
            Some(rows.ok()?.last().map_or(0, |(last, _)| *last))
        };
        let voters = scenario.members(|role| role.votes);
        let last = scenario.in_time("the store can't be read", scenario.on_any(&voters, read)).await?;
        let lag = || {
            let machine =
                scenario.everyone().into_iter().find(|id| self.shown.borrow().get(id) < Some(&last))?;
            Some(format!("the mirror on {machine} is at {:?} of {last}", self.shown.borrow().get(&machine)))
        };
        scenario.until(lag).await
    }
}

fn check(snapshot: &Snapshot<u64, u64>, last: &mut u64) -> Result<(), Violation> {
    let commit = snapshot.iter().next_back().map_or(0, |(key, _)| *key);
    let expected = (commit.saturating_sub(WINDOW) + 1..=commit).map(|key| (key, key));
    demand!(
        snapshot.iter().map(|(key, value)| (*key, *value)).eq(expected),
        "the store never had {snapshot:?}"
    );
    demand!(commit >= std::mem::replace(last, commit), "a mirror went back to {snapshot:?}");
    Ok(())
}
