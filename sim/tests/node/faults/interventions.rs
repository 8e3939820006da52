//! An operator who looks at locks, revokes them and changes settings, at any moment while the random faults go on.

use std::rc::Rc;
use std::time::Duration;

use entente::mutex_algos::AnyAlgorithm;
use entente::{Node, SettingsChange};
use entente_sim::{Violation, now, rng, sleep};

use crate::operating::{harmless_change, look, revoke};
use crate::plan::LEASE;
use crate::scenario::Scenario;

/// It ends once the cluster has the plan's lease again, which the later checks count in.
pub(crate) async fn intervene(scenario: Rc<Scenario>) -> Result<(), Violation> {
    if !scenario.plan.has_interventions {
        return Ok(());
    }
    let (mut rng, mut tasks) = (rng(), Vec::new());
    while now() < scenario.heals_at.get() {
        let (member, shared) = (rng.pick(&scenario.members(|_| true)), scenario.clone());
        tasks.push(scenario.cluster.spawn(member, async move |node| shared.must(once(&shared, &node).await)));
        sleep(rng.span(Duration::ZERO..=LEASE)).await;
    }
    scenario.in_time("an operator's call never ends", futures_util::future::join_all(tasks)).await?;
    let undo = async {
        loop {
            let member = rng.pick(&scenario.members(|_| true));
            let set = scenario.cluster.spawn(member, async |node| node.set_lease_async(LEASE).await);
            match set.await {
                Some(Ok(())) => return,
                _ => sleep(LEASE / 2).await,
            }
        }
    };
    scenario.in_time("the lease can't be set", undo).await
}

async fn once(scenario: &Scenario, node: &Node) -> Result<(), Violation> {
    let mut rng = rng();
    let change = match rng.number(0..=7) {
        0..2 => return revoke(node, rng.pick(&["long", "busy", "left"]), &scenario.locks).await.map(drop),
        2..4 => return look(node, rng.pick(&["long", "busy"]), &scenario.locks).await,
        4..6 => SettingsChange::new().lease(LEASE * rng.pick(&[2, 3, 6]) / 4),
        // The workload relies on whether clients are served.
        6 if !scenario.plan.settings.is_centralized() => {
            SettingsChange::new().mutex(rng.pick(&AnyAlgorithm::NAMES[1..]).parse::<AnyAlgorithm>().unwrap())
        }
        _ => harmless_change(&mut rng),
    };
    let outcome = node.change_settings_async(change.clone()).await;
    scenario.cluster.trace(format_args!("{change:?}: {outcome:?}"));
    Ok(())
}
