//! The order of events in one seed.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use entente::{Backup, NodeId};
use entente_sim::{Cluster, Faults, Violation, now, rng, sleep};

use crate::faults::{self, Operator};
use crate::plan::{LEASE, Plan};
use crate::scenario::{Remains, Scenario};
use crate::{clients, ending, workload};

/// What a run that passed came to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Summary {
    pub(crate) grants: u64,
    pub(crate) grants_to_clients: u64,
    pub(crate) commits: usize,
    pub(crate) fingerprint: u64,
}

pub(crate) fn run(seed: u64) -> Result<Summary, Violation> {
    let (plans, summary) = (Plan::draw(seed), Rc::new(Cell::new(Summary::default())));
    let test = {
        let (plans, summary) = (plans.clone(), summary.clone());
        async move |cluster| one_after_another(cluster, plans).await.map(|result| summary.set(result))
    };
    match entente_sim::cluster(0).run(seed, test) {
        Ok(fingerprint) => Ok(Summary { fingerprint, ..summary.get() }),
        Err(violation) => Err(Violation::new(format!("{violation}\n{plans:?}"))),
    }
}

/// Runs a cluster for each plan. Each but the first is founded anew, or restored from a backup of the last.
async fn one_after_another(cluster: Cluster, plans: Vec<Plan>) -> Result<Summary, Violation> {
    let present = Rc::new(RefCell::new(None::<Rc<Scenario>>));
    let served = present.clone();
    cluster.serve(async move |node| {
        let scenario = served.borrow().clone().expect("nodes run only within a scenario");
        match scenario.role(node.id()) {
            Some(role) => workload::serve(scenario, node, role).await,
            None => faults::intrude(scenario, node).await,
        }
    });
    let (mut remains, mut summary, count) = (Remains::default(), Summary::default(), plans.len());
    for (nth, plan) in (1..).zip(plans) {
        cluster.trace(format_args!("{plan:?}"));
        let takes_backup = nth < count && plan.settings.replicated && rng().chance(0.6);
        let scenario = Scenario::new(cluster.clone(), plan, &remains);
        present.replace(Some(scenario.clone()));

        let backup = live(&scenario, remains, takes_backup).await?;
        summary.commits += ending::judge(&scenario).await?;
        clients::demand_nothing_is_left(&scenario).await?;
        summary.grants += scenario.locks.borrow().grants();
        summary.grants_to_clients += scenario.locks.borrow().grants_to_clients();
        remains = dismantle(&scenario, backup);
    }
    Ok(summary)
}

/// Founds the cluster, puts it through its faults, and demands that it recovers. It may take a backup on the way.
pub(crate) async fn live(
    scenario: &Rc<Scenario>,
    earlier: Remains,
    takes_backup: bool,
) -> Result<Option<Backup>, Violation> {
    let Scenario { cluster, plan, .. } = &**scenario;
    let founders: Vec<_> = (1..=plan.founders).map(NodeId).collect();
    founders.iter().for_each(|id| scenario.enrol(*id, scenario.voter(), scenario.founder()));
    plan.workers.iter().for_each(|(id, role)| scenario.enrol(*id, *role, scenario.joiner(*role)));
    for id in plan.clients.iter().filter(|id| !cluster.ids().contains(id)) {
        cluster.add(*id, scenario.client());
    }
    for id in cluster.ids() {
        cluster.start(id)?;
    }
    if !plan.faults_at_founding {
        scenario.until_in_service(&founders).await?;
    }

    let mut random = Faults::all(LEASE);
    (random.span, random.crashes) = (plan.fault_span, plan.crashes);
    scenario.heals_at.set(now() + random.span);
    let struck = cluster.clone();
    let random_faults = cluster.spawn_outside(async move { struck.inject(&random).await });
    let visited = scenario.clone();
    let visitors = cluster.spawn_outside(async move { clients::come_and_go(&visited).await });
    scenario.until_in_service(&founders).await?;
    let interventions = cluster.spawn_outside(faults::intervene(scenario.clone()));
    let backup = if takes_backup { Some(take_backup(scenario).await?) } else { None };
    Operator::new(scenario.clone(), earlier.machines).follow_plan().await?;
    random_faults.await;
    visitors.await;
    interventions.await.unwrap_or(Ok(()))?;
    scenario.database.heal();

    ending::await_recovery(scenario).await?;
    if let Some(drill) = plan.drill {
        // A node that was cut off until now may still have its view, and yet be about to lose its lease.
        sleep(2 * LEASE).await;
        ending::await_recovery(scenario).await?;
        faults::drill(scenario, drill).await?;
        ending::await_recovery(scenario).await?;
    }
    let attended = scenario.clone();
    cluster.spawn_outside(async move { faults::attend_to_orphans(&attended).await });
    ending::demand_progress(scenario).await?;
    Ok(backup)
}

async fn take_backup(scenario: &Scenario) -> Result<Backup, Violation> {
    sleep(rng().span(LEASE / 2..=2 * LEASE)).await;
    let (copies, seen) = (scenario.members(|role| role.has_copy), scenario.revisions.borrow().latest());
    let backup = scenario.on_any(&copies, async |node| node.backup_async().await.ok());
    let backup = scenario.in_time("no backup can be taken", backup).await?;
    entente_sim::demand!(
        backup.revision() >= seen,
        "a backup of revision {} misses {seen}",
        backup.revision()
    );
    Ok(backup)
}

/// Crashes every member's machine, and keeps those with disks. The clients run on.
fn dismantle(scenario: &Scenario, backup: Option<Backup>) -> Remains {
    let machines = scenario.members(|_| true).into_iter().map(|id| (id, scenario.take_away(id).1));
    let machines = machines.filter(|(_, machine)| machine.disk().is_some()).collect();
    clients::outlive(&scenario.cluster);
    let backup = backup.map(|backup| {
        let rows = scenario.revisions.borrow().rows_at(backup.revision());
        (backup, rows, scenario.locks.borrow().highest_token())
    });
    Remains { machines, backup, last_number: scenario.ledger.borrow_mut().next_number() }
}
