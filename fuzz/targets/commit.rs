//! Senseless packets to real coordinators, over real stores under every scheduler.
//!
//! Peers that lie can break any promise, so all that is demanded is no panic, no hang and no great
//! allocation, and that a node can read back what it wrote.

#![no_main]

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};
use std::time::{Duration, SystemTime};

use entente_core::runtime::{Handle, Runtime, Task, TaskKind, TimerId, simulated};
use entente_core::{Clock, Inbox, NodeId, Time, Transport, TransportError};
use entente_deadlock::Victim;
use entente_fuzz::store::SCHEDULERS;
use entente_fuzz::{NODES, Script};
use entente_io::MemoryStorage;
use entente_txn::commit::{Coordinator, Transaction};
use entente_txn::internal::{CoordinatorControl, NodeSetup, start_coordinator};
use entente_txn::{Concurrency, Error, Operations, TransactionId};

/// How many packets are delivered in a row. Forged ones may well start an exchange that never ends.
const BURST: usize = 100;

// Tags in the header of a packet.
const TRAFFIC: u8 = 2;
const SIGNAL: u8 = 1;
const DATA: u8 = 2;

/// A sender, a receiver and the bytes.
type Packet = (NodeId, NodeId, Vec<u8>);

#[derive(Default)]
struct World {
    now: Time,
    draws: u64,
    spawned: Vec<(NodeId, Task)>,
    inboxes: [Option<Inbox>; 3],
    in_flight: VecDeque<Packet>,
}

/// The runtime and the transport of one node. Every task is polled after every event, so no timer is needed.
#[derive(Clone)]
struct System(Arc<Mutex<World>>, NodeId);

impl Clock for System {
    fn now(&self) -> Time {
        self.0.lock().unwrap().now
    }
}

impl Runtime for System {
    fn wall_clock(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH
    }

    fn random(&self) -> u64 {
        let mut world = self.0.lock().unwrap();
        world.draws += 1;
        world.draws
    }

    fn set_timer(&self, _: TimerId, _: &Waker) {}

    fn cancel_timer(&self, _: TimerId) {}

    fn spawn(&self, _: TaskKind, task: Task) -> std::io::Result<()> {
        self.0.lock().unwrap().spawned.push((self.1, task));
        Ok(())
    }
}

impl Transport for System {
    fn start(&self, inbox: Inbox) -> Result<(), TransportError> {
        self.0.lock().unwrap().inboxes[self.1.0 as usize - 1] = Some(inbox);
        Ok(())
    }

    fn send(&self, to: NodeId, packet: &[u8]) {
        self.0.lock().unwrap().in_flight.push_back((self.1, to, packet.to_vec()));
    }

    fn max_packet(&self) -> usize {
        64 << 10
    }

    fn peers(&self) -> Vec<NodeId> {
        NODES.into_iter().filter(|id| *id != self.1).collect()
    }
}

struct Cluster {
    world: Arc<Mutex<World>>,
    concurrency: Concurrency,
    storages: [MemoryStorage; 3],
    nodes: [Option<Coordinator>; 3],
    tasks: Vec<(NodeId, Task)>,
    /// The latest packets that had messages.
    seen: VecDeque<Packet>,
}

impl Cluster {
    /// Cuts a node's power, and drops its tasks.
    fn crash(&mut self, id: NodeId) {
        self.storages[id.0 as usize - 1].power_cut();
        self.nodes[id.0 as usize - 1].take().inspect(|node| CoordinatorControl::of(node).halt());
        self.tasks.append(&mut self.world.lock().unwrap().spawned);
        self.tasks.retain(|(owner, _)| *owner != id);
    }

    fn restart(&mut self, id: NodeId) {
        self.crash(id);
        let (system, at) = (System(self.world.clone(), id), id.0 as usize - 1);
        let builder = Coordinator::builder().remember_outcomes(Duration::from_secs(10));
        let builder =
            builder.store(|store| store.concurrency(self.concurrency).timeout(Duration::from_secs(5)));
        let (timeout, runtime) = (Duration::from_secs(1), Handle::new(system.clone()));
        let (cluster, victim) = ("fuzz".into(), Victim::default());
        let setup = NodeSetup { id, cluster, timeout, diskless: false, victim, runtime };
        let started = start_coordinator(builder, setup, system, Arc::new(self.storages[at].clone()));
        self.nodes[at] = Some(started.expect("a node can read what it wrote"));
    }

    /// Polls each task a few times, which lets a packet be handled, synced and answered.
    fn poll(&mut self) {
        for _ in 0..3 {
            self.tasks.append(&mut self.world.lock().unwrap().spawned);
            self.tasks.retain_mut(|(_, task)| {
                task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending()
            });
        }
    }

