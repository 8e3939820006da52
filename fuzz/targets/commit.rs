//! Senseless packets to real coordinators, over real stores under every scheduler.
//!
//! Peers that lie can break any promise, so all that is demanded is no panic, no hang and no great
//! allocation, and that a node can read back what it wrote.

#![no_main]

use std::sync::Arc;
use std::time::Duration;

use entente_core::NodeId;
use entente_core::runtime::{Handle, simulated};
use entente_deadlock::Victim;
use entente_fuzz::store::SCHEDULERS;
use entente_fuzz::{NODES, Script, World};
use entente_io::MemoryStorage;
use entente_txn::commit::{Coordinator, Transaction};
use entente_txn::internal::{CoordinatorControl, NodeSetup, start_coordinator};
use entente_txn::{Concurrency, Error, Operations, TransactionId};

struct Cluster {
    world: World,
    concurrency: Concurrency,
    storages: [MemoryStorage; 3],
    nodes: [Option<Coordinator>; 3],
}

impl Cluster {
    /// Cuts a node's power, and drops its tasks.
    fn crash(&mut self, id: NodeId) {
        self.storages[id.0 as usize - 1].power_cut();
        self.nodes[id.0 as usize - 1].take().inspect(|node| CoordinatorControl::of(node).halt());
        self.world.halt(id);
    }

    fn restart(&mut self, id: NodeId) {
        self.crash(id);
        let (system, at) = (self.world.system(id), id.0 as usize - 1);
        let builder = Coordinator::builder().remember_outcomes(Duration::from_secs(10));
        let builder =
            builder.store(|store| store.concurrency(self.concurrency).timeout(Duration::from_secs(5)));
        let (timeout, runtime) = (Duration::from_secs(1), Handle::new(system.clone()));
        let (cluster, victim) = ("fuzz".into(), Victim::default());
        let setup = NodeSetup { id, cluster, timeout, diskless: false, victim, runtime };
        let started = start_coordinator(builder, setup, system, Arc::new(self.storages[at].clone()));
        self.nodes[at] = Some(started.expect("a node can read what it wrote"));
    }

    /// Starts what a user does at one node.
    fn act(&mut self, script: &mut Script) {
        let id = script.pick(&NODES);
        let node = self.nodes[id.0 as usize - 1].clone().expect("every node is up");
        match (script.below(8), node.in_doubt().pop()) {
            (0, Some(doubt)) => {
                let outcome = Some(script.flag()).into();
                self.world.spawn(id, async move {
                    _ = node.force_outcome_dangerously_async(doubt.id, outcome).await
                })
            }
            (1, _) => {
                let recent = node.begin().id();
                let old =
                    TransactionId { time: recent.time.saturating_sub(script.below(8) as u64), ..recent };
                self.world.spawn(id, async move { _ = node.outcome_async(old).await })
            }
            _ => {
                let plan: Vec<_> = (0..=script.below(3)).map(|_| script.byte()).collect();
                self.world.spawn(id, async move { _ = transact(node.begin(), plan).await })
            }
        }
    }
}

/// Each byte of `plan` picks an operation, its node and its key.
async fn transact(mut txn: Transaction, plan: Vec<u8>) -> Result<(), Error> {
    for choice in plan {
        let (node, key) = (NODES[usize::from(choice) % 3], [choice >> 7]);
        match choice / 3 % 8 {
            0..=2 => txn.on(node).put_async("t", key, "value").await?,
            3 => drop(txn.on(node).get_async("t", key).await?),
            4 => drop(txn.on(node).get_for_update_async("t", key).await?),
            5 => drop(txn.on(node).scan_async("t", ..).await?),
            6 => txn.nested()?.on(node).delete_async("t", key).await?,
            _ => return Ok(()),
        }
    }
    txn.commit_async().await
}

fn play(script: &mut Script) {
    let (concurrency, storages) = (script.pick(&SCHEDULERS), NODES.map(|_| MemoryStorage::new()));
    let mut cluster = Cluster { world: World::new(false), concurrency, storages, nodes: Default::default() };
    NODES.into_iter().for_each(|id| cluster.restart(id));
    cluster.world.run_for(50);
    while !script.is_over() {
        match script.below(16) {
            0..=3 => cluster.act(script),
            4 => cluster.restart(script.pick(&NODES)),
            _ => cluster.world.play(script),
        }
        cluster.world.poll();
    }
    cluster.world.run_for(400);
    NODES.into_iter().for_each(|id| cluster.restart(id));
    NODES.into_iter().for_each(|id| cluster.crash(id));
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| simulated(|| play(&mut Script(input))));
