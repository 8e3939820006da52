//! Nodes that are started by mistake, and that the cluster must keep out as a whole.

use std::rc::Rc;

use entente::txn::Error;
use entente::{Node, NodeId, Operations};
use entente_sim::{Machine, Violation, sleep, timeout};

use super::Operator;
use crate::checks::{Kind, Site, TABLE, cell_key};
use crate::plan::{Intruder, LEASE, Role};
use crate::scenario::Scenario;
use crate::workload::{self, Op};

impl Operator {
    /// Runs an intruder for a few leases. If a member has its id, that member is down meanwhile.
    pub(super) async fn let_intrude(&mut self, intruder: Intruder) -> Result<(), Violation> {
        let Some((id, machine)) = self.machine_for(intruder) else { return Ok(()) };
        let scenario = self.scenario.clone();
        let displaced = scenario.role(id).map(|_| scenario.take_away(id));
        scenario.intruder.set(Some(intruder));
        scenario.cluster.add(id, machine);
        // It may be refused at its start already.
        _ = scenario.cluster.start(id);
        sleep(self.rng.span(3 * LEASE..=5 * LEASE)).await;
        if intruder == Intruder::DisklessVoter && scenario.plan.settings.replicated && self.rng.chance(0.3) {
            self.leave_a_minority().await?;
        }
        drop(scenario.cluster.remove(id));
        displaced.into_iter().try_for_each(|member| bring_back(&scenario, id, member))
    }

    fn machine_for(&mut self, intruder: Intruder) -> Option<(NodeId, Machine)> {
        let scenario = self.scenario.clone();
        let worker = Role { votes: false, has_disk: self.rng.chance(0.5), ..scenario.voter() };
        Some(match intruder {
            Intruder::OldDirectory => self.rng.pick(&self.old_machines),
            Intruder::DisklessVoter => {
                let id = self.rng.pick(&scenario.members(|role| role.votes));
                (id, scenario.joiner(Role { has_disk: false, ..worker }))
            }
            Intruder::RemovedId => {
                let (id, machine) = self.removed.pop()?;
                (id, if self.rng.chance(0.5) { machine } else { scenario.joiner(worker) })
            }
        })
    }

    /// Stops voters until those that run would be a majority only with the intruder. No write may then commit.
    async fn leave_a_minority(&mut self) -> Result<(), Violation> {
        let scenario = &self.scenario;
        let mut voters = scenario.members(|role| role.votes);
        self.rng.shuffle(&mut voters);
        let stopped = voters.split_off(voters.len().div_ceil(2));
        let stopped: Vec<_> = stopped.into_iter().map(|id| (id, scenario.take_away(id))).collect();
        for &id in voters.iter().take(1) {
            let shared = scenario.clone();
            let write = scenario.cluster.spawn(id, async move |node| {
                workload::transact(&shared, &node, Kind::Replicated, &[Op::Sign(Site::Replica)]).await
            });
            if timeout(2 * LEASE, write).await == Ok(Some(true)) && !stopped.is_empty() {
                return Err(
                    scenario.violation(format_args!("a write committed with only the voters {voters:?}"))
                );
            }
        }
        stopped.into_iter().try_for_each(|(id, member)| bring_back(scenario, id, member))
    }
}

fn bring_back(scenario: &Scenario, id: NodeId, (role, machine): (Role, Machine)) -> Result<(), Violation> {
    scenario.enrol(id, role, machine);
    Ok(scenario.cluster.start(id).map(drop)?)
}

/// What an intruder's tasks try. The run fails if any of it works.
pub(crate) async fn intrude(scenario: Rc<Scenario>, node: Node) {
    let id = node.id();
    let forbid = |what: &'static str, works: fn(&Scenario, Node) -> Attempt| {
        let scenario = scenario.clone();
        scenario.cluster.clone().spawn(id, async move |node| {
            while !works(&scenario, node.clone()).await {
                sleep(LEASE / 4).await;
            }
            scenario
                .cluster
                .fail(scenario.violation(format_args!("node {id} must be refused, and yet {what}")));
        });
    };
    forbid("it is ready", |_, node| Box::pin(async move { node.is_ready() }));
    forbid("it got a lock", |_, node| Box::pin(async move { node.lock_async("intruder").await.is_ok() }));
    forbid("it committed to the replicated store", |_, node| {
        Box::pin(async move { update_replica(&node).await.is_ok() })
    });
    // A member that has been cut off may not know yet that an id has a vote or has been removed, and its own store
    // needs no majority. So only the other intruders must be kept out of every member's store.
    match scenario.intruder.get() {
        Some(Intruder::DisklessVoter) => {
            // The node may hand out its copy only until it has stopped.
            let Ok(replica) = node.replica().cloned() else { return };
            while !replica.status().is_ok_and(|status| status.votes) {
                sleep(LEASE / 10).await;
            }
            return scenario.cluster.fail(scenario.violation(format_args!("node {id} votes with no disk")));
        }
        Some(Intruder::RemovedId) => return,
        _ => {}
    }
    forbid("it committed to a member's store", |scenario, node| {
        let store = scenario.plan.data_nodes.iter().copied().find(|id| *id != node.id());
        Box::pin(async move {
            let Some(store) = store else { return false };
            node.transact_async(async |txn| txn.on(store).put_async("intruder", "was", "here").await)
                .await
                .is_ok()
        })
    });
}

type Attempt = std::pin::Pin<Box<dyn Future<Output = bool>>>;

/// Writes back a cell as this node's copy has it.
async fn update_replica(node: &Node) -> Result<(), Error> {
    let mut txn = node.replica()?.begin();
    if entente_sim::rng().chance(0.5) {
        let value = txn.get_async(TABLE, cell_key(0)).await?;
        txn.put_async(TABLE, cell_key(0), value.unwrap_or("0".into())).await?;
    }
    txn.put_async("intruder", "was", "here").await?;
    txn.commit_async().await
}
