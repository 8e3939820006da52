//! Adding and removing machines, and starting and ending their processes.

use std::mem;

use entente::{Error, Node};
use entente_core::NodeId;
use entente_io::SimulatedDisk;
use entente_txn::internal::CoordinatorControl;

use super::executor::Owner;
use super::machine::{Installed, Kind};
use super::process::System;
use super::world::ProcessId;
use super::{Cluster, Machine, Task, trace};

/// How a process ends.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    /// The machine loses power, and with it what was not synced.
    PowerCut,
    /// Only the process dies. What it wrote stays in the operating system's cache.
    Kill,
}

/// Machines and their processes.
impl Cluster {
    /// Adds a machine, and doesn't start it.
    ///
    /// # Panics
    /// If the cluster has a machine with this id, or if the id is of the kind that clients draw.
    pub fn add(&self, id: impl Into<NodeId>, mut machine: Machine) {
        let id = id.into();
        assert!(!id.is_client(), "{id} is an id that a client may draw; give its machine a small number");
        assert!(!self.has(id), "the cluster has a node {id} already; remove that first");
        if matches!(machine.kind, Kind::Founder | Kind::Joiner) {
            self.0.members.borrow_mut().insert(id);
        }
        self.trace(format_args!("add {id}: {machine:?}"));
        if !machine.diskless {
            machine.disk.get_or_insert_with(|| self.empty_disk());
        }
        self.0
            .machines
            .borrow_mut()
            .insert(id, Installed { machine, process: None, node: None, halt: None, stopped: None });
    }

    /// Crashes a machine and takes it away, with its disk in working order. It can be [added](Self::add)
    /// again. The other nodes aren't told: for that, see `Node::remove_node`.
    pub fn remove(&self, id: impl Into<NodeId>) -> Machine {
        let id = self.known(id);
        self.crash(id);
        self.mend_disk(id);
        self.0.members.borrow_mut().remove(&id);
        self.0.world.lock().disks.remove(&id);
        self.trace(format_args!("remove {id}"));
        self.0.machines.borrow_mut().remove(&id).expect("it has just crashed").machine
    }

    /// Adds a machine with an empty disk, and starts a node on it that joins with no vote.
    pub fn join(&self, id: impl Into<NodeId>) -> Result<Node, Error> {
        let id = id.into();
        self.add(id, Machine::joiner());
        self.start(id)
    }

    /// Adds a machine, and starts a [client](Machine::client) on it. `id` is the machine's.
    pub fn connect(&self, id: impl Into<NodeId>) -> Result<Node, Error> {
        let id = id.into();
        self.add(id, Machine::client());
        self.start(id)
    }

    /// Starts a node on what its disk holds, and the [services](Self::serve) with it. If the node is running it
    /// is just returned. If it has [stopped](Self::stopped) or is shutting down, its process is killed first.
    pub fn start(&self, id: impl Into<NodeId>) -> Result<Node, Error> {
        let id = self.known(id);
        if let Some(node) = self.try_node(id).filter(|_| self.stopped(id).is_none()) {
            return Ok(node);
        }
        self.kill(id);
        self.trace(format_args!("start {id}"));
        let machine = self.machine(id, |installed| installed.machine.clone());
        let mut peers = machine.peers.clone().unwrap_or_else(|| match machine.kind {
            Kind::Client | Kind::Operator => Vec::from_iter(self.any_voter()),
            Kind::Founder | Kind::Joiner => self.members(),
        });
        peers.retain(|peer| *peer != id);
        let system = System::boot(&self.0.world, id, peers);
        let process = system.id;
        self.machine(id, |installed| (installed.process, installed.stopped) = (Some(process), None));
        let node = trace::on_node(Some(id), || self.build(&machine, system)).inspect_err(|error| {
            self.kill(id);
            self.note_stop(id, error.clone());
        })?;
        if node.is_client() {
            self.trace(format_args!("{id} runs the client {}", node.id()));
        }
        let halt = halter(&node);
        self.machine(id, |installed| (installed.node, installed.halt) = (Some(node.clone()), Some(halt)));
        let (cluster, stopped) = (self.clone(), node.stopped());
        self.spawn_for(Owner::User(process), async move { cluster.note_stop(id, stopped.await) });
        let services = self.0.services.borrow().clone();
        services.iter().for_each(|service| self.start_service(id, service));
        Ok(node)
    }

    /// A running member that takes itself for a voter, or else any member.
    fn any_voter(&self) -> Option<NodeId> {
        let votes = |id: &NodeId| {
            self.stopped(*id).is_none()
                && self.try_node(*id).is_some_and(|it| it.members().voters.contains(id))
        };
        let voters = self.members().into_iter().filter(votes).collect();
        let choices = [voters, self.members()].into_iter().find(|choices| !choices.is_empty())?;
        Some(self.0.world.lock().rng.pick(&choices))
    }