    fn deliver(&mut self, count: usize) {
        for _ in 0..count {
            let mut world = self.world.lock().unwrap();
            let Some((from, to, packet)) = world.in_flight.pop_front() else { return };
            let inbox = world.inboxes.get((to.0 as usize).wrapping_sub(1)).cloned().flatten();
            drop(world);
            inbox.inspect(|inbox| inbox.deliver(from, &packet));
            self.poll();
            if split(&packet).is_some() {
                self.seen.push_front((from, to, packet));
                self.seen.truncate(64);
            }
        }
    }

    fn spoil_in_flight(&mut self, script: &mut Script) {
        let in_flight = &mut self.world.lock().unwrap().in_flight;
        let at = script.below(in_flight.len());
        in_flight.get_mut(at).into_iter().for_each(|(.., packet)| script.spoil(packet));
    }

    /// Hands in a spoiled copy of a message. It goes as a signal, which lies outside the link's stream and so
    /// may have any length.
    fn forge(&mut self, script: &mut Script) {
        let mut world = self.world.lock().unwrap();
        let packets: Vec<_> = world.in_flight.iter().chain(&self.seen).collect();
        let Some((from, to, packet)) = packets.get(script.below(packets.len())) else { return };
        let Some((sessions, message)) = split(packet) else { return };
        let mut message = message.to_vec();
        script.spoil(&mut message);
        let forged = (*from, *to, [sessions, &[0, SIGNAL], &message].concat());
        world.in_flight.push_front(forged);
        drop(world);
        self.deliver(1);
    }

    fn pass(&mut self, millis: u64) {
        self.world.lock().unwrap().now += Duration::from_millis(millis);
        self.poll();
    }

    /// Starts what a user does at one node.
    fn act(&mut self, script: &mut Script) {
        let id = script.pick(&NODES);
        let node = self.nodes[id.0 as usize - 1].clone().expect("every node is up");
        let task: Task = match (script.below(8), node.in_doubt().pop()) {
            (0, Some(doubt)) => {
                let outcome = Some(script.flag()).into();
                Box::pin(async move { drop(node.force_outcome_dangerously_async(doubt.id, outcome).await) })
            }
            (1, _) => {
                let recent = node.begin().id();
                let id = TransactionId { time: recent.time.saturating_sub(script.below(8) as u64), ..recent };
                Box::pin(async move { _ = node.outcome_async(id).await })
            }
            _ => {
                let plan: Vec<_> = (0..=script.below(3)).map(|_| script.byte()).collect();
                Box::pin(async move { drop(transact(node.begin(), plan).await) })
            }
        };
        self.tasks.push((id, task));
    }
}

/// The start of a packet of the link's stream, up to its acknowledgement, and the first message in it.
/// `docs/formats.md` has the layout.
fn split(packet: &[u8]) -> Option<(&[u8], &[u8])> {
    let (sessions, rest) = packet.split_at_checked(18).filter(|_| packet[1] == TRAFFIC)?;
    let ((_ack, kind, _offset, _floor), stream) =
        postcard::take_from_bytes::<(u64, u8, u64, u64)>(rest).ok()?;
    let (length, messages) = stream.split_first_chunk().filter(|_| kind == DATA)?;
    Some((sessions, messages.get(..u32::from_le_bytes(*length) as usize)?))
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
    let (world, storages, nodes, tasks) =
        (Arc::default(), NODES.map(|_| MemoryStorage::new()), Default::default(), Vec::new());
    let mut cluster = Cluster {
        world,
        concurrency: script.pick(&SCHEDULERS),
        storages,
        nodes,
        tasks,
        seen: VecDeque::new(),
    };
    NODES.into_iter().for_each(|id| cluster.restart(id));
    cluster.deliver(BURST);
    while !script.is_over() {
        match script.below(16) {
            0..=3 => cluster.act(script),
            4..=6 => cluster.deliver(1),
            7 => cluster.deliver(BURST),
            8 => cluster.pass(script.pick(&[1, 60, 300, 1100, 20_000])),
            9 => drop(cluster.world.lock().unwrap().in_flight.pop_front()),
            10 => cluster.restart(script.pick(&NODES)),
            11 => cluster.spoil_in_flight(script),
            _ => cluster.forge(script),
        }
        cluster.poll();
    }
    for _ in 0..8 {
        cluster.deliver(BURST);
        cluster.pass(50);
    }
    NODES.into_iter().for_each(|id| cluster.restart(id));
    NODES.into_iter().for_each(|id| cluster.crash(id));
    let _dropped_once_unlocked = mem::take(&mut *cluster.world.lock().unwrap());
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| simulated(|| play(&mut Script(input))));
