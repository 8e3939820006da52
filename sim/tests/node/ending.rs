//! What is demanded of a cluster once its faults are over.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use entente::{Node, NodeId, Operations};
use entente_sim::{Violation, demand, rng, sleep};

use crate::checks::{Kind, RECEIPTS, Rows, Site, TABLE, receipt_number};
use crate::clients;
use crate::plan::LEASE;
use crate::scenario::Scenario;
use crate::workload::{self, Op};

/// Waits until every member and client is ready at once, and all agree on the voters of the views and of the store.
pub(crate) async fn await_recovery(scenario: &Scenario) -> Result<(), Violation> {
    let (members, voters) = (scenario.members(|_| true), scenario.members(|role| role.votes));
    let obstacle = |id: &NodeId| {
        scenario.not_in_service(*id).or_else(|| {
            let status = scenario.cluster.node(*id).status();
            let copy = status.replica.filter(|_| scenario.role(*id).is_some_and(|role| role.has_copy));
            let in_store = copy.map_or(voters.clone(), |it| it.voters.into_iter().collect());
            let agrees =
                status.voters == voters && in_store == voters && status.view?.ids().eq(members.clone());
            (!agrees)
                .then(|| format!("node {id} doesn't have the members {members:?} and the voters {voters:?}"))
        })
    };
    let of_clients = || scenario.cluster.clients().into_iter().find_map(|id| clients::obstacle(scenario, id));
    scenario.until(|| members.iter().find_map(obstacle).or_else(of_clients)).await
}

/// Demands that every node gets a lock and commits each kind of transaction, while all other tasks go on.
pub(crate) async fn demand_progress(scenario: &Rc<Scenario>) -> Result<(), Violation> {
    let mut probes = Vec::new();
    for id in scenario.everyone().into_iter().map(|machine| scenario.cluster.node(machine).id()) {
        let (shared, role) = (scenario.clone(), scenario.role(id).expect("it is no intruder"));
        let lock =
            scenario.cluster.spawn(id, async move |node| workload::lock_once(&shared, &node, "busy").await);
        probes.push((format!("node {id} gets no lock"), lock));
        for kind in workload::kinds(scenario, id, role) {
            let shared = scenario.clone();
            let commit = scenario.cluster.spawn(id, async move |node| {
                while !workload::transact(&shared, &node, kind, &workload::update(&shared, id, kind)).await {
                    sleep(LEASE / 10).await;
                }
            });
            probes.push((format!("node {id} commits no {kind:?} transaction"), commit));
        }
    }
    for (what, probe) in probes {
        scenario.in_time(&what, probe).await?.expect("no node stops now");
    }
    Ok(())
}

/// Stops the tasks, waits until nothing is left unfinished, and holds what they saw against what the stores
/// have. It returns how many transactions took effect.
pub(crate) async fn judge(scenario: &Rc<Scenario>) -> Result<usize, Violation> {
    scenario.is_working.set(false);
    scenario.until(|| scenario.ledger.borrow().running()).await?;
    // A commit whose caller has gone away still finishes, and may not have reached any site yet.
    sleep(LEASE / 10).await;
    scenario.until(|| unfinished(scenario)).await?;
    sleep(LEASE / 10).await;
    ask_about_unknown_outcomes(scenario).await?;
    demand_that_observers_agree(scenario).await?;

    let mut receipts =
        BTreeSet::from_iter(scenario.database.committed().map(|number| (Site::Database, number)));
    for id in scenario.members(|role| role.has_disk) {
        let node = scenario.cluster.node(id);
        let read = node.store().read_async(async |txn| txn.scan_async(RECEIPTS, ..).await);
        let rows = scenario.in_time("a store can't be read", read).await??;
        receipts.extend(rows.iter().filter_map(|(key, _)| Some((Site::Store(id), receipt_number(key)?))));
    }
    for &id in &scenario.plan.data_nodes {
        read_everything(scenario, id, Kind::Local, Site::Store(id)).await?;
    }
    if scenario.plan.settings.replicated {
        let rows = compare_copies(scenario).await?;
        receipts.extend(rows.keys().filter_map(|key| Some((Site::Replica, receipt_number(key)?))));
    }
    for id in scenario.members(|_| true) {
        let status = scenario.cluster.node(id).status();
        demand!(status.heuristic_outcomes.is_empty(), "a transaction is said to be half done: {status}");
    }
    scenario.registers.borrow().verdict(&scenario.revisions.borrow().applied()?)?;
    scenario.ledger.borrow().verdict(&receipts)
}

