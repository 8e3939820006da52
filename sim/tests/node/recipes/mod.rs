//! The recipes under every fault: the plans, the faults and the operator of the main simulation, with other tasks.
//!
//! Each file has one recipe's tasks, which check what they see as they go, and what is demanded once the cluster has
//! healed. `tools/mutants/recipes.toml` plants a bug for each. `scripted/` has the promises about single faults.

mod elections;
mod expiry;
mod fences;
mod groups;
mod mirrors;
mod periodic;
mod scripted;
mod shards;

use std::rc::Rc;

use entente::txn::Error as TxnError;
use entente::{Error, Node};
use entente_sim::{Cluster, Violation, seeds};

use crate::plan::Plan;
use crate::scenario::{Remains, Scenario};
use crate::workload::{attend, excuse, is_served};
use crate::{faults, run};

/// What the tasks of one run share.
#[derive(Default)]
struct Recipes {
    groups: groups::Groups,
    shards: shards::Shards,
    elections: elections::Elections,
    fences: fences::Fences,
    expiry: expiry::Expiry,
    mirrors: mirrors::Mirrors,
    periodic: periodic::Jobs,
}

#[test]
fn recipes_keep_their_promises_under_every_fault() {
    seeds(8, |seed| {
        let mut plan = Plan::draw(seed).remove(0);
        plan.settings.short_history = true;
        let described = format!("{plan:?}");
        let outcome = entente_sim::cluster(0).run(seed, async move |cluster| live(cluster, plan).await);
        outcome.map(drop).map_err(|violation| Violation::new(format!("{violation}\n{described}")))
    });
}

async fn live(cluster: Cluster, plan: Plan) -> Result<(), Violation> {
    let (scenario, recipes) =
        (Scenario::new(cluster.clone(), plan, &Remains::default()), Rc::<Recipes>::default());
    let shared = (scenario.clone(), recipes.clone());
    cluster.serve(async move |node| {
        let (scenario, recipes) = shared.clone();
        if scenario.role(node.id()).is_none() {
            return faults::intrude(scenario, node).await;
        }
        start_tasks(&scenario, &recipes, &node);
        attend(&scenario, &node).await;
    });
    run::live(&scenario, Remains::default(), false).await?;

    recipes.elections.demand_progress(&scenario).await?;
    scenario.is_working.set(false);
    recipes.groups.demand_agreement(&scenario).await?;
    recipes.shards.demand_an_even_spread(&scenario).await?;
    if scenario.plan.settings.replicated {
        recipes.expiry.demand_that_all_expire(&scenario).await?;
        recipes.mirrors.demand_agreement(&scenario).await?;
        recipes.periodic.demand_each_tick_once(&scenario).await?;
    }
    Ok(())
}

fn start_tasks(scenario: &Rc<Scenario>, recipes: &Rc<Recipes>, node: &Node) {
    macro_rules! start {
        ($($recipe:ident.$task:ident),*) => {$(
            let (shared, all) = (scenario.clone(), recipes.clone());
            scenario.cluster.spawn(node.id(), async move |node| all.$recipe.$task(&shared, &node).await);
        )*};
    }
    if is_served(scenario, node) {
        start!(groups.come_and_go, groups.list, groups.observe, shards.take_part);
        start!(elections.campaign, elections.hold_until_wanted, fences.write);
    }
    if scenario.plan.settings.replicated {
        start!(expiry.put_and_renew, mirrors.write, mirrors.follow);
    }
    if scenario.plan.settings.replicated && is_served(scenario, node) {
        start!(periodic.catch_up, periodic.skip);
    }
}

/// The result of a call, or `None` if it failed as a fault may make it.
fn unless_faulty<T>(scenario: &Scenario, node: &Node, result: Result<T, impl Into<Error>>) -> Option<T> {
    match result.map_err(Into::into) {
        Ok(value) => return Some(value),
        Err(Error::Lost { .. } | Error::ShutDown) => {}
        Err(Error::Transaction(
            TxnError::Unavailable(_)
            | TxnError::Unknown { .. }
            | TxnError::TimedOut
            | TxnError::Conflict(_)
            | TxnError::Fenced { .. },
        )) => {}
        // The node has stopped, which `attend` judges.
        Err(_) if node.replica().is_err() => {}
        Err(error) => excuse(scenario, node, error),
    }
    None
}
