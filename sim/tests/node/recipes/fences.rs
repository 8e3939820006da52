//! Once a token has committed on a store, no lower one does, however long ago its holder last checked.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use entente::txn::Error;
use entente::{FencingToken, Guard, Node, NodeId, Operations};
use entente_sim::{Violation, rng, sleep};

use super::unless_faulty;
use crate::plan::LEASE;
use crate::scenario::Scenario;
use crate::workload::think;

/// A node's own store, or with `None` the replicated one.
type Store = Option<NodeId>;

#[derive(Default)]
pub(super) struct Fences {
    /// The highest token that is known to have committed on each store.
    committed: RefCell<BTreeMap<Store, FencingToken>>,
}

impl Fences {
    pub(super) async fn write(&self, scenario: &Scenario, node: &Node) {
        let mut stores = Vec::from_iter(scenario.plan.data_nodes.iter().copied().map(Some));
        stores.extend(scenario.plan.settings.replicated.then_some(None));
        while scenario.is_working.get() {
            let Some(guard) = unless_faulty(scenario, node, node.lock_async("ledger").await) else { return };
            let store = rng().pick(&stores);
            // Half of the holders have their token stored before they are deposed.
            let raise = async |txn: &mut entente::Transaction| match store {
                Some(id) => txn.on(id).fence_async(&guard).await,
                None => node.replica()?.on(txn)?.fence_async(&guard).await,
            };
            if rng().chance(0.5) && node.transact_async(raise).await.is_ok() {
                self.note(store, guard.token());
            }
            let outcome = match store {
                Some(id) if id == node.id() && rng().chance(0.5) => {
                    let mut txn = node.store().begin();
                    let highest = self.write_and_pause(&mut txn, &guard, store).await;
                    async { Ok((highest?, txn.commit_async().await?)) }.await
                }
                Some(id) => {
                    let mut txn = node.begin();
                    let highest = self.write_and_pause(&mut txn.on(id), &guard, store).await;
                    async { Ok((highest?, txn.commit_async().await?)) }.await
                }
                None => {
                    let Ok(mut txn) = node.replica().map(|replica| replica.begin()) else { return };
                    let highest = self.write_and_pause(&mut txn, &guard, store).await;
                    async { Ok::<_, Error>((highest?, txn.commit_async().await?)) }.await
                }
            };
            if let Ok((highest, ())) = outcome {
                let token = guard.token();
                if highest > Some(token) {
                    scenario
                        .cluster
                        .fail(Violation::new(format!("{token:?} committed on {store:?} after {highest:?}")));
                }
                self.note(store, token);
            }
            guard.release();
            think().await;
        }
    }

    fn note(&self, store: Store, token: FencingToken) {
        self.committed.borrow_mut().entry(store).and_modify(|it| *it = token.max(*it)).or_insert(token);
    }

    /// Gives the highest token that had committed when it was about to commit.
    async fn write_and_pause(
        &self,
        txn: &mut impl Operations,
        guard: &Guard,
        store: Store,
    ) -> Result<Option<FencingToken>, Error> {
        txn.fence_async(guard).await?;
        txn.put_async("fenced", guard.token().to_string(), "").await?;
        // Faults seldom depose a holder at just this point, so often it lets go by itself.
        if rng().chance(0.5) {
            guard.end();
            sleep(rng().span(Duration::ZERO..=LEASE / 2)).await;
        }
        Ok(self.committed.borrow().get(&store).copied())
    }
}
