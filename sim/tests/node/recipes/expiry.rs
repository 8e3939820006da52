//! No key is gone before its time to live has passed in true time, and every key goes in the end.

use std::cell::Cell;
use std::time::Duration;

use entente::{Node, Table};
use entente_sim::{Violation, now, rng, sleep};

use super::unless_faulty;
use crate::plan::LEASE;
use crate::scenario::Scenario;
use crate::workload::think;

const SESSIONS: Table<u64, ()> = Table::new("sessions");

#[derive(Default)]
pub(super) struct Expiry {
    keys: Cell<u64>,
}

impl Expiry {
    pub(super) async fn put_and_renew(&self, scenario: &Scenario, node: &Node) {
        while let Some(store) = node.replica().ok().filter(|_| scenario.is_working.get()) {
            let (key, life) = (self.keys.replace(self.keys.get() + 1), rng().span(LEASE / 10..=3 * LEASE));
            let (sessions, mut safe_until) = (store.table(SESSIONS), now() + life);
            if unless_faulty(scenario, node, sessions.put_expiring_async(&key, &(), life).await).is_none() {
                think().await;
                continue;
            }
            // It looks often near the deadline, since that is when a key could be a little early.
            while scenario.is_working.get() {
                sleep((safe_until.saturating_sub(now()) / 2).max(Duration::from_millis(30))).await;
                let (renews, began) = (rng().chance(0.1), now());
                let is_there = match renews {
                    true => sessions.renew_async(&key, life).await,
                    false => {
                        store.read_async(async |txn| Ok(SESSIONS.get_async(txn, &key).await?.is_some())).await
                    }
                };
                match unless_faulty(scenario, node, is_there) {
                    Some(true) if renews => safe_until = began + life,
                    Some(false) if now() < safe_until => {
                        let early = format!("key {key} is gone, and was to live until {safe_until:?}");
                        return scenario.cluster.fail(Violation::new(early));
                    }
                    Some(false) => break,
                    _ => {}
                }
            }
        }
    }

    pub(super) async fn demand_that_all_expire(&self, scenario: &Scenario) -> Result<(), Violation> {
        let none_left = async |node: Node| {
            let rows =
                node.replica().ok()?.read_async(async |txn| SESSIONS.scan_async(txn, .., None).await).await;
            rows.ok().filter(Vec::is_empty)
        };
        let voters = scenario.members(|role| role.votes);
        scenario.in_time("some keys never expire", scenario.on_any(&voters, none_left)).await.map(drop)
    }
}
