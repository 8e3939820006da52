//! What is done with clients alone, and what is demanded of them.

use std::rc::Rc;
use std::time::Duration;

use entente::{NodeId, Operations};
use entente_sim::{Cluster, Violation, demand, now, rng, sleep};

use crate::plan::LEASE;
use crate::scenario::Scenario;
use crate::workload;

/// The id of the machine of the first client that comes and goes.
const FIRST_VISITOR: u64 = 201;
/// A session closes after ten idle leases. The rest is for a slow clock, and for the next heartbeat.
pub(crate) const IDLE_SPELL: Duration = LEASE.saturating_mul(11);

/// Adds clients and ends them for good, one after another, for as long as the random faults go on.
pub(crate) async fn come_and_go(scenario: &Scenario) {
    let (cluster, mut rng) = (&scenario.cluster, rng());
    for id in (FIRST_VISITOR..).take_while(|_| scenario.plan.has_visitors && now() < scenario.heals_at.get())
    {
        cluster.add(id, scenario.client());
        scenario.must(cluster.start(id).map(drop).map_err(Violation::from));
        let longest = rng.pick(&[LEASE / 50, LEASE, 3 * LEASE]);
        sleep(rng.span(Duration::ZERO..=longest)).await;
        if rng.chance(0.5) {
            cluster.shutdown(id).await;
        }
        drop(cluster.remove(id));
    }
}

/// Has the clients of a cluster that has ended ask for more. The next cluster must not serve them.
pub(crate) fn outlive(cluster: &Cluster) {
    for id in cluster.clients() {
        let failed = cluster.clone();
        cluster.spawn(id, async move |node| {
            if node.lock_async("outlived").await.is_ok() {
                failed.fail(Violation::new(format!("the client on {id} got a lock from a later cluster")));
            }
        });
        let failed = cluster.clone();
        cluster.spawn(id, async move |node| {
            while let Ok(replica) = node.replica() {
                if replica.transact_async(async |txn| txn.put_async("outlived", "", "").await).await.is_ok() {
                    failed.fail(Violation::new(format!("the client on {id} wrote to a later cluster")));
                }
                sleep(LEASE).await;
            }
        });
    }
}

/// Why the client on a machine is not yet in full service. It is restarted only if it can't get there by itself.
pub(crate) fn obstacle(scenario: &Scenario, machine: NodeId) -> Option<String> {
    let Some(node) = scenario.cluster.try_node(machine) else { return Some(format!("{machine} is down")) };
    let (status, is_member) = (node.status(), |id: &&NodeId| scenario.role(**id).is_some());
    let is_of_this_cluster = scenario.clients.borrow().contains(&node.id());
    let needs_restart = if is_of_this_cluster {
        // Every machine that it has heard of has been destroyed.
        !status
            .voters
            .iter()
            .chain(&status.missing)
            .chain(status.hears.values().flatten())
            .any(|id| !id.is_client() && is_member(&id))
    } else {
        // It must stop by itself, unless too few of its old voters' ids are in use for it to find out.
        let can_tell = 2 * status.voters.iter().filter(is_member).count() > status.voters.len();
        scenario.cluster.stopped(machine).is_some() || !can_tell
    };
    if needs_restart {
        scenario.must(scenario.cluster.bounce(machine).map(drop).map_err(Violation::from));
    }
    let serves = is_of_this_cluster && status.ready && status.voters == scenario.members(|role| role.votes);
    (needs_restart || !serves).then(|| format!("the client on {machine} is not in service"))
}

/// Once all work has ended: demands that the voters keep no session and no name of a client that is gone.
pub(crate) async fn demand_nothing_is_left(scenario: &Rc<Scenario>) -> Result<(), Violation> {
    let cluster = &scenario.cluster;
    let (voters, sessions) = (scenario.members(|role| role.votes), |id| cluster.node(id).status().sessions);
    let surplus = || {
        let open: usize = cluster.clients().into_iter().map(sessions).sum();
        let voter = voters.iter().find(|id| sessions(**id) != open)?;
        Some(format!("node {voter} backs {} sessions, and the clients have {open}", sessions(*voter)))
    };
    scenario.until(surplus).await?;
    lock_every_name(scenario, rng().pick(&scenario.lockers())).await?;
    if !scenario.plan.goes_quiet {
        return Ok(());
    }

    sleep(IDLE_SPELL).await;
    if let Some(id) = scenario.everyone().into_iter().find(|id| sessions(*id) > 0) {
        return Err(scenario.violation(format_args!("node {id} has a session, though all are idle")));
    }
    let before = cluster.packets().to_ended_clients;
    sleep(2 * LEASE).await;
    demand!(cluster.packets().to_ended_clients == before, "a member still sends to a client that has ended");
    for id in scenario.lockers() {
        lock_every_name(scenario, id).await?;
    }
    Ok(())
}

async fn lock_every_name(scenario: &Rc<Scenario>, id: NodeId) -> Result<(), Violation> {
    let shared = scenario.clone();
    let locked =
        scenario.cluster.spawn(id, async move |node| workload::lock_every_name(&shared, &node).await);
    scenario.in_time(&format!("node {id} can't get a name that nobody holds"), locked).await?;
    Ok(())
}
