//! No vacancy goes past a higher candidate, and holders that let go only when they are wanted keep nobody waiting.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::time::Duration;

use entente::mutex_algos::Mode;
use entente::{Guard, Node};
use entente_sim::{Violation, now, rng, sleep, timeout};
use futures_util::future::select;

use super::unless_faulty;
use crate::plan::LEASE;
use crate::scenario::Scenario;
use crate::workload::{Held, think};

#[derive(Default)]
pub(super) struct Elections {
    /// Each candidate that the cluster knows of: its priority, since when, and a guard that lasts no longer than it.
    candidates: RefCell<Vec<(u8, Duration, Weak<Guard>)>>,
    /// When a leader last resigned.
    vacated: Cell<Duration>,
}

impl Elections {
    pub(super) async fn campaign(&self, scenario: &Scenario, node: &Node) {
        while scenario.is_working.get() {
            let (priority, began) = (rng().pick(&[0, 1, 2]), now());
            let canary = node.lock_async(&format!("canary of {}", node.id())).await;
            let Some(canary) = unless_faulty(scenario, node, canary).map(Rc::new) else { return };
            let campaign = node.election("post").priority(priority).campaign_async("");
            let won =
                select(pin!(campaign), pin!(self.register(node, priority, canary))).await.factor_first().0;
            let Some(term) = unless_faulty(scenario, node, won) else { return };
            let since = self.vacated.get().max(began);
            let is_passed_over = |(theirs, known_at, canary): &&(u8, Duration, Weak<Guard>)| {
                *theirs > priority && *known_at < since && canary.upgrade().is_some_and(|it| it.is_valid())
            };
            if let Some((theirs, ..)) = self.candidates.borrow().iter().find(is_passed_over) {
                scenario
                    .cluster
                    .fail(Violation::new(format!("priority {priority} won, and {theirs} was waiting")));
            }
            let term = Rc::new(term);
            let asked = term.clone();
            let _held =
                Held::new(scenario, node, ("post", Mode::EXCLUSIVE, term.token()), move || asked.remaining());
            _ = timeout(rng().span(Duration::ZERO..=2 * LEASE), term.outranked_async()).await;
            if term.is_valid() {
                self.vacated.set(now());
            }
            drop((term, _held));
            think().await;
        }
    }

    /// Takes note of a candidate once the cluster surely knows of it, and keeps its canary until it is dropped.
    async fn register<T>(&self, node: &Node, priority: u8, canary: Rc<Guard>) -> T {
        while priority > 0 && !node.status().holders.iter().any(|claim| claim.kind == "candidate") {
            sleep(LEASE / 20).await;
        }
        if node.topic("any").sync_async().await.is_ok() {
            self.candidates.borrow_mut().push((priority, now(), Rc::downgrade(&canary)));
        }
        std::future::pending().await
    }

    pub(super) async fn hold_until_wanted(&self, scenario: &Scenario, node: &Node) {
        while let Some(baton) = unless_faulty(scenario, node, node.lock_async("baton").await) {
            baton.wanted().await;
            baton.release();
            sleep(rng().span(LEASE..=10 * LEASE)).await;
        }
    }

    pub(super) async fn demand_progress(&self, scenario: &Scenario) -> Result<(), Violation> {
        let node = scenario.cluster.node(rng().pick(&scenario.lockers()));
        scenario
            .in_time("the holder is not told that it is wanted", node.lock_async("baton"))
            .await??
            .release();
        let campaign = node.election("post").priority(3).campaign_async("");
        scenario.in_time("the highest candidate doesn't win", campaign).await??.resign();
        Ok(())
    }
}
