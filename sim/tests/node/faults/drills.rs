//! One fault in a cluster that is otherwise healthy. The node must say that it isn't ready, and the others go on.

use std::rc::Rc;

use entente::{Error, NodeId, Operations};
use entente_sim::{Violation, now, rng, sleep, timeout};

use crate::checks::{Kind, Site};
use crate::plan::{Drill, LEASE};
use crate::scenario::Scenario;
use crate::workload::{self, Op};

/// How many leases after the fault the node must know that it can't work, and the others must have replaced it.
const LEASES_TO_NOTICE: u32 = 7;

pub(crate) async fn drill(scenario: &Rc<Scenario>, drill: Drill) -> Result<(), Violation> {
    let (cluster, voters) = (&scenario.cluster, scenario.members(|role| role.votes));
    if voters.len() < 3 {
        return Ok(());
    }
    let status = cluster.node(voters[0]).status();
    let store_leader = status.replica.and_then(|replica| replica.leader);
    let any = rng().pick(&voters);
    let victim = rng().pick(&[store_leader, store_leader, status.leader, None]);
    let victim = victim.filter(|id| voters.contains(id)).unwrap_or(any);
    let others: Vec<_> = scenario.members(|_| true).into_iter().filter(|id| *id != victim).collect();
    cluster.trace(format_args!("the drill is {drill:?} on node {victim}"));
    match drill {
        Drill::HungDisk => cluster.hang_disk(victim),
        Drill::FullDisk => cluster.fill_disk(victim, 0),
        Drill::CutOff => cluster.partition([victim]),
    }
    // A disk is only known to be dead once it has been written to.
    cluster.spawn(victim, async |node| {
        node.store().transact_async(async |txn| txn.put_async("drill", "", "").await).await
    });

    let noticed_by = now() + LEASES_TO_NOTICE * LEASE;
    while now() < noticed_by {
        for &id in &others {
            let ready = cluster.node(id).readiness();
            ready.map_err(|why| {
                scenario.violation(format_args!("{drill:?} on {victim} made {id} unready: {why}"))
            })?;
        }
        sleep(LEASE / 10).await;
    }
    if cluster.node(victim).is_ready() {
        return Err(scenario.violation(format_args!("node {victim} is ready in spite of {drill:?}")));
    }
    if drill == Drill::FullDisk && !matches!(cluster.stopped(victim), Some(Error::Storage(_))) {
        return Err(scenario.violation(format_args!("node {victim} has not stopped for its full disk")));
    }
    let clients = cluster.clients().into_iter().map(|machine| cluster.node(machine).id());
    let others: Vec<_> = others.into_iter().chain(clients).collect();
    demand_service(scenario, &others, &format!("{drill:?} on node {victim}")).await?;

    cluster.heal();
    cluster.mend_disk(victim);
    Ok(cluster.start(victim).map(drop)?)
}

/// Demands that each of `nodes` promptly gets a lock, and commits to the replicated store if there is one.
async fn demand_service(scenario: &Rc<Scenario>, nodes: &[NodeId], fault: &str) -> Result<(), Violation> {
    for &id in nodes {
        let (shared, has_store) = (scenario.clone(), scenario.plan.settings.replicated);
        let lock =
            scenario.cluster.spawn(id, async move |node| workload::lock_once(&shared, &node, "drill").await);
        if timeout(3 * LEASE, lock).await.is_err() {
            return Err(scenario.violation(format_args!("node {id} gets no lock, long after {fault}")));
        }
        let shared = scenario.clone();
        let write = scenario.cluster.spawn(id, async move |node| {
            !has_store
                || workload::transact(&shared, &node, Kind::Replicated, &[Op::Sign(Site::Replica)]).await
        });
        if timeout(3 * LEASE, write).await != Ok(Some(true)) {
            return Err(scenario.violation(format_args!("node {id} commits no write, long after {fault}")));
        }
    }
    Ok(())
}