    fn build(&self, machine: &Machine, system: System) -> Result<Node, Error> {
        let process = format!("machine {}", system.id.machine);
        let member = || Node::builder(system.id.machine).transport(system.clone());
        let (builder, configure) = match machine.kind {
            Kind::Founder => (member(), &self.0.configure),
            Kind::Joiner => (member().join(), &self.0.configure),
            Kind::Client => (Node::client(system.clone()), &self.0.configure_clients),
            Kind::Operator => (Node::operator(system.clone()), &self.0.configure_clients),
        };
        let mut builder = builder.runtime(system).process_name(&process);
        if let Some(disk) = &machine.disk {
            builder = builder.storage(disk.mount()?);
        }
        let steps = [configure].into_iter().chain(&machine.configure);
        steps.fold(builder, |builder, configure| configure(builder)).start()
    }

    fn note_stop(&self, id: NodeId, why: Error) {
        self.trace(format_args!("node {id} has stopped: {why}"));
        self.machine(id, |installed| installed.stopped = Some(why));
    }

    /// Cuts a machine's power. A write that is under way may be lost, torn or whole. Its tasks are dropped, and
    /// nothing that they send as they go reaches another node.
    pub fn crash(&self, id: impl Into<NodeId>) {
        self.end(self.known(id), Ending::PowerCut);
    }

    /// Kills a process, as `SIGKILL` does. It is like a [crash](Self::crash), but what the process has written
    /// can still be read, synced or not.
    pub fn kill(&self, id: impl Into<NodeId>) {
        self.end(self.known(id), Ending::Kill);
    }

    /// Crashes a node and starts it again at once.
    pub fn bounce(&self, id: impl Into<NodeId>) -> Result<Node, Error> {
        let id = self.known(id);
        self.crash(id);
        self.start(id)
    }

    /// Crashes a node and gives it an empty disk, if it has a disk at all.
    pub fn wipe(&self, id: impl Into<NodeId>) {
        let (id, empty) = (self.known(id), self.empty_disk());
        self.crash(id);
        self.trace(format_args!("wipe {id}"));
        self.machine(id, |installed| installed.machine.disk.as_mut().map(|disk| *disk = empty));
    }

    /// Ends a process gracefully: its user's tasks are dropped, its node shuts down, and it exits. That begins
    /// with this call, and the result can be awaited for its end.
    pub fn shutdown(&self, id: impl Into<NodeId>) -> Task<()> {
        let id = self.known(id);
        let Some((node, process)) = self.try_node(id).zip(self.machine(id, |installed| installed.process))
        else {
            return self.spawn_outside(async {});
        };
        self.trace(format_args!("shut down {id}"));
        trace::on_node(Some(id), || self.0.executor.cancel(Owner::User(process)));
        self.machine(id, |installed| installed.node.take());
        let cluster = self.clone();
        self.spawn_for(Owner::User(process), async move {
            node.shutdown_async().await;
            cluster.kill(id);
        })
    }

    fn end(&self, id: NodeId, ending: Ending) {
        let (process, node, disk) = self.machine(id, |installed| {
            (installed.process.take(), installed.node.take(), installed.machine.disk())
        });
        if process.is_some() {
            self.trace(format_args!("{} {id}", if ending == Ending::Kill { "kill" } else { "crash" }));
        }
        trace::on_node(Some(id), || {
            // The user's tasks go first, so that what they drop sees the node as it was when it crashed.
            let writers = process.map(|process| self.mute(process)).unwrap_or_default();
            process.into_iter().for_each(|process| self.0.executor.cancel(Owner::User(process)));
            if let Some(disk) = disk {
                let operations = self.0.world.lock().rng.number(0..=4);
                match ending {
                    Ending::PowerCut => disk.cut_power_after(operations),
                    Ending::Kill => disk.kill_after(operations),
                }
                writers.into_iter().for_each(|writer| self.0.executor.poll(writer));
                if ending == Ending::PowerCut { disk.power_cut() } else { disk.kill() }
            }
            // This tells no peer. It ends the guards and the waits that code outside the process has.
            node.into_iter().for_each(|node| node.shutdown());
            self.machine(id, |installed| installed.halt.take()).into_iter().for_each(|halt| halt());
            let _dropped_once_unlocked = self.0.world.lock().remove_process(id);
            process.into_iter().for_each(|process| self.0.executor.cancel(Owner::Node(process)));
        });
    }

    /// Lets nothing more leave a process, and returns the tasks that wait for its disk, in a random order.
    fn mute(&self, id: ProcessId) -> Vec<u64> {
        let mut state = self.0.world.lock();
        let Some(process) = state.process(id) else { return Vec::new() };
        process.dying = true;
        let mut writers = Vec::from_iter(mem::take(&mut process.writers));
        state.rng.shuffle(&mut writers);
        writers
    }

    fn empty_disk(&self) -> SimulatedDisk {
        SimulatedDisk::new(self.0.world.lock().rng.number(0..=u64::MAX))
    }
}

/// Makes [`Installed::halt`]. A node that shuts down stops those parts in a task of its own, which a crash drops.
fn halter(node: &Node) -> Box<dyn FnOnce()> {
    let coordinator = CoordinatorControl::of(node.coordinator());
    #[cfg(feature = "replica")]
    let replica = node.replica().map(entente::replica::internal::ReplicaControl::of);
    Box::new(move || {
        coordinator.halt();
        #[cfg(feature = "replica")]
        replica.iter().for_each(|replica| replica.halt());
    })
}