/// A lock, a wait or a branch that is left over, if there is any.
fn unfinished(scenario: &Scenario) -> Option<String> {
    let on_node = |id| {
        let node = scenario.cluster.node(id);
        let (status, prepared, waits) = (node.status(), node.store().prepared(), node.store().waits());
        let is_idle = status.holders.is_empty() && status.waiters.is_empty() && status.in_doubt.is_empty();
        (!is_idle || !prepared.is_empty() || !waits.is_empty()).then(|| {
            format!("node {id} has {:?}, {:?}, {prepared:?} and {waits:?}", status.holders, status.waiters)
        })
    };
    let in_database = || {
        Some(format!(
            "{} is still prepared in the database",
            scenario.database.prepared_by(Duration::MAX).first()?
        ))
    };
    scenario.everyone().into_iter().find_map(on_node).or_else(in_database)
}

/// Has any node win the election and then resign. Every observer must come to see the one, and then the other.
async fn demand_that_observers_agree(scenario: &Scenario) -> Result<(), Violation> {
    let node = scenario.cluster.node(rng().pick(&scenario.lockers()));
    let term = loop {
        let campaign = node.election(workload::POST).campaign_async(&node.id().to_string());
        let term = scenario.in_time("nobody wins the election", campaign).await??;
        let dissent = || scenario.observations.borrow().dissent(Some(term.token()));
        scenario.until(|| dissent().filter(|_| term.is_valid())).await?;
        if dissent().is_none() {
            break term;
        }
    };
    scenario.observations.borrow_mut().is_last_term = true;
    term.resign();
    scenario.until(|| scenario.observations.borrow().dissent(None)).await
}

/// A caller that was told "unknown" must be able to find out.
async fn ask_about_unknown_outcomes(scenario: &Rc<Scenario>) -> Result<(), Violation> {
    let questions = scenario.ledger.borrow().unknown(scenario.plan.settings.forgetful);
    let voters = scenario.members(|role| role.votes);
    for number in questions {
        let shared = scenario.clone();
        let ask = async move |node: Node| workload::ask(&shared, &node, number).await.then_some(());
        scenario
            .in_time(&format!("nobody can say how {number} ended"), scenario.on_any(&voters, ask))
            .await?;
    }
    let writes = scenario.registers.borrow().unknown();
    for (number, id) in writes {
        let ask = async move |node: Node| node.replica().ok()?.has_committed_async(id).await.ok();
        let stuck = format!("nobody can say how {id} ended");
        let committed = scenario.in_time(&stuck, scenario.on_any(&voters, ask)).await?;
        scenario.registers.borrow_mut().ended(number, Some(committed).into());
    }
    Ok(())
}

/// Scans a whole site in a last transaction, which must see every commit that was acknowledged.
async fn read_everything(scenario: &Scenario, id: NodeId, kind: Kind, site: Site) -> Result<(), Violation> {
    let (node, scan) = (scenario.cluster.node(id), [Op::Scan(site, 0..u32::MAX)]);
    let read = async { while !workload::transact(scenario, &node, kind, &scan).await {} };
    scenario.in_time(&format!("{site:?} can't be read"), read).await
}

/// Demands that every watch reaches the last revision, and that every node reads just what the watches gave.
async fn compare_copies(scenario: &Scenario) -> Result<Rows, Violation> {
    let (copies, mut rows) = (scenario.members(|role| role.has_copy), Rows::new());
    read_everything(scenario, copies[0], Kind::Replicated, Site::Replica).await?;
    for id in scenario.everyone().into_iter().filter(|id| scenario.uses_replica(*id)) {
        let read = async |node: Node| {
            let mut txn = node.replica().ok()?.begin_read_only();
            txn.scan_async(TABLE, ..).await.ok().zip(txn.revision_async().await.ok())
        };
        let (found, revision) =
            scenario.in_time("the store can't be read", scenario.on_any(&[id], read)).await?;
        scenario.until(|| scenario.revisions.borrow().lag(id, revision)).await?;
        rows = scenario.revisions.borrow().rows_at(revision);
        let found = Rows::from_iter(found);
        let difference = rows.keys().chain(found.keys()).find(|key| rows.get(*key) != found.get(*key));
        let difference = difference.map(|key| String::from_utf8_lossy(key));
        demand!(
            difference.is_none(),
            "node {id} and the watches differ on {difference:?} at revision {revision}"
        );
    }
    Ok(rows)
}
